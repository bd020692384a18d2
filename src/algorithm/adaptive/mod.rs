//! The adaptive concurrency limit: slots whose number a [`Controller`] sets, from what it sees of
//! the service behind them.
//!
//! Invariant: a request is admitted only if the slots in use then stay within the controller's limit.

mod baseline;
mod controller;
mod losses;
mod schedule;
mod steering;
#[cfg(test)]
mod tests;
mod window;

use self::controller::Controller;
use self::steering::Bounds;
use super::interface::{
    Algorithm, Booking, CallResult, Conversion, DateStep, HeldUntil, KeyState, Level, Moves,
    Properties,
};
use crate::reason::Reason;
use crate::time::{FOREVER, HOUR, Nanos, UNKNOWN_WAIT};

/// What a key has learnt is kept for this long after its last request.
const MEMORY: Nanos = HOUR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AdaptiveSlots {
    pub initial: u64,
    pub min: u64,
    pub max: u64,
}

#[derive(Clone, Default)]
pub(crate) struct AdaptiveState {
    used: u64,
    /// Made at the key's first request.
    learning: Option<Box<Learning>>,
}

#[derive(Clone)]
pub(crate) struct Learning {
    controller: Controller,
    last_arrival: Nanos,
}

impl AdaptiveSlots {
    pub(super) fn properties(&self) -> Properties {
        Properties {
            held_until: Some(HeldUntil::EndWithResult),
            // Instances that share a backend agree on when to probe it by the date alone.
            follows_calendar: true,
            ..Properties::guard("adaptive-concurrency", Reason::Overloaded)
        }
    }

    fn bounds(&self) -> Bounds {
        Bounds { min: self.min, max: self.max }
    }

    fn limit(&self, state: &AdaptiveState) -> u64 {
        let learnt = state.learning.as_ref().map(|learning| learning.controller.limit());
        learnt.unwrap_or(self.initial).clamp(self.min, self.max)
    }
}

impl Algorithm for AdaptiveSlots {
    type State = AdaptiveState;

    fn turn(&self, state: &AdaptiveState, now: Nanos, _cost: u64) -> Nanos {
        if state.used < self.limit(state) { now } else { now.saturating_add(UNKNOWN_WAIT) }
    }

    fn note_arrival(&self, state: &mut AdaptiveState, now: Nanos, is_held_up: bool) -> bool {
        let before = self.limit(state);
        let new = || {
            Box::new(Learning { controller: Controller::new(self.initial, now), last_arrival: now })
        };
        let learning = state.learning.get_or_insert_with(new);
        learning.last_arrival = now;
        learning.controller.on_arrival(self.bounds(), now, state.used, is_held_up);
        self.limit(state) != before
    }

    fn take(&self, state: &mut AdaptiveState, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        state.pass_time(now);
        state.used += cost;
        Booking { turn, epoch: 0 }
    }

    fn record(&self, state: &mut AdaptiveState, now: Nanos, _booking: Booking, result: CallResult) {
        if let Some(learning) = &mut state.learning {
            learning.controller.on_completion(self.bounds(), now, state.used, result);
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
        match &state.learning {
            _ if state.used > 0 => FOREVER,
            Some(learning) => learning.last_arrival.saturating_add(MEMORY),
            None => 0,
        }
    }

    /// New bounds keep what has been learnt.
    fn convert(&self, state: &mut AdaptiveState, to: &Self, _at: Conversion) -> Moves {
        if let Some(learning) = &mut state.learning {
            learning.controller.keep_within(to.bounds());
        }
        Moves::default()
    }

    fn follow_date(&self, state: &mut AdaptiveState, step: DateStep) -> Moves {
        if let Some(learning) = &mut state.learning {
            learning.last_arrival = step.shift(learning.last_arrival);
            learning.controller.restart_clock(step.to);
        }
        Moves::default()
    }

    fn eviction_cost(&self, state: &AdaptiveState, _now: Nanos) -> Option<u64> {
        (state.used == 0).then_some(0)
    }
}

impl AdaptiveState {
    /// Is called before each change of `used`.
    fn pass_time(&mut self, now: Nanos) {
        if let Some(learning) = &mut self.learning {
            learning.controller.pass_time(now, self.used);
        }
    }
}

impl KeyState for AdaptiveState {
    type Rest = Option<Box<Learning>>;

    fn split(self) -> (u64, Self::Rest) {
        (self.used, self.learning)
    }

    fn join(used: u64, learning: Self::Rest) -> Self {
        Self { used, learning }
    }

    fn learnt(&self) -> (u64, Nanos) {
        let Some(learning) = &self.learning else { return (0, 0) };
        (learning.controller.limit(), learning.controller.unloaded_latency().unwrap_or(0))
    }
}
