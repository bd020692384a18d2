//! What a database implements in order to keep the counts.

use std::fmt;

/// Any error. Its text and that of its sources are logged, so they must hold no password.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// One row of the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Up to 40 bytes.
    pub key: Vec<u8>,
    /// Mostly under 50 bytes. A long sliding log can take 200 kB.
    pub value: Vec<u8>,
    /// In microseconds since 1970, on the database's clock. From then on the row counts as absent.
    pub expires_at: i64,
}

/// A table of [`Row`]s with transactions, for [`Store::from_database`](crate::Store::from_database). The
/// [guide](crate::guide::own_store) has a whole one.
///
/// A store runs one transaction at a time: `read`, then `write` if anything has changed, then `commit`. The
/// methods run on a tokio thread that all stores share, so they must not block. Any call may be cancelled.
pub trait Database: Send + Sync + 'static {
    /// An open transaction. Dropping it must roll it back and free its locks.
    type Transaction: Send;

    /// Begins a transaction, and locks `keys` until it ends, also those that have no row. They are distinct
    /// and sorted, so locking them in their order cannot deadlock.
    ///
    /// Returns the transaction, the time once it has the locks, in microseconds since 1970, and the latest
    /// committed rows of those keys, in any order. Expired rows may be among them.
    fn read(
        &self,
        keys: &[Vec<u8>],
    ) -> impl Future<Output = Result<(Self::Transaction, i64, Vec<Row>), BoxError>> + Send;

    /// Inserts or replaces `rows`, and deletes the rows of the keys in `deleted`. The transaction has
    /// locked all those keys, and none comes twice.
    fn write(
        &self,
        transaction: &mut Self::Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Requests pass only after this has returned. After an error from it, the store reads the rows again
    /// to learn whether they were written.
    fn commit(
        &self,
        transaction: Self::Transaction,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// The first `limit` keys that sort after `after`, in the order of their bytes, each with its row's
    /// `expires_at`. Expired rows are listed too, since that is how the store finds them.
    fn list(
        &self,
        after: &[u8],
        limit: u32,
    ) -> impl Future<Output = Result<Vec<(Vec<u8>, i64)>, BoxError>> + Send;
}

/// An error from [`Database::commit`] after which nothing can have been committed.
#[derive(Debug)]
#[cfg_attr(
    not(any(feature = "sqlite", feature = "postgres")),
    allow(dead_code, reason = "only the built-in databases make one")
)]
pub(super) struct RolledBack(pub BoxError);

impl fmt::Display for RolledBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for RolledBack {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}
