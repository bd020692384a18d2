//! The memory store.
//!
//! Every key has a [`table::Slot`]: its fingerprint and one word, the time at which it will have
//! recovered. For a plain bucket that word is the whole state, and a request reads and swaps it
//! without a lock. Anything larger (a window, slots, waiters, another plan's numbers) is an
//! [`entry::Entry`] beside the table, under the lock of the key's [`shard::Shard`].

pub(crate) mod counts;
mod entry;
mod queue;
mod shard;
mod slots;
mod stats;
mod table;

use crate::sync;
