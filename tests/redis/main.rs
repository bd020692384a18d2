//! The Redis store against real servers, which each test starts for itself.

mod access;
mod deployments;
mod faults;
mod features;
mod processes;

#[path = "../support"]
mod support {
    pub mod example;
    pub mod redis;
}

use std::time::Duration;

use futures_util::future::join_all;
use tower_sluice::{Key, Limit, Limiter, OnStoreError, Rate, RedisStore, Rule};

/// With a deadline that a busy test machine does not miss.
fn store(url: &str) -> RedisStore {
    RedisStore::new(url).unwrap().deadline(Duration::from_secs(10))
}

/// Denies during an outage, so that nothing can pass by falling back.
fn rule(limit: Limit) -> Rule {
    Rule::new("test", Key::manual(), limit).on_store_error(OnStoreError::Deny)
}

fn limiter(rule: Rule, store: RedisStore) -> Limiter {
    Limiter::builder(rule).store(store).build().unwrap()
}

fn daily(count: u64) -> Limit {
    Limit::token_bucket(Rate::per_day(count))
}

async fn passing(limiter: &Limiter, key: &str, calls: usize) -> usize {
    join_all((0..calls).map(|_| limiter.try_acquire(key, 1))).await.iter().flatten().count()
}
