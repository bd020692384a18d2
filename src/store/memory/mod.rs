//! The memory store.
//!
//! A rule's keys are spread over shards. Each shard has a [`table`] in which a key takes 16 bytes: a
//! fingerprint and one 64-bit *word* of state. A bucket needs no more, so [`store`] updates its word
//! without a lock. Everything else happens under the shard's lock, in [`shard`]: adding a key, the rest
//! of a larger state, a key's [`holds`] and its block, and the [`queue`] of a key that has waiters.
//! [`eviction`] takes keys away again.

mod blocks;
mod eviction;
mod flows;
mod holds;
mod plan_tags;
mod queue;
mod request;
mod shard;
mod slot_queue;
pub(crate) mod stats;
pub(crate) mod store;
mod table;
mod turn_queue;

use crate::sync;
