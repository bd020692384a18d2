//! What every store must do alike. The module that includes this one gives it a `Backend`.

mod bans;
mod calendars;
mod fair_bucket;
mod holds;

use std::time::{Duration, SystemTime};

use tower_sluice::{Key, Limit, Limiter, ManualClock, Policy, RateLimitLayer, Rule, Usage};

use super::Backend;

const DAY: Duration = Duration::from_secs(86_400);

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn date(text: &str) -> SystemTime {
    text.parse::<jiff::Timestamp>().unwrap().try_into().unwrap()
}

fn manual(limit: Limit) -> Rule {
    Rule::new("api", Key::manual(), limit)
}

fn policy(rule: Rule) -> Policy {
    Policy::builder().rule(rule).build().unwrap()
}

/// Used, held and remaining.
fn counts(usage: Usage) -> [u64; 3] {
    [usage.used(), usage.held(), usage.remaining()]
}

/// A layer with empty counts, on a clock that stands at 12 June 2027, 19 days before the month ends.
struct App {
    layer: RateLimitLayer,
    /// Of the rule named `api`.
    limiter: Limiter,
    clock: ManualClock,
}

impl App {
    fn new(backend: &Backend, rule: Rule) -> Self {
        let clock = ManualClock::starting_at(date("2027-06-12T00:00:00Z"));
        let builder = RateLimitLayer::builder(policy(rule)).clock(clock.clone());
        let layer = builder.store(backend.empty_store(&clock)).build().unwrap();
        Self { limiter: layer.limiter("api").unwrap(), layer, clock }
    }

    async fn counts(&self) -> [u64; 3] {
        counts(self.limiter.usage(()).await.unwrap())
    }
}
