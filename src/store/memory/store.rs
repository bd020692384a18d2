//! One rule's counts in memory: finding a key's shard, and the lock-free fast path for buckets.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::eviction::LINGER;
use super::plan_tags::FIRST_CUSTOM_TAG;
use super::request::KeyRequest;
use super::shard::{DynShardState, ShardState};
use super::slot_queue::SlotQueue;
use super::stats::TableStats;
use super::sync::{AtomicUsize, Mutex, lock};
use super::table::{Fingerprint, Table};
use super::turn_queue::TurnQueue;
use crate::algorithm::Level;
use crate::algorithm::{
    AdaptiveSlots, Algorithm, Bucket, CheckedLimit, CircuitBreaker, FairBucket, FullAt, Params,
    Slots, WarmUp, Window,
};
use crate::clock::{CachedTime, Clock};
use crate::config::client_ip::Prefixes;
use crate::config::{AsKey, CheckedRule, KeyId, KeyWriter, PlanTable};
use crate::reason::Reason;
use crate::store::check::{Check, Decision, Ending, Receipt, Status};
use crate::time::{Nanos, SECOND};

/// The time between two sweeps, while they find little to remove.
const SWEEP_INTERVAL: Nanos = SECOND;

/// A rule's keys, with the settings of one policy. A reload makes a new store that shares the same keys.
pub(crate) struct MemoryStore {
    shards: Arc<Shards>,
    rule: Arc<CheckedRule>,
    /// Each listed plan's bucket, by plan tag. Empty unless the rule is a bucket with no holds or `fair_by`.
    buckets: Box<[Bucket]>,
    /// `buckets` matches the words in the table only while `shards.generation` equals this.
    generation: usize,
}

struct Shards {
    /// The list and each shard are allocated for their first key, so an unused rule is small.
    list: OnceLock<Box<[OnceLock<Box<Shard>>]>>,
    /// The number of shards, a power of two.
    count: usize,
    /// How many reloads have changed the rule's numbers.
    generation: AtomicUsize,
    /// The numbers that a new shard starts with.
    newest_plans: Mutex<Arc<PlanTable>>,
    next_sweep_at: std::sync::atomic::AtomicU64,
    next_to_sweep: std::sync::atomic::AtomicUsize,
    /// Set for good by the first window that needs the date, since a shard cannot mix two clocks.
    follows_calendar: std::sync::atomic::AtomicBool,
    stats: Arc<TableStats>,
    clock: Clock,
}

impl Shards {
    #[inline]
    fn is_sweep_due(&self, now: Nanos) -> bool {
        now >= self.next_sweep_at.load(Relaxed)
    }
}

#[repr(C)]
struct Shard<K: ?Sized = dyn DynShardState> {
    /// On cache lines of its own, so that taking the lock does not slow the table's readers.
    table: CachePadded<Table>,
    keys: Mutex<K>,
}

/// Pairs each algorithm with the queue that its waiters use.
fn new_shard(plans: Arc<PlanTable>, is_fair: bool, stats: Arc<TableStats>) -> Box<Shard> {
    fn of(keys: impl DynShardState + 'static) -> Box<Shard> {
        Box::new(Shard { table: Table::new().into(), keys: Mutex::new(keys) })
    }
    match plans.limits[0].params {
        Params::Bucket(_) if is_fair => of(ShardState::<FairBucket, TurnQueue>::new(plans, stats)),
        Params::AdaptiveSlots(_) => of(ShardState::<AdaptiveSlots, SlotQueue>::new(plans, stats)),
        Params::Bucket(_) => of(ShardState::<Bucket, TurnQueue>::new(plans, stats)),
        Params::WarmUp(_) => of(ShardState::<WarmUp, TurnQueue>::new(plans, stats)),
        Params::Window(_) => of(ShardState::<Window, TurnQueue>::new(plans, stats)),
        Params::Slots(_) => of(ShardState::<Slots, SlotQueue>::new(plans, stats)),
        Params::CircuitBreaker(_) => of(ShardState::<CircuitBreaker, TurnQueue>::new(plans, stats)),
        Params::Shedding(_) => unreachable!("shedding keeps no keys, and has a store of its own"),
    }
}

