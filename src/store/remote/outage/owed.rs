//! What a rule's keys are owed from an outage: their charges, summed by window, and their blocks.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::attempts::Attempts;
use crate::config::KeyId;
use crate::store::check::Check;
use crate::store::remote::pending::{PendingWrite, PendingWrites};
use crate::sync::lock;
use crate::time::{HOUR, MILLISECOND, Nanos, scale_up};

/// The most keys of a rule, unless its `max_keys` is lower. Each takes about 400 bytes.
const MAX_KEYS: usize = 100_000;
/// How many keys one round of upkeep looks at.
const KEYS_PER_ROUND: usize = 1024;
/// A sliding log's charges are kept apart until a key has this many. Then each joins one that is within
/// this fraction of the period.
const EXACT_CHARGES: usize = 16;

#[derive(Default)]
pub(crate) struct Owed {
    /// Spares requests the lock while nothing is owed.
    has_any: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keys: BTreeMap<KeyId, Box<OwedKey>>,
    /// Where the next round of upkeep begins.
    next_key: KeyId,
}

/// A key that has had a request in an outage, until the store is up to date with it.
pub(crate) struct OwedKey {
    /// The latest request, for its numbers.
    pub(super) check: Check,
    /// False if the rule has no room for another key. Whatever is added is then given up.
    pub(super) is_kept: bool,
    /// Whether its share has been started from the cache, and counts until the key is refreshed.
    pub(super) is_started: bool,
    /// From when its share and its charges have all run out.
    pub(super) recovers_at: Nanos,
    pub(super) attempts: Attempts,
    /// The fewest instances that any of its charges was made among. Their share's rate tells what has grown back.
    pub(super) instances: u64,
    /// Its holds are owed only once they are final, so that the store never takes an estimate for a true cost.
    pub(super) open_holds: usize,
    pub(super) ration: Ration,
    /// Its charges go to its shards in turn.
    pub(super) last_shard: u8,
    charges: Vec<OwedCharge>,
    block: Option<OwedBlock>,
    /// The cost of the takes that were lost in flight, and are undone as if they had passed.
    pub(super) undone: u64,
    /// Whether its writes and the refresh after them are on their way. No more follow until they have ended.
    is_being_written: bool,
}

/// What a key has spent of a long quota in the present hour of an outage.
#[derive(Default)]
pub(super) struct Ration {
    pub spent: u64,
    ends_at: Nanos,
}

pub(crate) struct OwedCharge {
    /// Negative for the refund of a charge that the store has, or may have.
    pub amount: i64,
    pub expires_at: Nanos,
    pub shard: u8,
    pub write: PendingWrite,
    /// The time of a waiter's turn in a later window. Until then it is not sent, and no flush waits for it.
    due_at: Option<Nanos>,
}

/// A change to a key's charges.
pub(super) struct Change {
    pub amount: i64,
    /// How many more requests the charges stand for.
    pub requests: i64,
    /// The time of a waiter's turn, if it has not come.
    pub due_at: Option<Nanos>,
    pub expires_at: Nanos,
    pub shard: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Block {
    pub until: Nanos,
    pub is_strike: bool,
}

/// It stays with its key until it is written, since a block is safe to send twice.
struct OwedBlock {
    block: Block,
    /// A bit for each shard that has it.
    written_to: u64,
    write: PendingWrite,
}

impl Owed {
    #[inline]
    pub(crate) fn has_any(&self) -> bool {
        self.has_any.load(Acquire)
    }

    /// Adds the key if it is new, unless the rule has as many as it may.
    pub(crate) fn with<R>(
        &self,
        check: &Check,
        max_keys: usize,
        work: impl FnOnce(&mut OwedKey) -> R,
    ) -> R {
        let keys = &mut lock(&self.state).keys;
        let is_full = keys.len() >= max_keys.min(MAX_KEYS);
        self.has_any.store(true, Release);
        match keys.entry(check.key) {
            Entry::Occupied(entry) => work(entry.into_mut()),
            Entry::Vacant(_) if is_full => work(&mut OwedKey::new(check, false)),
            Entry::Vacant(entry) => work(entry.insert(Box::new(OwedKey::new(check, true)))),
        }
    }

