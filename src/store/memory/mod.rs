//! The memory store.
//!
//! A rule's keys are spread over shards. Each shard has a [`table`] in which a key takes 16 bytes:
//! a fingerprint and one word of state. A bucket needs no more, so [`counts`] updates its word
//! without a lock. Everything else happens under the shard's lock, in [`keys`]: adding a key, the
//! rest of a larger state, and the [`queue`] of a key that has waiters.

mod access;
pub(crate) mod counts;
mod fair_queue;
mod flows;
mod keys;
mod plan_tags;
mod queue;
mod slot_queue;
pub(crate) mod stats;
mod table;
mod tenant_uses;
mod turn_queue;

use crate::sync;
