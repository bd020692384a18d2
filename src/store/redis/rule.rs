//! One rule's counts in Redis, and its stand-in for when Redis is out of reach.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::RedisStore;
use super::call::{Call, Operation, Reply, Source, Target};
use super::link::{Link, Pending};
use super::local::Local;
use crate::algorithm::bucket::Bucket;
use crate::algorithm::window::{Shape, Window};
use crate::algorithm::{Algorithm, Level};
use crate::store::{Answer, Ask, Ending, Memory, Outlook, Reason, Receipt, Settings, UNKNOWN_WAIT};
use crate::time::Nanos;
use crate::{Clock, Error, OnStoreError, intern};

/// Each decision rewrites the whole value, at 16 bytes an entry.
const LARGEST_LOG: u64 = 10_000;

pub(crate) struct Rule {
    pub(super) link: Arc<Link>,
    pub(super) settings: Settings,
    /// Its keys' names, up to the digest.
    pub(super) stem: &'static str,
    /// When its numbers came in force.
    pub(super) since: Nanos,
    pub(super) local: Arc<Local>,
    /// Shards are used in turn. Several counters, lest keys that take turns too each keep to one shard.
    next_shard: [AtomicUsize; 16],
    fallback: Memory,
}

/// Refuses settings that only memory can honour.
pub(crate) fn check(settings: &Settings) -> Result<(), Error> {
    let plans = settings.plans.iter().filter_map(|(_, plan)| plan.as_deref());
    plans.chain([&settings.algorithm]).try_for_each(|algorithm| match algorithm {
        Algorithm::Bucket(bucket) if bucket.initial < bucket.burst => Err(Error::about("initial", "`initial` works only in memory: remove it, or make the rule `local`")),
        Algorithm::Window(Window { count, shape: Shape::Log, .. }) if *count > LARGEST_LOG => {
            Err(Error::about("rate", format!("`rate` has a count of {count}, expected at most {LARGEST_LOG} for a sliding log in Redis")))
        }
        _ => Ok(()),
    })
}

impl Rule {
    pub(crate) fn new(
        store: &RedisStore,
        settings: &Settings,
        clock: &Clock,
        previous: Option<&Self>,
    ) -> Arc<Self> {
        let link = Arc::clone(store.link());
        let share_of = |whole: &Settings| {
            let share = |algorithm: Algorithm| algorithm.share(link.config.instances);
            let plans = whole
                .plans
                .iter()
                .map(|(name, plan)| {
                    (name.clone(), plan.as_deref().map(|plan| Arc::new(share(*plan))))
                })
                .collect();
            Settings { algorithm: share(whole.algorithm), plans, ..whole.clone() }
        };
        let fallback = match previous {
            Some(old) => old.fallback.carry_over(&share_of(&old.settings), &share_of(settings)),
            None => Memory::new(&share_of(settings), clock.clone()),
        };
        Arc::new(Self {
            stem: intern::text(&format!(
                "{}{}:{}:",
                link.config.prefix,
                settings.name,
                settings.algorithm.name()
            )),
            since: link.clock.now(),
            local: previous.map(|old| Arc::clone(&old.local)).unwrap_or_default(),
            next_shard: Default::default(),
            settings: settings.clone(),
            fallback,
            link,
        })
    }

    pub(crate) fn fallback(&self) -> &Memory {
        &self.fallback
    }

    /// In a cluster each key has its own slot, and a prefetching rule mostly needs no call at all.
    pub(crate) fn travels_in_rows(&self) -> bool {
        !self.link.is_cluster() && self.settings.prefetch == 0
    }

    pub(super) fn is_leased(&self) -> bool {
        matches!(self.settings.algorithm, Algorithm::Concurrency(_))
    }

    /// The shards' bursts add up to the whole, and so do their rates.
    pub(super) fn numbers_of_shard(&self, plan: Option<&Algorithm>, shard: u8) -> Algorithm {
        let whole = *plan.unwrap_or(&self.settings.algorithm);
        match (whole, self.shards(plan)) {
            (Algorithm::Bucket(Bucket { count, period, burst, .. }), shards @ 2..) => {
                let shards = u64::from(shards);
                let burst = burst / shards + u64::from(u64::from(shard) < burst % shards);
                Algorithm::Bucket(Bucket::new(count, period.saturating_mul(shards), burst, false))
            }
            _ => whole,
        }
    }

    /// A small plan uses fewer, so that each holds a token.
    fn shards(&self, plan: Option<&Algorithm>) -> u8 {
        plan.map_or(u64::MAX, Algorithm::capacity).clamp(1, self.settings.shards.into()) as u8
    }

    /// A call with one gate.
    fn call(self: &Arc<Self>, operation: Operation, ask: &Ask, shard: u8, id: u64) -> Box<Call> {
        let mut call = Call::new(operation, self.link.clock.now());
        call.row.push(Target { rule: Arc::clone(self), ask: ask.clone(), shard, id });
        call
    }

