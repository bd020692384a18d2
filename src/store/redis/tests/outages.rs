//! What only a simulated clock or a hidden setting can show of outages and logins.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;

use super::server::{Server, wait_for};
use super::{clock, rule, shared, store};
use crate::{Limit, Limiter, OnStoreError, Rate};

const HOUR: Duration = Duration::from_secs(3600);

async fn passing(limiter: &Limiter, calls: usize) -> usize {
    join_all((0..calls).map(|_| limiter.try_acquire((), 1))).await.iter().flatten().count()
}

/// A limiter that has lost its server, which keeps its data.
async fn in_outage(limit: Limit, passed_before: usize) -> (Server, Limiter, crate::ManualClock) {
    let (mut server, clock) = (Server::with("appendonly yes"), clock());
    let limiter = shared(&server, rule(limit).on_store_error(OnStoreError::Local), &clock);
    assert_eq!(passing(&limiter, passed_before).await, passed_before);
    server.kill();
    for _ in 0..2 {
        limiter.usage(()).await.unwrap_err();
    }
    (server, limiter, clock)
}

async fn used_after_recovery(server: &mut Server, limiter: &Limiter) -> u64 {
    server.restart();
    while limiter.usage(()).await.is_err() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    limiter.flush().await.unwrap();
    limiter.usage(()).await.unwrap().used()
}

#[tokio::test]
async fn a_month_gives_a_tenth_each_hour_and_no_more_than_was_left() {
    let (mut server, limiter, clock) =
        in_outage(Limit::fixed_window(Rate::per_month(100)), 65).await;
    for ration in [10, 10, 10, 5, 0] {
        assert_eq!(passing(&limiter, 50).await, ration);
        clock.advance(HOUR / 2);
        assert_eq!(passing(&limiter, 50).await, 0);
        clock.advance(HOUR / 2);
    }
    assert_eq!(used_after_recovery(&mut server, &limiter).await, 100);
}

#[tokio::test]
async fn a_pass_is_charged_to_the_window_that_it_passed_in() {
    let rate = Rate::per_hour(100);
    // The first 30 came at 0 min, then 20 at 40 min and 7 at 80 min. Redis is back at 90 min.
    for (limit, used, used_at_110_min) in [
        (Limit::fixed_window(rate), 7, 7),
        (Limit::fixed_window(rate).aligned(true), 7, 7),
        (Limit::sliding_log(rate), 27, 7),
        (Limit::sliding_window(rate).cells(60), 27, 7),
        (Limit::token_bucket(Rate::per_hour(30)).burst(100), 12, 2),
    ] {
        let (mut server, limiter, clock) = in_outage(limit.clone(), 30).await;
        for calls in [20, 7] {
            clock.advance(HOUR * 2 / 3);
            assert_eq!(passing(&limiter, calls).await, calls);
        }
        clock.advance(HOUR / 6);
        assert_eq!(used_after_recovery(&mut server, &limiter).await, used, "{limit:?}");
        clock.advance(HOUR / 3);
        assert_eq!(limiter.usage(()).await.unwrap().used(), used_at_110_min, "{limit:?}");
    }
}

#[tokio::test]
async fn a_bucket_that_was_kept_empty_through_an_outage_is_empty_after_it_and_not_in_debt() {
    let (mut server, limiter, clock) =
        in_outage(Limit::token_bucket(Rate::per_second(20)), 20).await;
    for _ in 0..100 {
        clock.advance(Duration::from_millis(500));
        assert_eq!(passing(&limiter, 15).await, 10);
    }
    assert_eq!(used_after_recovery(&mut server, &limiter).await, 20);
}

#[tokio::test]
async fn instances_whose_clocks_differ_do_not_speed_a_key_up_where_redis_tells_no_time() {
    let server = Server::with("user default on nopass ~* +@all -time");
    let instance = |ahead: u64| {
        let clock = clock();
        clock.advance(Duration::from_secs(ahead));
        let store = store(&server, &clock).with(|config| config.has_test_clock = false);
        let rule = rule(Limit::token_bucket(Rate::per_minute(1)).burst(10)).settle(true);
        Limiter::builder(rule).store(store).build().unwrap()
    };
    let (instances, mut passed) = ([instance(0), instance(30)], 0);
    for instance in instances.iter().cycle().take(40) {
        passed += passing(instance, 1).await;
    }
    assert_eq!(passed, 10);
}

#[tokio::test]
async fn an_open_connection_logs_in_again() {
    let server = Server::with("user first on >token ~* +@all\nuser second on >token ~* +@all");
    let fetches = Arc::new(AtomicU32::new(0));
    let store = store(&server, &clock()).credentials(move || {
        let user = if fetches.fetch_add(1, Relaxed) == 0 { "first" } else { "second" };
        std::future::ready(Ok::<_, String>((user.to_owned(), "token".to_owned())))
    });
    let store = store.with(|config| config.login_interval = Duration::from_millis(5));
    let rule = rule(Limit::token_bucket(Rate::per_day(1000)));
    let limiter = Limiter::builder(rule).store(store).build().unwrap();
    for left in (700..1000).rev() {
        let permit = limiter.try_acquire((), 1).await.unwrap();
        assert_eq!(permit.usage(&limiter).unwrap().remaining(), left);
    }
    wait_for("the login", || server.run::<String>("CLIENT LIST").contains("user=second"));
    // As a server does when a token expires.
    assert_eq!(server.run::<u32>("CLIENT KILL USER first"), 0);
    assert_eq!(limiter.snapshot().store.unwrap().errors, 0);
}
