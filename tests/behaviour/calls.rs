//! What `for_calls` makes of the inner service's errors.

use std::error::Error;
use std::io;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{Breaker, CallError, Limit, Limiter, RateLimitLayer, Refusal};

use crate::harness::*;

fn limited<R>(limiter: &Limiter) -> RateLimitLayer<tower_sluice::service::Calls<R>> {
    RateLimitLayer::for_calls(limiter.clone(), |_| (), |_| 1)
}

fn breaker() -> Limiter {
    Limiter::new(Limit::breaker(Breaker::new().min_calls(1))).unwrap()
}

fn failures_and_open_breakers(limiter: &Limiter) -> (u64, usize) {
    (limiter.snapshot().failures, limiter.snapshot().rules[0].open_breakers)
}

#[test]
fn the_source_is_the_refusal_or_the_inner_error() {
    let refusal = Limiter::new(bucket(0)).unwrap().try_acquire_sync((), 1).unwrap_err();
    assert!(CallError::<String>::Refused(refusal).source().unwrap().is::<Refusal>());
    let broken = || io::Error::other("broken");
    assert!(CallError::Inner(broken()).source().unwrap().is::<io::Error>());
    assert!(CallError::<BoxError>::Inner(broken().into()).source().unwrap().is::<io::Error>());
    let nested = CallError::Inner(CallError::Inner(broken()));
    assert!(nested.source().unwrap().source().unwrap().is::<io::Error>());
}

#[test]
fn a_panic_is_a_failure_however_late_the_future_is_dropped() {
    let outer = breaker();
    let panics = service_fn(async |()| -> Result<(), io::Error> { panic!("on purpose") });
    let mut call =
        Box::pin(AssertUnwindSafe(limited(&outer).layer(panics).oneshot(())).catch_unwind());
    assert!(poll(&mut call).unwrap().is_err());
    assert_eq!(failures_and_open_breakers(&outer), (1, 1));
}

#[test]
fn a_refusal_further_in_is_no_failure() {
    let (outer, spent) = (breaker(), Limiter::new(bucket(0)).unwrap());
    let inner = limited(&spent).layer(service_fn(async |()| Ok::<_, io::Error>(())));
    assert!(now(limited(&outer).layer(inner.clone()).oneshot(())).is_err());
    assert!(now(limited(&outer).layer(inner.map_err(|_| "hidden")).oneshot(())).is_err());
    let handler = service_fn(async |()| spent.acquire((), 1).await);
    assert!(now(limited(&outer).layer(handler).oneshot(())).is_err());
    assert_eq!(failures_and_open_breakers(&outer), (0, 0));

    let fails = service_fn(async |()| Err::<(), _>("broken"));
    assert!(now(limited(&outer).layer(fails).oneshot(())).is_err());
    assert_eq!(failures_and_open_breakers(&outer), (1, 1));
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn a_tonic_client_sees_each_error_s_own_code() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    // The port is ours, and nothing listens on it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = format!("http://{}", socket.local_addr().unwrap());
    let channel = tonic::transport::Channel::from_shared(endpoint).unwrap().connect_lazy();
    let (limiter, _clock) = limiter(manual(bucket(1)).max_wait(ms(0)));
    let mut client = HealthClient::new(limited(&limiter).layer(channel));
    for code in [tonic::Code::Unavailable, tonic::Code::ResourceExhausted] {
        let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
        assert_eq!(status.code(), code, "{status}");
    }
}

#[test]
fn a_call_that_was_already_slow_when_its_caller_left_is_a_failure() {
    use tower_sluice::{Breaker, Key, Limit, Reason, Rule};
    let breaker = || Limit::breaker(Breaker::new().min_calls(4).slow_call(ms(1000)));
    for (patience, opens) in [(5000, true), (500, false)] {
        let (app, (limiter, clock)) =
            (App::new([Rule::new("b", Key::global(), breaker())]), limiter(manual(breaker())));
        for _ in 0..4 {
            let unanswered = (app.call(get("/")), limiter.try_acquire_sync((), 1).unwrap());
            app.clock.advance(ms(patience));
            clock.advance(ms(patience));
            drop(unanswered);
        }
        assert_eq!(app.status(get("/")), if opens { 503 } else { 200 });
        let refusal = limiter.try_acquire_sync((), 1).err();
        assert_eq!(refusal.map(|refusal| refusal.reason()), opens.then_some(Reason::BreakerOpen));
    }
}
