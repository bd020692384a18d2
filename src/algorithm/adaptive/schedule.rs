//! When to measure the unloaded latency again.
//!
//! A search shows that latency only if the service's queue empties, so every instance that shares the
//! service must search at once. They need no messages for that: a search begins at a multiple of its
//! period by the date, and every period is a power of two seconds. Instances whose periods differ still
//! meet at each multiple of the longest.

use crate::time::{Nanos, SECOND};

/// A search idles half the workers for about six latencies, which then costs 1% of the goodput.
const LATENCIES_IN_PERIOD: f64 = 300.0;

/// The least is far above the error of clocks that NTP keeps. The most, 18 hours, keeps the arithmetic in range.
const MIN_PERIOD: Nanos = 4 * SECOND;
const MAX_PERIOD: Nanos = (1 << 16) * SECOND;

/// The time from `date` until the next search, for calls that take `latency`.
pub(super) fn time_to_search(date: Nanos, latency: f64) -> Nanos {
    let wanted = ((LATENCIES_IN_PERIOD * latency) as Nanos).clamp(MIN_PERIOD, MAX_PERIOD);
    let period = wanted.div_ceil(SECOND).next_power_of_two() * SECOND;
    period - date % period
}
