//! The Redis store against real servers, which each test starts for itself.

mod access;
mod blocks;
mod deployments;
mod examples;
mod faults;
mod features;
mod fleet;
mod holds;
mod load;
mod managed;
mod other_servers;
mod outages;
mod owed;
mod processes;
mod shutdown;
mod simulation;
mod slots;
mod storm;

#[path = "../support"]
mod support {
    pub mod example;
    pub mod ports;
    pub mod processes;
    pub mod proxy;
    pub mod redis;
}

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{
    Key, Limit, Limiter, OnStoreError, PolicyReader, Rate, RateLimitLayer, RedisStore, Rule,
    Snapshot,
};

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

async fn remaining(limiter: &Limiter, key: &str) -> u64 {
    limiter.usage(key).await.unwrap().remaining()
}

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn round_trips(snapshot: Snapshot) -> u64 {
    snapshot.store.unwrap().round_trips.count()
}

fn fallbacks(snapshot: Snapshot) -> u64 {
    snapshot.rules.iter().map(|rule| rule.store_fallbacks).sum()
}

fn layer(policy: &str, store: RedisStore) -> RateLimitLayer {
    RateLimitLayer::builder(PolicyReader::new().parse(policy).unwrap())
        .store(store)
        .build()
        .unwrap()
}

/// Sends a request with the header `user` through `layer`, to a service that runs `work`.
async fn status<F: Future<Output = ()>>(
    layer: &RateLimitLayer,
    user: &str,
    work: impl Fn() -> F + Clone,
) -> u16 {
    let service = service_fn(move |_| {
        work().map(|()| Ok::<_, std::convert::Infallible>(Response::new(String::new())))
    });
    let request = Request::get("/").header("user", user).body(()).unwrap();
    layer.layer(service).oneshot(request).await.unwrap().status().as_u16()
}
