//! One request's record at one rule.

use std::borrow::Borrow;
use std::sync::Arc;

use super::rule::ActiveRule;
use super::usage::Usage;
use crate::algorithm::{Level, Numbers};
use crate::store::{Check, Ending, Receipt, Status};
use crate::time::{Nanos, scale_up};

/// A borrowed or an owned `Arc` of a rule. A request borrows its rules until it has to wait, since
/// all threads would contend for their reference counts.
pub(crate) trait RuleRef: Borrow<Arc<ActiveRule>> + Sized {
    /// The inline array of an acquisition's charges. More charges than this need an allocation.
    type InlineCharges: smallvec::Array<Item = Charge<Self>>;
    /// Borrowed rules belong to one policy. Owned ones may belong to limiters with different clocks.
    const SHARES_ONE_CLOCK: bool;
}

impl RuleRef for &Arc<ActiveRule> {
    type InlineCharges = [Charge<Self>; 4];
    const SHARES_ONE_CLOCK: bool = true;
}

impl RuleRef for Arc<ActiveRule> {
    type InlineCharges = [Charge; 1];
    const SHARES_ONE_CLOCK: bool = false;
}

/// What a request asks of one rule, and what came of it.
#[derive(Clone, Copy)]
pub(crate) struct Charge<R = Arc<ActiveRule>> {
    pub rule: R,
    pub check: Check,
    /// The longest that the request may wait, counted from its arrival. `check` has what is left of that.
    pub max_wait: Nanos,
    /// What the request has taken, until that is refunded, settled or final.
    pub receipt: Option<Receipt>,
    /// The last known status of the request's key, with the reason if this rule refuses the request.
    pub status: Status,
    /// For a refused request: whether `status` is up to date, so that the store need not be asked.
    pub has_status: bool,
    /// Whether a store has counted the request. False if the request was let through during an outage.
    is_counted: bool,
    pub waited: Option<Nanos>,
}

impl<R> Charge<R> {
    #[inline(always)]
    pub(crate) fn new(rule: R, check: Check) -> Self {
        let (max_wait, status) = (check.max_wait, Status::default());
        let (has_status, is_counted) = (false, false);
        Self { rule, check, max_wait, receipt: None, status, has_status, is_counted, waited: None }
    }

    /// A copy of the charge with another kind of reference to its rule: borrowed, owned or a `RuleId`.
    #[inline]
    pub(crate) fn with_rule<Other>(&self, rule: Other) -> Charge<Other> {
        let Self { check, max_wait, receipt, status, has_status, is_counted, waited, .. } = *self;
        Charge { rule, check, max_wait, receipt, status, has_status, is_counted, waited }
    }

    /// Records what the store has granted, and what the key has left after it.
    #[inline]
    pub(crate) fn note_grant(&mut self, receipt: Receipt, level: Level) {
        (self.receipt, self.is_counted) = (Some(receipt), receipt.is_counted());
        self.status.level = level;
    }

    /// Records a refused request's status under this rule. A reason that is already known is kept.
    pub(super) fn set_status(&mut self, status: Status) {
        self.status = Status { refusal: self.status.refusal.or(status.refusal), ..status };
        self.has_status = true;
    }
}

impl<R: RuleRef> Charge<R> {
    #[inline]
    pub(crate) fn rule(&self) -> &Arc<ActiveRule> {
        self.rule.borrow()
    }

    #[inline]
    pub(super) fn to_owned(&self) -> Charge {
        self.with_rule(Arc::clone(self.rule()))
    }

    /// Refunds, settles or releases what the request has taken. False if there is nothing left to end.
    #[inline]
    pub(super) fn end(&mut self, ending: Ending) -> bool {
        let Some(receipt) = self.receipt.take() else { return false };
        self.rule().store.end(&self.check, receipt, ending);
        if let Ending::Settle(actual) = ending {
            self.status.level = self.level_after_settling(actual);
        }
        true
    }

    /// Replaces the estimate by the true `cost`. False if it is already settled, or the limit has no rate.
    pub(crate) fn settle(&mut self, cost: u64) -> bool {
        self.rule().limit.has_rate() && self.end(Ending::Settle(cost))
    }

    /// Refunds a hold, but keeps the receipt, so that the true cost can still be settled later.
    pub(crate) fn refund_unless_settled(&mut self) {
        let receipt = self.receipt;
        if self.settle(0) {
            (self.check.cost, self.receipt) = (0, receipt);
        }
    }

    /// Makes the estimate final, so that it can be neither refunded nor settled. This ends a hold.
    pub(crate) fn make_final(&mut self) {
        if self.rule().is_hold(self.check.cost) {
            self.end(Ending::Settle(self.check.cost));
        }
        self.receipt = None;
    }

    /// A store returns no level for a settlement, so the new level is worked out from the old one.
    fn level_after_settling(&self, actual: u64) -> Level {
        let Numbers { count, period, capacity, .. } = self.check.plan.numbers;
        let (mut level, estimate) = (self.status.level, self.check.cost);
        level.used = level.used.saturating_add(actual).saturating_sub(estimate);
        level.held = level.held.saturating_sub(estimate);
        level.remaining = capacity.saturating_sub(level.used);
        if self.rule().limit.refills {
            let [actual, estimate] = [actual, estimate].map(|cost| scale_up(cost, period, count));
            level.whole_in = level.whole_in.saturating_add(actual).saturating_sub(estimate);
        } else if level.used == 0 {
            level.whole_in = 0;
        }
        level
    }

    /// Counts what the rule did with the request. `label` gives the readable key.
    #[inline]
    pub(super) fn count(&self, label: &impl Fn(&ActiveRule) -> String) {
        let Status { refusal, wait, .. } = self.status;
        match if refusal.is_some() { Some(wait) } else { self.waited } {
            None => self.rule().count_pass(),
            Some(wait) => {
                self.rule().count_event(self.check.key, Status { wait, ..self.status }, label)
            }
        }
    }

    /// Whether this rule appears in an admitted request's quota headers and usage.
    #[inline]
    fn is_reported(&self) -> bool {
        self.is_counted && !self.rule().shadow && self.rule().limit.has_quota
    }

    /// The usage of an admitted request's key, if the rule [is reported](Self::is_reported).
    pub(crate) fn usage(&self) -> Option<Usage> {
        self.rule().usage(&self.check, self.status.level).filter(|_| self.is_reported())
    }
}

/// Settles the charges of the rules that are `chosen`. False if none was left to settle.
pub(crate) fn settle_all(
    charges: &mut [Charge],
    chosen: impl Fn(&ActiveRule) -> bool,
    cost: u64,
) -> bool {
    let charges = charges.iter_mut().filter(|charge| chosen(charge.rule()));
    charges.fold(false, |has_settled, charge| charge.settle(cost) | has_settled)
}

/// Of an admitted request's charges, the one with the smallest share of its quota left.
#[inline]
pub(crate) fn tightest<R: RuleRef>(charges: &[Charge<R>]) -> Option<&Charge<R>> {
    // a / A < b / B exactly when a · B < b · A, which needs no division.
    let scaled = |charge: &Charge<R>, other: &Charge<R>| {
        u128::from(charge.status.level.remaining) * u128::from(other.check.plan.numbers.capacity)
    };
    let reported = charges.iter().filter(|charge| charge.is_reported());
    reported.min_by(|a, b| scaled(a, b).cmp(&scaled(b, a)))
}
