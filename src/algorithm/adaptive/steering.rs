//! The state machine of an enforced limit: each reading gives the next state and the next limit.
//! The module comment of `controller.rs` says how the states fit together.

use super::baseline::Baseline;
use super::losses::Losses;
use super::window::Reading;
use crate::time::Nanos;

/// The queue that is allowed, for `n` working slots, is `0.1·n + 0.7·√n`. The root covers the chance gaps
/// between completions, and pulls instances that share a service towards equal limits. The share
/// covers the error in the unloaded latency.
const QUEUE_SHARE: f64 = 0.1;
const QUEUE_ROOTS: f64 = 0.7;

/// A fall to this share of the calls in flight, the latency or the goodput is too large to be noise.
const CLEAR_FALL: f64 = 0.7;

/// The fewest active slots at which `track` takes a gradual fall of the limit for a sign of slower
/// work. Smaller limits fall that far by chance, or as they make room for another instance.
const MIN_SLIDING_SLOTS: f64 = 12.0;

/// If calls take this many times the known unloaded latency even without a queue, the workload has
/// changed, and the old evidence no longer applies.
const OTHER_WORK: f64 = 4.0;

/// Latencies within 2% of each other are more likely those of constant work than of a queue.
const CONSTANT_SPREAD: f64 = 0.02 * 0.02;

/// A reading needs this many successes before its share of losses can be accepted as usual.
const MIN_SUCCESSES: f64 = 5.0;

/// Rejections cost the service little, so the first cut for them is small.
const REJECTION_CUT: f64 = 0.9;

#[derive(Clone, Copy, Debug)]
pub(super) enum State {
    /// The cut has not helped if calls still take over `max_latency`. Otherwise the limit holds until `until`.
    Trial { max_latency: f64, until: Nanos },
    /// `from` is the last reading that had a queue. `is_proven` is false until a cut has lowered
    /// the latency, because there may be no queue at all.
    Searching { from: Reading, is_proven: bool },
    /// `from` is the reading before the last step, if there was one.
    Climbing { from: Option<Reading> },
    /// `peak` is the highest number of active slots since the state began.
    Tracking { peak: f64 },
    /// `best` is the reading with the highest goodput since the losses began. `resume_at` is the
    /// limit that was enforced before them, if any.
    BackingOff { best: Reading, resume_at: Option<f64> },
}

const TRACKING: State = State::Tracking { peak: 0.0 };

/// The next state, and its limit.
pub(super) type Step = (State, f64);

#[derive(Clone)]
pub(super) struct Steering {
    pub state: State,
    /// The limit before rounding, so that steps smaller than one slot add up.
    pub limit: f64,
    /// How long a call takes when nothing queues, once that has been measured.
    pub unloaded: Option<f64>,
    /// The baseline to compare readings with: the best latency seen, before the overload or during it.
    pub usual: Baseline,
    /// The concurrency at which the service began to reject calls. Such a service shows no queue,
    /// so tracking raises this cap on `limit` only slowly.
    pub ceiling: f64,
    /// Whether `Tracking` is to try a higher limit next. Set when a search falls due, or ends in `Tracking`.
    is_climb_due: bool,
    /// Whether a cut for losses has left no success at all.
    pub was_down: bool,
    /// The offered load below which losses are blamed on an outage, and not on overload.
    pub coped_with: f64,
    /// Until this time the service may still be working off calls whose clients have left.
    pub drained_at: Nanos,
}

/// The factor on the active slots that would leave just the queue that is allowed.
fn target_factor(reading: &Reading, unloaded: f64) -> f64 {
    let working_share = unloaded / reading.latency;
    working_share * (1.0 + QUEUE_SHARE)
        + QUEUE_ROOTS * (working_share / reading.active_slots()).sqrt()
}

/// Searches halve the limit and climbs double it, so that the effect stands far above the noise.
fn halved(reading: &Reading) -> f64 {
    reading.scaled(0.5).min(reading.slots.round() - 1.0)
}

fn search_from(reading: &Reading) -> Step {
    (State::Searching { from: *reading, is_proven: true }, halved(reading))
}

fn climb_from(reading: &Reading) -> Step {
    // Raise the limit by at least a third. Slots that stay in use after their calls are timed, as
    // for a streamed body, grow with the goodput too.
    let more = reading.active_slots().max(reading.slots / 3.0);
    (State::Climbing { from: Some(*reading) }, reading.slots + more)
}