impl MemoryStore {
    pub(crate) fn new(rule: Arc<CheckedRule>, clock: Clock) -> Self {
        let CheckedRule { name, max_keys, .. } = *rule;
        // Enough keys in each shard that all fill alike, and few enough that one grows in under 1 ms.
        let count = (max_keys / 1024).min(64).max(max_keys / 16_384).clamp(1, 4096);
        let now = clock.now();
        let shards = Shards {
            list: OnceLock::new(),
            count: count.next_power_of_two(),
            generation: AtomicUsize::new(0),
            newest_plans: Mutex::new(Arc::clone(&rule.plans)),
            next_sweep_at: now.saturating_add(LINGER).into(),
            next_to_sweep: 0.into(),
            follows_calendar: false.into(),
            stats: Arc::new(TableStats::new(&name, now, max_keys)),
            clock,
        };
        Self::with_shards(Arc::new(shards), rule)
    }

    /// A store for `rule`, with the keys of the `previous` one if there is one.
    pub(crate) fn following(
        previous: Option<&Self>,
        rule: Arc<CheckedRule>,
        clock: &Clock,
    ) -> Self {
        match previous {
            Some(old) => old.carry_over(rule),
            None => Self::new(rule, clock.clone()),
        }
    }

    fn with_shards(shards: Arc<Shards>, rule: Arc<CheckedRule>) -> Self {
        let (generation, limits) = (shards.generation.load(Acquire), &rule.plans.limits);
        if limits.iter().any(|limit| limit.follows_calendar) {
            shards.follows_calendar.store(true, Relaxed);
        }
        let bucket = |limit: &CheckedLimit| {
            if let Params::Bucket(bucket) = limit.params { Some(bucket) } else { None }
        };
        // Holds and tenants are recorded under the lock.
        let needs_lock = rule.has_holds || rule.fair_by.is_some();
        let lock_free_plans = if needs_lock { 0 } else { FIRST_CUSTOM_TAG };
        let buckets = limits.iter().take(lock_free_plans).filter_map(bucket).collect();
        Self { shards, rule, buckets, generation }
    }

    /// A store for the reloaded `rule`, with the same keys. Requests that hold `self` get the new numbers.
    pub(crate) fn carry_over(&self, rule: Arc<CheckedRule>) -> Self {
        let shards = Arc::clone(&self.shards);
        shards.stats.max_keys.store(rule.max_keys, Relaxed);
        if self.rule.plans == rule.plans {
            return Self::with_shards(shards, rule);
        }
        // Raise the generation before any word is converted. A request that loads a converted word
        // then sees that its own numbers are out of date, and takes the lock.
        shards.generation.fetch_add(1, AcqRel);
        // A shard is made under this lock, so it either starts with the new numbers or is seen below.
        *lock(&shards.newest_plans) = Arc::clone(&rule.plans);
        let store = Self::with_shards(shards, rule);
        for shard in store.shards.list.get().into_iter().flatten().filter_map(OnceLock::get) {
            let Shard { table, keys } = &**shard;
            store.read_clock(&mut *lock(keys), table).convert(table, &store.rule.plans);
        }
        store
    }

    pub(crate) fn stats(&self) -> &TableStats {
        &self.shards.stats
    }

    /// Decides, and takes the cost unless it refuses.
    #[inline]
    pub(crate) fn acquire(&self, check: &Check, now: &mut CachedTime) -> Decision {
        if self.is_lock_free() {
            self.acquire_bucket(check, now)
        } else {
            self.acquire_locked(check, now)
        }
    }

    fn acquire_bucket(&self, check: &Check, now: &mut CachedTime) -> Decision {
        match self.acquire_lock_free(check, now) {
            Some((receipt, Status { refusal: None, level, .. })) => Decision::Pass(receipt, level),
            Some((_, status)) => Decision::Refuse(status),
            None => self.acquire_locked(check, now),
        }
    }

    /// Whether [`Self::acquire_lock_free`] can decide anything under this rule.
    #[inline]
    pub(crate) fn is_lock_free(&self) -> bool {
        !self.buckets.is_empty()
    }

