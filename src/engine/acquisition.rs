//! One request's way through the rules that apply to it.
//!
//! The rules are asked in order. Each passes the request, makes it wait or refuses it. A request that
//! waits at one rule has taken nothing from later ones. If the request is refused or dropped, what
//! earlier rules took is rolled back. [`Acquisition::advance`] goes as far as it can without waiting,
//! which for most requests is all the way. `resume.rs` drives a request that waits or needs a round trip.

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
use crate::config::KeyId;
use crate::drop_out_of_line::DropOutOfLine;
use crate::reason::Reason;
use crate::store::{Check, Decision, Ending, Status, Until};
use crate::time::{Nanos, UNKNOWN_WAIT};

/// How far [`Acquisition::advance`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Passed,
    /// The request has passed, and must yield to the runtime before the service is called.
    Yielding,
    Refused,
    Waiting,
    NeedsRoundTrip,
    /// The request would pass, but its store has just been opened, and the bans have not been read yet.
    NeedsBans,
}

/// One request's charges, and how far it has come through them.
pub(crate) struct Acquisition<R: RuleRef = Arc<ActiveRule>> {
    pub charges: SmallVec<R::InlineCharges>,
    /// The rules that do not count the request, each with its key. Only their bans apply.
    pub(super) unlimited: DropOutOfLine<Vec<(R, KeyId)>>,
    /// Whether any of the rules had bans when it was added, or at the last [`Self::look_for_bans`].
    pub(super) may_meet_bans: bool,
    /// The index of the charge that is being decided, or that was refused.
    pub(super) current: usize,
    pub(super) is_refused: bool,
    pub(super) wait: Option<Box<Wait>>,
    /// When the request first had to wait. A request that passes at once does not read the clock for this.
    arrived_at: Option<Nanos>,
    /// Whether a ban's last second is left to the key's own state. See `bans.rs`.
    pub(super) may_hand_over_bans: bool,
    /// Whether any of the rules is an adaptive limit.
    is_adaptive: bool,
    pub needs: Needs,
}

/// What the caller needs beyond a decision.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// The usage is read after the admission, so the grant must keep every charge, and not only those
    /// with something left to do.
    pub all_charges: bool,
    /// The handler gets a [`Ticket`](crate::Ticket).
    pub ticket: bool,
    /// The request is a piece of a body that has begun. It waits without a place in the waiting room,
    /// so that neither `max_waiters` nor `close` can cut the body off.
    pub no_waiting_room: bool,
    /// One of the policy's rules lets requests wait.
    pub may_sleep: bool,
    /// Whether a long ban refuses the request even under a rule that sets no `max_wait`.
    pub refuses_long_bans: bool,
}

impl<R: RuleRef> Acquisition<R> {
    #[inline]
    pub(crate) fn new() -> Self {
        let (current, is_refused, wait, arrived_at, is_adaptive, needs) = Default::default();
        let (charges, unlimited) = (SmallVec::new(), DropOutOfLine::new(None));
        Self {
            may_meet_bans: false,
            may_hand_over_bans: true,
            charges,
            unlimited,
            current,
            is_refused,
            wait,
            arrived_at,
            is_adaptive,
            needs,
        }
    }

    /// Adds a rule for the request to pass. `refusal` is set if the rule is already known to refuse it.
    #[inline(always)]
    pub(crate) fn push(&mut self, rule: R, check: Check, refusal: Option<Reason>) {
        let fits = rule.borrow().fits(check.cost, &check.plan);
        self.is_adaptive |= rule.borrow().limit.is_adaptive();
        self.may_meet_bans |= rule.borrow().blocks.may_have_bans();
        self.charges.push(Charge::new(rule, check));
        if refusal.is_some() || !fits {
            self.refuse_last(refusal.unwrap_or(Reason::NeverFits));
        }
    }

    /// Refuses before any rule is asked, so that the request does not wait at an earlier rule in vain.
    #[cold]
    fn refuse_last(&mut self, reason: Reason) {
        let index = self.charges.len() - 1;
        let charge = &mut self.charges[index];
        charge.status.refusal = Some(reason);
        // If only the cost is too large, `refund_and_peek` looks up what the key has left.
        charge.has_status = reason != Reason::NeverFits || charge.check.plan.numbers.capacity == 0;
        if !charge.rule().shadow && !self.is_refused {
            (self.current, self.is_refused) = (index, true);
        }
    }

