//! How a service's calls go when nothing queues, and what a reading's shape says beside that.

use super::window::Reading;

/// Latencies that vary less than this even without a queue have no shape to go by.
const MIN_SPREAD: f64 = 0.04;

#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline {
    /// The mean, in nanoseconds.
    pub latency: f64,
    /// As [`Reading::jitter`].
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
