//! What a layer adds to a bare service under ordinary policies, against tower_governor.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Barrier;
use std::task::{Context, Poll, Waker};

use axum::body::Body;
use axum::extract::ConnectInfo;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Request, Response};
use tower::{Layer, Service, service_fn};
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::{KeyExtractor, PeerIpKeyExtractor, SmartIpKeyExtractor};
use tower_governor::{GovernorError, GovernorLayer};
use tower_sluice::{Builder, Policy, PolicyReader, RateLimitLayer};

use crate::decisions::{address, token};
use crate::measure::{compare, geometric_mean, lowest, median, time_each};

const CLIENTS: usize = 1000;
/// Few enough to stay in the cache, as a request that was just parsed is.
const AT_ONCE: usize = 50;
const BATCHES: usize = 200;

/// The bucket refills so slowly that it is always partly used.
const BY_ADDRESS: &str = "[[rule]]\nname = 'per-ip'\nkey = 'ip'\nrate = '1/h'\nburst = 1_000_000\n";
const BY_TOKEN: &str = "[[rule]]\nname = 'per-token'\nkey = 'bearer'\n";
const TWENTY_RULES: &str = include_str!("../../examples/server/twenty-rules.toml");

pub trait App<B>:
    Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone + Send
{
}
impl<B, S> App<B> for S where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone + Send
{
}

pub fn bare() -> impl App<Body, Future: Send + 'static> + 'static {
    service_fn(|request| {
        drop(black_box(request));
        let mut response = Response::new(Body::from("{}"));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        ready(Ok(response))
    })
}

/// The requests that a case sends, and the status that they must get.
#[derive(Clone, Copy)]
pub struct Traffic<'a> {
    path: &'a str,
    is_proxied: bool,
    status: u16,
    threads: usize,
    batches: usize,
}

pub const DIRECT: Traffic<'_> =
    Traffic { path: "/v1/orders/42", is_proxied: false, status: 200, threads: 1, batches: BATCHES };

impl Traffic<'_> {
    pub fn request(self, client: usize) -> Request<Body> {
        let peer = if self.is_proxied { [10, 0, 0, 1].into() } else { address(client) };
        Request::get(self.path)
            .header(HOST, "api.example.com")
            .header(AUTHORIZATION, format!("Bearer {}", token(client)))
            .header("x-plan", "pro")
            .header("x-forwarded-for", address(client).to_string())
            .extension(ConnectInfo(SocketAddr::new(peer, 4711)))
            .body(Body::empty())
            .unwrap()
    }

    /// Nanoseconds a request on the slower thread. Making the requests is not timed.
    fn time<B>(self, service: &impl App<B>) -> f64 {
        let start = &Barrier::new(self.threads);
        std::thread::scope(|scope| {
            let spawn = |thread| {
                let service = service.clone();
                scope.spawn(move || self.time_thread(service, thread, start))
            };
            let others: Vec<_> = (1..self.threads).map(spawn).collect();
            let own = self.time_thread(service.clone(), 0, start);
            others.into_iter().map(|thread| thread.join().unwrap()).fold(own, f64::max)
        })
    }

    fn time_thread<B>(self, mut service: impl App<B>, thread: usize, start: &Barrier) -> f64 {
        let cx = &mut Context::from_waker(Waker::noop());
        let mut random = fastrand::Rng::with_seed(thread as u64);
        let batch = |_| {
            let mut requests: Vec<_> =
                (0..AT_ONCE).map(|_| self.request(random.usize(..CLIENTS))).collect();
            time_each(AT_ONCE, || {
                for request in requests.drain(..) {
                    assert!(service.poll_ready(cx).is_ready());
                    let Poll::Ready(Ok(response)) = pin!(service.call(request)).poll(cx) else {
                        panic!("a request had to wait")
                    };
                    assert_eq!(black_box(response).status(), self.status);
                }
            })
        };
        start.wait();
        median((0..self.batches).map(batch).collect())
    }

    fn overhead<B>(self, service: impl App<B>) -> impl FnMut() -> f64 {
        move || self.time(&service) - Self { status: 200, ..self }.time(&bare())
    }

    fn through(self, layer: Builder<Policy>) -> impl FnMut() -> f64 {
        self.overhead(layer.build().unwrap().layer(bare()))
    }
}

pub fn ours(policy: &str) -> Builder<Policy> {
    RateLimitLayer::builder(PolicyReader::new().parse(policy).unwrap())
}

#[derive(Clone)]
struct BearerToken;

impl KeyExtractor for BearerToken {
    type Key = String;

    fn extract<B>(&self, request: &Request<B>) -> Result<String, GovernorError> {
        let credentials = request.headers().get(AUTHORIZATION);
        let token = credentials.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        token.map(str::to_owned).ok_or(GovernorError::UnableToExtractKey)
    }
}

/// A tower_governor layer with our buckets' numbers. Each option changes its type, hence the macro.
macro_rules! theirs {
    ($key:expr $(, $option:ident)?) => {{
        let mut config = GovernorConfigBuilder::default();
        let mut config = config.per_second(3600).burst_size(1_000_000).key_extractor($key);
        GovernorLayer::new(config$(.$option())?.finish().unwrap())
    }};
}

