//! Aligned and anchored windows.

use std::time::{Duration, SystemTime};

use jiff::{Span, ToSpan, ZonedDateTime};
use tower_sluice::{Anchor, Limit, Limiter, ManualClock, Plan, Rate};

use super::{App, Backend, DAY, manual, policy, seconds};

/// A rate and an anchor, with the moments at which jiff's zoned arithmetic says that the windows turn.
struct Calendar {
    rate: &'static str,
    /// `None` for a window that is only aligned.
    anchor: Option<String>,
    /// In order.
    edges: Vec<SystemTime>,
}

fn calendar(
    rate: &'static str,
    start: &str,
    step: Span,
    numbers: std::ops::Range<i64>,
) -> Calendar {
    let zoned: ZonedDateTime = start.parse().unwrap();
    let edges =
        numbers.map(|number| (&zoned + step * number).timestamp().try_into().unwrap()).collect();
    Calendar { rate, anchor: Some(start.to_owned()), edges }
}

/// They cover leap years, and both changes of daylight saving.
fn all() -> Vec<Calendar> {
    let aligned = |rate, start, step, numbers| Calendar {
        anchor: None,
        ..calendar(rate, start, step, numbers)
    };
    let mut all = vec![
        aligned("1/week", "2027-01-04[UTC]", 1.week(), -3..70),
        aligned("1/month", "2027-01-01[UTC]", 1.month(), -3..30),
        aligned("1/month", "2100-01-01[UTC]", 1.month(), -1..4),
        aligned("1/3 months", "2027-01-01[UTC]", 3.months(), -3..9),
        aligned("1/year", "2027-01-01[UTC]", 1.year(), -9..80),
        calendar("1/year", "2027-06-15[UTC]", 1.year(), -4..10),
        calendar("1/year", "2028-02-29[Asia/Tokyo]", 1.year(), -5..9),
        calendar("1/2 years", "2025-03-28T02:30[Europe/Berlin]", 2.years(), -3..5),
        calendar("1/3 months", "2026-11-30[America/New_York]", 3.months(), -5..12),
        calendar("1/week", "2027-01-03T02:30[America/New_York]", 1.week(), -3..70),
        calendar("1/30d", "2027-01-01[Europe/Berlin]", 30.days(), -3..30),
        calendar("1/6h", "2027-03-27[Europe/Berlin]", 6.hours(), -3..12),
        // Samoa skipped 30 December 2011.
        calendar("1/d", "2011-12-25[Pacific/Apia]", 1.day(), 0..10),
    ];
    // Midnight; a time that the clocks skip and repeat; a midnight that they skip; a change of 30 minutes.
    for start in [
        "2027-01-01[Europe/Berlin]",
        "2027-01-01T02:30[Europe/Berlin]",
        "2027-01-01[America/Santiago]",
        "2027-01-01T02:15[Australia/Lord_Howe]",
    ] {
        all.push(calendar("1/d", start, 1.day(), -70..430));
    }
    for day in [1, 15, 28, 29, 30, 31] {
        for time in ["00:00[UTC]", "00:30[+14:00]", "23:59:59[-12:00]", "02:30[America/New_York]"] {
            all.push(calendar("1/month", &format!("2027-01-{day:02}T{time}"), 1.month(), -13..15));
        }
    }
    all.iter_mut().for_each(|calendar| calendar.edges.dedup());
    all
}

/// Tries each window at its first and its last microsecond, with the anchor on the rule and on a plan.
#[tokio::test]
async fn windows_turn_where_jiff_says() {
    let backend = Backend::start();
    let build = |limit, clock: &ManualClock| {
        let builder = Limiter::builder(manual(limit)).clock(clock.clone());
        builder.store(backend.empty_store(clock)).build().unwrap()
    };
    for Calendar { rate, anchor: text, edges } in all() {
        let clock = ManualClock::starting_at(edges[0]);
        let window = || Limit::fixed_window(rate.parse::<Rate>().unwrap());
        let limiters = match text.as_ref().map(|text| text.parse::<Anchor>().unwrap()) {
            Some(anchor) => vec![
                build(window().anchor(anchor), &clock),
                build(window(), &clock).with_plan(Plan::default().anchor(anchor)),
            ],
            None => vec![build(window().aligned(true), &clock)],
        };
        for pair in edges.windows(2) {
            let (length, last) =
                (pair[1].duration_since(pair[0]).unwrap(), Duration::from_micros(1));
            for (left, then) in [(length, length - last), (last, last)] {
                for (number, limiter) in limiters.iter().enumerate() {
                    // The same key in every window, so that its count must also have ended.
                    let key = (number, u8::from(left == last));
                    let (first, second) =
                        tokio::join!(limiter.try_acquire(key, 1), limiter.try_acquire(key, 1));
                    let context = format!("{rate} from {text:?}, {left:?} before {:?}", pair[1]);
                    assert!(first.is_ok(), "{context}");
                    assert_eq!(second.unwrap_err().retry_after(), Some(left), "{context}");
                }
                clock.advance(then);
            }
        }
    }
}