    /// Asks the rules in order, until one does not pass the request at once.
    #[inline]
    pub(crate) fn advance(&mut self) -> Progress {
        if self.may_meet_bans { self.advance_past_bans() } else { self.ask_rules(false) }
    }

    /// Kept out of line, so that a rule with no bans pays only for the test of a flag.
    #[inline(never)]
    fn advance_past_bans(&mut self) -> Progress {
        // This is read first, so that bans which come in between are not missed.
        let lacks_bans = self.rule_without_its_bans().is_some();
        self.apply_bans();
        match self.ask_rules(true) {
            Progress::Passed | Progress::Yielding if lacks_bans => Progress::NeedsBans,
            progress => progress,
        }
    }

    #[inline(always)]
    fn ask_rules(&mut self, may_meet_bans: bool) -> Progress {
        let mut now = CachedTime::default();
        while !self.is_refused && self.wait.is_none() {
            match self.pass_while_possible(&mut now, may_meet_bans) {
                None if self.current < self.charges.len() => return Progress::NeedsRoundTrip,
                None if self.is_adaptive && self.must_yield(&mut now) => return Progress::Yielding,
                None => return Progress::Passed,
                Some(decision) => self.apply(decision),
            }
        }
        if self.is_refused { self.refund_and_peek() } else { Progress::Waiting }
    }

    /// Returns the first decision that is not a pass, or `None` if all the remaining rules pass or the
    /// current one needs a round trip.
    #[inline(always)]
    fn pass_while_possible(
        &mut self,
        now: &mut CachedTime,
        may_meet_bans: bool,
    ) -> Option<Decision> {
        let waited = self.time_waited();
        for charge in &mut self.charges[self.current..] {
            debug_assert!(charge.status.refusal.is_none() || charge.rule().shadow, "it is refused");
            if charge.status.refusal.is_none() {
                charge.check.max_wait = charge.max_wait.saturating_sub(waited);
                if may_meet_bans
                    && let Some(decision) = charge.wait_for_ban(self.may_hand_over_bans)
                {
                    return Some(decision);
                }
                if !R::SHARES_ONE_CLOCK {
                    *now = CachedTime::default();
                }
                let (store, check) = (&charge.rule.borrow().store, &charge.check);
                match store.lock_free().and_then(|store| store.acquire_lock_free(check, now)) {
                    Some((receipt, Status { refusal: None, level, .. })) => {
                        charge.note_grant(receipt, level)
                    }
                    Some((_, status)) => return Some(Decision::Refuse(status)),
                    None => match store.acquire(check, now)? {
                        Decision::Pass(receipt, level) => charge.note_grant(receipt, level),
                        decision => return Some(decision),
                    },
                }
            }
            self.current += 1;
        }
        None
    }

    /// Whether an adaptive rule has lately seen a handler that blocks its thread. Such a handler ends
    /// before the next request is read, so the limit would never see the requests that queue for the
    /// processor. A request that yields after its admission is counted in flight while it queues.
    fn must_yield(&self, now: &mut CachedTime) -> bool {
        let is_blocking = |rule: &Arc<ActiveRule>| {
            rule.limit.is_adaptive()
                && now.get(rule.clock()) < rule.counters.yields_until.load(Relaxed)
        };
        self.charges.iter().map(Charge::rule).any(is_blocking)
            && tokio::runtime::Handle::try_current().is_ok()
    }

    /// Applies a decision of the current rule.
    #[cold]
    pub(super) fn apply(&mut self, decision: Decision) {
        let charge = &mut self.charges[self.current];
        debug_assert!(charge.receipt.is_none(), "a rule charges a request once");
        match decision {
            Decision::Pass(receipt, level) => {
                charge.note_grant(receipt, level);
                self.current += 1;
            }
            Decision::Wait(receipt, level, until) => {
                if receipt.is_counted() {
                    charge.note_grant(receipt, level);
                }
                self.begin_wait(level, until);
            }
            Decision::Refuse(status) => self.refuse(status),
        }
    }

