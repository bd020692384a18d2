//! What an acquisition knows of each of its rules.

use std::borrow::Borrow;
use std::sync::Arc;

use super::quota::{Quota, QuotaReport, Usage};
use super::rule::ActiveRule;
use crate::algorithm::{Level, Numbers};
use crate::clock::CachedTime;
use crate::config::CheckedRule;
use crate::reason::Reason;
use crate::store::{Check, Decision, Ending, Receipt, Status};
use crate::time::{Nanos, scale_up};

/// A borrowed or an owned `Arc` of a rule. A request borrows its rules until it has to wait, since
/// all threads would contend for their reference counts.
pub(crate) trait RuleRef: Borrow<Arc<ActiveRule>> + Sized {
    /// The charges that an acquisition holds without allocating.
    type InPlace: smallvec::Array<Item = Charge<Self>>;
    /// Borrowed rules are one policy's. Owned ones may be those of several limiters.
    const SHARES_ONE_CLOCK: bool;
}

impl RuleRef for &Arc<ActiveRule> {
    type InPlace = [Charge<Self>; 4];
    const SHARES_ONE_CLOCK: bool = true;
}

impl RuleRef for Arc<ActiveRule> {
    type InPlace = [Charge; 1];
    const SHARES_ONE_CLOCK: bool = false;
}

/// One request's record at one rule: what it asks, and what came of it.
#[derive(Clone, Copy)]
pub(crate) struct Charge<R = Arc<ActiveRule>> {
    rule: R,
    pub check: Check,
    /// The longest it may wait, counted from its arrival. `check` has what is left of that.
    pub max_wait: Nanos,
    /// What it has taken, until that is refunded, settled or final.
    pub receipt: Option<Receipt>,
    /// What the key had left after that.
    pub level: Level,
    pub waited: Option<Nanos>,
    /// Why this rule refused it.
    pub refused: Option<Reason>,
    /// How it stands under this rule. Known only once some rule has refused it, or it has been settled.
    pub status: Option<Status>,
}

impl<R: RuleRef> Charge<R> {
    #[inline]
    pub(crate) fn new(rule: R, check: Check) -> Self {
        let (receipt, level, waited, refused, status) = Default::default();
        Self { rule, check, max_wait: check.max_wait, receipt, level, waited, refused, status }
    }

    pub(crate) fn rule(&self) -> &Arc<ActiveRule> {
        self.rule.borrow()
    }

    /// The rule's numbers, or those of the request's plan.
    pub(super) fn numbers(&self) -> Numbers {
        self.check.plan.numbers
    }

    pub(super) fn is_shadow(&self) -> bool {
        self.rule().shadow
    }

    /// Asks the rule's store. A pass is recorded here, and any other decision is returned.
    #[inline(always)]
    pub(super) fn acquire(&mut self, now: &mut CachedTime) -> Option<Decision> {
        let store = &self.rule.borrow().store;
        store.acquire(
            &self.check,
            now,
            #[inline(always)]
            |decision| match decision {
                Decision::Pass(receipt, level) => {
                    (self.receipt, self.level) = (Some(receipt), level);
                    None
                }
                // Taken apart and built again, so that the compiler need not put a pass on the stack.
                Decision::Wait(receipt, level, until) => {
                    Some(Decision::Wait(receipt, level, until))
                }
                Decision::Refuse(status) => Some(Decision::Refuse(status)),
                Decision::NeedsRedis => Some(Decision::NeedsRedis),
            },
        )
    }

    /// Ends what the request has taken. False if that has been done, or it took nothing.
    #[inline]
    pub(super) fn end(&mut self, ending: Ending) -> bool {
        let Some(receipt) = self.receipt.take() else { return false };
        self.rule().store.end(&self.check, receipt, ending);
        if let (Ending::Settle(actual), true) = (ending, receipt.is_counted()) {
            self.status =
                Some(Status { level: self.level_after_settling(actual), ..Status::default() });
        }
        true
    }

    /// Replaces the cost by the true one. False if that has been done, or the limit has no rate.
    pub(crate) fn settle(&mut self, cost: u64) -> bool {
        self.rule().limit.has_rate() && self.end(Ending::Settle(cost))
    }

