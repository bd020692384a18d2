//! An algorithm with one key's state, under the numbers that the key was last counted by.

use super::encoding::{Reader, Writer};
use super::leases::Leases;
use crate::algorithm::warm_up::Warmth;
use crate::algorithm::window::{Entries, Entry};
use crate::algorithm::{
    Algorithm, Booking, Bucket, CheckedLimit, Conversion, FromLimit, FullAt, Level, Moves, Params,
    Shape, Slots, WarmUp, Window,
};
use crate::config::{MAX_COUNT, MAX_MONTHS, MAX_PERIOD};
use crate::time::Nanos;

#[derive(Clone)]
pub(super) enum Counter {
    Bucket(Bucket, FullAt),
    WarmUp(WarmUp, Warmth),
    Window(Window, Entries),
    Slots(Leases),
}

/// Gives `$rate` for any counter that has an `Algorithm`, and `$slots` for slots.
macro_rules! dispatch {
    ($counter:expr, ($algorithm:pat, $state:pat) => $rate:expr, $leases:pat => $slots:expr) => {
        match $counter {
            Counter::Bucket($algorithm, $state) => $rate,
            Counter::WarmUp($algorithm, $state) => $rate,
            Counter::Window($algorithm, $state) => $rate,
            Counter::Slots($leases) => $slots,
        }
    };
}

impl Counter {
    pub(super) fn new(limit: &CheckedLimit) -> Self {
        match limit.params {
            Params::Bucket(bucket) => Self::Bucket(bucket, FullAt::default()),
            Params::WarmUp(warm_up) => Self::WarmUp(warm_up, Warmth::default()),
            Params::Window(window) => Self::Window(window, Entries::default()),
            _ => Self::Slots(Leases::new(limit.count)),
        }
    }

    pub(super) fn limit(&self) -> CheckedLimit {
        dispatch!(self, (algorithm, _) => (*algorithm).into(), leases => Slots { count: leases.count }.into())
    }

    /// A window's anchor is left out, since it is not stored.
    pub(super) fn has_numbers_of(&self, limit: &CheckedLimit) -> bool {
        match (self, limit.params) {
            (Self::Bucket(own, _), Params::Bucket(other)) => {
                let numbers = |it: &Bucket| (it.count, it.period, it.burst, it.pay_later);
                numbers(own) == numbers(&other)
            }
            (Self::WarmUp(own, _), Params::WarmUp(other)) => *own == other,
            (Self::Window(own, _), Params::Window(other)) => {
                (own.count, own.period, own.shape) == (other.count, other.period, other.shape)
            }
            (Self::Slots(leases), _) => leases.count == limit.count,
            _ => false,
        }
    }

    /// When a slot will be free cannot be known, so for slots any later time means "not now".
    pub(super) fn turn(&self, now: Nanos, cost: u64) -> Nanos {
        dispatch!(self,
            (algorithm, state) => algorithm.turn(state, now, cost),
            leases => now + u64::from(!leases.admits(cost))
        )
    }

    pub(super) fn turn_without(&self, now: Nanos, cost: u64, held: u64) -> Nanos {
        dispatch!(self,
            (algorithm, state) => algorithm.turn_without(state, now, cost, held),
            _ => self.turn(now, cost)
        )
    }

    /// Slots are taken and freed through their [`Leases`].
    pub(super) fn take(&mut self, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        dispatch!(self,
            (algorithm, state) => algorithm.take(state, now, turn, cost),
            _ => Booking { turn, epoch: 0 }
        )
    }

    pub(super) fn refund(&mut self, now: Nanos, booking: Booking, amount: u64) {
        dispatch!(self, (algorithm, state) => algorithm.refund(state, now, booking, amount), _ => ());
    }

    pub(super) fn level(&self, at: Nanos) -> Level {
        dispatch!(self, (algorithm, state) => algorithm.level(state, at), leases => leases.level())
    }

    pub(super) fn recovers_at(&self) -> Nanos {
        dispatch!(self, (algorithm, state) => algorithm.recovers_at(state), leases => leases.last_lapse())
    }

    /// Requests in progress keep their slots.
    pub(super) fn reset(&mut self) {
        dispatch!(self, (algorithm, state) => algorithm.reset(state), _ => ());
    }

