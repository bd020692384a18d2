//! The real layer, with its default settings, as a gate of the simulation.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, UNIX_EPOCH};

use axum::body::Body;
use futures_util::stream::repeat;
use http::{Request, Response, StatusCode};
use http_body::Body as _;
use tower::{Layer, Service};
use tower_sluice::{Adaptive, Key, Limit, ManualClock, Policy, RateLimitLayer, Rule};

use super::simulation::Gate;

/// A request's body, through which the simulation gives the status. It is 0 until then.
type Status = Arc<AtomicU16>;
type Limited = <RateLimitLayer as Layer<Backend>>::Service;

#[derive(Clone)]
pub struct Backend;

pub struct Reply(Status);

impl Service<Request<Status>> for Backend {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Reply;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Status>) -> Reply {
        Reply(request.into_body())
    }
}

impl Future for Reply {
    type Output = Result<Response<Body>, Infallible>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        let Ok(status) = StatusCode::from_u16(self.0.load(Relaxed)) else { return Poll::Pending };
        let mut response = Response::new(Body::from_stream(repeat(Ok::<_, Infallible>("data"))));
        *response.status_mut() = status;
        Poll::Ready(Ok(response))
    }
}

pub struct LayerGate {
    layer: RateLimitLayer,
    service: Limited,
    clock: ManualClock,
    elapsed: Duration,
}

pub struct Call {
    status: Status,
    future: Pin<Box<<Limited as Service<Request<Status>>>::Future>>,
    /// Its body is open until the call ends.
    response: Option<<Limited as Service<Request<Status>>>::Response>,
}

impl LayerGate {
    pub fn new(date: f64) -> Self {
        Self::within(Adaptive::new(), date)
    }

    pub fn within(bounds: Adaptive, date: f64) -> Self {
        let rule = Rule::new("backend", Key::global(), Limit::adaptive(bounds));
        let policy = Policy::builder().rule(rule).build().unwrap();
        let clock = ManualClock::starting_at(UNIX_EPOCH + Duration::from_secs_f64(date));
        let layer = RateLimitLayer::builder(policy).clock(clock.clone()).build().unwrap();
        Self { service: layer.layer(Backend), layer, clock, elapsed: Duration::ZERO }
    }

    fn advance_to(&mut self, now: f64) {
        let now = Duration::from_nanos((now * 1e9) as u64);
        if now > self.elapsed {
            self.clock.advance(now - self.elapsed);
            self.elapsed = now;
        }
    }
}

impl Gate for LayerGate {
    type Call = Call;

    fn admit(&mut self, now: f64) -> Option<Call> {
        self.advance_to(now);
        let (cx, status) = (&mut Context::from_waker(Waker::noop()), Status::default());
        assert!(Service::<Request<Status>>::poll_ready(&mut self.service, cx).is_ready());
        let mut future = Box::pin(self.service.call(Request::new(Arc::clone(&status))));
        // Only a refusal is answered before the simulation has given a status.
        future.as_mut().poll(cx).is_pending().then_some(Call { status, future, response: None })
    }

    fn respond(&mut self, now: f64, call: &mut Call, status: u16) {
        self.advance_to(now);
        call.status.store(status, Relaxed);
        let cx = &mut Context::from_waker(Waker::noop());
        let Poll::Ready(Ok(mut response)) = call.future.as_mut().poll(cx) else {
            panic!("the layer held a response back")
        };
        // A server asks for the first frame at once, however slowly the client then reads.
        assert!(Pin::new(response.body_mut()).poll_frame(cx).is_ready());
        call.response = Some(response);
    }

    fn end(&mut self, now: f64, call: Call) {
        self.advance_to(now);
        drop(call);
    }

    fn limit(&self) -> u64 {
        self.layer.snapshot().rules[0].adaptive_limit.unwrap()
    }
}
