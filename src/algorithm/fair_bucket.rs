//! Sharing one token bucket between tenants, with no queue.
//!
//! Each tenant has a *recent use*: the tokens that it has taken, decaying with a time constant of four refills of
//! the bucket. A tenant must leave a *reserve* of tokens in the bucket. The reserve grows with the tenant's use
//! divided by its weight, up to four fifths of the burst, so heavy users leave the last tokens to light ones.
//! Nothing is wasted, since a bucket that is not full loses no token, and a tenant alone gets the whole rate.
//!
//! At 100 a second with a burst of 100, a tenant that takes the whole rate has a use of 400 and must
//! leave 80 tokens. One that takes a tenth has a use of 40, and must leave 8. Under contention all
//! heavy tenants meet the same level, so their rates are in proportion to their weights.
//!
//! A tenant that finds the bucket full is *alone* until another takes from it. While it is alone it may
//! take one burst, and stops only when less than a twentieth is left for a newcomer.

use foldhash::HashMap;

use super::bucket::{Bucket, FullAt};
use super::checked::{CheckedLimit, FromLimit};
use super::interface::{Algorithm, Booking, Conversion, KeyState, Level, Moves, Tenant};
use crate::time::Nanos;

/// The time constant of a recent use's decay, in refills of the whole bucket. A shorter one would
/// let a single burst count as heavy use.
const FADE_REFILLS: f64 = 4.0;
/// The largest reserve, as a share of the burst. Even the heaviest tenant may spend the rest at once.
const MAX_RESERVED_SHARE: f64 = 0.8;
/// The share of the burst that the bucket must hold to admit a tenant that is alone. At least three
/// tokens are required, so that requests of cost 1 leave some for a newcomer.
const RESERVED_WHEN_ALONE: f64 = 0.05;
/// A cost above this share of the burst is paid partly out of the reserve. Otherwise a tenant with large
/// requests would always need a higher level than the others, and get less than they do.
const MAX_SHARE_ABOVE_RESERVE: f64 = 0.1;
/// After this many time constants a use has faded to a 3,000th, and its tenant is forgotten.
const TIME_CONSTANTS_KEPT: f64 = 8.0;
/// The steps of the binary search in `wait`. 20 find a retry time to a millionth of the bucket's time to fill.
const SEARCH_STEPS: u32 = 20;

#[derive(Clone, Copy)]
pub(crate) struct FairBucket {
    bucket: Bucket,
    burst: f64,
    /// The nanoseconds in which the bucket gains one token.
    interval: f64,
    /// The tenant that is asking. With `None`, as for a settlement, this acts as the plain `bucket`.
    tenant: Option<Tenant>,
}

#[derive(Clone, Default)]
pub(crate) struct FairState {
    full_at: FullAt,
    uses: Option<Box<Uses>>,
}

/// Each tenant's recent use, in two generations. A tenant moves to `young` when one of its requests
/// is admitted. Once `young` has lasted long enough it replaces `old`, whose tenants are forgotten.
#[derive(Clone, Default)]
pub(crate) struct Uses {
    young: HashMap<u64, RecentUse>,
    old: HashMap<u64, RecentUse>,
    young_since: Nanos,
    /// The first requests of all unknown tenants count as one tenant's. Otherwise each key of a
    /// flood would count as a light user.
    unknown: RecentUse,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct RecentUse {
    pub tokens: f64,
    pub as_of: Nanos,
    /// What was left of the tenant's one burst at `as_of`, if it was alone.
    pub burst_left: f64,
    /// The bucket's `full_at` just after this tenant's last take. A later value means that another
    /// tenant has taken tokens since.
    pub full_at: Nanos,
}

impl RecentUse {
    /// This use with no `burst_left`, for the shared entry of all unknown tenants, which never counts as alone.
    pub(crate) fn of_many(self) -> Self {
        Self { burst_left: 0.0, ..self }
    }
}

impl FromLimit for FairBucket {
    fn from_limit(limit: &CheckedLimit) -> Self {
        let interval = limit.period as f64 / limit.count.max(1) as f64;
        let (bucket, burst) = (Bucket::from_limit(limit), limit.capacity as f64);
        Self { bucket, burst, interval, tenant: None }
    }
}

impl Algorithm for FairBucket {
    type State = FairState;

    fn new_state(&self, made_at: Nanos) -> FairState {
        FairState { full_at: self.bucket.new_state(made_at), uses: None }
    }

    fn for_tenant(&self, tenant: Tenant) -> Self {
        Self { tenant: Some(tenant), ..*self }
    }

