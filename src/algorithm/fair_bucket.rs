//! Sharing one token bucket between tenants, with no queue.
//!
//! Each tenant has a *recent use*: the tokens that it has taken, fading with a time constant of four
//! refills of the bucket. It must leave some tokens in the bucket, the more the higher its use is for
//! its weight, up to four fifths of the burst. So heavy users leave the last tokens to light ones.
//! Nothing is wasted, since a bucket that is not full loses no token, and a tenant alone gets the whole rate.
//!
//! At 100 a second with a burst of 100, a tenant that takes the whole rate has a use of 400 and must
//! leave 80 tokens. One that takes a tenth has a use of 40, and must leave 8. Under contention all
//! heavy tenants meet the same level, so their rates are in proportion to their weights.
//!
//! A tenant that finds the bucket full is *alone* until another takes from it. While it is alone it may
//! take one burst, and stops only when less than a twentieth is left for a newcomer.

use super::interface::Properties;
use crate::time::Nanos;

/// The time constant, in refills of the whole bucket. A shorter one would let a single burst count as heavy use.
const FADE_REFILLS: f64 = 4.0;
/// The rest of the burst is what even the heaviest tenant may spend at once.
const MAX_RESERVED_SHARE: f64 = 0.8;
/// The share of the burst that must be there for a tenant that is alone. It is at least three tokens,
/// so that requests of cost 1 leave some for a newcomer.
const RESERVED_WHEN_ALONE: f64 = 0.05;
/// A cost above this share of the burst is paid partly out of the reserve. Otherwise a tenant with large
/// requests would always need a higher level than the others, and get less than they do.
const MAX_SHARE_ABOVE_RESERVE: f64 = 0.1;
/// After this many time constants a use has faded to a 3,000th, and its tenant is forgotten.
const TIME_CONSTANTS_KEPT: f64 = 8.0;
/// Finds a retry time to a millionth of the time that the bucket needs to fill.
const SEARCH_STEPS: u32 = 20;

/// The numbers of a token bucket, as sharing needs them.
#[derive(Clone, Copy)]
pub(crate) struct FairBucket {
    burst: f64,
    /// In nanoseconds.
    interval: f64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct RecentUse {
    tokens: f64,
    as_of: Nanos,
    /// What was left of the tenant's one burst at `as_of`, if it was alone.
    burst_left: f64,
    /// When the bucket was to be full then. If that has moved, another tenant has taken from it.
    full_at: Nanos,
}

impl RecentUse {
    /// As the use of many tenants together, who are never alone.
    pub(crate) fn shared(self) -> Self {
        Self { burst_left: 0.0, ..self }
    }
}

impl FairBucket {
    pub(crate) fn of(bucket: &Properties) -> Self {
        Self {
            burst: bucket.capacity as f64,
            interval: bucket.period as f64 / bucket.count.max(1) as f64,
        }
    }

    fn time_constant(&self) -> f64 {
        FADE_REFILLS * self.burst * self.interval
    }

    /// How long a tenant's use is worth keeping.
    pub(crate) fn memory(&self) -> Nanos {
        (TIME_CONSTANTS_KEPT * self.time_constant()) as Nanos
    }

    pub(crate) fn remembers(&self, recent: RecentUse, now: Nanos) -> bool {
        now.saturating_sub(recent.as_of) < self.memory()
    }

    fn tokens_at(&self, recent: RecentUse, time: Nanos) -> f64 {
        recent.tokens * (-(time.saturating_sub(recent.as_of) as f64) / self.time_constant()).exp()
    }

    /// What a tenant may still take as one that is alone, from a bucket that will be full in `full_in`.
    fn burst_left(&self, recent: RecentUse, now: Nanos, full_in: Nanos) -> f64 {
        let taken_by_others = now.saturating_add(full_in).saturating_sub(recent.full_at);
        if full_in == 0 {
            self.burst
        } else if taken_by_others as f64 <= self.interval / 2.0 {
            recent.burst_left
        } else {
            0.0
        }
    }

    /// `full_in` is from before the take.
    pub(crate) fn after_taking(
        &self,
        recent: RecentUse,
        now: Nanos,
        cost: u64,
        full_in: Nanos,
    ) -> RecentUse {
        RecentUse {
            tokens: self.tokens_at(recent, now) + cost as f64,
            as_of: now,
            burst_left: (self.burst_left(recent, now, full_in) - cost as f64).max(0.0),
            full_at: now
                .saturating_add(full_in)
                .saturating_add((cost as f64 * self.interval) as Nanos),
        }
    }

    /// How long until a tenant may take `cost` from a bucket that will be full in `full_in`. A full
    /// bucket refuses nobody, so any cost that fits the burst passes in the end.
    pub(crate) fn wait(
        &self,
        recent: RecentUse,
        weight: u32,
        cost: u64,
        now: Nanos,
        full_in: Nanos,
    ) -> Nanos {
        let cost = cost as f64;
        let is_alone = self.burst_left(recent, now, full_in) >= cost;
        let above_reserve = cost.min((MAX_SHARE_ABOVE_RESERVE * self.burst).max(1.0));
        let may_take_after = |wait: Nanos| {
            // The request itself counts, or a low weight would get a little more than its share.
            let tokens = self.tokens_at(recent, now.saturating_add(wait)) + cost;
            let share = tokens / (FADE_REFILLS * self.burst * f64::from(weight));
            let mut needed = above_reserve + MAX_RESERVED_SHARE * self.burst * share.min(1.0);
            if is_alone {
                needed = needed.min((RESERVED_WHEN_ALONE * self.burst).max(3.0));
            }
            // The bucket itself sees to it that the cost is there.
            self.burst - (full_in - wait) as f64 / self.interval >= needed
        };
        if may_take_after(0) {
            return 0;
        }
        // The bucket fills and the use fades, so one moment divides "no" from "yes".
        let (mut too_early, mut enough) = (0, full_in);
        for _ in 0..SEARCH_STEPS {
            let middle = Nanos::midpoint(too_early, enough);
            if may_take_after(middle) { enough = middle } else { too_early = middle }
        }
        enough
    }
}
