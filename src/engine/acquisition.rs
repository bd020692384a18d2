//! One request's way through the rules that apply to it.
//!
//! The rules are asked in order. Each passes the request, makes it wait or refuses it. While it
//! waits at one rule it has taken nothing from later ones. If it is refused or dropped, what earlier
//! rules took is rolled back. [`Acquisition::advance`] goes as far as it can without waiting, which
//! for most requests is all the way. `resume.rs` has the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::charge::{Charge, RuleRef};
use super::grant::Grant;
use super::refusal::Refusal;
use super::rule::ActiveRule;
use super::wait::Wait;
use crate::algorithm::Level;
use crate::clock::CachedTime;
use crate::reason::Reason;
use crate::store::{Check, Decision, Ending, Receipt, Status, Until};
use crate::time::{Nanos, UNKNOWN_WAIT};

/// How far [`Acquisition::advance`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Passed,
    /// It has passed, and goes to the back of the runtime's queue before the service is called.
    Yielding,
    Refused,
    Waiting,
    NeedsRedis,
}

/// When an admitted request's usage is read. For any but the first, its grant keeps every charge,
/// and not only those with something left to do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UsageReadAt {
    Admission,
    /// With the response, since a cost may have been settled by then.
    Response,
    /// The same, and by a handler at any time.
    AnyTime,
}

impl UsageReadAt {
    pub(crate) fn needed(in_ticket: bool, at_response: bool) -> Self {
        match (in_ticket, at_response) {
            (true, _) => Self::AnyTime,
            (false, true) => Self::Response,
            (false, false) => Self::Admission,
        }
    }
}

/// One request's charges, and how far it has come through them.
pub(crate) struct Acquisition<R: RuleRef = Arc<ActiveRule>> {
    pub(super) charges: SmallVec<R::InPlace>,
    /// The index of the charge that is being decided, or that was refused.
    pub(super) current: usize,
    pub(super) is_refused: bool,
    pub(super) wait: Option<Box<Wait>>,
    /// Read only once the request has to wait. Until then no time has passed.
    arrived_at: Option<Nanos>,
    pub usage_read_at: UsageReadAt,
    /// Set for a piece of a body that has begun. Its waits need no place in the waiting room, so
    /// neither `max_waiters` nor `close` can cut the body off.
    pub must_finish: bool,
}

impl<R: RuleRef> Acquisition<R> {
    pub(crate) fn new() -> Self {
        let (charges, wait, arrived_at, usage_read_at) =
            (SmallVec::new(), None, None, UsageReadAt::Admission);
        Self {
            charges,
            current: 0,
            is_refused: false,
            wait,
            arrived_at,
            usage_read_at,
            must_finish: false,
        }
    }

    /// Adds a rule for the request to pass, with the `refusal` that is certain there, if any.
    #[inline]
    pub(crate) fn push(&mut self, rule: R, check: Check, refusal: Option<Reason>) {
        let fits = rule.borrow().fits(check.cost, &check.plan);
        self.charges.push(Charge::new(rule, check));
        if refusal.is_some() || !fits {
            self.refuse_last(refusal.unwrap_or(Reason::NeverFits));
        }
    }

    /// Refuses ahead of the rule's turn, so that the request waits at no other rule first.
    #[cold]
    fn refuse_last(&mut self, reason: Reason) {
        let index = self.charges.len() - 1;
        let charge = &mut self.charges[index];
        charge.refused = Some(reason);
        // For a cost that is too large, the roll-back looks up what the key has left.
        if reason != Reason::NeverFits || charge.numbers().capacity == 0 {
            charge.status = Some(Status::refused(reason, 0));
        }
        if !charge.is_shadow() && !self.is_refused {
            (self.current, self.is_refused) = (index, true);
        }
    }

