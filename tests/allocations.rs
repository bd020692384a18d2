//! Allocation counts. A program of its own, since the counter replaces the allocator.

use std::convert::Infallible;
use std::net::SocketAddr;

use futures_util::FutureExt;
use http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_sluice::{
    Headers, Key, Limit, Limiter, Policy, PolicyBuilder, Rate, RateLimitLayer, Rule,
};

fn several_rules() -> PolicyBuilder {
    let limit = || Limit::token_bucket(Rate::per_second(1000));
    Policy::builder()
        .rule(Rule::new("per-ip", Key::ip(), limit()))
        .rule(
            Rule::new("per-key", Key::bearer().or(Key::ip()).and(Key::route()), limit())
                .route("GET /users/{id}")
                .max_queue(9),
        )
        .rule(Rule::new("all", Key::global(), Limit::fixed_window(Rate::per_hour(1000))))
        .trusted_proxies(["10.0.0.0/8"])
}

/// Takes the short way.
fn one_bucket() -> PolicyBuilder {
    Policy::builder().rule(Rule::new(
        "per-ip",
        Key::ip(),
        Limit::token_bucket(Rate::per_hour(1000)),
    ))
}

fn per_passing_request(policy: PolicyBuilder, headers: Headers) -> u64 {
    let layer = RateLimitLayer::builder(policy.headers(headers).build().unwrap())
        .time_responses(true)
        .most_rejected(5)
        .on_event(|_| {})
        .build()
        .unwrap();
    let mut service =
        layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new()))));
    let mut pass = || {
        let request = Request::get("/users/7")
            .header("authorization", "Bearer abc")
            .header("x-forwarded-for", "192.0.2.1");
        let request = request.extension(SocketAddr::from(([10, 0, 0, 1], 1))).body(()).unwrap();
        allocation_counter::measure(|| {
            assert_eq!(service.call(request).now_or_never().unwrap().unwrap().status(), 200)
        })
        .count_total
    };
    pass();
    (0..100).map(|_| pass()).max().unwrap()
}

#[test]
fn a_passing_request_allocates_only_for_its_headers() {
    for policy in [several_rules, one_bucket] {
        assert_eq!(per_passing_request(policy(), Headers::None), 0);
        assert!(per_passing_request(policy(), Headers::Ietf) <= 4);
    }
}

#[test]
fn a_bucket_allocates_nothing_at_its_cap() {
    let limiter = Limiter::builder(
        Rule::new("a", Key::manual(), Limit::token_bucket(Rate::per_hour(1))).max_keys(1000),
    )
    .build()
    .unwrap();
    let knock_twice = |keys: std::ops::Range<u32>| {
        keys.for_each(|key| {
            assert!(
                limiter.try_acquire_sync(key, 1).is_ok()
                    && limiter.try_acquire_sync(key, 1).is_err()
            )
        })
    };
    knock_twice(0..2000);
    assert_eq!(allocation_counter::measure(|| knock_twice(2000..50_000)).count_total, 0);
}

#[test]
fn a_log_grows_with_its_entries_and_not_its_limit_or_costs() {
    let limiter = Limiter::new(Limit::sliding_log(Rate::per_hour(100_000))).unwrap();
    limiter.try_acquire_sync((), 1).unwrap();
    assert!(
        allocation_counter::measure(|| drop(limiter.try_acquire_sync((), 90_000).unwrap()))
            .bytes_total
            < 200
    );
}
