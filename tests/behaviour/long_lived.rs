//! One service that serves request after request, as a connection's or a client's does. `oneshot`
//! would hide whatever one call leaves behind for the next.

use std::convert::Infallible;

use http::{Request, Response};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_sluice::{CallError, Limit, RateLimitLayer, Rule};

use crate::harness::*;

fn start<S: Service<R, Error: std::fmt::Debug>, R>(
    service: &mut S,
    request: R,
) -> std::pin::Pin<Box<S::Future>> {
    Box::pin(now(service.ready()).unwrap().call(request))
}

#[test]
fn a_layer_passes_waits_refuses_and_follows_reloads() {
    let app = App::new([per_ip(bucket(1)).max_queue(1)]);
    let inner =
        service_fn(async |_: Request<()>| Ok::<_, Infallible>(Response::new("a".to_owned())));
    let mut service = app.layer.layer(inner);
    let mut call = || start(&mut service, get("/").body(()).unwrap());
    let status = |answer: Result<Answer, Infallible>| answer.unwrap().status().as_u16();
    for _ in 0..3 {
        assert_eq!(status(now(call())), 200);
        let (mut waiter, third) = (call(), call());
        assert_eq!((poll(&mut waiter).map(status), status(now(third))), (None, 429));
        app.clock.advance(ms(1000));
        assert_eq!(status(now(waiter)), 200);
        app.clock.advance(ms(60_000));
    }
    app.layer.reload(policy([per_ip(Limit::concurrency(1))]).build().unwrap()).unwrap();
    for _ in 0..3 {
        let held = now(call());
        assert_eq!((status(now(call())), status(held)), (429, 200));
    }
    assert_eq!(app.layer.snapshot().in_progress, 0);
}

#[test]
fn for_calls_passes_waits_refuses_and_frees_its_slots() {
    let worker = |rule: Rule| {
        let (limiter, clock) = limiter(rule.max_queue(1));
        let layer = RateLimitLayer::for_calls(limiter, |_| (), |_| 1);
        (layer.layer(service_fn(async |job: u8| Ok::<_, Infallible>(job))), clock)
    };
    for limit in [bucket(1), Limit::concurrency(1)] {
        let (mut service, clock) = worker(manual(limit));
        for _ in 0..3 {
            let [first, mut waiter, third] = [1, 2, 3].map(|job| start(&mut service, job));
            assert!(poll(&mut waiter).is_none());
            assert!(matches!(now(third), Err(CallError::Refused(_))));
            assert_eq!(now(first).unwrap(), 1);
            clock.advance(ms(1000));
            assert_eq!(now(waiter).unwrap(), 2);
            clock.advance(ms(60_000));
        }
    }
}

#[cfg(feature = "retry")]
#[tokio::test(start_paused = true)]
async fn each_request_has_the_retry_policy_s_whole_time_and_attempts() {
    let tries = std::sync::atomic::AtomicU32::new(0);
    let server = service_fn(async |_: Request<()>| {
        tries.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Response::builder().status(429).header("retry-after", "12").body(())
    });
    let mut client = tower::retry::Retry::new(tower_sluice::RetryPolicy::new(), server);
    for _ in 0..3 {
        client.ready().await.unwrap().call(Request::new(())).await.unwrap();
        assert_eq!(tries.swap(0, std::sync::atomic::Ordering::Relaxed), 3);
        tokio::time::advance(ms(31_000)).await;
    }
}