impl Steering {
    pub(super) fn new((state, limit): Step, usual: Baseline) -> Self {
        Self {
            state,
            limit,
            unloaded: None,
            usual,
            ceiling: f64::INFINITY,
            is_climb_due: false,
            was_down: false,
            coped_with: 0.0,
            drained_at: 0,
        }
    }

    /// The best guess at the unloaded latency. Infinite if there is none.
    pub(super) fn unloaded_or_usual(&self) -> f64 {
        self.unloaded.unwrap_or(self.usual.latency)
    }

    /// Whether the reading is near the unloaded latency, where it must be precise to be of use.
    pub(super) fn needs_precision(&self, reading: &Reading) -> bool {
        match self.state {
            State::Tracking { .. } => self.factor(reading) > 0.5,
            State::Searching { .. } => {
                reading.slots >= 6.0
                    && self.unloaded.is_some_and(|unloaded| reading.latency < 1.2 * unloaded)
            }
            _ => false,
        }
    }

    /// Whether `reading` has too few calls to tell a service that is down from one that loses most of its calls.
    pub(super) fn needs_more_successes(&self, now: Nanos, reading: &Reading) -> bool {
        let State::BackingOff { resume_at, .. } = self.state else { return false };
        let enough_calls = match reading.successes {
            // A service that had no limit needs more proof, until one reading has shown it to be down.
            0.0 if resume_at.is_none() && !self.was_down => 30.0,
            0.0 => 0.0,
            _ => 200.0,
        };
        !self.may_be_draining(now, reading)
            && reading.successes < MIN_SUCCESSES
            && reading.calls() < enough_calls
    }

    /// The target factor, or 0 while the unloaded latency is unknown.
    fn factor(&self, reading: &Reading) -> f64 {
        self.unloaded.map_or(0.0, |unloaded| target_factor(reading, unloaded))
    }

    /// The next state and limit after `reading`, or `None` if the evidence has proved false.
    /// `is_at_min` is true if the limit can fall no further.
    pub(super) fn decide(
        &mut self,
        now: Nanos,
        reading: &Reading,
        losses: &mut Losses,
        is_at_min: bool,
    ) -> Option<Step> {
        Some(match self.state {
            State::BackingOff { best, .. } if !losses.persist(reading) => {
                self.recover(reading, &best)?
            }
            State::BackingOff { best, resume_at }
                if !self.may_be_draining(now, reading)
                    && self.are_losses_usual(reading, &best, is_at_min) =>
            {
                losses.accept(now, reading.loss_share().midpoint(best.loss_share()));
                self.ceiling = f64::INFINITY;
                (TRACKING, resume_at?)
            }
            State::BackingOff { best, resume_at } => {
                self.was_down |= reading.successes == 0.0;
                let best = if reading.goodput < best.goodput { best } else { *reading };
                (State::BackingOff { best, resume_at }, halved(reading))
            }
            _ if losses.are_excessive(reading) => self.back_off(reading),
            State::Trial { max_latency, .. }
                if reading.is_full && reading.latency > max_latency =>
            {
                return None;
            }
            State::Trial { until, .. } if now < until => {
                (State::Trial { max_latency: f64::INFINITY, until }, self.limit)
            }
            State::Trial { .. } => {
                (State::Searching { from: *reading, is_proven: false }, halved(reading))
            }
            State::Searching { from, is_proven } => {
                self.search(reading, &from, is_proven, is_at_min)?
            }
            State::Climbing { from } => self.climb(reading, &from.unwrap_or(*reading)),
            State::Tracking { peak } => self.track(reading, peak, is_at_min),
        })
    }

    /// Starts the scheduled search for the unloaded latency. Returns `None` unless the state is
    /// `Tracking`, since the other states are changing the limit already.
    pub(super) fn search_again(&mut self, latest: &Reading) -> Option<Step> {
        (self.ceiling, self.is_climb_due) = (f64::INFINITY, true);
        matches!(self.state, State::Tracking { .. }).then(|| search_from(latest))
    }