    /// Asks the rules in order, until one does not pass the request at once.
    #[inline]
    pub(crate) fn advance(&mut self) -> Progress {
        let mut now = CachedTime::default();
        while !self.is_refused && self.wait.is_none() {
            let waited = self.arrived_at.is_some().then(|| self.time_since_arrival());
            let Some(charge) = self.charges.get_mut(self.current) else {
                return if self.must_yield(&mut now) {
                    Progress::Yielding
                } else {
                    Progress::Passed
                };
            };
            if charge.refused.is_some() {
                debug_assert!(charge.is_shadow(), "any other refusal ends the loop");
                self.current += 1;
                continue;
            }
            if let Some(waited) = waited {
                charge.check.max_wait = charge.max_wait.saturating_sub(waited);
            }
            if !R::SHARES_ONE_CLOCK {
                now = CachedTime::default();
            }
            match charge.acquire(&mut now) {
                None => self.current += 1,
                Some(Decision::NeedsRedis) => return Progress::NeedsRedis,
                Some(decision) => self.apply(decision),
            }
        }
        if self.is_refused { self.refund_and_peek() } else { Progress::Waiting }
    }

    /// A handler that never awaits ends before the next request is read, so an adaptive limit would not
    /// see the requests that wait for the processor. After a yield they are in flight, and are timed.
    #[inline]
    fn must_yield(&self, now: &mut CachedTime) -> bool {
        let is_blocking = |rule: &Arc<ActiveRule>| {
            rule.limit.is_adaptive()
                && now.get(rule.clock()) < rule.counters.yields_until.load(Relaxed)
        };
        self.charges.iter().map(Charge::rule).any(is_blocking)
            && tokio::runtime::Handle::try_current().is_ok()
    }

    /// Times the call from now, since the wait for a rule is no part of the service's latency.
    pub(super) fn restart_timers(&mut self) {
        for charge in self.charges.iter_mut().filter(|charge| charge.rule().limit.is_adaptive()) {
            let now = charge.rule().clock().now();
            charge.receipt.iter_mut().for_each(|receipt| receipt.booking.turn = now);
        }
    }

    /// Applies a decision of the current rule.
    #[cold]
    pub(super) fn apply(&mut self, decision: Decision) {
        match decision {
            Decision::Pass(receipt, level) => {
                let charge = &mut self.charges[self.current];
                (charge.receipt, charge.level) = (Some(receipt), level);
                self.current += 1;
            }
            Decision::Wait(receipt, level, until) => self.begin_wait(receipt, level, until),
            Decision::Refuse(status) => self.refuse(status),
            Decision::NeedsRedis => {}
        }
    }

    /// The current rule refuses. If it is a shadow rule, the request goes on all the same.
    #[cold]
    pub(super) fn refuse(&mut self, status: Status) {
        let charge = &mut self.charges[self.current];
        (charge.refused, charge.status) = (status.refusal, Some(status));
        if charge.is_shadow() {
            self.current += 1;
        } else {
            self.is_refused = true;
        }
    }

    #[cold]
    fn begin_wait(&mut self, receipt: Receipt, level: Level, until: Until) {
        let charge = &mut self.charges[self.current];
        debug_assert!(charge.receipt.is_none(), "a rule charges a request once");
        (charge.receipt, charge.level) = (receipt.is_counted().then_some(receipt), level);
        let turn = until.turn();
        if charge.is_shadow() {
            charge.waited = Some(turn.unwrap_or(0));
            // The request will not be there to be woken, and no grant would end its place in the queue.
            if turn.is_none() && !charge.rule().outlasts_admission() {
                charge.end(Ending::Refund);
            }
            self.current += 1;
            return;
        }
        match Wait::new(charge.rule(), until, &charge.check, !self.must_finish) {
            Ok(wait) => {
                self.wait = Some(Box::new(wait));
                self.time_since_arrival();
            }
            Err(Reason::Closed) => self.refuse(Status::refused(Reason::Closed, UNKNOWN_WAIT)),
            Err(reason) => self
                .refuse(Status { level, ..Status::refused(reason, turn.unwrap_or(UNKNOWN_WAIT)) }),
        }
    }

