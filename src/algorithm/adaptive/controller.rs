//! The controller of the adaptive limit: it finds how many calls a service can work on at once.
//!
//! By Little's law, a service that completes `x` calls a second, each taking `b` when nothing queues,
//! is working on `x·b` of them. Any more only wait. So the right limit is `x·b`, a small queue that
//! keeps the workers busy, and the slots that are held for other reasons, such as streaming a body.
//!
//! The hard part is `b`, the *unloaded latency*, which an overloaded service never shows. A minimum of
//! past latencies is wrong once the work changes, and a long average takes a standing queue for normal.
//! So `b` is measured by experiment: lower the limit, and see whether the latency falls.
//!
//! This file cuts the stream of events into windows. [`Steering`] turns each window into a limit.

use super::schedule::Schedule;
use super::steering::{Bounds, Steering};
use super::window::{MIN_SPREAD, PRESSURE_SHARE, Reading, Window};
use crate::algorithm::interface::CallResult;
use crate::time::{MILLISECOND, Nanos};

/// The relative standard error of a window's mean latency. It takes 70 calls or more, and is a fifth
/// of the queueing that a pool of twenty workers is allowed.
const PRECISION: f64 = 0.06;

/// Doubling the limit doubles the latency of a full service, which 15 calls can show.
const CLIMBING_PRECISION: f64 = 0.13;

/// Fewer calls than this never change the limit, even if all are lost.
const MIN_CALLS: u64 = 10;

/// However widely latencies vary, this many calls must do, or the limit would hardly move.
const MAX_CALLS: f64 = 2000.0;

/// The first estimate that is made without pressure waits for this many calls. Slow calls end last,
/// so the first few dozen may all be quick ones.
const FIRST_IDLE_CALLS: f64 = 300.0;

/// A shorter window would measure the scheduler, and not the service.
const MIN_WINDOW: Nanos = 10 * MILLISECOND;

/// After the limit moves by more than this factor, the calls in flight no longer show its effect.
const LARGE_CHANGE: f64 = 1.2;

/// Until the unloaded latency is known, a call that ends unanswered after this long has timed out.
const FIRST_TIMEOUT: Nanos = 100 * MILLISECOND;

#[derive(Clone)]
pub(super) struct Controller {
    steering: Steering,
    schedule: Schedule,
    window: Window,
    /// Whether the window is to be thrown away, because its calls began under another limit.
    is_settling: bool,
    last_event: Nanos,
}

impl Controller {
    pub(super) fn new(limit: u64, now: Nanos) -> Self {
        Self {
            steering: Steering::new(limit),
            schedule: Schedule::NEVER,
            window: Window::starting_at(now),
            // The first calls find the queue empty, however long it then grows.
            is_settling: true,
            last_event: now,
        }
    }

    pub(super) fn limit(&self) -> u64 {
        self.steering.slots()
    }

    pub(super) fn unloaded_latency(&self) -> Option<Nanos> {
        self.steering.baseline().map(|known| known.latency as Nanos)
    }

    /// Must be called before each change of the slots in use.
    pub(super) fn pass_time(&mut self, now: Nanos, in_flight: u64) {
        if now > self.last_event {
            self.window.slot_time += in_flight as f64 * (now - self.last_event) as f64;
            self.last_event = now;
        }
    }

    pub(super) fn on_arrival(
        &mut self,
        bounds: Bounds,
        now: Nanos,
        in_flight: u64,
        is_held_up: bool,
    ) {
        self.pass_time(now, in_flight);
        self.window.arrivals += 1;
        if is_held_up {
            self.window.held_up += 1;
            // Nothing yet speaks for the initial limit, so it does not refuse a chance peak.
            if self.steering.is_untried()
                && self.window.successes >= MIN_CALLS
                && (self.window.held_up as f64) < PRESSURE_SHARE * self.window.arrivals as f64
            {
                self.steering.add_slot(bounds);
            }
        }
        self.follow_schedule(bounds, now);
        self.settle(now, in_flight);
    }

