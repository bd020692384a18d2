//! When to measure the unloaded latency again.
//!
//! A search finds the unloaded latency only if the service's queue empties, so every instance that
//! shares the service must search at once. The instances need no messages for that: a search begins
//! when the date (the wall clock) is a multiple of its period, and every period is a power of two
//! seconds. Instances whose periods differ still meet at each multiple of the longest.

use crate::time::{Nanos, SECOND};

/// The period between searches, in latencies. A search idles half the workers for about six
/// latencies, so this period costs 1% of the goodput.
const LATENCIES_IN_PERIOD: f64 = 300.0;

/// `MIN_PERIOD` is far above the error of clocks that NTP keeps. `MAX_PERIOD`, 18 hours, prevents overflow.
const MIN_PERIOD: Nanos = 4 * SECOND;
const MAX_PERIOD: Nanos = (1 << 16) * SECOND;

/// The time from `date` until the next search, for calls that take `latency`.
pub(super) fn time_to_search(date: Nanos, latency: f64) -> Nanos {
    let wanted = ((LATENCIES_IN_PERIOD * latency) as Nanos).clamp(MIN_PERIOD, MAX_PERIOD);
    let period = wanted.div_ceil(SECOND).next_power_of_two() * SECOND;
    period - date % period
}
