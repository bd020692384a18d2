//! What a key has left, as reported in response headers and to handlers.

use std::fmt;
use std::time::Duration;

use crate::algorithm::{Level, Numbers};
use crate::time::{Nanos, UNKNOWN_WAIT, scale_down};

/// How a key stands under one rule.
///
/// [`Limiter::usage`](crate::Limiter::usage) asks the store for it. A [`Ticket`](crate::Ticket), a
/// [`Refusal`](crate::Refusal) and [`Builder::usage_headers`](crate::Builder::usage_headers) tell
/// what their request has learnt anyway.
#[derive(Clone, Copy, Eq)]
pub struct Usage {
    capacity: u64,
    remaining: u64,
    used: u64,
    held: u64,
    wait: Nanos,
    whole_in: Nanos,
    /// The count and the period, for the headers of a refusal. The period is 0 for slots.
    pub(crate) rate: (u64, Nanos),
    /// Whether those headers give the count in bytes.
    pub(crate) counts_bytes: bool,
}

impl Usage {
    pub(crate) fn unlimited() -> Self {
        let numbers = Numbers { count: 0, period: 0, capacity: u64::MAX, anchor: None };
        Self::new(numbers, Level { remaining: u64::MAX, ..Level::default() }, 0)
    }

    /// For an unlimited key whose ban has this much `time` left, if any.
    pub(crate) fn banned_for(self, time: Nanos) -> Self {
        if time == 0 { self } else { Self { remaining: 0, wait: time, whole_in: time, ..self } }
    }

    /// `wait` is that of a request of cost 1.
    #[inline]
    pub(crate) fn new(numbers: Numbers, level: Level, wait: Nanos) -> Self {
        let Numbers { count, period, capacity, .. } = numbers;
        let Level { remaining, used, held, whole_in, .. } = level;
        let (used, rate) = (used.saturating_sub(held), (count, period));
        Self { capacity, remaining, used, held, wait, whole_in, rate, counts_bytes: false }
    }

    /// Works the wait out from the level, so that the store need not be asked again.
    #[inline(always)]
    pub(super) fn from_level(numbers: Numbers, refills: bool, level: Level) -> Self {
        let Numbers { count, period, capacity, .. } = numbers;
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
        // A hold may be settled at any moment, so a key that is full only with its holds should retry soon.
        let is_only_held =
            level.used >= capacity && level.used.saturating_sub(level.held) < capacity;
        Self::new(numbers, level, if is_only_held { wait.min(UNKNOWN_WAIT) } else { wait })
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

    /// How much of the limit is neither used nor held. It is 0 while the key is blocked, and
    /// otherwise `u64::MAX` where there is no limit.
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

/// Leaves out the fields that users cannot see.
impl PartialEq for Usage {
    fn eq(&self, other: &Self) -> bool {
        let shown = |it: &Self| [it.capacity, it.remaining, it.used, it.held, it.wait, it.whole_in];
        shown(self) == shown(other)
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
