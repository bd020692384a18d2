//! The part of a shard that is under its lock: keys are added here, and all but a bucket's word is
//! changed here.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::access::{Access, AnyKeys};
use super::blocks::Blocks;
use super::holds::Holds;
use super::plan_tags::PlanTags;
use super::queue::{LockedKey, Queue};
use super::stats::{Footprint, TableStats};
use super::table::{Fingerprint, PlanTag, Slot, SlotRef, Table};
use crate::algorithm::{Algorithm, Block, CheckedLimit, DateStep, FromLimit, KeyState};
use crate::config::PlanTable;
use crate::reason::Reason;
use crate::store::check::{Decision, Ending, Receipt, Status};
use crate::time::{Nanos, SECOND, UNKNOWN_WAIT};

/// A smaller change of the date is no step. Forwards it counts as time that has passed, and backwards as none.
const MIN_DATE_STEP: Nanos = SECOND;

pub(super) struct Keys<A: Algorithm, Q> {
    /// For each slot of the table, the part of its key's state that is not in the word.
    pub rests: Vec<<A::State as KeyState>::Rest>,
    pub queues: HashMap<Fingerprint, Q>,
    /// Stands in for the queue of any key that has no waiters.
    no_queue: Q,
    pub holds: HashMap<Fingerprint, Holds>,
    /// Stands in for the holds of any key that has none.
    no_holds: Holds,
    pub blocks: Blocks,
    pub tags: PlanTags,
    pub stats: Arc<TableStats>,
    pub len: usize,
    /// The latest time seen here. An earlier reading counts as this one.
    pub latest: Nanos,
    /// How far the date was ahead of the steady clock at its last reading. It wraps if it was behind.
    date_offset: Nanos,
    last_request_id: u64,
    pub next_to_sweep: usize,
}

impl<A: Algorithm + FromLimit, Q: Queue> AnyKeys for Keys<A, Q> {
    fn advance_to(&mut self, now: Nanos) {
        self.latest = self.latest.max(now);
    }

    fn advance_to_date(&mut self, table: &Table, steady: Nanos, date: Nanos) {
        let expected =
            steady.wrapping_add(replace(&mut self.date_offset, date.wrapping_sub(steady)));
        if expected.abs_diff(date) > MIN_DATE_STEP {
            // When the step came is unknown. So that nothing expires early, one forwards is taken to
            // have come just now, and one backwards just after the last reading.
            let to = if date > expected {
                self.advance_to(expected);
                self.blocks.to_shard_time = DateStep { from: steady, to: self.latest };
                date
            } else {
                self.latest.saturating_sub(expected - date).min(date)
            };
            let step = DateStep { from: self.latest, to };
            for found in (0..table.slots()).filter_map(|index| table.get(index)) {
                self.update(table, found, |key, queue| key.follow_date(step, queue));
            }
            self.latest = date;
        }
        self.advance_to(date);
        self.blocks.to_shard_time = DateStep { from: steady, to: self.latest };
    }

    fn acquire(&mut self, access: &Access<'_>) -> Decision {
        let found = self.find_or_add(access).and_then(|found| self.follow_plan(access, found));
        let Some(found) = found else {
            return Decision::Refuse(Status::refused(Reason::TooManyKeys, UNKNOWN_WAIT));
        };
        self.last_request_id += 1;
        let id = self.last_request_id;
        self.update(access.table, found, |key, queue| access.decide(key, queue, id))
    }

