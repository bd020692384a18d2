//! A limit that is being enforced. This file groups the calls into readings, for [`Steering`] to act on.

use super::demand::Demand;
use super::losses::Losses;
use super::schedule::time_to_search;
use super::steering::{State, Steering, Step};
use super::window::{MIN_WINDOW, Reading, Sample, Window};
use crate::algorithm::learnt::Evidence;
use crate::time::{Nanos, SECOND};

/// The relative standard errors that a reading's latency must reach. `FINE` takes 70 calls or more.
/// `COARSE` takes a dozen or two, which is enough to show the effect of halving or doubling the limit.
const FINE: f64 = 0.06;
const COARSE: f64 = 0.11;

/// Fewer calls than this never change the limit, even if all are lost.
const MIN_CALLS: f64 = 10.0;

/// However widely latencies vary, a reading ends once it has lasted this many latencies and has over 25 calls.
const MAX_LATENCIES: f64 = 60.0;

/// What [`Enforcement::horizon`] returns before the first reading.
const FIRST_HORIZON: f64 = (10 * SECOND) as f64;

#[derive(Clone)]
pub(super) struct Enforcement {
    /// `None` until the user's initial limit has held a request up.
    pub evidence: Option<Evidence>,
    pub steering: Steering,
    pub demand: Demand,
    latest: Option<Reading>,
    /// The lingering calls of the latest window, before they were smoothed.
    lingering: f64,
    settling: Settling,
    last_loss: Nanos,
    /// How many calls have begun after `last_loss` and succeeded.
    successes_since: u64,
    /// When a slot was last free, or a measured call last ended.
    last_progress: Nanos,
    /// How far the date is ahead of the steady clock. It wraps if the date is behind.
    date_offset: Nanos,
    next_search: Nanos,
}

/// The wait after a large change of the limit. The calls in flight still show the old limit, so
/// they are not measured.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Settling {
    /// More calls are in flight than the limit allows.
    Draining,
    /// Among the calls that end, those admitted after `since` do not yet outnumber the older ones.
    TurningOver {
        since: Nanos,
        lead: u32,
    },
    Done,
}

/// What [`Enforcement::steer`] has decided after an arrival or a completion.
pub(super) enum Outcome {
    Unchanged,
    /// The limit has a new value, or the window must be restarted.
    Moved,
    /// The evidence has proved false: a cut did not lower this latency.
    Harmless(f64),
}

impl Enforcement {
    /// `latest` is the reading that gave the evidence, or `None` for the user's initial limit.
    pub(super) fn new(
        now: Nanos,
        evidence: Option<Evidence>,
        steering: Steering,
        latest: Option<Reading>,
    ) -> Self {
        let Reading { goodput, lingering, .. } = latest.unwrap_or_default();
        let latency =
            latest.map_or(f64::INFINITY, |latest| latest.latency.min(steering.usual.latency));
        Self {
            evidence,
            steering,
            demand: Demand::new(now, goodput, latency),
            latest,
            lingering,
            settling: Settling::Draining,
            last_loss: now,
            successes_since: 0,
            last_progress: now,
            date_offset: 0,
            next_search: Nanos::MAX,
        }
    }

    /// False while the limit is the user's initial one.
    pub(super) fn is_measured(&self) -> bool {
        self.latest.is_some()
    }

    /// When enforcement ends if no more requests come, or 0 if the limit has held no request up.
    pub(super) fn enforced_until(&self) -> Nanos {
        match self.evidence {
            None => 0,
            Some(_) if self.is_measured() => self.demand.ends_at,
            Some(_) => self.last_progress.saturating_add(FIRST_HORIZON as Nanos),
        }
    }

