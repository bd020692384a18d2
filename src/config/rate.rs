use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::units::{Decimal, Span, parse_duration};
use crate::error::{Error, require};
use crate::time::{DAY, HOUR, MINUTE, Nanos, SECOND, YEAR, nanos};

/// Redis computes in doubles, which hold whole numbers up to here.
pub(crate) const MAX_COUNT: u64 = 1 << 53;
pub(crate) const MAX_PERIOD: Nanos = 10 * YEAR;
pub(crate) const MAX_MONTHS: u32 = 120;

/// A count per period, from one in ten years to 10⁹ a second. A count of 0 refuses everything.
///
/// ```
/// # use {std::time::Duration, tower_sluice::Rate};
/// assert_eq!("100/s".parse(), Ok(Rate::per_second(100)));
/// assert_eq!("5 per 15 minutes".parse(), Ok(Rate::new(5, Duration::from_secs(900))));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rate {
    pub(super) count: Decimal,
    pub(super) period: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Period {
    Fixed(Nanos),
    Months(u32),
}

impl Rate {
    /// `count` in each `period`. To a fixed window that is aligned or anchored, 7 days are a week of
    /// the calendar and 365 days are a year.
    pub fn new(count: u64, period: Duration) -> Self {
        Self::per(count, Period::Fixed(nanos(period)))
    }

    /// `count` a second.
    pub const fn per_second(count: u64) -> Self {
        Self::per(count, Period::Fixed(SECOND))
    }

    /// `count` a minute.
    pub const fn per_minute(count: u64) -> Self {
        Self::per(count, Period::Fixed(MINUTE))
    }

    /// `count` an hour.
    pub const fn per_hour(count: u64) -> Self {
        Self::per(count, Period::Fixed(HOUR))
    }

    /// `count` in 24 hours.
    pub const fn per_day(count: u64) -> Self {
        Self::per(count, Period::Fixed(DAY))
    }

    /// `count` in each calendar month. Only a fixed window takes it.
    pub const fn per_month(count: u64) -> Self {
        Self::per_months(count, 1)
    }

    /// `count` in so many calendar months, such as 3 for a quarter. Only a fixed window takes it.
    pub const fn per_months(count: u64, months: u32) -> Self {
        Self::per(count, Period::Months(months))
    }

    const fn per(count: u64, period: Period) -> Self {
        Self { count: Decimal::whole(count), period }
    }

    /// A plan's rate, from its [checked](Self::checked) numbers. A month stays a month.
    #[cfg(feature = "cli")]
    pub(crate) fn with_count(self, count: u64, period: Nanos) -> Self {
        let is_monthly = matches!(self.period, Period::Months(_));
        Self::per(count, if is_monthly { self.period } else { Period::Fixed(period) })
    }

    /// A whole count and its period: 0.2/s is 1 in 5 s. Months are 366/12 days each, rounded up to days.
    pub(super) fn checked(&self) -> Result<(u64, Nanos), Error> {
        let period = match self.period {
            Period::Fixed(period) => period,
            Period::Months(months @ ..=MAX_MONTHS) => {
                ((u64::from(months) * 366).div_ceil(12) * DAY).min(MAX_PERIOD)
            }
            Period::Months(_) => Nanos::MAX,
        };
        let (count, divisor) = self.count.as_fraction();
        let period = period.saturating_mul(divisor);
        let expected = "a period above 0 and of at most 10 years";
        require((1..=MAX_PERIOD).contains(&period), "rate", self, expected)?;
        let expected = "at most 10^9 a second and a count of at most 2^53";
        require(count <= period.min(MAX_COUNT), "rate", self, expected)?;
        Ok((count, period))
    }
}

/// Checks a setting that is a length of time.
pub(super) fn checked_time(setting: &'static str, time: Duration) -> Result<Nanos, Error> {
    let expected = "a time above 0 and of at most 10 years";
    require((1..=MAX_PERIOD).contains(&nanos(time)), setting, time, expected).map(|()| nanos(time))
}

/// Reads `100/s`, `5/15min`, `1000 per day`, `1000/3 months`, `0.2/s` and nginx's `10r/m`, in any case and spacing.
impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let expected = |what: &str| Error::expected("rate", text, what);
        let form = r#"a count and a period, such as "100/s", "5/15min" or "1000 per day""#;
        let lower = text.to_ascii_lowercase();
        let halves = lower.split_once('/').or_else(|| lower.split_once("per"));
        let (count, period) = halves.ok_or_else(|| expected(form))?;
        if count.contains(',') {
            return Err(expected("no comma: write 1000 for a thousand, or 1.5 for one and a half"));
        }
        let (count, noun) = Decimal::parse_prefix(count.trim()).ok_or_else(|| expected(form))?;
        if !matches!(noun.trim(), "" | "r" | "req" | "reqs" | "request" | "requests") {
            return Err(expected(form));
        }
        let units = r#"a period in ms, s, min, h, d, week or year, or in whole months, as in "1000/3 months""#;
        Ok(Self { count, period: parse_period(period.trim()).ok_or_else(|| expected(units))? })
    }
}

/// A unit with no number, such as `min`, means one of it.
fn parse_period(text: &str) -> Option<Period> {
    if let Some(number) = ["months", "month", "mo"].iter().find_map(|unit| text.strip_suffix(unit))
    {
        let months = if number.is_empty() { 1 } else { number.trim().parse().ok()? };
        return Some(Period::Months(months));
    }
    let number = if text.chars().all(char::is_alphabetic) { "1" } else { "" };
    parse_duration(&format!("{number}{text}")).map(Period::Fixed)
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = match self.period {
            Period::Fixed(period) => period,
            Period::Months(1) => return write!(f, "{}/month", self.count),
            Period::Months(months) => return write!(f, "{}/{months} months", self.count),
        };
        let span = Span(period).to_string();
        let unit = span.strip_prefix('1').filter(|rest| rest.starts_with(char::is_alphabetic));
        write!(f, "{}/{}", self.count, unit.unwrap_or(&span))
    }
}

impl fmt::Debug for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
