//! Usage, plans for single rules, and anchors.

use std::time::{Duration, SystemTime};

use tower_sluice::{
    Anchor, Breaker, Key, Limit, Limiter, ManualClock, Plan, PlanSource, Rate, RateLimitLayer,
    Reason, Refusal, Rule, Store, Ticket, Usage,
};

use crate::harness::*;

/// Limit, used, remaining, and the milliseconds until it is whole.
fn numbers(usage: Usage) -> (Option<u64>, u64, u64, u128) {
    (usage.limit(), usage.used(), usage.remaining(), usage.reset_after().as_millis())
}

fn planned(name: &str, limit: Limit) -> Rule {
    Rule::new(name, Key::ip(), limit).plan(PlanSource::extension())
}

fn app_at(date: &str, rule: Rule) -> App {
    let clock = ManualClock::starting_at(
        SystemTime::UNIX_EPOCH
            + Duration::from_secs(
                date.parse::<jiff::Timestamp>().unwrap().as_second().cast_unsigned(),
            ),
    );
    App { layer: App::with(policy([rule]), |layer| layer.clock(clock.clone())).layer, clock }
}

fn anchor(text: &str) -> Anchor {
    text.parse().unwrap()
}

#[test]
fn usage_tells_what_is_used_and_when_it_is_whole_again() {
    let rate = Rate::per_second(10);
    for (limit, after_four, after_settling) in [
        (Limit::token_bucket(rate), (Some(10), 3, 7, 300), (Some(10), 14, 0, 1400)),
        (
            Limit::token_bucket(Rate::per_second(3)).burst(9),
            (Some(9), 4, 5, 1233),
            (Some(9), 15, 0, 4900),
        ),
        (Limit::fixed_window(rate), (Some(10), 4, 6, 900), (Some(10), 15, 0, 900)),
        (Limit::sliding_log(rate), (Some(10), 4, 6, 900), (Some(10), 15, 0, 1000)),
    ] {
        let (limiter, clock) = limiter(manual(limit).settle(true));
        let usage = || numbers(now(limiter.usage(())).unwrap());
        assert_eq!(usage(), (after_four.0, 0, after_four.0.unwrap(), 0));
        let permit = limiter.try_acquire_sync((), 4).unwrap();
        clock.advance(ms(100));
        assert_eq!(usage(), (after_four.0, 0, after_four.2, after_four.3));
        assert_eq!(now(limiter.usage(())).unwrap().held(), after_four.1);
        permit.settle(15);
        assert_eq!(usage(), after_settling);
        let refusal = limiter.try_acquire_sync((), 1).unwrap_err();
        assert_eq!(numbers(refusal.usage("manual").unwrap()), after_settling);
    }
}

#[test]
fn unlimited_is_no_number() {
    let (limiter, _clock) = limiter(manual(bucket(1)));
    let usage = now(limiter.with_plan(Plan::unlimited()).usage(())).unwrap();
    assert_eq!(usage.limit(), None);
    assert!(!format!("{usage:?}").contains("18446"));
}

#[test]
fn tickets_refusals_and_the_hook_tell_every_rule_s_usage() {
    let rules = [
        planned("requests", bucket(2)),
        planned("tokens", Limit::fixed_window(Rate::per_minute(100))).cost(30).settle(true),
        planned("trial", bucket(1)).shadow(true),
    ];
    let app = App::with(policy(rules).exempt("/healthz"), |layer| {
        layer.usage_headers(|rules, headers| {
            let text: Vec<_> =
                rules.iter().map(|(rule, usage)| format!("{rule}={}", usage.remaining())).collect();
            headers.insert("x-left", text.join(" ").parse().unwrap());
        })
    });
    let first = app.answer(get("/"));
    assert_eq!(header(&first, "x-left"), "requests=1 tokens=70");
    let ticket = first.extensions().get::<Ticket>().unwrap();
    assert_eq!(ticket.usage("requests").map(numbers), Some((Some(2), 1, 1, 500)));
    ticket.settle("tokens", 10);
    assert_eq!(ticket.usage("tokens").map(numbers), Some((Some(100), 10, 90, 60_000)));
    assert_eq!(ticket.usage("trial"), None);

    let second = app.answer(get("/"));
    assert_eq!(
        second.extensions().get::<Ticket>().unwrap().usage("requests").unwrap().wait(),
        Some(ms(500))
    );
    let refused = app.answer(get("/"));
    assert_eq!(header(&refused, "x-left"), "requests=0 tokens=60");
    let refusal = refused.extensions().get::<Refusal>().unwrap();
    assert_eq!(refusal.usage("tokens").map(numbers), Some((Some(100), 10, 60, 60_000)));
    assert_eq!(refusal.usage("tokens").unwrap().held(), 30);
    for request in [get("/healthz"), get("/").extension(Plan::unlimited())] {
        assert!(!app.answer(request).headers().contains_key("x-left"));
    }
}

