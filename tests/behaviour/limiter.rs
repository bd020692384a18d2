use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Breaker, CallError, Clock, Limit, Limiter, RateLimitLayer, Reason, Rule};

use crate::harness::*;

fn on_tokio(rule: Rule) -> Limiter {
    Limiter::builder(rule).clock(Clock::tokio()).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn try_wait_and_reserve() {
    let (limiter, started) = (on_tokio(manual(bucket(10))), Instant::now());
    limiter.try_acquire("a", 10).await.unwrap();
    assert_eq!(limiter.try_acquire("a", 2).await.unwrap_err().retry_after(), Some(ms(200)));
    assert_eq!(
        limiter.acquire_within("a", 2, ms(199)).await.unwrap_err().reason(),
        Reason::OverLimit
    );
    assert!(tokio::time::timeout(ms(100), limiter.acquire("a", 10)).await.is_err());
    tokio::spawn(limiter.acquire(String::from("a"), 3)).await.unwrap().unwrap();
    assert_eq!(started.elapsed(), ms(300));
    let reservation = limiter.reserve(b"a", 5).await.unwrap();
    assert_eq!(reservation.wait(), Some(ms(500)));
    reservation.await.unwrap();
    assert_eq!(started.elapsed(), ms(800));
}

#[tokio::test(start_paused = true)]
async fn the_layer_wraps_any_service() {
    let limiter = on_tokio(manual(bucket(10)).max_wait(ms(500)));
    let service = RateLimitLayer::for_calls(limiter, |job: &(u8, u64)| job.0, |job| job.1)
        .layer(service_fn(async |job: (u8, u64)| Ok::<_, String>(job.1)));
    let started = Instant::now();
    for job in [(1, 10), (2, 10), (1, 5)] {
        assert_eq!(service.clone().oneshot(job).await.unwrap(), job.1);
    }
    assert!(
        matches!(service.oneshot((1, 6)).await, Err(CallError::Refused(refusal)) if refusal.retry_after() == Some(ms(600)))
    );
    assert_eq!(started.elapsed(), ms(500));
}

#[test]
fn a_breaker_around_a_client_counts_its_errors() {
    let (limiter, _) = limiter(manual(Limit::breaker(Breaker::new().min_calls(2))));
    let client = RateLimitLayer::for_calls(limiter, |_| (), |_| 1)
        .layer(service_fn(async |()| Err::<(), _>("down")));
    let errors = [(); 3].map(|()| now(client.clone().oneshot(())).unwrap_err().to_string());
    assert_eq!(errors, ["down", "down", "rule manual: the breaker is open"]);
}

#[cfg(feature = "stream")]
#[tokio::test(start_paused = true)]
async fn a_paced_stream_keeps_every_item_in_order() {
    use futures_util::StreamExt;
    let started = Instant::now();
    let paced = on_tokio(manual(bucket(2))).pace(
        futures_util::stream::iter([2, 1, 9, 2]),
        |_| (),
        |cost| *cost,
    );
    let items: Vec<_> = paced
        .map(|(cost, permit)| (cost, permit.is_ok(), started.elapsed().as_millis()))
        .collect()
        .await;
    assert_eq!(items, [(2, true, 0), (1, true, 500), (9, false, 500), (2, true, 1500)]);
}
