//! What passes in an outage: how much, and how it is charged afterwards.
#![expect(clippy::disallowed_methods, reason = "Redis runs in real time")]

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_sluice::{
    Key, Limit, Limiter, OnStoreError, Plan, Policy, Rate, RateLimitLayer, Reason, Rule,
};

use crate::fleet::{Fleet, local};
use crate::support::example::eventually;
use crate::{daily, limiter, ms, passing, store};

const HOUR: Duration = Duration::from_secs(3600);

fn monthly(count: u64) -> Rule {
    local(Limit::fixed_window(Rate::per_month(count)))
}

async fn reason(limiter: &Limiter, key: &str) -> Reason {
    limiter.try_acquire(key, 1).await.unwrap_err().reason()
}

#[tokio::test]
async fn a_spent_month_gets_at_most_a_tenth_from_a_cut_and_is_charged_for_it() {
    let fleet = Fleet::of(8, &monthly(100)).await;
    assert_eq!(passing(&fleet.instances[0], "a", 200).await, 100);
    fleet.cut().await;
    // One request at each instance that has not heard of the key.
    assert_eq!(fleet.passing("a", 100).await, 7);
    let reasons = [reason(&fleet.instances[0], "a").await, reason(&fleet.instances[1], "a").await];
    assert_eq!(reasons, [Reason::OverLimit, Reason::StoreDown]);
    fleet.mend().await;
    assert_eq!((fleet.used("a").await, fleet.given_up()), (107, 0));
    // Now all have heard of it.
    sleep(ms(200)).await;
    fleet.cut().await;
    assert_eq!(fleet.passing("a", 100).await, 0);
}

#[tokio::test]
async fn six_cuts_give_a_fresh_month_no_more_than_the_month() {
    let (fleet, mut passed) = (Fleet::of(1, &monthly(100)).await, Vec::new());
    for _ in 0..6 {
        fleet.cut().await;
        passed.push(fleet.passing("a", 100).await);
        fleet.proxy.set_down(false);
        eventually("Redis", async || fleet.instances[0].usage("probe").await.is_ok()).await;
        passed.push(fleet.passing("a", 9).await);
    }
    assert_eq!(passed, [10, 9, 10, 9, 10, 9, 10, 9, 10, 9, 5, 0]);
    assert_eq!(fleet.used("a").await, 100);
}

#[tokio::test]
async fn a_fleet_gets_no_more_of_a_quota_than_was_known_to_be_left() {
    let fleet = Fleet::of(4, &monthly(1000)).await;
    fleet.instances[0].try_acquire("a", 990).await.unwrap();
    join_all(fleet.instances.iter().map(|instance| instance.usage("a"))).await;
    fleet.cut().await;
    assert_eq!((fleet.passing("a", 100).await, fleet.passing("new", 100).await), (8, 100));
}

#[tokio::test]
async fn every_kind_of_limit_is_charged_for_what_passed() {
    let rate = Rate::per_hour(40);
    let bucket = || Limit::token_bucket(rate);
    for rule in [
        local(bucket()),
        local(bucket()).shards(4),
        local(bucket()).prefetch(5),
        local(bucket()).settle(true),
        local(bucket()).on_store_error(OnStoreError::Allow),
        local(Limit::fixed_window(rate)),
        local(Limit::fixed_window(rate)).on_store_error(OnStoreError::Allow),
        local(Limit::sliding_window(rate)),
        local(Limit::sliding_log(rate)),
        local(Limit::sliding_log(Rate::per_hour(400))).settle(true),
        monthly(400),
    ] {
        let fleet = Fleet::of(2, &rule).await;
        assert_eq!(passing(&fleet.instances[0], "a", 4).await, 4);
        fleet.instances[0].flush().await.unwrap();
        fleet.cut().await;
        let mut permits = Vec::new();
        for instance in fleet.instances.iter().cycle().take(12) {
            permits.push(instance.try_acquire("a", 1).await.unwrap());
        }
        let settle_one = |permits: &mut Vec<tower_sluice::Permit>, cost| {
            assert!(permits.pop().unwrap().settle(cost));
        };
        settle_one(&mut permits, 0);
        settle_one(&mut permits, 3);
        permits.truncate(2);
        fleet.mend().await;
        // Settlements that come after their charges have been written.
        settle_one(&mut permits, 0);
        settle_one(&mut permits, 2);
        fleet.mend().await;
        assert_eq!((fleet.used("a").await, fleet.given_up()), (4 + 8 + 3 + 2, 0), "{rule:?}");
    }
}

