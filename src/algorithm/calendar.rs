//! When aligned and anchored windows end and the next ones begin. Each such moment is an *edge*.
//!
//! Edges lie at whole periods from the anchor. Months and years are those of the calendar, and so are
//! days and weeks in a named zone. Any other period is elapsed time.

use jiff::Span;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::anchor::Anchor;
use crate::time::{DAY, Nanos, SECOND, YEAR};

const WEEK: Nanos = 7 * DAY;
/// Without an anchor, weeks are counted from the first Monday of 1970, and all else from 1 January.
const FIRST_MONDAY: Anchor = Anchor::utc(4 * 86_400);
const NEW_YEAR: Anchor = Anchor::utc(0);
/// The mean length of a Gregorian month, for a first guess at which window holds a time.
const MEAN_MONTH: Nanos = 2_629_746 * SECOND;

pub(crate) enum Calendar {
    /// The edges lie `phase` after each multiple of `period` since the epoch.
    Even {
        period: Nanos,
        phase: Nanos,
    },
    Uneven(UnevenEdges),
}

/// Edges whose distance varies, with the length of months or with daylight saving.
pub(crate) struct UnevenEdges {
    anchor: DateTime,
    zone: TimeZone,
    step: Span,
    mean_step: Nanos,
}

impl Calendar {
    /// `months` is 0 for a period of fixed length.
    pub(super) fn new(period: Nanos, months: u8, anchor: Option<Anchor>) -> Self {
        let is_years = months == 0 && period.is_multiple_of(YEAR);
        let months = if is_years { period / YEAR * 12 } else { months.into() };
        let is_weeks = months == 0 && period.is_multiple_of(WEEK);
        let anchor = anchor.unwrap_or(if is_weeks { FIRST_MONDAY } else { NEW_YEAR });
        let uneven = |step, mean_step| {
            Self::Uneven(UnevenEdges {
                anchor: anchor.local(),
                zone: anchor.zone(),
                step,
                mean_step,
            })
        };
        if months > 0 {
            return uneven(Span::new().months(months.cast_signed()), months * MEAN_MONTH);
        }
        let start = match anchor.unix_seconds_at_fixed_offset() {
            Some(seconds) => seconds * SECOND.cast_signed(),
            None if period.is_multiple_of(DAY) => {
                return uneven(Span::new().days((period / DAY).cast_signed()), period);
            }
            None => instant(&anchor.zone(), anchor.local()) as i64,
        };
        Self::Even { period, phase: start.rem_euclid(period.cast_signed()).cast_unsigned() }
    }

    /// The first edge after `time`.
    pub(crate) fn end_of_window(&self, time: Nanos) -> Nanos {
        match self {
            Self::Even { period, phase } => {
                time.saturating_add(period - (time % period + period - phase) % period)
            }
            Self::Uneven(edges) => edges.around(time, 1).next().unwrap_or(Nanos::MAX),
        }
    }
}

impl UnevenEdges {
    /// The edges in order. With a `first` of 0 they begin at the start of the window that holds `time`,
    /// with 1 at its end, and with −1 a window earlier.
    pub(crate) fn around(&self, time: Nanos, first: i64) -> impl Iterator<Item = Nanos> {
        let time = i128::from(time);
        let mut number = (time - self.edge(0)).div_euclid(self.mean_step.into()) as i64;
        while self.edge(number) > time {
            number -= 1;
        }
        while self.edge(number + 1) <= time {
            number += 1;
        }
        (number + first..).map(|number| self.edge(number).clamp(0, Nanos::MAX.into()) as Nanos)
    }

    /// Each edge is counted from the anchor itself, so that the 31st comes back after February.
    fn edge(&self, number: i64) -> i128 {
        instant(&self.zone, self.anchor.saturating_add(self.step * number))
    }
}

/// The Unix time of `local` in `zone`, in nanoseconds. A time that daylight saving skips moves
/// forward by the length of the gap, and a time that it repeats counts as its first occurrence.
fn instant(zone: &TimeZone, local: DateTime) -> i128 {
    zone.to_timestamp(local).map_or(i128::MAX, |time| time.as_nanosecond())
}
