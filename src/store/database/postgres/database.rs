//! A transaction on PostgreSQL, in two round trips: one to lock and read, and one to write and commit.
//!
//! Nothing outlasts a transaction, such as a named statement or a setting of the session. So a pooler may
//! give each transaction another connection.

use std::sync::Mutex;

use futures_util::future::{join, join3};
use tokio::task::AbortHandle;
use tokio_postgres::Client;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::Type;

use super::url::Access;
use crate::store::database::interface::{BoxError, Database, RolledBack, Row};
use crate::store::remote::settings::Settings;
use crate::sync::lock;
use crate::time::MILLISECOND;

pub(in crate::store::database) const CREATE_TABLE: &str = "\
CREATE TABLE IF NOT EXISTS sluice_limits (
    key        bytea PRIMARY KEY,
    value      bytea NOT NULL,
    expires_at bigint NOT NULL
)";

/// The first number of our advisory locks: the bytes of "slui".
const LOCK_CLASS: u32 = 0x736c_7569;
/// Keys share this many locks. With one for each key, a fleet could fill the server's table of locks.
const LOCKS: u32 = 1024;

const SELECT: &str = "\
    SELECT key, value, expires_at FROM sluice_limits WHERE key = ANY ($1)
    UNION ALL SELECT NULL, NULL, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
const UPSERT: &str = "\
    INSERT INTO sluice_limits (key, value, expires_at) SELECT * FROM unnest($1, $2, $3)
    ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at";
const DELETE: &str = "DELETE FROM sluice_limits WHERE key = ANY ($1)";
const LIST: &str = "SELECT key, expires_at FROM sluice_limits WHERE key > $1 ORDER BY key LIMIT $2";

pub(in crate::store::database) struct Postgres {
    access: Access,
    /// The statements that begin a transaction.
    begin: String,
    /// A call takes the connection out, and puts it back only if all went well.
    idle: Mutex<Option<Connection>>,
}

/// Dropping it closes the socket, which rolls its transaction back.
struct Connection {
    client: Client,
    task: AbortHandle,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The changes are kept until the commit, and sent with it.
pub(in crate::store::database) struct Transaction {
    connection: Connection,
    rows: Vec<Row>,
    deleted: Vec<Vec<u8>>,
}

/// The number of the key's lock. All instances must agree on it, so it is part of the stored format.
pub(in crate::store::database) fn lock_of(key: &[u8]) -> u32 {
    key.iter().fold(0, |lock, byte| (lock * 31 + u32::from(*byte)) % LOCKS)
}

impl Postgres {
    pub(in crate::store::database) fn new(access: Access, settings: &Settings) -> Self {
        let deadline = settings.deadline / MILLISECOND;
        // An instance that hangs with its locks is cut off before the others give up on the database. And
        // the server ends a wait for a lock itself, since it would not notice that the client has left.
        // At a stricter isolation, the rows would be read as they were before the locks were taken.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off;
             SET LOCAL idle_in_transaction_session_timeout = {}; SET LOCAL lock_timeout = {}",
            (deadline / 2).max(100),
            (deadline * 2).max(1_000),
        );
        Self { access, begin, idle: Mutex::default() }
    }

    async fn connection(&self) -> Result<Connection, BoxError> {
        let idle = lock(&self.idle).take().filter(|idle| !idle.client.is_closed());
        match idle {
            Some(idle) => Ok(idle),
            None => self.connect().await,
        }
    }

    async fn connect(&self) -> Result<Connection, BoxError> {
        let (client, socket) = self.access.config.connect(self.access.connector()?).await?;
        let connection = Connection { client, task: tokio::spawn(socket).abort_handle() };
        // Even with IF NOT EXISTS, creating needs a permission, and fails if another instance does so too.
        let is_missing = "SELECT to_regclass('sluice_limits') IS NULL";
        if connection.client.query_typed_one(is_missing, &[]).await?.try_get(0)? {
            let lock = format!("SELECT pg_advisory_xact_lock({LOCK_CLASS}, {LOCKS})");
            let create = format!("{}; {lock}; {CREATE_TABLE}; COMMIT", self.begin);
            connection.client.batch_execute(&create).await?;
        }
        Ok(connection)
    }
}

