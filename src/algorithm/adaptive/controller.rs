//! The controller of the adaptive limit.
//!
//! A service that would have served everyone promptly without a limit must serve everyone with it. So the
//! limit refuses only on evidence of a queue, goes on testing that evidence, and ends with the overload.
//!
//! Under overload, Little's law gives the limit. A service that completes `x` calls a second, each taking
//! `b` when nothing queues, is working on `x·b` of them, and any more only wait. The hard part is `b`, the
//! *unloaded latency*. A minimum of past latencies is wrong once the work changes, and an average takes a
//! standing queue for normal. So `b` is measured by experiment: cut the limit, and see if latency falls.
//!
//! - *Evidence* is the reason to enforce a limit, such as a growing queue or too many lost calls.
//! - A *cut* lowers the limit.
//! - A *trial* is the first cut for a queue. It tests the evidence, which is false if latency does not fall.
//! - A *search* is a series of cuts that measures `b`. A *climb* is a series of raises that finds the capacity.
//!
//! | State | The limit | It ends when |
//! |---|---|---|
//! | Watching | is `max` | latency climbs while goodput does not (*Trial*), or calls are lost (*BackingOff*) |
//! | Trial | halves the queue, and holds it for a while | the cut has not helped (*Watching*), or the time is up (*Searching*) |
//! | Searching | halves at each reading | latency stops falling, which gives `b`, or `min` is reached (*Climbing*) |
//! | Climbing | doubles at each reading | latency rises, or the slots go unused (*Tracking*) |
//! | Tracking | follows `x·b` and a small queue | `b` is in doubt or the date calls for it (*Searching*), or no queue is left (*Climbing*) |
//! | BackingOff | halves at each reading | the losses end (*Tracking*, by way of a search or a climb), or prove to be usual or an outage's (*Watching*) |
//!
//! The table gives the usual steps, and `steering.rs` has the exceptions.
//!
//! Halving and doubling reach a bound in a few steps, and the scheduled search ends Tracking, so while calls end,
//! no enforcing state lasts for ever. Every search is followed by a climb, so a higher
//! limit is tried again and again. Three more transitions depend on no reading:
//!
//! - If a full limit has seen no call end for about a dozen latencies, the next request doubles it. So stuck
//!   calls cannot shut a service.
//! - Once the offered load is below the known capacity, or nobody is held up, the state is *Watching* again.
//!   In *BackingOff* that takes a pause in the requests.
//! - Too many losses lead from any state to *BackingOff*.
//!
//! This file implements the Watching state, and starts and stops enforcement. [`Enforcement`] runs
//! the other states.

use super::cap::Cap;
use super::enforcement::{Enforcement, Outcome};
use super::losses::Losses;
use super::queue::Queue;
use super::steering::{State, Steering};
use super::watch::Watch;
use super::window::{PROMPT, Reading, Sample, Window};
use crate::algorithm::interface::CallResult;
use crate::algorithm::learnt::{Evidence, Learnt};
use crate::time::{MINUTE, Nanos, SECOND};

/// A trial lasts this many times the queueing delay that its limit allows. A burst that is over by
/// then gets no deeper cut.
const TRIAL_WAITS: f64 = 7.0;

/// A service may go on with calls whose clients have left. That backlog takes up to this many latencies to
/// drain, or to build.
const BACKLOG_LATENCIES: f64 = 20.0;

/// A slight overload may take this long to queue up to the clients' timeout again.
const TIME_TO_QUEUE: Nanos = 10 * MINUTE;

/// Without a rise in latency, timeouts are evidence only if this share of requests times out, and the
/// goodput has halved or was never above 0. Clients leave long polls and cancel search queries all the time.
const MOST_REQUESTS: f64 = 0.6;

/// To tell whether the goodput has halved, a window stays open until `calm_goodput` predicts this
/// many successes, or for `MAX_WAIT_FOR_SUCCESSES`.
const DUE_SUCCESSES: f64 = 30.0;
const MAX_WAIT_FOR_SUCCESSES: f64 = (15 * SECOND) as f64;

/// Fewer calls than this are no evidence, even if all are lost.
const MIN_LOST_CALLS: f64 = 20.0;

