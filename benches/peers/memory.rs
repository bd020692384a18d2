//! Resident memory. Each case runs in a process of its own, whose growth is then all that case's.

use std::num::NonZeroU32;
use std::process::Command;
use std::time::Duration;

use governor::{Quota, RateLimiter};
use tower_sluice::{Key, Limit, Limiter, ManualClock, Plan, Policy, Rate, RateLimitLayer, Rule};

use crate::decisions::{address, token};
use crate::measure::memory_of;

const DEFAULT_CAP: usize = 1_000_000;
const RATE: Rate = Rate::per_hour(1000);

pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    // Prints the case's line, and returns the figures that it begins with.
    let run = |case: &str| -> Vec<f64> {
        let child = Command::new(std::env::current_exe().unwrap()).args(["--fill", case]).output();
        let output = child.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let line = String::from_utf8(output.stdout).unwrap();
        print!("{case:<46} {line}");
        line.split_whitespace().flat_map(str::parse).collect()
    };
    let [bucket, plan, fixed, sliding] =
        ["token bucket", "named plan", "fixed window", "sliding window"].map(run);
    if !is_quick {
        for case in [
            "plan given as numbers",
            "sliding window, every cell used",
            "governor, addresses",
            "governor, tokens",
            "10,000 rules",
            "100,000 rule names",
            "20,000 logs of 600",
            "a flood, and three days later",
        ] {
            run(case);
        }
    }
    vec![
        ("bucket_bytes_worst", bucket[0].max(plan[0])),
        ("bucket_bytes_at_quarter", bucket[1]),
        ("bucket_bytes_at_cap", bucket[2]),
        ("fixed_window_bytes_worst", fixed[0]),
        ("sliding_window_bytes_worst", sliding[0]),
    ]
}

fn resident() -> f64 {
    memory_of(std::process::id()) as f64
}

/// Adds keys up to the default cap, and looks at the memory after every 10,000 from 50,000 on.
fn per_key(mut add: impl FnMut(std::ops::Range<usize>)) {
    const STEP: usize = 10_000;
    let (before, mut bytes) = (resident(), Vec::new());
    for keys in (STEP..=DEFAULT_CAP).step_by(STEP) {
        add(keys - STEP..keys);
        bytes.push((resident() - before) / keys as f64);
    }
    let at = |keys: usize| bytes[keys / STEP - 1];
    let worst = bytes[50_000 / STEP - 1..].iter().copied().fold(0.0, f64::max);
    let (quarter, cap) = (at(DEFAULT_CAP / 4), at(DEFAULT_CAP));
    println!(
        "{worst:.1} bytes a key at worst, {quarter:.1} at a quarter of the cap, {cap:.1} at it"
    );
}

fn in_megabytes<T>(work: impl FnOnce() -> T) {
    let before = resident();
    let _kept = work();
    println!("{:.1} MB", (resident() - before) / 1e6);
}

pub fn fill(case: &str) {
    let clock = ManualClock::new();
    let rule = |name: &str, limit| Rule::new(name, Key::manual(), limit);
    let limiter = |rule| Limiter::builder(rule).clock(clock.clone()).build().unwrap();
    let ours = |limit| limiter(rule("fill", limit));
    let once_each = |limiter: &Limiter, keys: std::ops::Range<usize>| {
        keys.for_each(|key| drop(limiter.try_acquire_sync(token(key), 1).unwrap()));
    };
    let fill_with = |limiter: Limiter| per_key(|keys| once_each(&limiter, keys));
    let (bucket, pro) = (Limit::token_bucket(RATE), Plan::rate(Rate::per_hour(5000)));
    let quota = Quota::per_hour(NonZeroU32::MIN);
    match case {
        "token bucket" => fill_with(ours(bucket)),
        "named plan" => fill_with(
            limiter(rule("fill", bucket).plans([("pro", pro)])).with_plan(Plan::named("pro")),
        ),
        "plan given as numbers" => fill_with(ours(bucket).with_plan(pro)),
        "fixed window" => fill_with(ours(Limit::fixed_window(RATE))),
        "sliding window" => fill_with(ours(Limit::sliding_window(RATE))),
        "sliding window, every cell used" => {
            let (limiter, before) = (ours(Limit::sliding_window(RATE)), resident());
            for _ in 0..12 {
                once_each(&limiter, 0..DEFAULT_CAP / 4);
                clock.advance(Duration::from_secs(360));
            }
            let bytes = (resident() - before) / (DEFAULT_CAP / 4) as f64;
            println!("{bytes:.1} bytes a key at a quarter of the cap");
        }
        "governor, addresses" => {
            let theirs = RateLimiter::keyed(quota);
            per_key(|keys| keys.for_each(|key| theirs.check_key(&address(key)).unwrap()));
        }
        "governor, tokens" => {
            let theirs = RateLimiter::keyed(quota);
            per_key(|keys| keys.for_each(|key| theirs.check_key(&token(key)).unwrap()));
        }
        "10,000 rules" => in_megabytes(|| {
            let rules = (0..10_000).map(|number| {
                Rule::new(format!("r{number}"), Key::ip(), bucket.clone())
                    .route(format!("/r{number}"))
            });
            RateLimitLayer::new(
                rules.fold(Policy::builder(), |all, rule| all.rule(rule)).build().unwrap(),
            )
        }),
        "100,000 rule names" => in_megabytes(|| {
            let layer = RateLimitLayer::per_ip(RATE);
            for number in 1..=100_000 {
                let rule = rule(&format!("r{number}"), Limit::token_bucket(Rate::per_hour(number)));
                once_each(&limiter(rule.clone()), 0..1);
                layer.reload(Policy::builder().rule(rule).build().unwrap()).unwrap();
            }
            layer
        }),
        "20,000 logs of 600" => in_megabytes(|| {
            let limiter = ours(Limit::sliding_log(RATE));
            for _ in 0..600 {
                once_each(&limiter, 0..20_000);
                clock.advance(Duration::from_secs(1));
            }
            limiter
        }),
        "a flood, and three days later" => {
            let (limiter, before) = (ours(Limit::fixed_window(RATE)), resident());
            once_each(&limiter, 0..DEFAULT_CAP);
            let flooded = (resident() - before) / 1e6;
            for _ in 0..3 * 86_400 / 10 {
                clock.advance(Duration::from_secs(10));
                once_each(&limiter, 0..1);
            }
            let (later, keys) = ((resident() - before) / 1e6, limiter.snapshot().rules[0].keys);
            println!("{flooded:.1} MB, then {later:.1} MB and {keys} keys");
        }
        _ => panic!("no case {case:?}"),
    }
}
