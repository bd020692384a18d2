use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tower_sluice::{Limit, Limiter, Rate, Reason};

use crate::harness::*;

fn flood(limiter: &Limiter, keys: std::ops::Range<u32>) {
    keys.for_each(|key| drop(limiter.try_acquire_sync(key, 1).unwrap()));
}

fn keys(limiter: &Limiter) -> (usize, u64) {
    let rule = limiter.snapshot().rules.remove(0);
    (rule.keys, rule.keys_forgotten)
}

#[test]
fn racing_threads_admit_exactly_the_limit_while_others_are_evicted() {
    let rate = Rate::per_hour(1000);
    for limit in [Limit::token_bucket(rate), Limit::sliding_window(rate)].iter().cycle().take(20) {
        let (limiter, _) = limiter(manual(limit.clone()).max_keys(64));
        limiter.try_acquire_sync("hot", 2).unwrap();
        let is_over = AtomicBool::new(false);
        let passed: usize = std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..)
                    .take_while(|key| *key < 200 || !is_over.load(Relaxed))
                    .for_each(|key| flood(&limiter, key..key + 1))
            });
            let racers = [(); 8].map(|()| {
                scope.spawn(|| {
                    (0..500).filter(|_| limiter.try_acquire_sync("hot", 1).is_ok()).count()
                })
            });
            let passed = racers.map(|racer| racer.join().unwrap()).iter().sum();
            is_over.store(true, Relaxed);
            passed
        });
        assert_eq!(2 + passed, 1000);
        assert!(keys(&limiter).1 > 0);
    }
}

#[test]
fn a_million_one_off_keys_stay_under_the_cap_and_free_nobody() {
    let (limiter, _) = limiter(manual(Limit::token_bucket(Rate::per_hour(10))).max_keys(10_000));
    (0..100).for_each(|abuser| drop(limiter.try_acquire_sync(("abuser", abuser), 10).unwrap()));
    flood(&limiter, 0..1_000_000);
    assert_eq!(keys(&limiter), (10_000, 990_100));
    assert!((0..100).all(|abuser| limiter.try_acquire_sync(("abuser", abuser), 1).is_err()));
}

#[test]
fn a_flood_does_not_free_a_window_that_would_have_ended_sooner() {
    let (limiter, clock) = limiter(manual(Limit::sliding_log(Rate::per_hour(5))).max_keys(100));
    limiter.try_acquire_sync("abuser", 5).unwrap();
    clock.advance(ms(3_000_000));
    flood(&limiter, 0..10_000);
    assert!(limiter.try_acquire_sync("abuser", 1).is_err());
}

#[test]
fn no_key_is_lost_as_the_table_grows_to_its_cap() {
    for cap in [1, 7, 100, 3000, 70_000] {
        let (limiter, _) =
            limiter(manual(Limit::token_bucket(Rate::per_hour(1))).max_keys(cap as usize));
        flood(&limiter, 0..cap);
        assert!((0..cap).all(|key| limiter.try_acquire_sync(key, 1).is_err()), "{cap}");
    }
}

#[test]
fn recovered_keys_are_reclaimed_as_traffic_flows() {
    let rate = Rate::per_second(5);
    for limit in [
        bucket(5),
        bucket(5).warm_up(ms(1000)),
        Limit::fixed_window(rate),
        Limit::sliding_log(rate),
        Limit::concurrency(1),
    ] {
        let (limiter, clock) = limiter(manual(limit));
        for minute in 0..10 {
            flood(&limiter, minute * 2000..(minute + 1) * 2000);
            clock.advance(ms(60_000));
        }
        assert!(matches!(keys(&limiter), (2000..3000, 0)), "{:?}", keys(&limiter));
    }
}

#[test]
fn keys_with_waiters_or_slots_stay() {
    let (waited, _) = limiter(manual(bucket(1000).burst(1000)).max_keys(8));
    let _waiter = (waited.try_acquire_sync("busy", 1000), now(waited.reserve("busy", 1)));
    (0..500)
        .for_each(|key| drop((waited.try_acquire_sync(key, 1000), now(waited.reserve(key, 900)))));
    assert_eq!(now(waited.usage("busy")).unwrap().wait(), Some(ms(2)));

    let (slots, _) = limiter(manual(Limit::concurrency(1)).max_keys(2));
    let mut held =
        vec![slots.try_acquire_sync(1, 1).unwrap(), slots.try_acquire_sync(2, 1).unwrap()];
    assert_eq!(slots.try_acquire_sync(3, 1).unwrap_err().reason(), Reason::TooManyKeys);
    held.pop();
    assert!(slots.try_acquire_sync(3, 1).is_ok() && slots.try_acquire_sync(1, 1).is_err());
}

