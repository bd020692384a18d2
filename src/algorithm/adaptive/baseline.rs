//! The estimate of the unloaded latency: how long a call takes when nothing queues.

use super::window::{MIN_SPREAD, Reading};

/// The estimate rests on no more than this many readings, so that it follows a slow drift.
const MAX_READINGS: f64 = 4.0;

/// A probe that is this many standard errors from the estimate shows a change, and not chance.
const CHANGE_ERRORS: f64 = 2.5;

/// Nor is a difference of less than a tenth taken for a change, however many calls show it.
const MIN_CHANGE: f64 = 0.1;

/// How far one reading without pressure moves the estimate up, and down. A service that is nearly
/// full already queues, so a rise is the less trustworthy.
const IDLE_RISE: f64 = 0.02;
const IDLE_FALL: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline {
    /// In nanoseconds, and above 0.
    pub latency: f64,
    /// As [`Reading::spread`].
    pub spread: f64,
    readings: f64,
}

impl Baseline {
    pub(super) fn of(reading: &Reading) -> Self {
        Self { latency: reading.latency, spread: reading.spread, readings: 1.0 }
    }

    /// Takes in a reading from a probe. Returns whether it agrees with the estimate.
    pub(super) fn learn_from_probe(&mut self, reading: &Reading) -> bool {
        let error = (self.spread / reading.successes).sqrt();
        let difference = (reading.latency / self.latency).ln().abs();
        let agrees = difference < (CHANGE_ERRORS * error).max(MIN_CHANGE);
        self.readings = if agrees { (self.readings + 1.0).min(MAX_READINGS) } else { 1.0 };
        self.latency += (reading.latency - self.latency) / self.readings;
        self.learn_spread(reading);
        agrees
    }

    /// Takes in a reading in which the limit held up few requests, or none.
    pub(super) fn learn_while_idle(&mut self, reading: &Reading) {
        if reading.latency < self.latency {
            self.latency += IDLE_FALL * (reading.latency - self.latency);
        } else if reading.held_up_share == 0.0 {
            // One stall must not move the estimate far, however long it was.
            self.latency += IDLE_RISE * (reading.latency - self.latency).min(self.latency);
        }
        self.learn_spread(reading);
    }

    fn learn_spread(&mut self, reading: &Reading) {
        self.spread += (reading.spread - self.spread) / MAX_READINGS;
        debug_assert!(self.latency > 0.0 && self.spread >= MIN_SPREAD, "both are means of such");
    }
}
