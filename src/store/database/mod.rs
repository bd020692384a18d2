//! Counts in a database that only stores bytes. [`remote`](super::remote) batches the calls and handles outages.
//!
//! The [`store`] has one [`connection`], which runs each batch as a [`transaction`] of the public
//! [`interface`]: it locks and reads the batch's rows, lets [`decide`] apply the algorithms, and writes what
//! has changed. The same transaction deletes the expired rows that the [`sweep`] has found. A [`query`] is a
//! transaction of its own. SQLite and
//! PostgreSQL implement the interface as a user's own database does.

mod connection;
mod decide;
pub(crate) mod interface;
#[cfg(feature = "postgres")]
pub(super) mod postgres;
mod query;
mod row_key;
#[cfg(feature = "sqlite")]
pub(super) mod sqlite;
pub(super) mod store;
mod sweep;
#[cfg(all(test, feature = "sqlite", feature = "postgres", feature = "toml"))]
mod tests;
mod transaction;
