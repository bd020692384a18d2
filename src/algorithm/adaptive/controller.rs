//! The controller of the adaptive limit.

use super::baseline::Baseline;
use super::schedule::Schedule;
use super::window::{MIN_SPREAD, PRESSURE_SHARE, Reading, Window};
use crate::algorithm::interface::CallResult;
use crate::time::Nanos;

const QUEUE_SHARE: f64 = 0.1;
const QUEUE_ROOTS: f64 = 0.7;
const TRACKING_GAIN: f64 = 0.5;
const PROBE_DEPTH: f64 = 0.7;
const SEARCH_CUT: f64 = 0.6;
const MAX_SEARCH_CUT: f64 = 0.25;
const PRECISION: f64 = 0.06;
const CLIMBING_PRECISION: f64 = 0.13;
const MIN_CALLS: u64 = 10;
const MAX_CALLS: f64 = 2000.0;
const MIN_WINDOW: Nanos = 10_000_000;
const LARGE_CHANGE: f64 = 1.2;
const SLOWER: f64 = 1.8;
const FASTER: f64 = 0.7;
const SAME_LATENCY: f64 = 0.15;
const QUEUEING: f64 = 1.3;
const ROOMY_READINGS: u32 = 3;
const IDLE_FACTOR: f64 = 3.0;
const IDLE_SLOTS: f64 = 10.0;
const TIMEOUT_LATENCIES: f64 = 2.0;
const COLD_TIMEOUT: f64 = 100e6;
const LOSS_MARGIN: f64 = 0.1;
const TIMEOUT_CUT: f64 = 0.5;
const REJECTION_CUT: f64 = 0.9;
const CAUTIOUS_READINGS: u32 = 20;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub min: u64,
    pub max: u64,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Tracking { roomy_readings: u32 },
    Climbing,
    Searching { first: Reading, last: Reading },
    Probing { until: Nanos, resume_at: f64 },
    BackingOff { first: Reading },
}

const TRACKING: State = State::Tracking { roomy_readings: 0 };

#[derive(Clone)]
pub(super) struct Controller {
    state: State,
    limit: f64,
    slots: u64,
    ceiling: f64,
    baseline: Option<Baseline>,
    schedule: Schedule,
    window: Window,
    is_settling: bool,
    last_event: Nanos,
    turnover: f64,
    useful_slots: f64,
    pressure: f64,
    usual_loss: f64,
    cautious_readings: u32,
}

impl Controller {
    pub(super) fn new(limit: u64, now: Nanos) -> Self {
        Self {
            state: TRACKING,
            limit: limit as f64,
            slots: limit,
            ceiling: f64::INFINITY,
            baseline: None,
            schedule: Schedule::NEVER,
            window: Window::starting_at(now),
            is_settling: false,
            last_event: now,
            turnover: 0.0,
            useful_slots: limit as f64,
            pressure: 0.0,
            usual_loss: 0.0,
            cautious_readings: 0,
        }
    }

    pub(super) fn limit(&self) -> u64 {
        self.slots
    }

    pub(super) fn unloaded_latency(&self) -> Option<Nanos> {
        self.baseline.map(|baseline| baseline.latency as Nanos)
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
        self.window.held_up += u64::from(is_held_up);
        self.follow_clock(bounds, now, in_flight);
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
        let timeout = self.baseline.map_or(COLD_TIMEOUT, |known| TIMEOUT_LATENCIES * known.latency);
        self.window.add(result, timeout);
        self.follow_clock(bounds, now, in_flight);
        if let Some(reading) = self.finished_reading(now) {
            let limit = self.decide(&reading, now);
            self.set_limit(bounds, now, limit);
        }
    }

    pub(super) fn keep_within(&mut self, bounds: Bounds) {
        self.limit = self.limit.clamp(bounds.min as f64, bounds.max as f64);
        self.slots = (self.limit.round() as u64).clamp(bounds.min, bounds.max);
    }

    /// Counts from `now`, after the date has stepped back.
    pub(super) fn restart_clock(&mut self, now: Nanos) {
        self.last_event = now;
        self.window = Window::starting_at(now);
        if let State::Probing { until, .. } = &mut self.state {
            *until = now;
        }
        self.plan_probe(now, false);
    }

    fn set_limit(&mut self, bounds: Bounds, now: Nanos, limit: f64) {
        debug_assert!(limit.is_finite(), "every reading is finite, and latencies are above 0");
        let before = self.limit;
        self.limit = limit;
        self.keep_within(bounds);
        self.is_settling = self.limit.max(before) > LARGE_CHANGE * self.limit.min(before);
        self.window = Window::starting_at(now);
    }

