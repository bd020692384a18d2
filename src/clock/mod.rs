//! Where the time comes from. No other module reads a clock.
//!
//! Calendar windows run on the system's date. Their shards read the steady clock beside it, and when the two part by
//! over a second, every key's turns and windows are carried across. Blocks and adaptive limits run on steady time.
#![expect(clippy::disallowed_methods, reason = "this is the one place that may")]

mod manual;
mod system;

use std::time::{Duration, SystemTime};

pub use manual::ManualClock;

use crate::time::{Nanos, YEAR, nanos, since_epoch};

/// The source of time for limits kept in memory. The default is the system's monotonic clock.
///
/// Tests choose [`Clock::tokio`] or a [`ManualClock`]. Limits in a shared store use its clock, and
/// cannot be built with a `ManualClock`.
#[derive(Clone, Debug, Default)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    System(&'static system::Monotonic),
    Tokio { started: tokio::time::Instant, started_at: Nanos },
    Manual(ManualClock),
}

impl Default for Source {
    fn default() -> Self {
        Self::System(system::Monotonic::get())
    }
}

impl Clock {
    /// Follows tokio's clock, so it stands still in `#[tokio::test(start_paused = true)]`.
    pub fn tokio() -> Self {
        let started_at = since_epoch(SystemTime::now());
        Self(Source::Tokio { started: tokio::time::Instant::now(), started_at })
    }

    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.0, Source::Manual(_))
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match &self.0 {
            Source::System(clock) => clock.now(),
            _ => self.simulated_now(),
        }
    }

    fn simulated_now(&self) -> Nanos {
        match &self.0 {
            Source::Manual(clock) => clock.now(),
            _ => self.calendar_now(),
        }
    }

    /// The date and time, which unlike [`Self::now`] follows corrections of the system's clock.
    pub(crate) fn calendar_now(&self) -> Nanos {
        match &self.0 {
            Source::System(_) => since_epoch(SystemTime::now()),
            Source::Tokio { started, started_at } => {
                started_at.saturating_add(nanos(started.elapsed()))
            }
            Source::Manual(clock) => clock.date(),
        }
    }

    /// The moment that lies `wait` ahead. Needs no runtime.
    pub(crate) fn after(&self, wait: Nanos) -> Moment {
        match &self.0 {
            Source::Manual(clock) => {
                Moment::Manual(clock.clone(), clock.now().saturating_add(wait))
            }
            // Some systems' instants overflow within a few centuries.
            _ => Moment::Tokio(
                tokio::time::Instant::now() + Duration::from_nanos(wait.min(100 * YEAR)),
            ),
        }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self(Source::Manual(clock))
    }
}

/// A reading of the clock that one request's rules share. It is taken when the first needs it.
#[derive(Default)]
pub(crate) struct CachedTime(Option<Nanos>);

impl CachedTime {
    #[inline]
    pub(crate) fn has_been_read(&self) -> bool {
        self.0.is_some()
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, clock: &Clock) -> Nanos {
        if let Some(time) = self.0 { time } else { self.refresh(clock) }
    }

    #[inline(always)]
    pub(crate) fn refresh(&mut self, clock: &Clock) -> Nanos {
        *self.0.insert(clock.now())
    }
}

/// A point in time that can be slept until.
#[derive(Clone, Debug)]
pub(crate) enum Moment {
    Tokio(tokio::time::Instant),
    Manual(ManualClock, Nanos),
}

impl Moment {
    pub(crate) async fn reached(&self) {
        match self {
            Self::Tokio(instant) => tokio::time::sleep_until(*instant).await,
            Self::Manual(clock, at) => clock.sleep_until(*at).await,
        }
    }

    /// How long ago this was; `None` while it lies ahead.
    pub(crate) fn passed(&self) -> Option<Nanos> {
        match self {
            Self::Tokio(instant) => {
                tokio::time::Instant::now().checked_duration_since(*instant).map(nanos)
            }
            Self::Manual(clock, at) => clock.now().checked_sub(*at),
        }
    }
}

/// Tells whether a short time has passed, on the system's clock or on a test's simulated one.
pub(crate) struct Stopwatch {
    real_end: std::time::Instant,
    end: Moment,
}

impl Stopwatch {
    pub(crate) fn start(clock: &Clock, time: Nanos) -> Self {
        let end = clock.after(time);
        Self { real_end: std::time::Instant::now() + Duration::from_nanos(time), end }
    }

    pub(crate) fn has_run_out(&self) -> bool {
        std::time::Instant::now() >= self.real_end || self.end.passed().is_some()
    }
}
