use std::time::Duration;

use tower_sluice::{
    Breaker, Cost, Gauge, Key, Limit, Limiter, Plan, PlanSource, Rate, RateLimitLayer, Rule,
};

use crate::harness::*;

#[test]
fn a_bad_rule_is_an_error_that_names_it() {
    let (rate, plain) = (Rate::per_second(5), || per_ip(bucket(5)));
    for (rule, expected) in [
        (per_ip(bucket(5).burst(0)), "`burst` is 0, expected 1 to"),
        (per_ip(bucket(5).warm_up(Duration::ZERO)), "`warm_up` is 0ns"),
        (per_ip(bucket(5).warm_up(ms(1)).burst(2)), "`burst` does not go with `warm_up`"),
        (per_ip(bucket(5).initial(6)), "`initial` is 6, expected at most the burst"),
        (per_ip(bucket(5).aligned(true)), "`aligned` needs a fixed window"),
        (per_ip(bucket(2_000_000_000)), "at most 10^9 a second"),
        (
            per_ip(Limit::token_bucket(Rate::new(5, Duration::ZERO))),
            "`rate` is 5/0s, expected a period above 0",
        ),
        (per_ip(Limit::token_bucket(Rate::new(5, Duration::MAX))), "at most 10 years"),
        (
            per_ip(Limit::sliding_log(Rate::per_month(5))),
            "only a fixed window follows the calendar",
        ),
        (per_ip(Limit::sliding_log(Rate::per_day(100_001))), "at most 100000"),
        (per_ip(Limit::sliding_window(rate).cells(1001)), "`cells` is 1001, expected 1 to 1000"),
        (per_ip(Limit::fixed_window("0.5/s".parse().unwrap())), "a whole count"),
        (per_ip(Limit::leaky_bucket(rate).burst(2)), "`burst` needs a token bucket"),
        (per_ip(Limit::leaky_bucket(rate)).cost(Cost::content_length()), "set `max_cost`"),
        (per_ip(Limit::concurrency(1)).settle(true), "`settle` needs a limit with a rate"),
        (per_ip(Limit::shed(&Gauge::new("g"), 5, 5)), "`from` is 5, expected a number below `to`"),
        (per_ip(Limit::breaker(Breaker::new().failure_share(f64::NAN))), "`failure_share` is NaN"),
        (
            per_ip(Limit::breaker(Breaker::new())).max_wait(ms(1)),
            "`max_wait` does not go with a breaker",
        ),
        (plain().route("users"), r#"`route` is "users", expected [METHOD ]PATTERN"#),
        (plain().route("/users/:id"), "{name} for one segment"),
        (plain().except("/{*a}/b"), "only at the end"),
        (plain().route("/{id"), "matching braces"),
        (plain().route("ANY /a"), "the pattern alone"),
        (plain().cost(0), "`cost` is 0"),
        (plain().cost(Cost::header("a b")), r#"`cost` has "a b""#),
        (plain().max_keys(0), "`max_keys` is 0"),
        (plain().count_statuses([42]), "`count_statuses` is 42"),
        (plain().plans([("pro", Plan::unlimited())]), "`plans` needs `plan`"),
        (
            plain().plan(PlanSource::extension()).plans([("pro", Plan::rate(Rate::per_hour(9)))]),
            r#"plan "pro": `rate` is 9/h, expected the same period"#,
        ),
        (plain().prefetch(2).max_wait(ms(1)), "`prefetch` needs a plain token bucket"),
        (plain().prefetch(2).shards(2), "`shards` does not go with `prefetch`"),
        (plain().shards(6), "at most the burst"),
        (
            Rule::new("per-ip", Key::param("id"), bucket(5)).route("/a"),
            "no route of the rule has {id}",
        ),
        (
            Rule::new("per-ip", Key::manual(), bucket(5)).route("/a"),
            "`route` does not go with a manual key",
        ),
    ] {
        let message = policy([rule]).build().unwrap_err().to_string();
        assert!(
            message.starts_with(r#"rule "per-ip": "#) && message.contains(expected),
            "{message}"
        );
    }
}

#[test]
fn a_bad_policy_is_an_error() {
    for (policy, expected) in [
        (policy([once(Key::ip()), once(Key::ip())]), "an earlier rule has this name"),
        (policy([Rule::new("a\"b", Key::ip(), bucket(1))]), "letters, digits"),
        (
            policy([]).trusted_proxies(["10.0.0.0/33"]),
            r#"`trusted_proxies` is "10.0.0.0/33", expected an address or a network"#,
        ),
        (policy([]).trusted_proxies(["10.0.0.0/8"]).proxy_hops(1), "choose one"),
        (policy([]).client_ip_header("x-real-ip"), "is read only with"),
        (policy([]).ipv4_prefix(33), "1 to 32"),
        (policy([]).ipv6_prefix(0), "1 to 128"),
        (policy(vec![once(Key::ip()); 10_001]), "at most 10000"),
    ] {
        let message = policy.build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(
        Limiter::builder(once(Key::ip()))
            .build()
            .unwrap_err()
            .to_string()
            .contains("Key::manual()")
    );
}

#[test]
#[should_panic(expected = "`rate` is 1/0s, expected a period above 0")]
fn per_ip_with_an_impossible_rate_panics_with_the_message() {
    RateLimitLayer::per_ip(Rate::new(1, Duration::ZERO));
}

#[test]
fn rates_read_as_people_write_them() {
    for (text, shown) in [
        ("10 per second", "10/s"),
        (" 5 / 15 MIN ", "5/15min"),
        ("1000 Per Day", "1000/d"),
        ("0.20/s", "0.2/s"),
        ("10r/m", "10/min"),
        ("1_000/1.5h", "1000/90min"),
        ("3/Month", "3/month"),
        ("1/1h 30m", "1/90min"),
        ("1/year", "1/year"),
        ("1000/3 months", "1000/3 months"),
        ("10 per 2Mo", "10/2 months"),
        ("10/1 month", "10/month"),
    ] {
        assert_eq!(text.parse::<Rate>().unwrap().to_string(), shown);
    }
    for text in [
        "",
        "10",
        "/s",
        "10/",
        "-1/s",
        "1,000/s",
        "1e3/s",
        "10/5",
        "10/1.5 months",
        "10/-2 months",
        "10/1 year 2 months",
        "10/.5",
        "1.2.3/s",
        "99999999999999999999/s",
        "1/999999999999years",
    ] {
        assert!(text.parse::<Rate>().unwrap_err().to_string().contains("expected"), "{text}");
    }
}
