//! Telling the losses that load causes from those that it does not.
//!
//! A *loss* is a call that timed out, or that the service turned away with a 429, 503 or 504. Losses
//! may mean overload, or one broken replica in five. Only an experiment tells which. If the limit is
//! cut until goodput falls by 30% and calls are still lost, their share is the service's
//! *usual* one. The limit is then restored, and only losses above that share count.

use super::window::Reading;

/// Of the calls that usually succeed, this share may be lost before the limit is cut. Smaller shares
/// are left to the latency.
const MARGIN: f64 = 0.1;

/// Losses must also pass the margin by this many standard deviations, as the test is made at each call.
const CHANCE_DEVIATIONS: f64 = 3.0;

/// Goodput has fallen, and not by chance, once it is below this share of what it was.
const FALLEN: f64 = 0.7;

/// This many calls show a share of losses to within 0.07.
const CALLS_FOR_SHARE: f64 = 50.0;

/// With fewer calls in flight than this there is no concurrency to cut, and no need to experiment.
const MIN_IN_FLIGHT: f64 = 1.5;

/// With fewer successes than this the service is down, and no share is usual.
const MIN_SUCCESSES: f64 = 5.0;

/// What is left of the usual share after each reading that loses less than half as much.
const FADE: f64 = 0.9;

#[derive(Clone, Copy, Default)]
pub(super) struct Losses {
    usual_share: f64,
}

impl Losses {
    fn allowed_share(&self) -> f64 {
        self.usual_share + MARGIN * (1.0 - self.usual_share)
    }

    /// Whether to begin cutting the limit.
    pub(super) fn are_excessive(&self, reading: &Reading) -> bool {
        let allowed = self.allowed_share();
        let deviation = || (allowed * (1.0 - allowed) / reading.calls()).sqrt();
        self.persist(reading) && reading.loss_share() > allowed + CHANCE_DEVIATIONS * deviation()
    }

    /// Whether to go on cutting it.
    pub(super) fn persist(&self, reading: &Reading) -> bool {
        reading.loss_share() > self.allowed_share()
    }

    /// Whether to act before the window is long enough to measure latency. That takes enough calls
    /// to know the share, unless three in four have timed out.
    pub(super) fn are_urgent(&self, reading: &Reading) -> bool {
        (reading.calls() >= CALLS_FOR_SHARE || reading.timeouts > 3.0 * reading.successes)
            && self.are_excessive(reading)
    }

    /// Takes the share lost as usual, and returns true, if the cuts since `best` have only cost
    /// goodput, or can go no further.
    pub(super) fn learn(&mut self, best: &Reading, reading: &Reading, is_at_floor: bool) -> bool {
        let is_cut_enough = reading.goodput < FALLEN * best.goodput
            || reading.in_flight < MIN_IN_FLIGHT
            || is_at_floor;
        let is_usual = is_cut_enough && reading.successes >= MIN_SUCCESSES;
        if is_usual {
            self.usual_share = reading.loss_share();
        }
        debug_assert!((0.0..1.0).contains(&self.usual_share), "some calls succeeded");
        is_usual
    }

    pub(super) fn forget_if_gone(&mut self, reading: &Reading) {
        if reading.loss_share() < self.usual_share / 2.0 {
            self.usual_share *= FADE;
        }
    }
}
