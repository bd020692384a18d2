//! SQLite under the tests that all stores share.

#[path = "../../tests/common/mod.rs"]
pub(super) mod common;
#[path = "../../../../tests/support/fleet.rs"]
mod fleet;

use std::path::PathBuf;

use rusqlite::Connection;

use super::eventually;
use super::rig::{self, Link};
use crate::store::database::sqlite::Sqlite;
use crate::{ManualClock, Store};

pub(super) struct Backend {
    folder: tempfile::TempDir,
    link: Link,
}

impl Backend {
    const SEEDS: u64 = 3;

    pub(super) fn start() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), link: Link::default() }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("limits.db")
    }

    /// A connection of the test's own to the file of [`Self::store`].
    pub(super) fn connect(&self) -> Connection {
        Connection::open(self.path()).unwrap()
    }

    fn store_at(&self, path: PathBuf, clock: Option<&ManualClock>, link: &Link) -> Store {
        rig::store(move |_| Sqlite::new(path.clone()), clock, &[&self.link, link])
    }

    pub(super) fn store(&self, clock: &ManualClock) -> Store {
        self.store_at(self.path(), Some(clock), &Link::default())
    }

    fn empty_store(&self, clock: &ManualClock) -> Store {
        let path = self.folder.path().join(fastrand::u64(..).to_string());
        self.store_at(path, Some(clock), &Link::default())
    }

    fn seeded_store(&self, clock: &ManualClock, _seed: u64) -> Store {
        self.empty_store(clock)
    }

    fn set_down(&mut self, is_down: bool) {
        self.link.set_down(is_down);
    }

    fn set_stalled(&self, is_stalled: bool) {
        self.link.set_stalled(is_stalled);
    }
}

/// For the fleet. A file has no network and no restart, so the rig plays those.
struct Server {
    backend: Backend,
    other_process: Connection,
}

impl Server {
    fn start() -> Self {
        let backend = Backend::start();
        Self { other_process: backend.connect(), backend }
    }

    fn instance(&self) -> (Store, Link) {
        let link = Link::default();
        (self.backend.store_at(self.backend.path(), None, &link), link)
    }

    fn set_stalled(&mut self, is_stalled: bool) {
        self.run(if is_stalled { "BEGIN IMMEDIATE" } else { "COMMIT" });
    }

    fn set_full(&self, is_full: bool) {
        self.run(if is_full {
            "CREATE TRIGGER fail BEFORE INSERT ON sluice_limits BEGIN SELECT RAISE(ABORT, 'full'); END"
        } else {
            "DROP TRIGGER fail"
        });
    }

    fn run(&self, statement: &str) {
        self.other_process.execute_batch(statement).unwrap();
    }

    fn set_down(&mut self, is_down: bool) {
        self.backend.set_down(is_down);
    }

    fn batches(&self) -> u64 {
        self.backend.link.transactions()
    }
}
