//! Where fixed windows turn: at whole periods or calendar months from an anchor.

use crate::time::{Nanos, SECOND};

const SECONDS_PER_DAY: i64 = 86_400;

/// A date and time at which a fixed window begins, such as a customer's billing day. Windows also
/// begin at every whole period before and after it.
///
/// ```
/// # use tower_sluice::Anchor;
/// let japanese_midnight: Anchor = "2027-01-01T00:00:00+09:00".parse()?;
/// let billing_day: Anchor = "2026-10-31".parse()?; // midnight UTC
/// let signed_up = Anchor::from(std::time::SystemTime::now());
/// # Ok::<(), tower_sluice::Error>(())
/// ```
///
/// A month that is anchored on the 31st turns on the last day of shorter months, and then returns to
/// the 31st. The offset is fixed, and follows no daylight saving. Anchors are whole seconds from 1970 to 2105.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
// Six bytes, so that an optional one takes a single word of a plan's numbers.
#[repr(Rust, packed(2))]
pub struct Anchor {
    pub(crate) unix_seconds: u32,
    /// How far the local time is ahead of UTC.
    pub(crate) offset_minutes: i16,
}

impl Anchor {
    /// What windows are aligned to when they have no anchor.
    pub(crate) const EPOCH: Self = Self { unix_seconds: 0, offset_minutes: 0 };

    /// How long after a multiple of `period` since the epoch each window turns.
    pub(crate) fn phase(self, period: Nanos) -> Nanos {
        Nanos::from(self.unix_seconds) * SECOND % period
    }

    /// The day of the month on which windows turn, counted from 0, and the seconds from that day's
    /// start in UTC until they do. The offset can make those negative, or more than a day.
    pub(crate) fn day_and_shift(self) -> (i64, i64) {
        let offset = i64::from(self.offset_minutes) * 60;
        let local = i64::from(self.unix_seconds) + offset;
        let day = local.div_euclid(SECONDS_PER_DAY);
        (day - month_holding(day).0, local.rem_euclid(SECONDS_PER_DAY) - offset)
    }

    /// The end of the window of one `period` that holds `time`.
    pub(super) fn end_of_period(self, time: Nanos, period: Nanos) -> Nanos {
        let since_start = (time % period + period - self.phase(period)) % period;
        time.saturating_add(period - since_start)
    }

    /// The end of the month-long window that holds `time`.
    pub(super) fn end_of_month(self, time: Nanos) -> Nanos {
        let (day_of_month, shift) = self.day_and_shift();
        let today = ((time / SECOND).cast_signed() - shift).div_euclid(SECONDS_PER_DAY);
        let turning_day = |(first, length): (i64, i64)| first + day_of_month.min(length - 1);
        let (first, length) = month_holding(today);
        let mut day = turning_day((first, length));
        if day <= today {
            day = turning_day(month_holding(first + length));
        }
        (day * SECONDS_PER_DAY + shift).cast_unsigned().saturating_mul(SECOND)
    }
}

/// In days since the epoch. `month` and `day` count from 1.
pub(crate) fn days_since_epoch(year: i64, month: u8, day: u8) -> i64 {
    let days_before: i64 = month_lengths(year).into_iter().take(usize::from(month) - 1).sum();
    first_day_of(year) + days_before + i64::from(day) - 1
}

/// The first day and the length of the month that holds `day`, which is in 1969 or later.
fn month_holding(day: i64) -> (i64, i64) {
    // Too early by at most three years.
    let mut year = 1969 + day / 366;
    while first_day_of(year + 1) <= day {
        year += 1;
    }
    let mut first = first_day_of(year);
    for length in month_lengths(year) {
        if day < first + length {
            return (first, length);
        }
        first += length;
    }
    unreachable!("the year holds the day")
}

fn month_lengths(year: i64) -> [i64; 12] {
    let february = first_day_of(year + 1) - first_day_of(year) - 337;
    [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
}

/// In days since the epoch.
fn first_day_of(year: i64) -> i64 {
    let leap_years_before = |year: i64| (year - 1) / 4 - (year - 1) / 100 + (year - 1) / 400;
    365 * (year - 1970) + leap_years_before(year) - leap_years_before(1970)
}

#[cfg(test)]
pub(crate) mod tests {
    use jiff::tz::Offset;
    use jiff::{Timestamp, ToSpan};

    use super::*;
    use crate::time::DAY;

    /// Anchors on every day of the month, each with the turns that jiff gives it: for some years before
    /// and after, and across 2100, which is no leap year.
    pub(crate) fn anchors_and_turns() -> impl Iterator<Item = (Anchor, Vec<Nanos>)> {
        let times = [("00:00:00", 0), ("00:30:00", 14), ("23:59:59", -12), ("09:15:07", 9)];
        (1..=31).flat_map(move |day| {
            times.map(|(time, hours)| {
                let text = format!("2027-01-{day:02}T{time}{hours:+03}:00");
                let offset = Offset::constant(hours);
                let start = offset.to_datetime(text.parse().unwrap());
                let turn = |months: i32| {
                    offset.to_timestamp(start + months.months()).unwrap().as_nanosecond() as Nanos
                };
                (text.parse().unwrap(), (-36..=15).chain(876..=880).map(turn).collect())
            })
        })
    }

    #[test]
    fn anchored_months_agree_with_jiff() {
        for (anchor, turns) in anchors_and_turns() {
            for pair in turns.windows(2).filter(|pair| pair[1] - pair[0] < 32 * DAY) {
                for time in (pair[0]..pair[1]).step_by(DAY as usize).chain([pair[1] - 1]) {
                    assert_eq!(anchor.end_of_month(time), pair[1], "{anchor:?} at {time}");
                }
            }
        }
    }

    #[test]
    fn calendar_months_agree_with_jiff_on_every_day_until_2200() {
        for day in 0..84_000 {
            let date =
                Offset::UTC.to_datetime(Timestamp::from_second(day * 86_400).unwrap()).date();
            let days_left = i64::from(date.days_in_month() - date.day()) + 1;
            let expected = (day + days_left) as u64 * DAY;
            assert_eq!(Anchor::EPOCH.end_of_month(day as u64 * DAY), expected, "{date}");
            assert_eq!(Anchor::EPOCH.end_of_month((day as u64 + 1) * DAY - 1), expected, "{date}");
        }
    }
}
