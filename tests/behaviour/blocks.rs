//! Bans, lock-outs and pauses: a key has no turn before a given time.

use std::net::Ipv4Addr;
use std::time::Duration;

use tower_sluice::{Breaker, Gauge, Key, Limit, Limiter, Rate, Reason, Rule};

use crate::harness::*;

const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

fn limits() -> [Limit; 7] {
    let rate = Rate::per_second(10);
    [
        Limit::token_bucket(rate),
        Limit::token_bucket(rate).warm_up(ms(1000)),
        Limit::leaky_bucket(rate),
        Limit::fixed_window(rate).aligned(true),
        Limit::sliding_log(rate),
        Limit::concurrency(10),
        Limit::breaker(Breaker::new()),
    ]
}

fn block(app: &App, milliseconds: u64) {
    now(app.layer.limiter("per-ip").unwrap().block(CLIENT, ms(milliseconds))).unwrap();
}

fn refusal(limiter: &Limiter) -> Option<(Reason, u64)> {
    let refusal = limiter.try_acquire_sync((), 1).err()?;
    Some((refusal.reason(), refusal.retry_after().unwrap().as_secs()))
}

#[test]
fn a_block_refuses_with_its_true_time_and_the_later_end_wins() {
    for limit in limits() {
        let app = App::new([per_ip(limit.clone())]);
        assert_eq!(app.status(get("/")), 200);
        [5000, 9000, 2000].into_iter().for_each(|time| block(&app, time));
        app.clock.advance(ms(8999));
        let refused = app.answer(get("/"));
        assert_eq!(
            (refused.status().as_u16(), header(&refused, "retry-after-ms")),
            (429, "1"),
            "{limit:?}"
        );
        assert_eq!(app.status(from("192.0.2.2")), 200);
        app.clock.advance(ms(1));
        assert_eq!(app.status(get("/")), 200, "{limit:?}");
    }
}

#[test]
fn a_block_shows_in_the_usage_outlives_a_reload_and_is_lifted_by_a_reset() {
    let app = App::new([manual(bucket(10))]);
    let limiter = app.layer.limiter("manual").unwrap();
    assert!(!now(limiter.reset(())).unwrap());
    now(limiter.block((), Duration::MAX)).unwrap();
    app.layer.reload(policy([manual(bucket(20))]).build().unwrap()).unwrap();
    let (usage, ten_years) = (now(limiter.usage(())).unwrap(), Duration::from_secs(3650 * 86_400));
    assert_eq!(
        (usage.remaining(), usage.wait(), usage.reset_after()),
        (0, Some(ten_years), ten_years)
    );
    assert!(now(limiter.reset(())).unwrap());
    assert_eq!(refusal(&limiter), None);

    let shedding = Limiter::new(Limit::shed(&Gauge::new("jobs"), 1, 2)).unwrap();
    now(shedding.block((), ms(60_000))).unwrap();
    assert_eq!(refusal(&shedding).map(|(reason, _)| reason), Some(Reason::Blocked));
}

#[test]
fn lock_outs_grow_and_start_again_after_a_quiet_time() {
    let minutes = |count: u64| Duration::from_secs(60 * count);
    for limit in [bucket(1), Limit::fixed_window(Rate::per_second(1))] {
        let rule = manual(limit).block_for([1, 10, 60].map(minutes)).block_memory(minutes(120));
        let (limiter, clock) = limiter(rule);
        for (lock_out, quiet) in [(1, 0), (10, 119), (60, 0), (60, 120), (1, 0)] {
            assert_eq!(refusal(&limiter), None);
            assert_eq!(refusal(&limiter), Some((Reason::OverLimit, lock_out * 60)));
            clock.advance(ms(30_000));
            for _ in 0..3 {
                assert_eq!(refusal(&limiter), Some((Reason::Blocked, lock_out * 60 - 30)));
            }
            clock.advance(minutes(lock_out + quiet) - ms(30_000));
        }
    }
}

#[test]
fn the_retry_time_is_the_limit_s_where_that_outlasts_the_block() {
    let (limiter, _clock) =
        limiter(manual(Limit::sliding_log(Rate::per_hour(1))).block_for([ms(2000)]));
    let expected = [None, Some((Reason::OverLimit, 3600)), Some((Reason::Blocked, 3600))];
    assert_eq!([(); 3].map(|()| refusal(&limiter)), expected);
}

#[test]
fn only_the_rule_that_refuses_blocks() {
    let strict = tower_sluice::Rule::new("strict", tower_sluice::Key::ip(), bucket(1))
        .block_for([ms(60_000)]);
    let app = App::new([per_ip(bucket(1)), strict]);
    assert_eq!(app.passing(5, || get("/")), 1);
    app.clock.advance(ms(1000));
    assert_eq!(app.status(get("/")), 200);
}

