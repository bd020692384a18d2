//! One request's way through its row of gates.
//!
//! Each gate passes it, holds it or refuses it. While held it has taken nothing from later gates.
//! If it is refused or dropped, what earlier gates took goes back. [`Acquisition::advance`] goes as far
//! as it can without waiting, which for most requests is all the way.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::charge::Charge;
use super::permit::Permit;
use super::quota::Quota;
use super::refusal::Refusal;
use super::rule::ActiveRule;
use super::wait::{Wait, Waking};
use crate::algorithm::Algorithm;
use crate::monitor::event::Outcome;
use crate::store::check::{Check, Decision, Ending, Reason, Status, UNKNOWN_WAIT, Until};
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Passed,
    Refused,
    Held,
    /// The next move needs Redis.
    Remote,
}

/// A request passes this many gates without allocating.
pub(crate) const USUAL_GATES: usize = 4;

/// It holds `GATES` charges in place, and more on the heap. Steps are large, so one that is moved
/// about holds only one.
#[derive(Default)]
pub(crate) struct Acquisition<'a, const GATES: usize = 1> {
    pub(crate) charges: SmallVec<[Charge<'a>; GATES]>,
    /// The gate it stands at.
    pub(crate) next: usize,
    pub(crate) is_refused: bool,
    hold: Option<Box<Wait>>,
    /// Read only once it has to wait; until then no time has passed.
    arrived: Option<Nanos>,
}

impl<'a, const GATES: usize> Acquisition<'a, GATES> {
    /// Adds a gate to the row.
    #[inline]
    pub(crate) fn push(&mut self, gate: Cow<'a, Arc<ActiveRule>>, check: Check) {
        let fits = check.cost <= gate.settings.max_cost
            && check.plan.as_deref().unwrap_or(&gate.settings.algorithm).fits(check.cost);
        if fits {
            self.charges.push(Charge::new(gate, check))
        } else {
            self.push_refused(gate, check, Reason::NeverFits)
        }
    }

    /// Adds a gate that is known to refuse, so that the request waits at no other first.
    #[cold]
    pub(crate) fn push_refused(
        &mut self,
        gate: Cow<'a, Arc<ActiveRule>>,
        check: Check,
        reason: Reason,
    ) {
        let mut charge = Charge::new(gate, check);
        charge.refused = Some(reason);
        if reason != Reason::NeverFits || charge.algorithm().capacity() == 0 {
            charge.status = Some(Status::refused(reason, 0));
        }
        if !charge.is_shadow() && !self.is_refused {
            (self.next, self.is_refused) = (self.charges.len(), true);
        }
        self.charges.push(charge);
    }

    #[inline]
    pub(crate) fn advance(&mut self) -> Progress {
        while !self.is_refused {
            if self.hold.is_some() {
                return Progress::Held;
            }
            let elapsed = self.elapsed();
            let Some(charge) = self.charges.get_mut(self.next) else { return Progress::Passed };
            if charge.refused.is_some() {
                self.next += 1;
                continue;
            }
            charge.check.max_wait = charge.max_wait.saturating_sub(elapsed);
            match charge.gate.counts.take(&charge.check) {
                Some(answer) => self.accept(answer),
                None => return Progress::Remote,
            }
        }
        self.roll_back()
    }

    /// Applies the answer of the gate it stands at.
    #[inline]
    pub(crate) fn accept(&mut self, answer: Decision) {
        let charge = &mut self.charges[self.next];
        match answer {
            Decision::Pass(receipt, level) => {
                (charge.receipt, charge.level) = (Some(receipt), level);
                self.next += 1;
            }
            Decision::Wait(receipt, level, until) => {
                (charge.receipt, charge.level) = (Some(receipt), level);
                self.begin_hold(until);
            }
            Decision::Refuse(status) => {
                charge.refuse(status);
                self.is_refused = !charge.is_shadow();
                self.next += usize::from(charge.is_shadow());
            }
        }
    }

    fn begin_hold(&mut self, until: Until) {
        let charge = &mut self.charges[self.next];
        let turn = match until {
            Until::Turn(wait) => Some(wait),
            Until::Granted { .. } => None,
        };
        if charge.is_shadow() {
            charge.waited = Some(turn.unwrap_or(0));
            // Nothing would end its place in the queue later.
            if let Algorithm::Shed(_) = charge.algorithm() {
                charge.end(Ending::Refund);
            }
            self.next += 1;
        } else if let Some(hold) = Wait::new(&charge.gate, until, charge.check.max_wait) {
            self.hold = Some(Box::new(hold));
            self.note_arrival();
        } else {
            charge.refuse(Status::refused(Reason::TooManyWaiters, turn.unwrap_or(UNKNOWN_WAIT)));
            self.is_refused = true;
        }
    }

    /// Gives everything back, and looks at the other gates: the retry time must satisfy them all.
    fn roll_back(&mut self) -> Progress {
        self.give_back();
        let mut progress = Progress::Refused;
        for charge in
            self.charges.iter_mut().filter(|charge| charge.status.is_none() && !charge.is_shadow())
        {
            charge.check.max_wait = charge.max_wait;
            charge.status = charge.gate.counts.peek(&charge.check);
            if charge.status.is_none() {
                progress = Progress::Remote;
            }
        }
        progress
    }

