//! The adaptive concurrency limit: a [`Controller`] sets the number of slots from the latency and
//! the losses of the service's calls. `controller.rs` explains how.
//!
//! Each term is defined in the file that owns it:
//!
//! - `controller.rs`: unloaded latency, evidence, cut, trial, search, climb
//! - `window.rs`: window, reading, goodput, held up, lingering and active calls
//! - `band.rs`: band, round, level, usual latency
//! - `losses.rs`: loss, usual share
//! - `watch.rs`, `baseline.rs` and `cap.rs`: watch, baseline and cap
//!
//! Invariant: a request is admitted only if the slots in use then stay within the controller's limit,
//! or it takes one of the [`SPARE_SLOTS`]. Neither passes `max`.

mod band;
mod baseline;
mod cap;
mod controller;
mod demand;
mod enforcement;
mod losses;
mod queue;
mod runtime_queue;
mod schedule;
mod steering;
#[cfg(test)]
mod tests;
mod watch;
mod window;

use self::controller::{Bounds, Controller};
use super::interface::{
    Algorithm, Booking, CallResult, Conversion, HeldUntil, KeyState, Level, Moves, Properties,
};
use super::learnt::{Evidence, Learnt};
use crate::reason::Reason;
use crate::time::{FOREVER, HOUR, Nanos, UNKNOWN_WAIT};

/// A key's controller, with all that it has learnt, is kept for this long after the key's last request.
const MEMORY: Nanos = HOUR;

/// Slots beyond the limit, which a fair queue gives to tenants that have none. An LLM server's
/// limit is a slot or two, so a quiet tenant might otherwise wait a second for one to be freed.
const SPARE_SLOTS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AdaptiveSlots {
    /// `None` if a key starts with no limit but `max`.
    pub initial: Option<u64>,
    pub min: u64,
    pub max: u64,
}

#[derive(Clone, Default)]
pub(crate) struct AdaptiveState {
    used: u64,
    /// Made at the key's first request.
    controller: Option<Box<Controller>>,
}

impl AdaptiveSlots {
    pub(crate) const MAX: u64 = 1_000_000;

    pub(super) fn properties(&self) -> Properties {
        Properties {
            held_until: Some(HeldUntil::FirstFrame),
            ..Properties::guard("adaptive-concurrency", Reason::Overloaded)
        }
    }

    fn bounds(&self) -> Bounds {
        Bounds { min: self.min, max: self.max }
    }

    fn limit(&self, state: &AdaptiveState) -> u64 {
        state.controller.as_ref().map_or(self.initial.unwrap_or(self.max), |own| own.slots())
    }
}

impl Algorithm for AdaptiveSlots {
    type State = AdaptiveState;

    fn turn(&self, state: &AdaptiveState, now: Nanos, _cost: u64) -> Nanos {
        if state.used < self.limit(state) { now } else { now.saturating_add(UNKNOWN_WAIT) }
    }

    fn has_spare_slot(&self, state: &AdaptiveState) -> bool {
        state.controller.as_ref().is_some_and(|controller| controller.is_measured())
            && state.used < self.max.min(self.limit(state) + SPARE_SLOTS)
    }

    fn note_arrival(
        &self,
        state: &mut AdaptiveState,
        now: Nanos,
        date: impl FnOnce() -> Nanos,
        is_held_up: bool,
    ) -> bool {
        let before = self.limit(state);
        let new = || Box::new(Controller::new(self.bounds(), self.initial, now));
        let controller = state.controller.get_or_insert_with(new);
        controller.on_arrival(now, date, state.used, is_held_up);
        controller.slots() != before
    }

    fn take(&self, state: &mut AdaptiveState, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        state.pass_time(now);
        state.used += cost;
        Booking { turn, epoch: 0 }
    }

    fn record(&self, state: &mut AdaptiveState, now: Nanos, _booking: Booking, result: CallResult) {
        if let Some(controller) = &mut state.controller {
            controller.on_completion(now, state.used, result);
        }
    }

    fn refund(&self, state: &mut AdaptiveState, now: Nanos, _booking: Booking, amount: u64) {
        debug_assert!(amount <= state.used, "slots are freed once, and their key is never evicted");
        state.pass_time(now);
        state.used = state.used.saturating_sub(amount);
    }

    fn level(&self, state: &AdaptiveState, _at: Nanos) -> Level {
        Level {
            remaining: self.limit(state).saturating_sub(state.used),
            used: state.used,
            ..Level::default()
        }
    }

    fn recovers_at(&self, state: &AdaptiveState) -> Nanos {
        match &state.controller {
            _ if state.used > 0 => FOREVER,
            Some(controller) => controller.last_event().saturating_add(MEMORY),
            None => 0,
        }
    }

    /// Applies the new `min` and `max`, and keeps what the controller has learnt.
    fn convert(&self, state: &mut AdaptiveState, to: &Self, _at: Conversion) -> Moves {
        if let Some(controller) = &mut state.controller {
            controller.set_bounds(to.bounds());
        }
        Moves::default()
    }

    fn eviction_cost(&self, state: &AdaptiveState, _now: Nanos) -> Option<u64> {
        (state.used == 0).then_some(0)
    }
}

impl AdaptiveState {
    /// Adds the time since the last event to the controller's window. Call this before each change of `used`.
    fn pass_time(&mut self, now: Nanos) {
        if let Some(controller) = &mut self.controller {
            controller.pass_time(now, self.used);
        }
    }
}

impl KeyState for AdaptiveState {
    type Rest = Option<Box<Controller>>;

    fn split(self) -> (u64, Self::Rest) {
        (self.used, self.controller)
    }

    fn join(used: u64, controller: Self::Rest) -> Self {
        Self { used, controller }
    }

    fn learnt(&self) -> Learnt {
        self.controller.as_ref().map_or_else(Learnt::default, |controller| controller.learnt())
    }

    fn evidence(&self) -> Option<Evidence> {
        self.controller.as_ref()?.evidence()
    }
}
