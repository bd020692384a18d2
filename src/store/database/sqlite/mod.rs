//! The table in an SQLite file. Every call into SQLite is made on a thread that may block.

pub(super) mod file;
mod identity;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use percent_encoding::percent_decode_str;
use rusqlite::{Connection, OptionalExtension};
use tokio::task::spawn_blocking;

use self::file::File;
use super::interface::{BoxError, Database, RolledBack, Row};
use super::row_key;
use super::store::DatabaseStore;
use crate::clock::Clock;
use crate::error::Error;
use crate::sync::lock;

pub(super) struct Sqlite {
    path: Arc<PathBuf>,
    /// False for the `sluice` command, where a missing file is a mistake in the URL.
    may_create: bool,
    /// A call takes the file out, and puts it back only if all went well.
    pub idle: Arc<Mutex<Option<File>>>,
}

/// The changes are kept until the commit, which saves a hop between threads.
pub(super) struct Transaction {
    file: File,
    rows: Vec<Row>,
    deleted: Vec<Vec<u8>>,
}

/// `rest` is what follows `sqlite:` in the URL.
pub(crate) fn store(rest: &str) -> Result<DatabaseStore, Error> {
    let path = path_of(rest).map_err(|problem| Error::new(format!("the SQLite URL {problem}")))?;
    let place = path.display().to_string();
    Ok(DatabaseStore::new("SQLite", place, move |settings| {
        Arc::new(Sqlite { may_create: settings.is_instance, ..Sqlite::new(path.clone()) })
    }))
}

fn path_of(rest: &str) -> Result<PathBuf, String> {
    let rest = rest.strip_prefix("//").unwrap_or(rest);
    // URLs for sqlx often ask for this mode, which is the only one here.
    let rest = rest.strip_suffix("?mode=rwc").unwrap_or(rest);
    if rest.contains('?') {
        return Err("has options, expected only a path: sqlite://PATH".to_owned());
    }
    let path = percent_decode_str(rest).decode_utf8().map_err(|_| "is not in UTF-8")?;
    if path.is_empty() || path == ":memory:" {
        return Err("names no file: use sqlite://PATH, or `memory` for counts in memory".to_owned());
    }
    std::path::absolute(&*path).map_err(|cause| format!("has no usable path: {cause}"))
}

/// Takes the idle connection, or opens another if there is none or its file is gone.
fn take_or_open(idle: &Mutex<Option<File>>, path: &Path) -> Result<File, BoxError> {
    if let Some(file) = lock(idle).take_if(|file| file.identity.is_current()) {
        return Ok(file);
    }
    identity::check_log_matches(path)?;
    if lock(idle).take().is_some() {
        tracing::warn!(path = %path.display(), "the SQLite file was deleted or replaced, with its counts");
    }
    Ok(File::open(path)?)
}

impl Sqlite {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path: Arc::new(path), may_create: true, idle: Arc::default() }
    }

    pub(super) async fn with_connection<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<(File, T), BoxError> {
        let (idle, path) = (Arc::clone(&self.idle), Arc::clone(&self.path));
        let may_create = self.may_create;
        let result = spawn_blocking(move || -> Result<_, BoxError> {
            if !may_create && !path.try_exists()? {
                return Err("there is no such file".into());
            }
            let mut file = take_or_open(&idle, &path)?;
            file.checkpoint_if_due();
            let result = work(&file.connection)?;
            Ok((file, result))
        });
        result.await?.map_err(|cause| self.explain(&cause))
    }

    fn explain(&self, cause: &dyn std::fmt::Display) -> BoxError {
        let (path, cause) = (self.path.display().to_string(), cause.to_string());
        if cause.contains(&path) { cause.into() } else { format!("{path}: {cause}").into() }
    }
}

impl Transaction {
    fn commit(self) -> rusqlite::Result<File> {
        let Self { mut file, rows, deleted } = self;
        let has_counts = rows.iter().any(|row| row_key::stem_of_rule(&row.key).is_some());
        let connection = &file.connection;
        let mut upsert = connection.prepare_cached(
            "INSERT INTO sluice_limits (key, value, expires_at) VALUES (?, ?, ?)
             ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at",
        )?;
        for row in rows {
            upsert.execute((row.key, row.value, row.expires_at))?;
        }
        let mut delete = connection.prepare_cached("DELETE FROM sluice_limits WHERE key = ?")?;
        for key in deleted {
            delete.execute([key])?;
        }
        drop((upsert, delete));
        connection.prepare_cached("COMMIT")?.execute([])?;
        if has_counts {
            file.note_counts_written();
        }
        Ok(file)
    }
}

impl Database for Sqlite {
    type Transaction = Transaction;

    /// SQLite has one lock for the whole file.
    async fn read(&self, keys: &[Vec<u8>]) -> Result<(Transaction, i64, Vec<Row>), BoxError> {
        let keys = keys.to_vec();
        let read = move |connection: &Connection| {
            connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
            let mut select = connection
                .prepare_cached("SELECT value, expires_at FROM sluice_limits WHERE key = ?")?;
            let mut rows = Vec::with_capacity(keys.len());
            for key in keys {
                let found = select.query_row([&key], |row| row.try_into()).optional()?;
                rows.extend(found.map(|(value, expires_at)| Row { key, value, expires_at }));
            }
            Ok(rows)
        };
        let (file, rows) = self.with_connection(read).await?;
        let now = (Clock::default().calendar_now() / 1_000) as i64;
        Ok((Transaction { file, rows: Vec::new(), deleted: Vec::new() }, now, rows))
    }

    async fn write(
        &self,
        transaction: &mut Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        (transaction.rows, transaction.deleted) = (rows, deleted);
        Ok(())
    }

    async fn commit(&self, transaction: Transaction) -> Result<(), BoxError> {
        let committed = spawn_blocking(|| transaction.commit()).await?;
        *lock(&self.idle) = Some(committed.map_err(|cause| RolledBack(self.explain(&cause)))?);
        Ok(())
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        let after = after.to_vec();
        let list = move |connection: &Connection| {
            let mut select = connection.prepare_cached(
                "SELECT key, expires_at FROM sluice_limits WHERE key > ? ORDER BY key LIMIT ?",
            )?;
            select.query_map((after, limit), |row| row.try_into())?.collect()
        };
        let (file, keys) = self.with_connection(list).await?;
        *lock(&self.idle) = Some(file);
        Ok(keys)
    }
}