#[tokio::test]
async fn a_window_that_has_ended_is_owed_nothing() {
    let rate = Rate::new(10, ms(2000));
    for limit in [Limit::fixed_window(rate), Limit::sliding_log(rate), Limit::token_bucket(rate)] {
        let fleet = Fleet::of(1, &local(limit.clone())).await;
        fleet.cut().await;
        assert_eq!(fleet.passing("a", 20).await, 10);
        sleep(ms(2100)).await;
        let started = Instant::now();
        assert_eq!(fleet.passing("a", 9).await, 9);
        fleet.mend().await;
        let usage = fleet.instances[0].usage("a").await.unwrap();
        let left = ms(2000).saturating_sub(started.elapsed());
        let has_ended = left < ms(300) && usage.used() == 0;
        assert!(has_ended || (1..=9).contains(&usage.used()), "{limit:?}: {usage:?}");
        assert!(usage.reset_after() <= left + ms(200), "{limit:?}: {usage:?}");
    }
}

#[tokio::test]
async fn stalls_let_no_more_through_than_the_rate() {
    let rule = local(Limit::token_bucket(Rate::per_second(20)));
    let fleet = Fleet::with(8, &rule, |store| store).await;
    let started = Instant::now();
    let knock = async |instance: &Limiter| {
        let mut passed = 0;
        while started.elapsed() < ms(6000) {
            passed += passing(instance, "a", 2).await;
            sleep(ms(10)).await;
        }
        passed
    };
    let stall = async {
        for _ in 0..6 {
            sleep(ms(700)).await;
            fleet.proxy.set_stalled(true);
            sleep(ms(200)).await;
            fleet.proxy.set_stalled(false);
            sleep(ms(100)).await;
        }
    };
    let (passed, ()) = tokio::join!(join_all(fleet.instances.iter().map(knock)), stall);
    // A burst and six seconds make 140. Each share is rounded up from 2.5 to 3 a second.
    let (passed, allowed) =
        (passed.iter().sum::<usize>(), 20.0 + 20.0 * started.elapsed().as_secs_f64());
    assert!((0.85..1.1).contains(&(passed as f64 / allowed)), "{passed} of {allowed}");
    assert!(fleet.instances.iter().all(|it| it.snapshot().rules[0].store_fallbacks > 0));
}

#[tokio::test]
async fn a_lock_out_and_a_ban_from_an_outage_last_on_every_instance() {
    let rule = local(Limit::sliding_log(Rate::per_hour(6))).block_for([HOUR * 2, HOUR * 5]);
    let fleet = Fleet::of(2, &rule).await;
    let [one, other] = &fleet.instances[..] else { unreachable!() };
    fleet.cut().await;
    // Six requests are over the share, and seven over the limit.
    assert_eq!((passing(one, "modest", 6).await, passing(one, "greedy", 7).await), (3, 3));
    assert_eq!(reason(one, "greedy").await, Reason::Blocked);
    let message = one.block("banned", HOUR * 2).await.unwrap_err().to_string();
    assert!(message.contains("Only this instance has the ban"), "{message}");
    assert!(one.block("pardoned", HOUR).await.is_err() && one.reset("pardoned").await.is_err());
    fleet.mend().await;
    assert_eq!(other.blocked().await.unwrap().keys.iter().filter(|it| it.is_ban).count(), 1);
    for key in ["greedy", "banned"] {
        let refusal = other.try_acquire(key, 1).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::Blocked);
        assert!((HOUR * 2 - ms(60_000)..=HOUR * 2).contains(&refusal.retry_after().unwrap()));
    }
    assert_eq!((passing(other, "modest", 3).await, passing(one, "pardoned", 1).await), (3, 1));
}