    /// The fast path: a pass is one compare-and-swap, and a refusal writes nothing. The receipt is
    /// valid only if the status has no refusal. `check` must have been made under this store's policy.
    ///
    /// `None` if the lock is needed: the state is more than a bucket's word, or the key is new, has
    /// waiters, holds or a block, changes its plan, has to wait or is about to be blocked.
    #[inline(always)]
    pub(crate) fn acquire_lock_free(
        &self,
        check: &Check,
        now: &mut CachedTime,
    ) -> Option<(Receipt, Status)> {
        let (tag, shards) = (check.plan.table_index?, &*self.shards);
        let bucket = self.buckets.get(usize::from(tag))?;
        let hash = seeded_hash(check.key);
        let table = &shard_for(shards.list.get()?, hash).get()?.table;
        let departures = table.departures();
        let mut found = table.find_tagged(Fingerprint::new(hash), tag)?;
        // To refuse, the clock must have been read after the word. Otherwise another thread could
        // have stored a time later than ours, and we would refuse a request that fits.
        let mut is_time_fresh = !now.has_been_read();
        let mut time = now.get(&shards.clock);
        // These tests must follow the load of the word. They prove that the word is still this key's,
        // and that no reload has converted it.
        while !found.entry.needs_lock()
            && table.departures() == departures
            && shards.generation.load(Acquire) == self.generation
            && !shards.is_sweep_due(time)
        {
            let mut state = FullAt(found.entry.word());
            let wait = bucket.turn(&state, time, check.cost) - time;
            if wait == 0 {
                let receipt = Receipt::new(bucket.take(&mut state, time, time, check.cost), 0);
                if found.try_replace(found.entry.with_word(state.0)) {
                    return Some((
                        receipt,
                        Status { refusal: None, wait, level: bucket.level(&state, time) },
                    ));
                }
                is_time_fresh = false;
            } else if !is_time_fresh {
                (time, is_time_fresh) = (now.refresh(&shards.clock), true);
            } else if wait > check.max_wait && self.rule.block_for.is_none() {
                let (refusal, level) = (Some(Reason::OverLimit), bucket.level(&state, time));
                return Some((Receipt::default(), Status { refusal, wait, level }));
            } else {
                break;
            }
        }
        None
    }

    #[inline(never)]
    fn acquire_locked(&self, check: &Check, now: &mut CachedTime) -> Decision {
        let clock = &self.shards.clock;
        if self.shards.is_sweep_due(now.get(clock)) {
            self.sweep(now.get(clock));
        }
        self.with_lock(check, |keys, request| {
            if self.shards.follows_calendar.load(Relaxed) {
                self.read_clock(keys, request.table);
            } else if !self.is_lock_free() {
                keys.advance_to(now.get(clock));
            } else {
                // Read the clock again: lock-free requests may have stored later times while we waited.
                keys.advance_to(now.refresh(clock));
            }
            keys.acquire(request)
        })
    }

    /// The request's status, with nothing taken.
    pub(crate) fn peek(&self, check: &Check) -> Status {
        self.with_time(check, |keys, request| keys.peek(request))
    }

