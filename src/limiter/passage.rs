//! One request's way through its row of gates.
//!
//! Each gate passes it, holds it or refuses it. While held it has taken nothing from later gates.
//! If it is refused or dropped, what earlier gates took goes back. [`Passage::advance`] goes as far
//! as it can without waiting, which for most requests is all the way.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::hold::{Hold, Waking};
use super::step::Step;
use super::{Gate, Permit, Quota, Refusal};
use crate::algorithm::Algorithm;
use crate::monitor::Outcome;
use crate::store::{Answer, Ask, Ending, Outlook, Reason, UNKNOWN_WAIT, Until};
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

/// It holds `GATES` steps in place, and more on the heap. Steps are large, so one that is moved
/// about holds only one.
#[derive(Default)]
pub(crate) struct Passage<'a, const GATES: usize = 1> {
    pub(super) steps: SmallVec<[Step<'a>; GATES]>,
    /// The gate it stands at.
    pub(super) next: usize,
    pub(super) is_refused: bool,
    hold: Option<Box<Hold>>,
    /// Read only once it has to wait; until then no time has passed.
    arrived: Option<Nanos>,
}

impl<'a, const GATES: usize> Passage<'a, GATES> {
    /// Adds a gate to the row.
    #[inline]
    pub(crate) fn push(&mut self, gate: Cow<'a, Arc<Gate>>, ask: Ask) {
        let fits = ask.cost <= gate.settings.max_cost
            && ask.plan.as_deref().unwrap_or(&gate.settings.algorithm).fits(ask.cost);
        if fits {
            self.steps.push(Step::new(gate, ask))
        } else {
            self.push_refused(gate, ask, Reason::NeverFits)
        }
    }

    /// Adds a gate that is known to refuse, so that the request waits at no other first.
    #[cold]
    pub(crate) fn push_refused(&mut self, gate: Cow<'a, Arc<Gate>>, ask: Ask, reason: Reason) {
        let mut step = Step::new(gate, ask);
        step.refused = Some(reason);
        if reason != Reason::NeverFits || step.algorithm().capacity() == 0 {
            step.outlook = Some(Outlook::refused(reason, 0));
        }
        if !step.is_shadow() && !self.is_refused {
            (self.next, self.is_refused) = (self.steps.len(), true);
        }
        self.steps.push(step);
    }

    #[inline]
    pub(crate) fn advance(&mut self) -> Progress {
        while !self.is_refused {
            if self.hold.is_some() {
                return Progress::Held;
            }
            let elapsed = self.elapsed();
            let Some(step) = self.steps.get_mut(self.next) else { return Progress::Passed };
            if step.refused.is_some() {
                self.next += 1;
                continue;
            }
            step.ask.patience = step.max_wait.saturating_sub(elapsed);
            match step.gate.counts.take(&step.ask) {
                Some(answer) => self.accept(answer),
                None => return Progress::Remote,
            }
        }
        self.turn_back()
    }

    /// Applies the answer of the gate it stands at.
    #[inline]
    pub(super) fn accept(&mut self, answer: Answer) {
        let step = &mut self.steps[self.next];
        match answer {
            Answer::Pass(receipt, level) => {
                (step.receipt, step.level) = (Some(receipt), level);
                self.next += 1;
            }
            Answer::Hold(receipt, level, until) => {
                (step.receipt, step.level) = (Some(receipt), level);
                self.begin_hold(until);
            }
            Answer::Refuse(outlook) => {
                step.refuse(outlook);
                self.is_refused = !step.is_shadow();
                self.next += usize::from(step.is_shadow());
            }
        }
    }

    fn begin_hold(&mut self, until: Until) {
        let step = &mut self.steps[self.next];
        let turn = match until {
            Until::Turn(wait) => Some(wait),
            Until::Granted { .. } => None,
        };
        if step.is_shadow() {
            step.waited = Some(turn.unwrap_or(0));
            // Nothing would end its place in the queue later.
            if let Algorithm::Shed(_) = step.algorithm() {
                step.end(Ending::GiveBack);
            }
            self.next += 1;
        } else if let Some(hold) = Hold::new(&step.gate, until, step.ask.patience) {
            self.hold = Some(Box::new(hold));
            self.note_arrival();
        } else {
            step.refuse(Outlook::refused(Reason::TooManyWaiters, turn.unwrap_or(UNKNOWN_WAIT)));
            self.is_refused = true;
        }
    }

