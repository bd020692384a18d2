//! A Redis store's settings.

use std::time::Duration;

use super::transport::dialer::Access;
use crate::error::Error;
use crate::store::remote::settings::Settings;
use crate::time::SECOND;

#[derive(Clone)]
pub(super) struct Config {
    pub settings: Settings,
    pub access: Access,
    /// How often an open connection logs in again, if the store has `credentials`.
    pub login_interval: Duration,
    /// Whether the script takes the time of `settings.clock` for the server's.
    #[cfg(test)]
    pub has_test_clock: bool,
    /// Makes the general script decide what the fast path would.
    #[cfg(test)]
    pub skips_fast_path: bool,
}

impl Config {
    pub(super) fn from_url(url: &str) -> Result<Self, Error> {
        Ok(Self {
            settings: Settings::new("Redis"),
            access: Access::from_url(url)?,
            login_interval: Duration::from_secs(60),
            #[cfg(test)]
            has_test_clock: false,
            #[cfg(test)]
            skips_fast_path: false,
        })
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.settings.prefix.contains(['{', '}']) {
            let expected = "no braces, which would put every key in one cluster slot";
            return Err(Error::expected("prefix", &self.settings.prefix, expected));
        }
        self.settings.check()?;
        self.access.check()
    }

    /// Shorter than connecting, since the next Sentinel may do better. TLS and a login take five round trips.
    pub(super) fn sentinel_timeout(&self) -> Duration {
        Duration::from_nanos((5 * self.settings.deadline).clamp(SECOND / 4, SECOND))
    }
}
