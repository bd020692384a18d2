//! Telling the losses that load causes from those that it does not.
//!
//! A *loss* is a call that timed out, or that the service turned away. Losses may mean overload, or one
//! broken replica in five, and only an experiment tells which. If a cut of the limit lowers the goodput and
//! calls are still lost, their share is the service's *usual* one. Only losses above that share then count.

use super::window::Reading;
use crate::time::{MINUTE, Nanos};

/// This share of the calls that usually succeed may be lost without a cut. An overload that loses
/// fewer is left for its latency to reveal.
const MARGIN: f64 = 0.1;

/// Losses must also pass the margin by this many standard deviations, as the test is made at each call.
const CHANCE_DEVIATIONS: f64 = 3.0;

/// This many calls measure the share of losses with a standard error of at most 0.07.
const CALLS_FOR_SHARE: f64 = 50.0;

/// The usual share is kept for this long after it was last seen, so a fault that comes and goes costs one
/// experiment.
const MEMORY: Nanos = 10 * MINUTE;

#[derive(Clone, Copy, Default)]
pub(super) struct Losses {
    usual_share: f64,
    seen_at: Nanos,
}

impl Losses {
    /// Whether `reading` has enough calls to show its share of losses. Fewer than `CALLS_FOR_SHARE`
    /// are enough if over three in four have timed out.
    pub(super) fn are_known(reading: &Reading) -> bool {
        reading.calls() >= CALLS_FOR_SHARE
            || reading.timeouts > 3.0 * (reading.calls() - reading.timeouts)
    }

    /// Whether an experiment has shown some losses not to come from load.
    pub(super) fn are_usual(&self) -> bool {
        self.usual_share > 0.0
    }

    fn allowed_share(&self) -> f64 {
        self.usual_share + MARGIN * (1.0 - self.usual_share)
    }

    /// Whether `reading` has enough losses to begin cutting the limit.
    pub(super) fn are_excessive(&self, reading: &Reading) -> bool {
        let allowed = self.allowed_share();
        let deviation = (allowed * (1.0 - allowed) / reading.calls()).sqrt();
        reading.loss_share() > allowed + CHANCE_DEVIATIONS * deviation
    }

    /// Whether `reading` has enough losses to go on cutting the limit.
    pub(super) fn persist(&self, reading: &Reading) -> bool {
        reading.loss_share() > self.allowed_share()
    }

    pub(super) fn accept(&mut self, now: Nanos, share: f64) {
        debug_assert!((0.0..1.0).contains(&share), "some calls succeeded");
        (self.usual_share, self.seen_at) = (share, now);
    }

    pub(super) fn forget_if_gone(&mut self, now: Nanos, reading: &Reading) {
        if reading.loss_share() > self.usual_share / 2.0 {
            self.seen_at = now;
        } else if now.saturating_sub(self.seen_at) > MEMORY {
            self.usual_share = 0.0;
        }
    }
}
