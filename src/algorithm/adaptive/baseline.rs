//! The *baseline*: the mean and the spread of a service's latency when nothing queues. Comparing a
//! reading with it tells a queue from slower work.

use super::window::Reading;

/// If the baseline's `spread` is below this, latencies are so alike that a queue cannot be seen in their spread.
const MIN_SPREAD: f64 = 0.04;

#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline {
    /// The mean, in nanoseconds.
    pub latency: f64,
    /// The variance of the latency over its mean squared, comparable with [`Reading::jitter`].
    pub spread: f64,
}

impl Baseline {
    pub(super) const UNKNOWN: Self = Self { latency: f64::INFINITY, spread: 0.0 };

    pub(super) fn is_slow(&self, reading: &Reading) -> bool {
        reading.latency > 1.3 * self.latency
    }

    /// A standing queue adds the same wait to every call, and so makes their latencies more alike. So does
    /// a service that has become slower by a constant, and only a deep cut tells the two apart.
    pub(super) fn looks_queued(&self, reading: &Reading) -> bool {
        // A queue that doubles the latency leaves a quarter of the spread, and slower work leaves it all.
        let share = if self.is_slow(reading) { self.latency / reading.latency } else { 0.0 };
        self.spread > MIN_SPREAD && reading.jitter < self.spread * share.clamp(1.0 / 3.0, 0.6)
    }

    pub(super) fn looks_usual(&self, reading: &Reading) -> bool {
        self.latency.is_finite()
            && reading.latency < 1.15 * self.latency
            && reading.jitter >= self.spread / 2.0
    }
}
