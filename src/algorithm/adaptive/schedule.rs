//! When to probe for the unloaded latency.
//!
//! A probe shows the unloaded latency only if the service's queue empties, so every instance that
//! shares the service must probe at once. They need no messages for that: a probe begins at a multiple
//! of its period by the date, and every period is a power of two seconds. Instances whose periods
//! differ still meet at each multiple of the longest.

use crate::time::{Nanos, SECOND};

/// A probe lasts this fraction of its period. At 70% of capacity, that costs 2% of the goodput.
const PROBES_IN_PERIOD: u64 = 16;

/// The period is at least this many call lengths, so that a probe lasts a dozen: enough to drain
/// the queue and then measure.
const CALLS_IN_PERIOD: f64 = 200.0;

/// A probe then lasts 250 ms, which is well above the error of clocks that NTP keeps.
const MIN_PERIOD: Nanos = 4 * SECOND;

/// About 18 hours. It keeps the arithmetic in range.
const MAX_PERIOD: Nanos = (1 << 16) * SECOND;

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    period: Nanos,
    /// When the next probe is due, or the present one ends.
    pub next: Nanos,
}

impl Schedule {
    pub(super) const NEVER: Self = Self { period: MAX_PERIOD, next: Nanos::MAX };

    /// Plans the next probe, for calls that take `call_length`. An estimate that is not yet
    /// confirmed is checked in half the time, and never lengthens the period.
    pub(super) fn plan(&mut self, now: Nanos, call_length: f64, is_confirmed: bool) {
        let wanted = CALLS_IN_PERIOD * call_length / if is_confirmed { 1.0 } else { 2.0 };
        let seconds = (wanted as Nanos).clamp(MIN_PERIOD, MAX_PERIOD).div_ceil(SECOND);
        let period = seconds.next_power_of_two() * SECOND;
        self.period = if is_confirmed { period } else { period.min(self.period) };
        self.next = (now - now % self.period).saturating_add(self.period);
    }

    /// When the probe that is due ends. `None` if a quarter of it has gone by with no request.
    pub(super) fn end_of_probe(&self, now: Nanos) -> Option<Nanos> {
        debug_assert!(now >= self.next, "a probe is due");
        let length = self.period / PROBES_IN_PERIOD;
        (now - self.next < length / 4).then_some(self.next.saturating_add(length))
    }
}
