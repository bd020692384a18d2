//! The token bucket in one word, which is known as GCRA.
//!
//! A bucket holds up to `burst` tokens and gains one per interval T. Instead of the tokens we keep
//! `full_at`, the time at which the bucket will be full again. Taking a token pushes it T further,
//! so the tokens missing are `(full_at − now) / T`, and refilling takes no work at all. A request's
//! turn comes when taking its cost would leave `full_at` at most `burst · T` ahead.
//!
//! At 5 a second with a burst of 5, five requests at time 0 move `full_at` to 1 s. A sixth would
//! move it to 1.2 s, which is 200 ms too far: it is refused, or it takes the token and waits 200 ms.
//!
//! With `pay_later` a request's own cost is left out of its turn, so the next request waits for it.
//! A leaky bucket is a pay-later bucket with a burst of 0.
//!
//! T is rarely a whole number of nanoseconds, so `full_at` is counted in *ticks*: a clock that runs
//! just slow enough for a token to be a whole number of them. Tokens then add up without rounding,
//! and 3 a second gives exactly 3 in each second. Where T is whole, a tick is a nanosecond.
//!
//! Invariant: in any span s, at most `burst + s / T` tokens have their turn, s measured to the tick.
//! Only the last request can pass that, under `pay_later` or with a cost above the burst.

use std::num::NonZero;

use super::interface::{Algorithm, Booking, Conversion, KeyState, Level, Moves, Properties};
use crate::time::{Nanos, saturate, scale_up};

type Ticks = u64;

/// Caps a bucket's capacity, so that `full_at` has room in 64 bits for the date and for debt.
const MAX_CAPACITY: Ticks = 1 << 61;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub count: u64,
    pub period: Nanos,
    pub burst: u64,
    pub pay_later: bool,
    /// Tokens held when the limit was made. The burst or more means full.
    pub initial: u64,
    /// The ticks that one token is worth. With `NonZero` a division cannot panic, so the compiler
    /// can drop one whose result is unused.
    token: NonZero<Ticks>,
    /// The share of each nanosecond by which ticks fall behind, out of 2^64.
    lag: u64,
    /// The nanoseconds in 2^32 ticks, so that `level` converts ticks to time without a division.
    tick_length: u64,
}

/// When the bucket will be full again.
#[derive(Clone, Copy, Default)]
pub(crate) struct FullAt(pub Ticks);

impl Bucket {
    /// `count` is at most one per nanosecond of `period`.
    pub(crate) fn new(count: u64, period: Nanos, burst: u64, pay_later: bool) -> Self {
        let token = (period / count.max(1)).min(MAX_CAPACITY / burst.max(1)).max(1);
        let lost_per_period = period.saturating_sub(token * count.max(1));
        let lag = saturate((u128::from(lost_per_period) << 64) / u128::from(period));
        let tick_length = scale_up(period, 1 << 32, token * count.max(1));
        let token = NonZero::new(token).expect("it is at least 1");
        Self { count, period, burst, pay_later, initial: u64::MAX, token, lag, tick_length }
    }

    pub(super) fn resized(&self, count: u64, period: Nanos, capacity: u64) -> Self {
        let burst = capacity.saturating_sub(self.pay_later.into());
        let burst = if self.is_leaky() { 0 } else { burst.max(1) };
        Self { initial: self.initial, ..Self::new(count, period, burst, self.pay_later) }
    }

    pub(crate) fn is_leaky(&self) -> bool {
        self.pay_later && self.burst == 0
    }

    /// The state that [recovers at](Algorithm::recovers_at) `time`.
    pub(crate) fn full_at(&self, time: Nanos) -> FullAt {
        FullAt(self.ticks(time))
    }

    fn ticks(&self, time: Nanos) -> Ticks {
        if self.lag == 0 {
            return time;
        }
        time - ((u128::from(time) * u128::from(self.lag)) >> 64) as u64
    }

    /// The first nanosecond at which the tick count reaches `ticks`.
    fn time(&self, ticks: Ticks) -> Nanos {
        if self.lag == 0 || ticks == 0 {
            return ticks;
        }
        saturate((u128::from(ticks - 1) << 64) / u128::from(self.lag.wrapping_neg()) + 1)
    }

