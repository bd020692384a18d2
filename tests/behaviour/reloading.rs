use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tower_sluice::{Breaker, Key, Limit, Plan, PlanSource, Rate, Rule};

use crate::harness::*;

fn reload(app: &App, rule: Rule) {
    app.layer.reload(policy([rule]).build().unwrap()).unwrap();
}

#[test]
fn an_empty_slow_bucket_recovers_at_the_new_rate() {
    let with_plan = |own, pro| {
        per_ip(Limit::token_bucket(own))
            .plan(PlanSource::header("x-plan"))
            .plans([("pro", Plan::rate(pro))])
    };
    let app = App::new([with_plan(Rate::per_minute(10), Rate::per_minute(20))]);
    let pro = || from("192.0.2.2").header("x-plan", "pro");
    assert_eq!((app.passing(30, || get("/")), app.passing(30, pro)), (10, 20));
    reload(&app, with_plan(Rate::per_second(100), Rate::per_second(200)));
    assert_eq!(header(&app.answer(get("/")), "retry-after-ms"), "10");
    app.clock.advance(ms(10));
    assert_eq!((app.passing(30, || get("/")), app.passing(30, pro)), (1, 2));
}

#[test]
fn a_bucket_keeps_its_share_and_a_window_its_count() {
    let log = |count| Limit::sliding_log(Rate::per_second(count));
    for (before, after, passing) in [
        (per_ip(bucket(10)), per_ip(bucket(30)).max_keys(5), 18),
        (per_ip(log(10)), per_ip(log(30)), 26),
        (per_ip(log(10)), per_ip(Limit::sliding_log(Rate::per_hour(5))), 1),
        (per_ip(log(10)), per_ip(bucket(10)), 10),
        (per_ip(log(10)), Rule::new("per-ip", Key::ip().and(Key::global()), log(10)), 10),
    ] {
        let app = App::new([before]);
        app.volley(4);
        reload(&app, after);
        assert_eq!(app.volley(50).len(), passing);
    }
}

#[test]
fn a_lowered_key_cap_refuses_no_newcomer() {
    let app = App::new([manual(bucket(1))]);
    reload(&app, manual(bucket(1)).max_keys(10));
    let limiter = app.layer.limiter("manual").unwrap();
    assert!((0..1000).all(|key| limiter.try_acquire_sync(key, 1).is_ok()));
    assert!(app.layer.snapshot().rules[0].keys <= 10 + 64);
}

#[test]
fn reserved_turns_and_held_slots_stand() {
    let app = App::new([per_ip(bucket(1)).max_wait(ms(9000))]);
    let calls = [(); 3].map(|()| app.call(get("/")));
    reload(&app, per_ip(bucket(1000)).max_wait(ms(9000)));
    assert_eq!(
        app.finish(calls.into_iter().chain([app.call(get("/"))])),
        [Some(0), Some(1000), Some(2000), Some(2000)]
    );

    let app = App::new([per_ip(Limit::concurrency(1)).max_queue(1)]);
    let (_held, waiter) = (app.answer(get("/")), app.call(get("/")));
    reload(&app, per_ip(Limit::concurrency(2)));
    let second = now(waiter);
    assert_eq!((second.status().as_u16(), app.status(get("/"))), (200, 429));
}

#[test]
fn reloading_under_load_loses_no_request_and_grants_no_burst() {
    let rule = |per_hour| per_ip(Limit::token_bucket(Rate::per_hour(per_hour)).burst(3000));
    let (app, is_over) = (App::new([rule(1)]), AtomicBool::new(false));
    let passed: usize = std::thread::scope(|scope| {
        scope.spawn(|| {
            [2, 1]
                .into_iter()
                .cycle()
                .take_while(|_| !is_over.load(Relaxed))
                .for_each(|per_hour| reload(&app, rule(per_hour)))
        });
        let clients = [(); 4].map(|()| scope.spawn(|| app.passing(2000, || get("/"))));
        let passed = clients.map(|client| client.join().unwrap()).iter().sum();
        is_over.store(true, Relaxed);
        passed
    });
    let rule = app.layer.snapshot().rules.remove(0);
    assert_eq!((passed, rule.passed, rule.rejected), (3000, 3000, 5000));
}

