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

use super::interface::{Algorithm, Booking, Conversion, KeyState, Level, Moves, Properties};
use crate::time::{Nanos, scale_down, scale_up};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WarmUp {
    pub count: u64,
    pub period: Nanos,
    pub warm_up: Nanos,
}

impl WarmUp {
    pub(super) fn properties(&self) -> Properties {
        let quota = Properties::quota("warm-up", self.count, self.period);
        Properties { capacity: self.count.min(1), takes_any_cost: true, refills: true, ..quota }
    }

    pub(crate) fn cool_until(&self, key: &mut Warmth, time: Nanos) {
        if time > key.free_at {
            key.warmth = key.warmth.min(self.warm_up).saturating_sub(time - key.free_at);
            key.free_at = time;
        }
    }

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

#[derive(Clone, Default)]
pub(crate) struct Warmth {
    pub free_at: Nanos,
    /// Can exceed the warm-up time W while the key is busy, so that a refund can undo a take exactly.
    pub warmth: Nanos,
}

impl Algorithm for WarmUp {
    type State = Warmth;

    fn turn(&self, key: &Warmth, now: Nanos, _cost: u64) -> Nanos {
        key.free_at.max(now)
    }

    fn take(&self, key: &mut Warmth, _now: Nanos, turn: Nanos, cost: u64) -> Booking {
        self.cool_until(key, turn);
        let warmer = key.warmth.saturating_add(self.steady_time(cost));
        key.free_at = key.free_at.saturating_add(self.time_between(key.warmth, warmer));
        key.warmth = warmer;
        Booking { turn, epoch: 0 }
    }

    fn refund(&self, key: &mut Warmth, now: Nanos, _booking: Booking, amount: u64) {
        if key.free_at > now {
            let colder = key.warmth.saturating_sub(self.steady_time(amount));
            key.free_at = key.free_at.saturating_sub(self.time_between(colder, key.warmth));
            key.warmth = colder;
        }
    }

    fn level(&self, key: &Warmth, at: Nanos) -> Level {
        let whole_in = key.free_at.saturating_sub(at);
        Level {
            remaining: (whole_in == 0).into(),
            used: (whole_in > 0).into(),
            held: 0,
            grows_in: 0,
            whole_in,
        }
    }

    fn recovers_at(&self, key: &Warmth) -> Nanos {
        key.free_at.saturating_add(key.warmth.min(self.warm_up))
    }

    /// Settled usage keeps its share of the warm-up time. Holds keep their number of tokens, so
    /// that a refund undoes all of their time.
    fn convert(&self, key: &mut Warmth, to: &Self, at: Conversion) -> Moves {
        let Conversion { now, held, .. } = at;
        self.cool_until(key, now);
        let mut settled = key.clone();
        self.refund(&mut settled, now, Booking::default(), held);
        let scaled = |time| scale_up(time, to.steady_time(1), self.steady_time(1));
        let base = scale_down(settled.warmth, to.warm_up, self.warm_up);
        key.warmth =
            base.saturating_add(scaled(key.warmth - settled.warmth).min(to.steady_time(held)));
        let held_time = to.time_between(base, key.warmth);
        let busy_for = match settled.free_at.saturating_sub(now) {
            0 => scaled(key.free_at - now).min(held_time),
            final_time => scaled(final_time).saturating_add(held_time),
        };
        key.free_at = now.saturating_add(busy_for);
        Moves::default()
    }
}

impl KeyState for Warmth {
    type Rest = Nanos;

    fn split(self) -> (u64, Nanos) {
        (self.warmth, self.free_at)
    }

    fn join(warmth: u64, free_at: Nanos) -> Self {
        Self { free_at, warmth }
    }
}
