use std::time::Duration;

use super::timings::Timings;

/// What a layer or limiter has counted since it was built.
#[derive(Clone, Debug)]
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
    /// Calls of a [layer's limiter](crate::RateLimitLayer::limiter) whose rule a reload had removed.
    /// Nothing limited them.
    pub calls_without_rule: u64,
    /// The connection to a shared store, if there is one.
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
    /// Whether this is a shadow rule, whose counts say what it would have done.
    pub shadow: bool,
    /// Requests that passed at once.
    pub passed: u64,
    /// Requests that passed after a wait.
    pub delayed: u64,
    /// Requests refused.
    pub rejected: u64,
    /// Requests dropped while they waited here.
    pub cancelled: u64,
    /// Of the refused requests, those that were waiting when a full queue gave their place to another.
    pub queue_drops: u64,
    /// An adaptive rule's slots, summed over its keys. An idle key keeps its last limit, and a key with no
    /// limit has the rule's [`max`](crate::Adaptive::max), so read this beside `adaptive_enforced`.
    pub adaptive_limit: Option<u64>,
    /// Whether an adaptive limit is being enforced now, for any of the rule's keys.
    pub adaptive_enforced: bool,
    /// An adaptive rule's estimate of how long a request takes when nothing queues, averaged over its keys.
    pub unloaded_latency: Option<Duration>,
    /// Requests waiting here now.
    pub waiting: usize,
    /// The waits of the delayed requests.
    pub waits: Timings,
    /// Keys held in this process's memory.
    pub keys: usize,
    /// Keys forgotten at `max_keys` before they had recovered, or before their lock-out had ended.
    pub keys_forgotten: u64,
    /// Keys whose breaker is open or probing.
    pub open_breakers: usize,
    /// A shedding rule's gauge.
    pub gauge: Option<GaugeSnapshot>,
    /// The share of requests that a shedding rule turns away or slows now, from 0 to 1.
    pub shed_share: f64,
    /// Decisions made without the store, because it was out of reach or the queue to it was too long.
    pub store_fallbacks: u64,
    /// Requests that got the rule's own numbers because their plan was unknown or did not suit the
    /// rule, and requests whose plan had numbers for a rule that does not exist.
    pub plans_ignored: u64,
    /// The keys refused most often, highest count first. Empty without
    /// [`most_rejected`](crate::Builder::most_rejected).
    pub most_rejected: Vec<KeySnapshot>,
}

/// The gauge that a rule sheds on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GaugeSnapshot {
    /// The gauge's name.
    pub name: String,
    /// The gauge's last reading.
    pub value: f64,
}

/// A key that is often refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeySnapshot {
    /// The key, as an [event](crate::Event::key) shows it.
    pub key: String,
    /// At least this many of its requests were refused.
    pub rejected: u64,
}

/// How the calls to the store have gone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreSnapshot {
    /// Whether a server is being treated as down now.
    pub down: bool,
    /// How many instances this process assumes to share the limits: the last count from the
    /// heartbeat, and at least the store's `instances`.
    pub instances: u64,
    /// Round trips and attempts to connect that failed or ran past the deadline.
    pub errors: u64,
    /// Round trips that succeeded. One may carry many decisions.
    pub round_trips: Timings,
    /// Calls queued in this process now, with the releases and settlements that wait for the store's return.
    pub backlog: usize,
    /// Calls that the queue had no time or room for, though the store was answering.
    pub overloaded: u64,
    /// What has yet to reach the store: requests that passed in an outage, blocks, releases, refunds and settlements.
    pub owed: u64,
    /// Updates that were given up and may not have reached the store, and requests whose call was lost in flight.
    pub given_up: u64,
}
