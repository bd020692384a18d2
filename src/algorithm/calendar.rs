use crate::time::{DAY, Nanos};

/// The first instant of the UTC month after the one that holds `time`.
pub(super) fn end_of_month(time: Nanos) -> Nanos {
    let today = time / DAY;
    // Too early by at most two years.
    let mut year = 1970 + today / 366;
    while first_day_of(year + 1) <= today {
        year += 1;
    }
    let february = first_day_of(year + 1) - first_day_of(year) - 337;
    let mut day = first_day_of(year);
    for length in [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] {
        if day <= today {
            day += length;
        }
    }
    day.saturating_mul(DAY)
}

/// In days since the epoch.
fn first_day_of(year: u64) -> u64 {
    let leap_years_before = |year: u64| (year - 1) / 4 - (year - 1) / 100 + (year - 1) / 400;
    365 * (year - 1970) + leap_years_before(year) - leap_years_before(1970)
}

#[cfg(test)]
mod tests {
    use super::*;
    use jiff::{Timestamp, tz::Offset};

    #[test]
    fn agrees_with_jiff_on_every_day_until_2200() {
        for day in 0..84_000 {
            let date =
                Offset::UTC.to_datetime(Timestamp::from_second(day * 86_400).unwrap()).date();
            let days_left = i64::from(date.days_in_month() - date.day()) + 1;
            let expected = (day + days_left) as u64 * DAY;
            assert_eq!(end_of_month(day as u64 * DAY), expected, "{date}");
            assert_eq!(end_of_month((day as u64 + 1) * DAY - 1), expected, "{date}");
        }
    }
}
