//! Detects a growing queue in one *band*: the calls whose latency lies in one range, such as 4 ms to 256 ms.
//!
//! A queue has three signs: latency climbs step by step, the calls in flight do not drain, and calls end no
//! more often than before. Each sign rules out something harmless. A service that has become slower takes
//! one step and stays there. A burst drains. When traffic or slow routes set in, calls end ever more often.
//!
//! A *round* is a run of consecutive calls, long enough to measure their latency. A *level* is a run of consecutive
//! rounds of about the same latency. The band's *usual* latency is its latency without a queue. In this file
//! latency is the geometric mean, which a few slow calls hardly move, and its variance is that of the logarithms.

use super::baseline::Baseline;
use super::queue::Queue;
use super::window::{MIN_WINDOW, PROMPT};
use crate::time::{MINUTE, Nanos};

/// A round has at least this many calls, and enough for a relative standard error of `PRECISION` in its latency.
pub(super) const MIN_CALLS: f64 = 16.0;
const PRECISION: f64 = 0.15;

/// A round whose latency is this many times the last level's begins a new level.
const STEP: f64 = 1.45;
/// A queue does not grow by this factor from one round to the next, so such a jump is slower work.
const JUMP: f64 = 4.0;

/// A queue is left alone until its wait is this many times the usual latency.
pub(super) const TOLERATED_LATENCIES: f64 = 10.7;

/// The usual latency falls quickly, and takes about this long to double. A queue that grows slowly would
/// otherwise become usual.
const USUAL_DOUBLES_IN: f64 = (5 * MINUTE) as f64;
/// The usual latency falls faster than it rises, so it is a low estimate of the geometric mean. The
/// arithmetic mean is about this many times as much.
const USUAL_TO_MEAN: f64 = 1.4;

/// A band has *settled*, and its usual latency is trusted, after more than this many rounds near that latency.
const SETTLING_ROUNDS: u64 = 5;

#[derive(Clone, Default)]
pub(super) struct Band {
    round: Sums,
    round_start: Option<Nanos>,
    /// The last three levels, oldest first. Each began at least a `STEP` above the one before. A fall
    /// by a `STEP`, or a `JUMP`, empties the older two.
    levels: [Sums; 3],
    usual: Option<Usual>,
    /// A latency that a cut of the limit did not lower, or else 0.
    harmless: f64,
}

/// How the band's calls go when nothing is amiss.
#[derive(Clone, Copy)]
struct Usual {
    latency: f64,
    variance: f64,
    loss_share: f64,
    /// The calls in flight that are not this band's.
    other_calls: f64,
    /// How many rounds have had about the usual latency.
    rounds: u64,
}

/// Sums over a round or a level.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    elapsed: f64,
    /// How much the calls in flight grew.
    growth: f64,
    calls: f64,
    losses: f64,
    /// The sum of the latencies' logarithms. `squares` is the sum of the squares of those logarithms.
    logs: f64,
    squares: f64,
    /// The part of `logs` that comes from lost calls.
    lost_logs: f64,
    /// The reciprocal of the lowest latency, so that 0 stands for none.
    top_speed: f64,
}

impl Band {
    /// Adds a call to the current round. Returns the round if this call has completed it.
    pub(super) fn add(
        &mut self,
        now: Nanos,
        latency: f64,
        is_lost: bool,
        in_flight: f64,
    ) -> Option<Sums> {
        let start = *self.round_start.get_or_insert_with(|| {
            self.round.growth = -in_flight;
            now
        });
        let log = latency.ln();
        let call = Sums {
            calls: 1.0,
            losses: is_lost.into(),
            logs: log,
            squares: log * log,
            lost_logs: if is_lost { log } else { 0.0 },
            top_speed: 1.0 / latency,
            ..Sums::default()
        };
        self.round = Sums { elapsed: now.saturating_sub(start) as f64, ..self.round.and(&call) };
        if !self.round.is_precise() {
            return None;
        }
        let round = Sums { growth: self.round.growth + in_flight, ..self.round };
        (self.round, self.round_start) =
            (Sums { growth: -in_flight, ..Sums::default() }, Some(now));
        let ([first, second, last], none) = (self.levels, Sums::default());
        self.levels = match round.latency() / last.latency() {
            rise if (1.0 / STEP..STEP).contains(&rise) => [first, second, last.and(&round)],
            STEP..JUMP => [second, last, round],
            _ => [none, none, round],
        };
        Some(round)
    }

