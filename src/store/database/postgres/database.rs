//! A transaction on PostgreSQL, in two round trips: one to lock and read, and one to write and commit.
//!
//! Nothing outlasts a transaction, such as a prepared statement or a setting of the session. So a pooler may
//! give each transaction another connection. Each round trip is one simple query, which takes the server
//! less time than the same statements with parameters. Its only data are numbers and hex digits.
//!
//! The locks are advisory. A row lock needs a row, and inserting one first would make every refusal a write.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::sync::Mutex;

use tokio::task::AbortHandle;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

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
/// Up to this many, a call for each lock takes the server less time than a loop over an array.
const FEW_LOCKS: usize = 16;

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

pub(in crate::store::database) struct Transaction {
    connection: Connection,
    /// The statements that write, which are sent with the commit.
    writes: String,
}

/// The number of the key's lock. All instances must agree on it, so it is part of the stored format.
pub(in crate::store::database) fn lock_of(key: &[u8]) -> u32 {
    key.iter().fold(0, |lock, byte| (lock * 31 + u32::from(*byte)) % LOCKS)
}

/// Statements whose one row ends with the time after the locks, since the server works out a row from left
/// to right. Advisory locks need no row, and all instances take them in rising order.
fn lock_and_tell_time(keys: &[Vec<u8>]) -> String {
    const TIME: &str = "date_part('epoch', clock_timestamp())";
    let locks: BTreeSet<u32> = keys.iter().map(|key| lock_of(key)).collect();
    let call = |lock: &dyn Display| format!("pg_advisory_xact_lock({LOCK_CLASS}, {lock})");
    if locks.len() <= FEW_LOCKS {
        let calls: String = locks.iter().map(|lock| call(lock) + ", ").collect();
        return format!("SELECT {calls}{TIME}");
    }
    let numbers: Vec<_> = locks.iter().map(u32::to_string).collect();
    // For many keys the planner would scan a small table, which is slower than its index.
    format!(
        "SET LOCAL enable_seqscan = off; SELECT count({}), {TIME} FROM unnest('{{{}}}'::int[]) n",
        call(&"n"),
        numbers.join(",")
    )
}

/// An escape string means the same under every setting of the server.
fn literal(bytes: &[u8]) -> String {
    format!(r"E'\\x{}'", hex::encode(bytes))
}

fn array_literal(keys: &[Vec<u8>]) -> String {
    let elements: Vec<_> = keys.iter().map(|key| format!(r"\\\\x{}", hex::encode(key))).collect();
    format!("E'{{{}}}'", elements.join(","))
}

fn text(row: &SimpleQueryRow, column: usize) -> Result<&str, BoxError> {
    Ok(row.try_get(column)?.ok_or("the table has a NULL")?)
}

fn bytes(row: &SimpleQueryRow, column: usize) -> Result<Vec<u8>, BoxError> {
    let digits =
        text(row, column)?.strip_prefix(r"\x").ok_or("a column of the table is not bytea")?;
    Ok(hex::decode(digits)?)
}

impl Connection {
    /// The rows of all the statements, in their order.
    async fn query(
        &self,
        statements: &str,
    ) -> Result<impl Iterator<Item = SimpleQueryRow> + use<>, BoxError> {
        let row =
            |message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None };
        Ok(self.client.simple_query(statements).await?.into_iter().filter_map(row))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Postgres {
    pub(in crate::store::database) fn new(mut access: Access, settings: &Settings) -> Self {
        // Otherwise a host that is gone would leave no time for the next one in the URL.
        if access.config.get_connect_timeout().is_none() {
            access.config.connect_timeout(settings.connect_timeout());
        }
        let deadline = settings.deadline / MILLISECOND;
        // An instance that hangs with its locks is cut off before the others give up on the database. And
        // the server ends a wait for a lock itself, since it would not notice that the client has left.
        // At a stricter isolation, the rows would be read as they were before the locks were taken.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL bytea_output = hex; \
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
        let is_missing = "SELECT WHERE to_regclass('sluice_limits') IS NULL";
        if connection.query(is_missing).await?.count() > 0 {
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

    async fn read(&self, keys: &[Vec<u8>]) -> Result<(Transaction, i64, Vec<Row>), BoxError> {
        let statements = format!(
            "{}; {}; SELECT key, value, expires_at FROM sluice_limits WHERE key = ANY ({})",
            self.begin,
            lock_and_tell_time(keys),
            array_literal(keys)
        );
        let connection = self.connection().await?;
        let mut found = connection.query(&statements).await?;
        let time = found.next().ok_or("the server tells no time")?;
        let seconds: f64 = text(&time, time.len() - 1)?.parse()?;
        let row = |row| {
            Ok(Row {
                key: bytes(&row, 0)?,
                value: bytes(&row, 1)?,
                expires_at: text(&row, 2)?.parse()?,
            })
        };
        let rows = found.map(row).collect::<Result<_, BoxError>>()?;
        Ok((
            Transaction { connection, writes: String::new() },
            (seconds * 1e6).round() as i64,
            rows,
        ))
    }

    async fn write(
        &self,
        Transaction { connection, writes }: &mut Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        // An error here is known to have changed nothing, unlike the same one from the commit.
        if connection.client.is_closed() {
            return Err("the server has closed the connection".into());
        }
        let values = |row: &Row| {
            format!("({}, {}, {})", literal(&row.key), literal(&row.value), row.expires_at)
        };
        if !rows.is_empty() {
            write!(
                writes,
                "INSERT INTO sluice_limits (key, value, expires_at) VALUES {} ON CONFLICT (key) \
                 DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at; ",
                rows.iter().map(values).collect::<Vec<_>>().join(",")
            )?;
        }
        if !deleted.is_empty() {
            write!(
                writes,
                "DELETE FROM sluice_limits WHERE key = ANY ({}); ",
                array_literal(&deleted)
            )?;
        }
        Ok(())
    }

    async fn commit(
        &self,
        Transaction { connection, writes }: Transaction,
    ) -> Result<(), BoxError> {
        match connection.client.batch_execute(&(writes + "COMMIT")).await {
            Ok(()) => *lock(&self.idle) = Some(connection),
            Err(error) if is_rolled_back(&error) => return Err(RolledBack(error.into()).into()),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        // In a transaction, for its settings.
        let statements = format!(
            "{}; SELECT key, expires_at FROM sluice_limits WHERE key > {} ORDER BY key LIMIT {limit}; COMMIT",
            self.begin,
            literal(after)
        );
        let connection = self.connection().await?;
        let rows = connection.query(&statements).await?;
        *lock(&self.idle) = Some(connection);
        rows.map(|row| Ok((bytes(&row, 0)?, text(&row, 1)?.parse()?))).collect()
    }
}