    /// The first call counts as the arrival.
    pub(super) fn time_since_arrival(&mut self) -> Nanos {
        let now = self.charges[0].rule().clock().now();
        now.saturating_sub(*self.arrived_at.get_or_insert(now))
    }

    /// Refunds everything, and looks at the other rules, since the retry time must satisfy them all.
    #[cold]
    fn refund_and_peek(&mut self) -> Progress {
        self.refund_all();
        let mut progress = Progress::Refused;
        for charge in &mut self.charges {
            if charge.status.is_none() && !charge.is_shadow() {
                charge.check.max_wait = charge.max_wait;
                charge.status = charge.rule().store.peek(&charge.check);
                if charge.status.is_none() {
                    progress = Progress::NeedsRedis;
                }
            }
        }
        progress
    }

    fn refund_all(&mut self) {
        for charge in self.charges.iter_mut().rev() {
            charge.end(Ending::Refund);
        }
    }

    #[inline]
    pub(crate) fn charges(&self) -> &[Charge<R>] {
        &self.charges
    }

    /// Counts the outcome, and hands an admitted request's open charges to its grant. `label` gives the
    /// readable key under a rule.
    #[inline]
    pub(crate) fn commit(
        &mut self,
        label: impl Fn(&ActiveRule) -> String,
    ) -> Result<Grant, Refusal> {
        if self.is_refused {
            return Err(self.commit_refusal(&label));
        }
        debug_assert!(self.current == self.charges.len(), "it is still undecided");
        let mut grant = Grant::EMPTY;
        for charge in &mut self.charges {
            charge.count(&label);
            if self.usage_read_at != UsageReadAt::Admission || charge.rule().outlasts_admission() {
                grant.add(charge);
            }
        }
        // With no charges left, dropping the acquisition refunds nothing.
        self.charges.clear();
        Ok(grant)
    }

    /// A refused request counts only at the rule that refused it, and at shadow rules that would have.
    #[cold]
    fn commit_refusal(&self, label: &impl Fn(&ActiveRule) -> String) -> Refusal {
        let charge = &self.charges[self.current];
        let status = Status { refusal: charge.refused, ..charge.status.unwrap_or_default() };
        let mut refusal = Refusal::new(charge.rule(), charge.check.plan, status);
        for (index, other) in self.charges.iter().enumerate() {
            if index == self.current || (other.is_shadow() && other.refused.is_some()) {
                other.count(label);
            } else if !other.is_shadow() {
                refusal.add_other_rule(other);
            }
        }
        refusal
    }

    /// Moves it where it can outlive the call that began it.
    pub(crate) fn detach(&mut self) -> Acquisition {
        Acquisition {
            charges: self.charges.drain(..).map(|charge| charge.to_owned()).collect(),
            current: self.current,
            is_refused: self.is_refused,
            wait: self.wait.take(),
            arrived_at: self.arrived_at,
            usage_read_at: self.usage_read_at,
            must_finish: self.must_finish,
        }
    }

    /// The time until the turn that it has reserved. `None` if it waits for an unknown time.
    pub(crate) fn reserved_wait(&self) -> Option<Nanos> {
        self.wait.as_ref().map_or(Some(0), |wait| wait.turn())
    }

    #[cold]
    fn cancel(&mut self) {
        if let Some(wait) = &self.wait {
            let charge = &mut self.charges[self.current];
            charge.rule().counters.cancelled.fetch_add(1, Relaxed);
            // A turn that came while the request slept stays charged: its time has gone by unused, and
            // later requests have been paced after it.
            if wait.has_had_turn() {
                charge.make_final();
            }
        }
        self.refund_all();
    }
}

impl<R: RuleRef> Drop for Acquisition<R> {
    #[inline]
    fn drop(&mut self) {
        if !self.charges.is_empty() {
            self.cancel();
        }
    }
}
