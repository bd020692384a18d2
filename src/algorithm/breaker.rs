//! The circuit breaker.
//!
//! While *closed*, the breaker counts calls and failures in two buckets: the one filling and the one before.
//! A bucket is done after `min_calls` calls or half the `window`, so a long healthy past cannot hide a
//! sudden failure. Once enough calls have failed, the breaker is *open* and refuses for `open_for`. Then it
//! is *probing* (half-open): `probes` calls pass. One failure opens it again, and it closes if all succeed.
//!
//! Each change of state starts a new round, and a result from an earlier round is ignored.

use super::interface::{
    Algorithm, Booking, CallResult, Completion, HeldUntil, KeyState, Level, Properties,
};
use crate::reason::Reason;
use crate::time::{Nanos, UNKNOWN_WAIT};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CircuitBreaker {
    pub failure_share: f64,
    pub min_calls: u32,
    pub window: Nanos,
    pub open_for: Nanos,
    pub probes: u32,
    pub slow_call: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Calls {
    all: u32,
    failed: u32,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Closed,
    Open,
    Probing {
        out: u32,
        succeeded: u32,
    },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Circuit {
    state: State,
    round: u64,
    /// When the current state, or the bucket that is filling, began.
    since: Nanos,
    filling: Calls,
    before: Calls,
}

impl CircuitBreaker {
    pub(super) fn properties(&self) -> Properties {
        let guard = Properties::guard("breaker", Reason::BreakerOpen);
        Properties { can_wait: false, held_until: Some(HeldUntil::Result), ..guard }
    }

    fn count(&self, circuit: &mut Circuit, now: Nanos, failed: bool) {
        let age = now.saturating_sub(circuit.since);
        if circuit.filling.all >= self.min_calls || age > self.window / 2 {
            let done = std::mem::take(&mut circuit.filling);
            circuit.before = if age > self.window { Calls::default() } else { done };
            circuit.since = now;
        }
        circuit.filling.all += 1;
        circuit.filling.failed += u32::from(failed);
        let all = circuit.filling.all + circuit.before.all;
        let failures = circuit.filling.failed + circuit.before.failed;
        if all >= self.min_calls && f64::from(failures) >= self.failure_share * f64::from(all) {
            circuit.enter(State::Open, now);
        }
    }
}

impl Algorithm for CircuitBreaker {
    type State = Circuit;

    fn turn(&self, circuit: &Circuit, now: Nanos, _cost: u64) -> Nanos {
        let open_until = circuit.since.saturating_add(self.open_for);
        match circuit.state {
            State::Open => open_until.max(now),
            // Probes that never come back are written off after `open_for`.
            State::Probing { .. } if now >= open_until => now,
            State::Probing { out, succeeded } if out + succeeded >= self.probes => {
                now.saturating_add(UNKNOWN_WAIT)
            }
            _ => now,
        }
    }

    fn take(&self, circuit: &mut Circuit, now: Nanos, turn: Nanos, _cost: u64) -> Booking {
        match &mut circuit.state {
            State::Closed => {}
            State::Open => circuit.enter(State::Probing { out: 1, succeeded: 0 }, now),
            State::Probing { out, succeeded } => {
                // The round stays, so that probes which are merely slow still count.
                *out = if *out + *succeeded >= self.probes { 1 } else { *out + 1 };
                circuit.since = now;
            }
        }
        Booking { turn, epoch: circuit.round }
    }

    /// Frees a probe's place once its call is over, with or without a result.
    fn refund(&self, circuit: &mut Circuit, _now: Nanos, booking: Booking, _amount: u64) {
        if booking.epoch == circuit.round
            && let State::Probing { out, .. } = &mut circuit.state
        {
            *out = out.saturating_sub(1);
        }
    }

    fn record(&self, circuit: &mut Circuit, now: Nanos, booking: Booking, result: CallResult) {
        let is_slow = self.slow_call.is_some_and(|slow| result.latency > slow);
        // A call whose caller left says nothing of the service, unless it was already slow by then.
        let is_telling = match result.completion {
            Completion::Abandoned => is_slow,
            completion => completion != Completion::RefusedFurtherIn,
        };
        if booking.epoch != circuit.round || !is_telling {
            return;
        }
        let failed = result.completion.is_failure() || is_slow;
        match &mut circuit.state {
            State::Open => {}
            State::Probing { .. } if failed => circuit.enter(State::Open, now),
            State::Probing { succeeded, .. } if *succeeded + 1 < self.probes => *succeeded += 1,
            State::Probing { .. } => circuit.enter(State::Closed, now),
            State::Closed => self.count(circuit, now, failed),
        }
    }

    fn level(&self, _circuit: &Circuit, _at: Nanos) -> Level {
        Level::default()
    }

    fn recovers_at(&self, circuit: &Circuit) -> Nanos {
        let open_for = if circuit.is_open_breaker() { self.open_for } else { 0 };
        circuit.since.saturating_add(open_for).saturating_add(self.window)
    }

    fn eviction_cost(&self, circuit: &Circuit, _now: Nanos) -> Option<u64> {
        Some(circuit.is_open_breaker().into())
    }
}

impl Circuit {
    fn enter(&mut self, state: State, now: Nanos) {
        *self = Self { state, round: self.round + 1, since: now, ..Self::default() };
    }
}

impl KeyState for Circuit {
    type Rest = Self;

    fn split(self) -> (u64, Self) {
        (0, self)
    }

    fn join(_word: u64, circuit: Self) -> Self {
        circuit
    }

    fn is_open_breaker(&self) -> bool {
        !matches!(self.state, State::Closed)
    }
}
