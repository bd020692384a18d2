//! Allocation counts. A program of its own, since the counter replaces the allocator.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_sluice::{
    Headers, Key, Limit, Limiter, ManualClock, Plan, Policy, PolicyBuilder, Rate, RateLimitLayer,
    Rule,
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

/// The bytes that `work` leaves allocated.
fn bytes_kept(work: impl FnOnce()) -> i64 {
    allocation_counter::measure(work).bytes_current
}

fn limiter(limit: Limit, max_keys: usize, clock: &ManualClock) -> Limiter {
    let rule = Rule::new("a", Key::manual(), limit).max_keys(max_keys);
    Limiter::builder(rule).clock(clock.clone()).build().unwrap()
}

fn once_each(limiter: &Limiter, keys: std::ops::Range<u32>) {
    keys.for_each(|key| drop(limiter.try_acquire_sync(key, 1).unwrap()));
}

#[test]
fn an_unused_rule_takes_little_memory() {
    let mut layer = None;
    let bytes = bytes_kept(|| {
        let rule = |number| {
            let limit = Limit::token_bucket(Rate::per_second(9));
            Rule::new(format!("r{number}"), Key::ip(), limit).route(format!("/r{number}"))
        };
        let policy = (0..1000).map(rule).fold(Policy::builder(), PolicyBuilder::rule);
        layer = Some(RateLimitLayer::new(policy.build().unwrap()));
    });
    assert!(bytes < 1000 * 4000, "{bytes}");
}

#[test]
fn reloads_and_dropped_limiters_leave_nothing_behind() {
    let layer = RateLimitLayer::per_ip(Rate::per_second(1));
    let churn = |numbers: std::ops::Range<u64>| {
        for number in numbers {
            let rule = Rule::new(
                format!("r{number}"),
                Key::manual(),
                Limit::token_bucket(Rate::per_second(number)),
            );
            once_each(&Limiter::builder(rule.clone()).build().unwrap(), 0..1);
            layer.reload(Policy::builder().rule(rule).build().unwrap()).unwrap();
            once_each(&layer.limiter(&format!("r{number}")).unwrap(), 0..1);
        }
    };
    churn(1000..1010);
    assert_eq!(bytes_kept(|| churn(1010..2000)), 0);
}

#[test]
fn a_key_takes_no_more_under_a_plan_and_a_raised_cap_grows_in_step() {
    let bucket = Limit::token_bucket(Rate::per_hour(9));
    let rule = |cap| Rule::new("a", Key::manual(), bucket.clone()).max_keys(cap);
    let policy = |cap| Policy::builder().rule(rule(cap)).build().unwrap();
    let layer = RateLimitLayer::new(policy(50_000));
    let limiter = layer.limiter("a").unwrap().with_plan(Plan::rate(Rate::per_hour(99)));
    let at_cap = bytes_kept(|| once_each(&limiter, 0..50_000));
    layer.reload(policy(55_000)).unwrap();
    let more = bytes_kept(|| once_each(&limiter, 50_000..55_000));
    assert!(at_cap < 50_000 * 40 && more < at_cap * 6 / 10, "{at_cap}, and then {more}");
}

#[test]
fn the_traffic_of_one_known_key_reclaims_a_flood() {
    let rate = Rate::per_hour(100_000);
    for (limit, share_freed) in [(Limit::sliding_log(rate), 0.5), (Limit::token_bucket(rate), 0.0)]
    {
        let clock = ManualClock::new();
        let limiter = limiter(limit, 1_000_000, &clock);
        let flood = bytes_kept(|| {
            once_each(&limiter, 0..50_000);
            clock.advance(Duration::from_secs(1));
            once_each(&limiter, 0..50_000);
        });
        clock.advance(Duration::from_secs(3 * 86_400));
        let freed = -bytes_kept(|| {
            (0..500).for_each(|_| {
                clock.advance(Duration::from_millis(100));
                once_each(&limiter, 0..1);
            })
        });
        let rule = &limiter.snapshot().rules[0];
        assert_eq!((rule.keys, rule.keys_forgotten), (1, 0));
        assert!(freed as f64 >= share_freed * flood as f64, "{freed} of {flood}");
    }
}

#[test]
fn logs_stay_within_the_stated_bound_and_within_their_limit() {
    const KEYS: u32 = 2000;
    let clock = ManualClock::new();
    let limiter = limiter(Limit::sliding_log(Rate::per_hour(800)), KEYS as usize, &clock);
    let bytes = bytes_kept(|| {
        for _ in 0..800 {
            once_each(&limiter, 0..KEYS);
            clock.advance(Duration::from_secs(1));
        }
    });
    // Exact logs would take 26 MB.
    assert!(bytes < 16_000_000 + 512 * i64::from(KEYS), "{bytes}");
    let refusal = limiter.try_acquire_sync(0, 1).unwrap_err();
    assert_eq!(refusal.retry_after(), Some(Duration::from_secs(3600 - 800)));
    // The newest charges have been rounded up to a tenth of the period.
    let refusal = limiter.try_acquire_sync(0, 800).unwrap_err();
    assert_eq!(refusal.retry_after(), Some(Duration::from_secs(3600 + 1080 - 800)));
}

#[test]
fn a_flood_of_tenants_takes_bounded_memory() {
    use tower_sluice::{Key, Limit, Limiter, Rate, Rule};
    let shared = |limit| Rule::new("fair", Key::global(), limit).fair_by(Key::manual());
    let slow_bucket = Limit::token_bucket(Rate::per_day(1)).burst(1_000_000_000);
    for rule in [shared(Limit::concurrency(1)).max_queue(1), shared(slow_bucket)] {
        let limiter = Limiter::builder(rule).build().unwrap();
        let flood =
            || (0..300_000).for_each(|tenant| drop(limiter.try_acquire_sync(tenant, 1).unwrap()));
        let taken = allocation_counter::measure(flood).bytes_max;
        assert!(taken < 60_000_000, "{taken}");
        let taken_again = allocation_counter::measure(|| {
            (300_000..400_000).for_each(|tenant| drop(limiter.try_acquire_sync(tenant, 1)))
        });
        assert!(taken_again.bytes_current < taken as i64 / 4, "{taken_again:?}");
    }
}
