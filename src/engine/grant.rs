//! What is left to do for a request once it has been admitted: settle, report, release.

use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use super::call_timer::CallTimer;
use super::charge::{Charge, RuleRef};
use super::rule::ActiveRule;
use crate::algorithm::{Completion, HeldUntil};
use crate::clock::Clock;
use crate::store::Ending;
use crate::sync::lock;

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
    is_adaptive: bool,
    /// Present only if a rule awaits the call's result.
    call: Option<Call>,
}

/// The inner service's work on a request, as breakers and adaptive limits see it.
struct Call {
    clock: Clock,
    timer: CallTimer,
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
        open.has_holds |= rule.has_holds;
        open.is_adaptive |= rule.limit.is_adaptive();
        if (open.call.is_none() || rule.limit.is_adaptive())
            && let Some(receipt) = charge.receipt.filter(|_| rule.awaits_result())
        {
            // An adaptive limit also times the request's yield, and its wait for the service to be ready.
            let start =
                if rule.limit.is_adaptive() { receipt.booking.turn } else { rule.clock().now() };
            let (clock, timer) = (rule.clock().clone(), CallTimer::new(start));
            open.call = Some(Call { clock, timer, completion: OnceLock::new() });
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
                .filter(|charge| charge.rule().has_holds)
                .for_each(settle);
        }
    }

    pub(crate) fn is_adaptive(&self) -> bool {
        self.is_adaptive
    }

    /// Whether some code has asked to keep the slots beyond the response.
    pub(crate) fn are_slots_kept(&self) -> bool {
        self.other_grants.load(Ordering::Acquire) > 0
    }

    /// The inner service's future has returned `Pending`.
    #[inline]
    pub(super) fn note_await(&self) {
        if let Some(call) = &self.call {
            call.timer.note_await();
        }
    }

    /// Stops the latency, ahead of a result that comes with the body's end.
    #[inline]
    pub(super) fn note_response(&self) {
        if let Some(call) = &self.call {
            call.timer.note_response(call.clock.now());
        }
    }

    /// Makes adaptive limits time the call to the end of its body.
    pub(crate) fn time_to_end(&self) {
        if let Some(call) = &self.call {
            call.timer.time_to_end();
        }
    }

    /// The body has been asked for its first frame, and has none yet.
    pub(super) fn note_silent_body(&self) {
        if let Some(call) = &self.call {
            call.timer.note_silent_body();
        }
    }

    /// Ends the call for adaptive limits, unless the handler keeps its slots. A stream may stay open for
    /// hours after its first frame, and says no more of the load.
    pub(super) fn note_first_frame(&self) {
        let Some(call) = &self.call else { return };
        call.timer.note_first_frame(|| call.clock.now());
        if call.timer.count_down() {
            self.release_adaptive_slots();
        }
    }

    /// The handler no longer keeps the slots that it asked for with [`Self::another_grant`].
    pub(crate) fn note_keeper_gone(&self) {
        let Some(call) = &self.call else { return };
        call.timer.note_keeper_gone(call.clock.now());
        if call.timer.count_down() {
            self.release_adaptive_slots();
        }
    }

    pub(crate) fn release_adaptive_slots(&self) {
        let mut charges = lock(&self.charges);
        release(
            charges.iter_mut().filter(|charge| charge.rule().limit.is_adaptive()),
            self.call.as_ref(),
        );
    }

    /// Only the first report counts. A breaker hears of it now, and an adaptive limit with the release.
    fn report(&self, completion: Completion) {
        if self.call.as_ref().is_some_and(|call| call.completion.set(completion).is_ok()) {
            let is_breaker =
                |charge: &&mut Charge| charge.rule().limit.held_until == Some(HeldUntil::Result);
            release(lock(&self.charges).iter_mut().filter(is_breaker), self.call.as_ref());
        }
    }

    pub(crate) fn charges(&self) -> MutexGuard<'_, SmallVec<[Charge; 1]>> {
        lock(&self.charges)
    }

    /// Another grant for the same slots, if they are still held.
    pub(crate) fn another_grant(self: &Arc<Self>) -> Grant {
        self.other_grants.fetch_add(1, Ordering::AcqRel);
        self.call.iter().for_each(|call| call.timer.add_keeper());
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

fn release<'a>(charges: impl IntoIterator<Item = &'a mut Charge>, call: Option<&Call>) {
    let completion = |call: &Call, unreported| call.completion.get().copied().unwrap_or(unreported);
    for charge in charges.into_iter().filter(|charge| charge.receipt.is_some()) {
        let rule = charge.rule();
        let result = match (rule.limit.held_until, call) {
            (None, _) => continue,
            (Some(HeldUntil::Result), Some(call)) => {
                Some(call.timer.breaker_result(rule, completion(call, Completion::Abandoned)))
            }
            (Some(HeldUntil::FirstFrame), Some(call)) => {
                Some(call.timer.adaptive_result(rule, completion(call, Completion::Succeeded)))
            }
            _ => None,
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
            let OpenCharges { charges, call, .. } = &mut **open;
            release(charges.get_mut().unwrap_or_else(PoisonError::into_inner), call.as_ref());
        } else if self.open().other_grants.fetch_sub(1, Ordering::AcqRel) == 0 {
            release(lock(&self.open().charges).iter_mut(), self.open().call.as_ref());
        }
    }
}
