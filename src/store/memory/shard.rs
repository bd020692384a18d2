//! The part of a shard that is under its lock. Every change but a bucket's lock-free pass is made here.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::blocks::Blocks;
use super::holds::Holds;
use super::plan_tags::PlanTags;
use super::queue::{LockedKey, Queue};
use super::request::KeyRequest;
use super::stats::{Footprint, TableStats};
use super::table::{Entry, EntryRef, Fingerprint, PlanTag, Table};
use crate::algorithm::{Algorithm, Block, CheckedLimit, DateStep, FromLimit, KeyState, Level};
use crate::config::PlanTable;
use crate::reason::Reason;
use crate::store::check::{Decision, Ending, Receipt, Status};
use crate::time::{Nanos, SECOND, UNKNOWN_WAIT};

/// A smaller jump of the date is not a step. Forwards it counts as elapsed time, and backwards as none.
const MIN_DATE_STEP: Nanos = SECOND;

/// The operations on a shard's [`ShardState`], whatever their algorithm. [`MemoryStore`] documents most of them.
///
/// [`MemoryStore`]: super::store::MemoryStore
pub(super) trait DynShardState: Send {
    /// Sets the time for the calls that follow. Time never goes back here.
    fn advance_to(&mut self, now: Nanos);
    /// Like `advance_to`, for a shard that runs on the date. Both clocks must have been read under this
    /// lock. If the date has stepped away from the `steady` time, every key is carried across the step.
    fn advance_to_date(&mut self, table: &Table, steady: Nanos, date: Nanos);
    fn acquire(&mut self, request: &KeyRequest<'_>) -> Decision;
    fn peek(&mut self, request: &KeyRequest<'_>) -> Status;
    fn end(&mut self, request: &KeyRequest<'_>, receipt: Receipt, ending: Ending);
    fn set_level(&mut self, request: &KeyRequest<'_>, level: Level, blocked_for: Option<Nanos>);
    fn strike(&mut self, request: &KeyRequest<'_>) -> Nanos;
    fn reset(&mut self, request: &KeyRequest<'_>) -> bool;
    fn raise_used(&mut self, request: &KeyRequest<'_>) -> bool;
    fn block(&mut self, request: &KeyRequest<'_>, time: Nanos) -> bool;
    fn unblock(&mut self, request: &KeyRequest<'_>) -> bool;
    fn wake_unless_blocked(&mut self, request: &KeyRequest<'_>) -> Nanos;
    /// Carries every key over to the numbers of a reloaded rule.
    fn convert(&mut self, table: &Table, plans: &Arc<PlanTable>);
    /// Removes recovered keys from the next part of the table. True if so many that another sweep is due.
    fn sweep(&mut self, table: &Table) -> bool;
}

pub(super) struct ShardState<A: Algorithm, Q> {
    /// For each slot of the table, the part of its key's state that is not in the word.
    pub rests: Vec<<A::State as KeyState>::Rest>,
    /// The queue and the holds of each key that has waiters, tenants or holds.
    pub lists: HashMap<Fingerprint, (Q, Holds)>,
    /// The empty queue and holds that are lent to any key with no entry in `lists`.
    empty_lists: (Q, Holds),
    pub blocks: Blocks,
    pub tags: PlanTags,
    pub stats: Arc<TableStats>,
    pub len: usize,
    /// The shard's current time: the latest that `advance_to` has been given.
    pub now: Nanos,
    /// How far the date was ahead of the steady clock at its last reading. It wraps if it was behind.
    date_offset: Nanos,
    last_request_id: u64,
    pub next_to_sweep: usize,
}

impl<A: Algorithm + FromLimit, Q: Queue> DynShardState for ShardState<A, Q> {
    fn advance_to(&mut self, now: Nanos) {
        self.now = self.now.max(now);
    }

    fn advance_to_date(&mut self, table: &Table, steady: Nanos, date: Nanos) {
        let expected =
            steady.wrapping_add(replace(&mut self.date_offset, date.wrapping_sub(steady)));
        if expected.abs_diff(date) > MIN_DATE_STEP {
            // When the step happened is unknown. So that nothing expires early, assume that a step forwards
            // happened just now, and a step backwards right after the last reading.
            let to = if date > expected {
                self.advance_to(expected);
                self.blocks.to_shard_time = DateStep { from: steady, to: self.now };
                date
            } else {
                self.now.saturating_sub(expected - date).min(date)
            };
            let step = DateStep { from: self.now, to };
            for found in (0..table.slots()).filter_map(|index| table.get(index)) {
                self.update(table, found, |key, queue| key.follow_date(step, queue));
            }
            self.now = date;
        }
        self.advance_to(date);
        self.blocks.to_shard_time = DateStep { from: steady, to: self.now };
    }

    fn acquire(&mut self, request: &KeyRequest<'_>) -> Decision {
        let found = self.find_or_add(request).and_then(|found| self.switch_plan(request, found));
        let Some(found) = found else {
            return Decision::Refuse(Status::refused(Reason::TooManyKeys, UNKNOWN_WAIT));
        };
        self.last_request_id += 1;
        let id = self.last_request_id;
        self.update(request.table, found, |key, queue| request.decide(key, queue, id))
    }

    /// A peek adds no key, and does not move a key to the request's plan.
    fn peek(&mut self, request: &KeyRequest<'_>) -> Status {
        let limit = &request.rule.plans.limit_under(&request.check.plan);
        let (algorithm, now) = (A::from_limit(limit), self.now);
        let status = |mut key: LockedKey<A>, queue: &mut Q| {
            request.name_tenant(&mut key);
            request.status(&key, queue)
        };
        let Some(found) = request.table.find(request.key) else {
            let state = &mut algorithm.new_state(self.stats.made_at);
            let (block, (queue, holds)) = (&mut Block::default(), &mut self.empty_lists);
            let stats = &self.stats;
            return status(LockedKey { algorithm, limit, state, block, holds, stats, now }, queue);
        };
        let old = *self.tags.get(found.entry.tag());
        self.update(request.table, found, |key, queue| {
            // As in `decide`, a waiter that nobody polls may be left over from a block that has ended.
            queue.wake(key);
            let mut converted = None;
            if old != *limit && !only_lacks_anchor(&old, limit, &request.rule.plans) {
                let at = key.conversion((A::from_limit(&old), &old), limit, queue);
                key.algorithm.convert(converted.insert(key.state.clone()), &algorithm, at);
            }
            let state = converted.as_mut().unwrap_or(key.state);
            // A request from before a reload has stale settings, such as a breaker's `open_for`. So use the
            // key's algorithm, unless the request's numbers differ from the key's.
            let algorithm = if *old == **limit { key.algorithm } else { algorithm };
            let (block, holds, stats) = (&mut *key.block, &mut *key.holds, key.stats);
            status(LockedKey { algorithm, limit, state, block, holds, stats, now }, queue)
        })
    }

    fn end(&mut self, request: &KeyRequest<'_>, receipt: Receipt, ending: Ending) {
        // A key that has been evicted has nothing to get back, but can still be charged.
        let found = match ending {
            Ending::Settle(actual) if actual > request.check.cost => self.find_or_add(request),
            Ending::Release(Some(_)) => self.find_or_add(request),
            _ => request.table.find(request.key),
        };
        let Some(found) = found else { return };
        self.update(request.table, found, |key, queue| request.end(key, queue, receipt, ending));
    }

    fn set_level(&mut self, request: &KeyRequest<'_>, level: Level, blocked_for: Option<Nanos>) {
        let is_blank = level.used == 0 && blocked_for.unwrap_or(0) == 0;
        let found =
            if is_blank { request.table.find(request.key) } else { self.find_or_add(request) };
        if let Some(found) = found.and_then(|found| self.switch_plan(request, found)) {
            self.update(request.table, found, |key, _| key.set_level(level, blocked_for));
        }
    }

    fn strike(&mut self, request: &KeyRequest<'_>) -> Nanos {
        let Some(schedule) = &request.rule.block_for else { return 0 };
        let Some(found) = self.find_or_add(request) else { return 0 };
        self.update(request.table, found, |key, _| {
            if key.block.time_left(key.now) == 0 {
                key.block.strike(key.now, schedule);
            }
            key.block.time_left(key.now)
        })
    }

    fn reset(&mut self, request: &KeyRequest<'_>) -> bool {
        let Some(found) = request.table.find(request.key) else { return false };
        self.update(request.table, found, |key, queue| {
            let recovers_at =
                key.algorithm.recovers_at(key.state).max(take(key.block).forgotten_at());
            take(key.holds);
            queue.reset(key);
            queue.wake(key);
            recovers_at > key.now
        })
    }

    fn raise_used(&mut self, request: &KeyRequest<'_>) -> bool {
        let found = self.find_or_add(request).and_then(|found| self.switch_plan(request, found));
        let Some(found) = found else { return false };
        self.update(request.table, found, |key, _| {
            let Level { used, held, .. } = key.level(key.now);
            if let missing @ 1.. = request.check.cost.saturating_sub(used - held) {
                key.take(key.now, missing);
            }
        });
        true
    }

    fn block(&mut self, request: &KeyRequest<'_>, time: Nanos) -> bool {
        let Some(found) = self.find_or_add(request) else { return false };
        self.update(request.table, found, |key, queue| {
            key.block.extend(key.now, time);
            queue.on_block();
        });
        true
    }

    fn unblock(&mut self, request: &KeyRequest<'_>) -> bool {
        let Some(found) = request.table.find(request.key) else { return false };
        self.update(request.table, found, |key, queue| {
            let was_blocked = take(key.block).time_left(key.now) > 0;
            queue.wake(key);
            was_blocked
        })
    }

    fn wake_unless_blocked(&mut self, request: &KeyRequest<'_>) -> Nanos {
        let Some(found) = request.table.find(request.key) else { return 0 };
        self.update(request.table, found, |key, queue| {
            queue.wake(key);
            key.block.time_left(key.now)
        })
    }

    fn convert(&mut self, table: &Table, plans: &Arc<PlanTable>) {
        let old_tags = replace(&mut self.tags, PlanTags::new(Arc::clone(plans)));
        for found in (0..table.slots()).filter_map(|index| table.get(index)) {
            let tag = self.tags.successor(&old_tags, found.entry.tag());
            let from = *old_tags.get(found.entry.tag());
            self.retag(table, found, tag, Some(from));
        }
    }

    fn sweep(&mut self, table: &Table) -> bool {
        self.sweep_next_stretch(table)
    }
}

/// Whether `new` only falls back from the key's anchor to a more general one. See `AnchorSource`.
fn only_lacks_anchor(old: &CheckedLimit, new: &CheckedLimit, plans: &PlanTable) -> bool {
    old.anchor != new.anchor
        && old.period == new.period
        && plans.source_of_anchor(new) < plans.source_of_anchor(old)
}

impl<A: Algorithm + FromLimit, Q: Queue> ShardState<A, Q> {
    pub(super) fn new(plans: Arc<PlanTable>, stats: Arc<TableStats>) -> Self {
        Self {
            rests: Vec::new(),
            lists: HashMap::default(),
            empty_lists: Default::default(),
            blocks: Blocks::default(),
            tags: PlanTags::new(plans),
            stats,
            len: 0,
            now: 0,
            date_offset: 0,
            last_request_id: 0,
            next_to_sweep: 0,
        }
    }

    /// Runs `change` on a key's whole state, under the numbers that the key has.
    #[inline]
    fn update<R>(
        &mut self,
        table: &Table,
        mut found: EntryRef<'_>,
        change: impl FnOnce(&mut LockedKey<'_, A>, &mut Q) -> R,
    ) -> R {
        found.lock();
        let (fingerprint, now, stats) = (found.entry.fingerprint(), self.now, &*self.stats);
        let rest = &mut self.rests[found.index];
        let mut whole = A::State::join(found.entry.word(), take(rest));
        let own_lists = self.lists.get_mut(&fingerprint);
        let had_lists = own_lists.is_some();
        let (queue, holds) = own_lists.unwrap_or(&mut self.empty_lists);
        if had_lists {
            holds.remove_expired(now);
        }
        let before = Footprint::of(&whole, queue.tenants());
        let limit = self.tags.get(found.entry.tag());
        let mut algorithm = A::from_limit(limit);
        if before.heap_bytes > 0 && stats.is_short_of_memory() {
            algorithm = algorithm.coarser();
        }
        let old_block = self.blocks.get(fingerprint);
        let (state, block) = (&mut whole, &mut { old_block });

        let mut key = LockedKey { algorithm, limit, state, block, holds, stats, now };
        let result = change(&mut key, queue);

        let has_block = block.forgotten_at() > now;
        if block.until.max(old_block.until) > 0 && (*block != old_block || !has_block) {
            self.blocks.set(fingerprint, if has_block { *block } else { Block::default() });
        }
        if before.learnt.enforced_until == 0
            && let Some(evidence) = whole.evidence()
        {
            stats.note_evidence(evidence, now);
        }
        stats.note_change(before, Footprint::of(&whole, queue.tenants()));
        let has_lists = !queue.is_empty() || !holds.is_empty();
        let word;
        (word, *rest) = whole.split();
        // The lock-free path sees only the word, so a key with any other state stays marked as locked.
        let needs_lock = size_of_val(rest) > 0 || has_lists || has_block;
        let entry = found.entry.with_word(word);
        table.set(found, if needs_lock { entry.locked() } else { entry });
        if had_lists != has_lists {
            self.keep_lists(fingerprint, has_lists);
        }
        result
    }

    #[inline(never)]
    fn keep_lists(&mut self, key: Fingerprint, has_any: bool) {
        if has_any {
            self.lists.insert(key, take(&mut self.empty_lists));
        } else {
            self.lists.remove(&key);
        }
    }

    /// Moves the key to the request's plan, if the two differ. `None` if no plan tag is free.
    #[inline]
    fn switch_plan<'a>(
        &mut self,
        request: &KeyRequest<'a>,
        found: EntryRef<'a>,
    ) -> Option<EntryRef<'a>> {
        let (old, plans) = (found.entry.tag(), &request.rule.plans);
        let new = self.tags.retain(&request.check.plan, plans)?;
        if old == new {
            self.tags.release(old);
            return Some(found);
        }
        let (from, to) = (self.tags.get(old), self.tags.get(new));
        let needs_conversion = !only_lacks_anchor(from, to, plans);
        self.retag(request.table, found, new, needs_conversion.then_some(*from));
        self.tags.release(old);
        request.table.get(found.index)
    }

    /// Gives a key the numbers of `tag`. If its old limit is given as `from`, its state is converted too.
    fn retag(
        &mut self,
        table: &Table,
        mut found: EntryRef<'_>,
        tag: PlanTag,
        from: Option<CheckedLimit>,
    ) {
        found.lock();
        let retagged = Entry::new(found.entry.fingerprint(), tag, found.entry.word()).locked();
        table.set(found, retagged);
        found.entry = retagged;
        let to = *self.tags.get(tag);
        self.update(table, found, |key, queue| {
            if let Some(from) = from {
                let old = A::from_limit(&from);
                let at = key.conversion((old, &from), &to, queue);
                let moves = old.convert(key.state, &A::from_limit(&to), at);
                key.rebook(&moves, queue);
            }
            queue.wake(key);
        });
    }

    /// `None` if the key is new and there is no room for it.
    #[inline]
    fn find_or_add<'a>(&mut self, request: &KeyRequest<'a>) -> Option<EntryRef<'a>> {
        request.table.find(request.key).or_else(|| self.add(request))
    }

    #[inline(never)]
    fn add<'a>(&mut self, request: &KeyRequest<'a>) -> Option<EntryRef<'a>> {
        let tag = self.tags.retain(&request.check.plan, &request.rule.plans)?;
        if !self.make_room(request) {
            self.tags.release(tag);
            return None;
        }
        let (word, rest) = A::from_limit(self.tags.get(tag)).new_state(self.stats.made_at).split();
        let found = request.table.insert(Entry::new(request.key, tag, word).locked());
        self.rests[found.index] = rest;
        self.len += 1;
        Some(found)
    }

    /// Counts a new key in the rule's total, or at `max_keys` evicts another. False if there is no room.
    fn make_room(&mut self, &KeyRequest { table, key, check, .. }: &KeyRequest<'_>) -> bool {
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
            self.stats.keys.fetch_add(1, Relaxed);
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
