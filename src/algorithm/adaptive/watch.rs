//! The *watch*: it looks for a queue while no limit is enforced and every request is admitted.
//!
//! Latencies are sorted into overlapping [`Band`]s, and each is watched alone. So neither quick routes nor
//! long polls hide the queue of a route between them.

use super::band::Band;
use super::baseline::Baseline;
use super::queue::Queue;
use super::runtime_queue::RuntimeQueue;
use super::window::Sample;
use crate::time::{Nanos, SECOND};

/// The bands begin at 1 ms, 4 ms and so on to 17 s, and each ends at 64 times its beginning.
const BANDS: usize = 8;
const LOWEST_BAND_BITS: usize = 20;

/// Timers that fire at the full minute make a burst, which looks like the start of an overload for as long
/// as it lasts. So a queue is ignored for this long, once the first call is more than twice this old.
const GRACE: Nanos = SECOND;

#[derive(Clone, Default)]
pub(super) struct Watch {
    /// Empty until a call has taken a millisecond.
    bands: Vec<Band>,
    first_call: Option<Nanos>,
    /// How many calls ended alone in flight while `bands` was empty. The first four do not allocate the bands.
    lone_calls: u8,
    runtime_queue: RuntimeQueue,
}

impl Watch {
    pub(super) fn add(
        &mut self,
        now: Nanos,
        sample: Sample,
        latency: Nanos,
        in_flight: f64,
    ) -> Option<Queue> {
        let highest = (latency >> LOWEST_BAND_BITS).checked_ilog2()? as usize / 2;
        if sample == Sample::Rejection {
            return None;
        }
        // The bands take over 2 KB, which a key that is seldom used does not need.
        if self.bands.is_empty() && in_flight <= 1.0 && self.lone_calls < 4 {
            self.lone_calls += 1;
            return None;
        }
        self.bands.resize_with(BANDS, Band::default);
        let is_lost = sample != Sample::Success;
        let is_warm = now.saturating_sub(*self.first_call.get_or_insert(now)) > 2 * GRACE;
        let grace = if is_warm { GRACE as f64 } else { 0.0 };
        (highest.saturating_sub(2)..BANDS.min(highest + 1)).find_map(|index| {
            let round = self.bands[index].add(now, latency as f64, is_lost, in_flight)?;
            let usual = self.baseline_of(index);
            let queue = usual
                .and_then(|usual| self.bands[index].find_queue(&round, usual, in_flight, grace));
            self.bands[index].learn_usual(&round, in_flight);
            // Near its top a band misses the slower calls, and the next band judges better.
            queue.filter(|queue| queue.latency < 25.0 * bottom(index))
        })
    }

    /// Looks for a queue in the runtime, given a call that never awaited. Call this after [`Self::add`].
    pub(super) fn add_blocking(
        &mut self,
        now: Nanos,
        latency: Nanos,
        in_flight: f64,
    ) -> Option<Queue> {
        self.runtime_queue.add(now, latency, in_flight);
        let queue = self.runtime_queue.find_queue(|| self.bands.iter().find_map(Band::baseline))?;
        self.bands.iter().all(|band| band.may_be_queue(queue.latency)).then_some(queue)
    }

    /// Forgets everything but each band's usual values. `harmless` is a latency that a cut did not
    /// lower, or else 0.
    pub(super) fn restart(&mut self, harmless: f64) {
        self.runtime_queue = RuntimeQueue::default();
        self.bands.iter_mut().for_each(|band| band.restart(harmless));
    }

    /// The baseline of the band whose latencies have the widest spread.
    pub(super) fn baseline(&self) -> Baseline {
        let widest = self
            .bands
            .iter()
            .filter_map(Band::baseline)
            .max_by(|a, b| a.spread.total_cmp(&b.spread));
        widest.unwrap_or(Baseline::UNKNOWN)
    }

    /// The baseline of band `index`, corrected by the band below, because a band's lower bound cuts
    /// off the quickest calls. A band that has seen only a passing queue has no usual latency of
    /// its own, and takes that of the band below.
    fn baseline_of(&self, index: usize) -> Option<Baseline> {
        let own = self.bands[index].baseline()?;
        let reach = if self.bands[index].has_settled() { 4.0 } else { 16.0 };
        let is_cut_off = own.latency < reach * bottom(index);
        let Some(below) =
            index.checked_sub(1).filter(|_| is_cut_off).and_then(|index| self.baseline_of(index))
        else {
            return Some(own);
        };
        // A settled band's latency is lowered only so far, because the calls below may be of other routes.
        let least = if self.bands[index].has_settled() { own.latency / 1.6 } else { 0.0 };
        Some(Baseline {
            latency: below.latency.clamp(least, own.latency),
            spread: own.spread.max(below.spread),
        })
    }
}

fn bottom(band: usize) -> f64 {
    (1_u64 << (LOWEST_BAND_BITS + 2 * band)) as f64
}