#[tokio::test]
async fn takes_that_are_answered_late_follow_their_requests() {
    let login = local(Limit::sliding_log(Rate::new(5, ms(900_000)))).settle(true).block_for([HOUR]);
    let fleet = Fleet::with(1, &login, |store| store.deadline(ms(300))).await;
    let limiter = &fleet.instances[0];
    for (key, failures) in [("correct", 0), ("careless", 2)] {
        fleet.proxy.set_stalled(true);
        let permits = join_all((0..8).map(|_| limiter.try_acquire(key, 1))).await;
        assert_eq!(permits.iter().flatten().count(), 5);
        for (number, permit) in permits.iter().flatten().enumerate() {
            permit.settle((number < failures).into());
        }
        fleet.proxy.set_stalled(false);
        fleet.mend().await;
        let usage = limiter.usage(key).await.unwrap();
        assert_eq!((usage.used(), usage.held(), fleet.given_up()), (failures as u64, 0, 0));
        limiter.try_acquire(key, 1).await.unwrap();
    }
}

#[tokio::test]
async fn takes_that_are_lost_with_their_connection_follow_their_requests_too() {
    let rate = Rate::new(5, ms(900_000));
    for limit in [Limit::sliding_log(rate), Limit::token_bucket(rate), Limit::fixed_window(rate)] {
        let login = local(limit).settle(true).block_for([HOUR]);
        let fleet = Fleet::of(1, &login).await;
        let (direct, mut calls) = (limiter(login, store(&fleet.server.url())), Vec::new());
        fleet.proxy.lose_replies();
        for held in [1, 2, 3, 4, 5, 5, 5] {
            calls.push(tokio::spawn(fleet.instances[0].try_acquire("a", 1)));
            eventually("the hold", async || direct.usage("a").await.unwrap().held() == held).await;
        }
        drop(direct);
        fleet.cut().await;
        let permits: Vec<_> = join_all(calls).await.into_iter().flatten().flatten().collect();
        assert!(!permits.is_empty() && permits.iter().all(|permit| permit.settle(0)));
        fleet.mend().await;
        assert_eq!(fleet.instances[0].usage("a").await.unwrap().remaining(), 5);
    }
}

#[tokio::test]
async fn lost_takes_of_a_spent_key_earn_it_no_refund() {
    let fleet = Fleet::of(1, &monthly(100).settle(true)).await;
    assert_eq!(fleet.passing("a", 100).await, 100);
    fleet.mend().await;
    fleet.proxy.forget();
    let cut = async {
        sleep(ms(100)).await;
        fleet.cut().await;
    };
    assert_eq!(tokio::join!(fleet.passing("a", 500), cut).0, 0);
    fleet.mend().await;
    assert_eq!(fleet.instances[0].usage("a").await.unwrap().remaining(), 0);
}

#[tokio::test]
async fn lost_takes_that_had_no_slot_earn_no_refund() {
    let fleet = Fleet::of(1, &monthly(1)).await;
    let store = store(&fleet.proxy.url());
    let named = |name, limit| limiter(Rule::new(name, Key::manual(), limit), store.clone());
    let (slots, quota) = (named("slots", Limit::concurrency(2)), named("quota", daily(1000)));
    quota.try_acquire("a", 500).await.unwrap();
    fleet.proxy.forget();
    let claims = (0..400).map(|_| slots.claim("a", 1).and(quota.claim("a", 1)).try_acquire());
    let cut = async {
        sleep(ms(100)).await;
        fleet.cut().await;
    };
    let passed = tokio::join!(join_all(claims), cut).0.iter().flatten().count() as u64;
    fleet.mend().await;
    quota.flush().await.unwrap();
    // Two of them may have run.
    assert_eq!(quota.usage("a").await.unwrap().used(), 500 + passed - 2);
}