#[test]
fn a_plan_for_one_rule_leaves_the_others_and_may_change_a_bucket_s_period() {
    let rule = |name, route| {
        planned(name, bucket(2)).route(route).plans([("pro", Plan::rate(Rate::per_second(5)))])
    };
    let app = App::new([rule("a", "/a"), rule("b", "/b")]);
    let plan = Plan::named("pro").for_rule("a", Plan::rate(Rate::per_minute(20)));
    let request = |path| get(path).extension(plan.clone());
    assert_eq!((app.passing(30, || request("/a")), app.passing(30, || request("/b"))), (20, 5));
    assert_eq!(header(&app.answer(request("/a")), "retry-after"), "3");
    assert!(app.layer.snapshot().rules.iter().all(|rule| rule.plans_ignored == 0));
}

#[test]
fn a_count_of_zero_for_one_rule_refuses_under_any_limit() {
    for limit in [
        bucket(5),
        Limit::fixed_window(Rate::per_month(5)),
        Limit::concurrency(5),
        Limit::breaker(Breaker::new()),
    ] {
        let app = App::new([planned("a", limit)]);
        for nothing in [Plan::rate(Rate::per_day(0)), Plan::concurrency(0)] {
            let answer = app.answer(get("/").extension(Plan::default().for_rule("a", nothing)));
            assert_eq!(answer.extensions().get::<Refusal>().unwrap().reason(), Reason::NeverFits);
        }
        assert_eq!(app.status(get("/")), 200);
    }
}

