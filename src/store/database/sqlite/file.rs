//! An open SQLite file: its settings, its lock and its write-ahead log. Every function here blocks.

use std::fs::OpenOptions;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension};

use super::identity::Identity;
use crate::clock::Clock;
use crate::time::{Nanos, SECOND};

pub(in crate::store::database) const CREATE_TABLE: &str = "\
CREATE TABLE IF NOT EXISTS sluice_limits (
    key        BLOB PRIMARY KEY,
    value      BLOB NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID";

/// SQLite's own handler sleeps for up to 100 ms between tries, so a busy process would starve the others.
const LOCK_POLL: Duration = Duration::from_micros(500);
/// About two seconds.
const LOCK_TRIES: i32 = 3_500;
/// In bytes. A longer log starts over, which must wait for other connections' reads.
const LOG_LIMIT: u64 = 4 << 20;
const WAIT_FOR_READERS: Nanos = SECOND / 10;

pub(in crate::store::database) struct File {
    /// Declared before `connection`, so that it is dropped before closing deletes the log.
    pub(super) identity: Identity,
    pub connection: Connection,
    /// The log's length at which to try again to start it over.
    log_limit: u64,
    /// When this connection wrote the oldest count that may be only in the log.
    uncopied_since: Option<Nanos>,
}

fn wait_for_lock(tries: i32) -> bool {
    std::thread::sleep(LOCK_POLL);
    tries < LOCK_TRIES
}

/// Only newer versions of rusqlite need the `&mut`.
fn on_busy(connection: &mut Connection, should_retry: fn(i32) -> bool) -> rusqlite::Result<()> {
    connection.busy_handler(Some(should_retry))
}

/// Some pragmas return a row, which `execute_batch` refuses if the app turns on rusqlite's `extra_check`.
fn set_pragma(connection: &Connection, setting: &str) -> rusqlite::Result<()> {
    connection.query_row(&format!("PRAGMA {setting}"), [], |_| Ok(())).optional().map(drop)
}

impl File {
    pub(super) fn open(path: &Path) -> rusqlite::Result<Self> {
        let flags = OpenFlags::default().difference(OpenFlags::SQLITE_OPEN_URI);
        let mut connection = Connection::open_with_flags(path, flags)?;
        // A commit writes each page that it has changed, and a batch changes one small row on each. The size
        // applies only to a new file.
        set_pragma(&connection, "page_size = 1024")?;
        // Processes that switch a new file to WAL together get SQLITE_BUSY with no call of the handler.
        on_busy(&mut connection, |_| false)?;
        let mut tries = 0;
        while let Err(error) = set_pragma(&connection, "journal_mode = WAL") {
            tries += 1;
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(tries) {
                return Err(error);
            }
        }
        on_busy(&mut connection, wait_for_lock)?;
        set_pragma(&connection, "synchronous = NORMAL")?;
        set_pragma(&connection, "wal_autocheckpoint = 0")?;
        set_pragma(&connection, &format!("journal_size_limit = {LOG_LIMIT}"))?;
        connection.execute_batch(CREATE_TABLE)?;
        let identity = Identity::of(path);
        Ok(Self { identity, connection, log_limit: LOG_LIMIT, uncopied_since: None })
    }

    pub(super) fn note_counts_written(&mut self) {
        self.uncopied_since.get_or_insert_with(|| Clock::default().now());
    }

    /// Copies the log into the file, if that is due. A failure only puts it off.
    ///
    /// Call it before a write. Just after one, any read in progress would keep the new pages in the log.
    pub(super) fn checkpoint_if_due(&mut self) {
        let now = Clock::default().now();
        let length = self.identity.log().metadata().map_or(0, |log| log.len());
        if length <= LOG_LIMIT {
            self.log_limit = LOG_LIMIT;
        }
        let is_copied = if length > self.log_limit {
            // If it fails, the limit doubles, so that one long read causes only a few waits.
            self.log_limit = 2 * length;
            self.restart_log(now + WAIT_FOR_READERS)
        } else if self.uncopied_since.is_some_and(|since| now.saturating_sub(since) >= SECOND) {
            self.checkpoint("PASSIVE")
        } else {
            return;
        };
        if is_copied {
            (self.log_limit, self.uncopied_since) = (LOG_LIMIT, None);
        } else {
            // A checkpoint would have synced the log, which bounds what a power cut loses.
            let log = OpenOptions::new().write(true).open(self.identity.log());
            _ = log.and_then(|log| log.sync_data());
            self.uncopied_since = Some(now);
        }
    }

    /// A `RESTART` checkpoint keeps other processes from writing, so that the log can start over under load.
    /// Each try is brief, since SQLite waits for one reader's slot, which the next read may take again at once.
    fn restart_log(&mut self, deadline: Nanos) -> bool {
        _ = on_busy(&mut self.connection, |tries| tries < 4 && wait_for_lock(tries));
        let mut is_done = self.checkpoint("RESTART");
        while !is_done && Clock::default().now() < deadline {
            std::thread::sleep(LOCK_POLL);
            is_done = self.checkpoint("RESTART");
        }
        _ = on_busy(&mut self.connection, wait_for_lock);
        is_done
    }

    /// Runs a checkpoint, and returns whether it copied the whole log.
    fn checkpoint(&self, kind: &str) -> bool {
        let pragma = format!("PRAGMA wal_checkpoint({kind})");
        let row = self.connection.query_row(&pragma, [], |row| <(bool, i64, i64)>::try_from(row));
        row.is_ok_and(|(is_busy, pages, copied)| !is_busy && copied == pages)
    }
}