    /// Records the current rule's refusal. Under a shadow rule the request goes on all the same.
    #[cold]
    pub(super) fn refuse(&mut self, status: Status) {
        let charge = &mut self.charges[self.current];
        charge.set_status(status);
        if charge.rule().shadow {
            self.current += 1;
        } else {
            self.is_refused = true;
        }
    }

    fn begin_wait(&mut self, level: Level, until: Until) {
        let (charge, turn) = (&mut self.charges[self.current], until.turn());
        if charge.rule().shadow {
            charge.waited = Some(turn.unwrap_or(0));
            // The request goes on without waiting. Unless a grant ends the charge later, it must leave
            // the store's queue now.
            if turn.is_none() && !charge.rule().outlasts_admission() {
                charge.end(Ending::Refund);
            }
            self.current += 1;
            return;
        }
        match Wait::new(charge.rule(), until, &charge.check, !self.needs.no_waiting_room) {
            Ok(wait) => {
                self.wait = Some(Box::new(wait));
                self.time_since_arrival();
            }
            Err(Reason::Closed) => self.refuse(Status::refused(Reason::Closed, UNKNOWN_WAIT)),
            Err(reason) => self.refuse(Status {
                refusal: Some(reason),
                wait: turn.unwrap_or(UNKNOWN_WAIT),
                level,
            }),
        }
    }

    #[inline(always)]
    pub(super) fn time_waited(&mut self) -> Nanos {
        if self.arrived_at.is_some() { self.time_since_arrival() } else { 0 }
    }

    /// The time since this method was first called, which counts as the request's arrival.
    pub(super) fn time_since_arrival(&mut self) -> Nanos {
        let now = self.charges[0].rule().clock().now();
        now.saturating_sub(*self.arrived_at.get_or_insert(now))
    }

    /// Refunds every charge and peeks at the other rules, since the retry time must satisfy them all.
    #[cold]
    fn refund_and_peek(&mut self) -> Progress {
        self.refund_all();
        let mut progress = Progress::Refused;
        for charge in self.charges.iter_mut().filter(|it| !it.has_status && !it.rule().shadow) {
            charge.check.max_wait = charge.max_wait;
            match charge.rule().store.peek(&charge.check) {
                Some(status) => charge.set_status(status),
                None => progress = Progress::NeedsRoundTrip,
            }
        }
        progress
    }

    fn refund_all(&mut self) {
        self.charges.iter_mut().rev().for_each(|charge| _ = charge.end(Ending::Refund));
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
        for charge in &self.charges {
            charge.count(&label);
            if self.needs.all_charges || charge.rule().outlasts_admission() {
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
        let mut refusal = Refusal::new(charge.rule(), &charge.check, charge.status);
        for (index, other) in self.charges.iter().enumerate() {
            if index == self.current || (other.rule().shadow && other.status.refusal.is_some()) {
                other.count(label);
            } else if !other.rule().shadow {
                refusal.add_other_rule(other.rule(), &other.check, other.status);
            }
        }
        refusal
    }

    /// Moves the charges into an acquisition that owns its rules, and so can outlive the call.
    pub(crate) fn detach(&mut self) -> Acquisition {
        let charges = self.charges.drain(..).map(|charge| charge.to_owned()).collect();
        let owned = |(rule, key): (R, KeyId)| (Arc::clone(rule.borrow()), key);
        let unlimited = DropOutOfLine::new(
            self.unlimited.take().map(|all| all.into_iter().map(owned).collect()),
        );
        let Self { current, is_refused, arrived_at, is_adaptive, needs, .. } = *self;
        Acquisition {
            charges,
            unlimited,
            may_meet_bans: self.may_meet_bans,
            may_hand_over_bans: self.may_hand_over_bans,
            current,
            is_refused,
            wait: self.wait.take(),
            arrived_at,
            is_adaptive,
            needs,
        }
    }

    /// The time until the request's reserved turn, or its ban's end: 0 if it does not wait, and `None` if the time is unknown.
    pub(crate) fn reserved_wait(&self) -> Option<Nanos> {
        let Some(wait) = &self.wait else { return Some(0) };
        wait.turn()
            .or_else(|| Some(self.charges[self.current].banned_for()).filter(|left| *left > 0))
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
