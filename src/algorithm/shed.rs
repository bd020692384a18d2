//! Shedding: the share of requests admitted falls in a straight line as a gauge rises.
//!
//! Each request earns that share as credit, and one is admitted for each whole credit. So at a
//! share of 1/4 exactly every fourth passes, where a random draw would let runs through.

use super::interface::Properties;
use crate::reason::Reason;

/// One whole credit.
const WHOLE: u64 = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shedding {
    pub from: f64,
    pub to: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Credit(u64);

impl Shedding {
    pub(super) fn properties(&self) -> Properties {
        Properties::guard("shed", Reason::Shed)
    }

    pub(crate) fn admits_all(&self, reading: f64) -> bool {
        reading <= self.from
    }

    pub(crate) fn share_admitted(&self, reading: f64) -> f64 {
        ((self.to - reading) / (self.to - self.from)).clamp(0.0, 1.0)
    }

    pub(crate) fn admits_next(&self, reading: f64, credit: &mut Credit) -> bool {
        let earned = credit.0 + (self.share_admitted(reading) * WHOLE as f64).ceil() as u64;
        credit.0 = earned % WHOLE;
        earned >= WHOLE
    }
}
