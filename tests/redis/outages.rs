//! What an outage keeps: spent keys, slots, settlements and waiters' places.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tower_sluice::{Limit, Limiter, OnStoreError, Plan, Policy, Rate, RateLimitLayer, RedisStore};

use crate::support::example::eventually;
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{daily, fallbacks, limiter, ms, passing, remaining, rule, store};

/// With the default deadline, and leases so long that only a release frees a slot.
fn hasty(url: &str) -> RedisStore {
    RedisStore::new(url).unwrap().lease(Duration::from_secs(3600))
}

async fn has_left(limiter: &Limiter, key: &str, expected: u64) {
    let is_there =
        async || limiter.usage(key).await.is_ok_and(|usage| usage.remaining() == expected);
    eventually(&format!("{expected} to be left"), is_there).await;
}

#[tokio::test]
async fn a_fallback_starts_from_what_redis_last_told() {
    let rate = Rate::per_hour(10);
    for limit in [
        Limit::token_bucket(rate),
        Limit::fixed_window(rate),
        Limit::sliding_window(rate),
        Limit::sliding_log(rate),
    ] {
        let mut server = Server::start();
        let rule = rule(limit).on_store_error(OnStoreError::Local);
        let [own, other] =
            [(); 2].map(|()| limiter(rule.clone(), store(&server.url()).instances(2)));
        passing(&other, "spent", 10).await;
        passing(&other, "used", 5).await;
        assert_eq!((passing(&own, "spent", 1).await, passing(&own, "used", 1).await), (0, 1));
        server.kill();
        for (key, share) in [("spent", 0), ("used", 2), ("new", 5)] {
            assert_eq!(passing(&own, key, 10).await, share, "{key}");
        }
    }
}

#[tokio::test]
async fn slots_come_back_after_a_pause_of_redis() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::concurrency(10)), hasty(&server.url()));
    has_left(&limiter, "a", 10).await;
    // Short enough for the connection to be kept, and long enough for it to be replaced.
    for pause in [150, 1500] {
        let held = try_join_all((0..4).map(|_| limiter.try_acquire("a", 1))).await;
        server.signal("STOP");
        assert_eq!(passing(&limiter, "a", 6).await, 0);
        drop(held);
        sleep(ms(pause)).await;
        server.signal("CONT");
        has_left(&limiter, "a", 10).await;
    }
}

