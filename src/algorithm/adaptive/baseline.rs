//! The estimate of the unloaded latency: how long a call takes when nothing queues.
//!
//! An estimate that is too low costs some goodput, and soon shows. One that is too high lets a queue
//! stand, which confirms it and misleads the other instances. So it falls readily, and rises warily.

use super::window::{MIN_SPREAD, Reading};

/// The estimate rests on no more than this many probes, so that it follows a slow drift.
const MAX_PROBES: f64 = 8.0;

/// A probe that is this many standard errors from the estimate shows a change, and not chance.
const CHANGE_ERRORS: f64 = 2.5;

/// Nor is a difference of less than a tenth taken for a change, however many calls show it.
const MIN_CHANGE: f64 = 0.1;

/// How far one reading without pressure moves the estimate. There are many, so each can count little.
const IDLE_GAIN: f64 = 0.05;

/// Such readings can raise the estimate by no more than this factor in all. A service that is nearly
/// full already queues, and a load that grows slowly would otherwise pass for slower work.
const MAX_IDLE_RISE: f64 = 1.15;

#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline {
    /// In nanoseconds, and above 0.
    pub latency: f64,
    /// As [`Reading::spread`].
    pub spread: f64,
    /// Whether a probe has found the latency to be no lower.
    pub is_confirmed: bool,
    /// The lowest estimate since the latency was last measured on purpose.
    lowest: f64,
    probes: f64,
    last_probe_was_higher: bool,
}

impl Baseline {
    pub(super) fn of(reading: &Reading) -> Self {
        Self {
            latency: reading.latency,
            spread: reading.spread,
            is_confirmed: false,
            lowest: reading.latency,
            probes: 1.0,
            last_probe_was_higher: false,
        }
    }

    pub(super) fn learn_from_probe(&mut self, reading: &Reading) {
        let error = (self.spread / reading.successes).sqrt();
        let tolerance = (CHANGE_ERRORS * error).max(MIN_CHANGE);
        let change = (reading.latency / self.latency).ln();
        // An instance with twice our period sits out every other probe, and we then see its queue.
        if change > tolerance && !self.last_probe_was_higher {
            self.last_probe_was_higher = true;
            self.is_confirmed = true;
            return;
        }
        if change.abs() > tolerance {
            *self = Self { spread: self.spread, ..Self::of(reading) };
        } else {
            self.probes = (self.probes + 1.0).min(MAX_PROBES);
            self.latency += (reading.latency - self.latency) / self.probes;
            self.lowest = self.latency;
            self.is_confirmed = true;
            self.last_probe_was_higher = false;
        }
        self.learn_spread(reading);
    }

    /// Takes in a reading in which the limit held up few requests, or none.
    pub(super) fn learn_while_idle(&mut self, reading: &Reading) {
        let latency = reading.latency.min(MAX_IDLE_RISE * self.lowest);
        self.latency += IDLE_GAIN * (latency - self.latency);
        self.lowest = self.lowest.min(self.latency);
        self.learn_spread(reading);
    }

    fn learn_spread(&mut self, reading: &Reading) {
        self.spread = (self.spread + (reading.spread - self.spread) / MAX_PROBES).max(MIN_SPREAD);
        debug_assert!(self.latency > 0.0, "it is a mean of latencies, which are above 0");
    }
}
