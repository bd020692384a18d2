//! The adaptive concurrency limit.

#[path = "../support/backend.rs"]
#[expect(dead_code, reason = "the benchmark uses the rest")]
mod backend;
mod features;
mod layer_gate;
#[path = "../support/simulation.rs"]
mod simulation;
mod targets;
mod timing;
mod traffic;
#[path = "../support/workloads.rs"]
pub mod workloads;

use tower_sluice::{Adaptive, Key, Limit, Reason, Refusal, Rule};

use crate::harness::*;

#[test]
fn a_full_limit_refuses_with_503_and_tells_no_quota() {
    let limit = Limit::adaptive(Adaptive::new().initial(2));
    let app = App::new([Rule::new("backend", Key::global(), limit)]);
    let answers = [(); 3].map(|()| app.answer(get("/")));
    assert_eq!(answers.each_ref().map(|answer| answer.status().as_u16()), [200, 200, 503]);
    assert_eq!(answers[2].extensions().get::<Refusal>().unwrap().reason(), Reason::Overloaded);
    assert!(answers.iter().all(|answer| header(answer, "ratelimit").is_empty()));
    assert_eq!(app.layer.snapshot().rules[0].adaptive_limit, Some(2));
}

#[test]
fn bad_bounds_are_errors_that_name_the_setting() {
    let new = Adaptive::new;
    for (bounds, setting) in [
        (new().max(0), "max"),
        (new().max(1_000_001), "max"),
        (new().min(0), "min"),
        (new().min(11).max(10), "min"),
        (new().min(5).initial(4), "initial"),
        (new().max(1000).initial(1001), "initial"),
    ] {
        let rule = Rule::new("backend", Key::global(), Limit::adaptive(bounds));
        let error = policy([rule]).build().unwrap_err().to_string();
        assert!(error.contains(&format!("`{setting}`")), "{error}");
    }
}

#[cfg(feature = "toml")]
#[test]
fn a_file_gives_the_bounds_and_bad_ones_are_errors() {
    let read = |value: &str| {
        let file = format!("[[rule]]\nname = 'backend'\nkey = 'global'\nconcurrency = {value}");
        tower_sluice::PolicyReader::new().parse(&file)
    };
    for (value, slots) in [("'adaptive'", 30), ("{ max = 5 }", 5), ("{ initial = 3, min = 2 }", 3)]
    {
        let clock = tower_sluice::ManualClock::new();
        let layer =
            tower_sluice::RateLimitLayer::builder(read(value).unwrap()).clock(clock.clone());
        let app = App { layer: layer.build().unwrap(), clock };
        let answers = [(); 30].map(|()| app.answer(get("/")));
        assert_eq!(answers.iter().filter(|answer| answer.status() == 200).count(), slots);
    }
    for (value, word) in [
        ("'adaptiv'", "\"adaptive\""),
        ("{ min = 9, max = 3 }", "`min`"),
        ("{ initial = 0 }", "`initial`"),
        ("{ maximum = 3 }", "maximum"),
    ] {
        let error = read(value).unwrap_err().to_string();
        assert!(error.contains(word), "{error}");
    }
}