#[tokio::test]
async fn a_refund_outlasts_an_outage_that_is_longer_than_a_lease() {
    let fleet = Fleet::with(1, &monthly(10_000).settle(true), |store| {
        store.deadline(ms(1000)).lease(ms(300))
    })
    .await;
    let permit = fleet.instances[0].try_acquire("a", 4000).await.unwrap();
    fleet.cut().await;
    permit.settle(15);
    sleep(ms(1200)).await;
    fleet.mend().await;
    assert_eq!((fleet.used("a").await, fleet.given_up()), (15, 0));
}

#[tokio::test]
async fn a_charge_of_unknown_fate_is_not_sent_twice() {
    let fleet = Fleet::of(1, &local(Limit::fixed_window(Rate::per_hour(100)))).await;
    let direct =
        limiter(local(Limit::fixed_window(Rate::per_hour(100))), store(&fleet.server.url()));
    let used = async |count| {
        eventually("the charge", async || direct.usage("a").await.unwrap().used() == count).await;
    };
    fleet.proxy.lose_replies();
    let cut = async {
        used(3).await;
        fleet.proxy.cut();
    };
    assert_eq!(tokio::join!(fleet.passing("a", 3), cut).0, 3);
    fleet.mend().await;
    assert_eq!((fleet.used("a").await, fleet.given_up()), (3, 3));
}

#[tokio::test]
async fn what_is_owed_is_bounded_by_max_keys_and_the_rest_is_counted() {
    for limit in [Limit::fixed_window(Rate::per_hour(2)), daily(20)] {
        let fleet = Fleet::of(1, &local(limit).max_keys(100)).await;
        let limiter = &fleet.instances[0];
        fleet.cut().await;
        for key in 0..150 {
            assert_eq!(passing(limiter, &key.to_string(), 5).await, 2);
        }
        let store = limiter.snapshot().store.unwrap();
        assert_eq!((store.owed, store.given_up), (200, 100));
        fleet.mend().await;
        assert_eq!(fleet.server.keys().len(), 100);
    }
}

#[tokio::test]
async fn a_server_that_refuses_writes_is_charged_once_it_takes_them() {
    let fleet = Fleet::of(1, &local(daily(100))).await;
    fleet.server.run::<()>("CONFIG SET maxmemory 1");
    let mut passed = 0;
    for _ in 0..30 {
        passed += fleet.passing("a", 1).await;
        sleep(ms(20)).await;
    }
    fleet.server.run::<()>("CONFIG SET maxmemory 0");
    fleet.mend().await;
    assert_eq!((passed, fleet.used("a").await, fleet.given_up()), (10, 10, 0));
}

#[tokio::test]
async fn what_is_owed_outlives_its_policy() {
    let fleet = Fleet::of(1, &local(Limit::concurrency(1))).await;
    let quota = Rule::new("quota", Key::manual(), Limit::fixed_window(Rate::per_hour(100)));
    let policy = |rules: &[Rule]| {
        rules.iter().cloned().fold(Policy::builder(), |it, rule| it.rule(rule)).build().unwrap()
    };
    fleet.cut().await;
    let layer = RateLimitLayer::builder(policy(std::slice::from_ref(&quota)));
    let layer = layer.store(store(&fleet.proxy.url())).build().unwrap();
    assert_eq!(passing(&layer.limiter("quota").unwrap(), "a", 7).await, 7);
    layer.reload(policy(&[])).unwrap();
    fleet.mend().await;
    layer.flush().await.unwrap();
    let direct = limiter(quota, store(&fleet.server.url()));
    assert_eq!(direct.usage("a").await.unwrap().used(), 7);
}

