//! How keys leave a shard: swept once they have recovered, or evicted for a new key at `max_keys`.

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;

use super::queue::Queue;
use super::shard::ShardState;
use super::stats::Footprint;
use super::table::{EntryRef, Fingerprint, Table};
use crate::algorithm::{Algorithm, Block, FromLimit, KeyState};
use crate::time::{Nanos, SECOND};

/// A recovered key stays this long, so that a regular client is not removed and added all the time.
pub(super) const LINGER: Nanos = 10 * SECOND;
/// How many slots one sweep looks at.
const SWEEP_SLOTS: usize = 1024;

/// At the cap, a new key evicts the least used of this many keys near its own slot.
const MIN_SAMPLE: usize = 8;
/// If all of those have used more than `LIGHT_USE`, the sample grows up to this size. So a flood of
/// one-off keys replaces its own keys even in a table that is nine tenths customers.
const MAX_SAMPLE: usize = 128;
const LIGHT_USE: u64 = 16;
/// The most keys that are scanned to find a sample without waiters, slots or a block.
const MAX_SEARCH: usize = 1024;

/// A key that can be removed.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    found: EntryRef<'a>,
    /// See [`Algorithm::eviction_cost`].
    cost: u64,
    recovers_at: Nanos,
}

impl<A: Algorithm + FromLimit, Q: Queue> ShardState<A, Q> {
    /// Removes recovered keys from the next [`SWEEP_SLOTS`] slots. True if over 1 key in 9 was removed.
    pub(super) fn sweep_next_stretch(&mut self, table: &Table) -> bool {
        let start = if self.next_to_sweep < table.slots() { self.next_to_sweep } else { 0 };
        self.next_to_sweep = table.slots().min(start + SWEEP_SLOTS);
        let (mut kept, mut removed) = (0, 0);
        for index in start..self.next_to_sweep {
            // A removal may move another key into this slot.
            while let Some(found) = table.get(index) {
                if !self.is_idle(found) || !self.remove(table, found) {
                    kept += 1;
                    break;
                }
                self.stats.keys.fetch_sub(1, Relaxed);
                removed += 1;
            }
        }
        if removed > 0 && self.len * 8 < table.slots() {
            self.resize(table, self.len * 2);
            self.lists.shrink_to_fit();
            self.blocks.shrink_to_fit();
        }
        removed * 8 > kept
    }

    fn is_idle(&mut self, found: EntryRef<'_>) -> bool {
        let long_ago = self.now.saturating_sub(LINGER);
        self.candidate(found).is_some_and(|key| key.recovers_at < long_ago)
            && self.lists.get(&found.entry.fingerprint()).is_none_or(|(_, holds)| holds.is_empty())
    }

    /// Evicts a key to make room for `key`, whose request has this `cost`. While the rule is above its
    /// cap, two keys are evicted, which brings the total down.
    pub(super) fn evict_for(&mut self, table: &Table, key: Fingerprint, cost: u64) -> bool {
        let is_above_cap = self.stats.keys.load(Relaxed) > self.stats.max_keys.load(Relaxed);
        if is_above_cap && self.len > 1 && self.evict_one(table, key, cost) {
            self.stats.keys.fetch_sub(1, Relaxed);
        }
        self.evict_one(table, key, cost)
    }

    /// Whether this shard has so few keys that the rule's least used ones may all be in other shards. A rule
    /// keeps its number of shards, so this happens once a reload has lowered `max_keys` a long way.
    pub(super) fn is_too_small_to_sample(&self) -> bool {
        self.len < MIN_SAMPLE && self.len < self.stats.keys.load(Relaxed)
    }

    fn evict_one(&mut self, table: &Table, key: Fingerprint, cost: u64) -> bool {
        while let Some(victim) = self.choose_victim(table, key) {
            if self.is_too_small_to_sample() && victim.cost > cost.saturating_add(1) {
                return false;
            }
            if self.remove(table, victim.found) {
                if victim.recovers_at > self.now {
                    self.stats.note_forgotten();
                }
                return true;
            }
        }
        false
    }

