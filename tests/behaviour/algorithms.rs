use std::time::{Duration, SystemTime};

use tower_sluice::{Limit, Limiter, ManualClock, Rate, Reason};

use crate::harness::*;

fn takes(limiter: &Limiter, count: usize) -> usize {
    (0..count).filter(|_| limiter.try_acquire_sync((), 1).is_ok()).count()
}

fn retry(limiter: &Limiter, cost: u64) -> Option<Duration> {
    limiter.try_acquire_sync((), cost).unwrap_err().retry_after()
}

#[test]
fn worked_examples() {
    let leaky = Limit::leaky_bucket(Rate::per_second(5));
    for (rule, arrivals, at_once, delayed) in [
        (per_ip(bucket(5)).max_wait(ms(9000)), 10, 5, 5),
        (per_ip(bucket(5).pay_later(true)).max_wait(ms(9000)), 10, 6, 4),
        (per_ip(leaky).max_queue(5), 14, 1, 5),
        (per_ip(bucket(5).burst(6)), 14, 6, 0),
        (per_ip(bucket(5).burst(4)).max_queue(5), 14, 4, 5),
    ] {
        let expected: Vec<_> =
            std::iter::repeat_n(0, at_once).chain((1..=delayed).map(|turn| turn * 200)).collect();
        assert_eq!(App::new([rule]).volley(arrivals), expected);
    }
}

#[test]
fn warm_up_starts_slow_and_cools_again() {
    let app = App::new([per_ip(bucket(2).warm_up(ms(4000))).max_wait(ms(9000))]);
    assert_eq!(app.volley(7), [0, 1375, 2500, 3375, 4000, 4500, 5000]);
    app.clock.advance(ms(4500));
    assert_eq!(app.volley(2), [0, 1375]);
}

#[cfg(feature = "toml")]
#[test]
fn other_libraries_traces() {
    use crate::support::traces;
    for name in traces::NAMES {
        let (policy, clock) = (
            tower_sluice::PolicyReader::new().read(traces::path(name, "toml")).unwrap(),
            ManualClock::new(),
        );
        let layer =
            tower_sluice::RateLimitLayer::builder(policy).clock(clock.clone()).build().unwrap();
        now(traces::check(name, &layer.limiter(name).unwrap(), &clock));
    }
}

#[test]
fn only_the_fixed_window_doubles_at_its_edge() {
    let rate = Rate::per_minute(1000);
    for (limit, admitted) in [
        (Limit::fixed_window(rate).aligned(true), 2000),
        (Limit::sliding_window(rate), 1000),
        (Limit::sliding_log(rate), 1000),
    ] {
        let (limiter, clock) = limiter(manual(limit));
        clock.advance(ms(59_000));
        let before = takes(&limiter, 1000);
        clock.advance(ms(2000));
        assert_eq!(before + takes(&limiter, 1000), admitted);
    }
}

#[test]
fn a_month_is_the_calendar_s() {
    let february_20_2028 = SystemTime::UNIX_EPOCH + Duration::from_secs(1_834_617_600);
    let clock = ManualClock::starting_at(february_20_2028);
    let limiter = Limiter::builder(manual(Limit::fixed_window(Rate::per_month(2))))
        .store(tower_sluice::Store::memory())
        .clock(clock.clone())
        .build()
        .unwrap();
    for days_left in [10, 31, 30] {
        assert_eq!(takes(&limiter, 3), 2);
        assert_eq!(retry(&limiter, 1), Some(Duration::from_secs(days_left * 86_400)));
        clock.advance(Duration::from_secs(days_left * 86_400));
    }
}

#[test]
fn an_interval_that_is_no_whole_nanosecond_loses_nothing() {
    for count in [3, 7, 10, 999_983, 700_000_001, 1_000_000_000] {
        let (limiter, clock) = limiter(manual(bucket(count)));
        clock.advance(Duration::new(1_800_000_000, 123_456_789));
        for _ in 0..50 {
            assert!(limiter.try_acquire_sync((), count - 1).is_ok());
            assert_eq!(takes(&limiter, 2), 1, "{count} a second");
            clock.advance(ms(1000));
        }
    }
}

#[test]
fn extreme_rates_and_costs_saturate() {
    let year = Duration::from_secs(365 * 86_400);
    let (slow, _) = limiter(manual(Limit::token_bucket(Rate::new(1, year)).burst(5000)));
    assert_eq!(takes(&slow, 5001), 5000);
    assert!(retry(&slow, 1).unwrap().abs_diff(year) < ms(1));

    let (bytes, _) = limiter(manual(bucket(1_000_000_000).burst(1 << 32)));
    assert!(bytes.try_acquire_sync((), 1 << 32).is_ok());
    assert_eq!(retry(&bytes, 1 << 32), Some(Duration::from_nanos(1 << 32)));

    let rate = Rate::new(1, year);
    for limit in [
        Limit::leaky_bucket(rate),
        Limit::token_bucket(rate).pay_later(true),
        Limit::token_bucket(rate).warm_up(year),
    ] {
        let (any_cost, _) = limiter(manual(limit));
        assert!(any_cost.try_acquire_sync((), u64::MAX).is_ok());
        assert!(retry(&any_cost, 1).unwrap() > 200 * year);
        assert!(now(any_cost.reserve((), u64::MAX)).unwrap().wait().unwrap() > 200 * year);
    }
}

#[test]
fn a_count_of_zero_and_a_cost_too_large_never_fit() {
    let zero = Rate::per_second(0);
    let never = [
        bucket(0).burst(5),
        bucket(0).warm_up(ms(1)),
        Limit::leaky_bucket(zero),
        Limit::fixed_window(zero),
        Limit::sliding_log(zero),
        Limit::concurrency(0),
    ];
    for (limit, cost) in never
        .map(|limit| (limit, 1))
        .into_iter()
        .chain([(bucket(10), 11), (Limit::sliding_window(Rate::per_second(10)), 11)])
    {
        let refusal = now(limiter(manual(limit)).0.acquire((), cost)).unwrap_err();
        assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::NeverFits, None));
    }
}

#[test]
fn initial_counts_from_when_the_limit_was_made() {
    let app = App::new([per_ip(bucket(10).initial(2))]);
    assert_eq!(app.passing(10, || from("192.0.2.1")), 2);
    app.clock.advance(ms(300));
    assert_eq!(app.passing(10, || from("192.0.2.1")), 3);
    assert_eq!(app.passing(10, || from("192.0.2.2")), 5);
}

#[test]
fn knocking_while_refused_costs_nothing() {
    let rate = Rate::per_second(1);
    for limit in
        [bucket(1), Limit::leaky_bucket(rate), Limit::fixed_window(rate), Limit::sliding_log(rate)]
    {
        let (limiter, clock) = limiter(manual(limit));
        let knock = |_: &u64| (takes(&limiter, 1) == 1, clock.advance(ms(10))).0;
        assert_eq!((0..250).filter(knock).collect::<Vec<_>>(), [0, 100, 200]);
    }
}