    pub(crate) fn with_known<R>(
        &self,
        key: KeyId,
        work: impl FnOnce(&mut OwedKey) -> R,
    ) -> Option<R> {
        self.has_any().then(|| lock(&self.state).keys.get_mut(&key).map(|key| work(key)))?
    }

    /// Looks at the next keys in turn, and drops those that are done. Returns the others.
    pub(crate) fn upkeep(&self, now: Nanos) -> Vec<KeyId> {
        let State { keys, next_key } = &mut *lock(&self.state);
        let (mut done, mut open) = (Vec::new(), Vec::new());
        let mut round = keys.range_mut(*next_key..);
        for (id, key) in round.by_ref().take(KEYS_PER_ROUND) {
            key.catch_up(now);
            if key.is_done(now) { done.push(*id) } else { open.push(*id) }
        }
        *next_key = round.next().map_or(0, |(id, _)| *id);
        done.iter().for_each(|id| drop(keys.remove(id)));
        self.has_any.store(!keys.is_empty(), Release);
        open
    }

    pub(crate) fn all_keys(&self) -> Vec<KeyId> {
        lock(&self.state).keys.keys().copied().collect()
    }
}

impl OwedKey {
    fn new(check: &Check, is_kept: bool) -> Self {
        Self {
            check: *check,
            is_kept,
            is_started: false,
            recovers_at: 0,
            attempts: Attempts::default(),
            instances: u64::MAX,
            open_holds: 0,
            ration: Ration::default(),
            last_shard: 0,
            charges: Vec::new(),
            block: None,
            undone: 0,
            is_being_written: false,
        }
    }

    /// Under a limit that `refills`, all of a shard's charges are one.
    pub(super) fn add(
        &mut self,
        change: Change,
        refills: bool,
        now: Nanos,
        all: &Arc<PendingWrites>,
    ) {
        let Change { amount, requests, due_at, expires_at, shard } = change;
        self.catch_up(now);
        if let Some(charge) = self.charge_near(expires_at, shard, amount, due_at.is_none(), refills)
        {
            charge.amount = charge.amount.saturating_add(amount);
            charge.write.count_requests(requests);
        } else if amount != 0 {
            let write = if due_at.is_some() { all.begin_unawaited() } else { all.begin() };
            self.charges.reserve_exact(1);
            self.charges.push(OwedCharge { amount, expires_at, shard, write, due_at });
        }
        self.finish_charges(|charge| charge.amount == 0);
    }

    /// For a charge whose call has not run.
    pub(crate) fn put_back(&mut self, mut old: OwedCharge, refills: bool) {
        let Some(charge) = self.charge_near(old.expires_at, old.shard, old.amount, true, refills)
        else {
            return self.charges.push(old);
        };
        charge.amount = charge.amount.saturating_add(old.amount);
        // A flush may be waiting for the older write.
        old.write.count_requests(charge.write.requests().cast_signed());
        std::mem::replace(&mut charge.write, old.write).finish();
        self.finish_charges(|charge| charge.amount == 0);
    }

    /// The charge that an `amount` for the window that ends at `expires_at` is to join, if any.
    fn charge_near(
        &mut self,
        expires_at: Nanos,
        shard: u8,
        amount: i64,
        is_due: bool,
        refills: bool,
    ) -> Option<&mut OwedCharge> {
        let reach = match self.check.plan.numbers.period / EXACT_CHARGES as u64 {
            _ if refills => Nanos::MAX,
            _ if amount > 0 && self.charges.len() < EXACT_CHARGES => MILLISECOND,
            fraction => fraction,
        };
        let distance = |charge: &OwedCharge| charge.expires_at.abs_diff(expires_at);
        let near = self.charges.iter_mut().filter(|it| it.shard == shard && distance(it) <= reach);
        let near = near.filter(|charge| amount < 0 || charge.due_at.is_none() == is_due);
        // A waiter's refund must find its turn, though an excess may be booked in the same window.
        let charge = near.min_by_key(|it| (distance(it) / MILLISECOND, it.due_at.is_none()))?;
        if refills {
            charge.expires_at = charge.expires_at.max(expires_at);
        }
        Some(charge)
    }

