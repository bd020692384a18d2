//! A pay-later pace that starts slow and speeds up with use, as Guava's `SmoothWarmingUp`.
//!
//! A key has a `warmth`, from 0 (cold) to the warm-up time W. Each token adds the interval T to it,
//! and each idle nanosecond takes one away. A token takes 3T when cold, falling in a straight line
//! to T at a warmth of W/2. The time above T is the area under that line, and the area still ahead
//! of a key is `2 · (W/2 − warmth)² / W`.
//!
//! At 2 a second with W = 4 s, the first token moves the warmth from 0 to 0.5 s and the area ahead
//! from 2 s to 1.125 s, so it takes 0.5 + 0.875 = 1.375 s.
//!
//! Invariant: the request after one of cost n starts at least n · T later.

use super::{Algorithm, Booking, Level, Meter};
use crate::time::{Nanos, scale_down, scale_up};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WarmUp {
    pub count: u64,
    pub period: Nanos,
    pub warm_up: Nanos,
}

impl WarmUp {
    fn steady_time(&self, tokens: u64) -> Nanos {
        scale_up(tokens, self.period, self.count)
    }

    fn slowness_ahead(&self, warmth: Nanos) -> Nanos {
        let twice_the_rest = self.warm_up.saturating_sub(warmth.saturating_mul(2));
        scale_up(twice_the_rest, twice_the_rest, 2 * self.warm_up)
    }

    fn time_between(&self, colder: Nanos, warmer: Nanos) -> Nanos {
        (warmer - colder).saturating_add(self.slowness_ahead(colder) - self.slowness_ahead(warmer))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct WarmUpMeter {
    limit: WarmUp,
    free_at: Nanos,
    /// Runs past W while the key is busy, so that a refund can retrace its steps.
    warmth: Nanos,
}

impl WarmUpMeter {
    pub(super) fn new(limit: WarmUp) -> Self {
        Self { limit, free_at: 0, warmth: 0 }
    }

    fn cool_until(&mut self, time: Nanos) {
        if time > self.free_at {
            self.warmth = self.warmth.min(self.limit.warm_up).saturating_sub(time - self.free_at);
            self.free_at = time;
        }
    }
}

impl Meter for WarmUpMeter {
    fn algorithm(&self) -> Algorithm {
        Algorithm::WarmUp(self.limit)
    }

    fn turn(&self, now: Nanos, _cost: u64) -> Nanos {
        self.free_at.max(now)
    }

    fn take(&mut self, _now: Nanos, turn: Nanos, cost: u64) -> Booking {
        self.cool_until(turn);
        let warmer = self.warmth.saturating_add(self.limit.steady_time(cost));
        self.free_at = self.free_at.saturating_add(self.limit.time_between(self.warmth, warmer));
        self.warmth = warmer;
        Booking { turn, expires: 0 }
    }

    fn refund(&mut self, now: Nanos, _charge: Booking, amount: u64) {
        if self.free_at > now {
            let colder = self.warmth.saturating_sub(self.limit.steady_time(amount));
            self.free_at =
                self.free_at.saturating_sub(self.limit.time_between(colder, self.warmth));
            self.warmth = colder;
        }
    }

    fn level(&self, at: Nanos) -> Level {
        Level::of(u64::from(self.free_at <= at))
    }

    fn recovers_at(&self) -> Nanos {
        self.free_at.saturating_add(self.warmth.min(self.limit.warm_up))
    }

    fn convert(&mut self, now: Nanos, to: &Algorithm) {
        if let Algorithm::WarmUp(to) = *to {
            self.cool_until(now);
            let (old_interval, new_interval) = (self.limit.steady_time(1), to.steady_time(1));
            self.free_at =
                now.saturating_add(scale_up(self.free_at - now, new_interval, old_interval));
            self.warmth = scale_down(self.warmth, to.warm_up, self.limit.warm_up);
            self.limit = to;
        }
    }

    fn duplicate(&self) -> Box<dyn Meter> {
        Box::new(self.clone())
    }
}
