//! Reading an [`Anchor`].

use std::str::FromStr;
use std::time::SystemTime;

use jiff::fmt::temporal::{Pieces, PiecesOffset};
use jiff::tz::TimeZone;

use crate::algorithm::Anchor;
use crate::error::Error;
use crate::time::{SECOND, since_epoch};

/// Reads RFC 3339, with or without a zone's name as in RFC 9557. A date alone means midnight, and
/// without a zone midnight UTC.
impl FromStr for Anchor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let expected = |what: &str| Error::expected("anchor", text, what);
        let pieces = Pieces::parse(text.trim()).map_err(|_| {
            expected(
                r#"a date that exists, such as "2027-01-31", "2027-01-31T09:00:00+09:00" or "2027-01-31T00:00[Europe/Berlin]""#,
            )
        })?;
        let known = pieces
            .to_time_zone()
            .ok()
            .filter(|zone| !zone.as_ref().is_some_and(TimeZone::is_unknown));
        let named = known.ok_or_else(|| {
            expected(
                "a zone that this system knows, such as [Europe/Berlin]: check its spelling, and \
                 that the package tzdata is installed",
            )
        })?;
        let mut local = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        let out_of_range = || expected("a date from 1970 to 2105");
        let zone = match (named, pieces.offset()) {
            (Some(zone), None) => zone,
            (Some(zone), Some(offset)) => {
                let time = offset.to_numeric_offset().to_timestamp(local);
                let in_zone = zone.to_datetime(time.map_err(|_| out_of_range())?);
                // A `Z` offset fixes only the instant, and the named zone gives the local time.
                if in_zone != local && offset != PiecesOffset::Zulu {
                    return Err(expected("the offset that its zone has at that time, or none"));
                }
                local = in_zone;
                zone
            }
            (None, Some(offset)) => offset.to_numeric_offset().to_time_zone(),
            (None, None) if pieces.time().is_none() => TimeZone::UTC,
            (None, None) => {
                return Err(expected(
                    "an offset after the time, or a zone: Z for UTC, +09:00 or [Europe/Berlin]",
                ));
            }
        };
        if zone.to_fixed_offset().is_ok_and(|offset| offset.seconds() % 60 != 0) {
            return Err(expected("an offset of whole minutes"));
        }
        Self::new(local, &zone).ok_or_else(out_of_range)
    }
}

/// Windows that are anchored at a `SystemTime` follow the calendar in UTC.
impl From<SystemTime> for Anchor {
    fn from(time: SystemTime) -> Self {
        Self::utc(u32::try_from(since_epoch(time) / SECOND).unwrap_or(u32::MAX))
    }
}