    #[inline]
    fn give_back(&mut self) {
        for charge in self.charges.iter_mut().rev().filter(|charge| charge.receipt.is_some()) {
            charge.end(Ending::Refund);
        }
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.is_refused
    }

    pub(crate) fn note_arrival(&mut self) {
        self.arrived = self.arrived.or_else(|| Some(self.charges.first()?.gate.clock().now()));
    }

    #[inline]
    pub(crate) fn elapsed(&self) -> Nanos {
        self.arrived
            .zip(self.charges.first())
            .map_or(0, |(arrived, charge)| charge.gate.clock().now().saturating_sub(arrived))
    }

    /// The quota with the least share left, and its gate unless a plan gave the numbers.
    #[inline]
    pub(crate) fn tightest_quota(&self) -> Option<(Quota, Option<usize>)> {
        let enforced = self.charges.iter().filter(|charge| {
            !charge.is_shadow() && charge.receipt.is_some_and(|receipt| receipt.is_counted())
        });
        let share_left = |charge: &Charge<'_>, other: &Charge<'_>| {
            u128::from(charge.level.remaining) * u128::from(other.algorithm().capacity())
        };
        let with_quota = enforced.filter(|charge| Quota::exists_for(charge.algorithm()));
        with_quota.min_by(|a, b| share_left(a, b).cmp(&share_left(b, a))).and_then(|charge| {
            Some((charge.quota()?, charge.check.plan.is_none().then_some(charge.gate.index)))
        })
    }

    /// Counts the outcome, and for a request that was admitted makes its charges final. `label` gives
    /// the readable key at a gate. With `keep_all` the permit knows every gate, not only those it needs.
    #[inline]
    pub(crate) fn commit(
        &mut self,
        keep_all: bool,
        label: impl Fn(&ActiveRule) -> String,
    ) -> Result<Permit, Refusal> {
        for (index, charge) in self.charges.iter().enumerate() {
            let label = || label(&charge.gate);
            match (charge.refused, charge.waited) {
                (Some(reason), _) if charge.is_shadow() || index == self.next => {
                    charge.gate.report(
                        charge.check.key,
                        Some(reason),
                        charge.status.map_or(0, |status| status.wait),
                        label,
                    );
                }
                _ if self.is_refused => {}
                (_, Some(waited)) => charge.gate.report(charge.check.key, None, waited, label),
                (_, None) => charge.gate.counters.count(Outcome::Pass),
            }
        }
        if self.is_refused {
            return Err(Refusal::from_steps(&self.charges, self.next));
        }
        if keep_all || self.charges.iter().any(|charge| charge.gate.follows_request()) {
            return Ok(Permit::new(self.charges.drain(..).map(Charge::into_owned).collect()));
        }
        self.charges.clear();
        Ok(Permit::empty())
    }

    /// Moves it where it can outlive the call that began it.
    pub(crate) fn detach(&mut self) -> Acquisition<'static> {
        Acquisition {
            charges: self.charges.drain(..).map(Charge::into_owned).collect(),
            next: self.next,
            is_refused: self.is_refused,
            hold: self.hold.take(),
            arrived: self.arrived,
        }
    }
}

impl Acquisition<'static> {
    /// Goes on until it has passed, is refused or is held.
    pub(crate) async fn reserve(&mut self) -> Progress {
        #[cfg(feature = "redis")]
        loop {
            match self.advance() {
                Progress::Remote => {
                    let (row, pending) = self.ask_redis();
                    let reply = pending.await;
                    self.hear_from_redis(&row, reply);
                }
                progress => return progress,
            }
        }
        #[cfg(not(feature = "redis"))]
        self.advance()
    }

    /// Goes on until it has passed or is refused.
    pub(crate) async fn finish(&mut self) {
        while self.reserve().await == Progress::Held {
            let Some(hold) = &mut self.hold else { return };
            let charge = &mut self.charges[self.next];
            // Boxed, so that a call which never waits carries no timer.
            let (waking, waited) = Box::pin(hold.wake(&charge.gate)).await;
            self.hold = None;
            charge.waited = Some(charge.waited.unwrap_or(0).saturating_add(waited));
            match waking {
                Waking::Go => self.next += 1,
                Waking::MissedTurn => charge.receipt = None,
                Waking::AskAgain => drop(charge.end(Ending::Refund)),
                Waking::OutOfTime(reason) => {
                    self.accept(Decision::Refuse(Status::refused(reason, UNKNOWN_WAIT)))
                }
            }
        }
    }

    /// The wait it was given at its present gate; `None` if that cannot be known.
    pub(crate) fn wait(&self) -> Option<Nanos> {
        self.hold.as_ref().map_or(Some(0), |hold| hold.turn())
    }
}

impl<const GATES: usize> Drop for Acquisition<'_, GATES> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(hold), Some(charge)) = (&self.hold, self.charges.get_mut(self.next)) {
            charge.gate.counters.cancelled.fetch_add(1, Relaxed);
            // Later requests may have been paced after a turn that has come.
            if hold.has_had_turn() {
                charge.receipt = None;
            }
        }
        self.give_back();
    }
}
