//! The controller under inputs that no simulation gives it. Its behaviour is tested through the layer.

use super::controller::Controller;
use super::steering::Bounds;
use crate::algorithm::interface::{CallResult, Completion};
use crate::time::{DAY, MILLISECOND, Nanos, SECOND};

const COMPLETIONS: [Completion; 7] = [
    Completion::Succeeded,
    Completion::Failed,
    Completion::Throttled,
    Completion::Unavailable,
    Completion::TimedOut,
    Completion::Abandoned,
    Completion::RefusedFurtherIn,
];
const WIDE: Bounds = Bounds { min: 1, max: 1000 };

#[test]
fn any_input_leaves_the_limit_within_its_bounds() {
    let times = [0, 1, MILLISECOND, 20 * MILLISECOND, SECOND, DAY];
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bounds = [WIDE, Bounds { min: 7, max: 7 }, Bounds { min: 1, max: 1_000_000 }];
        let bounds = bounds[seed as usize % 3];
        let mut now: Nanos = if seed % 5 == 0 { Nanos::MAX - 100 * DAY } else { 0 };
        let mut controller = Controller::new(7, now);
        // Each phase is steady for long enough that the controller acts on it.
        for _ in 0..30 {
            let (step, latency) = (times[random.usize(..6)], times[random.usize(..6)]);
            let (loss, held_up) = (random.f64().powi(4), random.f64().powi(2));
            let failure = COMPLETIONS[random.usize(..7)];
            let is_full = random.bool();
            for _ in 0..random.usize(..600) {
                now = now.saturating_add(step);
                let in_flight = if is_full { controller.limit() } else { random.u64(..3) };
                controller.on_arrival(bounds, now, in_flight, random.f64() < held_up);
                let completion = if random.f64() < loss { failure } else { Completion::Succeeded };
                let result = CallResult { completion, latency };
                controller.on_completion(bounds, now, in_flight, result);
                assert!((bounds.min..=bounds.max).contains(&controller.limit()), "seed {seed}");
                assert_ne!(controller.unloaded_latency(), Some(0), "seed {seed}");
            }
            if random.usize(..10) == 0 {
                now /= 2;
                controller.restart_clock(now);
            }
        }
    }
}

/// The limit after a second in which every call of a full limit ends in this way.
fn limit_after(completion: Completion, latency: Nanos) -> u64 {
    let mut controller = Controller::new(20, 0);
    for now in (0..1000).map(|step| step * MILLISECOND) {
        let in_flight = controller.limit();
        controller.on_arrival(WIDE, now, in_flight, true);
        let result = CallResult { completion, latency };
        controller.on_completion(WIDE, now, in_flight, result);
    }
    controller.limit()
}

#[test]
fn only_refusals_by_the_service_and_long_waits_lower_the_limit() {
    use Completion::*;
    for completion in [Failed, Abandoned, RefusedFurtherIn] {
        assert_eq!(limit_after(completion, MILLISECOND), 20, "{completion:?}");
    }
    for completion in [Throttled, Unavailable, TimedOut] {
        assert!(limit_after(completion, MILLISECOND) < 10, "{completion:?}");
    }
    for completion in [Failed, Abandoned, Unavailable, TimedOut] {
        assert_eq!(limit_after(completion, SECOND), 1, "{completion:?}");
    }
    assert_eq!(limit_after(RefusedFurtherIn, SECOND), 20);
}
