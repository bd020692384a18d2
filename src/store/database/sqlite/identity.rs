//! Noticing that an open file, or its log, is no longer the one at its path. SQLite itself does not.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::sync::lock;

/// The files that this process has open. A new connection, such as a ping's, is checked against them.
static OPEN: Mutex<Vec<Inodes>> = Mutex::new(Vec::new());

/// The file and the log that a connection has open, listed in `OPEN` until this is dropped.
pub(super) struct Identity(Inodes);

#[derive(Clone, PartialEq)]
struct Inodes {
    path: PathBuf,
    inode: Option<u64>,
    log: PathBuf,
    log_inode: Option<u64>,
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

impl Inodes {
    fn is_same_file(&self) -> bool {
        inode(&self.path) == self.inode
    }

    fn is_same_log(&self) -> bool {
        inode(&self.log) == self.log_inode
    }
}

impl Identity {
    pub(super) fn of(path: &Path) -> Self {
        let mut log = path.canonicalize().unwrap_or_else(|_| path.to_owned()).into_os_string();
        log.push("-wal");
        let (path, log) = (path.to_owned(), PathBuf::from(log));
        let inodes = Inodes { inode: inode(&path), log_inode: inode(&log), path, log };
        lock(&OPEN).push(inodes.clone());
        Self(inodes)
    }

    pub(super) fn log(&self) -> &Path {
        &self.0.log
    }

    pub(super) fn is_current(&self) -> bool {
        self.0.is_same_file() && self.0.is_same_log()
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        let mut open = lock(&OPEN);
        if let Some(index) = open.iter().position(|inodes| *inodes == self.0) {
            open.swap_remove(index);
        }
    }
}

/// Fails if an open file at `path` has been parted from its log. A file that is used with another's log,
/// or with two logs, is soon corrupt.
pub(super) fn check_log_matches(path: &Path) -> Result<(), &'static str> {
    for open in lock(&OPEN).iter().filter(|open| open.path == path) {
        match (open.is_same_file(), open.is_same_log()) {
            (true, false) => return Err("its -wal file was deleted while open. Restart the app"),
            (false, true) if path.exists() => {
                return Err(
                    "it was replaced while open. Stop the app, and delete its -wal and -shm files",
                );
            }
            _ => {}
        }
    }
    Ok(())
}
