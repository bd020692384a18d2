//! What decides for a rule while Redis is out of reach.
//!
//! Under `on_store_error = "local"` that is a memory store with this instance's share of the limit.
//! It follows Redis's answers all along, so a key that is spent when an outage begins stays spent.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::RandomState;

use crate::algorithm::{CheckedLimit, Level};
use crate::clock::{CachedTime, Clock};
use crate::config::{CheckedPlan, CheckedRule, OnStoreError};
use crate::reason::Reason;
use crate::store::check::{Check, Decision, Ending, Receipt, Status};
use crate::store::memory::stats::TableStats;
use crate::store::memory::store::MemoryStore;
use crate::time::{Nanos, UNKNOWN_WAIT};

pub(crate) struct Fallback {
    counts: MemoryStore,
    mode: OnStoreError,
    /// The rule's own limit, before it is divided.
    whole: CheckedLimit,
    instances: u64,
    /// Anyone can compute a digest, so the table gets a seeded hash of it.
    hasher: RandomState,
}

impl Fallback {
    pub(super) fn new(
        rule: &CheckedRule,
        instances: u64,
        clock: &Clock,
        previous: Option<&Self>,
    ) -> Self {
        let plans = Arc::new(rule.plans.divided_by(instances));
        let (limit, own_plan) = (plans.limits[0], CheckedPlan::own(&plans.limits[0]));
        let share = Arc::new(CheckedRule { limit, own_plan, plans, ..CheckedRule::clone(rule) });
        let (counts, hasher) = match previous {
            Some(old) => (old.counts.carry_over(share), old.hasher.clone()),
            None => (MemoryStore::new(share, clock.clone()), RandomState::default()),
        };
        Self { counts, mode: rule.on_store_error, whole: rule.limit, instances, hasher }
    }

    pub(crate) fn stats(&self) -> &TableStats {
        self.counts.stats()
    }

    pub(crate) fn acquire(&self, check: &Check) -> Decision {
        match self.mode {
            OnStoreError::Local => {
                self.counts.acquire(&self.share_of(check), &mut CachedTime::default())
            }
            _ => self.acquire_uncounted(),
        }
    }

    /// For a call that our own queue had no time or room for. Redis is in use meanwhile, so a local
    /// count would come on top of the whole limit.
    pub(crate) fn acquire_uncounted(&self) -> Decision {
        match self.mode {
            OnStoreError::Allow => Decision::Pass(Receipt::UNCOUNTED, Level::default()),
            _ => Decision::Refuse(Status::refused(Reason::StoreDown, UNKNOWN_WAIT)),
        }
    }

    /// How the key stood when Redis last told, for the answer to a request that another rule refuses.
    pub(crate) fn estimate(&self, check: &Check) -> Status {
        let Status { refusal, wait, level } = self.counts.peek(&self.share_of(check));
        let remaining =
            level.remaining.saturating_mul(self.instances).min(check.plan.numbers.capacity);
        // A share refills more slowly than the whole, but a block ends at the same time.
        let wait =
            if self.whole.refills { (wait / self.instances).max(level.grows_in) } else { wait };
        let [used, held] = [level.used, level.held].map(|part| part.saturating_mul(self.instances));
        Status { refusal, wait, level: Level { remaining, used, held, ..level } }
    }

    pub(super) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        self.counts.end(&self.share_of(check), receipt, ending);
    }

    pub(super) fn reset(&self, check: &Check) {
        self.counts.reset(&self.share_of(check));
    }

    pub(super) fn block(&self, check: &Check, time: Nanos, is_ban: bool) {
        self.counts.block(&self.share_of(check), time, is_ban);
    }

    /// Gives the key its share of what Redis says is `remaining`.
    pub(super) fn follow(&self, check: &Check, remaining: u64) {
        let (check, share) = (self.share_of(check), remaining.div_ceil(self.instances));
        let mut own = self.counts.peek(&check).level.remaining;
        // A token less than the share comes of rounding, and is not worth starting the key anew.
        if own.saturating_add(1) < share || (own == 0 && share > 0) {
            self.counts.reset(&check);
            own = self.counts.peek(&check).level.remaining;
        }
        self.force(&check, own.saturating_sub(share));
    }

    /// The same for what would be `remaining` without the holds, and then holds this instance's share of
    /// those. In an outage they refuse, but earn no strike.
    pub(super) fn follow_with_holds(&self, check: &Check, remaining: u64, held: u64) {
        self.counts.replace_hold(&self.share_of(check), 0);
        self.follow(check, remaining);
        if held > 0 {
            self.counts.replace_hold(&self.share_of(check), held.div_ceil(self.instances));
        }
    }

    /// Settles this instance's share of one of those holds.
    pub(super) fn follow_settlement(&self, check: &Check, actual: u64) {
        let [cost, actual] = [check.cost, actual].map(|whole| whole.div_ceil(self.instances));
        self.end(&Check { cost, ..*check }, Receipt::default(), Ending::Settle(actual));
    }

    /// Charges this instance's share of tokens that a settlement adds in Redis.
    pub(super) fn follow_excess(&self, check: &Check, excess: u64) {
        self.force(&self.share_of(check), excess.div_ceil(self.instances));
    }

    /// Slots that this instance holds in Redis fill its share too, until [`end`](Self::end).
    pub(super) fn hold(&self, check: &Check) {
        self.force(&self.share_of(check), check.cost);
    }

    /// Charges `amount` whether or not it fits.
    fn force(&self, check: &Check, amount: u64) {
        if amount > 0 {
            self.counts.end(
                &Check { cost: 0, ..*check },
                Receipt::default(),
                Ending::Settle(amount),
            );
        }
    }

    fn share_of(&self, check: &Check) -> Check {
        let numbers = self.whole.share_of(check.plan.numbers, self.instances);
        let plan = CheckedPlan { numbers, ..check.plan };
        Check { key: self.hasher.hash_one(check.key).into(), plan, ..*check }
    }
}