/// With fewer calls in flight than this there is no concurrency to cut.
const MIN_IN_FLIGHT: f64 = 1.5;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub min: u64,
    pub max: u64,
}

#[derive(Clone)]
pub(crate) struct Controller {
    bounds: Bounds,
    slots: u64,
    window: Window,
    last_event: Nanos,
    watch: Watch,
    losses: Losses,
    /// Whether the last window lost too many calls. One such window may be a hiccup.
    was_losing: bool,
    /// A moving average of the goodput, over the windows whose losses were not evidence of overload.
    calm_goodput: Option<f64>,
    /// When enforcement last ended in the state `BackingOff`.
    last_outage: Option<Nanos>,
    cap: Option<Cap>,
    /// The latest measurement of the unloaded latency, or 0 if there has been none.
    unloaded: Nanos,
    /// `None` in the Watching state.
    enforcement: Option<Box<Enforcement>>,
}

impl Controller {
    pub(super) fn new(bounds: Bounds, initial: Option<u64>, now: Nanos) -> Self {
        let mut new = Self {
            bounds,
            slots: bounds.max,
            window: Window::starting_at(now),
            last_event: now,
            watch: Watch::default(),
            losses: Losses::default(),
            was_losing: false,
            calm_goodput: None,
            last_outage: None,
            cap: None,
            unloaded: 0,
            enforcement: None,
        };
        if let Some(initial) = initial {
            let step = (State::Climbing { from: None }, initial as f64);
            new.enforce(now, None, Steering::new(step, new.watch.baseline()), None);
        }
        new
    }

    pub(super) fn slots(&self) -> u64 {
        self.slots
    }

    pub(super) fn last_event(&self) -> Nanos {
        self.last_event
    }

    pub(super) fn evidence(&self) -> Option<Evidence> {
        self.enforcement.as_ref()?.evidence
    }

    pub(super) fn is_measured(&self) -> bool {
        self.enforcement.as_ref().is_some_and(|own| own.is_measured())
    }

    pub(super) fn learnt(&self) -> Learnt {
        let enforced_until = self.enforcement.as_ref().map_or(0, |own| own.enforced_until());
        Learnt { slots: self.slots, latency: self.unloaded, enforced_until }
    }

    pub(super) fn set_bounds(&mut self, bounds: Bounds) {
        self.bounds = bounds;
        self.apply_limit();
    }

    /// Adds the time since the last event to `window.slot_time`. Call this before each change of the slots in use.
    pub(super) fn pass_time(&mut self, now: Nanos, in_flight: u64) {
        let time = now.saturating_sub(self.last_event);
        self.window.slot_time += in_flight as f64 * time as f64;
        self.last_event += time;
    }

    pub(super) fn on_arrival(
        &mut self,
        now: Nanos,
        date: impl FnOnce() -> Nanos,
        in_flight: u64,
        is_held_up: bool,
    ) {
        self.pass_time(now, in_flight);
        self.window.add_arrival(is_held_up);
        let calls = in_flight as f64;
        self.cap.iter_mut().for_each(|cap| cap.note_arrival(calls));
        let Some(own) = &mut self.enforcement else {
            if let Some(queue) = self.cap.as_mut().and_then(|cap| cap.reached(now, calls)) {
                // This limit only stops the queue from growing, so latency should stay near the remembered wait.
                self.begin_trial(
                    now,
                    Evidence::Relapse { in_flight },
                    &queue,
                    calls,
                    queue.wait,
                    3.0 * queue.wait,
                );
            }
            return;
        };
        if own.add_arrival(now, date(), calls, is_held_up) {
            self.steer(now, calls);
        } else {
            self.cap.iter_mut().for_each(|cap| cap.note_capacity(own.demand.capacity));
            self.stop_enforcing(now, 0.0);
        }
    }