/// Whether the server has ended the transaction itself. A pooler's or a network's error does not tell.
fn is_rolled_back(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|error| {
        let is_of_connection = error.code().code().starts_with("08");
        (error.parsed_severity() == Some(Severity::Error) && !is_of_connection)
            || *error.code() == SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT
    })
}

impl Database for Postgres {
    type Transaction = Transaction;

    /// Advisory locks need no row, and all instances take them in rising order.
    async fn read(&self, keys: &[Vec<u8>]) -> Result<(Transaction, i64, Vec<Row>), BoxError> {
        let connection = self.connection().await?;
        let mut locks: Vec<u32> = keys.iter().map(|key| lock_of(key)).collect();
        locks.sort_unstable();
        locks.dedup();
        let locks = locks.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let begin = format!(
            "{}; SELECT count(pg_advisory_xact_lock({LOCK_CLASS}, n)) FROM unnest('{{{locks}}}'::int[]) n",
            self.begin
        );
        let client = &connection.client;
        let (locked, found) = join(
            client.batch_execute(&begin),
            client.query_typed(SELECT, &[(&keys, Type::BYTEA_ARRAY)]),
        )
        .await;
        let (mut now, mut rows) = (0, Vec::with_capacity(keys.len()));
        for row in locked.and(found)? {
            match row.try_get(0)? {
                Some(key) => {
                    rows.push(Row { key, value: row.try_get(1)?, expires_at: row.try_get(2)? })
                }
                None => now = row.try_get(2)?,
            }
        }
        Ok((Transaction { connection, rows: Vec::new(), deleted: Vec::new() }, now, rows))
    }

    async fn write(
        &self,
        transaction: &mut Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        if transaction.connection.client.is_closed() {
            return Err("the server has closed the connection".into());
        }
        (transaction.rows, transaction.deleted) = (rows, deleted);
        Ok(())
    }

    async fn commit(&self, transaction: Transaction) -> Result<(), BoxError> {
        let Transaction { connection, rows, deleted } = transaction;
        let client = &connection.client;
        let upsert = async {
            if !rows.is_empty() {
                let keys: Vec<_> = rows.iter().map(|row| &row.key).collect();
                let values: Vec<_> = rows.iter().map(|row| &row.value).collect();
                let expiries: Vec<_> = rows.iter().map(|row| row.expires_at).collect();
                let (bytes, numbers) = (Type::BYTEA_ARRAY, Type::INT8_ARRAY);
                let columns =
                    [(&keys as _, bytes.clone()), (&values as _, bytes), (&expiries as _, numbers)];
                client.execute_typed(UPSERT, &columns).await?;
            }
            Ok(())
        };
        let delete = async {
            if !deleted.is_empty() {
                client.execute_typed(DELETE, &[(&deleted, Type::BYTEA_ARRAY)]).await?;
            }
            Ok(())
        };
        // The driver sends statements in the order in which they are first polled.
        let (upserted, deleted, committed) =
            join3(upsert, delete, client.batch_execute("COMMIT")).await;
        match upserted.and(deleted).and(committed) {
            Ok(()) => *lock(&self.idle) = Some(connection),
            Err(error) if is_rolled_back(&error) => return Err(RolledBack(error.into()).into()),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        let connection = self.connection().await?;
        let client = &connection.client;
        // In a transaction, for its time limits.
        let (begun, rows, ended) = join3(
            client.batch_execute(&self.begin),
            client.query_typed(LIST, &[(&after, Type::BYTEA), (&i64::from(limit), Type::INT8)]),
            client.batch_execute("COMMIT"),
        )
        .await;
        let rows = begun.and(rows)?;
        ended?;
        *lock(&self.idle) = Some(connection);
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    }
}