#[test]
fn sleepers_and_newcomers_wait_out_a_block_and_leave_at_the_rule_s_pace() {
    for limit in [bucket(10), bucket(10).pay_later(true), Limit::leaky_bucket(Rate::per_second(10))]
    {
        let app = App::new([per_ip(limit.clone()).max_wait(ms(9000))]);
        let mut calls: Vec<_> = (0..15).map(|_| app.call(get("/"))).collect();
        calls.retain_mut(|call| poll(call).is_none());
        block(&app, 3000);
        calls.extend([app.call(get("/")), app.call(get("/"))]);
        let expected: Vec<_> =
            (0..calls.len() as u64).map(|turn| Some(3000 + 100 * turn)).collect();
        let mut passed = app.finish(calls);
        passed.sort();
        assert_eq!(passed, expected, "{limit:?}");
    }
}

#[test]
fn a_waiter_that_may_not_wait_so_long_is_refused() {
    let app = App::new([per_ip(bucket(1)).max_wait(ms(2000))]);
    let (_first, mut waiter) = (app.answer(get("/")), app.call(get("/")));
    assert!(poll(&mut waiter).is_none());
    block(&app, 5000);
    assert_eq!(header(&app.answer(get("/")), "retry-after"), "5");
    app.clock.advance(ms(1000));
    assert_eq!(header(&now(waiter), "retry-after"), "4");
}

#[test]
fn a_slot_that_is_freed_during_a_block_is_handed_over_at_its_end() {
    let app = App::new([per_ip(Limit::concurrency(1)).max_wait(ms(9000))]);
    let (held, mut waiters) = (app.answer(get("/")), [(); 2].map(|()| app.call(get("/"))));
    assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_none()));
    block(&app, 2000);
    assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_none()));
    drop(held);
    app.clock.advance(ms(1999));
    assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_none()));
    app.clock.advance(ms(1));
    let first = poll(&mut waiters[0]).unwrap();
    assert!(poll(&mut waiters[1]).is_none());
    drop(first);
    assert_eq!(poll(&mut waiters[1]).unwrap().status(), 200);
}

#[test]
fn a_flood_frees_no_banned_key_and_bans_take_no_room_in_the_table() {
    let (limiter, clock) = limiter(manual(bucket(1)).max_keys(100));
    now(limiter.block((), ms(600_000))).unwrap();
    for key in 0..20_000 {
        clock.advance(ms(5));
        assert!(limiter.try_acquire_sync(key, 1).is_ok());
    }
    assert_eq!(refusal(&limiter), Some((Reason::Blocked, 500)));

    (0..200).for_each(|key| now(limiter.block(key, ms(1000))).unwrap());
    assert!((0..200).all(|key| limiter.try_acquire_sync(key, 1).is_err()));
    assert!(limiter.try_acquire_sync("newcomer", 1).is_ok());
    assert_eq!(limiter.snapshot().rules[0].keys, 100);
    clock.advance(ms(1000));
    assert_eq!(now(limiter.blocked()).unwrap().keys.len(), 1);
}

#[cfg(feature = "retry")]
#[test]
fn an_upstream_s_retry_time_pauses_the_key_up_to_the_longest() {
    for (status, retry_after, paused) in
        [(429, "2", 2), (503, "86400", 60), (500, "2", 0), (429, "soon", 0)]
    {
        let (limiter, _clock) = limiter(manual(bucket(10)));
        let response = http::Response::builder()
            .status(status)
            .header("retry-after", retry_after)
            .body(())
            .unwrap();
        let pausing = limiter.pause_as_asked((), response.status(), response.headers(), ms(60_000));
        assert_eq!(now(pausing).unwrap(), paused > 0);
        assert_eq!(refusal(&limiter), (paused > 0).then_some((Reason::Blocked, paused)));
    }
}

/// For a second. Waiters join the key's queue behind a pause, as they do not behind a ban.
#[cfg(feature = "retry")]
fn pause(limiter: &Limiter, key: &str) {
    let headers = http::HeaderMap::from_iter([(http::header::RETRY_AFTER, 1.into())]);
    let status = http::StatusCode::TOO_MANY_REQUESTS;
    assert!(now(limiter.pause_as_asked(key, status, &headers, ms(1000))).unwrap());
}

#[test]
fn a_waiter_goes_on_within_a_second_of_the_lifting_and_holds_up_nobody() {
    for limit in limits().into_iter().take(6) {
        let (limiter, clock) = limiter(manual(limit.clone()));
        now(limiter.block((), ms(3_600_000))).unwrap();
        let reservation = now(limiter.reserve((), 1)).unwrap();
        assert_eq!(reservation.wait(), Some(ms(3_600_000)));
        let mut waiter = reservation.into_future();
        assert!(poll(&mut waiter).is_none() && now(limiter.unblock(())).unwrap());
        assert_eq!(refusal(&limiter), None, "{limit:?}");
        clock.advance(ms(1000));
        assert!(poll(&mut waiter).unwrap().is_ok(), "{limit:?}");
    }
}

