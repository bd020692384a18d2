//! The system's date is set, and perhaps corrected again.

use std::time::{Duration, SystemTime};

use tower_sluice::{Adaptive, Key, Limit, Limiter, ManualClock, Plan, Rate, Rule, Store};

use crate::harness::*;

const HOUR: Duration = Duration::from_secs(3600);

fn date(text: &str) -> SystemTime {
    text.parse::<jiff::Timestamp>().unwrap().try_into().unwrap()
}

fn limiter_at(start: SystemTime, rule: Rule) -> (Limiter, ManualClock) {
    let clock = ManualClock::starting_at(start);
    (Limiter::builder(rule).clock(clock.clone()).store(Store::memory()).build().unwrap(), clock)
}

fn retry_after(limiter: &Limiter) -> Option<Duration> {
    limiter.try_acquire_sync((), 1).err()?.retry_after()
}

#[test]
fn an_aligned_window_runs_on_after_the_date_is_set_back() {
    let rule = manual(Limit::fixed_window(Rate::per_minute(2)).aligned(true));
    let (limiter, clock) = limiter_at(date("2027-06-12T01:00:45Z"), rule);
    let retry_after = || retry_after(&limiter);
    assert_eq!(retry_after(), None);

    clock.set_date(date("2027-06-12T00:00:45Z"));
    assert_eq!([retry_after(), retry_after()], [None, Some(ms(15_000))]);
    clock.advance(ms(15_000));
    assert_eq!([(); 3].map(|()| retry_after()), [None, None, Some(ms(60_000))]);

    // A small correction across the window's edge opens no window twice.
    clock.set_date(date("2027-06-12T00:00:59.5Z"));
    assert_eq!(retry_after(), Some(ms(60_000)));
    clock.advance(ms(1000));
    assert!(retry_after().is_some());
}

#[test]
fn a_step_back_that_is_noticed_late_refills_nothing() {
    let rule = manual(Limit::fixed_window(Rate::per_day(1)).aligned(true));
    let (limiter, clock) = limiter_at(date("2027-06-12T23:00:00Z"), rule);
    assert_eq!(retry_after(&limiter), None);
    clock.set_date(date("2027-06-12T21:00:00Z"));
    clock.advance(2 * HOUR);
    assert_eq!(retry_after(&limiter), Some(HOUR));
}

#[test]
fn a_ban_a_count_and_a_hold_outlast_a_wrong_date_and_its_correction() {
    let start = date("2027-06-12T01:00:00Z");
    for (rate, hours_left) in [(Rate::per_day(100), 23), (Rate::per_month(100), 19 * 24 - 1)] {
        for wrong in
            [start - 2 * HOUR, start + 2 * HOUR, start + 1000 * HOUR, SystemTime::UNIX_EPOCH]
        {
            let rule = manual(Limit::fixed_window(rate).aligned(true)).settle(true);
            let (limiter, clock) = limiter_at(start, rule);
            drop(limiter.try_acquire_sync((), 30).unwrap());
            let held = limiter.try_acquire_sync((), 50).unwrap();
            now(limiter.block((), HOUR)).unwrap();
            for date in [wrong, start] {
                clock.set_date(date);
                assert_eq!(retry_after(&limiter), Some(HOUR), "{rate} at {date:?}");
            }
            clock.advance(HOUR);
            held.settle(5);
            let usage = now(limiter.usage(())).unwrap();
            assert_eq!((usage.used(), usage.remaining()), (35, 65), "{rate} at {wrong:?}");
            assert_eq!(usage.reset_after(), (hours_left - 1) * HOUR, "{rate} at {wrong:?}");
        }
    }
}

#[test]
fn a_small_step_across_the_edge_ends_the_month() {
    let rule = manual(Limit::fixed_window(Rate::per_month(1)));
    let (limiter, clock) = limiter_at(date("2027-06-30T23:59:58Z"), rule);
    assert_eq!([retry_after(&limiter), retry_after(&limiter)], [None, Some(ms(2000))]);
    clock.set_date(date("2027-07-01T00:00:03Z"));
    assert_eq!(retry_after(&limiter), None);
}

#[test]
fn a_first_anchor_does_not_move_the_windows_of_other_keys() {
    let start = date("2027-06-12T01:00:00Z");
    let (limiter, clock) =
        limiter_at(start, manual(Limit::fixed_window(Rate::per_hour(1))).max_keys(9));
    assert_eq!(retry_after(&limiter), None);
    clock.set_date(start + 5 * HOUR);
    let anchored = limiter.with_plan(Plan::default().anchor(start.into()));
    anchored.try_acquire_sync("another", 1).unwrap();
    assert_eq!(retry_after(&limiter), Some(HOUR));
}

#[test]
fn adaptive_slots_and_their_waiters_run_on() {
    let start = date("2027-06-12T01:00:00Z");
    let adaptive = || Limit::adaptive(Adaptive::new().initial(20));
    let fair = Rule::new("fair", Key::global(), adaptive()).fair_by(Key::manual());
    for rule in [fair, manual(adaptive())] {
        for date in [start - ms(3000), start + HOUR] {
            let (limiter, clock) = limiter_at(start, rule.clone().max_wait(ms(500)));
            let take_all = || [(); 20].map(|()| limiter.try_acquire_sync((), 1).unwrap());
            let in_flight = take_all();
            let mut waiter = Box::pin(limiter.acquire((), 1));
            assert!(poll(&mut waiter).is_none());
            clock.set_date(date);
            clock.advance(ms(50));
            drop(in_flight);
            drop(now(waiter).unwrap());
            let (_again, one_more) = (take_all(), limiter.try_acquire_sync((), 1));
            assert!(one_more.is_err() || limiter.snapshot().rules[0].adaptive_limit > Some(20));
        }
    }
}
