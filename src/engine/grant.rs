//! What is left to do for a request once it has been admitted: settle, report, release.

use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::call_timer::CallTimer;
use super::charge::{Charge, RuleRef};
use super::rule::ActiveRule;
use crate::algorithm::{Completion, HeldUntil};
use crate::store::Ending;
use crate::sync::lock;

type Charges = SmallVec<[Charge; 1]>;

/// An admitted request's open charges, if it has any. Dropping it frees the request's slots.
pub(crate) struct Grant(Option<Box<SlotOwner>>);

/// Keeps a request's slots. The last owner to be dropped frees them.
#[expect(
    clippy::large_enum_variant,
    reason = "it is boxed as a whole, so that a grant is one word"
)]
enum SlotOwner {
    /// The request has no ticket, so the drop needs no atomic operation.
    Sole(OpenCharges),
    /// The request has a ticket, which refers to its charges too.
    Shared(Arc<OpenCharges>),
}

/// An admitted request's charges that may yet be settled, given the call's result or released. Once
/// this is dropped nobody can settle them, so their estimates become final.
#[derive(Default)]
pub(crate) struct OpenCharges {
    charges: Mutex<Charges>,
    /// How many grants keep the slots, besides the first.
    other_grants: AtomicIsize,
    pub has_holds: bool,
    pub has_shared_slots: bool,
    /// Present only if a rule awaits the call's result.
    pub timer: Option<CallTimer>,
}

impl Grant {
    pub(crate) const EMPTY: Self = Self(None);

    /// Takes over a charge of the request that has just been admitted.
    #[inline(never)]
    pub(crate) fn add(&mut self, charge: &Charge<impl RuleRef>) {
        let owner = self.0.get_or_insert_with(|| Box::new(SlotOwner::Sole(OpenCharges::default())));
        let SlotOwner::Sole(open) = &mut **owner else {
            unreachable!("it is shared only once it is whole")
        };
        let (rule, is_adaptive) = (charge.rule(), charge.rule().limit.is_adaptive());
        open.has_holds |= rule.has_holds;
        open.has_shared_slots |= rule.has_shared_slots();
        if let Some(receipt) = charge.receipt
            && (is_adaptive || (open.timer.is_none() && is_breaker(rule)))
        {
            // An adaptive limit also times the request's yield, and its wait for the service to be ready.
            let start = if is_adaptive { receipt.booking.turn } else { rule.clock().now() };
            open.timer = Some(CallTimer::new(rule.clock().clone(), start));
        }
        get_mut(&mut open.charges).push(charge.to_owned());
    }

    #[inline]
    pub(crate) fn open_charges(&self) -> Option<&OpenCharges> {
        self.0.as_deref().map(SlotOwner::open)
    }

    #[inline]
    pub(crate) fn timer(&self) -> Option<&CallTimer> {
        self.open_charges()?.timer.as_ref()
    }

    /// A handle to the charges that outlives the grant, but does not keep its slots.
    pub(crate) fn share(&mut self) -> Option<Arc<OpenCharges>> {
        let owner = self.0.as_deref_mut()?;
        let open = match owner {
            SlotOwner::Sole(open) => Arc::new(std::mem::take(open)),
            SlotOwner::Shared(open) => return Some(Arc::clone(open)),
        };
        *owner = SlotOwner::Shared(Arc::clone(&open));
        Some(open)
    }
}

impl OpenCharges {
    pub(crate) fn charges(&self) -> MutexGuard<'_, Charges> {
        lock(&self.charges)
    }

    /// Reports how the call ended. Only the first report counts. A breaker gets the result at once, and
    /// an adaptive limit when its slot is freed.
    #[inline]
    pub(crate) fn report(&self, completion: Completion) {
        if self.timer.as_ref().is_some_and(|timer| timer.completion.set(completion).is_ok()) {
            self.release_where(is_breaker);
        }
    }

    pub(crate) fn release_adaptive_slots(&self) {
        self.release_where(|rule| rule.limit.is_adaptive());
    }

    #[inline(never)]
    fn release_where(&self, chosen: fn(&ActiveRule) -> bool) {
        release(&mut self.charges(), chosen, &self.timer);
    }

    /// Another grant for the same slots, if they are still held.
    pub(crate) fn another_grant(self: &Arc<Self>) -> Grant {
        self.other_grants.fetch_add(1, Ordering::AcqRel);
        self.timer.iter().for_each(CallTimer::add_keeper);
        Grant(Some(Box::new(SlotOwner::Shared(Arc::clone(self)))))
    }

    /// Whether a handler holds [`Self::another_grant`].
    pub(crate) fn are_slots_kept(&self) -> bool {
        self.other_grants.load(Ordering::Acquire) > 0
    }
}

impl Drop for OpenCharges {
    fn drop(&mut self) {
        if self.has_holds {
            get_mut(&mut self.charges).iter_mut().for_each(Charge::make_final);
        }
    }
}

fn is_breaker(rule: &ActiveRule) -> bool {
    rule.limit.held_until == Some(HeldUntil::Result)
}

#[inline]
fn get_mut(charges: &mut Mutex<Charges>) -> &mut Charges {
    charges.get_mut().unwrap_or_else(PoisonError::into_inner)
}

/// Releases the `chosen` rules' bookings. Breakers and adaptive limits also get the call's result.
fn release(charges: &mut Charges, chosen: impl Fn(&ActiveRule) -> bool, timer: &Option<CallTimer>) {
    for charge in charges.iter_mut().filter(|it| it.receipt.is_some() && chosen(it.rule())) {
        let Some(held_until) = charge.rule.limit.held_until else { continue };
        let timer = timer.as_ref().filter(|_| held_until != HeldUntil::End);
        charge.end(Ending::Release(timer.map(|timer| timer.result(&charge.rule))));
    }
}

impl SlotOwner {
    #[inline]
    fn open(&self) -> &OpenCharges {
        match self {
            Self::Sole(open) => open,
            Self::Shared(open) => open,
        }
    }
}

impl Drop for SlotOwner {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.open().report(Completion::Failed);
        }
        if let Self::Sole(open) = self {
            release(get_mut(&mut open.charges), |_| true, &open.timer);
        } else if self.open().other_grants.fetch_sub(1, Ordering::AcqRel) == 0 {
            self.open().release_where(|_| true);
        }
    }
}
