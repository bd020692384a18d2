//! What a limiter gives to a call that it has admitted.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::rule_id::RuleId;
use crate::algorithm::{Completion, Level};
use crate::clock::Stopwatch;
use crate::engine::{ActiveRule, Charge, Grant, Usage};
use crate::monitor::counters::RuleCounters;
use crate::rule_name::RuleName;
use crate::store::{Check, Receipt, Status};
use crate::sync::lock;
use crate::time::Nanos;

/// A permit that is dropped within this time has guarded no work.
const AT_ONCE: Nanos = 100_000;
/// How many of a rule's first permits are timed.
const TIMED_PERMITS: u64 = 16;

/// Proof that a call was admitted. Dropping it frees the call's concurrency slots, so bind it to a name
/// for as long as the work lasts.
///
/// Under a rate it can be dropped at once, and the cost stays charged.
pub struct Permit {
    kind: Kind,
    /// Whether its claim named a rate that did not count the call, as under an unlimited plan.
    pub(super) lacks_a_rate: bool,
}

enum Kind {
    Paid(Mutex<Paid>),
    Open(Grant, Option<Box<DropTimer>>),
}

/// The charge of a single rule that needs no ending, unless the caller settles it.
struct Paid {
    rule: RuleLink,
    check: Check,
    /// `None` once it is settled.
    receipt: Option<Receipt>,
    level: Level,
}

pub(super) enum RuleLink {
    Registered(RuleId),
    Owned(Arc<ActiveRule>),
}

/// Catches `limiter.acquire(…).await?;` under slots. `#[must_use]` would warn under rates too.
struct DropTimer {
    rule: RuleName,
    counters: Arc<RuleCounters>,
    stopwatch: Stopwatch,
}

impl Permit {
    pub(super) const EMPTY: Self = Self::new(Kind::Open(Grant::EMPTY, None));

    #[inline(always)]
    const fn new(kind: Kind) -> Self {
        Self { kind, lacks_a_rate: false }
    }

    #[inline(always)]
    pub(super) fn paid(rule: RuleLink, check: Check, receipt: Receipt, level: Level) -> Self {
        Self::new(Kind::Paid(Mutex::new(Paid { rule, check, receipt: Some(receipt), level })))
    }

    /// `slots` is one of the grant's rules that has slots, if any has.
    #[inline]
    pub(super) fn open(grant: Grant, slots: Option<&Arc<ActiveRule>>) -> Self {
        let timed = slots.filter(|rule| rule.counters.timed_permits.load(Relaxed) < TIMED_PERMITS);
        Self::new(Kind::Open(grant, timed.map(DropTimer::start)))
    }

    /// Replaces the cost that was charged by the true one, once. An excess becomes debt, and a surplus
    /// goes back at once. Returns `false` if it has been settled, or no rate applied to the call.
    ///
    /// Of a [claim](crate::Claim) at several rates, it settles those whose rules have
    /// [`settle`](crate::Rule::settle). [`settle_for`](Self::settle_for) gives any of them its own cost.
    pub fn settle(&self, cost: u64) -> bool {
        let is_one_of_several = self.lacks_a_rate
            || matches!(&self.kind, Kind::Open(grant, _)
                if grant.open_charges().is_some_and(|open| has_several_rates(&open.charges())));
        self.settle_where(|rule| !is_one_of_several || rule.has_holds, cost)
    }

    pub(super) fn settle_where(&self, chosen: impl Fn(&ActiveRule) -> bool, cost: u64) -> bool {
        match &self.kind {
            Kind::Open(grant, _) => {
                grant.open_charges().is_some_and(|open| open.settle(chosen, cost))
            }
            Kind::Paid(paid) => {
                let mut paid = lock(paid);
                let Some(mut charge) = paid.charge().filter(|charge| chosen(charge.rule())) else {
                    return false;
                };
                let has_settled = charge.settle(cost);
                (paid.receipt, paid.level) = (charge.receipt, charge.latest_level());
                has_settled
            }
        }
    }

