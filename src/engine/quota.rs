use std::time::Duration;

use crate::algorithm::{Algorithm, Level};
use crate::store::check::Status;
use crate::store::memory::counts::WordDecision;
use crate::time::{Nanos, scale_up};

/// A rule's numbers and what one key has left of them, for headers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub rule: &'static str,
    pub count: u64,
    /// 0 for concurrency.
    pub period: Nanos,
    pub remaining: u64,
    /// `None` for a bucket that passed the request: see [`Self::reset`].
    pub reset: Option<Nanos>,
}

impl Quota {
    #[inline]
    pub(crate) fn exists_for(algorithm: &Algorithm) -> bool {
        !matches!(algorithm, Algorithm::Breaker(_) | Algorithm::Shed(_))
    }

    #[inline]
    pub(crate) fn of_bucket(rule: &'static str, decision: &WordDecision<'_>) -> Self {
        let (count, period, remaining) =
            (decision.bucket.count, decision.bucket.period, decision.status().level.remaining);
        Self { rule, count, period, remaining, reset: (decision.wait > 0).then_some(decision.wait) }
    }

    /// What a key that had used nothing has left after a request of this cost.
    pub(crate) fn after_first(rule: &'static str, algorithm: &Algorithm, cost: u64) -> Self {
        let remaining = algorithm.capacity().saturating_sub(cost);
        Self::new(rule, algorithm, Level { remaining, grows_in: algorithm.quota().1 }, None)
    }

    /// `retry` is the wait of a request that was refused.
    #[inline]
    pub(crate) fn new(
        rule: &'static str,
        algorithm: &Algorithm,
        level: Level,
        retry: Option<Nanos>,
    ) -> Self {
        let (count, period) = algorithm.quota();
        let is_bucket = matches!(algorithm, Algorithm::Bucket(_) | Algorithm::WarmUp(_));
        let reset = retry.or((!is_bucket).then_some(level.grows_in));
        Self { rule, count, period, remaining: level.remaining, reset }
    }

    /// The time over which `remaining` should be spread.
    pub(crate) fn reset(&self) -> Nanos {
        self.reset.unwrap_or_else(|| scale_up(self.remaining.max(1), self.period, self.count))
    }
}

/// How a key stands under one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    capacity: u64,
    remaining: u64,
    wait: Nanos,
}

impl Usage {
    pub(crate) const UNLIMITED: Self = Self { capacity: u64::MAX, remaining: u64::MAX, wait: 0 };

    pub(crate) fn new(algorithm: &Algorithm, status: Status) -> Self {
        let capacity = algorithm.capacity();
        let remaining = if Quota::exists_for(algorithm) || status.wait > 0 {
            status.level.remaining
        } else {
            capacity
        };
        Self { capacity, remaining, wait: status.wait }
    }

    /// How many requests of cost 1 an unused key passes at once; `u64::MAX` where no count applies.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// How much of the capacity is left.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until a request of cost 1 passes without waiting. `None` if none ever will.
    pub fn wait(&self) -> Option<Duration> {
        (self.capacity > 0).then(|| Duration::from_nanos(self.wait))
    }
}
