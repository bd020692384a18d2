//! A property of reloading, for any store.

use std::time::Duration;

use tower_sluice::{Key, Limit, Policy, Rate, RateLimitLayer, Rule};

type WithRate = fn(Rate) -> Limit;

/// Each algorithm, and the most periods that a request of cost 1 can have to wait under it.
const ALGORITHMS: [(WithRate, f64); 8] = [
    (Limit::token_bucket, 1.0),
    (|rate| Limit::token_bucket(rate).pay_later(true), 1.0),
    (|rate| Limit::token_bucket(rate).warm_up(Duration::from_secs(5)), 3.0),
    (Limit::leaky_bucket, 1.0),
    (Limit::fixed_window, 1.0),
    (|rate| Limit::fixed_window(rate).aligned(true), 1.0),
    (Limit::sliding_window, 1.1),
    (Limit::sliding_log, 1.0),
];

/// Spends a key, changes its rule's count and period, and checks the retry time that it then gets:
/// it is no more than the new numbers could need, too early is refused, and on time passes.
/// `advance` moves the clock of the layer's store.
pub async fn retry_times_are_true_after_any_reload(
    layer: &RateLimitLayer,
    advance: impl Fn(Duration),
) {
    let mut random = fastrand::Rng::with_seed(7);
    let mut refusals = 0;
    for (case, (algorithm, most_periods)) in ALGORITHMS.iter().cycle().take(240).enumerate() {
        let reload = |random: &mut fastrand::Rng| {
            let count = random.choice([1, 2, 3, 10, 1000]).unwrap();
            let period = Duration::from_secs(random.choice([1, 3, 60, 3600, 86_400]).unwrap());
            let rule = Rule::new("reloaded", Key::manual(), algorithm(Rate::new(count, period)));
            layer.reload(Policy::builder().rule(rule).build().unwrap()).unwrap();
            period
        };
        let period = reload(&mut random);
        let limiter = layer.limiter("reloaded").unwrap();
        let retry_after = async || limiter.try_acquire(case, 1).await.err()?.retry_after();
        for _ in 0..12 {
            retry_after().await;
            advance(Duration::from_millis(random.u64(..period.as_millis() as u64 / 100)));
        }
        let period = reload(&mut random);
        advance(Duration::from_millis(random.choice([0, 1, 400, 3000]).unwrap()));
        for _ in 0..12 {
            let Some(wait) = retry_after().await else { continue };
            let (wait, step) = (
                Duration::from_micros(wait.as_nanos().div_ceil(1000) as u64),
                Duration::from_micros(2),
            );
            assert!(
                wait <= period.mul_f64(*most_periods) + step,
                "case {case}: {wait:?} of {period:?}"
            );
            advance(wait.saturating_sub(step));
            assert!(wait <= step || retry_after().await.is_some(), "case {case}: it passed early");
            advance(step);
            assert_eq!(retry_after().await, None, "case {case}: it was refused on time");
            refusals += 1;
            break;
        }
    }
    assert!(refusals > 150, "only {refusals} cases were refused");
}
