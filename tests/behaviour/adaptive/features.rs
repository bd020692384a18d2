//! The adaptive limit with the crate's other features, on tokio's paused clock.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Adaptive, Breaker, Key, Limit, Limiter, RateLimitLayer, Rule, Snapshot};

use super::workloads::{on_virtual_time, repeatable_clock};
use crate::harness::*;

/// Workers that take 50 ms for each request, behind a queue with no bound.
#[derive(Clone)]
struct Pool(Arc<Semaphore>);

impl Pool {
    fn of(workers: usize) -> Self {
        Self(Arc::new(Semaphore::new(workers)))
    }

    async fn work(&self) {
        let _worker = self.0.acquire().await.unwrap();
        sleep(ms(50)).await;
    }

    async fn serves(&self, layer: &RateLimitLayer, path: &str) -> bool {
        let pool = self.clone();
        let service = layer.layer(service_fn(move |_: Request<()>| {
            let pool = pool.clone();
            async move {
                pool.work().await;
                Ok::<_, Infallible>(Response::new(String::new()))
            }
        }));
        service.oneshot(get(path).body(()).unwrap()).await.unwrap().status().is_success()
    }
}

fn adaptive(key: Key) -> Rule {
    Rule::new("backend", key, Limit::adaptive(Adaptive::new()))
}

async fn layer_of(rule: Rule) -> RateLimitLayer {
    RateLimitLayer::builder(policy([rule]).build().unwrap())
        .clock(repeatable_clock().await)
        .build()
        .unwrap()
}

async fn limiter_of(bounds: Adaptive) -> Limiter {
    let rule = Rule::new("backend", Key::manual(), Limit::adaptive(bounds));
    Limiter::builder(rule).clock(repeatable_clock().await).build().unwrap()
}

/// Two hundred clients call for 20 s, and pause after a refusal. Returns the median of the limit over
/// the second half, so that a short search does not sway it.
async fn flood(call: impl AsyncFn(usize) -> bool, snapshot: impl Fn() -> Snapshot) -> u64 {
    flood_for(ms(20_000), call, snapshot).await
}

/// Like [`flood`], with the median over the last 10 s of `length`.
async fn flood_for(
    length: Duration,
    call: impl AsyncFn(usize) -> bool,
    snapshot: impl Fn() -> Snapshot,
) -> u64 {
    let call = &call;
    let client = |number: usize| async move {
        sleep(ms(number as u64)).await;
        loop {
            if !call(number).await {
                sleep(ms(101)).await;
            }
        }
    };
    let watch = async {
        sleep(length - ms(10_000)).await;
        let mut limits = Vec::new();
        for _ in 0..100 {
            sleep(ms(100)).await;
            limits.push(snapshot().rules[0].adaptive_limit.unwrap());
        }
        limits.sort_unstable();
        limits[50]
    };
    tokio::join!(timeout(length, join_all((0..200).map(client))), watch).1
}