fn anchor(text: &str) -> Anchor {
    text.parse().unwrap()
}

async fn days_left(limiter: &Limiter) -> u64 {
    limiter.usage(()).await.unwrap().reset_after().as_secs() / 86_400
}

#[tokio::test]
async fn a_call_that_lacks_the_plan_s_anchor_does_not_end_the_window() {
    let (backend, month) = (Backend::start(), || Limit::fixed_window(Rate::per_month(9)));
    let thirty_days = Limit::fixed_window(Rate::new(9, 30 * DAY));
    for limit in [month(), month().anchor(anchor("2027-01-20")), thirty_days] {
        let app = App::new(&backend, manual(limit.clone()));
        let customer = app.limiter.with_plan(Plan::default().anchor(anchor("2027-07-11")));
        customer.try_acquire((), 4).await.unwrap();
        app.limiter.try_acquire((), 1).await.unwrap();
        assert_eq!(days_left(&app.limiter).await, 29, "{limit:?}");
        app.limiter.with_plan(Plan::rate(Rate::per_month(9))).try_acquire((), 1).await.unwrap();
        app.clock.advance(29 * DAY - seconds(1));
        assert_eq!(customer.usage(()).await.unwrap().used(), 6, "{limit:?}");
        app.clock.advance(seconds(1));
        assert_eq!(customer.usage(()).await.unwrap().used(), 0, "{limit:?}");
    }
}

#[tokio::test]
async fn a_named_plan_s_anchor_does_not_end_the_window_of_a_customer_who_has_one() {
    let (backend, month) = (Backend::start(), Rate::per_month(9));
    let pro = Plan::rate(month).anchor(anchor("2027-01-20"));
    let app = App::new(&backend, manual(Limit::fixed_window(month)).plans([("pro", pro)]));
    let customer = app.limiter.with_plan(Plan::named("pro").anchor(anchor("2027-07-11")));
    customer.try_acquire((), 4).await.unwrap();
    let lacking = app.limiter.with_plan(Plan::named("pro"));
    lacking.try_acquire((), 1).await.unwrap();
    assert_eq!(days_left(&lacking).await, 29);
    app.clock.advance(29 * DAY - seconds(1));
    assert_eq!(customer.usage(()).await.unwrap().used(), 5);
}

#[tokio::test]
async fn another_anchor_on_the_plan_or_the_rule_moves_the_count() {
    let (backend, month) = (Backend::start(), || Limit::fixed_window(Rate::per_month(9)));
    let app = App::new(&backend, manual(month()));
    for (used, billing_day, days) in [(1, "2027-01-11", 29), (2, "2027-01-15[Asia/Dubai]", 2)] {
        let customer = app.limiter.with_plan(Plan::default().anchor(anchor(billing_day)));
        let permit = customer.try_acquire((), 1).await.unwrap();
        assert_eq!(
            (permit.usage(&customer).unwrap().used(), days_left(&customer).await),
            (used, days)
        );
    }

    let app = App::new(&backend, manual(month().anchor(anchor("2027-01-11"))));
    app.limiter.try_acquire((), 1).await.unwrap();
    for (limit, days) in [(month(), 29), (month().anchor(anchor("2027-01-15")), 3)] {
        app.layer.reload(policy(manual(limit))).unwrap();
        assert_eq!((app.counts().await, days_left(&app.limiter).await), ([1, 0, 8], days));
    }
}

#[tokio::test]
async fn waiters_get_their_turns_at_local_midnights() {
    let backend = Backend::start();
    let daily = Limit::fixed_window(Rate::per_day(1)).anchor(anchor("2027-01-01[Europe/Berlin]"));
    let app = App::new(&backend, manual(daily));
    // To midnight in Berlin on 29 October. The clocks go back on the 31st.
    app.clock.advance(139 * DAY - seconds(7200));
    let mut turns = Vec::new();
    for _ in 0..7 {
        turns.push(app.limiter.reserve((), 1).await.unwrap());
    }
    let hours: Vec<_> = turns.iter().map(|turn| turn.wait().unwrap().as_secs() / 3600).collect();
    assert_eq!(hours, [0, 24, 48, 73, 97, 121, 145]);
}
