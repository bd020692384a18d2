//! The controller's states, and the limit that each makes of a reading.
//!
//! The limit is *under pressure* while it holds up more than one request in twenty. Without pressure
//! it is never cut for latency, except for the length of an experiment.

use super::baseline::Baseline;
use super::losses::Losses;
use super::window::{PRESSURE_SHARE, Reading};

/// One reading moves the limit half way to its target, which averages out the noise.
const TRACKING_GAIN: f64 = 0.5;

/// After this many readings in a row with room to spare, the capacity has grown. One or two are chance.
const ROOMY_READINGS: u32 = 3;

/// Above this many times the unloaded latency, or below the next, the estimate is in doubt. The queue
/// that is allowed accounts for up to 1.5 times.
const SLOWER: f64 = 1.8;
const FASTER: f64 = 0.7;

/// The target must also be below this share of the limit. With one or two workers, the queue that is
/// allowed nearly doubles the latency.
const FAR_TOO_HIGH: f64 = 0.75;

/// A first search that finds less than this many times the unloaded latency has found no queue.
const NO_QUEUE: f64 = 1.3;

/// The estimate is also in doubt if tracking has taken the limit down to this share. Work that is only
/// a third slower looks like a queue that no cut removes.
const SLIDE: f64 = 0.65;

/// Smaller limits move that far by chance, or as they make room for another instance.
const MIN_SLIDING_LIMIT: f64 = 12.0;

/// Each step of a search halves the limit, so that its effect stands far above the noise.
const SEARCH_CUT: f64 = 0.5;

/// Latency is in proportion to the limit (an exponent of 1) while calls queue, and does not depend on
/// it (0) once they do not. Below this exponent, the step has passed the end of the queue.
const QUEUEING_EXPONENT: f64 = 0.6;

/// A search that comes within this share of the old estimate has found that it still holds.
const SAME_LATENCY: f64 = 0.15;

/// A search that raises the estimate by less than this factor may have seen other instances' queue.
const NEIGHBOURS_QUEUE: f64 = 2.5;

/// A probe takes away this share of the working slots: enough for a queue to be rare. It takes more
/// while the estimate is not confirmed, since one that is too high overstates those slots.
const PROBE_CUT: f64 = 0.3;
const DEEP_PROBE_CUT: f64 = 0.5;

/// A probe with fewer successes than this is ignored.
const MIN_PROBE_CALLS: f64 = 5.0;

/// The pressure is a mean of about the last three readings.
const PRESSURE_GAIN: f64 = 0.3;

/// Without pressure the limit is kept at this many times the slots in use, and this many more, so that
/// chance peaks pass. It stops growing once calls take half as long again as they should.
const IDLE_FACTOR: f64 = 3.0;
const IDLE_SLOTS: f64 = 10.0;
const IDLE_QUEUEING: f64 = 1.5;

/// Timeouts mean a long queue, and halve the limit. Quick refusals cost the service little, and trim it.
const TIMEOUT_CUT: f64 = 0.5;
const REJECTION_CUT: f64 = 0.9;

/// A service that refuses its excess shows no queue. So for this many readings after it has, the limit
/// grows by only this share, or half a slot.
const CAUTIOUS_READINGS: u32 = 20;
const CAUTIOUS_GROWTH: f64 = 0.02;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub min: u64,
    pub max: u64,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// The usual state: the limit follows its target. `peak` is the reading from which it has fallen.
    Tracking { roomy_readings: u32, peak: Option<Reading> },
    /// The service has room, and the limit doubles until a queue shows.
    Climbing,
    /// The unloaded latency is unknown or in doubt, and the limit halves until latency stops falling.
    Searching { first: Reading, last: Reading },
    /// The limit is a little below the capacity for a moment, to measure the unloaded latency again.
    Probing { resume_at: f64 },
    /// Calls are being lost, and the limit falls. `best` has the highest goodput since that began.
    BackingOff { resume_at: f64, best: Reading },
}

const TRACKING: State = State::Tracking { roomy_readings: 0, peak: None };

