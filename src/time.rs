//! The unit of time that the whole crate computes in.

use std::time::{Duration, SystemTime};

/// A length of time, or an instant counted from the Unix epoch.
pub(crate) type Nanos = u64;

pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000 * MILLISECOND;
pub(crate) const MINUTE: Nanos = 60 * SECOND;
pub(crate) const HOUR: Nanos = 60 * MINUTE;
pub(crate) const DAY: Nanos = 24 * HOUR;
pub(crate) const YEAR: Nanos = 365 * DAY;
pub(crate) const FOREVER: Nanos = Nanos::MAX;

pub(crate) fn since_epoch(time: SystemTime) -> Nanos {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanos)
}

pub(crate) fn nanos(duration: Duration) -> Nanos {
    saturate(duration.as_nanos())
}

#[inline]
pub(crate) fn saturate(wide: u128) -> u64 {
    u64::try_from(wide).unwrap_or(u64::MAX)
}

/// `value · numerator / denominator`, rounded up.
#[inline]
pub(crate) fn scale_up(value: u64, numerator: u64, denominator: u64) -> u64 {
    match value.checked_mul(numerator) {
        Some(product) => product.div_ceil(denominator.max(1)),
        None => saturate(
            (u128::from(value) * u128::from(numerator)).div_ceil(u128::from(denominator.max(1))),
        ),
    }
}

/// `value · numerator / denominator`, rounded down.
#[inline]
pub(crate) fn scale_down(value: u64, numerator: u64, denominator: u64) -> u64 {
    match value.checked_mul(numerator) {
        Some(product) => product / denominator.max(1),
        None => {
            saturate(u128::from(value) * u128::from(numerator) / u128::from(denominator.max(1)))
        }
    }
}

/// The retry time where the true one cannot be known.
pub(crate) const UNKNOWN_WAIT: Nanos = SECOND;
