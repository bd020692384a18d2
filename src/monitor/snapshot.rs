use std::time::Duration;

use super::Distribution;

/// What a layer or limiter has counted since it was built.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// Each rule in force, in the order that requests pass them.
    pub rules: Vec<RuleSnapshot>,
    /// Requests in the inner service, until their response body ends.
    pub in_progress: usize,
    /// The inner service's errors, panics, 5xx responses and server-side gRPC statuses.
    pub failures: u64,
    /// Time until the inner service's response begins. Empty without
    /// [`time_responses`](crate::Builder::time_responses).
    pub response_times: Timings,
    /// New policies that were refused, leaving the old one in force.
    pub failed_reloads: u64,
    /// The connection to Redis, if there is one.
    pub store: Option<StoreSnapshot>,
}

impl Snapshot {
    /// The rule with this name.
    pub fn rule(&self, name: &str) -> Option<&RuleSnapshot> {
        self.rules.iter().find(|rule| rule.name == name)
    }
}

/// What one rule has done.
///
/// An admitted request counts at each of its rules. A refused one counts only at the rule that
/// refused it, since the others gave back what they took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleSnapshot {
    /// The rule's name.
    pub name: String,
    /// Whether the counts say what it would have done.
    pub shadow: bool,
    /// Requests that passed at once.
    pub passed: u64,
    /// Requests that passed after a wait.
    pub delayed: u64,
    /// Requests refused.
    pub rejected: u64,
    /// Requests dropped while they waited here.
    pub cancelled: u64,
    /// Requests waiting here now.
    pub waiting: usize,
    /// The waits of the delayed requests.
    pub waits: Timings,
    /// Keys held in this process's memory.
    pub keys: usize,
    /// Keys forgotten at `max_keys` before they had recovered.
    pub keys_forgotten: u64,
    /// Keys whose breaker is open or probing.
    pub open_breakers: usize,
    /// The name and last reading of a shedding rule's gauge.
    pub gauge: Option<(String, f64)>,
    /// The share of requests that a shedding rule turns away or slows now, from 0 to 1.
    pub shed_share: f64,
    /// Decisions made by `on_store_error`, because Redis was out of reach.
    pub fallbacks: u64,
    /// [Readable keys](crate::Event::key) and a lower bound on their refusals, most first. Empty
    /// without [`most_refused`](crate::Builder::most_refused).
    pub most_refused: Vec<(String, u64)>,
}

/// How the calls to Redis have gone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreSnapshot {
    /// Whether a server is being treated as down now.
    pub is_down: bool,
    /// Round trips that failed or ran past the deadline.
    pub errors: u64,
    /// Round trips that succeeded. One may carry many decisions.
    pub round_trips: Timings,
}

/// A summary of lengths of time.
#[derive(Clone, Debug, Default)]
pub struct Timings(pub(crate) Distribution);

impl Timings {
    /// How many were measured.
    pub fn count(&self) -> u64 {
        self.0.buckets.iter().map(|(count, _)| count).sum()
    }

    /// Their mean, to the microsecond; zero if there were none.
    pub fn mean(&self) -> Duration {
        let sum = self.0.buckets.iter().fold(0, |all: u64, (_, sum)| all.saturating_add(*sum));
        Duration::from_micros(sum / self.count().max(1))
    }

    /// The longest of them.
    pub fn longest(&self) -> Duration {
        Duration::from_nanos(self.0.longest)
    }
}