    fn worth(&self, tokens: u64) -> Ticks {
        tokens.saturating_mul(self.token.get())
    }

    pub(super) fn properties(&self) -> Properties {
        let name = if self.is_leaky() { "leaky-bucket" } else { "token-bucket" };
        Properties {
            capacity: if self.count == 0 { 0 } else { self.burst + u64::from(self.pay_later) },
            takes_any_cost: self.pay_later,
            refills: true,
            is_paced: self.is_leaky(),
            ..Properties::quota(name, self.count, self.period)
        }
    }
}

impl Algorithm for Bucket {
    type State = FullAt;

    fn new_state(&self, made_at: Nanos) -> FullAt {
        match self.burst.saturating_sub(self.initial) {
            0 => FullAt(0),
            missing => FullAt(self.ticks(made_at).saturating_add(self.worth(missing))),
        }
    }

    #[inline(always)]
    fn turn(&self, full_at: &FullAt, now: Nanos, cost: u64) -> Nanos {
        let own_cost = if self.pay_later { 0 } else { cost };
        let may_be_missing = self.burst.saturating_sub(own_cost);
        let turn = full_at.0.saturating_sub(may_be_missing * self.token.get());
        if turn <= self.ticks(now) { now } else { self.time(turn) }
    }

    #[inline]
    fn take(&self, full_at: &mut FullAt, _now: Nanos, turn: Nanos, cost: u64) -> Booking {
        full_at.0 = full_at.0.max(self.ticks(turn)).saturating_add(self.worth(cost));
        Booking { turn, epoch: 0 }
    }

    fn refund(&self, full_at: &mut FullAt, now: Nanos, booking: Booking, amount: u64) {
        let mut surplus = self.worth(amount);
        if self.is_leaky() {
            // Time that has drained may have been followed by another request, and cannot be reused.
            let drained = self.ticks(now).saturating_sub(self.ticks(booking.turn));
            surplus = surplus.saturating_sub(drained);
        }
        full_at.0 = full_at.0.saturating_sub(surplus);
    }

    #[inline(always)]
    fn level(&self, full_at: &FullAt, at: Nanos) -> Level {
        let missing = full_at.0.saturating_sub(self.ticks(at));
        let whole_in = if self.lag == 0 {
            missing
        } else {
            saturate((u128::from(missing) * u128::from(self.tick_length)) >> 32)
        };
        let Some(left) = (self.burst * self.token.get()).checked_sub(missing) else {
            return Level {
                remaining: 0,
                used: missing.div_ceil(self.token.get()),
                held: 0,
                grows_in: 0,
                whole_in,
            };
        };
        // The comparison skips the division when no whole token is left, as on a refusal.
        let tokens = if left < self.token.get() { 0 } else { left / self.token };
        let remaining = tokens + u64::from(self.pay_later);
        Level { remaining, used: self.burst - tokens, held: 0, grows_in: 0, whole_in }
    }

    fn recovers_at(&self, full_at: &FullAt) -> Nanos {
        self.time(full_at.0)
    }

    /// Keeps the share of the capacity that is used. Debt beyond the capacity keeps its number of
    /// tokens, and so do holds, so that a refund after the change gives back exactly what was taken.
    fn convert(&self, full_at: &mut FullAt, to: &Self, at: Conversion) -> Moves {
        let Conversion { now, held, .. } = at;
        let missing = full_at.0.saturating_sub(self.ticks(now));
        let used = missing.saturating_sub(self.worth(held)).min(self.burst * self.token.get());
        let share = scale_up(used, to.burst * to.token.get(), self.burst * self.token.get());
        let debt = scale_up(missing - used, to.token.get(), self.token.get());
        full_at.0 = to.ticks(now).saturating_add(share).saturating_add(debt);
        Moves::default()
    }
}

impl KeyState for FullAt {
    type Rest = ();

    fn split(self) -> (u64, ()) {
        (self.0, ())
    }

    fn join(word: u64, (): ()) -> Self {
        Self(word)
    }
}
