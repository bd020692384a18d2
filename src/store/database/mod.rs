//! Counts in a database that only stores bytes. [`remote`](super::remote) batches the calls and handles outages.
//!
//! The [`store`] has one [`connection`], which runs each batch as a [`transaction`] of the public
//! [`interface`]: it locks and reads the batch's rows, lets [`decide`] apply the algorithms, and writes what
//! has changed. The same transaction deletes the expired rows that the [`sweep`] has found. A [`query`] is a
//! transaction of its own. SQLite and
//! PostgreSQL implement the interface as a user's own database does.
//!
//! An instance runs one transaction at a time. The time goes into commits, so a second one would only halve the batches.
//!
//! The drivers are rusqlite and tokio-postgres, and not sqlx. A program can link only one `libsqlite3-sys`, and rusqlite's
//! API is steady enough to accept a wide range of versions. tokio-postgres sends several statements in one round trip.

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
