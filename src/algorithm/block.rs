//! A block: a key has no turn before a given time. It serves lock-outs that grow and an upstream's
//! `Retry-After`, under any algorithm. Bans by hand are listed apart, in `store::blocks`.
//!
//! With `block_for = ["1min", "10min"]`, a refusal for being over the limit is a *strike*. The first
//! blocks the key for a minute, and each later one for ten. A request during a block is no strike.

use std::sync::Arc;

use super::interface::DateStep;
use crate::time::Nanos;

/// The default stands for a key that has never been blocked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Block {
    pub until: Nanos,
    pub strikes: u8,
    /// How long after `until` the strikes still count.
    pub remembered_for: Nanos,
}

/// A rule's `block_for` and `block_memory`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BlockSchedule {
    /// The block's length for the first strike, the second, and so on. The last length repeats.
    pub times: Arc<[Nanos]>,
    pub memory: Nanos,
}

impl Block {
    pub(crate) fn time_left(&self, now: Nanos) -> Nanos {
        self.until.saturating_sub(now)
    }

    /// The time from which the key acts like one that was never blocked.
    pub(crate) fn forgotten_at(&self) -> Nanos {
        self.until.saturating_add(self.remembered_for)
    }

    /// Blocks the key for `time` from `now`. Blocks do not add up: the later end wins.
    pub(crate) fn extend(&mut self, now: Nanos, time: Nanos) {
        if self.forgotten_at() <= now {
            *self = Self::default();
        }
        self.until = self.until.max(now.saturating_add(time));
    }

    pub(crate) fn strike(&mut self, now: Nanos, schedule: &BlockSchedule) {
        debug_assert!(self.until <= now, "a request during a block is no strike");
        let earlier = if self.forgotten_at() > now { self.strikes.into() } else { 0 };
        let strikes = schedule.times.len().min(earlier + 1);
        let until = now.saturating_add(schedule.times[strikes - 1]);
        // A schedule with one length never escalates, so the strikes need not be remembered.
        let remembered_for = if schedule.times.len() > 1 { schedule.memory } else { 0 };
        *self = Self { until, strikes: strikes as u8, remembered_for };
    }

    /// This block with its end moved by `step`, for use on another clock.
    pub(crate) fn shifted(self, step: DateStep) -> Self {
        Self { until: step.shift(self.until), ..self }
    }
}