    pub(crate) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        // Freeing a fixed slot needs no time, unless a tenant is charged for how long it was held.
        let is_timeless = matches!(ending, Ending::Release(None))
            && matches!((&self.rule.limit.params, check.tenant), (Params::Slots(_), None));
        self.with_lock(check, |keys, request| {
            let keys = if is_timeless { keys } else { self.read_clock(keys, request.table) };
            keys.end(request, receipt, ending);
        });
    }

    /// Puts the key at a level that a shared store has told. What is held there is settled with the default
    /// receipt, and the key's own holds come on top. With no `blocked_for`, its block stays as it is.
    pub(crate) fn set_level(&self, check: &Check, level: Level, blocked_for: Option<Nanos>) {
        self.with_time(check, |keys, request| keys.set_level(request, level, blocked_for));
    }

    /// Moves the key up the rule's `block_for`, unless it is blocked. Returns the time left of its block.
    pub(crate) fn strike(&self, check: &Check) -> Nanos {
        self.with_time(check, |keys, request| keys.strike(request))
    }

    /// For a store whose keys are not acquired, which is what sweeps otherwise. It takes a few milliseconds at most.
    pub(crate) fn sweep_while_due(&self) {
        let (shards, now) = (&self.shards, self.shards.clock.now());
        let due = (0..256).take_while(|_| shards.list.get().is_some() && shards.is_sweep_due(now));
        due.for_each(|_| self.sweep(now));
    }

    /// Forgets what the key has used, and lifts its block. False if there was neither.
    pub(crate) fn reset(&self, check: &Check) -> bool {
        self.with_time(check, |keys, request| keys.reset(request))
    }

    /// Charges what the key's final count lacks of the check's cost. False if the key is new and there is no room for it.
    pub(crate) fn raise_used(&self, check: &Check) -> bool {
        self.with_time(check, |keys, request| keys.raise_used(request))
    }

    /// False if the key is new and there is no room for it.
    pub(crate) fn block(&self, check: &Check, time: Nanos) -> bool {
        self.with_time(check, |keys, request| keys.block(request, time))
    }

    /// Lifts the key's block, and forgets its strikes. False if it was not blocked.
    pub(crate) fn unblock(&self, check: &Check) -> bool {
        self.with_time(check, |keys, request| keys.unblock(request))
    }

    /// Hands free slots to the key's waiters if its block has ended. Returns the time left of the block.
    pub(crate) fn wake_unless_blocked(&self, check: &Check) -> Nanos {
        self.with_time(check, |keys, request| keys.wake_unless_blocked(request))
    }

    /// Removes recovered keys from part of one shard. Requests call this, so no background task is needed.
    #[cold]
    fn sweep(&self, now: Nanos) {
        let Shards { list, next_sweep_at, next_to_sweep, .. } = &*self.shards;
        let Some(list) = list.get() else { return };
        next_sweep_at.store(now.saturating_add(SWEEP_INTERVAL), Relaxed);
        let next = |_| &list[next_to_sweep.fetch_add(1, Relaxed) % list.len()];
        if let Some(shard) = (0..list.len()).map(next).find_map(OnceLock::get)
            && self.read_clock(&mut *lock(&shard.keys), &shard.table).sweep(&shard.table)
        {
            next_sweep_at.store(now, Relaxed);
        }
    }

    /// Sets a locked shard's time from the clock.
    fn read_clock<'a>(
        &self,
        keys: &'a mut dyn DynShardState,
        table: &Table,
    ) -> &'a mut dyn DynShardState {
        let clock = &self.shards.clock;
        if self.shards.follows_calendar.load(Relaxed) {
            keys.advance_to_date(table, clock.now(), clock.calendar_now());
        } else {
            keys.advance_to(clock.now());
        }
        keys
    }

    /// Runs `work` on the key's shard, after locking it and setting its time.
    fn with_time<R>(
        &self,
        check: &Check,
        work: impl FnOnce(&mut dyn DynShardState, &KeyRequest) -> R,
    ) -> R {
        self.with_lock(check, |keys, request| work(self.read_clock(keys, request.table), request))
    }

    #[inline(always)]
    fn with_lock<R>(
        &self,
        check: &Check,
        work: impl FnOnce(&mut dyn DynShardState, &KeyRequest) -> R,
    ) -> R {
        let new_list = || (0..self.shards.count).map(|_| OnceLock::new()).collect();
        let hash = seeded_hash(check.key);
        let cell = shard_for(self.shards.list.get_or_init(new_list), hash);
        let Shard { table, keys } = &**cell.get().unwrap_or_else(|| {
            let plans = lock(&self.shards.newest_plans);
            let (is_fair, stats) = (self.rule.fair_by.is_some(), Arc::clone(&self.shards.stats));
            cell.get_or_init(|| new_shard(Arc::clone(&plans), is_fair, stats))
        });
        if check.plan.numbers.anchor.is_some() && !self.shards.follows_calendar.load(Relaxed) {
            self.shards.follows_calendar.store(true, Relaxed);
        }
        let (key, clock) = (Fingerprint::new(hash), &self.shards.clock);
        work(&mut *lock(keys), &KeyRequest { table, key, check, rule: &self.rule, clock })
    }
}

/// A fingerprint is seeded already. Anyone can compute a digest, and so could aim keys at one slot.
#[inline(always)]
fn seeded_hash(key: KeyId) -> u64 {
    u64::try_from(key).unwrap_or_else(|_| fingerprint_of_digest(key))
}

#[inline(never)]
fn fingerprint_of_digest(digest: KeyId) -> u64 {
    KeyWriter::fingerprint(Prefixes::WHOLE, |writer| digest.write_key(writer)).0 as u64
}

fn shard_for<T>(list: &[T], hash: u64) -> &T {
    &list[hash as usize & (list.len() - 1)]
}
