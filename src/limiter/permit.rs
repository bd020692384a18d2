//! What a limiter gives to a call that it has admitted.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::rule_id::RuleId;
use crate::algorithm::Completion;
use crate::clock::Stopwatch;
use crate::config::RuleName;
use crate::drop_out_of_line::DropOutOfLine;
use crate::engine::{ActiveRule, Charge, Grant, OpenCharges, RuleRef, settle_all};
use crate::monitor::counters::RuleCounters;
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
    /// The charge of a call under one rule that leaves nothing to release, kept in case the caller settles
    /// it. Its rule is a `RuleId` after `try_acquire_sync` on a limiter's own rule, and otherwise in `resource`.
    paid: Option<Mutex<Charge<Option<RuleId>>>>,
    resource: DropOutOfLine<Resource>,
    /// Whether the claim included a rate limit that did not count the call, as under an unlimited plan.
    pub(super) has_uncounted_rate: bool,
}

/// What a permit lets go of when it is dropped.
enum Resource {
    /// Wrapped so that a permit can cross `catch_unwind`. It is only used under the lock of `paid`.
    Rule(AssertUnwindSafe<Arc<ActiveRule>>),
    Grant(Grant, Option<Box<DropTimer>>),
}

/// Detects a permit for slots that is dropped at once, as in `limiter.acquire(…).await?;`. `#[must_use]`
/// cannot do that, since it would also warn under a rate, where dropping it is right.
struct DropTimer {
    rule: RuleName,
    counters: Arc<RuleCounters>,
    stopwatch: Stopwatch,
}

impl Permit {
    pub(super) const EMPTY: Self = Self::new(None, None);

    #[inline(always)]
    const fn new(paid: Option<Mutex<Charge<Option<RuleId>>>>, resource: Option<Resource>) -> Self {
        Self { paid, resource: DropOutOfLine::new(resource), has_uncounted_rate: false }
    }

    /// A permit for a charge that leaves nothing to release. Without an `id`, it holds the rule's `Arc`.
    #[inline(always)]
    pub(super) fn from_charge(charge: &Charge<impl RuleRef>, id: Option<RuleId>) -> Self {
        let rule = id.is_none().then(|| Resource::Rule(AssertUnwindSafe(charge.rule().clone())));
        Self::new(Some(Mutex::new(charge.with_rule(id))), rule)
    }

    /// A permit that holds a grant. `slots` is any of the grant's rules that has concurrency slots.
    #[inline]
    pub(super) fn from_grant(grant: Grant, slots: Option<&Arc<ActiveRule>>) -> Self {
        let timed = slots.filter(|rule| rule.counters.timed_permits.load(Relaxed) < TIMED_PERMITS);
        Self::new(None, Some(Resource::Grant(grant, timed.map(DropTimer::start))))
    }

    /// Replaces the cost that was charged by the true one, once. An excess becomes debt, and a surplus
    /// goes back at once. Returns `false` if it has been settled, or no rate applied to the call.
    ///
    /// Of a [claim](crate::Claim) at several rates, it settles those with [`settle`](crate::Rule::settle)
    /// or `count_statuses`. [`settle_for`](Self::settle_for) gives any of them its own cost.
    pub fn settle(&self, cost: u64) -> bool {
        let is_one_of_several =
            self.has_uncounted_rate || self.with_charges(|all| has_several_rates(all));
        self.settle_where(|rule| !is_one_of_several || rule.has_holds, cost)
    }

    pub(super) fn settle_where(&self, chosen: impl Fn(&ActiveRule) -> bool, cost: u64) -> bool {
        self.with_charges(|charges| settle_all(charges, chosen, cost))
    }

    /// Runs `work` on the permit's charges. There are none once their limiter is gone.
    pub(super) fn with_charges<T>(&self, work: impl FnOnce(&mut [Charge]) -> T) -> T {
        let Some(mut paid) = self.paid.as_ref().map(lock) else {
            return match self.open_charges() {
                Some(open) => work(&mut open.charges()),
                None => work(&mut []),
            };
        };
        let rule = match &*self.resource {
            Some(Resource::Rule(rule)) => Some(Arc::clone(rule)),
            _ => paid.rule.and_then(RuleId::rule),
        };
        let mut charge = rule.map(|rule| paid.with_rule(rule));
        let result = work(charge.as_mut_slice());
        if let Some(Charge { receipt, status, .. }) = charge {
            (paid.receipt, paid.status) = (receipt, status);
        }
        result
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

    /// Like [`fail`](Self::fail), where the service is overloaded: the call timed out, or was turned
    /// away as by a 429 or 503. An adaptive limit falls if many calls end this way.
    pub fn overloaded(self) {
        self.report(Completion::Unavailable);
    }

    fn report(self, completion: Completion) {
        self.open_charges().inspect(|open| open.report(completion));
        // A caller that reports results keeps its permits, so stop timing them.
        if let Some(Resource::Grant(_, Some(timer))) = &*self.resource {
            timer.counters.timed_permits.store(TIMED_PERMITS, Relaxed);
        }
    }

    fn open_charges(&self) -> Option<&OpenCharges> {
        let Some(Resource::Grant(grant, _)) = &*self.resource else { return None };
        grant.open_charges()
    }
}

/// Whether the charges are at several rates, such as requests and tokens, so that one cost cannot be meant
/// for them all. If no rule has `settle` to say which is meant, that is logged.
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
    /// Warns if most of the permits so far were dropped at once. A majority is needed, so that one drop
    /// delayed by preemption does not hide the mistake, and one early return raises no false alarm.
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
