//! The local date and time from which fixed windows are counted.

use std::fmt;
use std::sync::RwLock;

use jiff::SignedDuration;
use jiff::civil::{DateTime, date};
use jiff::tz::{Offset, TimeZone};

use crate::sync::{read, write};

const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);

/// The zones that anchors have named, so that an anchor can be a small `Copy` value. It grows no
/// larger than the system's list of zones.
static NAMED_ZONES: RwLock<Vec<TimeZone>> = RwLock::new(Vec::new());
/// The lowest value of `Anchor::zone` that stands for a named zone. It is above any offset in minutes.
const FIRST_NAMED_ZONE: i16 = 2_000;

/// A date and time at which a fixed window begins, such as a customer's billing day. Windows also
/// begin at every whole period before and after it.
///
/// ```
/// # use tower_sluice::Anchor;
/// let midnight_in_berlin: Anchor = "2027-01-01T00:00[Europe/Berlin]".parse()?;
/// let fixed_offset: Anchor = "2027-01-01T00:00:00+09:00".parse()?;
/// let billing_day: Anchor = "2026-10-31".parse()?; // midnight UTC
/// let signed_up = Anchor::from(std::time::SystemTime::now());
/// # Ok::<(), tower_sluice::Error>(())
/// ```
///
/// In a named zone, days, weeks, months and years turn at the same local time all year. A month that
/// is anchored on the 31st turns on the last day of shorter months, and then returns to the 31st.
/// Anchors are whole seconds from 1970 to 2105.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
// Packed into six bytes, so that an `Option<Anchor>` takes a single word in a plan's `Numbers`.
#[repr(Rust, packed(2))]
pub struct Anchor {
    /// The local date and time, counted from the start of 1970.
    local_seconds: u32,
    /// The minutes ahead of UTC, or `FIRST_NAMED_ZONE` plus an index into `NAMED_ZONES`.
    zone: i16,
}

impl Anchor {
    pub(crate) const fn utc(unix_seconds: u32) -> Self {
        Self { local_seconds: unix_seconds, zone: 0 }
    }

    /// `None` if the date is out of range. `zone` has a name, or is an offset of whole minutes.
    pub(crate) fn new(local: DateTime, zone: &TimeZone) -> Option<Self> {
        let local_seconds = local.duration_since(EPOCH).as_secs().try_into().ok()?;
        let zone = match zone.to_fixed_offset() {
            Ok(offset) => (offset.seconds() / 60) as i16,
            Err(_) => FIRST_NAMED_ZONE + number_of(zone) as i16,
        };
        Some(Self { local_seconds, zone })
    }

    pub(super) fn local(self) -> DateTime {
        EPOCH + SignedDuration::from_secs(self.local_seconds.into())
    }

    /// The anchor's Unix time in seconds. `None` for a named zone, whose offset may change.
    pub(super) fn unix_seconds_at_fixed_offset(self) -> Option<i64> {
        let offset = i64::from(self.zone) * 60;
        (self.zone < FIRST_NAMED_ZONE).then_some(i64::from(self.local_seconds) - offset)
    }

    pub(super) fn zone(self) -> TimeZone {
        match usize::try_from(self.zone - FIRST_NAMED_ZONE) {
            Ok(index) => read(&NAMED_ZONES)[index].clone(),
            Err(_) => Offset::from_seconds(i32::from(self.zone) * 60)
                .expect("the minutes came from an offset")
                .to_time_zone(),
        }
    }
}

/// The zone's index in [`NAMED_ZONES`], where it is added if it is new.
fn number_of(zone: &TimeZone) -> usize {
    let find =
        |zones: &[TimeZone]| zones.iter().position(|known| known.iana_name() == zone.iana_name());
    let known = find(&read(&NAMED_ZONES));
    known.unwrap_or_else(|| {
        let mut zones = write(&NAMED_ZONES);
        find(&zones).unwrap_or_else(|| {
            zones.push(zone.clone());
            zones.len() - 1
        })
    })
}

/// Formats the anchor as the text that it is parsed from.
impl fmt::Debug for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let zone = self.zone();
        match zone.to_fixed_offset() {
            Ok(offset) => write!(f, "{}{offset}", self.local()),
            Err(_) => write!(f, "{}[{}]", self.local(), zone.iana_name().unwrap_or_default()),
        }
    }
}
