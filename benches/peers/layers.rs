//! What a layer adds to a bare service, against tower_governor.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use axum::body::Body;
use axum::extract::ConnectInfo;
use http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_sluice::{Builder, Headers, Key, Limit, Policy, Rate, RateLimitLayer, Rule};

use crate::decisions::address;
use crate::measure::{compare, median, time_each};

/// Few enough to stay in the cache, as a request that was just parsed is.
const AT_ONCE: usize = 100;
const BATCHES: usize = 300;

fn bare() -> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible> + Clone {
    service_fn(|request| {
        drop(black_box(request));
        ready(Ok(Response::new(Body::empty())))
    })
}

/// Requests from 1,000 addresses. Making them is not timed.
fn per_request<B>(
    service: &mut impl Service<Request<Body>, Response = Response<B>, Error = Infallible>,
    status: u16,
    path: &'static str,
) -> f64 {
    let cx = &mut Context::from_waker(Waker::noop());
    let request = |number: usize| {
        Request::get(path)
            .extension(ConnectInfo(SocketAddr::new(address(number % 1000), 1)))
            .body(Body::empty())
            .unwrap()
    };
    let batch = |batch: usize| {
        let mut requests: Vec<_> = (batch * AT_ONCE..).take(AT_ONCE).map(request).collect();
        time_each(AT_ONCE, || {
            for request in requests.drain(..) {
                assert!(service.poll_ready(cx).is_ready());
                let Poll::Ready(Ok(response)) = pin!(service.call(request)).poll(cx) else {
                    panic!("a request had to wait")
                };
                assert_eq!(black_box(response).status(), status);
            }
        })
    };
    median((0..BATCHES).map(batch).collect())
}

fn overhead<B>(
    mut service: impl Service<Request<Body>, Response = Response<B>, Error = Infallible>,
    status: u16,
    path: &'static str,
) -> impl FnMut() -> f64 {
    move || per_request(&mut service, status, path) - per_request(&mut bare(), 200, path)
}

fn rule(name: &str) -> Rule {
    Rule::new(name, Key::ip(), Limit::token_bucket(Rate::per_second(1_000_000_000)))
}

fn ours(headers: Headers) -> Builder<Policy> {
    RateLimitLayer::builder(
        Policy::builder().rule(rule("per-ip")).headers(headers).build().unwrap(),
    )
}

fn passing(layer: Builder<Policy>) -> impl FnMut() -> f64 {
    overhead(layer.build().unwrap().layer(bare()), 200, "/")
}

pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    let rounds = if is_quick { 15 } else { 41 };
    let mut config = GovernorConfigBuilder::default();
    config.per_nanosecond(1).burst_size(1_000_000_000);
    let plain = GovernorLayer::new(config.finish().unwrap()).layer(bare());
    let with_headers = GovernorLayer::new(config.use_headers().finish().unwrap()).layer(bare());
    vec![
        (
            "layer_pass",
            compare("no headers", rounds, passing(ours(Headers::None)), overhead(plain, 200, "/")),
        ),
        (
            "layer_headers",
            compare(
                "with headers",
                rounds,
                passing(ours(Headers::Ietf)),
                overhead(with_headers, 200, "/"),
            ),
        ),
    ]
}

pub fn details() {
    // So slow that no bucket is ever full, and each response's `RateLimit` field is written anew.
    let limit = Limit::token_bucket(Rate::per_hour(1)).burst(1_000_000);
    let policy = Policy::builder().rule(Rule::new("per-ip", Key::ip(), limit)).build().unwrap();
    let mut config = GovernorConfigBuilder::default();
    let config = config.per_second(3600).burst_size(1_000_000).use_headers().finish().unwrap();
    compare(
        "with headers, on partly used buckets",
        21,
        passing(RateLimitLayer::builder(policy)),
        overhead(GovernorLayer::new(config).layer(bare()), 200, "/"),
    );

    let watched = ours(Headers::None)
        .metrics("bench")
        .most_rejected(10)
        .on_event(|event| _ = black_box(event));
    compare(
        "monitoring off, against all of it on",
        21,
        passing(ours(Headers::None)),
        passing(watched),
    );

    let routes = |count: usize| {
        let rules = (0..count).map(|number| {
            rule(&format!("r{number}")).route(format!("GET /api/v1/things{number}/{{id}}"))
        });
        let layer = RateLimitLayer::new(
            rules
                .fold(Policy::builder(), |policy, rule| policy.rule(rule))
                .headers(Headers::None)
                .build()
                .unwrap(),
        );
        let mut measure = overhead(layer.layer(bare()), 200, "/api/v1/things7/42");
        measure();
        assert!(layer.snapshot().rule("r7").unwrap().passed > 0);
        measure
    };
    compare("10 route rules, against 1,000", 21, routes(10), routes(1000));

    let layer = RateLimitLayer::per_ip(Rate::per_day(1));
    (0..1000).for_each(|number| {
        drop(layer.limiter("per-ip").unwrap().try_acquire_sync(address(number), 1).unwrap())
    });
    let mut refused = overhead(layer.layer(bare()), 429, "/");
    println!(
        "{:<46} {:>9.1} ns",
        "a refusal, with its headers and body",
        median((0..9).map(|_| refused()).collect())
    );
}
