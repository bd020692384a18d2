//! A queue that the watch has found.

use super::baseline::Baseline;
use super::window::Reading;

/// The measurements of a queue in the service. Times are in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Queue {
    pub usual: Baseline,
    /// The latency of the calls that end now.
    pub latency: f64,
    /// The latency that a call admitted now can expect.
    pub wait: f64,
    pub tolerated_wait: f64,
    /// The calls that leave the queue per nanosecond.
    pub rate: f64,
    /// The calls that are in flight but not in this queue, such as long polls.
    pub lingering: f64,
    /// The share of calls that time out, if timeouts are what revealed the queue.
    pub loss_share: Option<f64>,
}

impl Queue {
    /// The reading that this queue would give if it stayed constant, with `slots` calls in flight.
    pub(super) fn reading(&self, slots: f64) -> Reading {
        let lost = self.loss_share.unwrap_or(0.0);
        Reading {
            slots,
            in_flight: slots,
            lingering: self.lingering.min(slots - 1.0).max(0.0),
            successes: 1.0 - lost,
            timeouts: lost,
            goodput: self.rate * (1.0 - lost),
            latency: self.wait,
            ..Reading::default()
        }
    }
}
