//! The controller under inputs that no simulation gives it. Its behaviour is tested through the layer.

use super::controller::{Bounds, Controller};
use crate::algorithm::interface::{CallResult, Completion};
use crate::time::{DAY, MILLISECOND, Nanos, SECOND};

const COMPLETIONS: [Completion; 8] = [
    Completion::Succeeded,
    Completion::Failed,
    Completion::Throttled,
    Completion::Unavailable,
    Completion::TimedOut,
    Completion::Abandoned,
    Completion::LeftSilentStream,
    Completion::RefusedFurtherIn,
];
const WIDE: Bounds = Bounds { min: 1, max: 1000 };

#[test]
fn any_input_leaves_the_limit_within_its_bounds() {
    let times = [0, 1, MILLISECOND, 20 * MILLISECOND, SECOND, DAY];
    let mut enforced = 0;
    for seed in 0..90 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bounds = [WIDE, Bounds { min: 7, max: 7 }, Bounds { min: 1, max: 1_000_000 }];
        let bounds = bounds[seed as usize % 3];
        let mut now: Nanos = if seed % 5 == 0 { Nanos::MAX - 100 * DAY } else { 0 };
        let mut controller = Controller::new(bounds, (seed % 2 == 0).then_some(7), now);
        // Each phase is steady for long enough that the controller acts on it.
        for _ in 0..30 {
            let (step, mut latency) = (times[random.usize(..6)], times[random.usize(..6)]);
            let (loss, held_up) = (random.f64().powi(4), random.f64().powi(2));
            let (failure, date) = (COMPLETIONS[random.usize(..8)], random.u64(..));
            let (is_queueing, never_awaited) = (random.bool(), random.bool());
            for call in 0..random.u64(..600) {
                now = now.saturating_add(step);
                latency += if is_queueing { step } else { 0 };
                let in_flight =
                    if is_queueing { controller.slots().min(2 * call) } else { random.u64(..3) };
                controller.on_arrival(now, || date, in_flight, random.f64() < held_up);
                let completion = if random.f64() < loss { failure } else { Completion::Succeeded };
                controller.on_completion(
                    now,
                    in_flight,
                    CallResult { completion, latency, never_awaited },
                );
                assert!((bounds.min..=bounds.max).contains(&controller.slots()), "seed {seed}");
                enforced += u32::from(controller.evidence().is_some());
            }
        }
    }
    assert!(enforced > 50_000, "the limit was enforced for only {enforced} calls");
}

/// The limit after 20 s in which up to 20 calls are in flight, and each ends with `completion` after `latency`.
fn limit_after(completion: Completion, latency: Nanos) -> u64 {
    let mut controller = Controller::new(WIDE, None, 0);
    for now in (0..20_000).map(|step| step * MILLISECOND) {
        let in_flight = controller.slots().min(20);
        controller.on_arrival(now, || now, in_flight, in_flight < 20);
        controller.on_completion(
            now,
            in_flight,
            CallResult { completion, latency, never_awaited: false },
        );
    }
    controller.slots()
}

#[test]
fn only_refusals_by_the_service_and_long_waits_lower_the_limit() {
    use Completion::*;
    for completion in [Failed, Abandoned, LeftSilentStream, RefusedFurtherIn] {
        assert_eq!(limit_after(completion, MILLISECOND), WIDE.max, "{completion:?}");
    }
    for completion in [Throttled, Unavailable, TimedOut] {
        assert_eq!(limit_after(completion, MILLISECOND), 1, "{completion:?}");
    }
    for completion in [Failed, Abandoned, Unavailable, TimedOut] {
        assert_eq!(limit_after(completion, SECOND), 1, "{completion:?}");
    }
    for completion in [LeftSilentStream, RefusedFurtherIn] {
        assert_eq!(limit_after(completion, SECOND), WIDE.max, "{completion:?}");
    }
}