/// The ratios of the nine policies, with "headers off" first and "three of twenty" last.
fn nine_policies(threads: usize, rounds: usize) -> Vec<f64> {
    let direct = Traffic { threads, ..DIRECT };
    let proxied = Traffic { is_proxied: true, ..direct };
    let mut ratios = Vec::new();
    let mut row =
        |name: &str, traffic: Traffic<'_>, policy: &str, peer: &mut dyn FnMut() -> f64| {
            let name = format!("{threads} threads, {name}");
            ratios.push(compare(&name, rounds, traffic.through(ours(policy)), peer));
        };

    let peer = &mut direct.overhead(theirs!(PeerIpKeyExtractor).layer(bare()));
    row("by address, headers off", direct, &format!("headers = 'none'\n{BY_ADDRESS}"), peer);
    let peer = &mut direct.overhead(theirs!(PeerIpKeyExtractor, use_headers).layer(bare()));
    row("by address", direct, BY_ADDRESS, peer);
    row("with an exempt route", direct, &format!("exempt = ['/healthz']\n{BY_ADDRESS}"), peer);
    let peer = &mut proxied.overhead(theirs!(SmartIpKeyExtractor, use_headers).layer(bare()));
    let trusting = format!("client_ip.trusted_proxies = ['10.0.0.0/8']\n{BY_ADDRESS}");
    row("behind a trusted proxy", proxied, &trusting, peer);

    let peer = &mut direct.overhead(theirs!(BearerToken, use_headers).layer(bare()));
    let plan =
        "rate = '1/h'\nplan = 'header:x-plan'\nplans.pro = { rate = '2/h', burst = 1_000_000 }";
    for (name, limit) in [
        ("by token, with a named plan", plan),
        ("by token, fixed window", "algorithm = 'fixed-window'\nrate = '1000000/h'"),
        ("by token, sliding window", "algorithm = 'sliding-window'\nrate = '1000000/h'"),
        ("by token, concurrency", "concurrency = 100"),
    ] {
        row(name, direct, &format!("{BY_TOKEN}{limit}"), peer);
    }

    // The peer is spared the routing: its stack has just the three limits that apply.
    let stack = (
        theirs!(SmartIpKeyExtractor),
        theirs!(BearerToken),
        theirs!(SmartIpKeyExtractor, use_headers),
    );
    row("three of twenty", proxied, TWENTY_RULES, &mut proxied.overhead(stack.layer(bare())));
    ratios
}

pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    let rounds = if is_quick { 9 } else { 21 };
    let (one, two) = (nine_policies(1, rounds), nine_policies(2, rounds));
    vec![
        ("layer_three_of_twenty", one[8]),
        ("layer_geomean", geometric_mean(&one)),
        ("layer_worst_with_headers", lowest(&one[1..])),
        ("layer_headers_off", one[0]),
        ("layer_three_of_twenty_2_threads", two[8]),
        ("layer_geomean_2_threads", geometric_mean(&two)),
    ]
}

pub fn details() {
    let watched =
        ours(BY_ADDRESS).metrics("bench").most_rejected(10).on_event(|event| _ = black_box(event));
    compare(
        "monitoring off, against all of it on",
        21,
        DIRECT.through(ours(BY_ADDRESS)),
        DIRECT.through(watched),
    );

    let routes = |count: usize| {
        let rule = |number| {
            let rule = BY_ADDRESS.replace("per-ip", &format!("r{number}"));
            format!("{rule}route = 'GET /api/v1/things{number}/{{id}}'\n")
        };
        let traffic = Traffic { path: "/api/v1/things7/42", ..DIRECT };
        traffic.through(ours(&(0..count).map(rule).collect::<String>()))
    };
    compare("10 route rules, against 1,000", 21, routes(10), routes(1000));

    let spent = ours(&BY_ADDRESS.replace("1_000_000", "1\ninitial = 0"));
    let refused = Traffic { status: 429, ..DIRECT }.through(spent);
    compare(
        "a pass, against a refusal with its body",
        9,
        DIRECT.through(ours(BY_ADDRESS)),
        refused,
    );

    // The bare service only drops the request, so nothing is taken off these times.
    let policy = format!("{BY_ADDRESS}route = '/u/{{id}}/{{*rest}}'");
    let service = ours(&policy).build().unwrap().layer(bare());
    let long_path = |path: String| {
        let service = service.clone();
        move || Traffic { path: &path, batches: 3, ..DIRECT }.time(&service)
    };
    for (name, odd) in [
        ("backslashes", format!("/u/1/%41;./{}", "a\\".repeat(30_000))),
        ("dot segments", format!("/u/1/%41;./{}{}", "a\\".repeat(12_000), "..\\".repeat(12_000))),
        ("escapes", format!("/u/1/..;//\\%2F{}", "%41".repeat(20_000))),
    ] {
        let plain = format!("/u/1/{}", "a/".repeat(30_000));
        compare(
            &format!("a plain 60 kB path, against {name}"),
            3,
            long_path(plain),
            long_path(odd),
        );
    }
}