#[test]
fn a_flood_evicts_its_own_keys_and_not_a_large_plan_s_small_share() {
    let thirty_days = |count| Rate::new(count, ms(30 * 86_400_000));
    for (free, paid) in [
        (Limit::fixed_window(Rate::per_month(100)), Rate::per_month(1_000_000)),
        (Limit::token_bucket(thirty_days(100)), thirty_days(1_000_000)),
    ] {
        let (limiter, _) = limiter(manual(free).max_keys(1000));
        let paying = limiter.with_plan(tower_sluice::Plan::rate(paid));
        (0..600)
            .for_each(|customer| drop(paying.try_acquire_sync(("paid", customer), 5000).unwrap()));
        flood(&limiter, 0..50_000);
        let used = |customer| now(paying.usage(("paid", customer))).unwrap().used();
        assert_eq!((0..600).filter(|customer| used(*customer) != 5000).count(), 0);
    }
}

#[test]
fn in_a_table_full_of_blocks_the_lock_out_that_ends_soonest_makes_room() {
    let hour = ms(3_600_000);
    let rule = manual(Limit::sliding_log(Rate::per_minute(1))).block_for([hour]).max_keys(100);
    let (limiter, clock) = limiter(rule);
    let is_blocked = |key| now(limiter.usage(key)).unwrap().wait() > Some(ms(60_000));
    // Bans take no room in the table.
    for key in 0..110 {
        if key < 10 {
            now(limiter.block(key, hour)).unwrap();
        } else {
            assert!(
                limiter.try_acquire_sync(key, 1).is_ok()
                    && limiter.try_acquire_sync(key, 1).is_err()
            );
        }
        clock.advance(ms(10));
    }
    // Newcomers pass, and are counted: they do not evict each other.
    flood(&limiter, 110..115);
    assert!((110..115).all(|key| now(limiter.usage(key)).unwrap().used() == 1));
    assert_eq!((0..110).filter(|key| !is_blocked(*key)).collect::<Vec<_>>(), [10, 11, 12, 13, 14]);
    assert_eq!(keys(&limiter), (100, 5));
    // Once a quarter of the table is free of lock-outs, a flood of light keys frees nobody.
    flood(&limiter, 115..10_000);
    assert_eq!((10..110).filter(|key| is_blocked(*key)).count(), 75);
    assert!((0..10).all(is_blocked));
}

#[test]
fn a_flood_of_lock_outs_does_not_evict_customers() {
    let rule = manual(Limit::fixed_window(Rate::per_month(2))).block_for([ms(3_600_000)]);
    let (limiter, _) = limiter(rule.max_keys(100));
    let paying = limiter.with_plan(tower_sluice::Plan::rate(Rate::per_month(1_000_000)));
    (0..60).for_each(|customer| drop(paying.try_acquire_sync(("paid", customer), 5000).unwrap()));
    for key in 0..1000 {
        assert!(
            limiter.try_acquire_sync(key, 2).is_ok() && limiter.try_acquire_sync(key, 1).is_err()
        );
    }
    assert!((0..60).all(|customer| now(paying.usage(("paid", customer))).unwrap().used() == 5000));
}

#[test]
fn a_flood_evicts_no_customer_after_a_reload_has_lowered_the_cap() {
    let rule = manual(Limit::fixed_window(Rate::per_month(100)));
    let app = App::new([rule.clone()]);
    let limiter = app.layer.limiter("manual").unwrap();
    (0..20).for_each(|customer| drop(limiter.try_acquire_sync(("paid", customer), 50).unwrap()));
    app.layer.reload(policy([rule.max_keys(40)]).build().unwrap()).unwrap();
    flood(&limiter, 0..10_000);
    assert!((0..20).all(|customer| now(limiter.usage(("paid", customer))).unwrap().used() == 50));
    // Each of the 64 shards may keep a light key beyond the cap.
    assert!(keys(&limiter).0 <= 40 + 64, "{:?}", keys(&limiter));
}