    fn turn(&self, state: &FairState, now: Nanos, cost: u64) -> Nanos {
        let turn = self.bucket.turn(&state.full_at, now, cost);
        let Some(tenant) = self.tenant else { return turn };
        let recent = |uses: &Uses| self.known(uses, tenant.id, now).unwrap_or(uses.unknown);
        let recent = state.uses.as_deref().map(recent).unwrap_or_default();
        let wait = self.wait(recent, tenant.weight, cost, now, self.level(state, now).whole_in);
        turn.max(now.saturating_add(wait))
    }

    fn take(&self, state: &mut FairState, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        if let Some(Tenant { id, is_crowded, .. }) = self.tenant {
            let full_in = self.level(state, now).whole_in;
            let uses = &mut **state.uses.get_or_insert_default();
            let known = self.known(uses, id, now);
            if known.is_none() {
                uses.unknown = self.after_taking(uses.unknown, now, cost, full_in).of_many();
            }
            // Near the cap on tenants, start a new generation as soon as `young` is as large as `old`.
            let has_caught_up = is_crowded && uses.young.len() >= uses.old.len();
            if has_caught_up || now.saturating_sub(uses.young_since) >= self.memory() {
                (uses.old, uses.young_since) = (std::mem::take(&mut uses.young), now);
            }
            uses.old.remove(&id);
            uses.young.insert(id, self.after_taking(known.unwrap_or_default(), now, cost, full_in));
        }
        self.bucket.take(&mut state.full_at, now, turn, cost)
    }

    fn refund(&self, state: &mut FairState, now: Nanos, booking: Booking, amount: u64) {
        self.bucket.refund(&mut state.full_at, now, booking, amount);
    }

    fn level(&self, state: &FairState, at: Nanos) -> Level {
        self.bucket.level(&state.full_at, at)
    }

    fn recovers_at(&self, state: &FairState) -> Nanos {
        self.bucket.recovers_at(&state.full_at)
    }

    fn convert(&self, state: &mut FairState, to: &Self, at: Conversion) -> Moves {
        self.bucket.convert(&mut state.full_at, &to.bucket, at)
    }

    /// Refills the bucket but keeps the tenants' recent uses, as a shared store does.
    fn reset(&self, state: &mut FairState) {
        state.full_at = FullAt::default();
    }
}

impl KeyState for FairState {
    type Rest = Option<Box<Uses>>;

    fn split(self) -> (u64, Self::Rest) {
        (self.full_at.0, self.uses)
    }

    fn join(word: u64, uses: Self::Rest) -> Self {
        Self { full_at: FullAt(word), uses }
    }

    fn tenants(&self) -> usize {
        self.uses.as_ref().map_or(0, |uses| uses.young.len() + uses.old.len())
    }
}

impl FairBucket {
    fn time_constant(&self) -> f64 {
        FADE_REFILLS * self.burst * self.interval
    }

    /// How long a tenant's use is worth keeping.
    pub(crate) fn memory(&self) -> Nanos {
        (TIME_CONSTANTS_KEPT * self.time_constant()) as Nanos
    }

    /// The tenant's recent use, unless that has been forgotten.
    fn known(&self, uses: &Uses, tenant: u64, now: Nanos) -> Option<RecentUse> {
        let recent = uses.young.get(&tenant).or_else(|| uses.old.get(&tenant));
        recent.copied().filter(|recent| now.saturating_sub(recent.as_of) < self.memory())
    }

    fn tokens_at(&self, recent: RecentUse, time: Nanos) -> f64 {
        recent.tokens * (-(time.saturating_sub(recent.as_of) as f64) / self.time_constant()).exp()
    }

    /// The tokens that a tenant may still take while it is alone, or 0 if it is not alone. The
    /// bucket will be full in `full_in`.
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

    /// The tenant's recent use after it takes `cost`. `full_in` is the bucket's time to fill before the take.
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
            // This tests only the reserve. The plain bucket's `turn` checks that the whole `cost` is there.
            self.burst - (full_in - wait) as f64 / self.interval >= needed
        };
        if may_take_after(0) {
            return 0;
        }
        // Over time the bucket fills and the use decays, so `may_take_after` is monotonic: use a binary search.
        let (mut too_early, mut enough) = (0, full_in);
        for _ in 0..SEARCH_STEPS {
            let middle = Nanos::midpoint(too_early, enough);
            if may_take_after(middle) { enough = middle } else { too_early = middle }
        }
        enough
    }
}