    /// Returns false if the overload is over.
    pub(super) fn add_arrival(
        &mut self,
        now: Nanos,
        date: Nanos,
        in_flight: f64,
        is_held_up: bool,
    ) -> bool {
        let latest = self.latest.map_or(f64::INFINITY, |latest| latest.latency);
        let (latency, limit) =
            (latest.min(self.steering.unloaded_or_usual()), self.steering.limit.round());
        let is_backing_off = matches!(self.steering.state, State::BackingOff { .. });
        // While every slot is taken there may be waiters, who are demand too.
        if in_flight < limit {
            self.last_progress = now;
            let may_end = match self.steering.state {
                // Calls that fail at once hold nobody up, so only a pause in the requests ends `BackingOff`.
                State::BackingOff { .. } => now > self.demand.ends_at,
                // A trial's limit leaves room for a long queue, so it need not hold anyone up.
                State::Trial { .. } => in_flight < limit / 4.0,
                _ => true,
            };
            if self.demand.fits(now, latency) && may_end {
                return false;
            }
        }
        self.demand.add_arrival(now, is_held_up || is_backing_off, latency);
        self.evidence = self.evidence.or(is_held_up.then_some(Evidence::Initial));
        self.date_offset = date.wrapping_sub(now);
        true
    }

    pub(super) fn add_call(
        &mut self,
        window: &mut Window,
        now: Nanos,
        sample: Sample,
        latency: Nanos,
    ) {
        if sample != Sample::Success {
            (self.last_loss, self.successes_since) = (now, 0);
        } else if now.saturating_sub(latency) >= self.last_loss {
            self.successes_since += 1;
        }
        if sample == Sample::Success {
            self.demand.add_success();
            // A trial tests the latency of the calls that queued, which quick routes would water down.
            let is_trial = matches!(self.steering.state, State::Trial { .. });
            if is_trial && (latency as f64) < self.steering.usual.latency / 2.0 {
                return;
            }
            if self.latest.is_some() && latency as f64 > self.horizon() {
                window.outliers += 1.0;
                return;
            }
        }
        window.add(sample, latency as f64);
        self.last_progress = now;
        if let Settling::TurningOver { since, lead } = &mut self.settling {
            let is_new = now.saturating_sub(latency) >= *since;
            *lead = if is_new { *lead + 1 } else { lead.saturating_sub(2) };
        }
    }

    /// The longest that a call may take and still be measured. A full limit also waits this long
    /// for a call to end before it doubles.
    fn horizon(&self) -> f64 {
        // A trial's first reading holds the queue's longest wait and not its mean, so fewer latencies are enough.
        let latencies = if let State::Trial { .. } = self.steering.state { 3.0 } else { 12.0 };
        self.latest.map_or(FIRST_HORIZON, |latest| {
            (latencies * latest.weighted_latency()).max(SECOND as f64)
        })
    }

    /// Updates the state and the limit. The controller calls this after each arrival and each
    /// completion. `is_at_min` is true if the limit can fall no further.
    pub(super) fn steer(
        &mut self,
        window: &Window,
        now: Nanos,
        in_flight: f64,
        losses: &mut Losses,
        is_at_min: bool,
    ) -> Outcome {
        // At the lowest limit a whole reading takes 25 latencies, which is too long to wait after an outage.
        if self.successes_since >= 3
            && let Some(latest) = &self.latest
            && (self.steering.was_down || latest.rejections > latest.timeouts)
            && self.steering.is_outage(latest.offered)
        {
            return Outcome::Harmless(0.0);
        }
        let is_stalled = now.saturating_sub(self.last_progress) as f64 > self.horizon();
        if is_stalled || window.outliers > window.calls() + MIN_CALLS {
            self.steering.ceiling = f64::INFINITY;
            return self.take(now, (self.steering.state, 2.0 * self.steering.limit.max(in_flight)));
        }
        if now >= self.next_search {
            self.plan_search(now);
            if let Some(step) = self.latest.and_then(|latest| self.steering.search_again(&latest)) {
                return self.take(now, step);
            }
        }
        if self.settling != Settling::Done {
            self.settle(now, in_flight);
            return Outcome::Moved;
        }
        let Some(mut reading) = self.finished_reading(window, now, losses) else {
            return Outcome::Unchanged;
        };
        // A short window misjudges the lingering calls, so take the lower of this window's count
        // and the last one's.
        reading.lingering =
            std::mem::replace(&mut self.lingering, reading.lingering).min(reading.lingering);
        self.latest = Some(reading);
        losses.forget_if_gone(now, &reading);
        let Some(step) = self.steering.decide(now, &reading, losses, is_at_min) else {
            return Outcome::Harmless(reading.latency);
        };
        self.plan_search(now);
        self.take(now, step)
    }