    fn ask_row<'a>(
        &self,
        operation: Operation,
        asks: impl Iterator<Item = (&'a Arc<Self>, &'a Ask)>,
    ) -> Pending {
        let moves_on = usize::from(matches!(operation, Operation::Take));
        let mut call = Call::new(operation, self.link.clock.now());
        for (rule, ask) in asks {
            let next_shard = &rule.next_shard[ask.key as usize % 16];
            let shard = match rule.shards(ask.plan.as_deref()) {
                1 => 0,
                shards => (next_shard.fetch_add(moves_on, Relaxed) % usize::from(shards)) as u8,
            };
            let id = if ask.patience > 0 || rule.is_leased() { rule.link.new_id() } else { 0 };
            call.row.push(Target { rule: Arc::clone(rule), ask: ask.clone(), shard, id });
        }
        self.link.ask(call)
    }

    /// Takes a request through consecutive gates, this rule's first, in one atomic call.
    pub(crate) fn take<'a>(&self, asks: impl Iterator<Item = (&'a Arc<Self>, &'a Ask)>) -> Pending {
        self.ask_row(Operation::Take, asks)
    }

    pub(crate) fn peek<'a>(&self, asks: impl Iterator<Item = (&'a Arc<Self>, &'a Ask)>) -> Pending {
        self.ask_row(Operation::Peek, asks)
    }

    pub(crate) fn take_prefetched(&self, ask: &Ask) -> Option<Answer> {
        let remaining = (self.settings.prefetch > 0).then(|| self.local.spend_ahead(ask))??;
        Some(Answer::Pass(
            Receipt { source: Source::Redis { shard: 0, previous_turn: 0 }, ..Receipt::default() },
            Level::of(remaining),
        ))
    }

    pub(crate) fn end(self: &Arc<Self>, ask: &Ask, receipt: Receipt, ending: Ending) {
        match (receipt.source, ending) {
            (Source::Nowhere, _) => {}
            (Source::Memory, _) => self.fallback.end(&self.for_fallback(ask), receipt, ending),
            (Source::Redis { shard, .. }, Ending::Settle(actual)) => {
                self.tell(Operation::Settle(receipt, actual), ask, shard, 0)
            }
            (Source::Redis { shard, .. }, _) => {
                let next =
                    (receipt.id != 0).then(|| self.local.leave(ask.key, receipt.id)).flatten();
                if !self.is_leased() {
                    self.link.refusals.forget_all();
                }
                self.tell(Operation::GiveBack(receipt), ask, shard, receipt.id);
                next.into_iter().for_each(|waiter| self.tell(Operation::Renew, ask, shard, waiter));
            }
        }
    }

    /// Sends without waiting for the reply. During an outage it is lost: tokens then stay spent, and
    /// leases run out.
    pub(super) fn tell(self: &Arc<Self>, operation: Operation, ask: &Ask, shard: u8, id: u64) {
        self.link.send(self.call(operation, ask, shard, id));
    }

    async fn ask_each_shard(
        self: &Arc<Self>,
        operation: Operation,
        ask: &Ask,
    ) -> Result<Vec<Outlook>, Error> {
        let ask_shard = |shard| self.link.ask(self.call(operation, ask, shard, 0));
        let mut all = Vec::new();
        for pending in (0..self.shards(ask.plan.as_deref())).map(ask_shard).collect::<Vec<_>>() {
            match pending.await {
                Reply::Outlooks(outlooks) => all.extend_from_slice(&outlooks),
                Reply::Unreachable(error) => return Err(error),
                Reply::Answers(_) => {}
            }
        }
        Ok(all)
    }

    pub(crate) async fn look_up(self: &Arc<Self>, ask: &Ask) -> Result<Outlook, Error> {
        let shards = self.ask_each_shard(Operation::Peek, ask).await?;
        let remaining =
            shards.iter().fold(0, |all: u64, shard| all.saturating_add(shard.level.remaining));
        let soonest = shards
            .into_iter()
            .min_by_key(|shard| shard.wait)
            .unwrap_or(Outlook::clear(Level::default()));
        Ok(Outlook { level: Level { remaining, ..soonest.level }, ..soonest })
    }

    pub(crate) async fn reset(self: &Arc<Self>, ask: &Ask) -> Result<(), Error> {
        self.fallback.reset(&self.for_fallback(ask));
        let reset = self.ask_each_shard(Operation::Reset, ask).await;
        self.link.refusals.forget_all();
        reset.map(drop)
    }

    pub(crate) fn take_without_redis(&self, ask: &Ask) -> Answer {
        match self.settings.on_store_error {
            OnStoreError::Local => self.fallback.take(&self.for_fallback(ask)),
            OnStoreError::Allow => Answer::Pass(
                Receipt { source: Source::Nowhere, ..Receipt::default() },
                Level::default(),
            ),
            OnStoreError::Deny => Answer::Refuse(self.peek_without_redis(ask)),
        }
    }

    pub(crate) fn peek_without_redis(&self, ask: &Ask) -> Outlook {
        match self.settings.on_store_error {
            OnStoreError::Local => self.fallback.peek(&self.for_fallback(ask)),
            OnStoreError::Allow => Outlook::clear(Level::default()),
            OnStoreError::Deny => Outlook::refused(Reason::StoreDown, UNKNOWN_WAIT),
        }
    }

    /// Anyone can compute a digest, so the table gets a seeded hash of it.
    fn for_fallback(&self, ask: &Ask) -> Ask {
        let plan = ask.plan.as_ref().map(|plan| Arc::new(plan.share(self.link.config.instances)));
        Ask { key: self.link.hasher.hash_one(ask.key).into(), plan, ..*ask }
    }
}