#[tokio::test]
async fn a_client_within_the_whole_rate_earns_no_strike_from_its_share() {
    let bucket = Limit::token_bucket(Rate::per_second(50)).burst(3);
    for (instances, limit, pause) in
        [(2, Limit::leaky_bucket(Rate::per_second(10)), 120), (8, bucket, 40)]
    {
        let fleet = Fleet::of(instances, &local(limit).block_for([HOUR])).await;
        let (limiter, mut refusals) = (&fleet.instances[0], Vec::new());
        fleet.cut().await;
        for _ in 0..14 {
            refusals.extend(limiter.try_acquire("lawful", 1).await.err());
            sleep(ms(pause)).await;
        }
        assert!(
            !refusals.is_empty() && refusals.iter().all(|it| it.retry_after() < Some(ms(1000)))
        );
        passing(limiter, "greedy", 10).await;
        assert_eq!(reason(limiter, "greedy").await, Reason::Blocked);
    }
}

#[tokio::test]
async fn a_server_that_only_reads_lifts_no_ban_and_renews_no_ration() {
    let fleet = Fleet::of(1, &monthly(100).settle(true)).await;
    let (limiter, mut held) = (&fleet.instances[0], Vec::new());
    fleet.server.run::<()>("CONFIG SET maxmemory 1");
    limiter.block("banned", HOUR).await.unwrap_err();
    for _ in 0..60 {
        _ = limiter.usage("banned").await;
        assert_eq!(reason(limiter, "banned").await, Reason::Blocked);
        held.extend(limiter.try_acquire("a", 1).await);
        sleep(ms(10)).await;
    }
    assert_eq!(held.len(), 10);
}

#[tokio::test]
async fn charges_that_a_server_keeps_refusing_stay_summed() {
    let fleet = Fleet::of(1, &local(Limit::fixed_window(Rate::per_hour(100_000)))).await;
    let limiter = &fleet.instances[0];
    fleet.server.run::<()>("CONFIG SET maxmemory 1");
    fleet.proxy.set_round_trip(ms(4));
    let client = async |number: u64| {
        sleep(ms(number)).await;
        for _ in 0..100 {
            limiter.try_acquire("a", 1).await.unwrap();
            // The takes, and one round of the key's writes.
            assert!(limiter.snapshot().store.unwrap().backlog < 50);
        }
    };
    join_all((0..10).map(client)).await;
    fleet.server.run::<()>("CONFIG SET maxmemory 0");
    fleet.mend().await;
    assert_eq!(fleet.used("a").await, 1000);
}

#[tokio::test]
async fn one_large_request_on_each_instance_cannot_multiply_a_quota() {
    let fleet = Fleet::of(8, &monthly(1000)).await;
    fleet.cut().await;
    for (cost, passes) in [(126, 0), (125, 8)] {
        let answers = join_all(fleet.instances.iter().map(|it| it.try_acquire("a", cost))).await;
        assert_eq!(answers.iter().flatten().count(), passes);
    }
}

/// It assumes that it is alone, and learns otherwise while it writes.
#[tokio::test]
async fn an_instance_that_starts_in_an_outage_is_charged_in_full_for_many_keys() {
    let rule = local(Limit::token_bucket(Rate::per_hour(8)));
    let fleet = Fleet::of(3, &rule).await;
    fleet.cut().await;
    let late = limiter(rule, store(&fleet.proxy.url()).lease(ms(2000)));
    for key in 0..30_000 {
        late.try_acquire(key, 8).await.unwrap();
    }
    fleet.mend().await;
    late.flush().await.unwrap();
    assert!(late.snapshot().store.unwrap().instances > 1);
    let usages = join_all((0..30_000).step_by(10).map(|key| late.usage(key))).await;
    assert!(usages.iter().all(|usage| usage.as_ref().unwrap().used() == 8));
}

#[tokio::test]
async fn a_flush_does_not_wait_for_a_turn_in_a_later_window() {
    let fleet = Fleet::of(1, &local(Limit::fixed_window(Rate::per_hour(1)))).await;
    let limiter = &fleet.instances[0];
    fleet.cut().await;
    let _turns = (limiter.reserve("a", 1).await.unwrap(), limiter.reserve("a", 1).await.unwrap());
    fleet.proxy.set_down(false);
    limiter.flush().await.unwrap();
    assert_eq!((fleet.used("a").await, limiter.snapshot().store.unwrap().owed), (1, 1));
}