    /// Adds no key, and leaves a key under the plan that it has.
    fn peek(&mut self, access: &Access<'_>) -> Status {
        let limit = &access.rule.plans.limit_under(&access.check.plan);
        let (algorithm, now) = (A::from_limit(limit), self.latest);
        let Some(found) = access.table.find(access.key) else {
            let state = &mut algorithm.new_state(self.stats.made_at);
            let (block, holds) = (&mut Block::default(), &mut Holds::default());
            let key = LockedKey { algorithm, limit, state, block, holds, stats: &self.stats, now };
            return access.status(&key, &mut Q::default());
        };
        let old = *self.tags.get(found.slot.tag());
        let needs_conversion = old != *limit && !only_lacks_anchor(&old, limit, &access.rule.plans);
        self.update(access.table, found, |key, queue| {
            let mut converted = None;
            if needs_conversion {
                let state = converted.insert(key.state.clone());
                key.algorithm.convert(state, algorithm, key.conversion(&old, limit, queue));
            }
            let (state, block, holds) =
                (converted.as_mut().unwrap_or(key.state), &mut *key.block, &mut *key.holds);
            let algorithm = if **limit == *key.limit { key.algorithm } else { algorithm };
            access.status(
                &LockedKey { algorithm, limit, state, block, holds, stats: key.stats, now },
                queue,
            )
        })
    }

    fn end(&mut self, access: &Access<'_>, receipt: Receipt, ending: Ending) {
        // A key that has been evicted has nothing to get back, but can still be charged.
        let found = match ending {
            Ending::Settle(actual) if actual > access.check.cost => self.find_or_add(access),
            Ending::Release(Some(_)) => self.find_or_add(access),
            _ => access.table.find(access.key),
        };
        if let Some(found) = found {
            self.update(access.table, found, |key, queue| access.end(key, queue, receipt, ending));
        }
    }

    #[cfg(feature = "redis")]
    fn replace_hold(&mut self, access: &Access<'_>, amount: u64) {
        let found =
            if amount > 0 { self.find_or_add(access) } else { access.table.find(access.key) };
        let (Some(found), id) = (found, Receipt::default().id) else { return };
        self.update(access.table, found, |key, _| {
            if let Some((booking, held)) = key.holds.remove(id, u64::MAX) {
                key.refund(booking, held);
            }
            if amount > 0 {
                let booking = key.take(key.now, amount);
                key.holds.add(id, booking, amount);
            }
        });
    }

    fn reset(&mut self, access: &Access<'_>) -> bool {
        let Some(found) = access.table.find(access.key) else { return false };
        self.update(access.table, found, |key, queue| {
            let recovers_at =
                key.algorithm.recovers_at(key.state).max(take(key.block).forgotten_at());
            take(key.holds);
            queue.reset(key);
            queue.wake(key);
            recovers_at > key.now
        })
    }

