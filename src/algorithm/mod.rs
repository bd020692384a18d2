//! The arithmetic of every limit. Nothing here reads a clock, takes a lock or does I/O.

pub(crate) mod breaker;
pub(crate) mod bucket;
mod calendar;
pub(crate) mod shed;
pub(crate) mod warm_up;
pub(crate) mod window;

use breaker::Thresholds;
use bucket::{Bucket, BucketMeter};
use shed::Ramp;
use warm_up::{WarmUp, WarmUpMeter};
use window::{Window, WindowMeter};

use crate::time::Nanos;

/// A limit with checked numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Algorithm {
    Bucket(Bucket),
    WarmUp(WarmUp),
    Window(Window),
    Concurrency(u64),
    Breaker(Thresholds),
    Shed(Ramp),
}

/// One key's count under a limit that recovers with time.
///
/// Waiting, giving back and settling are written once, in the stores, from these steps.
pub(crate) trait Meter: Send {
    fn algorithm(&self) -> Algorithm;

    /// The earliest time, `now` or later, at which `cost` passes. A cost above the capacity needs
    /// the whole capacity: that is how a request fits one instance's share of a larger limit.
    fn turn(&self, now: Nanos, cost: u64) -> Nanos;

    /// Charges `cost` at `turn`, whether or not it fits.
    fn take(&mut self, now: Nanos, turn: Nanos, cost: u64) -> Booking;

    /// Returns `amount` of an earlier charge, never filling above the capacity.
    fn refund(&mut self, now: Nanos, charge: Booking, amount: u64);

    fn level(&self, at: Nanos) -> Level;

    /// From when this key is as good as one never seen.
    fn recovers_at(&self) -> Nanos;

    /// Carries the usage over to other numbers of the same algorithm.
    fn convert(&mut self, now: Nanos, to: &Algorithm);

    fn duplicate(&self) -> Box<dyn Meter>;

    /// The whole state, where it fits in one word.
    fn as_word(&self) -> Option<u64> {
        None
    }
}

/// Where a cost was booked, so that a refund finds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Booking {
    pub turn: Nanos,
    /// When the window that holds it ends; unused by buckets.
    pub expires: Nanos,
}

/// What a key has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Level {
    pub remaining: u64,
    /// How long until a window lets its oldest charge go; unused by buckets.
    pub grows_in: Nanos,
}

impl Level {
    #[inline]
    pub(crate) fn of(remaining: u64) -> Self {
        Self { remaining, grows_in: 0 }
    }
}

impl Algorithm {
    /// The state of a key never seen, under a limit made at `made_at`.
    pub(crate) fn new_meter(&self, made_at: Nanos) -> Option<Box<dyn Meter>> {
        Some(match *self {
            Self::Bucket(bucket) => {
                Box::new(BucketMeter { bucket, full_at: bucket.first_full_at(made_at) })
            }
            Self::WarmUp(warm_up) => Box::new(WarmUpMeter::new(warm_up)),
            Self::Window(window) => Box::new(WindowMeter::new(window)),
            Self::Concurrency(_) | Self::Breaker(_) | Self::Shed(_) => return None,
        })
    }

    /// The count and its period, for limits that have a rate.
    #[inline]
    pub(crate) fn rate(&self) -> Option<(u64, Nanos)> {
        match self {
            Self::Bucket(bucket) => Some((bucket.count, bucket.period)),
            Self::WarmUp(warm_up) => Some((warm_up.count, warm_up.period)),
            Self::Window(window) => Some((window.count, window.period)),
            Self::Concurrency(_) | Self::Breaker(_) | Self::Shed(_) => None,
        }
    }

    /// The count and its period, which is 0 for slots.
    #[inline]
    pub(crate) fn quota(&self) -> (u64, Nanos) {
        self.rate().unwrap_or((self.capacity(), 0))
    }

    /// How many requests of cost 1 a recovered key passes at once. 0 refuses everything.
    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        match self {
            Self::Bucket(Bucket { count: 0, .. }) | Self::WarmUp(WarmUp { count: 0, .. }) => 0,
            Self::Bucket(bucket) => bucket.burst + u64::from(bucket.pay_later),
            Self::WarmUp(_) => 1,
            Self::Window(window) => window.count,
            Self::Concurrency(slots) => *slots,
            Self::Breaker(_) | Self::Shed(_) => u64::MAX,
        }
    }

    #[inline]
    pub(crate) fn takes_any_cost(&self) -> bool {
        matches!(self, Self::Bucket(Bucket { pay_later: true, .. }) | Self::WarmUp(_))
    }

    /// Whether `cost` can ever pass.
    #[inline]
    pub(crate) fn fits(&self, cost: u64) -> bool {
        let capacity = self.capacity();
        capacity > 0 && (cost <= capacity || self.takes_any_cost())
    }

    pub(crate) fn is_leaky(&self) -> bool {
        matches!(self, Self::Bucket(bucket) if bucket.is_leaky())
    }

    pub(crate) fn follows_calendar(&self) -> bool {
        matches!(self, Self::Window(window) if window.follows_calendar())
    }

    /// The algorithm's word in policy files and Redis keys.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Bucket(bucket) if bucket.is_leaky() => "leaky-bucket",
            Self::Bucket(_) => "token-bucket",
            Self::WarmUp(_) => "warm-up",
            Self::Window(window) => window.name(),
            Self::Concurrency(_) => "concurrency",
            Self::Breaker(_) => "breaker",
            Self::Shed(_) => "shed",
        }
    }

    /// One of `instances` equal parts of this limit, rounded up.
    #[cfg(feature = "redis")]
    pub(crate) fn share(&self, instances: u64) -> Self {
        let part = |whole: u64| whole.div_ceil(instances);
        match *self {
            Self::Bucket(whole) => Self::Bucket(Bucket::new(
                part(whole.count),
                whole.period,
                part(whole.burst),
                whole.pay_later,
            )),
            Self::WarmUp(whole) => Self::WarmUp(WarmUp { count: part(whole.count), ..whole }),
            Self::Window(whole) => Self::Window(Window { count: part(whole.count), ..whole }),
            Self::Concurrency(slots) => Self::Concurrency(part(slots)),
            Self::Breaker(_) | Self::Shed(_) => *self,
        }
    }
}