    pub(super) fn usage_where(&self, chosen: impl Fn(&ActiveRule) -> bool) -> Option<Usage> {
        let usage = |charge: &Charge| Some(charge.usage().filter(|_| chosen(charge.rule()))?.1);
        match &self.kind {
            Kind::Open(grant, _) => grant.open_charges()?.charges().iter().find_map(usage),
            Kind::Paid(paid) => usage(&lock(paid).charge()?),
        }
    }

    /// Tells a breaker that the call succeeded. A permit that is dropped without a result counts as
    /// cancelled there, and as a success under an adaptive limit.
    pub fn succeed(self) {
        self.report(Completion::Succeeded);
    }

    /// Tells a breaker or an adaptive limit that the call failed.
    pub fn fail(self) {
        self.report(Completion::Failed);
    }

    /// The same for a call that failed because the service is overloaded: it timed out, or was turned
    /// away as by a 429 or 503. An adaptive limit falls if many calls end so.
    pub fn overloaded(self) {
        self.report(Completion::Unavailable);
    }

    fn report(self, completion: Completion) {
        if let Kind::Open(grant, timer) = self.kind {
            grant.report(completion);
            // The caller has shown that it keeps its permits.
            if let Some(timer) = timer {
                timer.counters.timed_permits.store(TIMED_PERMITS, Relaxed);
            }
        }
    }
}

/// Whether one number cannot be the cost of them all, as for requests and tokens. That is logged if
/// no rule says that it is meant.
fn has_several_rates(charges: &[Charge]) -> bool {
    let mut rates = charges.iter().map(Charge::rule).filter(|rule| rule.limit.has_rate());
    let Some(first) = rates.next() else { return false };
    let has_several = rates.any(|rule| !rule.is_same_as(first));
    if has_several
        && !charges.iter().any(|charge| charge.rule().has_holds)
        && first.counters.ambiguous_settle_warning.is_first()
    {
        let fix = "name the limiter with `Permit::settle_for`";
        tracing::warn!(
            rule = first.name.as_str(),
            "`settle` cannot tell which rate of a claim is meant: {fix}"
        );
    }
    has_several
}

impl Paid {
    /// `None` if the rule's limiter is gone.
    fn charge(&self) -> Option<Charge> {
        let rule = match &self.rule {
            RuleLink::Registered(id) => id.rule()?,
            RuleLink::Owned(rule) => Arc::clone(rule),
        };
        let mut charge = Charge::new(rule, self.check);
        (charge.receipt, charge.level) = (self.receipt, self.level);
        charge.status = Some(Status { level: self.level, ..Status::default() });
        Some(charge)
    }
}

impl DropTimer {
    #[cold]
    fn start(rule: &Arc<ActiveRule>) -> Box<Self> {
        Box::new(Self {
            rule: rule.name,
            counters: Arc::clone(&rule.counters),
            stopwatch: Stopwatch::start(rule.clock(), AT_ONCE),
        })
    }
}

impl Drop for DropTimer {
    /// Warns once most of the permits so far were dropped at once. So one that was preempted hides
    /// nothing, and an early return is no alarm once a permit has been kept.
    fn drop(&mut self) {
        let is_at_once = !self.stopwatch.has_run_out();
        let counters = &self.counters;
        let timed = counters.timed_permits.fetch_add(1, Relaxed) + 1;
        if is_at_once
            && (counters.dropped_permits.fetch_add(1, Relaxed) + 1) * 2 > timed
            && counters.dropped_permit_warning.is_first()
        {
            tracing::warn!(
                rule = self.rule.as_str(),
                "a permit was dropped at once, which frees its slot: keep it while the work lasts, \
                 as in `let _permit = limiter.acquire(key, 1).await?;`"
            );
        }
    }
}

opaque_debug!(Permit);