    fn block(&mut self, access: &Access<'_>, time: Nanos, is_ban: bool) -> bool {
        let Some(found) = self.find_or_add(access) else { return false };
        self.update(access.table, found, |key, queue| {
            key.block.extend(key.now, time, is_ban);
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
            let from = *old_tags.get(found.slot.tag());
            self.retag(table, found, tag, Some(from));
        }
    }

    fn sweep(&mut self, table: &Table) -> bool {
        self.sweep_next_stretch(table)
    }
}

/// Whether a request's limit has merely fallen back from the key's anchor to a more general one.
fn only_lacks_anchor(old: &CheckedLimit, new: &CheckedLimit, plans: &PlanTable) -> bool {
    old.anchor != new.anchor
        && old.period == new.period
        && plans.source_of_anchor(new) < plans.source_of_anchor(old)
}

impl<A: Algorithm + FromLimit, Q: Queue> Keys<A, Q> {
    pub(super) fn new(plans: Arc<PlanTable>, stats: Arc<TableStats>) -> Self {
        let (rests, queues, no_queue, holds, no_holds, blocks) = Default::default();
        let (len, latest, date_offset, last_request_id, next_to_sweep) = (0, 0, 0, 0, 0);
        let tags = PlanTags::new(plans);
        Self {
            rests,
            queues,
            no_queue,
            holds,
            no_holds,
            blocks,
            tags,
            stats,
            len,
            latest,
            date_offset,
            last_request_id,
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
        let own_holds = self.holds.get_mut(&fingerprint);
        let had_holds = own_holds.is_some();
        let holds = own_holds.unwrap_or(&mut self.no_holds);
        if had_holds {
            holds.remove_expired(now);
        }
        let old_block = self.blocks.get(fingerprint);
        let block = &mut { old_block };
        let stats = &self.stats;
        let mut key =
            LockedKey { algorithm: &algorithm, limit, state: &mut state, block, holds, stats, now };
        let result = change(&mut key, queue);

        let (has_block, has_holds) = (block.forgotten_at() > now, !holds.is_empty());
        if block.until.max(old_block.until) > 0 && (*block != old_block || !has_block) {
            self.blocks.set(fingerprint, if has_block { *block } else { Block::default() });
        }
        if had_holds != has_holds {
            if has_holds {
                self.holds.insert(fingerprint, take(&mut self.no_holds));
            } else {
                self.holds.remove(&fingerprint);
            }
        }
        if before.learnt.enforced_until == 0
            && let Some(evidence) = state.evidence()
        {
            self.stats.note_evidence(evidence, now);
        }
        self.stats.note_change(before, Footprint::of(&state, queue.tenants()));
        let (word, rest) = state.split();
        self.rests[found.index] = rest;
        // Without the lock, a request would see only the word.
        let has_rest = size_of::<<A::State as KeyState>::Rest>() > 0;
        let needs_lock = has_rest || !queue.is_empty() || has_block || has_holds;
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
        let (old, new) = (found.slot.tag(), self.tags.retain(&access.check.plan)?);
        if old == new {
            self.tags.release(old);
            return Some(found);
        }
        let (from, to) = (self.tags.get(old), self.tags.get(new));
        let needs_conversion = !only_lacks_anchor(from, to, &access.rule.plans);
        self.retag(access.table, found, new, needs_conversion.then_some(*from));
        self.tags.release(old);
        access.table.get(found.index)
    }

    /// Gives a key other numbers. Its state is converted if the numbers that it comes `from` are given.
    fn retag(
        &mut self,
        table: &Table,
        mut found: SlotRef<'_>,
        tag: PlanTag,
        from: Option<CheckedLimit>,
    ) {
        found.lock();
        let retagged = Slot::new(found.slot.fingerprint(), tag, found.slot.word()).locked();
        table.set(found, retagged);
        found.slot = retagged;
        let to = *self.tags.get(tag);
        self.update(table, found, |key, queue| {
            if let Some(from) = from {
                let at = key.conversion(&from, &to, queue);
                let moves = A::from_limit(&from).convert(key.state, A::from_limit(&to), at);
                key.follow(&moves, queue);
            }
            queue.wake(key);
        });
    }

    /// `None` if the key is new and there is no room for it.
    #[inline]
    fn find_or_add<'a>(&mut self, access: &Access<'a>) -> Option<SlotRef<'a>> {
        access.table.find(access.key).or_else(|| self.add(access))
    }

    fn add<'a>(&mut self, access: &Access<'a>) -> Option<SlotRef<'a>> {
        let tag = self.tags.retain(&access.check.plan)?;
        if !self.make_room(access) {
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
    fn make_room(&mut self, &Access { table, key, check, .. }: &Access<'_>) -> bool {
        // The table stays at most three quarters full, which keeps searches short.
        let slots_needed = ((self.len + 1) * 4).div_ceil(3);
        let can_hold_it = slots_needed <= table.slots() || Table::size_for(slots_needed).is_some();
        if !(can_hold_it && self.stats.try_add_key()) {
            if self.len > 0 && self.evict_for(table, key, check.cost) {
                return true;
            }
            if !self.is_too_small_to_sample() {
                return false;
            }
            // The rule goes above its cap, and other shards bring it down again.
            self.stats.keys.0.fetch_add(1, Relaxed);
        }
        if slots_needed > table.slots() {
            self.resize(table, slots_needed);
        }
        true
    }

    pub(super) fn resize(&mut self, table: &Table, min_slots: usize) {
        let Some(slots) = Table::size_for(min_slots) else { return };
        let mut old = replace(&mut self.rests, (0..slots).map(|_| Default::default()).collect());
        table.resize(slots, |from, to| self.rests[to] = take(&mut old[from]));
    }
}