#[derive(Clone)]
pub(super) struct Steering {
    state: State,
    /// Steps smaller than a slot add up here. `slots` is this, rounded.
    limit: f64,
    slots: u64,
    /// The limit stays below this until the next probe.
    ceiling: f64,
    baseline: Option<Baseline>,
    losses: Losses,
    latest: Option<Reading>,
    /// A recent mean of the slots in use that were not queueing.
    useful_slots: f64,
    pressure: f64,
    cautious_readings: u32,
}

impl Steering {
    pub(super) fn new(slots: u64) -> Self {
        Self {
            state: TRACKING,
            limit: slots as f64,
            slots,
            ceiling: f64::INFINITY,
            baseline: None,
            losses: Losses::default(),
            latest: None,
            useful_slots: slots as f64,
            pressure: 0.0,
            cautious_readings: 0,
        }
    }

    pub(super) fn slots(&self) -> u64 {
        self.slots
    }

    pub(super) fn baseline(&self) -> Option<&Baseline> {
        self.baseline.as_ref()
    }

    pub(super) fn losses(&self) -> &Losses {
        &self.losses
    }

    /// Whether the limit still rests on no measurement.
    pub(super) fn is_untried(&self) -> bool {
        self.baseline.is_none() && matches!(self.state, State::Tracking { .. })
    }

    pub(super) fn is_climbing(&self) -> bool {
        matches!(self.state, State::Climbing)
    }