    pub(super) fn baseline(&self) -> Option<Baseline> {
        self.usual.map(|usual| Baseline {
            latency: USUAL_TO_MEAN * usual.latency,
            spread: usual.variance,
        })
    }

    pub(super) fn has_settled(&self) -> bool {
        self.usual.is_some_and(|usual| usual.rounds > SETTLING_ROUNDS)
    }

    pub(super) fn may_be_queue(&self, latency: f64) -> bool {
        latency > 3.0 * self.harmless
    }

    pub(super) fn restart(&mut self, harmless: f64) {
        *self = Self { usual: self.usual, harmless, ..Self::default() };
    }

    /// Looks for a queue after [`Self::add`] has returned `round`. `baseline` is this band's, corrected by the
    /// bands below. Unless calls are lost, a queue does not count before its wait or its age has reached `grace`.
    pub(super) fn find_queue(
        &self,
        round: &Sums,
        baseline: Baseline,
        in_flight: f64,
        grace: f64,
    ) -> Option<Queue> {
        let (usual, recent, latency) =
            (self.usual?, self.levels[1].and(&self.levels[2]), round.latency());
        // `excess` is the load beyond the capacity, as a share of the capacity. `round` alone is
        // noisy, but it is more up to date than `recent`.
        let excess = (recent.growth / recent.calls).min(round.growth / round.calls + 0.25);
        if excess < -0.1 || latency < 2.0 * baseline.latency {
            return None;
        }
        let (rate, lingering) = (recent.rate(), usual.other_calls);
        let wait = ((in_flight - lingering) / rate)
            .clamp(latency / 2.0, latency * (1.0 + 1.3 * excess.max(0.0)));
        let patience = if excess < 0.5 && round.variance() > usual.variance / 3.0 {
            // A slow rise that keeps its spread is as likely to be a dependency that slows down by degrees.
            5.0
        } else if recent.elapsed > 70.0 * baseline.latency {
            // The queue has stood too long to be a burst.
            0.7
        } else {
            1.0
        };
        // Until the band settles its usual latency is too low, because the first calls to end are the quickest. A
        // queue does not change the standard deviation of latency, so use that as a second measure of the work.
        let deviation =
            if self.has_settled() { 0.0 } else { latency * round.variance().min(0.12).sqrt() };
        let tolerated_wait =
            PROMPT.max(patience * TOLERATED_LATENCIES * baseline.latency).max(8.0 * deviation);
        let queue = Queue {
            usual: baseline,
            latency,
            wait,
            tolerated_wait,
            rate,
            lingering,
            loss_share: None,
        };
        if wait > tolerated_wait
            && wait.max(recent.elapsed) >= grace
            && self.may_be_queue(latency)
            && recent.loss_share() < 0.25
            && self.has_risen_at_flat_rate(
                round,
                usual.variance,
                excess > 2.0 || self.levels[1].latency() > 2.0 * baseline.latency,
            )
        {
            return Some(queue);
        }
        // Where clients give up early, latency stops short of the tolerated wait, and calls are lost instead.
        let (lost, chance) = (round.loss_share(), 0.8 / round.calls.sqrt());
        let is_timing_out = usual.loss_share < 0.15 && lost > usual.loss_share + 0.1 + chance;
        // Clients that merely hang up leave the other calls as quick as ever.
        let successes = round.calls - round.losses;
        let of_successes = ((round.logs - round.lost_logs) / successes).exp();
        let are_slow = successes >= 4.0 && of_successes > 2.0 * baseline.latency;
        (is_timing_out && are_slow).then_some(Queue { loss_share: Some(lost), ..queue })
    }