    fn follow_clock(&mut self, bounds: Bounds, now: Nanos, in_flight: u64) {
        if let State::Probing { until, resume_at } = self.state {
            if now >= until {
                let limit = self.end_probe(now, resume_at);
                self.set_limit(bounds, now, limit);
            }
        } else if now >= self.schedule.next
            && let Some(limit) = self.begin_probe(now)
        {
            self.set_limit(bounds, now, limit);
            self.is_settling = true;
        }
        if self.is_settling {
            if in_flight > self.slots {
                self.window = Window::starting_at(now);
            } else if self.window.elapsed(now) >= self.turnover {
                self.is_settling = false;
                self.window = Window::starting_at(now);
            }
        }
    }

    fn finished_reading(&self, now: Nanos) -> Option<Reading> {
        if self.window.calls() < MIN_CALLS
            || now.saturating_sub(self.window.start) < MIN_WINDOW
            || self.is_settling
            || matches!(self.state, State::Probing { .. })
        {
            return None;
        }
        let reading = self.window.read(now, self.slots);
        let turnovers = self.window.elapsed(now) / reading.turnover.max(1.0);
        let spread = self.baseline.map_or(MIN_SPREAD, |known| known.spread).max(reading.spread);
        let (precision, min_turnovers) = match self.state {
            State::Climbing => (CLIMBING_PRECISION, 1.0),
            _ => (PRECISION, 2.0),
        };
        let is_precise = reading.successes >= (spread / (precision * precision)).min(MAX_CALLS)
            && turnovers >= min_turnovers * (1.0 + spread);
        let is_urgent = self.is_losing() && turnovers >= 1.0;
        (is_precise || is_urgent).then_some(reading)
    }

    fn is_losing(&self) -> bool {
        let calls = self.window.calls() as f64;
        let expected = (self.usual_loss + LOSS_MARGIN * (1.0 - self.usual_loss)) * calls;
        let chance = 3.0 * (expected * (1.0 - expected / calls.max(1.0))).sqrt();
        self.window.losses() as f64 > expected + chance
    }

    fn decide(&mut self, reading: &Reading, now: Nanos) -> f64 {
        self.turnover = reading.turnover;
        self.pressure += 0.3 * (reading.held_up_share - self.pressure);
        if self.is_losing() {
            return self.back_off(reading);
        }
        if reading.loss_share < self.usual_loss / 2.0 {
            self.usual_loss *= 0.9;
        }
        self.cautious_readings = self.cautious_readings.saturating_sub(1);
        let limit = match (self.state, self.baseline) {
            (State::Searching { first, last }, _) => self.search(reading, &first, &last, now),
            (_, None) if reading.is_under_pressure() => self.begin_search(reading, SEARCH_CUT),
            (_, None) => {
                self.baseline = Some(Baseline::of(reading));
                self.plan_probe(now, false);
                self.idle(reading)
            }
            (State::Climbing, Some(known)) => self.climb(reading, known.latency),
            (State::BackingOff { .. }, Some(known)) if self.cautious_readings == 0 => {
                self.climb(reading, known.latency)
            }
            (_, Some(known)) if reading.is_under_pressure() => self.track(reading, known.latency),
            (_, Some(_)) => self.idle(reading),
        };
        if let Some(known) = self.baseline {
            self.useful_slots += 0.5 * (reading.useful_slots(known.latency) - self.useful_slots);
        }
        limit.min(self.ceiling)
    }

    fn idle(&mut self, reading: &Reading) -> f64 {
        self.state = TRACKING;
        let Some(baseline) = &mut self.baseline else { return self.limit };
        baseline.learn_while_idle(reading);
        if self.pressure > PRESSURE_SHARE || self.cautious_readings > 0 {
            return self.limit;
        }
        let useful = reading.in_flight * (1.0 - reading.queued_share(baseline.latency).max(0.0));
        self.limit.max(IDLE_FACTOR * useful + IDLE_SLOTS)
    }

    fn track(&mut self, reading: &Reading, unloaded: f64) -> f64 {
        let target = target(reading, unloaded);
        if reading.latency < FASTER * unloaded {
            return self.begin_search(reading, SEARCH_CUT);
        }
        if reading.latency > SLOWER * unloaded && target < 0.75 * self.limit {
            let cut = (1.0 - reading.queued_share(unloaded)).clamp(MAX_SEARCH_CUT, SEARCH_CUT);
            return self.begin_search(reading, cut);
        }
        let queued = reading.slots * reading.queued_share(unloaded);
        let is_roomy = queued < allowed_queue(reading, unloaded) / 2.0;
        let roomy_readings = match self.state {
            State::Tracking { roomy_readings } if is_roomy => roomy_readings + 1,
            _ => 0,
        };
        let limit = self.limit + TRACKING_GAIN * (target - self.limit);
        if self.cautious_readings > 0 {
            self.state = TRACKING;
            return limit.min(self.limit + (0.02 * self.limit).max(0.5));
        }
        self.state = if roomy_readings < ROOMY_READINGS {
            State::Tracking { roomy_readings }
        } else {
            State::Climbing
        };
        limit
    }