    pub(super) fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing { .. })
    }

    pub(super) fn add_slot(&mut self, bounds: Bounds) {
        self.set_limit(bounds, self.limit + 1.0);
    }

    pub(super) fn keep_within(&mut self, bounds: Bounds) {
        self.set_limit(bounds, self.limit);
    }

    pub(super) fn lift_ceiling(&mut self) {
        self.ceiling = f64::INFINITY;
    }

    fn set_limit(&mut self, bounds: Bounds, limit: f64) {
        debug_assert!(limit.is_finite(), "readings are finite, and latencies are above 0");
        self.limit = limit.clamp(bounds.min as f64, bounds.max as f64);
        self.slots = self.limit.round() as u64;
    }

    fn is_slow(&self, reading: &Reading) -> bool {
        self.baseline.is_some_and(|known| reading.latency > SLOWER * known.latency)
    }

    /// Sets the limit. Returns whether a first estimate was made, or a search has ended.
    pub(super) fn decide(&mut self, bounds: Bounds, reading: &Reading) -> bool {
        debug_assert!(!self.is_probing(), "a probe's window is read only at its end");
        self.note_pressure(reading);
        self.latest = Some(*reading);
        let is_backing_off = matches!(self.state, State::BackingOff { .. });
        if self.losses.are_excessive(reading) || is_backing_off && self.losses.persist(reading) {
            let limit = self.back_off(bounds, reading);
            self.set_limit(bounds, limit);
            return false;
        }
        self.losses.forget_if_gone(reading);
        self.cautious_readings = self.cautious_readings.saturating_sub(1);

        let was_unsure = self.baseline.is_none() || matches!(self.state, State::Searching { .. });
        let limit = match (self.state, self.baseline.map(|known| known.latency)) {
            (State::Searching { first, last }, _) => self.search(reading, &first, &last),
            (State::Climbing, Some(unloaded)) => self.climb(bounds, reading, unloaded),
            (State::BackingOff { .. }, Some(unloaded)) if self.cautious_readings == 0 => {
                self.climb(bounds, reading, unloaded)
            }
            _ if !reading.is_under_pressure() => self.idle(reading),
            (_, Some(unloaded)) => self.track(reading, unloaded),
            (_, None) => self.begin_search(reading, SEARCH_CUT),
        };
        self.set_limit(bounds, limit.min(self.ceiling));
        if let Some(known) = self.baseline {
            self.useful_slots +=
                TRACKING_GAIN * (reading.useful_in_flight(known.latency) - self.useful_slots);
        }
        was_unsure && !matches!(self.state, State::Searching { .. })
    }

    fn note_pressure(&mut self, reading: &Reading) {
        let mut pressure = reading.held_up_share;
        // An instance that holds nobody up can still keep a queue standing, and must join the probes.
        if self.is_slow(reading) && reading.in_flight > self.limit / IDLE_FACTOR {
            pressure = pressure.max(2.0 * PRESSURE_SHARE);
        }
        self.pressure += PRESSURE_GAIN * (pressure - self.pressure);
    }

    fn idle(&mut self, reading: &Reading) -> f64 {
        self.state = TRACKING;
        let baseline = self.baseline.get_or_insert_with(|| Baseline::of(reading));
        baseline.learn_while_idle(reading);
        if reading.latency > IDLE_QUEUEING * baseline.latency
            || self.pressure > PRESSURE_SHARE
            || self.cautious_readings > 0
        {
            return self.limit;
        }
        self.limit.max(IDLE_FACTOR * reading.useful_in_flight(baseline.latency) + IDLE_SLOTS)
    }

    fn track(&mut self, reading: &Reading, unloaded: f64) -> f64 {
        let target = reading.target(unloaded);
        if reading.latency < FASTER * unloaded {
            return self.begin_search(reading, SEARCH_CUT);
        }

        if self.is_slow(reading) && target < FAR_TOO_HIGH * self.limit {
            let useful_share = reading.useful_slots(unloaded) / reading.slots;
            return self
                .begin_search(reading, useful_share.clamp(SEARCH_CUT * SEARCH_CUT, SEARCH_CUT));
        }
        let (mut roomy_readings, peak) = match self.state {
            State::Tracking { roomy_readings, peak } => (roomy_readings, peak),
            _ => (0, None),
        };
        let is_roomy = reading.queued_slots(unloaded) < reading.allowed_queue(unloaded) / 2.0;
        roomy_readings = if is_roomy { roomy_readings + 1 } else { 0 };
        let peak = match peak {
            Some(peak) if !is_roomy && peak.slots > reading.slots => peak,
            _ => *reading,
        };
        if reading.slots < SLIDE * peak.slots && peak.slots >= MIN_SLIDING_LIMIT {
            // The slide has been the search's first step.
            self.state = State::Searching { first: peak, last: peak };
            return self.limit;
        }
        let limit = self.limit + TRACKING_GAIN * (target - self.limit);
        if self.cautious_readings > 0 {
            self.state = TRACKING;
            return limit.min(self.limit + (CAUTIOUS_GROWTH * self.limit).max(0.5));
        }
        self.state = if roomy_readings < ROOMY_READINGS {
            State::Tracking { roomy_readings, peak: Some(peak) }
        } else {
            State::Climbing
        };
        limit
    }

    fn climb(&mut self, bounds: Bounds, reading: &Reading, unloaded: f64) -> f64 {
        self.state = TRACKING;
        if !reading.is_under_pressure() {
            return self.limit;
        }
        let target = reading.target(unloaded);
        if target < reading.slots {
            // The limit before the last doubling had no queue, so there is no need to go below it.
            return target.clamp(self.limit / 2.0, self.limit);
        }
        // A climb skips the probes, so it must end where the limit can rise no further.
        if 2.0 * self.limit < self.ceiling.min(bounds.max as f64) {
            self.state = State::Climbing;
        }
        2.0 * self.limit
    }

    fn begin_search(&mut self, reading: &Reading, cut: f64) -> f64 {
        self.state = State::Searching { first: *reading, last: *reading };
        (cut * self.limit).floor()
    }

    fn search(&mut self, reading: &Reading, first: &Reading, last: &Reading) -> f64 {
        let old = self.baseline.map(|known| known.latency);
        let still_holds = old.filter(|old| (reading.latency / old).ln().abs() < SAME_LATENCY);
        let cut = last.slots / reading.slots;
        let has_fallen = cut > 1.0 && last.latency / reading.latency > cut.powf(QUEUEING_EXPONENT);
        if has_fallen && still_holds.is_none() && reading.is_under_pressure() {
            self.state = State::Searching { first: *first, last: *reading };
            return (SEARCH_CUT * self.limit).floor();
        }
        if still_holds.is_none() {
            self.baseline = Some(Baseline::of(reading));
        }
        let unloaded = still_holds.unwrap_or(reading.latency);
        if old.is_some_and(|old| unloaded > old && unloaded < NEIGHBOURS_QUEUE * old) {
            self.ceiling = first.slots;
        }
        self.useful_slots = last.useful_slots(unloaded).min(last.slots);
        // If the initial limit had no queue, it may be far too low.
        if old.is_none() && first.latency < NO_QUEUE * unloaded {
            self.state = State::Climbing;
            return last.target(unloaded).min(2.0 * first.slots);
        }
        self.state = TRACKING;
        last.target(unloaded).min(first.slots)
    }

    fn back_off(&mut self, bounds: Bounds, reading: &Reading) -> f64 {
        let (resume_at, best) = match self.state {
            State::BackingOff { resume_at, best } if best.goodput > reading.goodput => {
                (resume_at, best)
            }
            State::BackingOff { resume_at, .. } => (resume_at, *reading),
            _ => (self.limit, *reading),
        };
        // If even the calls that succeed are slow, there is a queue, and it explains the losses.
        if !self.is_slow(reading) && self.losses.learn(&best, reading, self.slots <= bounds.min) {
            self.cautious_readings = 0;
            self.state = TRACKING;
            return resume_at;
        }
        self.state = State::BackingOff { resume_at, best };
        // Cuts count from the slots in use, as a limit far above those holds nobody back.
        if reading.rejections > reading.timeouts {
            self.cautious_readings = CAUTIOUS_READINGS;
            return REJECTION_CUT * reading.in_flight.clamp(self.limit / 2.0, self.limit);
        }
        self.cautious_readings = 0;
        reading.in_flight.min(TIMEOUT_CUT * self.limit)
    }

    /// Returns false if there is no need for a probe, or the limit is already on the move.
    pub(super) fn begin_probe(&mut self, bounds: Bounds) -> bool {
        let (Some(known), Some(latest)) = (self.baseline, self.latest) else { return false };
        let resume_at = match self.state {
            _ if self.pressure <= PRESSURE_SHARE => return false,
            State::Tracking { .. } => self.limit,
            State::Searching { first, .. } => first.slots,
            _ => return false,
        };
        self.state = State::Probing { resume_at };
        self.lift_ceiling();
        // Slots that stream bodies free up slowly. Taking a share of them all would admit nobody.
        let base = self.useful_slots.min(2.0 * latest.working_slots(known.latency));
        let cut = if known.is_confirmed { PROBE_CUT } else { DEEP_PROBE_CUT };
        self.set_limit(bounds, self.limit.min(self.useful_slots - cut * base));
        true
    }

    /// There is no reading if the calls from before the probe took all its time to end.
    pub(super) fn end_probe(&mut self, bounds: Bounds, reading: Option<Reading>) {
        let (State::Probing { resume_at }, Some(latest)) = (self.state, self.latest) else {
            return;
        };
        self.state = TRACKING;
        self.set_limit(bounds, resume_at);
        let reading = reading.filter(|reading| {
            reading.successes >= MIN_PROBE_CALLS && !self.losses.are_excessive(reading)
        });
        if let (Some(reading), Some(baseline)) = (reading, &mut self.baseline) {
            let old = baseline.latency;
            baseline.learn_from_probe(&reading);
            let mut limit = self.limit * (baseline.latency / old).min(1.0);
            if latest.latency > SLOWER * reading.latency {
                // That was a queue, even if the limit was too high to feel any pressure.
                limit = limit
                    .min(Reading { slots: latest.in_flight, ..latest }.target(reading.latency));
            }
            self.set_limit(bounds, limit);
        } else if self.is_slow(&latest) {
            // The probe was too short for calls this slow, and a search takes the time that it needs.
            let limit = self.begin_search(&latest, SEARCH_CUT);
            self.set_limit(bounds, limit);
        }
    }
}
