//! A memory store for the keys of a shared rule, which bounds their number and drops those that have recovered.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::RandomState;

use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::store::check::Check;
use crate::store::memory::store::MemoryStore;

pub(super) struct Table {
    pub store: MemoryStore,
    /// Anyone can compute a digest, so the table gets a seeded hash of it.
    hasher: RandomState,
}

impl Table {
    pub(super) fn new(rule: CheckedRule, clock: &Clock, previous: Option<&Self>) -> Self {
        let rule = Arc::new(rule);
        match previous {
            Some(old) => Self { store: old.store.carry_over(rule), hasher: old.hasher.clone() },
            None => Self {
                store: MemoryStore::new(rule, clock.clone()),
                hasher: RandomState::default(),
            },
        }
    }

    /// The same check, with the key that it has in this table.
    pub(super) fn check(&self, check: &Check) -> Check {
        Check { key: self.hasher.hash_one(check.key).into(), ..*check }
    }
}