#[test]
fn a_layer_s_limiter_follows_reloads() {
    let app = App::new([manual(bucket(0))]);
    let limiter = app.layer.limiter("manual").unwrap();
    assert!(limiter.try_acquire_sync((), 1).is_err());
    reload(&app, manual(bucket(1)));
    assert!(limiter.try_acquire_sync((), 1).is_ok());
    assert!(app.layer.limiter("other").unwrap_err().to_string().contains(r#"["manual"]"#));
}

#[test]
fn retry_times_are_true_after_any_reload() {
    let app = App::new([]);
    let advance = |time| app.clock.advance(time);
    now(crate::support::reloads::retry_times_are_true_after_any_reload(&app.layer, advance));
}

#[test]
fn a_day_s_charges_do_not_outlast_a_new_period_of_a_second() {
    let app = App::new([per_ip(Limit::sliding_window(Rate::per_day(1000)))]);
    app.passing(12, || get("/"));
    reload(&app, per_ip(Limit::sliding_window(Rate::per_second(10))));
    assert_eq!(header(&app.answer(get("/")), "retry-after"), "2");
    app.clock.advance(ms(3000));
    assert_eq!(app.passing(12, || get("/")), 10);
}

#[test]
fn a_plan_from_before_a_reload_does_not_share_another_plans_numbers() {
    let rule = |pay_later| manual(Limit::token_bucket(Rate::per_day(10)).pay_later(pay_later));
    // All keys are in one shard.
    let app = App::new([rule(false).max_keys(100)]);
    let plain = app.layer.limiter("manual").unwrap();
    let daily = |count| plain.with_plan(Plan::rate(Rate::per_day(count)));
    let small = daily(1);
    now(small.try_acquire("a", 1)).unwrap();
    let claim = small.claim("b", 1);
    reload(&app, rule(true).max_keys(100));
    now(plain.try_acquire("a", 0)).unwrap();
    now(claim.try_acquire()).unwrap();
    now(daily(500).try_acquire("c", 1)).unwrap();
    // A bucket that changes its plan keeps the share that it has used: 1 of 500, and 1 of 1.
    for (key, used) in [("c", 1), ("b", 10)] {
        now(plain.try_acquire(key, 0)).unwrap();
        assert_eq!(now(plain.usage(key)).unwrap().used(), used, "{key}");
    }
}

#[test]
fn a_plan_from_before_a_reload_is_not_taken_for_the_one_now_in_its_place() {
    let rule = |plans: &[(&'static str, u64)]| {
        let plans = plans.iter().map(|(name, slots)| (*name, Plan::concurrency(*slots)));
        manual(Limit::concurrency(1)).plans(plans)
    };
    let app = App::new([rule(&[("free", 2)])]);
    let free = app.layer.limiter("manual").unwrap().with_plan(Plan::named("free"));
    let mut calls: Vec<_> = (0..10).map(|_| Box::pin(free.acquire("a", 1))).collect();
    let mut permits = Vec::new();
    for slots in [2, 50] {
        reload(&app, rule(&[("enterprise", slots), ("free", 2)]));
        calls.retain_mut(|call| poll(call).map(|permit| permits.push(permit.unwrap())).is_none());
        assert_eq!(permits.len(), 2, "beside a plan of {slots}");
    }
}

#[test]
fn a_claim_from_before_a_reload_is_told_the_new_breaker_s_time() {
    let rules = |open_for| {
        let breaker = Limit::breaker(Breaker::new().min_calls(1).open_for(ms(open_for)));
        [manual(bucket(1)), Rule::new("breaker", Key::manual(), breaker)]
    };
    let app = App::new(rules(3_600_000));
    let [rate, breaker] = ["manual", "breaker"].map(|name| app.layer.limiter(name).unwrap());
    let claim = rate.claim("a", 1).and(breaker.claim("a", 1));
    app.layer.reload(policy(rules(5000)).build().unwrap()).unwrap();
    now(breaker.try_acquire("a", 1)).unwrap().fail();
    now(rate.try_acquire("a", 1)).unwrap();
    assert_eq!(now(claim.try_acquire()).unwrap_err().retry_after(), Some(ms(5000)));
}
