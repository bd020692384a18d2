//! The *cap*: the memory of a queue that grew faster than the watch could detect it.
//!
//! A burst of ten times the capacity builds a queue of many seconds before enough calls have ended
//! to show it. Bursty traffic would do so again and again. So after one such queue, the next is
//! stopped when it reaches the tolerated wait, on the old evidence. That uses the cap up, and only
//! slow calls under the enforced limit renew it.

use super::queue::Queue;
use crate::time::{MINUTE, Nanos, SECOND};

/// A queue has outrun the watch if, when it was found, its backlog was over twice the tolerated
/// wait or over this time.
const LONG_WAIT: f64 = (10 * SECOND) as f64;

/// The cap lasts this long after the last call that waited in such a queue.
const MEMORY: Nanos = 10 * MINUTE;

/// The cap's wait is this many times the latency of a call that found the service idle.
const IDLE_LATENCIES: f64 = 16.0;
/// The call that found the service idle may have been to a quick route, so the cap's wait never
/// falls below this share of the tolerated wait.
const MIN_SHARE: f64 = 1.0 / 12.0;

#[derive(Clone, Copy)]
pub(super) struct Cap {
    /// The remembered queue. Its `wait` is the one at which the next queue is stopped.
    queue: Queue,
    until: Nanos,
    was_idle: bool,
}

impl Cap {
    /// `None` unless the queue has outrun the watch.
    pub(super) fn after(queue: &Queue, in_flight: f64) -> Option<Self> {
        let backlog = (in_flight - queue.lingering) / queue.rate;
        let queue = Queue { wait: queue.tolerated_wait, ..*queue };
        (backlog > LONG_WAIT.min(2.0 * queue.wait)).then_some(Self {
            queue,
            until: 0,
            was_idle: false,
        })
    }

    pub(super) fn note_arrival(&mut self, in_flight: f64) {
        self.was_idle |= in_flight == 0.0;
        self.queue.lingering = self.queue.lingering.min(in_flight);
    }

    pub(super) fn note_completion(&mut self, now: Nanos, latency: f64, is_enforced: bool) {
        let Queue { wait, tolerated_wait, .. } = self.queue;
        if is_enforced && latency > wait / 2.0 {
            self.until = now.saturating_add(MEMORY);
        }
        // Where calls only ever come in bursts, the watch's usual latency includes a queue.
        if std::mem::take(&mut self.was_idle) {
            let wanted =
                (IDLE_LATENCIES * latency).clamp(MIN_SHARE * tolerated_wait, tolerated_wait);
            self.queue.wait = (wait * wanted).sqrt();
        }
    }

    pub(super) fn note_capacity(&mut self, capacity: f64) {
        self.queue.rate = self.queue.rate.max(capacity);
    }

    /// Returns the remembered queue if `in_flight` calls are enough to form it again, and then disarms the cap.
    pub(super) fn reached(&mut self, now: Nanos, in_flight: f64) -> Option<Queue> {
        let Queue { lingering, rate, wait, .. } = self.queue;
        (now < self.until && in_flight >= lingering + rate * wait).then(|| {
            self.until = 0;
            self.queue
        })
    }
}
