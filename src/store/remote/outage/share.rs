//! This instance's share of a rate limit, counted in memory during an outage.

use std::sync::Arc;

use crate::algorithm::{CheckedLimit, Level};
use crate::clock::{CachedTime, Clock};
use crate::config::{CheckedPlan, CheckedRule};
use crate::store::check::{Check, Decision, Ending, Receipt};
use crate::store::memory::store::MemoryStore;

pub(crate) struct Share {
    table: MemoryStore,
    /// The rule's own limit, before it is divided.
    whole: CheckedLimit,
}

/// One request at its key in a [`Share`].
pub(super) struct ShareKey<'a> {
    table: &'a MemoryStore,
    /// With the share's numbers.
    pub check: Check,
    whole_capacity: u64,
    instances: u64,
}

impl Share {
    pub(crate) fn new(rule: &CheckedRule, clock: &Clock, previous: Option<&Self>) -> Self {
        // To be over one instance's share is no strike.
        let without_strikes = CheckedRule { block_for: None, ..rule.clone() };
        let previous = previous.map(|old| &old.table);
        let table = MemoryStore::following(previous, Arc::new(without_strikes), clock);
        Self { table, whole: rule.limit }
    }

    /// The numbers come with each request, so they follow a reload and the number of `instances`.
    pub(super) fn key(&self, check: &Check, instances: u64) -> ShareKey<'_> {
        let numbers = self.whole.share_of(check.plan.numbers, instances);
        let plan = CheckedPlan { numbers, table_index: None, ..check.plan };
        let whole_capacity = check.plan.numbers.capacity;
        let check = Check { plan, ..*check };
        ShareKey { table: &self.table, check, whole_capacity, instances }
    }

    pub(crate) fn sweep(&self) {
        self.table.sweep_while_due();
    }
}

impl ShareKey<'_> {
    /// Starts the key with its part of the `whole` level.
    pub(super) fn start_from(&self, whole: Level, rounds_down: bool) {
        let used = self.part_of(whole.used, rounds_down);
        let held = used - self.part_of(whole.used - whole.held, rounds_down);
        self.table.set_level(&self.check, Level { used, held, ..whole }, None);
    }

    /// How much of the share is used, if it has its part of what `used` leaves of the whole limit. If that
    /// `rounds_down`, the fleet's parts add up to no more than is left. An unused key has its whole share.
    pub(super) fn part_of(&self, used: u64, rounds_down: bool) -> u64 {
        let (left, instances) = (self.whole_capacity.saturating_sub(used), self.instances);
        let left =
            if rounds_down && used > 0 { left / instances } else { left.div_ceil(instances) };
        let debt = used.saturating_sub(self.whole_capacity).div_ceil(instances);
        self.check.plan.numbers.capacity.saturating_sub(left).saturating_add(debt)
    }

    pub(super) fn acquire(&self) -> Decision {
        self.table.acquire(&self.check, &mut CachedTime::default())
    }

    /// Charges the request whether or not it fits.
    pub(super) fn force(&self) {
        let free = Check { cost: 0, ..self.check };
        self.table.end(&free, Receipt::default(), Ending::Settle(self.check.cost));
    }

    pub(super) fn level(&self) -> Level {
        self.table.peek(&self.check).level
    }

    pub(super) fn end(&self, receipt: Receipt, ending: Ending) {
        self.table.end(&self.check, receipt, ending);
    }

    /// Follows this instance's part of a settlement for a charge that the store has granted.
    pub(super) fn follow_settlement(&self, actual: u64) {
        let [cost, actual] = [self.check.cost, actual].map(|whole| whole.div_ceil(self.instances));
        let check = Check { cost, ..self.check };
        self.table.end(&check, Receipt::default(), Ending::Settle(actual));
    }
}
