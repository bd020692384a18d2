//! SQLite, PostgreSQL and the manual's own store, through the public API and against real servers. What all
//! stores must do alike is tested in `src/store/database/tests`.

mod faulty;
mod mistakes;
mod own_store;
mod postgres;
mod processes;
mod sqlite;

#[path = "../support"]
#[expect(dead_code, reason = "other tests use the rest")]
mod support {
    pub mod example;
    pub mod ports;
    pub mod postgres;
    pub mod processes;
}

use std::time::Duration;

use futures_util::future::join_all;
use tempfile::TempDir;
use tower_sluice::{Key, Limit, Limiter, OnStoreError, Rate, Rule, Store};

/// With a deadline that a busy test machine does not miss.
fn store(url: &str) -> Store {
    Store::from_url(url).unwrap().deadline(Duration::from_secs(10))
}

fn sqlite_url(folder: &TempDir) -> String {
    format!("sqlite://{}/limits.db", folder.path().display())
}

/// A quota that no test outlasts. It denies during an outage, so that nothing can pass by falling back.
fn quota(count: u64) -> Rule {
    let limit = Limit::fixed_window(Rate::new(count, Duration::from_secs(30 * 86_400)));
    Rule::new("quota", Key::manual(), limit).on_store_error(OnStoreError::Deny)
}

fn limiter(rule: Rule, store: Store) -> Limiter {
    Limiter::builder(rule).store(store).build().unwrap()
}

async fn passing(limiter: &Limiter, key: &str, calls: usize) -> usize {
    join_all((0..calls).map(|_| limiter.try_acquire(key, 1))).await.iter().flatten().count()
}

async fn used(limiter: &Limiter, key: &str) -> u64 {
    limiter.usage(key).await.unwrap().used()
}

/// Three instances ask for the same new keys at once, each in its own order.
async fn assert_new_keys_are_shared_exactly(store: impl Fn() -> Store) {
    let instances = [(); 3].map(|()| limiter(quota(2), store()));
    let together = tokio::sync::Barrier::new(3);
    let ask = async |(seed, instance): (u64, &Limiter)| {
        let (mut random, mut passed) = (fastrand::Rng::with_seed(seed), 0);
        for round in 0..30 {
            let mut keys: Vec<_> = (0..50).map(|key| (round, key)).collect();
            random.shuffle(&mut keys);
            together.wait().await;
            let answers = join_all(keys.into_iter().map(|key| instance.try_acquire(key, 1))).await;
            passed += answers.iter().flatten().count();
        }
        assert_eq!(instance.snapshot().store.unwrap().errors, 0);
        passed
    };
    assert_eq!(join_all((0..).zip(&instances).map(ask)).await.iter().sum::<usize>(), 30 * 50 * 2);
}