#[tokio::test]
async fn an_anchored_month_is_charged_whichever_anchor_the_last_call_brought() {
    // Ten days apart, so that on any date one window is well ahead of another.
    let anchors =
        [5, 15, 25].map(|day| format!("2026-01-{day:02}").parse::<tower_sluice::Anchor>().unwrap());
    for of_rule in anchors {
        let fleet =
            Fleet::of(1, &local(Limit::fixed_window(Rate::per_month(1000)).anchor(of_rule))).await;
        let plain = &fleet.instances[0];
        let customers = anchors.map(|anchor| plain.with_plan(Plan::default().anchor(anchor)));
        for (key, customer) in customers.iter().enumerate() {
            customer.try_acquire(key, 7).await.unwrap();
        }
        fleet.cut().await;
        for (key, customer) in customers.iter().enumerate() {
            customer.try_acquire(key, 30).await.and(plain.try_acquire(key, 1).await).unwrap();
        }
        fleet.mend().await;
        for (key, customer) in customers.iter().enumerate() {
            assert_eq!(customer.usage(key).await.unwrap().used(), 38);
        }
    }
}

#[tokio::test]
async fn charges_are_spread_over_all_shards() {
    let fleet = Fleet::of(1, &local(Limit::token_bucket(Rate::per_hour(24))).shards(4)).await;
    fleet.cut().await;
    for _ in 0..24 {
        assert_eq!(fleet.passing("a", 1).await, 1);
    }
    fleet.mend().await;
    assert_eq!(fleet.passing("a", 24).await, 0);
}

#[tokio::test]
async fn a_bucket_s_waiters_are_charged_once_if_their_replies_are_lost() {
    let fleet = Fleet::of(1, &local(Limit::token_bucket(Rate::per_hour(10)))).await;
    let limiter = &fleet.instances[0];
    limiter.try_acquire("a", 10).await.unwrap();
    fleet.proxy.lose_replies();
    let direct =
        crate::limiter(local(Limit::token_bucket(Rate::per_hour(10))), store(&fleet.server.url()));
    let mut calls = Vec::new();
    for used in 11..=15 {
        calls.push(tokio::spawn(limiter.reserve("a", 1)));
        eventually("the turn", async || direct.usage("a").await.unwrap().used() == used).await;
    }
    fleet.cut().await;
    let turns: Vec<_> = join_all(calls).await.into_iter().flatten().flatten().collect();
    fleet.mend().await;
    assert_eq!((turns.len(), fleet.used("a").await), (5, 15));
}

#[tokio::test]
async fn an_excess_does_not_wait_behind_a_waiter_that_has_left() {
    let rate = Rate::per_hour(10);
    for limit in [Limit::fixed_window(rate), Limit::sliding_log(rate)] {
        let fleet = Fleet::of(1, &local(limit)).await;
        fleet.cut().await;
        let permit = fleet.instances[0].try_acquire("a", 5).await.unwrap();
        let waiter = fleet.instances[0].reserve("a", 6).await.unwrap();
        permit.settle(9);
        drop(waiter);
        fleet.mend().await;
        assert_eq!(fleet.used("a").await, 9);
    }
}

#[tokio::test]
async fn a_flush_fails_in_time_while_redis_is_down() {
    let short = |store: tower_sluice::RedisStore| store.deadline(ms(20));
    let fleet = Fleet::with(1, &local(Limit::token_bucket(Rate::per_minute(60))), short).await;
    fleet.cut().await;
    // One of these grows back each second, which is no sign of life.
    for cost in 1..=30 {
        fleet.instances[0].try_acquire(cost, cost).await.unwrap();
    }
    assert!(fleet.instances[0].flush().await.is_err());

    let fleet = Fleet::with(1, &local(Limit::fixed_window(Rate::new(1, ms(2500)))), short).await;
    fleet.cut().await;
    for _ in 0..2 {
        fleet.instances[0].acquire("a", 1).await.unwrap();
    }
    sleep(ms(100)).await;
    assert!(fleet.instances[0].flush().await.is_err(), "the waiter's turn has come, and is owed");
}
