//! Load, distance and pauses are no outage: with a healthy Redis the limit stays exact.
//!
//! The rules here fall back to local counts, so a false outage would let too many through. Times are
//! five times the usual, deadline included, so that a busy test machine causes no true outage.
#![expect(clippy::disallowed_methods, reason = "Redis runs in real time")]

use std::future::ready;
use std::time::Instant;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};
use tower_sluice::{Gauge, Key, Limit, Limiter, Policy, Rate, RateLimitLayer, Reason, Rule};

use crate::support::example::eventually;
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{
    daily, fallbacks, layer, limiter, ms, passing, remaining, round_trips, rule, status, store,
};

fn instance(url: &str, limit: Limit) -> Limiter {
    limiter(Rule::new("test", Key::manual(), limit), store(url).deadline(ms(500)))
}

/// Each call is a task of its own. Returns how many passed.
async fn burst(limiter: &Limiter, keys: usize, calls: usize) -> usize {
    let tasks = (0..calls).map(|call| tokio::spawn(limiter.try_acquire(call % keys, 1)));
    try_join_all(tasks).await.unwrap().iter().flatten().count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_of_ten_thousand_passes_exactly_the_limit() {
    let server = Server::start();
    let limiter = instance(&server.url(), Limit::sliding_window(Rate::per_hour(5)));
    assert_eq!((burst(&limiter, 1000, 10_000).await, fallbacks(limiter.snapshot())), (5000, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_waiters_cost_redis_little_and_break_no_limit() {
    let server = Server::start();
    let store = store(&server.url()).deadline(ms(500));
    let slots = limiter(Rule::new("slots", Key::manual(), Limit::concurrency(1)), store.clone());
    let logins = limiter(Rule::new("login", Key::manual(), daily(5)), store);
    assert_eq!(passing(&logins, "a", 5).await, 5);
    let mut turns = Vec::new();
    for _ in 0..16 {
        turns.extend(try_join_all((0..625).map(|key| slots.reserve(key, 1))).await.unwrap());
    }
    assert_eq!(turns.iter().filter(|turn| turn.wait().is_some()).count(), 625);

    let (before, started) = (server.calls_of("evalsha"), Instant::now());
    sleep(ms(1000)).await;
    let (runs, rounds) =
        (server.calls_of("evalsha") - before, started.elapsed().as_millis() as u64 / 20);
    // A round of polls is one batch or a few. The leases' renewal may come in between.
    assert!(runs <= 32 * rounds + 100, "{runs} runs in {rounds} rounds");
    assert_eq!((passing(&logins, "a", 5).await, burst(&slots, 625, 625).await), (0, 0));
    assert_eq!((fallbacks(slots.snapshot()), slots.snapshot().rules[0].waiting), (0, 9375));
}

#[tokio::test(flavor = "multi_thread")]
async fn spent_logs_of_ten_thousand_stay_spent_and_are_not_read_whole() {
    let server = Server::start();
    let limiter = instance(&server.url(), Limit::sliding_log(Rate::per_day(10_000)));
    assert_eq!(burst(&limiter, 200, 200).await, 200);
    // Ten thousand entries of 1, a microsecond apart, in place of each key's single one.
    let mut connection = server.connect();
    for name in server.keys() {
        let mut value: Vec<u8> = server.run(&format!("GET {name}"));
        let expiry = f64::from_le_bytes(value[83..91].try_into().unwrap());
        value.truncate(67);
        let entries = (0..10_000).flat_map(|index| [expiry + f64::from(index), 1.0]);
        value.extend([1e4, 1e4].into_iter().chain(entries).flat_map(f64::to_le_bytes));
        redis::cmd("SET").arg(name).arg(value).exec(&mut connection).unwrap();
    }
    let started = Instant::now();
    server.run::<()>("CONFIG RESETSTAT");
    for _ in 0..5 {
        assert_eq!(burst(&limiter, 200, 2000).await, 0);
        sleep(ms(110)).await;
    }
    assert_eq!(fallbacks(limiter.snapshot()), 0);
    // Only the heartbeat and the head of the bans are read whole.
    assert!(server.calls_of("mget") <= 2 * (started.elapsed().as_secs() + 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_distant_redis_answers_each_call_in_one_round_trip() {
    let server = Server::start();
    let at_distance = async |round_trip: u64| {
        let proxy = Proxy::to(server.port);
        let limiter = limiter(rule(daily(1000)), store(&proxy.url()).deadline(ms(500)));
        limiter.usage(()).await.unwrap();
        proxy.set_round_trip(ms(round_trip));
        let call = async |number: u64| {
            sleep(ms(20 * number)).await;
            let started = Instant::now();
            limiter.try_acquire(number, 1).await.unwrap();
            started.elapsed()
        };
        let mut times = join_all((0..100).map(call)).await;
        times.sort();
        // With one batch in flight at a time, the median would be one and a half round trips.
        assert!(times[50] < ms(round_trip * 13 / 10), "{:?} at {round_trip} ms", times[50]);
    };
    join_all([250, 300, 450].map(at_distance)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_pause_of_this_process_is_no_outage() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let limiter = instance(&proxy.url(), daily(5));
    limiter.usage(()).await.unwrap();
    proxy.set_round_trip(ms(200));
    let pause = tokio::spawn(async {
        sleep(ms(50)).await;
        std::thread::sleep(ms(1000));
    });
    assert_eq!((passing(&limiter, "a", 20).await, fallbacks(limiter.snapshot())), (5, 0));
    pause.await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_pause_of_this_process_loses_no_slot() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let store = store(&proxy.url()).deadline(ms(500)).lease(ms(3_600_000));
    let limiter = limiter(Rule::new("test", Key::manual(), Limit::concurrency(10)), store);
    limiter.usage(()).await.unwrap();
    proxy.set_round_trip(ms(200));
    tokio::spawn(async {
        sleep(ms(50)).await;
        std::thread::sleep(ms(750));
    });
    assert_eq!(passing(&limiter, "a", 20).await, 10);
    assert_eq!((remaining(&limiter, "a").await, fallbacks(limiter.snapshot())), (10, 0));
}

#[tokio::test]
async fn calls_that_queue_too_long_get_a_503_and_never_a_local_count() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let limiter = instance(&proxy.url(), daily(1));
    limiter.usage(()).await.unwrap();
    // At 2,304 calls a round trip, about 35,000 leave within ten deadlines.
    proxy.set_round_trip(ms(350));
    let tasks = (0..60_000).map(|call| tokio::spawn(limiter.try_acquire(call % 1000, 1)));
    let answers = try_join_all(tasks).await.unwrap();
    let unserved = answers.iter().filter_map(|answer| answer.as_ref().err());
    let unserved = unserved.filter(|refusal| refusal.reason() == Reason::StoreDown).count() as u64;
    let store = limiter.snapshot().store.unwrap();
    assert_eq!((answers.iter().flatten().count(), store.down), (1000, false));
    assert!(
        unserved > 0 && unserved == store.overloaded && unserved == fallbacks(limiter.snapshot())
    );
}

#[tokio::test]
async fn a_client_that_keeps_leaving_books_at_most_twice_the_queue() {
    let server = Server::start();
    let limit = Limit::leaky_bucket(Rate::per_hour(1));
    let limiter = limiter(rule(limit).max_queue(5), store(&server.url()));
    limiter.acquire("a", 1).await.unwrap();
    let mut previous = None;
    for _ in 0..1000 {
        drop(std::mem::replace(&mut previous, limiter.reserve("a", 1).await.ok()));
        let wait = limiter.usage("a").await.unwrap().wait().unwrap();
        assert!(wait.as_secs() <= 3600 * (1 + 2 * 5), "{wait:?}");
    }
}

#[tokio::test]
async fn a_local_refusal_makes_no_call() {
    let server = Server::start();
    let shared = "[[rule]]\nname = 'shared'\nkey = 'header:user'\nrate = '9/d'\n";
    let local = "[[rule]]\nname = 'local'\nkey = 'global'\nrate = '1/d'\nlocal = true\n";
    for (user, policy) in [("a", [shared, local].concat()), ("b", [local, shared].concat())] {
        let layer = layer(&policy, store(&server.url()));
        assert_eq!(status(&layer, user, || ready(())).await, 200);
        assert_eq!(status(&layer, user, || ready(())).await, 429);
        assert_eq!(round_trips(layer.snapshot()), 1);
        assert_eq!(remaining(&layer.limiter("shared").unwrap(), user).await, 8);
    }
}

#[tokio::test]
async fn a_request_that_is_shed_makes_no_call() {
    let (server, load) = (Server::start(), Gauge::new("load"));
    load.set(1.0);
    let shared = Rule::new("shared", Key::header("user"), daily(9));
    let shed = Rule::new("shed", Key::global(), Limit::shed(&load, 0, 1));
    for [first, second] in [[&shared, &shed], [&shed, &shared]] {
        let policy = Policy::builder().rule(first.clone()).rule(second.clone()).build().unwrap();
        let layer = RateLimitLayer::builder(policy).store(store(&server.url())).build().unwrap();
        assert_eq!(status(&layer, "a", || ready(())).await, 503);
        assert_eq!((round_trips(layer.snapshot()), fallbacks(layer.snapshot())), (0, 0));
    }
}

#[tokio::test]
async fn a_refund_clears_only_its_own_key_s_remembered_refusal() {
    let server = Server::start();
    let limiter = limiter(rule(daily(1)), store(&server.url()));
    passing(&limiter, "spent", 1).await;
    // A refusal is remembered for 100 ms, which a busy machine may take for these steps.
    eventually("a refusal from memory", async || {
        let turn = limiter.reserve("other", 1).await.unwrap();
        assert_eq!(passing(&limiter, "spent", 1).await + passing(&limiter, "other", 1).await, 0);
        drop(turn);
        assert_eq!(remaining(&limiter, "other").await, 1);
        let again = limiter.reserve("other", 1).await.unwrap();
        assert_eq!(again.wait(), Some(ms(0)));
        drop(again);
        limiter.flush().await.unwrap();
        let before = round_trips(limiter.snapshot());
        passing(&limiter, "spent", 1).await == 0 && round_trips(limiter.snapshot()) == before
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn waiters_that_arrive_in_several_flights_are_served_in_order() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    // No renewal comes to the rescue of a waiter that is overlooked.
    let limiter = limiter(rule(Limit::concurrency(1)), store(&proxy.url()).lease(ms(3_600_000)));
    let held = limiter.acquire("a", 1).await.unwrap();
    proxy.set_round_trip(ms(200));
    let wave = async |number: u64| {
        sleep(ms(50 * number)).await;
        try_join_all((0..20).map(|_| limiter.reserve("a", 1))).await.unwrap()
    };
    let waves = join_all((0..3).map(wave)).await;
    proxy.set_round_trip(ms(0));
    drop(held);
    for turn in waves.into_iter().flatten() {
        timeout(ms(20_000), turn).await.expect("a waiter is stuck").unwrap();
    }
}

#[tokio::test]
async fn recovered_keys_leave_the_cache_with_no_request() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::token_bucket(Rate::per_second(10))), store(&server.url()));
    join_all((0..20_000).map(|key| limiter.try_acquire(key, 1))).await;
    let keys = || limiter.snapshot().rules[0].keys;
    assert_eq!(keys(), 20_000);
    eventually("most keys to be swept", async || keys() < 2000).await;
}