#[test]
fn the_retry_time_is_that_of_the_longest_ban() {
    let app = App::new([per_ip(bucket(1)), Rule::new("second", Key::ip(), bucket(1))]);
    block(&app, 10_000);
    now(app.layer.limiter("second").unwrap().block(CLIENT, ms(3_600_000))).unwrap();
    assert_eq!(header(&app.answer(get("/")), "retry-after"), "3600");
}

#[test]
fn a_sleeper_meets_a_ban_under_any_of_its_rules_and_is_charged_nothing() {
    let month = || Limit::sliding_log(Rate::per_hour(9));
    let unlimited = tower_sluice::PlanSource::from_fn(|_| Some(tower_sluice::Plan::unlimited()));
    for banned in ["earlier", "unlimited", "later"] {
        let app = App::new([
            Rule::new("earlier", Key::ip(), month()),
            Rule::new("unlimited", Key::ip(), month()).plan(unlimited.clone()),
            per_ip(bucket(1)).max_wait(ms(2000)),
            Rule::new("later", Key::ip(), month()),
        ]);
        let (_first, mut sleeper) = (app.answer(get("/")), app.call(get("/")));
        assert!(poll(&mut sleeper).is_none());
        now(app.layer.limiter(banned).unwrap().block(CLIENT, ms(61_000))).unwrap();
        app.clock.advance(ms(1000));
        assert_eq!(header(&now(sleeper), "retry-after"), "60", "{banned}");
        assert_eq!(now(app.layer.limiter("earlier").unwrap().usage(CLIENT)).unwrap().used(), 1);
    }
}

#[cfg(feature = "retry")]
#[test]
fn a_pause_is_listed_as_a_lock_out_and_can_be_lifted() {
    let (limiter, _clock) = limiter(manual(bucket(10)).show_key(true));
    pause(&limiter, "a.example");
    let listed = now(limiter.blocked()).unwrap().keys.remove(0);
    assert_eq!((&*listed.key, listed.time_left, listed.is_ban), ("a.example", ms(1000), false));
    assert!(
        now(limiter.unblock(listed.key)).unwrap()
            && limiter.try_acquire_sync("a.example", 1).is_ok()
    );
}

#[cfg(feature = "retry")]
#[test]
fn a_shadow_waiter_does_not_hold_up_its_key_after_a_block() {
    for is_behind_a_refusal in [false, true] {
        let rules = |is_shadow| {
            let slots = Rule::new("slots", Key::manual(), Limit::concurrency(5));
            [manual(bucket(10)), slots.max_wait(ms(10_000)).shadow(is_shadow)]
        };
        let app = App::new(rules(true));
        let [rate, slots] = ["manual", "slots"].map(|name| app.layer.limiter(name).unwrap());
        pause(&slots, "a");
        let _went_ahead = now(slots.acquire("a", 1)).unwrap();
        app.clock.advance(ms(60_000));
        app.layer.reload(policy(rules(false)).build().unwrap()).unwrap();
        if is_behind_a_refusal {
            now(rate.try_acquire("a", 10)).unwrap();
            let refusal = now(rate.claim("a", 1).and(slots.claim("a", 1)).try_acquire());
            assert_eq!(refusal.unwrap_err().retry_after(), Some(ms(100)));
        }
        let _passed = now(slots.try_acquire("a", 1)).unwrap();
        assert_eq!(now(slots.usage("a")).unwrap().used(), 2);
    }
}

#[cfg(feature = "retry")]
#[test]
fn a_reservation_that_is_not_awaited_does_not_hold_up_its_key_after_a_block() {
    let (limiter, clock) = limiter(manual(Limit::concurrency(5)));
    pause(&limiter, "a");
    let _reservation = now(limiter.reserve("a", 2)).unwrap();
    clock.advance(ms(2000));
    let _passed = limiter.try_acquire_sync("a", 3).unwrap();
    assert_eq!(now(limiter.usage("a")).unwrap().used(), 5);
}

#[test]
fn a_rule_with_only_a_queue_refuses_a_long_ban_and_waits_out_a_short_one() {
    let app = App::new([per_ip(bucket(5)).max_queue(5)]);
    let limiter = app.layer.limiter("per-ip").unwrap();
    now(limiter.block("192.0.2.1", ms(2000))).unwrap();
    assert_eq!(app.volley(1), [2000]);
    now(limiter.block("192.0.2.1", ms(3_600_000))).unwrap();
    let refusal = app.answer(get("/"));
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (429, "3600"));
}