    /// `in_flight` includes the call that has ended.
    pub(super) fn on_completion(&mut self, now: Nanos, in_flight: u64, result: CallResult) {
        self.pass_time(now, in_flight);
        let unloaded = self.enforcement.as_ref().and_then(|own| own.steering.unloaded);
        let Some(sample) = Sample::of(result, unloaded) else { return };
        let (calls, latency) = (in_flight as f64, result.latency as f64);
        self.cap
            .iter_mut()
            .for_each(|cap| cap.note_completion(now, latency, self.enforcement.is_some()));
        if let Some(own) = &mut self.enforcement {
            if own.steering.usual.latency.is_infinite() {
                // Under an initial limit, the very first calls are the only ones that met no queue.
                self.watch.add(now, sample, result.latency, calls);
                own.steering.usual = self.watch.baseline();
            }
            own.add_call(&mut self.window, now, sample, result.latency);
            return self.steer(now, calls);
        }
        self.window.add(sample, latency);
        let mut queue = self.watch.add(now, sample, result.latency, calls);
        if result.never_awaited {
            queue = queue.or_else(|| self.watch.add_blocking(now, result.latency, calls));
        }
        // A band's loss share covers only its own calls, so it cannot be compared with the usual
        // share of all calls. Once there is a usual share, `watch_for_losses` judges the losses.
        match queue.filter(|queue| queue.loss_share.is_none() || !self.losses.are_usual()) {
            Some(queue) => self.act_on_queue(now, in_flight, &queue),
            None => self.watch_for_losses(now, in_flight),
        }
    }

    fn act_on_queue(&mut self, now: Nanos, in_flight: u64, queue: &Queue) {
        let calls = in_flight as f64;
        if let Some(share) = queue.loss_share {
            let evidence = Evidence::Losses { share, in_flight };
            return self.back_off(now, evidence, queue.reading(calls), Some(queue));
        }
        self.cap = Cap::after(queue, calls).or(self.cap);
        let evidence = Evidence::Queue { from: queue.usual.latency, to: queue.latency, in_flight };
        let wait = queue.wait.min(queue.tolerated_wait) / 2.0;
        // A real queue's latency falls in proportion to the cut. Accept a much smaller fall,
        // because other instances make their cuts later.
        let max_latency = queue.wait * (wait / queue.wait).powf(0.3);
        self.begin_trial(now, evidence, queue, calls, wait, max_latency);
    }

    /// Starts a trial whose limit allows a queueing delay of `wait`. The evidence is false if calls
    /// then take longer than `max_latency`.
    fn begin_trial(
        &mut self,
        now: Nanos,
        evidence: Evidence,
        queue: &Queue,
        in_flight: f64,
        wait: f64,
        max_latency: f64,
    ) {
        let reading = queue.reading(in_flight);
        let state =
            State::Trial { max_latency, until: now.saturating_add((TRIAL_WAITS * wait) as Nanos) };
        let limit =
            reading.lingering + (queue.rate * wait).min(reading.active() * wait / queue.wait);
        let steering = Steering::new((state, limit), queue.usual);
        self.enforce(now, Some(evidence), steering, Some(reading));
    }

    fn watch_for_losses(&mut self, now: Nanos, in_flight: u64) {
        if self.window.calls() < MIN_LOST_CALLS || self.window.elapsed(now) < PROMPT {
            return;
        }
        let reading = self.window.read(now, 0.0);
        if !Losses::are_known(&reading) {
            return;
        }
        let elapsed = self.window.elapsed(now);
        let are_most =
            reading.timeouts >= MOST_REQUESTS * self.window.admitted.max(reading.calls());
        let (due, is_enough) = match self.calm_goodput {
            Some(calm) => (calm * elapsed, calm * elapsed >= DUE_SUCCESSES),
            // With nothing to compare, one success shows that the service works.
            None => (0.0, reading.calls() >= 2.0 * DUE_SUCCESSES),
        };
        if are_most && !is_enough && elapsed < MAX_WAIT_FOR_SUCCESSES {
            return;
        }
        // Calls that are abandoned sooner than the others succeed are cancellations, as of a user's search query.
        let are_early = reading.patience < reading.latency;
        // Timeouts that are no evidence count as successes.
        let mut counted = reading;
        if !are_most || reading.successes > due / 2.0 || are_early {
            (counted.successes, counted.timeouts) = (reading.successes + reading.timeouts, 0.0);
        }
        if !self.losses.persist(&counted) && reading.successes > 0.0 {
            let calm = self.calm_goodput.unwrap_or(reading.goodput);
            // A window with many losses has few successes, and may be the start of a collapse.
            let gain = if self.losses.persist(&reading) { 0.05 } else { 0.5 };
            self.calm_goodput = Some(calm + gain * (reading.goodput - calm));
        }
        let is_losing = self.losses.are_excessive(&counted) && reading.in_flight >= MIN_IN_FLIGHT;
        self.losses.forget_if_gone(now, &reading);
        self.window = Window::starting_at(now);
        if std::mem::replace(&mut self.was_losing, is_losing) && is_losing {
            let evidence = Evidence::Losses { share: reading.loss_share(), in_flight };
            let reading = Reading { slots: reading.in_flight, lingering: 0.0, ..reading };
            self.back_off(now, evidence, reading, None);
        }
    }

