//! What is left to do for a request once it has been admitted: settle, report, release.

use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use super::charge::{Charge, RuleRef};
use crate::algorithm::{CallResult, HeldUntil};
use crate::clock::Clock;
use crate::config::RuleSettings;
use crate::store::Ending;
use crate::sync::lock;
use crate::time::Nanos;

/// Leave to go ahead. It holds a concurrency limit's slots until it is dropped.
///
/// Under a rate limit it can be dropped at once: the cost stays charged.
pub struct Permit(Option<Holder>);

/// Keeps a request's slots. The last holder to be dropped frees them.
enum Holder {
    Sole(Box<OpenCharges>),
    /// With a ticket.
    Shared(Arc<OpenCharges>),
}

/// The charges of an admitted request that may yet be settled, told a result or released.
#[derive(Default)]
pub(crate) struct OpenCharges {
    charges: Mutex<SmallVec<[Charge; 1]>>,
    /// How many permits keep the slots, besides the first.
    other_permits: AtomicIsize,
    can_settle: bool,
    /// Present only if a rule awaits the call's result.
    timer: Option<Box<CallTimer>>,
}

struct CallTimer {
    clock: Clock,
    admitted_at: Nanos,
    responded_at: OnceLock<Nanos>,
}

impl Permit {
    pub(crate) const EMPTY: Self = Self(None);

    /// Takes over a charge of the request that has just been admitted.
    pub(crate) fn add(&mut self, charge: &Charge<impl RuleRef>) {
        let holder = self.0.get_or_insert_with(|| Holder::Sole(Box::default()));
        let Holder::Sole(open) = holder else { unreachable!("it is shared only once it is whole") };
        let rule = charge.rule();
        open.can_settle |= rule.settings.settles;
        if open.timer.is_none() && awaits_result(charge) {
            let (clock, responded_at) = (rule.clock().clone(), OnceLock::new());
            let timer = CallTimer { admitted_at: clock.now(), clock, responded_at };
            open.timer = Some(Box::new(timer));
        }
        open.charges_mut().push(charge.to_owned());
    }

    /// Replaces the estimate that was charged by the true cost. An excess becomes debt, and a surplus
    /// goes back at once.
    ///
    /// Returns `false`, and does nothing, if the rule lacks [`settle`](crate::Rule::settle), did not
    /// apply, or has been settled.
    pub fn settle(&self, cost: u64) -> bool {
        self.open_charges().is_some_and(|open| open.settle(|_| true, cost))
    }

    /// Tells a breaker that the call succeeded. A permit dropped without a result counts as cancelled.
    pub fn succeed(self) {
        self.report(false);
    }

    /// Tells a breaker that the call failed.
    pub fn fail(self) {
        self.report(true);
    }

    #[inline]
    pub(super) fn report(&self, failed: bool) {
        if let Some(open) = self.open_charges() {
            open.report(failed);
        }
    }

    #[inline]
    pub(crate) fn open_charges(&self) -> Option<&OpenCharges> {
        self.0.as_ref().map(Holder::open)
    }

    /// A handle to the charges that outlives the permit, but does not keep its slots.
    pub(crate) fn share(&mut self) -> Option<Arc<OpenCharges>> {
        let open = match self.0.as_mut()? {
            Holder::Sole(open) => Arc::new(std::mem::take(&mut **open)),
            Holder::Shared(open) => return Some(Arc::clone(open)),
        };
        self.0 = Some(Holder::Shared(Arc::clone(&open)));
        Some(open)
    }
}

impl OpenCharges {
    fn charges_mut(&mut self) -> &mut SmallVec<[Charge; 1]> {
        self.charges.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Settles the charges of the rules that are `chosen`. False if none was left to settle.
    pub(crate) fn settle(&self, chosen: impl Fn(&RuleSettings) -> bool, cost: u64) -> bool {
        if !self.can_settle {
            return false;
        }
        let mut has_settled = false;
        for charge in lock(&self.charges).iter_mut() {
            if charge.rule().settings.settles && chosen(&charge.rule().settings) {
                has_settled |= charge.end(Ending::Settle(cost));
            }
        }
        has_settled
    }

    /// Stops the time that a breaker judges, ahead of a result that comes with the body's end.
    #[inline]
    pub(super) fn note_response(&self) -> Option<Nanos> {
        let timer = self.timer.as_ref()?;
        Some(*timer.responded_at.get_or_init(|| timer.clock.now()))
    }

    fn report(&self, failed: bool) {
        let (Some(timer), Some(responded_at)) = (&self.timer, self.note_response()) else { return };
        let (now, latency) = (timer.clock.now(), responded_at.saturating_sub(timer.admitted_at));
        for charge in lock(&self.charges).iter_mut().filter(|charge| awaits_result(charge)) {
            charge.end(Ending::Complete(Some(CallResult { failed, latency, known_at: now })));
        }
    }

    pub(crate) fn charges(&self) -> MutexGuard<'_, SmallVec<[Charge; 1]>> {
        lock(&self.charges)
    }

    /// Another permit for the same slots, if they are still held.
    pub(crate) fn another_permit(self: &Arc<Self>) -> Permit {
        self.other_permits.fetch_add(1, Ordering::AcqRel);
        Permit(Some(Holder::Shared(Arc::clone(self))))
    }
}

fn awaits_result(charge: &Charge<impl RuleRef>) -> bool {
    charge.rule().properties.held_until == Some(HeldUntil::Result)
}

fn release(charges: &mut [Charge]) {
    for charge in charges {
        if charge.rule().properties.held_until.is_some() {
            charge.end(Ending::Complete(None));
        }
    }
}

impl Holder {
    #[inline]
    fn open(&self) -> &OpenCharges {
        match self {
            Self::Sole(open) => open,
            Self::Shared(open) => open,
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.open().report(true);
        }
        if let Self::Sole(open) = self {
            release(open.charges_mut());
        } else if self.open().other_permits.fetch_sub(1, Ordering::AcqRel) == 0 {
            release(&mut lock(&self.open().charges));
        }
    }
}

opaque_debug!(Permit);
