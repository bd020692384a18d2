//! What the store last said of each key, under the whole limit. It refills with time, as the store's count does.
//!
//! It also has the keys' blocks, those from an outage too. Of a concurrency rule it has nothing else.

use std::sync::Arc;

use crate::algorithm::Level;
use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::store::check::{Check, Ending, Receipt, Status};
use crate::store::memory::stats::TableStats;
use crate::store::memory::store::MemoryStore;
use crate::time::Nanos;

pub(crate) struct Cache(MemoryStore);

impl Cache {
    pub(crate) fn new(rule: &CheckedRule, clock: &Clock, previous: Option<&Self>) -> Self {
        let without_tenants = CheckedRule { fair_by: None, ..rule.clone() };
        Self(MemoryStore::following(previous.map(|old| &old.0), Arc::new(without_tenants), clock))
    }

    /// With no `blocked_for`, the key's block stays as it is.
    pub(crate) fn set(&self, check: &Check, level: Level, blocked_for: Option<Nanos>) {
        self.0.set_level(&without_tenant(check), level, blocked_for);
    }

    /// The status that the store would give the request, if nothing has been charged since its last answer.
    pub(crate) fn status(&self, check: &Check) -> Status {
        self.0.peek(&without_tenant(check))
    }

    /// Follows the settlement of a charge that the store has granted.
    pub(super) fn settle(&self, check: &Check, actual: u64) {
        self.0.end(&without_tenant(check), Receipt::default(), Ending::Settle(actual));
    }

    pub(crate) fn reset(&self, check: &Check) {
        self.0.reset(&without_tenant(check));
    }

    pub(crate) fn block(&self, check: &Check, time: Nanos) {
        self.0.block(&without_tenant(check), time);
    }

    pub(crate) fn unblock(&self, check: &Check) {
        self.0.unblock(&without_tenant(check));
    }

    /// Moves the key up the rule's `block_for`. Returns how long it is blocked for.
    pub(super) fn strike(&self, check: &Check) -> Nanos {
        self.0.strike(&without_tenant(check))
    }

    pub(crate) fn sweep(&self) {
        self.0.sweep_while_due();
    }

    pub(crate) fn stats(&self) -> &TableStats {
        self.0.stats()
    }
}

fn without_tenant(check: &Check) -> Check {
    Check { tenant: None, ..*check }
}
