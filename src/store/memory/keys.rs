//! The part of a shard that is under its lock: keys come and go here, and all but a bucket's word
//! is changed here.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::access::{Access, AnyKeys};
use super::plan_tags::PlanTags;
use super::queue::{LockedKey, Queue};
use super::stats::{Footprint, TableStats};
use super::table::{Fingerprint, PlanTag, Slot, SlotRef, Table};
use crate::algorithm::{Algorithm, Block, FromLimit, KeyState};
use crate::config::PlanTable;
use crate::reason::Reason;
use crate::store::check::{Decision, Ending, Receipt, Status};
use crate::time::{Nanos, SECOND, UNKNOWN_WAIT};

/// At the cap, a new key evicts the least used of this many keys near its own slot.
const EVICTION_SAMPLE: usize = 8;
/// How many keys it looks at to find that many without waiters, slots or a block.
const MAX_EVICTION_SEARCH: usize = 1024;
/// How many slots one sweep looks at.
const SWEEP_SLOTS: usize = 1024;
/// A recovered key stays this long, so that a regular client is not removed and added all the time.
pub(super) const LINGER: Nanos = 10 * SECOND;

/// A smaller step back of the date counts as no time passing.
const MAX_STEP_BACK: Nanos = SECOND;

pub(super) struct Keys<A: Algorithm, Q> {
    /// For each slot of the table, the part of its key's state that is not in the word.
    rests: Vec<<A::State as KeyState>::Rest>,
    queues: HashMap<Fingerprint, Q>,
    /// Stands in for the queue of any key that has no waiters.
    no_queue: Q,
    /// Of the keys that are blocked, or whose strikes still count.
    blocks: HashMap<Fingerprint, Block>,
    tags: PlanTags,
    stats: Arc<TableStats>,
    len: usize,
    /// The latest time seen here. An earlier reading counts as this one.
    latest: Nanos,
    last_waiter_id: u64,
    next_to_sweep: usize,
}

impl<A: Algorithm + FromLimit, Q: Queue> AnyKeys for Keys<A, Q> {
    fn advance_to(&mut self, now: Nanos) {
        self.latest = self.latest.max(now);
    }

    fn advance_to_date(&mut self, table: &Table, now: Nanos) {
        if self.latest.saturating_sub(now) > MAX_STEP_BACK {
            let from = replace(&mut self.latest, now);
            for found in (0..table.slots()).filter_map(|index| table.get(index)) {
                self.update(table, found, |key, queue| {
                    key.algorithm.rewind(key.state, from, now);
                    key.block.until = key.block.until.saturating_sub(from - now);
                    // Waiters sleep on timers of their own, and keep their turns.
                    *queue = Q::default();
                });
            }
        }
        self.advance_to(now);
    }

    fn acquire(&mut self, access: &Access<'_>) -> Decision {
        let found = self.find_or_add(access).and_then(|found| self.follow_plan(access, found));
        let Some(found) = found else {
            return Decision::Refuse(Status::refused(Reason::TooManyKeys, UNKNOWN_WAIT));
        };
        self.last_waiter_id += 1;
        let id = self.last_waiter_id;
        self.update(access.table, found, |key, queue| access.decide(key, queue, id))
    }

    /// Adds no key, and leaves a key under the plan that it has.
    fn peek(&mut self, access: &Access<'_>) -> Status {
        let limit = &access.plans.get(access.check.plan);
        let (algorithm, now) = (A::from_limit(limit), self.latest);
        let Some(found) = access.table.find(access.key) else {
            let (state, block) =
                (&mut algorithm.new_state(self.stats.made_at), &mut Block::default());
            let key = LockedKey { algorithm, limit, state, block, stats: &self.stats, now };
            return access.status(&key, &mut Q::default());
        };
        self.update(access.table, found, |key, queue| {
            if *key.limit == **limit {
                return access.status(key, queue);
            }
            let (state, last_turn) = (&mut key.state.clone(), queue.last_turn().unwrap_or(0));
            key.algorithm.convert(state, now, last_turn.max(now), algorithm);
            access.status(
                &LockedKey { algorithm, limit, state, block: key.block, stats: key.stats, now },
                queue,
            )
        })
    }

