use std::time::Duration;

use crate::algorithm::CircuitBreaker;
use crate::error::{Error, ensure, require};
use crate::time::{SECOND, nanos};

/// The settings of a circuit breaker, for [`Limit::breaker`](crate::Limit::breaker).
///
/// Failures are the inner service's errors and panics, 5xx responses and gRPC's server-side
/// statuses. Refusals by this crate are neither failures nor successes. Nor is a cancelled request,
/// unless it was already a [slow call](Self::slow_call).
#[derive(Clone, Debug)]
pub struct Breaker(CircuitBreaker);

impl Default for Breaker {
    fn default() -> Self {
        Self(CircuitBreaker {
            failure_share: 0.5,
            min_calls: 20,
            window: 60 * SECOND,
            open_for: 10 * SECOND,
            probes: 3,
            slow_call: None,
        })
    }
}

impl Breaker {
    /// A breaker with the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of recent calls that must fail for it to open. Default: 0.5.
    #[must_use]
    pub fn failure_share(mut self, share: f64) -> Self {
        self.0.failure_share = share;
        self
    }

    /// The fewest calls it judges by; it looks at no more than twice as many. Default: 20.
    #[must_use]
    pub fn min_calls(mut self, calls: u32) -> Self {
        self.0.min_calls = calls;
        self
    }

    /// About how long a call counts as recent. Default: 60 s.
    #[must_use]
    pub fn window(mut self, window: Duration) -> Self {
        self.0.window = nanos(window);
        self
    }

    /// How long it refuses before it lets probes through. Default: 10 s.
    #[must_use]
    pub fn open_for(mut self, time: Duration) -> Self {
        self.0.open_for = nanos(time);
        self
    }

    /// How many calls it lets through as probes. All must succeed for it to close. Default: 3.
    #[must_use]
    pub fn probes(mut self, probes: u32) -> Self {
        self.0.probes = probes;
        self
    }

    /// Counts a call as failed if its response takes longer than this to begin, also if its caller
    /// leaves before it does. Default: off.
    #[must_use]
    pub fn slow_call(mut self, time: Duration) -> Self {
        self.0.slow_call = Some(nanos(time));
        self
    }

    pub(super) fn checked(&self) -> Result<CircuitBreaker, Error> {
        let CircuitBreaker { failure_share: share, min_calls, probes, .. } = self.0;
        let is_share = share > 0.0 && share <= 1.0;
        require(is_share, "failure_share", share, "a share above 0 and at most 1")?;
        for (setting, calls) in [("min_calls", min_calls), ("probes", probes)] {
            require((1..=1_000_000).contains(&calls), setting, calls, "1 to 1000000")?;
        }
        let is_zero = "is 0, expected a time above 0";
        ensure(self.0.window > 0, "window", is_zero)?;
        ensure(self.0.open_for > 0, "open_for", is_zero)?;
        ensure(self.0.slow_call != Some(0), "slow_call", is_zero)?;
        Ok(self.0)
    }
}
