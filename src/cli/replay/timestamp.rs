//! Times as logs write them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::config::units::Decimal;
use crate::time::{MILLISECOND, Nanos, SECOND, YEAR};

/// The accepted times, for error messages. Dates that start with a day or month number are not
/// read, because the two cannot be told apart.
pub(super) const EXPECTED: &str = "Unix seconds, ms, µs or ns, or a date that starts with the year, \
                                   such as 2025-01-31 12:00:00";

/// The range of plausible times, from about 2000 to 2200. A number falls in it in only one unit: s, ms, µs or ns.
const EARLIEST: Nanos = 30 * YEAR;
const LATEST: Nanos = 230 * YEAR;

/// Layouts that name the month and have no zone: HAProxy's and Kibana's.
const WITHOUT_ZONE: [&str; 2] = ["%d/%b/%Y:%H:%M:%S%.f", "%b %d, %Y @ %H:%M:%S%.f"];

/// Caches an access log's recent minutes, indexed by the minute's last digit. Parsing a date costs
/// more than parsing the rest of the line.
#[derive(Default)]
pub(super) struct DateCache {
    minutes: [([u8; 26], Nanos); 10],
}

impl DateCache {
    /// A Unix time or a date.
    pub(super) fn time(&mut self, text: &[u8]) -> Option<Nanos> {
        if text.iter().all(|byte| byte.is_ascii_digit() || b".,_".contains(byte)) {
            unix_time(str::from_utf8(text).ok()?)
        } else {
            self.date(text)
        }
    }

    pub(super) fn date(&mut self, text: &[u8]) -> Option<Nanos> {
        // Such as 17/May/2015:10:05:03 +0000
        let (Ok(mut minute), Some(&[b':', tens @ b'0'..=b'5', ones @ b'0'..=b'9', b' '])) =
            (<[u8; 26]>::try_from(text), text.get(17..21))
        else {
            return date(text);
        };
        minute[18..20].fill(b'0');
        let known = &mut self.minutes[usize::from(minute[16]) % 10];
        if known.0 != minute {
            *known = (minute, date(&minute)?);
        }
        Some(known.1 + Nanos::from((tens - b'0') * 10 + ones - b'0') * SECOND)
    }
}

fn unix_time(text: &str) -> Option<Nanos> {
    let text = text.replace(',', ".");
    let (number, "") = Decimal::parse_prefix(&text)? else { return None };
    // Seconds may also count from the start of a recording.
    for (unit, earliest) in [(SECOND, 0), (MILLISECOND, EARLIEST), (1_000, EARLIEST), (1, EARLIEST)]
    {
        if let Some(time) = number.times(unit)
            && (earliest..LATEST).contains(&time)
        {
            return Some(time);
        }
    }
    None
}

fn date(text: &[u8]) -> Option<Nanos> {
    let text = str::from_utf8(text).ok()?.trim_matches(['[', ']']);
    let starts_with_year = text.bytes().take(4).all(|byte| byte.is_ascii_digit());
    let time = if starts_with_year { from_year(text)? } else { with_month_name(text)? };
    let time = Nanos::try_from(time.as_nanosecond()).ok()?;
    (time < LATEST).then_some(time)
}

fn with_month_name(text: &str) -> Option<Timestamp> {
    if let Ok(time) = Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text) {
        return Some(time);
    }
    let time = WITHOUT_ZONE.iter().find_map(|layout| DateTime::strptime(layout, text).ok())?;
    Offset::UTC.to_timestamp(time).ok()
}

fn from_year(text: &str) -> Option<Timestamp> {
    if let Ok(time) = text.parse() {
        return Some(time);
    }
    let text = text.to_ascii_uppercase().replace('/', "-");
    let text = text.trim_end_matches("UTC").trim_end_matches("GMT").trim_end();
    let text = text.replace(" +", "+").replace(" -", "-").replace(" Z", "Z");
    if let Ok(time) = text.parse() {
        return Some(time);
    }
    // jiff would read a named zone without an offset as a plain date, and the zone would be lost.
    if text.contains('[') {
        return None;
    }
    Offset::UTC.to_timestamp(text.parse().ok()?).ok()
}

pub(super) fn show(time: Nanos) -> String {
    Timestamp::from_second((time / SECOND) as i64).map(|time| time.to_string()).unwrap_or_default()
}
