//! One rule's counts in Redis, and its stand-in for when Redis is out of reach.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::RedisStore;
use super::call::{Call, Operation, Reply, Target};
use super::link::{Link, Pending};
use super::local::Local;
use crate::algorithm::bucket::Bucket;
use crate::algorithm::checked::{CheckedLimit, Params};
use crate::algorithm::interface::Level;
use crate::algorithm::window::{Shape, Window};
use crate::clock::{CachedTime, Clock};
use crate::config::plan_table::PlanChoice;
use crate::config::settings::{OnStoreError, RuleSettings};
use crate::error::Error;
use crate::reason::Reason;
use crate::store::check::{Check, Decision, Ending, Receipt, Source, Status};
use crate::store::memory::counts::MemoryStore;
use crate::time::{Nanos, UNKNOWN_WAIT};

/// Each decision rewrites the whole value, at 16 bytes an entry.
const MAX_LOG: u64 = 10_000;

pub(crate) struct RedisRule {
    pub(super) link: Arc<Link>,
    pub(super) settings: RuleSettings,
    /// Its keys' names, up to the digest.
    pub(super) stem: Arc<str>,
    /// When its numbers came in force.
    pub(super) since: Nanos,
    pub(super) local: Arc<Local>,
    /// Shards are used in turn. Several counters, lest keys that take turns too each keep to one shard.
    next_shard: [AtomicUsize; 16],
    fallback: MemoryStore,
}

impl RedisRule {
    /// Refuses settings that only memory can honour.
    pub(crate) fn check(settings: &RuleSettings) -> Result<(), Error> {
        settings.plans.limits.iter().try_for_each(|limit| match &limit.params {
        Params::Bucket(bucket) if bucket.initial < bucket.burst => Err(Error::about("initial", "`initial` works only in memory: remove it, or make the rule `local`")),
        Params::Window(Window { count, shape: Shape::Log, .. }) if *count > MAX_LOG => {
            Err(Error::about("rate", format!("`rate` has a count of {count}, expected at most {MAX_LOG} for a sliding log in Redis")))
        }
        _ => Ok(()),
    })
    }

    pub(crate) fn new(
        store: &RedisStore,
        settings: &RuleSettings,
        clock: &Clock,
        previous: Option<&Self>,
    ) -> Arc<Self> {
        let link = Arc::clone(store.link());
        let share = RuleSettings {
            plans: Arc::new(settings.plans.share(link.config.instances)),
            ..settings.clone()
        };
        let fallback = match previous {
            Some(old) => old.fallback.carry_over(&share),
            None => MemoryStore::new(&share, clock.clone()),
        };
        Arc::new(Self {
            stem: format!("{}{}:{}:", link.config.prefix, settings.name, settings.plans.own().name)
                .into(),
            since: link.clock.now(),
            local: previous.map(|old| Arc::clone(&old.local)).unwrap_or_default(),
            next_shard: Default::default(),
            settings: settings.clone(),
            fallback,
            link,
        })
    }

    pub(crate) fn fallback(&self) -> &MemoryStore {
        &self.fallback
    }

    /// In a cluster each key has its own slot, and a prefetching rule mostly needs no call at all.
    pub(crate) fn travels_in_rows(&self) -> bool {
        !self.link.is_cluster() && self.settings.prefetch == 0
    }

    pub(super) fn is_leased(&self) -> bool {
        self.settings.plans.own().held_until.is_some()
    }

    /// The shards' bursts add up to the whole, and so do their rates.
    pub(super) fn numbers_of_shard(&self, plan: PlanChoice, shard: u8) -> CheckedLimit {
        let whole = self.settings.plans.get(plan);
        match (whole.params, self.shards(plan)) {
            (Params::Bucket(Bucket { count, period, burst, .. }), shards @ 2..) => {
                let shards = u64::from(shards);
                let burst = burst / shards + u64::from(u64::from(shard) < burst % shards);
                Bucket::new(count, period.saturating_mul(shards), burst, false).into()
            }
            _ => whole,
        }
    }

    /// A small plan uses fewer, so that each holds a token.
    fn shards(&self, plan: PlanChoice) -> u8 {
        self.settings.plans.numbers(plan).capacity.clamp(1, self.settings.shards.into()) as u8
    }

    /// A call with one gate.
    fn call(
        self: &Arc<Self>,
        operation: Operation,
        check: &Check,
        shard: u8,
        id: u64,
    ) -> Box<Call> {
        let mut call = Call::new(operation, self.link.clock.now());
        call.row.push(Target { rule: Arc::clone(self), check: *check, shard, id });
        call
    }

