//! What is left to do for a request once it has been admitted: settle, report, release.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::charge::Charge;
use super::rule::ActiveRule;
use crate::algorithm::Algorithm;
use crate::store::check::Ending;
use crate::sync::lock;
use crate::time::Nanos;

/// Leave to go ahead. It holds a concurrency limit's slots until it is dropped.
///
/// Under a rate limit it can be dropped at once: the cost stays charged.
pub struct Permit(Option<Arc<Admitted>>);

pub(crate) struct Admitted {
    charges: Mutex<Vec<Charge<'static>>>,
    /// How many permits keep the slots.
    permits: AtomicUsize,
    /// Known only where there is a breaker to judge the time taken.
    admitted_at: Nanos,
    responded_at: OnceLock<Nanos>,
}

impl Permit {
    #[inline]
    pub(crate) fn empty() -> Self {
        Self(None)
    }

    pub(crate) fn new(charges: Vec<Charge<'static>>) -> Self {
        let admitted_at = breaker_time(&charges).unwrap_or(0);
        Self(Some(Arc::new(Admitted {
            charges: Mutex::new(charges),
            permits: 1.into(),
            admitted_at,
            responded_at: OnceLock::new(),
        })))
    }

    /// Replaces the estimate that was charged by the true cost. An excess becomes debt, and a surplus
    /// goes back at once.
    ///
    /// Returns `false`, and does nothing, if the rule lacks [`settle`](crate::Rule::settle), did not
    /// apply, or has been settled.
    pub fn settle(&self, cost: u64) -> bool {
        self.0.as_ref().is_some_and(|admitted| admitted.settle(|_| true, cost))
    }

    /// Tells a breaker that the call succeeded. A permit dropped without a result counts as cancelled.
    pub fn succeed(self) {
        self.0.iter().for_each(|admitted| admitted.report(false));
    }

    /// Tells a breaker that the call failed.
    pub fn fail(self) {
        self.0.iter().for_each(|admitted| admitted.report(true));
    }

    #[inline]
    pub(crate) fn admitted(&self) -> Option<&Arc<Admitted>> {
        self.0.as_ref()
    }
}

impl Admitted {
    pub(crate) fn settle(&self, chosen: impl Fn(&ActiveRule) -> bool, cost: u64) -> bool {
        self.end(|gate| gate.settings.settles && chosen(gate), Ending::Settle(cost))
    }

    /// Stops the time that a breaker judges, ahead of a result that comes with the body's end.
    pub(crate) fn responded(&self) -> Nanos {
        *self.responded_at.get_or_init(|| breaker_time(&lock(&self.charges)).unwrap_or(0))
    }

    pub(crate) fn report(&self, failed: bool) {
        self.end(
            is_breaker,
            Ending::Result { failed, took: self.responded().saturating_sub(self.admitted_at) },
        );
    }

    pub(crate) fn remaining(&self, rule: &str) -> Option<u64> {
        let charges = lock(&self.charges);
        let charge = charges.iter().find(|charge| charge.gate.settings.name == rule)?;
        charge.quota().map(|quota| quota.remaining)
    }

    /// Another permit for the same slots, if they are still held.
    pub(crate) fn another_permit(self: &Arc<Self>) -> Permit {
        self.permits.fetch_add(1, Ordering::AcqRel);
        Permit(Some(Arc::clone(self)))
    }

    fn end(&self, chosen: impl Fn(&ActiveRule) -> bool, ending: Ending) -> bool {
        lock(&self.charges)
            .iter_mut()
            .filter(|charge| chosen(&charge.gate))
            .map(|charge| charge.end(ending))
            .filter(|ended| *ended)
            .count()
            > 0
    }

    fn release(&self) {
        if self.permits.fetch_sub(1, Ordering::AcqRel) == 1 {
            if std::thread::panicking() {
                self.report(true);
            }
            self.end(
                |gate| {
                    is_breaker(gate) || matches!(gate.settings.algorithm, Algorithm::Concurrency(_))
                },
                Ending::Refund,
            );
        }
    }
}

fn is_breaker(gate: &ActiveRule) -> bool {
    matches!(gate.settings.algorithm, Algorithm::Breaker(_))
}

fn breaker_time(charges: &[Charge<'_>]) -> Option<Nanos> {
    charges.iter().find(|charge| is_breaker(&charge.gate)).map(|charge| charge.gate.clock().now())
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some(admitted) = &self.0 {
            admitted.release();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