    /// Gives everything back, and looks at the other gates: the retry time must satisfy them all.
    fn turn_back(&mut self) -> Progress {
        self.give_back();
        let mut progress = Progress::Refused;
        for step in self.steps.iter_mut().filter(|step| step.outlook.is_none() && !step.is_shadow())
        {
            step.ask.patience = step.max_wait;
            step.outlook = step.gate.counts.peek(&step.ask);
            if step.outlook.is_none() {
                progress = Progress::Remote;
            }
        }
        progress
    }

    #[inline]
    fn give_back(&mut self) {
        for step in self.steps.iter_mut().rev().filter(|step| step.receipt.is_some()) {
            step.end(Ending::GiveBack);
        }
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.is_refused
    }

    pub(super) fn note_arrival(&mut self) {
        self.arrived = self.arrived.or_else(|| Some(self.steps.first()?.gate.clock().now()));
    }

    #[inline]
    pub(super) fn elapsed(&self) -> Nanos {
        self.arrived
            .zip(self.steps.first())
            .map_or(0, |(arrived, step)| step.gate.clock().now().saturating_sub(arrived))
    }

    /// The quota with the least share left, and its gate unless a plan gave the numbers.
    #[inline]
    pub(crate) fn tightest_quota(&self) -> Option<(Quota, Option<usize>)> {
        let enforced = self.steps.iter().filter(|step| {
            !step.is_shadow() && step.receipt.is_some_and(|receipt| receipt.is_counted())
        });
        let share_left = |step: &Step<'_>, other: &Step<'_>| {
            u128::from(step.level.remaining) * u128::from(other.algorithm().capacity())
        };
        let with_quota = enforced.filter(|step| Quota::exists_for(step.algorithm()));
        with_quota.min_by(|a, b| share_left(a, b).cmp(&share_left(b, a))).and_then(|step| {
            Some((step.quota()?, step.ask.plan.is_none().then_some(step.gate.index)))
        })
    }

    /// Counts the outcome, and for a request that was admitted makes its charges final. `label` gives
    /// the readable key at a gate. With `keep_all` the permit knows every gate, not only those it needs.
    #[inline]
    pub(crate) fn conclude(
        &mut self,
        keep_all: bool,
        label: impl Fn(&Gate) -> String,
    ) -> Result<Permit, Refusal> {
        for (index, step) in self.steps.iter().enumerate() {
            let label = || label(&step.gate);
            match (step.refused, step.waited) {
                (Some(reason), _) if step.is_shadow() || index == self.next => {
                    step.gate.report(
                        step.ask.key,
                        Some(reason),
                        step.outlook.map_or(0, |outlook| outlook.wait),
                        label,
                    );
                }
                _ if self.is_refused => {}
                (_, Some(waited)) => step.gate.report(step.ask.key, None, waited, label),
                (_, None) => step.gate.tally.count(Outcome::Pass),
            }
        }
        if self.is_refused {
            return Err(Refusal::from_steps(&self.steps, self.next));
        }
        if keep_all || self.steps.iter().any(|step| step.gate.follows_request()) {
            return Ok(Permit::new(self.steps.drain(..).map(Step::into_owned).collect()));
        }
        self.steps.clear();
        Ok(Permit::empty())
    }

    /// Moves it where it can outlive the call that began it.
    pub(crate) fn detach(&mut self) -> Passage<'static> {
        Passage {
            steps: self.steps.drain(..).map(Step::into_owned).collect(),
            next: self.next,
            is_refused: self.is_refused,
            hold: self.hold.take(),
            arrived: self.arrived,
        }
    }
}

impl Passage<'static> {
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
            let step = &mut self.steps[self.next];
            // Boxed, so that a call which never waits carries no timer.
            let (waking, waited) = Box::pin(hold.wake(&step.gate)).await;
            self.hold = None;
            step.waited = Some(step.waited.unwrap_or(0).saturating_add(waited));
            match waking {
                Waking::Go => self.next += 1,
                Waking::MissedTurn => step.receipt = None,
                Waking::AskAgain => drop(step.end(Ending::GiveBack)),
                Waking::OutOfTime(reason) => {
                    self.accept(Answer::Refuse(Outlook::refused(reason, UNKNOWN_WAIT)))
                }
            }
        }
    }

    /// The wait it was given at its present gate; `None` if that cannot be known.
    pub(super) fn wait(&self) -> Option<Nanos> {
        self.hold.as_ref().map_or(Some(0), |hold| hold.turn())
    }
}

impl<const GATES: usize> Drop for Passage<'_, GATES> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(hold), Some(step)) = (&self.hold, self.steps.get_mut(self.next)) {
            step.gate.tally.cancelled.fetch_add(1, Relaxed);
            // Later requests may have been paced after a turn that has come.
            if hold.has_had_turn() {
                step.receipt = None;
            }
        }
        self.give_back();
    }
}
