//! What only a simulated clock can show of outages.

use std::time::Duration;

use futures_util::future::join_all;

use super::{Backend, clock, rule, shared};
use crate::{Limit, Limiter, OnStoreError, Rate};

const HOUR: Duration = Duration::from_secs(3600);

async fn passing(limiter: &Limiter, calls: usize) -> usize {
    join_all((0..calls).map(|_| limiter.try_acquire((), 1))).await.iter().flatten().count()
}

/// A limiter that has lost its store, which keeps its data.
async fn in_outage(limit: Limit, passed_before: usize) -> (Backend, Limiter, crate::ManualClock) {
    let (mut server, clock) = (Backend::start(), clock());
    let limiter = shared(&server, rule(limit).on_store_error(OnStoreError::Local), &clock);
    assert_eq!(passing(&limiter, passed_before).await, passed_before);
    server.set_down(true);
    for _ in 0..2 {
        limiter.usage(()).await.unwrap_err();
    }
    (server, limiter, clock)
}

async fn used_after_recovery(server: &mut Backend, limiter: &Limiter) -> u64 {
    server.set_down(false);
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
    // The first 30 came at 0 min, then 20 at 40 min and 7 at 80 min. The store is back at 90 min.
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