#[tokio::test]
async fn a_take_whose_reply_is_lost_is_charged_once_and_keeps_no_slot() {
    let server = Server::start();
    for (limit, left, given_up) in [(daily(5), 4, 1), (Limit::concurrency(5), 5, 0)] {
        let proxy = Proxy::to(server.port);
        let store = store(&proxy.url()).lease(Duration::from_secs(3600));
        let direct = limiter(rule(limit.clone()), crate::store(&server.url()));
        let limiter = limiter(rule(limit), store);
        drop(limiter.try_acquire("warm", 1).await.unwrap());
        limiter.flush().await.unwrap();
        proxy.lose_replies();
        let call = tokio::spawn(limiter.try_acquire("a", 1));
        has_left(&direct, "a", 4).await;
        proxy.cut();
        assert!(call.await.unwrap().is_err());
        limiter.flush().await.unwrap();
        assert_eq!(remaining(&limiter, "a").await, left);
        assert_eq!(limiter.snapshot().store.unwrap().given_up, given_up);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_settlement_waits_for_redis_to_come_back() {
    let mut server = Server::with("appendonly yes\nappendfsync always");
    let limiter = limiter(rule(daily(10_000)).settle(true), store(&server.url()));
    let permit = limiter.try_acquire("a", 100).await.unwrap();
    server.kill();
    eventually("the outage", async || limiter.usage("a").await.is_err()).await;
    assert!(permit.settle(5000));
    sleep(ms(300)).await;
    block_in_place(|| server.restart());
    limiter.flush().await.unwrap();
    assert!((5000..5010).contains(&remaining(&limiter, "a").await));
}

#[tokio::test]
async fn a_settlement_of_unknown_fate_is_not_sent_twice_and_is_reported() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let [limiter, direct] =
        [proxy.url(), server.url()].map(|url| limiter(rule(daily(100)).settle(true), store(&url)));
    limiter.try_acquire("warm", 1).await.unwrap().settle(2);
    let permit = limiter.try_acquire("a", 10).await.unwrap();
    proxy.lose_replies();
    permit.settle(30);
    has_left(&direct, "a", 70).await;
    proxy.cut();
    let message = limiter.flush().await.unwrap_err().to_string();
    assert!(message.contains("0 still waiting, 1 given up"), "{message}");
    assert_eq!(
        (remaining(&limiter, "a").await, limiter.snapshot().store.unwrap().given_up),
        (70, 1)
    );
}

#[tokio::test]
async fn after_a_short_outage_every_call_succeeds() {
    let mut server = Server::start();
    let limiter = limiter(rule(daily(100)), store(&server.url()));
    assert_eq!(passing(&limiter, "a", 4).await, 4);
    server.kill();
    assert_eq!(passing(&limiter, "a", 1).await + passing(&limiter, "a", 1).await, 0);
    server.restart();
    has_left(&limiter, "a", 100).await;
    for _ in 0..50 {
        limiter.try_acquire("a", 1).await.unwrap();
    }
    assert_eq!((fallbacks(limiter.snapshot()), limiter.snapshot().store.unwrap().down), (2, false));
}

#[tokio::test]
async fn waiters_keep_their_places_through_failed_polls() {
    let server = Server::start();
    let [holder, waiter] = [store(&server.url()), hasty(&server.url())]
        .map(|store| limiter(rule(Limit::concurrency(1)), store));
    let held = holder.acquire("a", 1).await.unwrap();
    let mut turns = Vec::new();
    eventually("30 waiters", async || {
        turns.extend(waiter.reserve("a", 1).await);
        turns.len() == 30
    })
    .await;
    let (order, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    for (number, turn) in turns.into_iter().enumerate() {
        let order = order.clone();
        tokio::spawn(async move { order.send(turn.await.map(|_| number).ok()) });
    }
    server.signal("STOP");
    sleep(ms(400)).await;
    server.signal("CONT");
    drop(held);
    for number in 0..30 {
        assert_eq!(arrivals.recv().await.unwrap(), Some(number));
    }
}

/// Waiters can be listed out of order when renewals are lost, or when Redis has lost its data.
#[tokio::test]
async fn a_slot_granted_out_of_order_is_claimed() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::concurrency(1)), store(&server.url()).lease(ms(3_600_000)));
    let held = limiter.acquire("a", 1).await.unwrap();
    let mut turns = Vec::new();
    for _ in 0..3 {
        turns.push(limiter.reserve("a", 1).await.unwrap());
    }
    let name = server.keys().remove(0);
    let mut value: Vec<u8> = server.run(&format!("GET {name}"));
    // After the head and the holder's lease, the last waiter's becomes the first.
    value[83 + 32..].rotate_right(32);
    redis::cmd("SET").arg(name).arg(value).exec(&mut server.connect()).unwrap();
    drop(held);
    turns.rotate_right(1);
    for turn in turns {
        timeout(ms(20_000), turn).await.expect("a waiter is stuck").unwrap();
    }
}

#[tokio::test]
async fn a_reload_in_an_outage_keeps_a_named_plan_to_its_share() {
    let mut server = Server::start();
    let policy = |other: u64| {
        let plans = [("pro", Plan::concurrency(8)), ("other", Plan::concurrency(other))];
        let rule = rule(Limit::concurrency(4)).on_store_error(OnStoreError::Local).plans(plans);
        Policy::builder().rule(rule).build().unwrap()
    };
    let store = hasty(&server.url()).instances(4);
    let layer = RateLimitLayer::builder(policy(1)).store(store).build().unwrap();
    let pro = layer.limiter("test").unwrap().with_plan(Plan::named("pro"));
    server.kill();
    let turns = try_join_all((0..12).map(|_| pro.reserve("a", 1))).await.unwrap();
    layer.reload(policy(40)).unwrap();
    let permits = join_all(turns.into_iter().map(|turn| timeout(ms(500), turn))).await;
    assert_eq!(permits.iter().flatten().flatten().count(), 2);
}
