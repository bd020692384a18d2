//! What is left to do for a request once it has been admitted: settle, report, release.

use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use super::charge::{Charge, RuleRef};
use super::rule::ActiveRule;
use crate::algorithm::{CallResult, Completion, HeldUntil};
use crate::clock::Clock;
use crate::store::Ending;
use crate::sync::lock;
use crate::time::Nanos;

/// An admitted request's open charges, if it has any. Dropping it frees the request's slots.
pub(crate) struct Grant(Option<Holder>);

/// Keeps a request's slots. The last holder to be dropped frees them.
enum Holder {
    Sole(Box<OpenCharges>),
    /// With a ticket.
    Shared(Arc<OpenCharges>),
}

/// The charges of an admitted request that may yet be settled, told a result or released. Once it is
/// dropped nobody can settle them, so their estimates become final.
#[derive(Default)]
pub(crate) struct OpenCharges {
    charges: Mutex<SmallVec<[Charge; 1]>>,
    /// How many grants keep the slots, besides the first.
    other_grants: AtomicIsize,
    has_holds: bool,
    /// Present only if a rule awaits the call's result.
    timer: Option<Box<CallTimer>>,
}

struct CallTimer {
    clock: Clock,
    admitted_at: Nanos,
    responded_at: OnceLock<Nanos>,
    completion: OnceLock<Completion>,
}

impl Grant {
    pub(crate) const EMPTY: Self = Self(None);

    /// Takes over a charge of the request that has just been admitted.
    #[inline]
    pub(crate) fn add(&mut self, charge: &Charge<impl RuleRef>) {
        let holder = self.0.get_or_insert_with(|| Holder::Sole(Box::default()));
        let Holder::Sole(open) = holder else { unreachable!("it is shared only once it is whole") };
        let rule = charge.rule();
        open.has_holds |= rule.settings.settles;
        if open.timer.is_none()
            && rule.properties.held_until.is_some_and(|until| until != HeldUntil::End)
        {
            let (clock, (responded_at, completion)) = (rule.clock().clone(), Default::default());
            let timer = CallTimer { admitted_at: clock.now(), clock, responded_at, completion };
            open.timer = Some(Box::new(timer));
        }
        open.charges_mut().push(charge.to_owned());
    }

    #[inline]
    pub(crate) fn report(&self, completion: Completion) {
        if let Some(open) = self.open_charges() {
            open.report(completion);
        }
    }

    #[inline]
    pub(crate) fn open_charges(&self) -> Option<&OpenCharges> {
        self.0.as_ref().map(Holder::open)
    }

    /// A handle to the charges that outlives the grant, but does not keep its slots.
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
    pub(crate) fn settle(&self, chosen: impl Fn(&ActiveRule) -> bool, cost: u64) -> bool {
        let mut has_settled = false;
        for charge in lock(&self.charges).iter_mut().filter(|charge| chosen(charge.rule())) {
            has_settled |= charge.settle(cost);
        }
        has_settled
    }

    /// Calls `settle` for each charge that is a hold, or has been one.
    #[inline]
    pub(crate) fn for_each_hold(&self, settle: impl FnMut(&mut Charge)) {
        if self.has_holds {
            lock(&self.charges)
                .iter_mut()
                .filter(|charge| charge.rule().settings.settles)
                .for_each(settle);
        }
    }

    /// Whether some code has asked to keep the slots beyond the response.
    pub(crate) fn are_slots_kept(&self) -> bool {
        self.other_grants.load(Ordering::Acquire) > 0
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
        let mut charges = lock(&self.charges);
        for charge in charges
            .iter_mut()
            .filter(|charge| charge.rule().properties.held_until == Some(HeldUntil::Result))
        {
            charge.end(Ending::Release(Some(timer.result(completion))));
        }
    }

    pub(crate) fn charges(&self) -> MutexGuard<'_, SmallVec<[Charge; 1]>> {
        lock(&self.charges)
    }

    /// Another grant for the same slots, if they are still held.
    pub(crate) fn another_grant(self: &Arc<Self>) -> Grant {
        self.other_grants.fetch_add(1, Ordering::AcqRel);
        Grant(Some(Holder::Shared(Arc::clone(self))))
    }
}

impl Drop for OpenCharges {
    fn drop(&mut self) {
        if self.has_holds {
            self.charges_mut().iter_mut().for_each(Charge::make_final);
        }
    }
}

impl CallTimer {
    /// `unreported` is how a call counts whose end nobody has reported.
    fn result(&self, unreported: Completion) -> CallResult {
        let responded_at = self.responded_at.get().copied().unwrap_or_else(|| self.clock.now());
        let completion = self.completion.get().copied().unwrap_or(unreported);
        CallResult { completion, latency: responded_at.saturating_sub(self.admitted_at) }
    }
}

fn release(charges: &mut [Charge], timer: Option<&CallTimer>) {
    for charge in charges {
        let result = match charge.rule().properties.held_until {
            None => continue,
            Some(HeldUntil::End) => None,
            Some(HeldUntil::Result) => timer.map(|timer| timer.result(Completion::Abandoned)),
            Some(HeldUntil::EndWithResult) => {
                timer.map(|timer| timer.result(Completion::Succeeded))
            }
        };
        charge.end(Ending::Release(result));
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
        } else if self.open().other_grants.fetch_sub(1, Ordering::AcqRel) == 0 {
            release(&mut lock(&self.open().charges), self.open().timer.as_deref());
        }
    }
}
