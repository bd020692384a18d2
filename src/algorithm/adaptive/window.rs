//! What the controller measures. A *window* sums the calls over a span of time, and a *reading* is
//! the averages that a window gives.
//!
//! - *Goodput* is the rate of successful calls.
//! - A request is *held up* if the limit makes it wait or refuses it.
//! - *Lingering* calls hold slots but are not explained by the measured latencies, like long polls
//!   and silent streams. The other calls in flight are *active*.

use crate::algorithm::interface::{CallResult, Completion};
use crate::time::{MILLISECOND, Nanos};

/// A wait that nobody minds. The watch tolerates any queue with a shorter wait, and a call that
/// ends unanswered sooner has not timed out.
pub(super) const PROMPT: f64 = (250 * MILLISECOND) as f64;

/// A shorter window would measure the scheduler, and not the service.
pub(super) const MIN_WINDOW: f64 = (10 * MILLISECOND) as f64;

/// Shorter latencies count as this many nanoseconds. They are scheduling noise, and may be 0.
const MIN_LATENCY: f64 = 1e3;

/// What the end of a call says of the load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sample {
    Success,
    /// The call ended without an answer, after a long wait.
    Timeout,
    /// The service refused the call at once.
    Rejection,
    /// The client left a stream that had sent nothing. Browsers leave idle streams all the time, so
    /// this counts as a loss only if latency has also risen.
    Leaver,
}

impl Sample {
    /// Classifies a call, or returns `None` if it says nothing of the load. `unloaded` is how long
    /// a call takes when nothing queues, if that is known.
    pub(super) fn of(result: CallResult, unloaded: Option<f64>) -> Option<Self> {
        use Completion::*;
        match result.completion {
            Succeeded => Some(Self::Success),
            LeftSilentStream => Some(Self::Leaver),
            RefusedFurtherIn => None,
            // A timeout shows as an error from an inner layer, and as a dropped call from an outer one.
            _ if result.latency as f64 > PROMPT.max(unloaded.unwrap_or(0.0)) => Some(Self::Timeout),
            Throttled | Unavailable | TimedOut => Some(Self::Rejection),
            // A quick error, or a client that hangs up at once, says nothing of the load.
            Failed | Abandoned => None,
        }
    }
}

/// Sums since `start`. Times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    start: Nanos,
    /// The slots in use, integrated over time.
    pub slot_time: f64,
    pub admitted: f64,
    held_up: f64,
    /// Successes that took far longer than the others, as long polls do. They are not measured.
    pub outliers: f64,
    successes: f64,
    timeouts: f64,
    rejections: f64,
    latency_sum: f64,
    latency_squares: f64,
    timeout_sum: f64,
    last_latency: Option<f64>,
    /// The sum of the squared differences between one success's latency and the next.
    step_squares: f64,
}

/// The averages of a window. Every number is finite.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    /// The limit that was in force.
    pub slots: f64,
    /// The mean of the slots in use.
    pub in_flight: f64,
    /// The part of `in_flight` that the calls which ended do not account for: long polls and silent streams.
    pub lingering: f64,
    pub successes: f64,
    pub timeouts: f64,
    pub rejections: f64,
    /// Requests a nanosecond, whether or not they were admitted.
    pub offered: f64,
    /// Successes a nanosecond.
    pub goodput: f64,
    /// The mean latency of the successes, or of the timeouts if there were none. Above 0.
    pub latency: f64,
    /// The mean latency of the timeouts, or 0.
    pub patience: f64,
    /// The variance of the successes' latency, over its mean squared.
    pub spread: f64,
    /// Like `spread`, but from the differences between consecutive calls, so that a queue that
    /// grows or shrinks during the window does not add to it.
    pub jitter: f64,
    /// Whether the limit held requests up, or was nearly always full.
    pub is_full: bool,
}

impl Window {
    pub(super) fn starting_at(start: Nanos) -> Self {
        Self { start, ..Self::default() }
    }