    /// See [`Conversion::after_reserved_time`].
    pub(super) fn put_off(
        &self,
        at: Conversion,
        to: &CheckedLimit,
        blocked_until: Nanos,
    ) -> Conversion {
        dispatch!(self,
            (algorithm, state) => at.after_reserved_time((algorithm, state), &self.limit(), to, blocked_until),
            _ => at
        )
    }

    pub(super) fn convert(&mut self, to: &CheckedLimit, at: Conversion) -> Moves {
        dispatch!(self,
            (algorithm, state) => {
                let new = FromLimit::from_limit(to);
                std::mem::replace(algorithm, new).convert(state, algorithm, at)
            },
            leases => {
                leases.count = to.count;
                Moves::default()
            }
        )
    }

    pub(super) fn write(&self, out: &mut Writer) {
        match self {
            Self::Bucket(bucket, full_at) => {
                let Bucket { count, period, burst, pay_later, .. } = *bucket;
                let full_in = out.until(bucket.recovers_at(full_at));
                out.numbers([count, period, burst, pay_later.into(), full_in]);
            }
            Self::WarmUp(algorithm @ WarmUp { count, period, warm_up }, state) => {
                let mut state = state.clone();
                algorithm.cool_until(&mut state, out.now);
                out.numbers([*count, *period, *warm_up, out.until(state.free_at), state.warmth]);
            }
            Self::Window(window, entries) => {
                let (shape, size) = match window.shape {
                    Shape::FromFirstRequest => (0, 0),
                    Shape::Aligned => (1, 0),
                    Shape::Months(months) => (2, months.into()),
                    Shape::Cells(cells) => (3, cells.into()),
                    Shape::Log => (4, 0),
                };
                let mut previous = out.now;
                let alive = || entries.iter().filter(move |entry| entry.expires > previous);
                let (count, alive) = (alive().count() as u64, alive());
                out.numbers([window.count, window.period, shape, size, count]);
                for Entry { expires, amount } in alive {
                    out.numbers([expires - std::mem::replace(&mut previous, *expires), *amount]);
                }
            }
            Self::Slots(leases) => leases.write(out),
        }
    }

    /// The key's name tells the algorithm, so `limit` is of the stored one. A window's charges are left
    /// where they were before any step of the clock.
    pub(super) fn read(value: &mut Reader<'_>, limit: &CheckedLimit) -> Option<Self> {
        let is_time = |time: Nanos| (1..=MAX_PERIOD).contains(&time);
        if !limit.has_rate() {
            return Leases::read(value).map(Self::Slots);
        }
        let [count, period] = value.numbers()?;
        if count > period.min(MAX_COUNT) || period == 0 {
            return None;
        }
        match limit.params {
            Params::Bucket(_) => {
                let [burst, pay_later, full_in] = value.numbers()?;
                let bucket = (burst <= MAX_COUNT)
                    .then(|| Bucket::new(count, period, burst, pay_later > 0))?;
                Some(Self::Bucket(bucket, bucket.full_at(value.time(full_in))))
            }
            Params::WarmUp(_) => {
                let [warm_up, busy_for, warmth] = value.numbers()?;
                let state = Warmth { free_at: value.time(busy_for), warmth };
                is_time(warm_up).then_some(Self::WarmUp(WarmUp { count, period, warm_up }, state))
            }
            _ => {
                let shape = match value.numbers()? {
                    [0, 0] => Shape::FromFirstRequest,
                    [1, 0] => Shape::Aligned,
                    [2, months] if (1..=MAX_MONTHS.into()).contains(&months) => {
                        Shape::Months(months as u8)
                    }
                    [3, cells] if cells > 0 => Shape::Cells(cells.try_into().ok()?),
                    [4, 0] => Shape::Log,
                    _ => return None,
                };
                let mut expires = value.written.from;
                let entries = value.list()?.into_iter().map(|[gap, amount]| {
                    expires = expires.saturating_add(gap);
                    Entry { expires, amount }
                });
                let window = Window { count, period, shape, anchor: limit.anchor };
                is_time(period).then(|| Self::Window(window, entries.collect()))
            }
        }
    }
}
