//! An open SQLite file: its settings, its lock and its write-ahead log. Every function here blocks.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags};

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
/// In bytes. A longer log is copied into the file.
const LOG_LIMIT: u64 = 4 << 20;

pub(in crate::store::database) struct File {
    pub connection: Connection,
    inode: Option<u64>,
    log: PathBuf,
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
        let mut file = Self { connection, inode: inode(path), log: log.into() };
        // A commit writes each page that it has changed, and a batch changes one small row on each. The size
        // applies only to a new file.
        file.connection.execute_batch("PRAGMA page_size = 1024")?;
        // Processes that switch a new file to WAL together get SQLITE_BUSY with no call of the handler.
        let mut tries = 0;
        while let Err(error) = file.try_once("PRAGMA journal_mode = WAL") {
            tries += 1;
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(tries) {
                return Err(error);
            }
        }
        file.connection.execute_batch(&format!(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = {LOG_LIMIT}; {CREATE_TABLE}"
        ))?;
        Ok(file)
    }

    /// Runs a pragma without waiting for a lock. Other statements wait.
    fn try_once(&mut self, pragma: &str) -> rusqlite::Result<()> {
        self.connection.busy_timeout(Duration::ZERO)?;
        let result = self.connection.query_row(pragma, [], |_| Ok(()));
        self.connection.busy_handler(Some(wait_for_lock)).and(result)
    }

    /// SQLite would go on writing to a file that has been deleted or replaced, where nobody would find the counts.
    pub(super) fn is_still_at(&self, path: &Path) -> bool {
        let is_there = inode(path) == self.inode;
        if !is_there {
            tracing::warn!(path = %path.display(), "the SQLite file was deleted or replaced, with its counts");
        }
        is_there
    }

    /// SQLite's own checkpoints let other processes write meanwhile, so under load the log would never start
    /// over. This kind holds the write lock. If it fails, the next commit tries again.
    pub(super) fn trim_log(&mut self) {
        if self.log.metadata().is_ok_and(|log| log.len() > LOG_LIMIT) {
            _ = self.try_once("PRAGMA wal_checkpoint(RESTART)");
        }
    }
}