    fn take(&mut self, now: Nanos, (state, limit): Step) -> Outcome {
        let before = self.steering.limit;
        let active = self.latest.map_or(before, |latest| latest.active_slots().min(before));
        let is_large = (limit - before).abs() > 0.2 * active;
        self.settling = if is_large { Settling::Draining } else { Settling::Done };
        (self.steering.state, self.steering.limit, self.last_progress) = (state, limit, now);
        Outcome::Moved
    }

    /// Sets `next_search`. Instances agree better on the usual latency than on their estimates of the
    /// unloaded one, so the period follows the usual latency unless the work has plainly become much slower.
    fn plan_search(&mut self, now: Nanos) {
        let (Steering { usual, unloaded, .. }, Some(latest)) = (&self.steering, &self.latest)
        else {
            return;
        };
        let slower = unloaded
            .filter(|unloaded| *unloaded > 4.0 * usual.latency && !usual.looks_queued(latest));
        let latency = slower.unwrap_or(usual.latency.min(self.steering.unloaded_or_usual()));
        self.next_search = now.saturating_add(time_to_search(
            now.wrapping_add(self.date_offset),
            latency * latest.spread.clamp(1.0, 4.0),
        ));
    }

    fn settle(&mut self, now: Nanos, in_flight: f64) {
        let limit = self.steering.limit;
        // Quick routes turn over at once, so the slow calls are also given the time that they should take.
        let expected = self
            .latest
            .map_or(0.0, |latest| latest.weighted_latency() * (limit / latest.slots).min(2.0));
        match self.settling {
            Settling::Draining if in_flight <= limit.round() => {
                self.settling = Settling::TurningOver { since: now, lead: 0 }
            }
            Settling::TurningOver { since, lead: 4.. }
                if now.saturating_sub(since) as f64 >= expected =>
            {
                self.settling = Settling::Done
            }
            _ => {}
        }
    }

    /// The window's reading, once it is precise enough to act on.
    fn finished_reading(&self, window: &Window, now: Nanos, losses: &Losses) -> Option<Reading> {
        if window.calls() < MIN_CALLS || window.elapsed(now) < MIN_WINDOW {
            return None;
        }
        let reading = window.read(now, self.steering.limit);
        let latencies = window.elapsed(now) / reading.weighted_latency();
        if self.steering.needs_more_successes(now, &reading) {
            return None;
        }
        let is_finished = if losses.persist(&reading) && !Losses::are_known(&reading) {
            false
        } else if losses.are_excessive(&reading) {
            latencies > 0.4
        } else if self.steering.needs_precision(&reading) {
            latencies > 2.0 && reading.error(0.25) < FINE
        } else {
            // A few samples often look more alike than they are, unless a long queue makes them so.
            // Where most routes are quick, a few samples may also miss the slow route that the last reading had.
            let least: f64 = if reading.spread < 0.03 { 0.15 } else { 0.3 };
            let known = self.latest.map_or(0.0, |latest| latest.spread / 4.0);
            latencies > 0.5 && reading.error(least.max(known)) < COARSE
        };
        let is_overdue = latencies > MAX_LATENCIES && reading.calls() > 2.5 * MIN_CALLS;
        (is_finished || is_overdue).then_some(reading)
    }
}
