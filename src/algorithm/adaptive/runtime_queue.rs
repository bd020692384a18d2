//! Looking for a queue among the calls that never await.
//!
//! The runtime reads requests in batches, so its queue shows as a sawtooth and not as a steady rise. But such
//! calls can only have waited for the processor. So it is enough that many were in flight together, and
//! that the processor has been busy for longer than any one burst would keep it.

use super::band::{MIN_CALLS, TOLERATED_LATENCIES};
use super::baseline::Baseline;
use super::queue::Queue;
use super::window::PROMPT;
use crate::time::Nanos;

/// A pause this long ends the busy period. So does a small batch whose last call took less than this.
const SHORT: f64 = PROMPT / 5.0;

/// The present busy period.
#[derive(Clone, Default)]
pub(super) struct RuntimeQueue {
    since: Nanos,
    calls: f64,
    /// The calls in flight that are not in the queue, such as those that await.
    other_calls: f64,
    /// How many calls in a row have each begun before the one before them ended.
    batch: f64,
    last_end: Nanos,
    last_latency: f64,
}

impl RuntimeQueue {
    pub(super) fn add(&mut self, now: Nanos, latency: Nanos, in_flight: f64) {
        let start = now.saturating_sub(latency);
        if start >= self.last_end {
            let was_small = self.batch < MIN_CALLS && self.last_latency < SHORT;
            if was_small || (start - self.last_end) as f64 > SHORT {
                *self = Self { since: start, other_calls: f64::INFINITY, ..Self::default() };
            }
            self.batch = 0.0;
        }
        (self.calls, self.batch) = (self.calls + 1.0, self.batch + 1.0);
        self.other_calls = self.other_calls.min(in_flight - 1.0);
        (self.last_end, self.last_latency) = (now, latency as f64);
    }

    pub(super) fn find_queue(&self, usual: impl FnOnce() -> Option<Baseline>) -> Option<Queue> {
        let (latency, elapsed) =
            (self.last_latency, self.last_end.saturating_sub(self.since) as f64);
        if self.batch < MIN_CALLS || elapsed <= 3.0 * latency {
            return None;
        }
        let usual = usual()?;
        let tolerated_wait = PROMPT.max(TOLERATED_LATENCIES * usual.latency);
        let (rate, lingering) = (self.calls / elapsed, self.other_calls);
        let queue = Queue {
            usual,
            latency,
            wait: latency,
            tolerated_wait,
            rate,
            lingering,
            loss_share: None,
        };
        (latency > tolerated_wait).then_some(queue)
    }
}
