//! What the controller measures: sums over a window of time, and the averages that they give.

use crate::algorithm::interface::{CallResult, Completion};
use crate::time::Nanos;

/// The least [`Reading::spread`] that is believed. A few samples often look more alike than they are.
pub(super) const MIN_SPREAD: f64 = 0.25;

/// Shorter latencies count as this many nanoseconds. They are scheduling noise, and may be 0.
const MIN_LATENCY: Nanos = 1_000;

/// A limit that holds up more than this share of arrivals is under pressure. It holds up a few by
/// chance even if the service has room.
pub(super) const PRESSURE_SHARE: f64 = 0.05;

/// The queue that is allowed, for `n` working slots, is `0.1·n + 0.7·√n`. The root covers the chance gaps
/// between completions, and pulls instances that share a service towards equal limits. The share
/// covers the error in the unloaded latency.
const QUEUE_SHARE: f64 = 0.1;
const QUEUE_ROOTS: f64 = 0.7;

/// Sums since `start`. Times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    pub start: Nanos,
    /// The slots in use, integrated over time.
    pub slot_time: f64,
    pub arrivals: u64,
    pub held_up: u64,
    pub successes: u64,
    /// Calls that ended without an answer, after a long wait.
    pub timeouts: u64,
    /// Calls that the service turned away at once.
    pub rejections: u64,
    latency_sum: f64,
    latency_squares: f64,
}

/// The averages of a finished window. Every number is finite.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    /// The limit that was in force, or the mean of the slots in use if that was higher.
    pub slots: f64,
    pub in_flight: f64,
    pub successes: f64,
    pub timeouts: f64,
    pub rejections: f64,
    /// Successes a nanosecond.
    pub goodput: f64,
    /// The mean latency of the successes. Above 0.
    pub latency: f64,
    /// The variance of that latency, over its mean squared.
    pub spread: f64,
    /// The share of slot time that was spent awaiting those responses. The rest went to bodies,
    /// and to calls that did not succeed.
    pub awaiting_share: f64,
    /// How long a slot takes to turn over.
    pub turnover: f64,
    pub held_up_share: f64,
}

impl Window {
    pub(super) fn starting_at(start: Nanos) -> Self {
        Self { start, ..Self::default() }
    }

    /// Counts a call. One that went unanswered for longer than `timeout` has timed out.
    pub(super) fn add(&mut self, result: CallResult, timeout: f64) {
        let latency = result.latency.max(MIN_LATENCY) as f64;
        match result.completion {
            Completion::Succeeded => {
                self.successes += 1;
                self.latency_sum += latency;
                self.latency_squares += latency * latency;
            }
            Completion::RefusedFurtherIn => {}

            // A timeout shows as an error from an inner layer, and as a dropped call from an outer one.
            _ if latency > timeout => self.timeouts += 1,
            Completion::Throttled | Completion::Unavailable | Completion::TimedOut => {
                self.rejections += 1
            }
            // A quick error, or a client that hangs up at once, says nothing of the load.
            Completion::Failed | Completion::Abandoned => {}
        }
    }

    /// How many calls have said something of the load.
    pub(super) fn calls(&self) -> u64 {
        self.successes + self.timeouts + self.rejections
    }

    pub(super) fn elapsed(&self, now: Nanos) -> f64 {
        now.saturating_sub(self.start).max(1) as f64
    }

    pub(super) fn read(&self, now: Nanos, limit: u64) -> Reading {
        let elapsed = self.elapsed(now);
        let samples = self.successes.max(1) as f64;
        let latency = (self.latency_sum / samples).max(MIN_LATENCY as f64);
        let in_flight = self.slot_time / elapsed;
        // Rejections hold a slot for almost no time, so they count only if no other call has ended.
        let waited = self.successes + self.timeouts;
        let turns = if waited > 0 { waited } else { self.rejections.max(1) };
        Reading {
            slots: in_flight.max(limit as f64),
            in_flight,
            successes: self.successes as f64,
            timeouts: self.timeouts as f64,
            rejections: self.rejections as f64,
            goodput: self.successes as f64 / elapsed,
            latency,
            spread: (self.latency_squares / samples / (latency * latency) - 1.0).max(MIN_SPREAD),
            awaiting_share: (self.latency_sum.max(1.0) / self.slot_time.max(1.0)).min(1.0),
            turnover: self.slot_time / turns as f64,
            held_up_share: self.held_up as f64 / self.arrivals.max(1) as f64,
        }
    }
}

impl Reading {
    pub(super) fn is_under_pressure(&self) -> bool {
        self.held_up_share > PRESSURE_SHARE
    }

    pub(super) fn calls(&self) -> f64 {
        self.successes + self.timeouts + self.rejections
    }

    pub(super) fn loss_share(&self) -> f64 {
        (self.timeouts + self.rejections) / self.calls().max(1.0)
    }

    /// The share of slot time spent in the service's queue, if a call takes `unloaded` without one.
    /// It is negative if the calls were quicker than that.
    fn queued_share(&self, unloaded: f64) -> f64 {
        self.awaiting_share * (1.0 - unloaded / self.latency)
    }

    /// This and the next three are shares of the limit, and not of the mean in flight. Requests that
    /// come in bursts leave that mean low, and the limit would follow it down.
    pub(super) fn queued_slots(&self, unloaded: f64) -> f64 {
        self.slots * self.queued_share(unloaded)
    }

    /// The slots that were doing anything but queueing.
    pub(super) fn useful_slots(&self, unloaded: f64) -> f64 {
        self.slots - self.queued_slots(unloaded)
    }

    /// The slots whose calls the service was working on.
    pub(super) fn working_slots(&self, unloaded: f64) -> f64 {
        self.slots * self.awaiting_share * unloaded / self.latency
    }

    pub(super) fn allowed_queue(&self, unloaded: f64) -> f64 {
        let working = self.working_slots(unloaded);
        QUEUE_SHARE * working + QUEUE_ROOTS * working.sqrt()
    }

    /// The limit that would leave just the queue that is allowed.
    pub(super) fn target(&self, unloaded: f64) -> f64 {
        self.useful_slots(unloaded) + self.allowed_queue(unloaded)
    }

    /// The mean of the slots in use that were not queueing.
    pub(super) fn useful_in_flight(&self, unloaded: f64) -> f64 {
        self.in_flight * (1.0 - self.queued_share(unloaded).max(0.0))
    }
}
