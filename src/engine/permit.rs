//! What is left to do for a request once it has been admitted: settle, report, release.

use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use super::charge::{Charge, RuleRef};
use crate::algorithm::{CallResult, Completion, HeldUntil};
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
    completion: OnceLock<Completion>,
}

impl Permit {
    pub(crate) const EMPTY: Self = Self(None);

    /// Takes over a charge of the request that has just been admitted.
    pub(crate) fn add(&mut self, charge: &Charge<impl RuleRef>) {
        let holder = self.0.get_or_insert_with(|| Holder::Sole(Box::default()));
        let Holder::Sole(open) = holder else { unreachable!("it is shared only once it is whole") };
        let rule = charge.rule();
        open.can_settle |= rule.settings.settles;
        if open.timer.is_none()
            && rule.properties.held_until.is_some_and(|until| until != HeldUntil::End)
        {
            let (clock, (responded_at, completion)) = (rule.clock().clone(), Default::default());
            let timer = CallTimer { admitted_at: clock.now(), clock, responded_at, completion };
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
    /// away as by a 429 or 503. An adaptive limit then falls.
    pub fn overloaded(self) {
        self.report(Completion::Unavailable);
    }

    #[inline]
    pub(super) fn report(&self, completion: Completion) {
        if let Some(open) = self.open_charges() {
            open.report(completion);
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

    /// Stops the latency, ahead of a result that comes with the body's end.
    #[inline]
    pub(super) fn note_response(&self) {
        if let Some(timer) = &self.timer {
            timer.responded_at.get_or_init(|| timer.clock.now());
        }
    }

    /// Only the first report counts. A breaker hears of it now, and an adaptive limit with the release.
    fn report(&self, completion: Completion) {
        let Some(timer) =
            self.timer.as_ref().filter(|timer| timer.completion.set(completion).is_ok())
        else {
            return;
        };
        if matches!(completion, Completion::Abandoned | Completion::RefusedFurtherIn) {
            return;
        }
        let mut charges = lock(&self.charges);
        for charge in charges
            .iter_mut()
            .filter(|charge| charge.rule().properties.held_until == Some(HeldUntil::Result))
        {
            charge.end(Ending::Release(Some(timer.result())));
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

impl CallTimer {
    fn result(&self) -> CallResult {
        let responded_at = self.responded_at.get().copied().unwrap_or_else(|| self.clock.now());
        let completion = self.completion.get().copied().unwrap_or(Completion::Succeeded);
        CallResult { completion, latency: responded_at.saturating_sub(self.admitted_at) }
    }
}

fn release(charges: &mut [Charge], timer: Option<&CallTimer>) {
    for charge in charges {
        let Some(held_until) = charge.rule().properties.held_until else { continue };
        let timer = timer.filter(|_| held_until == HeldUntil::EndWithResult);
        charge.end(Ending::Release(timer.map(CallTimer::result)));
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
            self.open().report(Completion::Failed);
        }
        if let Self::Sole(open) = self {
            let OpenCharges { charges, timer, .. } = &mut **open;
            release(charges.get_mut().unwrap_or_else(PoisonError::into_inner), timer.as_deref());
        } else if self.open().other_permits.fetch_sub(1, Ordering::AcqRel) == 0 {
            release(&mut lock(&self.open().charges), self.open().timer.as_deref());
        }
    }
}

opaque_debug!(Permit);
