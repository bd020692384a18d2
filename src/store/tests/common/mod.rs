//! What every shared store must do as memory does, on a clock that the test feeds it. The module that includes
//! this one gives it a `Backend`.

mod decisions;
pub(super) mod fairness;
mod outages;
#[path = "../../../../tests/support/reloads.rs"]
mod reloads;
#[path = "../../../../tests/stores/mod.rs"]
mod stores;
#[cfg(feature = "toml")]
#[path = "../../../../tests/support/traces.rs"]
mod traces;
pub(super) mod twins;

use std::time::{Duration, SystemTime};

use super::Backend;
use crate::{Key, Limit, Limiter, ManualClock, OnStoreError, Rate, Rule};

pub(crate) fn clock() -> ManualClock {
    ManualClock::starting_at(SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000))
}

pub(crate) fn rule(limit: Limit) -> Rule {
    Rule::new("api", Key::manual(), limit).on_store_error(OnStoreError::Deny)
}

fn shared(backend: &Backend, rule: Rule, clock: &ManualClock) -> Limiter {
    Limiter::builder(rule).clock(clock.clone()).store(backend.store(clock)).build().unwrap()
}

pub(crate) fn limits(rate: Rate) -> [Limit; 9] {
    let bucket = || Limit::token_bucket(rate);
    [
        bucket().burst(9),
        bucket().pay_later(true),
        bucket().warm_up(Duration::from_secs(3)),
        Limit::leaky_bucket(rate),
        Limit::fixed_window(rate),
        Limit::fixed_window(rate).aligned(true),
        Limit::sliding_window(rate).cells(4),
        Limit::sliding_log(rate),
        Limit::concurrency(6),
    ]
}
