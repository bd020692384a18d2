//! PostgreSQL under the tests that all stores share.

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../../../../tests/support/fleet.rs"]
mod fleet;

use std::sync::{Arc, Mutex, Weak};

use super::{eventually, rig};
use crate::store::database::postgres::database::Postgres;
use crate::store::database::postgres::url::Access;
use crate::store::tests::postgres as server;
use crate::store::tests::proxy::Proxy as Link;
use crate::{ManualClock, Store};

fn store(url: &str, clock: Option<&ManualClock>, link: &rig::Link) -> Store {
    let access = Access::from_url(url).unwrap();
    rig::store(move |settings| Postgres::new(access.clone(), settings), clock, &[link])
}

/// Tests that overlap share a server, and each store has a schema of its own.
struct Backend {
    server: Arc<server::Postgres>,
    url: String,
    link: rig::Link,
}

fn url_of_new_schema(server: &server::Postgres) -> String {
    let schema = format!("s{}", fastrand::u64(..));
    server.sql(&format!("CREATE SCHEMA {schema}"));
    format!("{}?options=-csearch_path%3D{schema}", server.url())
}

impl Backend {
    const SEEDS: u64 = 2;

    fn start() -> Self {
        static SHARED: Mutex<Weak<server::Postgres>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap();
        let server = shared.upgrade().unwrap_or_else(|| Arc::new(server::Postgres::start()));
        *shared = Arc::downgrade(&server);
        Self { url: url_of_new_schema(&server), server, link: rig::Link::default() }
    }

    fn store(&self, clock: &ManualClock) -> Store {
        store(&self.url, Some(clock), &self.link)
    }

    fn empty_store(&self, clock: &ManualClock) -> Store {
        store(&url_of_new_schema(&self.server), Some(clock), &self.link)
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

/// For the fleet. Its rig only counts the transactions.
struct Server(server::Postgres, rig::Link);

impl Server {
    fn start() -> Self {
        Self(server::Postgres::start(), rig::Link::default())
    }

    fn instance(&self) -> (Store, Link) {
        let proxy = Link::to(self.0.port);
        (store(&format!("postgres://postgres@127.0.0.1:{}", proxy.port), None, &self.1), proxy)
    }

    fn set_stalled(&mut self, is_stalled: bool) {
        self.0.signal(if is_stalled { "STOP" } else { "CONT" });
    }

    fn set_full(&self, is_full: bool) {
        self.0.set_full(is_full);
    }

    fn set_down(&mut self, is_down: bool) {
        if is_down { self.0.kill() } else { self.0.restart() }
    }

    fn batches(&self) -> u64 {
        self.1.transactions()
    }
}