    fn search(
        &mut self,
        reading: &Reading,
        from: &Reading,
        is_proven: bool,
        is_at_min: bool,
    ) -> Option<Step> {
        let (cut, fall) = (reading.active() / from.active(), reading.latency / from.latency);
        let is_no_lower = fall > 1.0 || reading.has_same_latency_as(from);
        if !is_proven
            && self.usual.is_slow(reading)
            && cut < CLEAR_FALL
            && is_no_lower
            && reading.in_flight > 0.75 * reading.slots
        {
            return None;
        }
        // Latency falls in proportion to the cut while calls queue, and not at all once they do not.
        let has_fallen = cut < CLEAR_FALL && fall < cut.sqrt();
        let looks_queued = self.usual.looks_queued(reading) && reading.spread > CONSTANT_SPREAD;
        let is_slow = self.usual.is_slow(reading);
        let (has_changed, needed_cut) = match looks_queued {
            // Other instances may keep a queue standing, which a small cut of ours hardly shortens.
            true => (!is_no_lower, if is_slow { 0.15 } else { 0.3 }),
            false => (has_fallen || fall > 1.3, CLEAR_FALL),
        };
        let is_flat = !has_changed && cut < needed_cut && reading.is_full;
        let is_known = self
            .unloaded
            .is_some_and(|unloaded| (0.85..1.25).contains(&(reading.latency / unloaded)));
        // The baseline from the watch may include a queue, so the first search goes on while latency falls.
        let is_usual = self.usual.looks_usual(reading) && (self.unloaded.is_some() || !has_fallen);
        if !(is_flat || is_at_min || is_known && !looks_queued || is_usual) {
            let from = if has_changed { *reading } else { *from };
            return Some((
                State::Searching { from, is_proven: is_proven || has_fallen },
                halved(reading),
            ));
        }
        let is_other_work = self.unloaded.is_some_and(|old| reading.latency > OTHER_WORK * old);
        if is_flat && !looks_queued && is_other_work {
            return None;
        }
        if is_flat || !looks_queued {
            self.learn_unloaded(reading, looks_queued);
        }
        let unloaded = *self.unloaded.get_or_insert(self.usual.latency.min(reading.latency));
        let factor = target_factor(from, unloaded);
        if from.latency < 1.03 * unloaded {
            return Some(climb_from(from));
        }
        self.is_climb_due = true;
        Some((TRACKING, from.scaled(factor).max(reading.slots)))
    }

    fn learn_unloaded(&mut self, reading: &Reading, looks_queued: bool) {
        let is_near =
            |old: &f64| (reading.latency / old).ln().abs() < 0.05 + 2.5 * reading.error(0.0);
        let confirmed = self.unloaded.filter(|old| {
            is_near(old) || !looks_queued && reading.latency < 1.25 * old && reading.latency > *old
        });
        let unloaded = confirmed.map_or(reading.latency, |old| {
            old + (reading.latency - old) * if reading.latency > old { 0.3 } else { 0.5 }
        });
        self.unloaded = Some(unloaded);
        if looks_queued && (confirmed.is_some() || !self.usual.is_slow(reading))
            || self.usual.latency.is_infinite()
        {
            // Take this reading as the new baseline, so that later searches need not cut as deep.
            self.usual = Baseline { latency: unloaded, spread: reading.jitter };
        }
        self.usual.latency = self.usual.latency.min(unloaded);
    }

    fn climb(&mut self, reading: &Reading, from: &Reading) -> Step {
        let (rise, looks_queued) =
            (reading.active() / from.active(), self.usual.looks_queued(reading));
        let has_queued = match looks_queued {
            true => reading.latency > from.latency && !reading.has_same_latency_as(from),
            false if self.usual.looks_usual(reading) => false,
            false => {
                reading.latency / from.latency > rise.max(1.5).powf(0.4)
                    || self.factor(from) > 0.85 && self.factor(reading) < 0.85
            }
        };
        if !has_queued && rise > 1.5 {
            self.unloaded.get_or_insert(reading.latency.min(from.latency));
        }
        // If the last raise went unused, demand is below the limit. Equal `slots` mean that there
        // has been no raise yet, as at a climb's first reading.
        let was_used = reading.is_full && (rise > 1.3 || reading.slots == from.slots);
        match self.unloaded {
            None if has_queued => search_from(reading),
            Some(_) if has_queued && self.factor(from) < 1.1 => (TRACKING, from.slots),
            Some(_) if has_queued => {
                (TRACKING, reading.scaled(self.factor(reading).min(1.0)).max(from.slots))
            }
            // When other instances share the service, each raise adds little latency. So keep
            // `from.latency`, and measure the rise over all the raises together.
            _ if was_used && looks_queued => {
                climb_from(&Reading { latency: from.latency, ..*reading })
            }
            _ if was_used && self.limit < self.ceiling => climb_from(reading),
            Some(_) => {
                (TRACKING, self.limit.min(reading.scaled(self.factor(reading))).max(from.slots))
            }
            None => (State::Climbing { from: Some(*reading) }, self.limit),
        }
    }