    fn end(&mut self, access: &Access<'_>, receipt: Receipt, ending: Ending) {
        let cost = access.check.cost;
        // A key that has been evicted has nothing to get back, but can still be charged.
        let found = match ending {
            Ending::Settle(actual) if actual > cost => self.find_or_add(access),
            Ending::Release(Some(_)) => self.find_or_add(access),
            _ => access.table.find(access.key),
        };
        let Some(found) = found else { return };
        self.update(access.table, found, |key, queue| match ending {
            Ending::Settle(actual) if actual > cost => _ = key.take(key.now, actual - cost),
            Ending::Settle(actual) => {
                let surplus = (cost - actual).min(queue.room_for_surplus(key));
                key.refund(receipt.booking, surplus);
            }
            Ending::Release(Some(result)) => {
                key.algorithm.record(key.state, key.now, receipt.booking, result);
                queue.give_back(key, receipt, cost);
            }
            Ending::Release(None) | Ending::Refund => queue.give_back(key, receipt, cost),
        });
    }

    fn reset(&mut self, access: &Access<'_>) -> bool {
        let Some(found) = access.table.find(access.key) else { return false };
        self.update(access.table, found, |key, queue| {
            let recovers_at =
                key.algorithm.recovers_at(key.state).max(take(key.block).forgotten_at());
            queue.reset(key);
            queue.wake(key);
            recovers_at > key.now
        })
    }

    fn block(&mut self, access: &Access<'_>, time: Nanos) -> bool {
        let Some(found) = self.find_or_add(access) else { return false };
        self.update(access.table, found, |key, queue| {
            key.block.extend(key.now, time);
            queue.interrupt();
        });
        true
    }

    fn wake_unless_blocked(&mut self, access: &Access<'_>) -> Nanos {
        let Some(found) = access.table.find(access.key) else { return 0 };
        self.update(access.table, found, |key, queue| {
            queue.wake(key);
            key.block.time_left(key.now)
        })
    }

    fn convert(&mut self, table: &Table, plans: &Arc<PlanTable>) {
        let old_tags = replace(&mut self.tags, PlanTags::new(Arc::clone(plans)));
        for found in (0..table.slots()).filter_map(|index| table.get(index)) {
            let tag = self.tags.successor(&old_tags, found.slot.tag());
            self.convert_key(table, found, *A::from_limit(old_tags.get(found.slot.tag())), tag);
        }
    }

    fn sweep(&mut self, table: &Table) -> bool {
        let start = if self.next_to_sweep < table.slots() { self.next_to_sweep } else { 0 };
        self.next_to_sweep = table.slots().min(start + SWEEP_SLOTS);
        let (mut kept, mut removed, long_ago) = (0, 0, self.latest.saturating_sub(LINGER));
        for index in start..self.next_to_sweep {
            // A removal may move another key into this slot.
            while let Some(found) = table.get(index) {
                let rank = self.eviction_rank(found);
                let is_idle = rank.is_some_and(|(_, recovers_at)| recovers_at < long_ago);
                if !is_idle || !self.remove(table, found) {
                    kept += 1;
                    break;
                }
                self.stats.keys.0.fetch_sub(1, Relaxed);
                removed += 1;
            }
        }
        if removed > 0 && self.len * 8 < table.slots() {
            self.resize(table, self.len * 2);
            self.queues.shrink_to_fit();
            self.blocks.shrink_to_fit();
        }
        removed * 8 > kept
    }
}

impl<A: Algorithm + FromLimit, Q: Queue> Keys<A, Q> {
    pub(super) fn new(plans: Arc<PlanTable>, stats: Arc<TableStats>) -> Self {
        let (rests, queues, no_queue, blocks) = Default::default();
        let (len, latest, last_waiter_id, next_to_sweep) = (0, 0, 0, 0);
        let tags = PlanTags::new(plans);
        Self {
            rests,
            queues,
            no_queue,
            blocks,
            tags,
            stats,
            len,
            latest,
            last_waiter_id,
            next_to_sweep,
        }
    }