#[test]
fn an_ignored_plan_is_counted_and_logged_once_with_its_cause() {
    let app = App::new([planned("a", bucket(2))]);
    let log = logged(|| {
        assert_eq!(app.passing(5, || get("/").extension(Plan::rate(Rate::per_minute(600)))), 2);
        app.passing(2, || get("/").extension(Plan::named("Pro")));
    });
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("WARN")).collect();
    assert!(
        matches!(warnings[..], [a, b] if a.contains("the same period") && b.contains(r#""Pro""#)),
        "{log}"
    );
    assert_eq!(app.layer.snapshot().rules[0].plans_ignored, 7);
}

#[test]
fn a_month_turns_on_each_customer_s_billing_day() {
    let app =
        app_at("2028-02-28T00:00:00Z", planned("month", Limit::fixed_window(Rate::per_month(1))));
    let days_left = |client, plan: &Plan| {
        let request = || from(client).extension(plan.clone());
        assert_eq!(app.status(request()), 200);
        header(&app.answer(request()), "retry-after").parse::<u64>().unwrap() / 86_400
    };
    let on_the_31st = Plan::named("unlisted").anchor(anchor("2027-01-31"));
    assert_eq!(
        (days_left("192.0.2.1", &on_the_31st), days_left("192.0.2.2", &Plan::default())),
        (1, 2)
    );
    for (elapsed, expected) in [(1, 31), (31, 30), (30, 31)] {
        app.clock.advance(Duration::from_secs(elapsed * 86_400));
        assert_eq!(days_left("192.0.2.1", &on_the_31st), expected);
    }
}

#[test]
fn an_anchor_on_the_rule_or_on_a_plan_gives_local_days() {
    let (daily, japan) =
        (|| Limit::fixed_window(Rate::per_day(1)), anchor("2030-01-01T00:00:00+09:00"));
    for (rule, plan) in [
        (planned("day", daily().anchor(japan)), Plan::default()),
        (planned("day", daily().anchor(japan)), Plan::rate(Rate::per_day(1))),
        (planned("day", daily()), Plan::default().anchor(japan)),
        (planned("day", daily()).plans([("jp", Plan::default().anchor(japan))]), Plan::named("jp")),
    ] {
        let app = app_at("2027-06-01T14:00:00Z", rule);
        let request = || get("/").extension(plan.clone());
        assert_eq!(app.status(request()), 200);
        assert_eq!(header(&app.answer(request()), "retry-after"), "3600", "{plan:?}");
        app.clock.advance(ms(3_600_000));
        assert_eq!(app.passing(2, request), 1);
    }
}

#[cfg(feature = "toml")]
#[test]
fn mistakes_in_anchors_hosts_and_blocks_name_the_line_and_the_fix() {
    let window = "algorithm = 'fixed-window'";
    for (first, second, fix) in [
        (window, "anchor = '2027-02-30'", "a date that exists"),
        (window, "anchor = '31.01.2027'", r#"such as "2027-01-31""#),
        (window, "anchor = 2027-01-01T00:00:00", "an offset after the time"),
        (window, "anchor = '1969-12-31'", "from 1970 to 2105"),
        (window, "plans = { a = { anchor = 17 } }", "a date, such as"),
        (window, "anchor = '2027-01-01T00:00[Europe/Berln]'", "a zone that this system knows"),
        (window, "anchor = '2027-01-01[Etc/Unknown]'", "a zone that this system knows"),
        (window, "anchor = '2027-01-01T00:00[../../etc/passwd]'", "such as"),
        (window, "anchor = '2027-01-01T00:00 Europe/Berlin'", "T00:00[Europe/Berlin]"),
        (
            window,
            "anchor = '2027-07-01T00:00+01:00[Europe/Berlin]'",
            "the offset that its zone has",
        ),
        (window, "anchor = '2027-01-01T00:00:00+01:00:30'", "whole minutes"),
        (window, "anchor = '9999-12-31T23:59Z[Asia/Tokyo]'", "from 1970 to 2105"),
        (window, "plans = { a = { anchor = '2027-01-01[Mars/Olympus]' } }", "tzdata"),
        ("", "anchor = '2027-01-01'", "needs a fixed window"),
        ("", "host = 'https://a.example'", "no scheme, port or path"),
        ("", "host = ['a.example', 'a.example:8080']", "no scheme, port or path"),
        ("", "host = 'api.*.example'", "only as the first label"),
        ("", "host = 'bücher.example'", "xn--"),
        ("", "host = []", "at least one host"),
        ("", "unless = 'partner'", "custom:NAME"),
        ("", "block_for = 15", "a time with its unit"),
        ("", "block_for = []", "1 to 16 times"),
        ("", "block_for = ['1min', '0s']", "above 0"),
        ("", "block_memory = '1h'", "needs `block_for`"),
        ("block_for = '1s'", "shards = 2", "does not go with `block_for`"),
    ] {
        let text = format!("[[rule]]\nname = 'a'\nkey = 'ip'\nrate = '5/d'\n{first}\n{second}");
        let error = tower_sluice::PolicyReader::new().parse(&text).unwrap_err().to_string();
        assert!(error.starts_with("line 6: rule \"a\": ") && error.contains(fix), "{error}");
    }
}

#[test]
fn a_plan_for_a_rule_that_does_not_exist_is_counted_and_logged() {
    let (app, _elsewhere) =
        (App::new([planned("a", bucket(9))]), App::new([planned("b", bucket(9))]));
    let send =
        |rule| app.status(get("/").extension(Plan::default().for_rule(rule, Plan::unlimited())));
    let log = logged(|| assert_eq!(["b", "reqeusts", "reqeusts"].map(send), [200; 3]));
    assert_eq!(log.matches(r#"for_rule="reqeusts""#).count(), 1, "{log}");
    assert_eq!(app.layer.snapshot().rules[0].plans_ignored, 2);
}

#[test]
fn a_burst_applies_with_any_plan() {
    let named = [("pro", Plan::rate(Rate::per_second(5))), ("bursty", Plan::default().burst(30))];
    for (plan, burst, per_second) in [
        (Plan::default().burst(20), 20, 2),
        (Plan::named("pro").burst(20), 20, 5),
        (Plan::named("bursty"), 30, 2),
    ] {
        let app = App::new([planned("a", bucket(2)).plans(named.clone())]);
        let request = || get("/").extension(plan.clone());
        assert_eq!(app.passing(50, request), burst, "{plan:?}");
        app.clock.advance(ms(1000));
        assert_eq!(app.passing(50, request), per_second, "{plan:?}");
        assert_eq!(app.layer.snapshot().rules[0].plans_ignored, 0);
    }
}

#[test]
fn a_period_of_over_a_day_needs_a_chosen_store() {
    let over_a_day = Rate::new(5, Duration::from_secs(86_401));
    for limit in [Limit::fixed_window(Rate::per_month(5)), Limit::token_bucket(over_a_day)] {
        let builder = |rule| Limiter::builder(rule);
        let message = builder(manual(limit.clone())).build().unwrap_err().to_string();
        for part in ["rule \"manual\"", "sqlite://", "Store::memory()", "local = true"] {
            assert!(message.contains(part), "{message}");
        }
        assert!(builder(manual(limit.clone())).store(Store::default()).build().is_err());
        assert!(builder(manual(limit.clone())).store(Store::memory()).build().is_ok());
        assert!(builder(manual(limit).local(true)).build().is_ok());
    }
    assert!(Limiter::builder(manual(Limit::fixed_window(Rate::per_day(5)))).build().is_ok());
}

#[test]
fn a_reload_to_a_long_quota_without_a_store_keeps_the_old_policy() {
    let of = |rate| policy([manual(Limit::fixed_window(rate))]).build().unwrap();
    let layer = RateLimitLayer::new(of(Rate::per_day(5)));
    let message = layer.reload(of(Rate::per_month(100))).unwrap_err().to_string();
    assert!(message.contains("no store is chosen"), "{message}");
    assert_eq!(now(layer.limiter("manual").unwrap().usage("a")).unwrap().limit(), Some(5));
}

#[test]
#[should_panic = "no store is chosen"]
fn a_constructor_without_a_result_panics_at_a_long_quota() {
    _ = RateLimitLayer::per_ip(Rate::new(5, Duration::from_secs(7 * 86_400)));
}
