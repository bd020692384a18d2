//! What passes in an outage: how much, and how it is charged afterwards.
#![expect(clippy::disallowed_methods, reason = "Redis runs in real time")]

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_sluice::{Key, Limit, Limiter, OnStoreError, Policy, Rate, RateLimitLayer, Reason, Rule};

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
    assert!(message.contains("Only this instance has the block"), "{message}");
    assert!(one.block("pardoned", HOUR).await.is_err() && one.reset("pardoned").await.is_err());
    fleet.mend().await;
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