    pub(super) fn add_arrival(&mut self, is_held_up: bool) {
        self.held_up += f64::from(is_held_up);
        self.admitted += f64::from(!is_held_up);
    }

    pub(super) fn add(&mut self, sample: Sample, latency: f64) {
        match sample {
            Sample::Success => {
                self.successes += 1.0;
                self.latency_sum += latency;
                self.latency_squares += latency * latency;
                self.step_squares +=
                    (latency - self.last_latency.replace(latency).unwrap_or(latency)).powi(2);
            }
            Sample::Timeout => {
                self.timeouts += 1.0;
                self.timeout_sum += latency;
            }
            Sample::Rejection => self.rejections += 1.0,
            Sample::Leaver => {}
        }
    }

    /// The calls that were measured: successes, timeouts and rejections.
    pub(super) fn calls(&self) -> f64 {
        self.successes + self.timeouts + self.rejections
    }

    pub(super) fn elapsed(&self, now: Nanos) -> f64 {
        now.saturating_sub(self.start).max(1) as f64
    }

    pub(super) fn read(&self, now: Nanos, limit: f64) -> Reading {
        let (elapsed, samples) = (self.elapsed(now), self.successes.max(1.0));
        let patience = self.timeout_sum / self.timeouts.max(1.0);
        let mean = if self.successes == 0.0 { patience } else { self.latency_sum / samples };
        let (latency, in_flight) = (mean.max(MIN_LATENCY), self.slot_time / elapsed);
        Reading {
            slots: limit,
            in_flight,
            lingering: (in_flight - (self.latency_sum + self.timeout_sum) / elapsed).max(0.0),
            successes: self.successes,
            timeouts: self.timeouts,
            rejections: self.rejections,
            offered: (self.admitted + self.held_up) / elapsed,
            goodput: self.successes / elapsed,
            latency,
            patience,
            spread: (self.latency_squares / samples / (latency * latency) - 1.0).max(0.0),
            jitter: self.step_squares / (2.0 * (samples - 1.0).max(1.0) * latency * latency),
            is_full: self.held_up > 0.0 || in_flight > 0.9 * limit,
        }
    }
}

impl Reading {
    pub(super) fn calls(&self) -> f64 {
        self.successes + self.timeouts + self.rejections
    }

    pub(super) fn loss_share(&self) -> f64 {
        (self.timeouts + self.rejections) / self.calls().max(1.0)
    }

    /// The relative standard error of the latency. A few samples often look more alike than they are, so
    /// no spread below `min_spread` is believed.
    pub(super) fn error(&self, min_spread: f64) -> f64 {
        (self.spread.max(min_spread) / self.successes.max(1.0)).sqrt()
    }

    /// Whether the two latencies differ by no more than chance, or a slow drift.
    pub(super) fn has_same_latency_as(&self, other: &Self) -> bool {
        (self.latency / other.latency).ln().abs()
            < 0.04 + 2.0 * self.error(0.0).hypot(other.error(0.0))
    }

    /// The mean latency with each call weighted by its own latency, so that quick routes do not hide a slow one.
    pub(super) fn weighted_latency(&self) -> f64 {
        self.latency * (1.0 + self.spread)
    }

    /// The mean of the calls in flight that do not linger. Above 0.
    pub(super) fn active(&self) -> f64 {
        (self.in_flight - self.lingering).max(f64::EPSILON)
    }

    /// The part of the limit that is left for active calls. Limits are computed from this and not from
    /// [`Self::active`]: bursty requests leave the mean in flight low, and the limit would follow it down.
    pub(super) fn active_slots(&self) -> f64 {
        (self.slots - self.lingering).max(1.0)
    }

    /// The limit that multiplies the active slots by `factor`, and leaves the lingering calls their slots.
    pub(super) fn scaled(&self, factor: f64) -> f64 {
        self.lingering + factor * self.active_slots()
    }
}
