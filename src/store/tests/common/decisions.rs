//! Single cases in which a shared store decides as memory does.

use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;

use super::twins::assert_alike;
use super::{Backend, clock, limits, rule, shared};
use crate::{Limit, Limiter, Policy, Rate, RateLimitLayer};

#[cfg(feature = "toml")]
#[tokio::test]
async fn the_traces_pass_through_the_store() {
    let server = Backend::start();
    for name in super::traces::NAMES {
        let (policy, clock) = (
            crate::PolicyReader::new().read(super::traces::path(name, "toml")).unwrap(),
            crate::ManualClock::new(),
        );
        let layer = RateLimitLayer::builder(policy)
            .clock(clock.clone())
            .store(server.empty_store(&clock))
            .build()
            .unwrap();
        super::traces::check(name, &layer.limiter(name).unwrap(), &clock).await;
        assert_eq!(layer.snapshot().rules[0].store_fallbacks, 0);
    }
}

#[tokio::test]
async fn a_step_back_of_the_server_s_clock_neither_locks_nor_refills() {
    for limit in limits(Rate::per_second(5)).into_iter().take(8) {
        let server = Backend::start();
        let (ahead, behind) = (clock(), clock());
        ahead.advance(Duration::from_secs(600));
        let [before, after] =
            [&ahead, &behind].map(|clock| shared(&server, rule(limit.clone()), clock));
        while before.try_acquire((), 1).await.is_ok() {}
        let wait = before.usage(()).await.unwrap().wait().unwrap();
        assert_eq!(after.try_acquire((), 1).await.unwrap_err().retry_after(), Some(wait));
        behind.advance(wait);
        after.try_acquire((), 1).await.unwrap();
    }
}

#[tokio::test]
async fn an_empty_slow_bucket_recovers_at_the_rate_of_a_new_policy() {
    let (server, clock) = (Backend::start(), clock());
    shared(&server, rule(Limit::token_bucket(Rate::per_minute(10))), &clock)
        .try_acquire((), 10)
        .await
        .unwrap();
    clock.advance(Duration::from_millis(600));
    let deployed = shared(&server, rule(Limit::token_bucket(Rate::per_second(100))), &clock);
    clock.advance(Duration::from_millis(20));
    assert_eq!(deployed.usage(()).await.unwrap().remaining(), 3);
}

#[tokio::test]
async fn a_surplus_lets_nobody_join_a_reserved_turn_over_the_burst() {
    let (server, clock) = (Backend::start(), clock());
    let rule = rule(Limit::token_bucket(Rate::per_second(10))).settle(true);
    for limiter in [
        Limiter::builder(rule.clone()).clock(clock.clone()).build().unwrap(),
        shared(&server, rule, &clock),
    ] {
        let (first, _second) =
            (limiter.acquire((), 10).await.unwrap(), limiter.reserve((), 6).await.unwrap());
        first.settle(0);
        assert_eq!(
            limiter.reserve((), 10).await.unwrap().wait(),
            Some(Duration::from_millis(1200))
        );
    }
}

#[tokio::test]
async fn a_window_s_waiter_is_not_overtaken_when_another_of_its_turn_leaves() {
    let (server, clock) = (Backend::start(), clock());
    let limiter = shared(&server, rule(Limit::fixed_window(Rate::per_second(10))), &clock);
    limiter.acquire((), 8).await.unwrap();
    let (first, second) =
        (limiter.reserve((), 5).await.unwrap(), limiter.reserve((), 1).await.unwrap());
    drop(first);
    assert!(limiter.try_acquire((), 1).await.is_err());
    drop(second);
    limiter.try_acquire((), 1).await.unwrap();
}

#[tokio::test]
async fn a_batch_over_many_keys_decides_as_memory_does() {
    let (server, clock, random) = (Backend::start(), clock(), &mut Rng::with_seed(1));
    let rule = rule(Limit::token_bucket(Rate::per_second(3)).burst(4));
    let memory = Limiter::builder(rule.clone()).clock(clock.clone()).build().unwrap();
    let store = shared(&server, rule, &clock);
    for round in 0..30 {
        let checks: Vec<_> =
            (0..600).map(|_| (random.u16(..400), 1 + random.u64(..9) / 8)).collect();
        // The store is frozen while the calls are made. Otherwise a remembered refusal could answer a
        // call ahead of an earlier one that is still on its way.
        server.set_stalled(true);
        let mut calls: Vec<_> =
            checks.iter().map(|(key, cost)| Box::pin(store.try_acquire(*key, *cost))).collect();
        assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
        server.set_stalled(false);
        for ((key, cost), call) in checks.into_iter().zip(calls) {
            let answers = [memory.try_acquire(key, cost).await, call.await];
            let waits = answers.map(|answer| answer.err()?.retry_after());
            assert_alike(waits, &format!("round {round}"));
        }
        // Past the time for which refusals are remembered.
        clock.advance(Duration::from_micros(random.u64(100_000..1_200_000)));
    }
}

#[tokio::test]
async fn a_remembered_refusal_ends_when_a_smaller_request_passes() {
    let (server, clock) = (Backend::start(), clock());
    let limiter = shared(&server, rule(Limit::token_bucket(Rate::per_second(1)).burst(3)), &clock);
    limiter.try_acquire((), 2).await.unwrap();
    let wait = async || limiter.try_acquire((), 2).await.unwrap_err().retry_after();
    assert_eq!(wait().await, Some(Duration::from_secs(1)));
    limiter.try_acquire((), 1).await.unwrap();
    assert_eq!(wait().await, Some(Duration::from_secs(2)));
}

#[tokio::test]
async fn a_reloaded_window_counts_its_charges_under_the_new_period() {
    let (server, clock) = (Backend::start(), clock());
    let sliding = [Rate::per_day(1000), Rate::per_second(10)].map(Limit::sliding_window);
    let fixed = [Rate::new(2, Duration::from_secs(3)), Rate::per_hour(2)].map(Limit::fixed_window);
    let policy = |limit: &Limit| Policy::builder().rule(rule(limit.clone())).build().unwrap();
    for ([before, after], spent, idle, passes) in [(sliding, 12, 3, true), (fixed, 2, 5, false)] {
        let layer = RateLimitLayer::builder(policy(&before)).clock(clock.clone());
        let layer = layer.store(server.store(&clock)).build().unwrap();
        let limiter = layer.limiter("api").unwrap();
        limiter.try_acquire((), spent).await.unwrap();
        clock.advance(Duration::from_millis(1));
        layer.reload(policy(&after)).unwrap();
        clock.advance(Duration::from_secs(idle));
        assert_eq!(limiter.try_acquire((), 1).await.is_ok(), passes, "{after:?}");
    }
}

#[tokio::test]
async fn retry_times_are_true_after_any_reload() {
    let (server, clock) = (Backend::start(), clock());
    let layer = RateLimitLayer::builder(Policy::builder().build().unwrap()).clock(clock.clone());
    let layer = layer.store(server.store(&clock)).build().unwrap();
    super::reloads::retry_times_are_true_after_any_reload(&layer, |time| clock.advance(time)).await;
    assert_eq!(layer.snapshot().rules[0].store_fallbacks, 0);
}
