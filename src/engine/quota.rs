//! What a key has left, as response headers and [`Usage`] tell it.

use std::fmt;
use std::time::Duration;

use crate::algorithm::{Level, Properties};
use crate::store::Status;
use crate::time::{Nanos, UNKNOWN_WAIT, scale_down};

/// A rule's numbers, and what one key has left of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub count: u64,
    /// 0 for concurrency.
    pub period: Nanos,
    pub capacity: u64,
    pub refills: bool,
    pub level: Level,
}

impl Quota {
    pub(crate) fn usage(&self) -> Usage {
        let Self { count, period, capacity, refills, level } = *self;
        let wait = if level.remaining > 0 {
            0
        } else if refills {
            let for_the_rest = scale_down(capacity.saturating_sub(1), period, count);
            level.whole_in.saturating_sub(for_the_rest).max(level.grows_in)
        } else if level.grows_in > 0 {
            level.grows_in
        } else {
            UNKNOWN_WAIT
        };
        // A hold may be settled at any moment.
        let is_only_held = level.held > 0
            && level.used.saturating_sub(level.held) < capacity
            && level.used >= capacity;
        Usage::counted(capacity, level, if is_only_held { wait.min(UNKNOWN_WAIT) } else { wait })
    }
}

/// What a response's quota headers say.
pub(crate) struct QuotaReport<'a> {
    pub rule: &'a [u8],
    pub count: u64,
    /// 0 for concurrency.
    pub period: Nanos,
    pub remaining: u64,
    /// The time over which to spread what remains, or until a refused request would pass.
    /// `FOREVER` if it never would.
    pub reset: Nanos,
}

/// How a key stands under one rule.
///
/// [`Limiter::usage`](crate::Limiter::usage) asks the store for it. A [`Ticket`](crate::Ticket), a
/// [`Refusal`](crate::Refusal) and [`Builder::usage_headers`](crate::Builder::usage_headers) tell
/// what their request has learnt anyway.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    capacity: u64,
    remaining: u64,
    used: u64,
    held: u64,
    wait: Nanos,
    whole_in: Nanos,
}

impl Usage {
    pub(crate) const UNLIMITED: Self =
        Self { capacity: u64::MAX, remaining: u64::MAX, used: 0, held: 0, wait: 0, whole_in: 0 };

    /// `status` is that of a request of cost 1.
    pub(crate) fn new(limit: &Properties, capacity: u64, status: Status) -> Self {
        if !limit.has_quota && status.wait == 0 {
            return Self::UNLIMITED;
        }
        Self::counted(capacity, status.level, status.wait)
    }

    fn counted(capacity: u64, level: Level, wait: Nanos) -> Self {
        let Level { remaining, used, held, whole_in, .. } = level;
        Self { capacity, remaining, used: used.saturating_sub(held), held, wait, whole_in }
    }

    /// What an unused key may spend at once: a window's count, a bucket's burst, or the slots. `None`
    /// if no count applies, as under an unlimited plan.
    pub fn limit(&self) -> Option<u64> {
        (self.capacity != u64::MAX).then_some(self.capacity)
    }

    /// How much of the limit is spent, leaving out what is [held](Self::held). It can pass the limit once
    /// a cost has been settled above its estimate, and while requests wait for their turns.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The estimates of requests whose true cost is not known yet, under a rule with
    /// [`settle`](crate::Rule::settle) or [`count_statuses`](crate::Rule::count_statuses).
    pub fn held(&self) -> u64 {
        self.held
    }

    /// How much of the limit is neither used nor held. It is 0 while the key is blocked, and `u64::MAX` where there is no limit.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until the whole limit remains again, if nothing more is spent. Slots come back with no
    /// regard to time, so there it is zero unless the key is blocked.
    pub fn reset_after(&self) -> Duration {
        Duration::from_nanos(self.whole_in)
    }

    /// How long until a request of cost 1 passes without waiting. `None` if none ever will.
    pub fn wait(&self) -> Option<Duration> {
        (self.capacity > 0).then(|| Duration::from_nanos(self.wait))
    }
}

impl fmt::Debug for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut usage = f.debug_struct("Usage");
        usage.field("limit", &self.limit());
        if self.limit().is_some() {
            usage
                .field("used", &self.used)
                .field("held", &self.held)
                .field("remaining", &self.remaining);
        }
        usage.field("reset_after", &self.reset_after()).field("wait", &self.wait()).finish()
    }
}
