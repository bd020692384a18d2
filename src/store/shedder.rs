//! The state of a shedding rule: the gauge's reading, the credit, and the callers it has slowed.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use super::check::{Check, Decision, Receipt, Signal, Status, Until};
use crate::algorithm::{Booking, Credit, Level, Shedding};
use crate::clock::Clock;
use crate::config::{Gauge, KeyId, Subscriber};
use crate::reason::Reason;
use crate::sync::lock;
use crate::time::{Nanos, UNKNOWN_WAIT};

pub(crate) struct Shedder {
    ramp: Shedding,
    gauge: String,
    max_queue: usize,
    clock: Clock,
    /// Spares requests the lock while the gauge is low.
    admits_all: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reading: f64,
    stale_at: Nanos,
    credit: Credit,
    last_id: u64,
    /// By number, so oldest first.
    waiters: BTreeMap<u64, (KeyId, oneshot::Sender<Signal>)>,
    waiting_by_key: HashMap<KeyId, usize>,
}

impl Shedder {
    pub(super) fn new(ramp: Shedding, gauge: &Gauge, max_queue: usize, clock: Clock) -> Arc<Self> {
        let (name, admits_all, state) = (gauge.name().to_owned(), true.into(), Mutex::default());
        let shedder = Arc::new(Self { ramp, gauge: name, max_queue, clock, admits_all, state });
        gauge.subscribe(&shedder);
        shedder
    }

    /// Keeps the gauge's timestamp through a reload, so that a stale reading stays stale.
    pub(super) fn continue_from(&self, old: &Self) {
        if self.gauge == old.gauge {
            let stale_at = lock(&old.state).stale_at;
            lock(&self.state).stale_at = stale_at;
        }
    }

    pub(super) fn acquire(&self, check: &Check) -> Decision {
        let pass = || Decision::Pass(Receipt::default(), Level::default());
        if self.admits_all.load(Ordering::Relaxed) {
            return pass();
        }
        let (state, now) = (&mut *lock(&self.state), self.clock.now());
        if now >= state.stale_at && !self.ramp.admits_all(state.reading) {
            tracing::warn!(gauge = ?self.gauge, "the gauge is no longer fed, and is ignored until it is");
            self.read(state, 0.0);
        }
        // A newcomer's credit goes to whoever has waited longest.
        if self.ramp.admits_next(state.reading, &mut state.credit) && !state.wake_oldest() {
            return pass();
        }
        if !self.may_wait(state, check) {
            return Decision::Refuse(Status::refused(Reason::Shed, UNKNOWN_WAIT));
        }
        let (grant, signal) = oneshot::channel();
        state.last_id += 1;
        state.waiters.insert(state.last_id, (check.key, grant));
        *state.waiting_by_key.entry(check.key).or_default() += 1;
        let until =
            Until::Signalled { signal, ask_again: Some(state.stale_at.saturating_sub(now)) };
        Decision::Wait(Receipt::new(Booking::default(), state.last_id), Level::default(), until)
    }

    pub(super) fn peek(&self, check: &Check) -> Status {
        let state = lock(&self.state);
        let is_shut = state.reading >= self.ramp.to && self.clock.now() < state.stale_at;
        let wait = if is_shut { UNKNOWN_WAIT } else { 0 };
        Status::of(wait, self.may_wait(&state, check), Reason::Shed, Level::default())
    }

    pub(crate) fn share_shed(&self) -> f64 {
        let state = lock(&self.state);
        let is_fresh = self.clock.now() < state.stale_at;
        if is_fresh { 1.0 - self.ramp.share_admitted(state.reading) } else { 0.0 }
    }

    /// How long until the gauge's reading is stale. `None` if it is.
    pub(super) fn fresh_for(&self) -> Option<Nanos> {
        lock(&self.state).stale_at.checked_sub(self.clock.now()).filter(|time| *time > 0)
    }

    pub(super) fn leave(&self, receipt: Receipt) {
        if receipt.id != 0 {
            lock(&self.state).remove(receipt.id);
        }
    }

    fn may_wait(&self, state: &State, check: &Check) -> bool {
        check.max_wait > 0
            && state.waiting_by_key.get(&check.key).copied().unwrap_or(0) < self.max_queue
    }

    /// A reading that has not risen gives each waiter one more try.
    fn read(&self, state: &mut State, reading: f64) {
        let has_risen = reading > state.reading;
        state.reading = reading;
        self.admits_all.store(self.ramp.admits_all(reading), Ordering::Relaxed);
        if !has_risen && reading < self.ramp.to {
            for _ in 0..state.waiters.len() {
                if self.ramp.admits_next(reading, &mut state.credit) {
                    state.wake_oldest();
                }
            }
        }
    }
}

impl Subscriber for Shedder {
    fn on_reading(&self, value: f64, fresh_for: Nanos) {
        let mut state = lock(&self.state);
        state.stale_at = self.clock.now().saturating_add(fresh_for);
        self.read(&mut state, value);
    }
}

impl State {
    fn wake_oldest(&mut self) -> bool {
        let oldest = self.waiters.keys().next().copied();
        oldest.and_then(|id| self.remove(id)).map(|grant| grant.send(Signal::Go)).is_some()
    }

    fn remove(&mut self, id: u64) -> Option<oneshot::Sender<Signal>> {
        let (key, grant) = self.waiters.remove(&id)?;
        match self.waiting_by_key.get_mut(&key) {
            Some(waiting) if *waiting > 1 => *waiting -= 1,
            _ => drop(self.waiting_by_key.remove(&key)),
        }
        Some(grant)
    }
}
