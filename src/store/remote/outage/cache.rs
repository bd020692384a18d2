//! What the store last said of each key, under the whole limit. It refills with time, as the store's count does.
//!
//! It also has the keys' blocks, those from an outage too. Of a concurrency rule it has nothing else.

use super::table::Table;
use crate::algorithm::Level;
use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::store::check::{Check, Ending, Receipt, Status};
use crate::store::memory::stats::TableStats;
use crate::time::Nanos;

pub(crate) struct Cache(Table);

impl Cache {
    pub(crate) fn new(rule: &CheckedRule, clock: &Clock, previous: Option<&Self>) -> Self {
        let without_tenants = CheckedRule { fair_by: None, ..rule.clone() };
        Self(Table::new(without_tenants, clock, previous.map(|old| &old.0)))
    }

    fn check(&self, check: &Check) -> Check {
        Check { tenant: None, ..self.0.check(check) }
    }

    /// With no `blocked_for`, the key's block stays as it is.
    pub(crate) fn set(&self, check: &Check, level: Level, blocked_for: Option<Nanos>) {
        self.0.store.set_level(&self.check(check), level, blocked_for);
    }

    /// The status that the store would give the request, if nothing has been charged since its last answer.
    pub(crate) fn status(&self, check: &Check) -> Status {
        self.0.store.peek(&self.check(check))
    }

    /// Follows the settlement of a charge that the store has granted.
    pub(super) fn settle(&self, check: &Check, actual: u64) {
        self.0.store.end(&self.check(check), Receipt::default(), Ending::Settle(actual));
    }

    pub(crate) fn reset(&self, check: &Check) {
        self.0.store.reset(&self.check(check));
    }

    pub(crate) fn ban(&self, check: &Check, time: Nanos) {
        self.0.store.block(&self.check(check), time, true);
    }

    /// Moves the key up the rule's `block_for`. Returns how long it is blocked for.
    pub(super) fn strike(&self, check: &Check) -> Nanos {
        self.0.store.strike(&self.check(check))
    }

    pub(crate) fn sweep(&self) {
        self.0.store.sweep_while_due();
    }

    pub(crate) fn stats(&self) -> &TableStats {
        self.0.store.stats()
    }
}