    /// The usual victim is the least used key nearby. A locked-out key goes in its place only if the
    /// usual victim has used much more, or if lock-outs are over three quarters of the keys: new keys
    /// would then evict each other before any was counted.
    fn choose_victim<'a>(&mut self, table: &'a Table, key: Fingerprint) -> Option<Candidate<'a>> {
        let Some(lightest) = self.lightest_near(table, key) else {
            return self.soonest_lock_out(table);
        };
        let is_crowded = self.blocks.lock_outs(self.now).len() * 4 > self.len * 3;
        if lightest.recovers_at <= self.now || (lightest.cost <= LIGHT_USE && !is_crowded) {
            return Some(lightest);
        }
        let lock_out = self.soonest_lock_out(table);
        lock_out.filter(|lock_out| is_crowded || lock_out.cost < lightest.cost).or(Some(lightest))
    }

    /// Sampling near the new key's own slot keeps the table evenly filled.
    fn lightest_near<'a>(&mut self, table: &'a Table, key: Fingerprint) -> Option<Candidate<'a>> {
        let now = self.now;
        let nearby = table.probe(key).filter_map(|index| table.get(index)).take(MAX_SEARCH);
        let sample = nearby.filter_map(|found| {
            let is_blocked = self.blocks.get(found.entry.fingerprint()).until > now;
            if is_blocked { None } else { self.candidate(found) }
        });
        let rank = |key: &Candidate<'_>| (key.cost, key.recovers_at);
        let mut lightest: Option<Candidate<'_>> = None;
        for (size, candidate) in (1..=MAX_SAMPLE).zip(sample) {
            let best = lightest.filter(|best| rank(best) <= rank(&candidate)).unwrap_or(candidate);
            lightest = Some(best);
            if size >= MIN_SAMPLE && best.cost <= LIGHT_USE {
                break;
            }
        }
        lightest
    }

    fn soonest_lock_out<'a>(&mut self, table: &'a Table) -> Option<Candidate<'a>> {
        // Take several, since a key with slots or waiters cannot be evicted.
        let soonest: Vec<_> = self.blocks.lock_outs(self.now).take(MAX_SAMPLE).collect();
        soonest.into_iter().find_map(|key| self.candidate(table.find(key)?))
    }

    /// `None` for a key with waiters or slots. A blocked key recovers when its block is forgotten.
    fn candidate<'a>(&mut self, found: EntryRef<'a>) -> Option<Candidate<'a>> {
        let (key, now) = (found.entry.fingerprint(), self.now);
        if self.lists.get(&key).is_some_and(|(queue, _)| queue.has_waiters(now)) {
            return None;
        }
        let limit = self.tags.get(found.entry.tag());
        let algorithm = A::from_limit(limit);
        let state = A::State::join(found.entry.word(), take(&mut self.rests[found.index]));
        let (cost, recovers_at) =
            (algorithm.eviction_cost(&state, now), algorithm.recovers_at(&state));
        (_, self.rests[found.index]) = state.split();
        // A key with strikes counts as one that has used its whole limit.
        let strikes_end = self.blocks.get(key).forgotten_at();
        let for_strikes = if strikes_end > now { limit.capacity.saturating_add(1) } else { 0 };
        let (cost, recovers_at) = (cost?.max(for_strikes), recovers_at.max(strikes_end));
        Some(Candidate { found, cost, recovers_at })
    }

    /// Fails if a request has used the key since `found` was read.
    fn remove(&mut self, table: &Table, mut found: EntryRef<'_>) -> bool {
        if !found.try_replace(found.entry.locked()) {
            return false;
        }
        let key = found.entry.fingerprint();
        let state = A::State::join(found.entry.word(), take(&mut self.rests[found.index]));
        let tenants = self.lists.remove(&key).map_or(0, |(queue, _)| queue.tenants());
        self.stats.note_change(Footprint::of(&state, tenants), Footprint::default());
        self.blocks.set(key, Block::default());
        self.tags.release(found.entry.tag());
        table.remove(found, |from, to| self.rests.swap(from, to));
        self.len -= 1;
        true
    }
}