    fn climb(&mut self, reading: &Reading, unloaded: f64) -> f64 {
        self.state = TRACKING;
        if !reading.is_under_pressure() {
            return self.limit;
        }
        if reading.latency > QUEUEING * unloaded || self.limit >= self.ceiling {
            return target(reading, unloaded).clamp(self.limit / 2.0, self.limit);
        }
        if 2.0 * self.limit < self.ceiling {
            self.state = State::Climbing;
        }
        2.0 * self.limit
    }

    fn begin_search(&mut self, reading: &Reading, cut: f64) -> f64 {
        self.state = State::Searching { first: *reading, last: *reading };
        (cut * self.limit).floor()
    }

    fn search(&mut self, reading: &Reading, first: &Reading, last: &Reading, now: Nanos) -> f64 {
        let known = self.baseline.map(|known| known.latency);
        let is_as_known =
            known.is_some_and(|known| (reading.latency / known).ln().abs() < SAME_LATENCY);
        let has_fallen = last.latency / reading.latency > (last.slots / reading.slots).sqrt();
        if has_fallen && !is_as_known && reading.slots < last.slots && reading.is_under_pressure() {
            self.state = State::Searching { first: *first, last: *reading };
            return (SEARCH_CUT * self.limit).floor();
        }
        let unloaded = match known {
            Some(known) if is_as_known => known,
            _ => {
                self.baseline = Some(Baseline::of(reading));
                reading.latency
            }
        };
        if known.is_some_and(|known| unloaded > known && unloaded < 2.5 * known) {
            self.ceiling = first.slots;
        }
        self.plan_probe(now, false);
        let had_no_queue = known.is_none() && first.latency < QUEUEING * unloaded;
        self.state = if had_no_queue { State::Climbing } else { TRACKING };
        self.useful_slots = first.useful_slots(unloaded).min(first.slots);
        target(first, unloaded).min(2.0 * first.slots)
    }

    fn back_off(&mut self, reading: &Reading) -> f64 {
        let first = match self.state {
            State::BackingOff { first } if reading.loss_share < 1.5 * first.loss_share => first,
            State::BackingOff { first } => Reading { slots: first.slots, ..*reading },
            _ => *reading,
        };
        if reading.successes >= 3.0
            && reading.goodput < 0.6 * first.goodput
            && reading.loss_share > 0.7 * first.loss_share
        {
            self.usual_loss = (first.loss_share + reading.loss_share) / 2.0;
            self.cautious_readings = 0;
            self.state = TRACKING;
            return first.slots;
        }
        self.state = State::BackingOff { first };
        if self.window.rejections > self.window.timeouts {
            self.cautious_readings = CAUTIOUS_READINGS;
            return REJECTION_CUT * reading.in_flight.clamp(self.limit / 2.0, self.limit);
        }
        self.cautious_readings = 0;
        TIMEOUT_CUT * self.limit.min(2.0 * reading.in_flight)
    }

    fn plan_probe(&mut self, now: Nanos, is_confirmed: bool) {
        if let Some(known) = self.baseline {
            self.schedule =
                Schedule::after(now, known.latency * (1.0 + known.spread), is_confirmed);
        }
    }

    fn begin_probe(&mut self, now: Nanos) -> Option<f64> {
        let until = self.schedule.end_of_probe(now).filter(|_| self.pressure > PRESSURE_SHARE);
        self.ceiling = f64::INFINITY;
        let (until, resume_at) = match (until, self.state) {
            (Some(until), State::Tracking { .. }) => (until, self.limit),
            (Some(until), State::Searching { first, .. }) => (until, first.slots),
            _ => {
                self.plan_probe(now, true);
                return None;
            }
        };
        self.state = State::Probing { until, resume_at };
        Some((PROBE_DEPTH * self.useful_slots).min(self.limit).floor())
    }

    fn end_probe(&mut self, now: Nanos, resume_at: f64) -> f64 {
        let reading = self.window.read(now, self.slots);
        let is_usable = !self.is_settling && reading.successes >= 5.0 && !self.is_losing();
        let (mut is_confirmed, mut scale) = (true, 1.0);
        if is_usable && let Some(baseline) = &mut self.baseline {
            let before = baseline.latency;
            is_confirmed = baseline.learn_from_probe(&reading);
            scale = (baseline.latency / before).min(1.0);
        }
        self.state = TRACKING;
        self.plan_probe(now, is_confirmed);
        resume_at * scale
    }
}

fn allowed_queue(reading: &Reading, unloaded: f64) -> f64 {
    let working = reading.working_slots(unloaded);
    QUEUE_SHARE * working + QUEUE_ROOTS * working.sqrt()
}

fn target(reading: &Reading, unloaded: f64) -> f64 {
    reading.useful_slots(unloaded) + allowed_queue(reading, unloaded)
}