    /// Whether latency has risen while the rate of completions stayed flat. Latency must have risen by two
    /// levels, unless `one_step_will_do` and the latencies are as alike as behind a first-in-first-out queue.
    fn has_risen_at_flat_rate(
        &self,
        round: &Sums,
        usual_variance: f64,
        one_step_will_do: bool,
    ) -> bool {
        let [first, second, last] = &self.levels;
        // Use the first level's rate only if that level was short. A long one is ordinary load,
        // which may lie well below the capacity.
        let has_first_rate = first.calls > 0.0 && first.elapsed < 20.0 * first.latency();
        if round.variance() < (usual_variance / 3.0).clamp(0.06, 0.12) {
            // The latencies are alike, as behind a first-in-first-out queue, so rough rates will do.
            let peak = if has_first_rate { first.rate().max(second.rate()) } else { second.rate() };
            let flat = second.rate() / 2.0..peak * (last.latency() / second.latency()).sqrt();
            return (first.calls > 0.0 || one_step_will_do) && flat.contains(&last.rate());
        }
        // Calls that share a processor keep their spread. A new mix of routes widens it.
        self.levels.iter().all(|level| level.calls >= 40.0)
            && (0.7..1.25).contains(&(last.rate() / second.rate()))
            && !(has_first_rate && last.rate() > 1.4 * first.rate())
            && round.variance() < 1.5 * usual_variance + 0.05
    }

    pub(super) fn learn_usual(&mut self, round: &Sums, in_flight: f64) {
        const GAIN: f64 = 0.3;
        let (latency, variance, loss_share) =
            (round.latency(), round.variance(), round.loss_share());
        // If calls piled up from the start, only the quickest of the first round can have been spared a queue.
        let first = if round.growth > round.calls / 2.0 {
            latency.min(1.6 / round.top_speed)
        } else {
            latency
        };
        let usual = self.usual.get_or_insert(Usual {
            latency: first,
            variance,
            loss_share,
            other_calls: 0.0,
            rounds: 0,
        });
        let mut gain = (round.elapsed / USUAL_DOUBLES_IN).min(1.0);
        // The quickest calls end first, so the first rounds are too low unless a queue is building.
        let is_early =
            usual.rounds <= SETTLING_ROUNDS && variance > 0.12 && round.growth < round.calls / 4.0;
        let is_usual = is_early || latency < STEP * usual.latency;
        let most = if is_early { latency } else { usual.latency * (1.0 + gain) };
        usual.latency = usual.latency.midpoint(latency).min(most.max(usual.latency));
        if is_usual {
            (gain, usual.rounds) = (GAIN, usual.rounds + 1);
            usual.variance += GAIN * (variance - usual.variance);
        }
        usual.loss_share += gain * (loss_share - usual.loss_share);
        // Queued calls pile up before their latency shows it, so `other_calls` takes at least 30 latencies to rise.
        let more_calls = (in_flight - round.rate() * latency).max(0.0) - usual.other_calls;
        usual.other_calls += more_calls
            * if more_calls < 0.0 { GAIN } else { gain.min(round.elapsed / latency / 30.0) };
        if latency < self.harmless / 3.0 {
            self.harmless = 0.0;
        }
    }
}

/// The averages of empty sums are NaN, which lies in no range and passes no comparison.
impl Sums {
    fn and(&self, other: &Self) -> Self {
        Self {
            elapsed: self.elapsed + other.elapsed,
            growth: self.growth + other.growth,
            calls: self.calls + other.calls,
            losses: self.losses + other.losses,
            logs: self.logs + other.logs,
            squares: self.squares + other.squares,
            lost_logs: self.lost_logs + other.lost_logs,
            top_speed: self.top_speed.max(other.top_speed),
        }
    }

    fn latency(&self) -> f64 {
        (self.logs / self.calls).exp()
    }

    fn variance(&self) -> f64 {
        self.squares / self.calls - (self.logs / self.calls).powi(2)
    }

    fn rate(&self) -> f64 {
        self.calls / self.elapsed
    }

    fn loss_share(&self) -> f64 {
        self.losses / self.calls
    }

    fn is_precise(&self) -> bool {
        self.calls >= MIN_CALLS
            && self.elapsed >= MIN_WINDOW
            && self.variance() < self.calls * PRECISION * PRECISION
            && self.elapsed > self.latency() / 2.0
    }
}