    /// Refunds a hold, but lets the true cost be settled later all the same.
    pub(crate) fn refund_unless_settled(&mut self) {
        let receipt = self.receipt;
        if self.settle(0) {
            (self.check.cost, self.receipt, self.level) = (0, receipt, self.latest_level());
        }
    }

    /// Lets the charge of a rate stand as it is. A hold stops being one.
    pub(crate) fn make_final(&mut self) {
        if self.rule().has_holds && self.check.cost > 0 {
            self.end(Ending::Settle(self.check.cost));
        }
        self.receipt = None;
    }

    /// Worked out from the level at admission, since a store does not answer a settlement.
    fn level_after_settling(&self, actual: u64) -> Level {
        let (Numbers { count, period, capacity, .. }, estimate) = (self.numbers(), self.check.cost);
        let used = self.level.used.saturating_add(actual).saturating_sub(estimate);
        let held = self.level.held.saturating_sub(estimate);
        let mut level =
            Level { used, held, remaining: capacity.saturating_sub(used), ..self.level };
        if self.rule().limit.refills {
            let time = |cost| scale_up(cost, period, count);
            level.whole_in =
                level.whole_in.saturating_add(time(actual)).saturating_sub(time(estimate));
        } else if used == 0 {
            level.whole_in = 0;
        }
        level
    }

    /// The latest that this request has learnt of its key.
    #[inline]
    pub(crate) fn latest_level(&self) -> Level {
        self.status.map_or(self.level, |status| status.level)
    }

    /// Whether an admitted request's client is told of this rule.
    #[inline]
    fn is_reported(&self) -> bool {
        let is_counted = self.receipt.map_or(self.status.is_some(), |receipt| receipt.is_counted());
        is_counted && !self.is_shadow() && self.rule().limit.has_quota
    }

    /// Counts what the rule did with the request. `label` gives the readable key.
    #[inline]
    pub(super) fn count(&self, label: &impl Fn(&ActiveRule) -> String) {
        let wait = if self.refused.is_some() { Some(self.retry_after()) } else { self.waited };
        match wait {
            None => self.rule().count_pass(),
            Some(wait) => self.rule().count_event(self.check.key, self.refused, wait, label),
        }
    }

    /// How long until the request would pass this rule, once some rule has refused it.
    pub(super) fn retry_after(&self) -> Nanos {
        self.status.map_or(0, |status| status.wait)
    }

    pub(super) fn quota(&self) -> Option<Quota> {
        self.rule().quota(self.check.plan, self.latest_level())
    }

    /// For an admitted request, unless its client is not told of this rule.
    pub(crate) fn usage(&self) -> Option<(&str, Usage)> {
        let quota = self.quota().filter(|_| self.is_reported())?;
        Some((&self.rule().name, quota.usage()))
    }

    /// What to tell the client of a request that was admitted.
    #[inline]
    pub(crate) fn quota_report(&self) -> QuotaReport<'_> {
        let Numbers { count, period, .. } = self.numbers();
        let Level { remaining, grows_in, .. } = self.latest_level();
        let CheckedRule { name, limit, .. } = &***self.rule();
        let time_to_earn = || scale_up(remaining.max(1), period, count);
        let reset = if limit.refills { time_to_earn() } else { grows_in };
        QuotaReport { rule: name.as_bytes(), count, period, remaining, reset }
    }

    #[inline]
    pub(super) fn to_owned(&self) -> Charge {
        let Self { check, max_wait, receipt, level, waited, refused, status, .. } = *self;
        let rule = Arc::clone(self.rule());
        Charge { rule, check, max_wait, receipt, level, waited, refused, status }
    }
}

/// Of an admitted request's charges, the one with the smallest share of its quota left.
#[inline]
pub(crate) fn tightest<R: RuleRef>(charges: &[Charge<R>]) -> Option<&Charge<R>> {
    // a / A < b / B exactly when a · B < b · A, which needs no division.
    let scaled = |charge: &Charge<R>, other: &Charge<R>| {
        u128::from(charge.latest_level().remaining) * u128::from(other.numbers().capacity)
    };
    let reported = charges.iter().filter(|charge| charge.is_reported());
    reported.min_by(|a, b| scaled(a, b).cmp(&scaled(b, a)))
}