    /// Runs `change` on a key's whole state, under the numbers that the key has.
    #[inline]
    fn update<R>(
        &mut self,
        table: &Table,
        mut found: SlotRef<'_>,
        change: impl FnOnce(&mut LockedKey<'_, A>, &mut Q) -> R,
    ) -> R {
        found.lock();
        let fingerprint = found.slot.fingerprint();
        let mut state = A::State::join(found.slot.word(), take(&mut self.rests[found.index]));
        let own_queue = self.queues.get_mut(&fingerprint);
        let had_queue = own_queue.is_some();
        let queue = own_queue.unwrap_or(&mut self.no_queue);
        let before = Footprint::of(&state, queue.tenants());
        let limit = self.tags.get(found.slot.tag());
        let mut algorithm = *A::from_limit(limit);
        if before.heap_bytes > 0 && self.stats.is_short_of_memory() {
            algorithm = algorithm.coarser();
        }

        let now = self.latest;
        let old_block = self.blocks.get(&fingerprint).copied();
        let block = &mut old_block.unwrap_or_default();
        let result = change(
            &mut LockedKey {
                algorithm: &algorithm,
                limit,
                state: &mut state,
                block,
                stats: &self.stats,
                now,
            },
            queue,
        );

        let has_block = block.forgotten_at() > now;
        if has_block {
            self.blocks.insert(fingerprint, *block);
        } else if old_block.is_some() {
            self.blocks.remove(&fingerprint);
        }
        self.stats.note_change(before, Footprint::of(&state, queue.tenants()));
        let (word, rest) = state.split();
        self.rests[found.index] = rest;
        // Without the lock, a request could see neither the rest of the state, nor the waiters, nor the block.
        let needs_lock =
            size_of::<<A::State as KeyState>::Rest>() > 0 || !queue.is_empty() || has_block;
        let slot = found.slot.with_word(word);
        table.set(found, if needs_lock { slot.locked() } else { slot });
        match (had_queue, queue.is_empty()) {
            (true, true) => _ = self.queues.remove(&fingerprint),
            (false, false) => _ = self.queues.insert(fingerprint, take(&mut self.no_queue)),
            _ => {}
        }
        result
    }

    /// Moves the key to the request's plan, if it has another. `None` if no tag is left for that.
    #[inline]
    fn follow_plan<'a>(&mut self, access: &Access<'a>, found: SlotRef<'a>) -> Option<SlotRef<'a>> {
        let (old, new) = (found.slot.tag(), self.tags.retain(access.plans, access.check.plan)?);
        if old == new {
            self.tags.release(old);
            return Some(found);
        }
        self.convert_key(access.table, found, *A::from_limit(self.tags.get(old)), new);
        self.tags.release(old);
        access.table.get(found.index)
    }

    fn convert_key(&mut self, table: &Table, mut found: SlotRef<'_>, from: A, tag: PlanTag) {
        found.lock();
        let retagged = Slot::new(found.slot.fingerprint(), tag, found.slot.word()).locked();
        table.set(found, retagged);
        found.slot = retagged;
        let to = *A::from_limit(self.tags.get(tag));
        self.update(table, found, |key, queue| {
            from.convert(key.state, key.now, queue.last_turn().unwrap_or(0).max(key.now), &to);
            queue.wake(key);
        });
    }

    /// `None` if the key is new and there is no room for it.
    #[inline]
    fn find_or_add<'a>(&mut self, access: &Access<'a>) -> Option<SlotRef<'a>> {
        access.table.find(access.key).or_else(|| self.add(access))
    }

    fn add<'a>(&mut self, access: &Access<'a>) -> Option<SlotRef<'a>> {
        let tag = self.tags.retain(access.plans, access.check.plan)?;
        if !self.make_room(access.table, access.key) {
            self.tags.release(tag);
            return None;
        }
        let (word, rest) = A::from_limit(self.tags.get(tag)).new_state(self.stats.made_at).split();
        let found = access.table.insert(Slot::new(access.key, tag, word).locked());
        self.rests[found.index] = rest;
        self.len += 1;
        Some(found)
    }

    /// Counts a new key in the rule's total, or else evicts another for it.
    fn make_room(&mut self, table: &Table, key: Fingerprint) -> bool {
        // The table stays at most three quarters full, which keeps searches short.
        let slots_needed = ((self.len + 1) * 4).div_ceil(3);
        let can_hold_it = slots_needed <= table.slots() || Table::size_for(slots_needed).is_some();
        if !(can_hold_it && self.stats.try_add_key()) {
            if self.len > 0 {
                return self.evict_for(table, key);
            }
            // After a reload has lowered the cap, this shard may have no key to evict.
            self.stats.keys.0.fetch_add(1, Relaxed);
        }
        if slots_needed > table.slots() {
            self.resize(table, slots_needed);
        }
        true
    }

    /// While the rule is above its cap it evicts two keys, which brings the total down.
    fn evict_for(&mut self, table: &Table, key: Fingerprint) -> bool {
        let is_above_cap = self.stats.keys.0.load(Relaxed) > self.stats.max_keys.load(Relaxed);
        if is_above_cap && self.len > 1 && self.evict_one(table, key) {
            self.stats.keys.0.fetch_sub(1, Relaxed);
        }
        self.evict_one(table, key)
    }

    /// Sampling near the new key's own slot keeps the table evenly filled.
    fn evict_one(&mut self, table: &Table, key: Fingerprint) -> bool {
        loop {
            let nearby = table.probe(key).filter_map(|index| table.get(index));
            let nearby = nearby.take(MAX_EVICTION_SEARCH);
            let sample = nearby.filter_map(|found| Some((self.eviction_rank(found)?, found)));
            let least_used = sample.take(EVICTION_SAMPLE).min_by_key(|(rank, _)| *rank);
            let Some(((_, recovers_at), found)) = least_used else { return false };
            if self.remove(table, found) {
                if recovers_at > self.latest {
                    self.stats.note_forgotten();
                }
                return true;
            }
        }
    }

    /// What evicting the key would cost, and when it recovers. `None` for a key that must stay.
    fn eviction_rank(&mut self, found: SlotRef<'_>) -> Option<(u64, Nanos)> {
        let queue = self.queues.get(&found.slot.fingerprint());
        let block = self.blocks.get(&found.slot.fingerprint()).copied().unwrap_or_default();
        if block.until > self.latest || queue.is_some_and(|queue| queue.has_waiters(self.latest)) {
            return None;
        }
        let algorithm = A::from_limit(self.tags.get(found.slot.tag()));
        let state = A::State::join(found.slot.word(), take(&mut self.rests[found.index]));
        let cost = algorithm.eviction_cost(&state, self.latest);
        let recovers_at = algorithm.recovers_at(&state);
        (_, self.rests[found.index]) = state.split();
        // A key with strikes goes last, as one does that has used all of its window.
        let for_strikes = if block.forgotten_at() > self.latest { 1000 } else { 0 };
        Some((cost?.max(for_strikes), recovers_at.max(block.forgotten_at())))
    }

    /// Fails if a request has used the key since `found` was read.
    fn remove(&mut self, table: &Table, mut found: SlotRef<'_>) -> bool {
        if !found.try_replace(found.slot.locked()) {
            return false;
        }
        let state = A::State::join(found.slot.word(), take(&mut self.rests[found.index]));
        let tenants =
            self.queues.remove(&found.slot.fingerprint()).map_or(0, |queue| queue.tenants());
        self.stats.note_change(Footprint::of(&state, tenants), Footprint::default());
        self.blocks.remove(&found.slot.fingerprint());
        self.tags.release(found.slot.tag());
        table.remove(found, |from, to| self.rests.swap(from, to));
        self.len -= 1;
        true
    }

    fn resize(&mut self, table: &Table, min_slots: usize) {
        let Some(slots) = Table::size_for(min_slots) else { return };
        let mut old = replace(&mut self.rests, (0..slots).map(|_| Default::default()).collect());
        table.resize(slots, |from, to| self.rests[to] = take(&mut old[from]));
    }
}
