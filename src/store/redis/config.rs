//! A Redis store's settings.

use std::time::Duration;

use super::transport::dialer::Access;
use crate::error::{Error, ensure};
use crate::time::{HOUR, MILLISECOND, Nanos, SECOND};

#[derive(Clone)]
pub(super) struct Config {
    pub access: Access,
    pub prefix: String,
    /// How long a server may be silent while it owes an answer.
    pub deadline: Nanos,
    pub lease: Nanos,
    pub instances: u64,
    #[cfg(test)]
    pub test_clock: Option<crate::clock::ManualClock>,
}

impl Config {
    pub(super) fn from_url(url: &str) -> Result<Self, Error> {
        Ok(Self {
            access: Access::from_url(url)?,
            prefix: "sluice:v1:".to_owned(),
            deadline: 100 * MILLISECOND,
            lease: 10 * SECOND,
            instances: 1,
            #[cfg(test)]
            test_clock: None,
        })
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.prefix.contains(['{', '}']) {
            let expected = "no braces, which would put every key in one cluster slot";
            return Err(Error::expected("prefix", &self.prefix, expected));
        }
        ensure(
            (MILLISECOND..=HOUR).contains(&self.deadline),
            "deadline",
            "is out of range, expected 1 ms to 1 h",
        )?;
        ensure(
            (100 * MILLISECOND..=HOUR).contains(&self.lease),
            "lease",
            "is out of range, expected 100 ms to 1 h",
        )?;
        ensure(self.instances > 0, "instances", "is 0, expected at least 1")?;
        self.access.check()
    }

    /// How long a call may wait in our own queue, and how long a silent connection is kept.
    pub(super) fn patience(&self) -> Nanos {
        10 * self.deadline
    }

    pub(super) fn connect_timeout(&self) -> Duration {
        Duration::from_nanos(self.deadline.max(SECOND))
    }

    /// Shorter, since the next Sentinel may do better. TLS and a login take five round trips.
    pub(super) fn sentinel_timeout(&self) -> Duration {
        Duration::from_nanos((5 * self.deadline).clamp(SECOND / 4, SECOND))
    }
}