    /// Of two blocks the later end wins.
    pub(crate) fn add_block(&mut self, block: Block, all: &Arc<PendingWrites>) {
        let owed = self.block.get_or_insert_with(|| OwedBlock {
            block,
            written_to: 0,
            write: all.begin(),
        });
        let (until, is_strike) =
            (block.until.max(owed.block.until), block.is_strike || owed.block.is_strike);
        (owed.block, owed.written_to) = (Block { until, is_strike }, 0);
    }

    pub(crate) fn has_block(&self) -> bool {
        self.block.is_some()
    }

    pub(crate) fn note_block_written(&mut self, block: Block, shard: u8, shards: u8) {
        if let Some(owed) = self.block.as_mut().filter(|owed| owed.block == block) {
            owed.written_to |= 1 << shard;
            if owed.written_to.count_ones() >= shards.into() {
                self.drop_block();
            }
        }
    }

    /// False if it had none.
    pub(crate) fn drop_block(&mut self) -> bool {
        self.block.take().map(|block| block.write.finish()).is_some()
    }

    /// Takes out what is to be written now. A refresh must follow it. `None` if there is no need for either.
    ///
    /// A bucket in the store has refilled during the outage. So it is charged only what has not grown back
    /// here, at the rate that `refill` gives as a count and a period.
    pub(super) fn take_due(
        &mut self,
        refill: Option<(u64, Nanos)>,
        now: Nanos,
    ) -> Option<(Vec<OwedCharge>, Option<Block>)> {
        if self.is_being_written {
            return None;
        }
        self.catch_up(now);
        let whole_in = self.charges.iter().map(|charge| charge.expires_at - now).max().unwrap_or(0);
        let outstanding = refill.map(|(count, period)| scale_up(whole_in, count, period));
        let total = self.charges.iter().fold(0_u64, |sum, it| sum.saturating_add(it.charged()));
        if let Some(most) = outstanding.filter(|most| *most < total) {
            for charge in self.charges.iter_mut().filter(|charge| charge.amount > 0) {
                charge.amount = scale_up(charge.charged(), most, total).cast_signed();
            }
        }
        let due: Vec<_> = self.charges.extract_if(.., |charge| charge.due_at.is_none()).collect();
        let block = self.block.as_ref().map(|owed| owed.block);
        self.is_being_written =
            !due.is_empty() || block.is_some() || (self.is_started && self.charges.is_empty());
        self.is_being_written.then_some((due, block))
    }

    /// If the refresh `was_answered` and nothing more is owed, the cache knows better than the share.
    pub(crate) fn end_refresh(&mut self, was_answered: bool) {
        self.is_being_written = false;
        if was_answered && self.charges.is_empty() {
            (self.is_started, self.undone) = (false, 0);
            // The store has not counted the open holds, and may still be refusing writes.
            if self.open_holds == 0 {
                self.ration = Ration::default();
            }
        }
    }

    /// A window that has ended is owed nothing, and a turn that has come is due.
    fn catch_up(&mut self, now: Nanos) {
        for charge in &mut self.charges {
            if charge.due_at.take_if(|turn| *turn <= now).is_some() {
                charge.write.begin_awaiting();
            }
        }
        self.finish_charges(|charge| charge.expires_at <= now);
        if self.block.as_ref().is_some_and(|owed| owed.block.until <= now) {
            self.drop_block();
        }
    }

    fn finish_charges(&mut self, is_finished: impl Fn(&OwedCharge) -> bool) {
        let finished = self.charges.extract_if(.., |charge| is_finished(charge));
        finished.for_each(|charge| charge.write.finish());
    }

    fn is_done(&self, now: Nanos) -> bool {
        let is_in_use = self.is_started && now < self.recovers_at.max(self.ration.ends_at);
        self.charges.is_empty()
            && self.block.is_none()
            && self.open_holds == 0
            && !self.is_being_written
            && !is_in_use
    }
}

impl OwedCharge {
    fn charged(&self) -> u64 {
        self.amount.max(0).cast_unsigned()
    }
}

impl Ration {
    pub(super) fn renew_if_due(&mut self, now: Nanos) {
        if now >= self.ends_at {
            *self = Self { spent: 0, ends_at: now + HOUR };
        }
    }
}
