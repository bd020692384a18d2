//! The circuit breaker, for users' rules and for our own calls to Redis.
//!
//! *Closed*, it counts calls and failures in two buckets: the one filling and the one before. A
//! bucket is done after `min_calls` calls or half the `window`, so a long healthy past cannot hide
//! a sudden failure. Once enough of them failed it is *open* and refuses for `open_for`. Then it is
//! *probing*: `probes` calls pass, one failure opens it again, and all succeeding closes it.
//!
//! Each change of state starts a new round, and a result from an earlier round is ignored.

use crate::time::Nanos;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Thresholds {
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

impl Circuit {
    pub(crate) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    /// `None` if a call would pass; else how long it stays open, or 0 while the probes are out.
    pub(crate) fn blocked_for(&self, limits: &Thresholds, now: Nanos) -> Option<Nanos> {
        let left = self.since.saturating_add(limits.open_for).saturating_sub(now);
        match self.state {
            State::Open if left > 0 => Some(left),
            // Probes that never come back are written off after `open_for`.
            State::Probing { out, succeeded } if out + succeeded >= limits.probes && left > 0 => {
                Some(0)
            }
            _ => None,
        }
    }

    /// Lets a call in and returns its round, or says how long it is blocked for.
    pub(crate) fn admit(&mut self, limits: &Thresholds, now: Nanos) -> Result<u64, Nanos> {
        if let Some(left) = self.blocked_for(limits, now) {
            return Err(left);
        }
        match &mut self.state {
            State::Closed => {}
            State::Open => self.enter(State::Probing { out: 1, succeeded: 0 }, now),
            State::Probing { out, succeeded } => {
                // The round stays, so that probes which are merely slow still count.
                *out = if *out + *succeeded >= limits.probes { 1 } else { *out + 1 };
                self.since = now;
            }
        }
        Ok(self.round)
    }

    /// Forgets a call that ended without a result.
    pub(crate) fn cancel(&mut self, round: u64) {
        if let (State::Probing { out, .. }, true) = (&mut self.state, round == self.round) {
            *out = out.saturating_sub(1);
        }
    }

    pub(crate) fn record(&mut self, limits: &Thresholds, now: Nanos, round: u64, failed: bool) {
        if round != self.round {
            return;
        }
        match self.state {
            State::Open => {}
            State::Probing { .. } if failed => self.enter(State::Open, now),
            State::Probing { succeeded, .. } if succeeded + 1 >= limits.probes => {
                self.enter(State::Closed, now)
            }
            State::Probing { out, succeeded } => {
                self.state =
                    State::Probing { out: out.saturating_sub(1), succeeded: succeeded + 1 };
            }
            State::Closed => self.count(limits, now, failed),
        }
    }

    fn count(&mut self, limits: &Thresholds, now: Nanos, failed: bool) {
        let age = now.saturating_sub(self.since);
        if self.filling.all >= limits.min_calls || age > limits.window / 2 {
            let done = std::mem::take(&mut self.filling);
            self.before = if age > limits.window { Calls::default() } else { done };
            self.since = now;
        }
        self.filling.all += 1;
        self.filling.failed += u32::from(failed);
        let all = self.filling.all + self.before.all;
        let failures = self.filling.failed + self.before.failed;
        if all >= limits.min_calls && f64::from(failures) >= limits.failure_share * f64::from(all) {
            self.enter(State::Open, now);
        }
    }

    fn enter(&mut self, state: State, now: Nanos) {
        *self = Self { state, round: self.round + 1, since: now, ..Self::default() };
    }

    /// From when an idle circuit has nothing left to remember.
    pub(crate) fn recovers_at(&self, limits: &Thresholds) -> Nanos {
        let open_for = if self.is_closed() { 0 } else { limits.open_for };
        self.since.saturating_add(open_for).saturating_add(limits.window)
    }
}
