//! The memory store.
//!
//! A rule's keys are spread over shards. Each shard has a [`table`] in which a key takes 16 bytes: a
//! fingerprint and one 64-bit *word* of state. A bucket needs no more, so [`counts`] updates its word
//! without a lock. Everything else happens under the shard's lock, in [`keys`]: adding a key, the rest
//! of a larger state, a key's [`holds`] and its block, and the [`queue`] of a key that has waiters.
//! [`eviction`] takes keys away again.

mod access;
mod blocks;
pub(crate) mod counts;
mod eviction;
mod flows;
mod holds;
mod keys;
mod plan_tags;
mod queue;
mod slot_queue;
pub(crate) mod stats;
mod table;
mod turn_queue;

use crate::sync;