/// The limit that suits `workers`: those, and a queue of up to half as many.
#[track_caller]
fn assert_suits(limit: u64, workers: u64) {
    assert!((workers..=workers * 3 / 2).contains(&limit), "{limit} for {workers} workers");
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_shows_what_was_learnt() {
    let (layer, pool) = (layer_of(adaptive(Key::global())).await, Pool::of(8));
    assert_eq!(layer.snapshot().rules[0].unloaded_latency, None);
    assert_suits(flood(async |_| pool.serves(&layer, "/").await, || layer.snapshot()).await, 8);
    let latency = layer.snapshot().rules[0].unloaded_latency.unwrap();
    assert!((ms(49)..ms(55)).contains(&latency), "{latency:?}");
}

#[tokio::test(start_paused = true)]
async fn each_key_learns_its_own_limit_and_other_routes_are_left_alone() {
    let layer = layer_of(adaptive(Key::route()).route("/small").route("/large")).await;
    let (small, large, other) = (Pool::of(2), Pool::of(6), Pool::of(1));
    let call = async |client: usize| match client % 20 {
        0..6 => small.serves(&layer, "/small").await,
        6..19 => large.serves(&layer, "/large").await,
        _ => other.serves(&layer, "/other").await || panic!("no rule covers this route"),
    };
    // The two keys' first searches last until about 13 s.
    assert_suits(flood_for(ms(30_000), call, || layer.snapshot()).await, 8);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_and_their_wait_is_not_the_services_latency() {
    let (layer, pool) = (layer_of(adaptive(Key::global()).max_wait(ms(5000))).await, Pool::of(8));
    assert_suits(flood(async |_| pool.serves(&layer, "/").await, || layer.snapshot()).await, 8);
    let rule = &layer.snapshot().rules[0];
    // The workers can serve 3,200 requests in the time.
    assert!(
        rule.rejected == 0 && rule.delayed > 2000 && rule.passed + rule.delayed > 2900,
        "{rule:?}"
    );
    assert!(rule.unloaded_latency.unwrap() < ms(55), "{rule:?}");
}

#[tokio::test(start_paused = true)]
async fn a_shadow_rule_counts_what_it_would_refuse_and_refuses_nobody() {
    let (layer, pool) = (layer_of(adaptive(Key::global()).shadow(true)).await, Pool::of(8));
    let call = async |_| pool.serves(&layer, "/").await || panic!("a shadow rule refused");
    flood(call, || layer.snapshot()).await;
    assert!(layer.snapshot().rules[0].rejected > 0);
}

#[test]
fn the_snapshot_and_the_log_tell_when_the_limit_is_enforced_and_why() {
    let log = logged(|| {
        on_virtual_time(async |_| {
            let (layer, pool) = (layer_of(adaptive(Key::global())).await, Pool::of(8));
            let state = || {
                let rule = &layer.snapshot().rules[0];
                (rule.adaptive_enforced, rule.adaptive_limit == Some(1_000_000))
            };
            assert!(pool.serves(&layer, "/").await);
            assert_eq!(state(), (false, true));
            flood(async |_| pool.serves(&layer, "/").await, || layer.snapshot()).await;
            assert_eq!(state(), (true, false));
            // No request is needed to tell that the overload is over.
            sleep(ms(2000)).await;
            assert!(!state().0);
            assert!(pool.serves(&layer, "/").await);
            assert_eq!(state(), (false, true));
        })
    });
    let lines: Vec<_> = log.lines().filter(|line| !line.contains("DEBUG")).collect();
    assert!(lines.len() == 2 && lines[1].contains("no longer enforced"), "{lines:#?}");
    assert!(
        lines[0].contains("enforcing the adaptive limit: latency rose from")
            && lines[0].contains("backend"),
        "{lines:#?}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_initial_limit_holds_until_it_is_measured_and_min_holds_for_good() {
    let layer_with =
        |bounds| layer_of(Rule::new("backend", Key::global(), Limit::adaptive(bounds)));
    let (layer, roomy) = (layer_with(Adaptive::new().initial(5)).await, Pool::of(1000));
    let answers = join_all((0..30).map(|_| roomy.serves(&layer, "/"))).await;
    assert_eq!(answers.into_iter().filter(|&is_served| is_served).count(), 5);
    assert!(layer.snapshot().rules[0].adaptive_enforced);
    assert_eq!(
        flood(async |_| roomy.serves(&layer, "/").await, || layer.snapshot()).await,
        1_000_000
    );

    for (bounds, suits) in
        [(Adaptive::new().initial(100), 8..=12), (Adaptive::new().min(30), 30..=30)]
    {
        let (layer, pool) = (layer_with(bounds).await, Pool::of(8));
        let limit = flood(async |_| pool.serves(&layer, "/").await, || layer.snapshot()).await;
        assert!(suits.contains(&limit), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_what_was_learnt_within_the_new_bounds() {
    let (layer, pool) = (layer_of(adaptive(Key::global())).await, Pool::of(8));
    flood(async |_| pool.serves(&layer, "/").await, || layer.snapshot()).await;
    let learnt = || {
        let rule = &layer.snapshot().rules[0];
        (rule.adaptive_limit.unwrap(), rule.unloaded_latency.unwrap())
    };
    let admitted_under = async |bounds| {
        let rule = Rule::new("backend", Key::global(), Limit::adaptive(bounds));
        layer.reload(policy([rule]).build().unwrap()).unwrap();
        let answers = join_all((0..30).map(|_| pool.serves(&layer, "/"))).await;
        answers.into_iter().filter(|&is_served| is_served).count()
    };
    // A search or a climb may be under way, which moves the limit between 4 and 24.
    assert!((4..=24).contains(&admitted_under(Adaptive::new().initial(500)).await));
    assert!(learnt().1 < ms(55));
    assert_eq!(admitted_under(Adaptive::new().max(3)).await, 3);
    assert!(learnt().0 == 3 && learnt().1 < ms(55));
}

#[tokio::test(start_paused = true)]
async fn a_limiter_learns_from_how_long_its_permits_are_held() {
    let (limiter, pool) = (limiter_of(Adaptive::new()).await, Pool::of(8));
    let call = async |_| {
        let _permit = limiter.acquire((), 1).await.unwrap();
        pool.work().await;
        true
    };
    assert_suits(flood(call, || limiter.snapshot()).await, 8);
}

#[tokio::test(start_paused = true)]
async fn a_permit_can_report_that_the_service_turned_the_call_away() {
    let (limiter, pool) = (limiter_of(Adaptive::new()).await, Pool::of(8));
    let call = async |_| {
        let Ok(permit) = limiter.try_acquire_sync((), 1) else { return false };
        if pool.0.available_permits() == 0 {
            permit.overloaded();
            return false;
        }
        pool.work().await;
        true
    };
    let limit = flood(call, || limiter.snapshot()).await;
    assert!((6..=9).contains(&limit), "{limit}");
}

#[tokio::test(start_paused = true)]
async fn outbound_calls_are_limited_too() {
    let (limiter, pool) = (limiter_of(Adaptive::new()).await, Pool::of(8));
    let client = RateLimitLayer::for_calls(limiter.clone(), |_: &()| (), |_| 1).layer(service_fn(
        |()| async {
            pool.work().await;
            Ok::<_, Infallible>(())
        },
    ));
    let call = async |_| client.clone().oneshot(()).await.is_ok();
    assert_suits(flood(call, || limiter.snapshot()).await, 8);
}

#[tokio::test(start_paused = true)]
async fn an_outer_timeout_lowers_the_limit_where_nothing_finishes_in_time() {
    let (layer, pool) = (layer_of(adaptive(Key::global())).await, Pool::of(0));
    let patience = Duration::from_millis(300);
    let call = async |_| timeout(patience, pool.serves(&layer, "/")).await.unwrap_or(false);
    assert_eq!(flood(call, || layer.snapshot()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_a_shadow_rule_would_delay_is_timed_from_its_admission() {
    let slots = Limit::adaptive(Adaptive::new().max(2));
    let shadow = Rule::new("shadow", Key::global(), slots).shadow(true).max_wait(ms(200));
    let breaker =
        Rule::new("breaker", Key::global(), Limit::breaker(Breaker::new().slow_call(ms(5000))));
    let layer = RateLimitLayer::builder(policy([shadow, breaker]).build().unwrap())
        .clock(repeatable_clock().await)
        .build()
        .unwrap();
    sleep(ms(60_000)).await;
    let pool = Pool::of(100);
    for _ in 0..3 {
        assert_eq!(join_all((0..50).map(|_| pool.serves(&layer, "/"))).await, [true; 50]);
    }
}

#[tokio::test(start_paused = true)]
async fn try_acquire_answers_at_once_after_a_long_call() {
    let limiter = limiter_of(Adaptive::new()).await;
    let permit = limiter.try_acquire_sync((), 1).unwrap();
    sleep(ms(100)).await;
    permit.succeed();
    assert!(now(limiter.try_acquire((), 1)).is_ok());
}

#[tokio::test(start_paused = true)]
async fn an_initial_limit_counts_as_enforced_only_around_the_requests_that_it_holds_up() {
    let limiter = limiter_of(Adaptive::new().initial(1)).await;
    let is_enforced = || limiter.snapshot().rules[0].adaptive_enforced;
    let permit = limiter.try_acquire_sync((), 1).unwrap();
    assert!(!is_enforced());
    assert!(limiter.try_acquire_sync((), 1).is_err() && is_enforced());
    permit.succeed();
    sleep(ms(60_000)).await;
    assert!(!is_enforced());
}

#[tokio::test(start_paused = true)]
async fn a_block_is_not_taken_for_a_full_initial_limit() {
    let limiter = limiter_of(Adaptive::new().initial(5)).await;
    limiter.block((), ms(5000)).await.unwrap();
    assert!(limiter.try_acquire_sync((), 1).is_err());
    assert!(!limiter.snapshot().rules[0].adaptive_enforced);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_out_a_block_raise_an_initial_limit() {
    let limiter = limiter_of(Adaptive::new().initial(5)).await;
    limiter.block((), ms(1000)).await.unwrap();
    let start = tokio::time::Instant::now();
    join_all((0..500).map(async |_| {
        let _permit = limiter.acquire((), 1).await.unwrap();
        sleep(ms(100)).await;
    }))
    .await;
    // Five at a time would take 11 s.
    assert!(start.elapsed() < ms(5000), "{:?}", start.elapsed());
}
