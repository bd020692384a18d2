//! Times as logs write them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::config::units::Decimal;
use crate::time::{Nanos, SECOND, YEAR};

/// Later than this, a number is more likely milliseconds than a date.
const LATEST: Nanos = 230 * YEAR;

fn seconds(text: &str) -> Option<Nanos> {
    Decimal::parse_prefix(text).filter(|(_, rest)| rest.is_empty())?.0.times(SECOND)
}

pub(super) fn of_access_log(text: &[u8]) -> Option<Nanos> {
    let text = str::from_utf8(text).ok()?;
    since_epoch(Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text).ok().or_else(|| date(text))?)
}

/// Dates that start with the day or the month are not read: which is which cannot be told.
pub(super) fn of_csv(text: &str) -> Option<Nanos> {
    match seconds(text).or_else(|| seconds(&text.replace(',', "."))) {
        Some(time) => (time < LATEST).then_some(time),
        None => of_access_log(text.trim_matches(['[', ']']).as_bytes()),
    }
}

fn date(text: &str) -> Option<Timestamp> {
    let text = text.to_ascii_uppercase().replace('/', "-");
    let text = text
        .trim_end_matches("UTC")
        .trim_end_matches("GMT")
        .trim_end()
        .replace(" +", "+")
        .replace(" -", "-")
        .replace(" Z", "Z");
    // jiff would read a named zone without an offset as a plain date, and the zone would be lost.
    let in_utc = || {
        Offset::UTC
            .to_timestamp(text.parse::<DateTime>().ok().filter(|_| !text.contains('['))?)
            .ok()
    };
    text.parse().ok().or_else(in_utc)
}

fn since_epoch(time: Timestamp) -> Option<Nanos> {
    time.as_nanosecond().try_into().ok().filter(|time| *time < LATEST)
}

pub(super) fn show(time: Nanos) -> String {
    Timestamp::from_second((time / SECOND) as i64).map(|time| time.to_string()).unwrap_or_default()
}