    /// Enters `BackingOff` with the limit halved. `queue` is the queue that came with the losses, if latency rose.
    fn back_off(
        &mut self,
        now: Nanos,
        evidence: Evidence,
        reading: Reading,
        queue: Option<&Queue>,
    ) {
        let step = (State::BackingOff { best: reading, resume_at: None }, reading.scaled(0.5));
        let mut steering =
            Steering::new(step, queue.map_or(self.watch.baseline(), |queue| queue.usual));
        let calm_load = 1.5 * self.calm_goodput.unwrap_or(0.0);
        let (coped_with, time_to_recur) = match queue {
            Some(queue) => {
                let time_to_drain = BACKLOG_LATENCIES * queue.latency;
                steering.drained_at = now.saturating_add(time_to_drain as Nanos);
                (calm_load, TIME_TO_QUEUE)
            }
            // Timeouts with no queue before them are blamed on an outage, whatever the load.
            None if reading.timeouts > reading.rejections => {
                (f64::INFINITY, MINUTE.max((BACKLOG_LATENCIES * reading.patience) as Nanos))
            }
            None => (calm_load, MINUTE),
        };
        // Losses that come back so soon are more likely from a lack of capacity than from another outage.
        if self.last_outage.is_none_or(|end| now.saturating_sub(end) > time_to_recur) {
            steering.coped_with = coped_with;
        }
        self.enforce(now, Some(evidence), steering, Some(reading));
    }

    fn enforce(
        &mut self,
        now: Nanos,
        evidence: Option<Evidence>,
        steering: Steering,
        latest: Option<Reading>,
    ) {
        self.enforcement = Some(Box::new(Enforcement::new(now, evidence, steering, latest)));
        self.window = Window::starting_at(now);
        self.apply_limit();
    }

    fn steer(&mut self, now: Nanos, in_flight: f64) {
        let Some(own) = &mut self.enforcement else { return };
        match own.steer(
            &self.window,
            now,
            in_flight,
            &mut self.losses,
            self.slots <= self.bounds.min,
        ) {
            Outcome::Unchanged => {}
            Outcome::Moved => {
                self.window = Window::starting_at(now);
                self.apply_limit();
            }
            Outcome::Harmless(latency) => {
                self.cap = None;
                self.stop_enforcing(now, latency);
            }
        }
    }

    /// Returns to Watching. `harmless` is a latency that a cut did not lower, or else 0.
    fn stop_enforcing(&mut self, now: Nanos, harmless: f64) {
        let state = self.enforcement.take().map(|own| own.steering.state);
        if let Some(State::BackingOff { .. }) = state {
            self.last_outage = Some(now);
        }
        (self.window, self.was_losing) = (Window::starting_at(now), false);
        self.watch.restart(harmless);
        self.apply_limit();
    }

    fn apply_limit(&mut self) {
        let Bounds { min, max } = self.bounds;
        self.slots = max;
        if let Some(Enforcement { steering, .. }) = self.enforcement.as_deref_mut() {
            debug_assert!(
                !steering.limit.is_nan(),
                "readings are finite, and latencies are above 0"
            );
            debug_assert!(
                steering.unloaded.is_none_or(|latency| latency >= 1.0),
                "0 means unknown"
            );
            steering.limit = steering.limit.min(steering.ceiling).clamp(min as f64, max as f64);
            self.slots = steering.limit.round() as u64;
            self.unloaded = steering.unloaded.map_or(self.unloaded, |latency| latency as Nanos);
        }
    }
}
