use std::net::IpAddr;

use tower_sluice::{Cost, Key, Limit, Plan, PlanSource, Rate, Rule};

use crate::harness::*;

fn remaining(app: &App, rule: &str) -> u64 {
    now(app.layer.limiter(rule).unwrap().usage("192.0.2.1".parse::<IpAddr>().unwrap()))
        .unwrap()
        .remaining()
}

#[test]
fn a_refusal_gives_back_what_earlier_gates_took() {
    let app = App::new([
        per_ip(bucket(10)),
        Rule::new("slots", Key::ip(), Limit::concurrency(5)),
        Rule::new("log", Key::ip(), Limit::sliding_log(Rate::per_second(10))),
        once(Key::ip()),
    ]);
    assert_eq!(app.passing(20, || get("/")), 1);
    assert_eq!(["per-ip", "slots", "log"].map(|rule| remaining(&app, rule)), [9, 5, 9]);
}

#[test]
fn a_dropped_waiter_gives_back_what_earlier_gates_took() {
    let app = App::new([per_ip(bucket(10)), once(Key::global()).max_queue(9)]);
    let calls = [(); 4].map(|()| app.call(get("/")));
    assert_eq!(remaining(&app, "per-ip"), 6);
    drop(calls);
    assert_eq!(remaining(&app, "per-ip"), 9);
}

#[test]
fn one_client_s_queue_never_delays_another() {
    let app = App::new([
        Rule::new("all", Key::global(), bucket(2)).max_wait(ms(60_000)),
        per_ip(bucket(1)).max_wait(ms(60_000)),
    ]);
    let _greedy = [(); 30].map(|()| app.call(get("/")));
    assert_eq!(app.status(from("192.0.2.2")), 200);
}

#[test]
fn max_wait_counts_from_arrival() {
    let second = Rule::new("second", Key::ip(), bucket(1)).max_wait(ms(700));
    assert_eq!(App::new([per_ip(bucket(2).burst(1)).max_wait(ms(500)), second]).volley(2), [0]);
}

#[test]
fn a_cost_that_never_fits_waits_at_no_earlier_gate() {
    let app = App::new([
        per_ip(bucket(1)).max_wait(ms(5000)),
        Rule::new("cost", Key::ip(), bucket(10)).cost(Cost::header("x-cost")),
    ]);
    assert_eq!((app.status(get("/")), app.status(get("/").header("x-cost", 11))), (200, 429));
}

#[test]
fn a_client_s_cost_is_never_free_and_never_locks_the_key() {
    let limit = Limit::token_bucket(Rate::per_hour(100)).pay_later(true);
    for (cost, spent) in [
        ("0", 1),
        ("7", 7),
        (" 7 ", 7),
        ("", 3),
        ("-4", 3),
        ("1.5", 3),
        ("51", 0),
        ("4000000000", 0),
        ("99999999999999999999999", 0),
    ] {
        let app = App::new([per_ip(limit.clone())
            .cost(Cost::header("x-cost"))
            .default_cost(3)
            .max_cost(50)]);
        assert_eq!(
            app.status(get("/").header("x-cost", cost)),
            if spent == 0 { 429 } else { 200 },
            "{cost}"
        );
        assert_eq!(101 - remaining(&app, "per-ip"), spent, "{cost}");
    }
    let app = App::new([per_ip(bucket(10)).cost(Cost::header("x-cost"))]);
    app.status(get("/").header("x-cost", 1).header("x-cost", 6));
    assert_eq!(remaining(&app, "per-ip"), 4);
}

#[test]
fn plans_choose_the_numbers() {
    let plans = [
        ("pro", Plan::rate(Rate::per_second(5))),
        ("bursty", Plan::rate(Rate::per_second(5)).burst(8)),
        ("internal", Plan::unlimited()),
    ];
    for (plan, passing) in [
        (Plan::named("pro"), 5),
        (Plan::named("bursty"), 8),
        (Plan::named("internal"), 20),
        (Plan::rate(Rate::per_second(7)), 7),
        (Plan::rate(Rate::per_second(0)), 0),
        (Plan::named("unknown"), 2),
        (Plan::rate(Rate::per_minute(9)), 2),
        (Plan::rate(Rate::per_second(9)).burst(0), 2),
        (Plan::concurrency(9), 2),
    ] {
        let app = App::new([per_ip(bucket(2)).plan(PlanSource::extension()).plans(plans.clone())]);
        assert_eq!(app.passing(20, || get("/").extension(plan.clone())), passing, "{plan:?}");
    }
}

#[test]
fn usage_survives_a_change_of_plan() {
    for (limit, after_upgrade) in [
        (Limit::fixed_window(Rate::per_second(4)), 6),
        (Limit::sliding_log(Rate::per_second(4)), 6),
        (bucket(4), 0),
    ] {
        let app = App::new([per_ip(limit)
            .plan(PlanSource::header("x-plan"))
            .plans([("pro", Plan::rate(Rate::per_second(10)))])]);
        assert_eq!(app.passing(20, || get("/")), 4);
        assert_eq!(app.passing(20, || get("/").header("x-plan", "pro")), after_upgrade);
        assert_eq!(app.passing(20, || get("/")), 0);
    }
}

#[test]
fn a_shadow_rule_counts_and_touches_nothing() {
    let app = App::new([
        per_ip(bucket(2)).max_queue(3).shadow(true),
        once(Key::bearer()).on_missing_key(tower_sluice::OnMissingKey::Reject).shadow(true),
    ]);
    for _ in 0..10 {
        let answer = app.answer(get("/"));
        assert_eq!((answer.status().as_u16(), answer.headers().len()), (200, 0));
    }
    let counts: Vec<_> = app
        .layer
        .snapshot()
        .rules
        .iter()
        .map(|rule| (rule.passed, rule.delayed, rule.rejected))
        .collect();
    assert_eq!(counts, [(2, 3, 5), (0, 0, 10)]);
}

#[test]
fn rules_with_the_same_key_find_it_once_and_like_closures_stay_apart() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let counted = Key::from_fn(|_| Some(CALLS.fetch_add(1, Relaxed)));
    let rule = |name, key| Rule::new(name, key, bucket(1));
    let app = App::new([
        rule("a", counted.clone()),
        rule("b", counted),
        rule("c", Key::from_fn(|_| Some(0))),
    ]);
    assert_eq!((app.passing(3, || get("/")), CALLS.load(Relaxed)), (1, 3));
}

#[test]
fn each_of_many_keys_keeps_its_own_numbers_through_a_reload() {
    let rule = |count| manual(Limit::token_bucket(Rate::per_hour(count))).max_keys(2000);
    let app = App::new([rule(1)]);
    let limiter = app.layer.limiter("manual").unwrap();
    let customer = |number| limiter.with_plan(Plan::rate(Rate::per_hour(10 + number)));
    (0..1000).for_each(|number| drop(customer(number).try_acquire_sync(number, 10).unwrap()));
    app.layer.reload(policy([rule(2)]).build().unwrap()).unwrap();
    for number in 0..1000 {
        assert_eq!(now(customer(number).usage(number)).unwrap().remaining(), number);
    }
}
