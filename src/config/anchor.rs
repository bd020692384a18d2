//! Reading an [`Anchor`].

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use toml_datetime::{Datetime, Offset};

use crate::algorithm::calendar::{Anchor, days_since_epoch};
use crate::error::Error;
use crate::time::{SECOND, since_epoch};

/// Reads RFC 3339, or a date alone for midnight UTC.
impl FromStr for Anchor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let expected = |what| Error::expected("anchor", text, what);
        let Ok(Datetime { date: Some(date), time, offset }) = text.trim().parse() else {
            return Err(expected(
                r#"a date that exists, such as "2027-01-31" or "2027-01-31T09:00:00+09:00""#,
            ));
        };
        let offset_minutes = match (time, offset) {
            (Some(_), None) => {
                return Err(expected("an offset after the time: Z for UTC, or such as +09:00"));
            }
            (_, Some(Offset::Custom { minutes })) => minutes,
            _ => 0,
        };
        let days = days_since_epoch(date.year.into(), date.month, date.day);
        let (hour, minute, second) =
            time.map_or((0, 0, 0), |time| (time.hour, time.minute, time.second.unwrap_or(0)));
        let minutes =
            (days * 24 + i64::from(hour)) * 60 + i64::from(minute) - i64::from(offset_minutes);
        let unix_seconds = u32::try_from(minutes * 60 + i64::from(second));
        Ok(Self {
            unix_seconds: unix_seconds.map_err(|_| expected("a date from 1970 to 2105"))?,
            offset_minutes,
        })
    }
}

/// Months then follow UTC.
impl From<SystemTime> for Anchor {
    fn from(time: SystemTime) -> Self {
        let unix_seconds = u32::try_from(since_epoch(time) / SECOND).unwrap_or(u32::MAX);
        Self { unix_seconds, offset_minutes: 0 }
    }
}

impl fmt::Debug for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { unix_seconds, offset_minutes } = *self;
        let mut anchor = f.debug_struct("Anchor");
        anchor
            .field("unix_seconds", &unix_seconds)
            .field("offset_minutes", &offset_minutes)
            .finish()
    }
}
