//! An open SQLite file: its settings, its lock and its write-ahead log. Every function here blocks.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags};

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
const WAIT_FOR_READERS: Duration = Duration::from_millis(100);

pub(in crate::store::database) struct File {
    pub connection: Connection,
    inode: Option<u64>,
    log: PathBuf,
    log_inode: Option<u64>,
    /// The log's length at which to try again to start it over.
    log_limit: u64,
    /// When this connection wrote the oldest count that may be only in the log.
    uncopied_since: Option<Nanos>,
}

fn wait_for_lock(tries: i32) -> bool {
    std::thread::sleep(LOCK_POLL);
    tries < LOCK_TRIES
}

#[cfg(unix)]
fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::ino)
}

/// Elsewhere a file cannot be deleted while it is open.
#[cfg(not(unix))]
fn inode(_: &Path) -> Option<u64> {
    None
}

impl File {
    pub(super) fn open(path: &Path) -> rusqlite::Result<Self> {
        let flags = OpenFlags::default().difference(OpenFlags::SQLITE_OPEN_URI);
        let connection = Connection::open_with_flags(path, flags)?;
        let mut log = path.canonicalize().unwrap_or_else(|_| path.to_owned()).into_os_string();
        log.push("-wal");
        let mut file = Self {
            connection,
            inode: inode(path),
            log: log.into(),
            log_inode: None,
            log_limit: LOG_LIMIT,
            uncopied_since: None,
        };
        // A commit writes each page that it has changed, and a batch changes one small row on each. The size
        // applies only to a new file.
        file.connection.execute_batch("PRAGMA page_size = 1024")?;
        // Processes that switch a new file to WAL together get SQLITE_BUSY with no call of the handler.
        let mut tries = 0;
        while let Err(error) = file.pragma("journal_mode = WAL", Duration::ZERO) {
            tries += 1;
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(tries) {
                return Err(error);
            }
        }
        file.connection.execute_batch(&format!(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = {LOG_LIMIT}; {CREATE_TABLE}"
        ))?;
        file.log_inode = inode(&file.log);
        Ok(file)
    }

    /// Waits only so long for a lock, unlike other statements.
    fn pragma(&mut self, pragma: &str, wait: Duration) -> rusqlite::Result<()> {
        self.connection.busy_timeout(wait)?;
        let result = self.connection.query_row(&format!("PRAGMA {pragma}"), [], |_| Ok(()));
        self.connection.busy_handler(Some(wait_for_lock)).and(result)
    }

    /// SQLite would go on writing to a file that has been deleted or replaced, where nobody would find the counts.
    pub(super) fn is_still_at(&self, path: &Path) -> bool {
        inode(path) == self.inode
    }

    /// Whether another file is at `path`, beside this one's log. SQLite would apply that log to it, and corrupt it.
    pub(super) fn has_left_its_log_to_another(&self, path: &Path) -> bool {
        !self.is_still_at(path) && path.exists() && inode(&self.log) == self.log_inode
    }

    /// Copies the log into the file, if that is due after a commit. A failure only puts it off.
    pub(super) fn checkpoint(&mut self, has_written_counts: bool) {
        let (now, length) =
            (Clock::default().now(), self.log.metadata().map_or(0, |log| log.len()));
        self.uncopied_since = self.uncopied_since.or(has_written_counts.then_some(now));
        if length <= LOG_LIMIT {
            self.log_limit = LOG_LIMIT;
        }
        let kind = if length > self.log_limit {
            // Only this kind keeps other processes from writing, so that the log can start over under load.
            self.log_limit = length + LOG_LIMIT;
            "RESTART"
        } else if self.uncopied_since.is_some_and(|since| now.saturating_sub(since) >= SECOND) {
            // That bounds what is lost in a power cut, or in a copy of the file alone.
            "PASSIVE"
        } else {
            return;
        };
        self.uncopied_since = None;
        _ = self.pragma(&format!("wal_checkpoint({kind})"), WAIT_FOR_READERS);
    }
}
