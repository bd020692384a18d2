//! What an adaptive limit takes for a call's length, and when the call gives its slot back.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::body::Body;
use futures_util::stream;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::service::ResponseBody;
use tower_sluice::{Adaptive, KeptSlots, Key, Limit, ManualClock, RateLimitLayer, Rule, Ticket};

use crate::harness::*;

/// A layer of one adaptive slot, and `fixed` other ones.
fn one_slot(fixed: u64) -> RateLimitLayer {
    let adaptive = Rule::new("adaptive", Key::global(), Limit::adaptive(Adaptive::new().max(1)));
    let fixed = Rule::new("fixed", Key::global(), Limit::concurrency(fixed));
    RateLimitLayer::builder(policy([adaptive, fixed]).build().unwrap())
        .tickets(true)
        .build()
        .unwrap()
}

struct Stream {
    response: Response<ResponseBody<Body>>,
    frames: mpsc::UnboundedSender<&'static str>,
    kept: Option<KeptSlots>,
}

impl Stream {
    fn open(
        layer: &RateLimitLayer,
        request: http::request::Builder,
        head: http::response::Builder,
        keeps: bool,
    ) -> Self {
        let (frames, mut receiver) = mpsc::unbounded_channel();
        let body = stream::poll_fn(move |cx| {
            receiver.poll_recv(cx).map(|frame| frame.map(Ok::<_, Infallible>))
        });
        let parts = Arc::new(std::sync::Mutex::new((
            Some(head.body(Body::from_stream(body)).unwrap()),
            None,
        )));
        let handler = service_fn(|request: Request<()>| {
            let mut parts = parts.lock().unwrap();
            parts.1 = keeps.then(|| request.extensions().get::<Ticket>().unwrap().keep_slots());
            std::future::ready(Ok::<_, Infallible>(parts.0.take().unwrap()))
        });
        let response = now(layer.layer(handler).oneshot(request.body(()).unwrap())).unwrap();
        let kept = parts.lock().unwrap().1.take();
        Self { response, frames, kept }
    }

    fn plain(layer: &RateLimitLayer, keeps: bool) -> Self {
        Self::open(layer, get("/"), Response::builder(), keeps)
    }

    fn send_frame(&mut self) {
        self.frames.send("data").unwrap();
        assert!(now(self.response.frame()).unwrap().is_ok());
    }
}

fn status(layer: &RateLimitLayer) -> u16 {
    Stream::plain(layer, false).response.status().as_u16()
}

#[test]
fn a_stream_frees_its_adaptive_slot_with_its_first_frame_and_keeps_a_fixed_one() {
    let layer = one_slot(2);
    let mut first = Stream::plain(&layer, false);
    assert!(poll(&mut first.response.frame()).is_none());
    assert_eq!(status(&layer), 503);
    first.send_frame();
    let mut second = Stream::plain(&layer, false);
    second.send_frame();
    assert_eq!((second.response.status().as_u16(), status(&layer)), (200, 429));
    drop((first, second));
    // Neither has freed its adaptive slot twice.
    let third = Stream::plain(&layer, false);
    assert_eq!((third.response.status().as_u16(), status(&layer)), (200, 503));
}

#[test]
fn kept_slots_make_the_call_last_past_a_preamble() {
    for is_dropped_first in [false, true] {
        let layer = one_slot(9);
        let mut stream = Stream::plain(&layer, true);
        if is_dropped_first {
            stream.kept = None;
        } else {
            stream.send_frame();
        }
        assert_eq!(status(&layer), 503);
        stream.kept = None;
        stream.send_frame();
        assert_eq!(status(&layer), 200);
    }
}

#[test]
fn an_upgraded_connection_keeps_only_its_fixed_slot() {
    let layer = one_slot(1);
    let upgrade = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS);
    let kept = Stream::open(&layer, get("/"), upgrade, true).kept;
    assert_eq!(status(&layer), 429);
    drop(kept);
    assert_eq!(status(&layer), 200);
}

#[test]
fn a_grpc_stream_with_a_near_deadline_is_timed_to_its_end() {
    for (timeout, content_type, expected) in [
        ("60S", "application/grpc", 503),
        ("61S", "application/grpc", 200),
        ("1S", "text/event-stream", 200),
    ] {
        let (layer, head) = (one_slot(9), Response::builder().header("content-type", content_type));
        let mut stream =
            Stream::open(&layer, get("/").header("grpc-timeout", timeout), head, false);
        stream.send_frame();
        assert_eq!(status(&layer), expected, "{timeout}, {content_type}");
    }
}

/// A handler takes 5 ms of the only thread without awaiting, and a request comes every `gap` µs for 10 s.
/// As a server does, the runtime reads new requests only between its rounds. Returns the shares that were
/// served within a second, and refused.
async fn offer_to_blocking_handler(gap: u64) -> (f64, f64) {
    let (clock, elapsed) = (ManualClock::new(), Arc::new(AtomicU64::new(0)));
    let advance = {
        let (clock, elapsed) = (clock.clone(), Arc::clone(&elapsed));
        move |micros| {
            clock.advance(std::time::Duration::from_micros(micros));
            elapsed.fetch_add(micros, Relaxed) + micros
        }
    };
    let work = advance.clone();
    let service = super::workloads::layer(Some(super::workloads::adaptive()), clock.into()).layer(
        service_fn(move |_: Request<()>| {
            let work = work.clone();
            async move {
                Ok::<_, Infallible>(
                    Response::builder().extension(work(5_000)).body(String::new()).unwrap(),
                )
            }
        }),
    );
    let (mut calls, mut next) = (Vec::new(), 0);
    while next < 10_000_000 {
        while next <= elapsed.load(Relaxed) {
            calls.push((next, tokio::spawn(service.clone().oneshot(Request::new(())))));
            next += gap;
        }
        tokio::task::yield_now().await;
        advance(100);
    }
    let (total, mut prompt, mut refused) = (calls.len() as f64, 0.0, 0.0);
    for (arrival, call) in calls {
        match call.await.unwrap().unwrap().extensions().get::<u64>() {
            Some(end) => prompt += f64::from(end - arrival <= 1_000_000),
            None => refused += 1.0,
        }
    }
    (prompt / total, refused / total)
}

#[tokio::test]
async fn a_handler_that_never_awaits_is_protected_and_not_harmed() {
    assert_eq!(offer_to_blocking_handler(5_500).await, (1.0, 0.0));
    let (prompt, _) = offer_to_blocking_handler(2_500).await;
    assert!(prompt >= 0.4, "half is the most: {prompt}");
}

#[test]
fn one_call_that_blocks_beside_many_that_await_is_no_queue() {
    let clock = ManualClock::new();
    let layer = super::workloads::layer(Some(super::workloads::adaptive()), clock.clone().into());
    // A request blocks for the time that it names, or else awaits for ever.
    let service = layer.layer(service_fn(async |request: Request<Option<u64>>| {
        match *request.body() {
            Some(time) => clock.advance(ms(time)),
            None => std::future::pending().await,
        }
        Ok::<_, Infallible>(Response::new(String::new()))
    }));
    let call = |time| service.clone().oneshot(Request::new(time));
    let mut polls: Vec<_> = (0..20).map(|_| Box::pin(call(None))).collect();
    assert!(polls.iter_mut().all(|call| poll(call).is_none()));
    for time in [2; 100].into_iter().chain([300; 30]) {
        clock.advance(ms(20));
        assert_eq!(now(call(Some(time))).unwrap().status(), 200);
        assert!(!layer.snapshot().rules[0].adaptive_enforced);
    }
}
