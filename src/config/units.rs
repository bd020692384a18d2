//! Numbers and lengths of time as people write them, read without floating point.

use std::fmt;

use crate::time::{DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, YEAR};

/// Units of time, longest first. Output uses the first name of each.
const UNITS: [(Nanos, &[&str]); 9] = [
    (YEAR, &["year", "years", "y", "yr"]),
    (7 * DAY, &["week", "weeks", "w"]),
    (DAY, &["d", "day", "days"]),
    (HOUR, &["h", "hr", "hrs", "hour", "hours"]),
    (MINUTE, &["min", "m", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (MILLISECOND, &["ms", "msec", "millisecond", "milliseconds"]),
    (1_000, &["us", "µs", "microsecond", "microseconds"]),
    (1, &["ns", "nanosecond", "nanoseconds"]),
];

/// `digits / 10^places`, with no trailing zero after the point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Decimal {
    digits: u64,
    places: u32,
}

impl Decimal {
    pub(super) const fn whole(digits: u64) -> Self {
        Self { digits, places: 0 }
    }

    /// Reads the number that `text` starts with, and returns the rest.
    pub(crate) fn parse_prefix(text: &str) -> Option<(Self, &str)> {
        let end = text.find(|c: char| !(c.is_ascii_digit() || c == '.' || c == '_'));
        let (number, rest) = text.split_at(end.unwrap_or(text.len()));
        let number = number.replace('_', "");
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let fraction = fraction.trim_end_matches('0');
        let places = u32::try_from(fraction.len()).ok().filter(|places| *places <= 18)?;
        Some((Self { digits: format!("0{whole}{fraction}").parse().ok()?, places }, rest))
    }

    pub(super) fn is_whole(self) -> bool {
        self.places == 0
    }

    pub(super) fn floor(self) -> u64 {
        self.digits / 10u64.pow(self.places)
    }

    /// Numerator and denominator in lowest terms.
    pub(super) fn as_fraction(self) -> (u64, u64) {
        let (mut numerator, mut denominator) = (self.digits, 10u64.pow(self.places));
        for factor in [2, 5] {
            while numerator % factor == 0 && denominator % factor == 0 {
                (numerator, denominator) = (numerator / factor, denominator / factor);
            }
        }
        (numerator, denominator)
    }

    pub(crate) fn times(self, unit: Nanos) -> Option<Nanos> {
        u64::try_from(u128::from(self.digits) * u128::from(unit) / 10u128.pow(self.places)).ok()
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.floor())?;
        if !self.is_whole() {
            write!(f, ".{:01$}", self.digits % 10u64.pow(self.places), self.places as usize)?;
        }
        Ok(())
    }
}

/// Reads `2s`, `1.5 Minutes` or `1h 30min`. Every number needs its unit.
pub(crate) fn parse_duration(text: &str) -> Option<Nanos> {
    let mut rest = text.trim();
    let mut total: Nanos = 0;
    loop {
        let (number, after) = Decimal::parse_prefix(rest)?;
        let after = after.trim_start();
        rest = after.trim_start_matches(char::is_alphabetic);
        let word = after[..after.len() - rest.len()].to_ascii_lowercase();
        let (unit, _) = UNITS.iter().find(|(_, names)| names.contains(&word.as_str()))?;
        total = total.checked_add(number.times(*unit)?)?;
        rest = rest.trim_start();
        if rest.is_empty() {
            return Some(total);
        }
    }
}

/// Writes a length of time in the largest unit that divides it.
pub(crate) struct Span(pub Nanos);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(unit, _)| self.0 >= *unit && self.0.is_multiple_of(*unit)) {
            Some((unit, names)) => write!(f, "{}{}", self.0 / unit, names[0]),
            None => f.write_str("0s"),
        }
    }
}
