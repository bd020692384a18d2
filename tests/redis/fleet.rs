//! Instances that count themselves, and share a limit by that count in an outage.
#![expect(clippy::disallowed_methods, reason = "Redis runs in real time")]

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_sluice::{Key, Limit, Limiter, Rate, RedisStore, Rule};

use crate::support::example::{Example, eventually};
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{limiter, ms, passing, store};

/// Instances behind one proxy.
pub struct Fleet {
    pub instances: Vec<Limiter>,
    pub proxy: Proxy,
    pub server: Server,
}

pub fn local(limit: Limit) -> Rule {
    Rule::new("test", Key::manual(), limit)
}

fn count(limiter: &Limiter) -> u64 {
    limiter.snapshot().store.unwrap().instances
}

impl Fleet {
    /// With a deadline that a busy test machine does not miss. A cut is noticed without it.
    pub async fn of(size: usize, rule: &Rule) -> Self {
        Self::with(size, rule, |store| store.deadline(Duration::from_secs(10))).await
    }

    /// Returns once each instance has counted all.
    pub async fn with(size: usize, rule: &Rule, change: impl Fn(RedisStore) -> RedisStore) -> Self {
        let server = Server::start();
        let proxy = Proxy::to(server.port);
        let instance = |_| limiter(rule.clone(), change(RedisStore::new(&proxy.url()).unwrap()));
        let fleet = Self { instances: (0..size).map(instance).collect(), proxy, server };
        let has_counted = async || fleet.instances.iter().all(|it| count(it) == size as u64);
        eventually("the instances to count themselves", has_counted).await;
        fleet.mend().await;
        fleet
    }

    /// Returns once each instance knows, so that no call is lost in flight.
    pub async fn cut(&self) {
        self.proxy.set_down(true);
        for instance in &self.instances {
            while instance.usage("probe").await.is_ok() {}
            _ = instance.usage("probe").await;
        }
    }

    /// Returns once each instance has written all that it owes.
    pub async fn mend(&self) {
        self.proxy.set_down(false);
        for instance in &self.instances {
            let is_done = async || {
                instance.usage("probe").await.is_ok()
                    && instance.snapshot().store.unwrap().owed == 0
            };
            eventually("the instance to recover", is_done).await;
        }
    }

    /// Each instance makes so many `calls` at once.
    pub async fn passing(&self, key: &str, calls: usize) -> usize {
        join_all(self.instances.iter().map(|it| passing(it, key, calls))).await.into_iter().sum()
    }

    pub async fn used(&self, key: &str) -> u64 {
        self.instances[0].usage(key).await.unwrap().used()
    }

    pub fn given_up(&self) -> u64 {
        self.instances.iter().map(|it| it.snapshot().store.unwrap().given_up).sum()
    }
}

#[tokio::test]
async fn a_joiner_is_counted_within_three_seconds_and_a_dead_one_dropped_within_a_lease() {
    let (server, rule) = (Server::start(), local(Limit::concurrency(1)));
    let instance = |url: &str| limiter(rule.clone(), store(url).lease(ms(4000)));
    let (first, proxy) = (instance(&server.url()), Proxy::to(server.port));
    let _of_another_app = limiter(rule.clone(), store(&server.url()).prefix("other:"));
    let time_until = async |instances: u64| {
        let started = Instant::now();
        eventually("the count", async || count(&first) == instances).await;
        started.elapsed()
    };
    let (_dying, leaving) = (instance(&proxy.url()), instance(&server.url()));
    assert!(time_until(3).await < ms(3000));
    sleep(ms(3000)).await;
    drop(leaving);
    assert!(time_until(2).await < ms(2000));
    drop(proxy);
    // A tenth on top, for this test's polling on a busy machine.
    assert!(time_until(1).await < ms(4400));
}

#[tokio::test]
async fn the_count_survives_a_restart_that_empties_redis() {
    let mut fleet = Fleet::of(1, &local(Limit::fixed_window(Rate::per_hour(40)))).await;
    let slow = Proxy::to(fleet.server.port);
    let _others = [(); 3].map(|()| limiter(local(Limit::concurrency(1)), store(&slow.url())));
    eventually("four", async || count(&fleet.instances[0]) == 4).await;
    slow.set_down(true);
    fleet.server.restart();
    eventually("a heartbeat", async || fleet.server.run::<u64>("DBSIZE") == 1).await;
    fleet.cut().await;
    assert_eq!(fleet.passing("a", 40).await, 10);
}

#[tokio::test]
async fn instances_is_the_least_count_and_layers_on_one_store_have_one_share() {
    let mut server = Server::start();
    server.kill();
    let store = store(&server.url()).instances(4);
    let layers =
        [(); 2].map(|()| limiter(local(Limit::fixed_window(Rate::per_hour(40))), store.clone()));
    assert_eq!((passing(&layers[0], "a", 7).await, passing(&layers[1], "a", 7).await), (7, 3));
    server.restart();
    eventually("the charge", async || layers[1].usage("a").await.is_ok_and(|it| it.used() == 10))
        .await;
    assert_eq!(count(&layers[0]), 4);
}

#[tokio::test]
async fn the_metrics_have_the_count_and_what_is_owed() {
    let mut server = Server::start();
    let policy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&policy, "[[rule]]\nname = 'a'\nroute = '/'\nkey = 'ip'\nrate = '100/h'")
        .unwrap();
    let arguments = ["--store", &server.url(), "--policy", policy.path().to_str().unwrap()];
    let [app, _other] = [(); 2].map(|()| Example::server(&arguments));
    let has = async |series: &str, value: f64| {
        eventually(series, async || app.metric(series).await == value).await;
    };
    has("sluice_store_instances", 2.0).await;
    server.kill();
    has("sluice_store_down", 1.0).await;
    for _ in 0..3 {
        assert_eq!(app.get("/").await.status(), 200);
    }
    has("sluice_store_owed", 3.0).await;
    server.restart();
    has("sluice_store_owed", 0.0).await;
}
