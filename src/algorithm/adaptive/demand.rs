//! Telling when an overload is over.

use crate::time::{Nanos, SECOND};

/// An overload is over once the limit has held nobody up for this many latencies, and at least a second.
const CALM_LATENCIES: f64 = 20.0;

/// Arrivals are compared with the capacity over at least `CALM_LATENCIES` latencies, and over
/// enough time for the service to complete this many calls.
const MIN_CALLS: f64 = 100.0;

/// Compares the requests that arrive while the limit is enforced with what the service can complete.
#[derive(Clone)]
pub(super) struct Demand {
    since: Nanos,
    arrivals: f64,
    successes: f64,
    /// When the overload is over, unless another request is held up.
    pub ends_at: Nanos,
    /// The highest goodput so far, in calls a nanosecond.
    pub capacity: f64,
}

impl Demand {
    pub(super) fn new(now: Nanos, capacity: f64, latency: f64) -> Self {
        let ends_at = now.saturating_add(calm_time(latency));
        Self { since: now, arrivals: 0.0, successes: 0.0, ends_at, capacity }
    }

    pub(super) fn add_arrival(&mut self, now: Nanos, is_held_up: bool, latency: f64) {
        self.arrivals += 1.0;
        let ends_at = now.saturating_add(calm_time(latency));
        self.ends_at = if is_held_up { ends_at } else { self.ends_at.min(ends_at) };
    }

    pub(super) fn add_success(&mut self) {
        self.successes += 1.0;
    }

    /// Whether the service could have served everyone lately. A limit near the capacity holds up some
    /// requests by chance even at 80% load, so waiting for it to hold up none would not do.
    pub(super) fn fits(&mut self, now: Nanos, latency: f64) -> bool {
        let elapsed = now.saturating_sub(self.since);
        let possible = self.capacity * elapsed as f64;
        if elapsed < calm_time(latency) || possible.max(self.successes) < MIN_CALLS {
            return now > self.ends_at;
        }
        let fits = self.arrivals + 2.0 * self.arrivals.sqrt() < possible;
        self.capacity = self.capacity.max(self.successes / elapsed as f64);
        (self.since, self.arrivals, self.successes) = (now, 0.0, 0.0);
        fits || now > self.ends_at
    }
}

fn calm_time(latency: f64) -> Nanos {
    ((CALM_LATENCIES * latency) as Nanos).max(SECOND)
}
