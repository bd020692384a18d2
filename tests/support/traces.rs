//! The recorded answers of other libraries, in tests/traces.

use std::path::PathBuf;
use std::time::Duration;

pub const NAMES: [&str; 7] = [
    "go-reject",
    "go-delay",
    "go-leaky",
    "guava-bursty",
    "guava-warm-up",
    "limits-fixed-window",
    "limits-sliding-log",
];

pub fn path(name: &str, extension: &str) -> PathBuf {
    format!("{}/tests/traces/{name}.{extension}", env!("CARGO_MANIFEST_DIR")).into()
}

/// Each arrival's time since the epoch, its cost, and its wait in seconds unless it is refused.
pub fn arrivals(name: &str) -> Vec<(Duration, u64, Option<f64>)> {
    let arrival = |line: &str| {
        let fields: Vec<_> = line.split(',').collect();
        (
            Duration::from_micros(fields[0].replace('.', "").parse().unwrap()),
            fields[1].parse().unwrap(),
            fields[2].parse().ok(),
        )
    };
    std::fs::read_to_string(path(name, "csv")).unwrap().lines().skip(1).map(arrival).collect()
}

pub fn assert_matches(name: &str, waits: &[Option<f64>]) {
    assert_eq!(waits.len(), 600);
    for (index, ((.., expected), wait)) in arrivals(name).into_iter().zip(waits).enumerate() {
        let agrees = expected
            .zip(*wait)
            .map_or(expected == *wait, |(expected, wait)| (expected - wait).abs() <= 0.001);
        assert!(agrees, "{name}, line {}: {wait:?}, expected {expected:?}", index + 2);
    }
}

/// Runs a trace through `limiter`, whose `clock` stands at the epoch.
pub async fn check(name: &str, limiter: &tower_sluice::Limiter, clock: &tower_sluice::ManualClock) {
    let (mut now, mut reservations) = (Duration::ZERO, Vec::new());
    let may_wait = std::fs::read_to_string(path(name, "toml")).unwrap().contains("max_wait");
    let mut waits = Vec::new();
    for (time, cost, _) in arrivals(name) {
        clock.advance(time - std::mem::replace(&mut now, time));
        waits.push(if may_wait {
            let reservation = limiter.reserve((), cost).await.ok();
            let wait =
                reservation.as_ref().map(|reservation| reservation.wait().unwrap().as_secs_f64());
            reservations.push(reservation);
            wait
        } else {
            limiter.try_acquire((), cost).await.ok().map(|_| 0.0)
        });
    }
    assert_matches(name, &waits);
}