    fn ask_row<'a>(
        &self,
        operation: Operation,
        checks: impl Iterator<Item = (&'a Arc<Self>, &'a Check)>,
    ) -> Pending {
        let moves_on = usize::from(matches!(operation, Operation::Take));
        let mut call = Call::new(operation, self.link.clock.now());
        for (rule, check) in checks {
            let next_shard = &rule.next_shard[check.key as usize % 16];
            let shard = match rule.shards(check.plan) {
                1 => 0,
                shards => (next_shard.fetch_add(moves_on, Relaxed) % usize::from(shards)) as u8,
            };
            let id = if check.max_wait > 0 || rule.is_leased() { rule.link.new_id() } else { 0 };
            call.row.push(Target { rule: Arc::clone(rule), check: *check, shard, id });
        }
        self.link.ask(call)
    }

    /// Takes a request through consecutive gates, this rule's first, in one atomic call.
    pub(crate) fn take<'a>(
        &self,
        checks: impl Iterator<Item = (&'a Arc<Self>, &'a Check)>,
    ) -> Pending {
        self.ask_row(Operation::Take, checks)
    }

    pub(crate) fn peek<'a>(
        &self,
        checks: impl Iterator<Item = (&'a Arc<Self>, &'a Check)>,
    ) -> Pending {
        self.ask_row(Operation::Peek, checks)
    }

    pub(crate) fn take_prefetched(&self, check: &Check) -> Option<Decision> {
        let remaining = (self.settings.prefetch > 0).then(|| self.local.spend_ahead(check))??;
        Some(Decision::Pass(
            Receipt { source: Source::Redis { shard: 0, previous_turn: 0 }, ..Receipt::default() },
            Level::of(remaining),
        ))
    }

    pub(crate) fn end(self: &Arc<Self>, check: &Check, receipt: Receipt, ending: Ending) {
        match (receipt.source, ending) {
            (Source::Nowhere, _) => {}
            (Source::Memory, _) => self.fallback.end(&self.for_fallback(check), receipt, ending),
            (Source::Redis { shard, .. }, Ending::Settle(actual)) => {
                self.tell(Operation::Settle(receipt, actual), check, shard as u8, 0)
            }
            (Source::Redis { shard, .. }, _) => {
                let shard = shard as u8;
                let next =
                    (receipt.id != 0).then(|| self.local.leave(check.key, receipt.id)).flatten();
                if !self.is_leased() {
                    self.link.refusals.forget_all();
                }
                self.tell(Operation::GiveBack(receipt), check, shard, receipt.id);
                next.into_iter()
                    .for_each(|waiter| self.tell(Operation::Renew, check, shard, waiter));
            }
        }
    }

    /// Sends without waiting for the reply. During an outage it is lost: tokens then stay spent, and
    /// leases run out.
    pub(super) fn tell(self: &Arc<Self>, operation: Operation, check: &Check, shard: u8, id: u64) {
        self.link.send(self.call(operation, check, shard, id));
    }

    async fn ask_each_shard(
        self: &Arc<Self>,
        operation: Operation,
        check: &Check,
    ) -> Result<Vec<Status>, Error> {
        let ask_shard = |shard| self.link.ask(self.call(operation, check, shard, 0));
        let mut all = Vec::new();
        for pending in (0..self.shards(check.plan)).map(ask_shard).collect::<Vec<_>>() {
            match pending.await {
                Reply::Statuses(statuses) => all.extend_from_slice(&statuses),
                Reply::Unreachable(error) => return Err(error),
                Reply::Answers(_) => {}
            }
        }
        Ok(all)
    }

    pub(crate) async fn look_up(self: &Arc<Self>, check: &Check) -> Result<Status, Error> {
        let shards = self.ask_each_shard(Operation::Peek, check).await?;
        let remaining =
            shards.iter().fold(0, |all: u64, shard| all.saturating_add(shard.level.remaining));
        let soonest = shards
            .into_iter()
            .min_by_key(|shard| shard.wait)
            .unwrap_or(Status::clear(Level::default()));
        Ok(Status { level: Level { remaining, ..soonest.level }, ..soonest })
    }

    pub(crate) async fn reset(self: &Arc<Self>, check: &Check) -> Result<(), Error> {
        self.fallback.reset(&self.for_fallback(check));
        let reset = self.ask_each_shard(Operation::Reset, check).await;
        self.link.refusals.forget_all();
        reset.map(drop)
    }

    pub(crate) fn take_without_redis(&self, check: &Check) -> Decision {
        match self.settings.on_store_error {
            OnStoreError::Local => self.fallback.acquire(
                &self.for_fallback(check),
                &mut CachedTime::default(),
                |decision| decision,
            ),
            OnStoreError::Allow => Decision::Pass(
                Receipt { source: Source::Nowhere, ..Receipt::default() },
                Level::default(),
            ),
            OnStoreError::Deny => Decision::Refuse(self.peek_without_redis(check)),
        }
    }

    pub(crate) fn peek_without_redis(&self, check: &Check) -> Status {
        match self.settings.on_store_error {
            OnStoreError::Local => self.fallback.peek(&self.for_fallback(check)),
            OnStoreError::Allow => Status::clear(Level::default()),
            OnStoreError::Deny => Status::refused(Reason::StoreDown, UNKNOWN_WAIT),
        }
    }

    /// Anyone can compute a digest, so the table gets a seeded hash of it.
    fn for_fallback(&self, check: &Check) -> Check {
        let mut plan = check.plan;
        if let PlanChoice::Custom(numbers) = &mut plan {
            *numbers =
                self.settings.plans.get(check.plan).share(self.link.config.instances).numbers();
        }
        Check { key: self.link.hasher.hash_one(check.key).into(), plan, ..*check }
    }
}