    /// `in_flight` includes the call that has ended.
    pub(super) fn on_completion(
        &mut self,
        bounds: Bounds,
        now: Nanos,
        in_flight: u64,
        result: CallResult,
    ) {
        self.pass_time(now, in_flight);
        let timeout = self.steering.baseline().map_or(FIRST_TIMEOUT as f64, |known| known.latency);
        self.window.add(result, timeout);
        self.follow_schedule(bounds, now);
        self.settle(now, in_flight);
        if let Some(reading) = self.finished_reading(now) {
            let before = self.limit();
            let is_new_estimate = self.steering.decide(bounds, &reading);
            if is_new_estimate {
                self.plan_probe(now);
            }
            self.begin_window(now, before);
        }
    }

    pub(super) fn keep_within(&mut self, bounds: Bounds) {
        self.steering.keep_within(bounds);
    }

    /// Counts from `now`, after a step of the date.
    pub(super) fn restart_clock(&mut self, now: Nanos) {
        self.last_event = now;
        self.window = Window::starting_at(now);
        if self.steering.is_probing() {
            self.schedule.next = now;
        } else {
            self.plan_probe(now);
        }
    }

    /// `before` is the limit that the last window had.
    fn begin_window(&mut self, now: Nanos, before: u64) {
        let (lower, higher) = (before.min(self.limit()), before.max(self.limit()));
        self.is_settling = higher as f64 > LARGE_CHANGE * lower as f64;
        self.window = Window::starting_at(now);
    }

    /// Waits for the calls above the limit to end, and then for each slot to turn over once.
    fn settle(&mut self, now: Nanos, in_flight: u64) {
        if !self.is_settling {
            return;
        }
        if in_flight > self.limit() {
            self.window = Window::starting_at(now);
        } else if self.window.calls() >= in_flight.max(1) {
            self.is_settling = false;
            self.window = Window::starting_at(now);
        }
    }

    /// Begins or ends a probe, if it is time to.
    fn follow_schedule(&mut self, bounds: Bounds, now: Nanos) {
        if now < self.schedule.next {
            return;
        }
        let before = self.limit();
        if self.steering.is_probing() {
            let reading = (!self.is_settling).then(|| self.window.read(now, before));
            self.steering.end_probe(bounds, reading);
            self.plan_probe(now);
            self.begin_window(now, before);
        } else if let Some(end) = self.schedule.end_of_probe(now)
            && self.steering.begin_probe(bounds)
        {
            self.schedule.next = end;
            self.window = Window::starting_at(now);
            // Other instances cut their limits too, so the queue drains even if ours has hardly moved.
            self.is_settling = true;
        } else {
            self.steering.lift_ceiling();
            self.plan_probe(now);
        }
    }

    fn plan_probe(&mut self, now: Nanos) {
        if let Some(known) = self.steering.baseline() {
            self.schedule.plan(now, known.latency * (1.0 + known.spread), known.is_confirmed);
        }
    }

    /// The window's reading, once it is precise enough to act on.
    fn finished_reading(&self, now: Nanos) -> Option<Reading> {
        if now.saturating_sub(self.window.start) < MIN_WINDOW
            || self.window.calls() < MIN_CALLS
            || self.is_settling
            || self.steering.is_probing()
        {
            return None;
        }
        let reading = self.window.read(now, self.limit());
        let turnovers = self.window.elapsed(now) / reading.turnover.max(1.0);
        if turnovers >= 1.0 && self.steering.losses().are_urgent(&reading) {
            return Some(reading);
        }
        let known_spread = self.steering.baseline().map_or(MIN_SPREAD, |known| known.spread);
        let spread = known_spread.max(reading.spread);
        let (precision, min_turnovers) =
            if self.steering.is_climbing() { (CLIMBING_PRECISION, 1.0) } else { (PRECISION, 2.0) };
        let mut calls = (spread / (precision * precision)).min(MAX_CALLS);
        if self.steering.is_untried() && !reading.is_under_pressure() {
            calls = calls.max(FIRST_IDLE_CALLS);
        }
        // Where latencies vary widely, the slow calls need longer to be counted in their true share.
        (reading.successes >= calls && turnovers >= min_turnovers * (1.0 + spread))
            .then_some(reading)
    }
}
