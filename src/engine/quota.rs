//! What a key has left, as response headers and [`Usage`] tell it.

use std::time::Duration;

use crate::algorithm::Properties;
use crate::rule_name::RuleName;
use crate::store::Status;
use crate::time::Nanos;

/// A rule's numbers, and what one key has left of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub count: u64,
    /// 0 for concurrency.
    pub period: Nanos,
    pub remaining: u64,
}

/// What a response's quota headers say.
pub(crate) struct QuotaReport<'a> {
    pub rule: &'a RuleName,
    pub quota: Quota,
    /// The time over which to spread what remains, or until a refused request would pass.
    /// `FOREVER` if it never would.
    pub reset: Nanos,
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

    pub(crate) fn new(limit: &Properties, status: Status) -> Self {
        let is_uncounted = !limit.has_quota && status.wait == 0;
        let remaining = if is_uncounted { limit.capacity } else { status.level.remaining };
        Self { capacity: limit.capacity, remaining, wait: status.wait }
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