    fn track(&mut self, reading: &Reading, peak: f64, is_at_min: bool) -> Step {
        self.ceiling += (0.02 * self.ceiling).max(0.5);
        let (factor, slots) = (self.factor(reading), reading.active_slots());
        let looks_queued = self.usual.looks_queued(reading);
        if !reading.is_full && !looks_queued {
            return (TRACKING, self.limit);
        }
        // Work that has become only a third slower looks like a queue, so tracking lowers the limit
        // step by step. After such a slide, measure the unloaded latency again.
        let has_slid = slots < CLEAR_FALL * peak && peak > MIN_SLIDING_SLOTS;
        let unloaded = self.unloaded_or_usual();
        let is_quicker = reading.latency < CLEAR_FALL * unloaded;
        if (factor < CLEAR_FALL || has_slid || is_quicker) && !is_at_min {
            return search_from(&Reading {
                slots: reading.slots.min(1.5 * reading.in_flight),
                ..*reading
            });
        }
        let has_room =
            reading.latency < 1.03 * unloaded && !looks_queued && self.ceiling > 2.0 * self.limit;
        if std::mem::take(&mut self.is_climb_due) || has_room {
            return climb_from(reading);
        }
        // Going half way to the target averages out the noise.
        (State::Tracking { peak: peak.max(slots) }, reading.scaled(factor.min(2.0).midpoint(1.0)))
    }

    fn back_off(&mut self, reading: &Reading) -> Step {
        let state = State::BackingOff { best: *reading, resume_at: Some(self.limit) };
        if reading.timeouts > reading.rejections {
            return (state, halved(reading));
        }
        // Cut from the slots in use, because a limit far above them holds nobody back.
        self.ceiling = REJECTION_CUT * reading.in_flight.clamp(self.limit / 2.0, self.limit);
        (state, self.ceiling)
    }

    /// Whether calls succeed slowly, just before they would time out. Behind a backlog of abandoned
    /// calls, none would succeed.
    fn is_near_timeout(&self, reading: &Reading) -> bool {
        self.usual.is_slow(reading) && reading.latency < reading.patience
    }

    fn may_be_draining(&self, now: Nanos, reading: &Reading) -> bool {
        now < self.drained_at && !self.is_near_timeout(reading)
    }

    /// Whether the losses are the service's usual ones: the cuts since `best` have only cost
    /// goodput, or the limit can fall no further.
    fn are_losses_usual(&self, reading: &Reading, best: &Reading, is_at_min: bool) -> bool {
        let has_only_cost = reading.goodput < CLEAR_FALL * best.goodput
            && reading.loss_share() < best.loss_share() + 0.2;
        // Other instances may keep a queue as long as the clients' timeout. But that timeout also
        // makes the latencies of merely slower work look alike, so `is_queue` justifies only two cuts.
        let is_queue = reading.timeouts > reading.rejections
            && self.usual.looks_queued(reading)
            && self.usual.is_slow(reading);
        let is_slower_work = self.is_near_timeout(reading) && reading.goodput < best.goodput / 2.5;
        // With hardly a success the service is down, and its share of losses must not be accepted as usual.
        (has_only_cost && !is_queue || is_slower_work || is_at_min)
            && reading.successes >= MIN_SUCCESSES
    }

    /// Whether the losses behind `BackingOff` come from an outage: the `offered` load is too low to
    /// explain them, or no cut has helped. The second test applies only to rejections, because
    /// timeouts also go on while a backlog drains.
    pub(super) fn is_outage(&self, offered: f64) -> bool {
        let State::BackingOff { best, .. } = self.state else { return false };
        offered < self.coped_with || self.was_down && best.rejections > best.timeouts
    }

    /// The next step once the losses have ended. `None` if they came from an outage, and not from overload.
    fn recover(&mut self, reading: &Reading, best: &Reading) -> Option<Step> {
        if self.is_outage(reading.offered) {
            return None;
        }
        self.was_down = false;
        Some(if best.rejections > best.timeouts {
            self.ceiling = self.ceiling.min(best.in_flight.clamp(self.limit, 2.0 * self.limit));
            self.unloaded.get_or_insert(reading.latency);
            (TRACKING, self.limit)
        } else if self.usual.looks_usual(reading) {
            self.unloaded = Some(reading.latency);
            climb_from(reading)
        } else {
            search_from(reading)
        })
    }
}
