//! A shared store as its rules see it, and the one task that looks after them all.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::backend::Backend;
use super::blocks::client::Client;
use super::blocks::shared::SharedBlocks;
use super::blocks::task;
use super::call::{Call, Operation, Reply, Target};
use super::context::StoreContext;
use super::keyspace::Keyspace;
use super::queue::Queue;
use super::{background, writes};
use crate::config::rule_check::MAX_SHARDS;
use crate::config::{CheckedRule, Key, KeyId, Limit, Rate, Rule, RuleName};
use crate::error::Error;
use crate::monitor::snapshot::StoreSnapshot;
use crate::monitor::timings::{Distribution, Timings};
use crate::store::check::Check;
use crate::sync::lock;

/// How often waiters for slots are polled for, since another instance's release cannot call them.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct RemoteStore {
    pub(super) context: Arc<StoreContext>,
    backend: Arc<dyn Backend>,
    /// Each rule's newest keyspace, by its stem and whether it has `fair_by`. Rules that share their
    /// counts in the store, in any layer and under any policy, so also share their state here.
    keyspaces: Mutex<HashMap<(String, bool), Arc<Keyspace>>>,
    heartbeat: Arc<Keyspace>,
    /// Started by the first layer or limiter.
    blocks: OnceLock<Arc<SharedBlocks>>,
}

impl RemoteStore {
    pub(crate) fn new(context: Arc<StoreContext>, backend: Arc<dyn Backend>) -> Arc<Self> {
        let rule = Rule::new("instances", Key::global(), Limit::concurrency(u32::MAX.into()));
        let rule = Arc::new(rule.checked().expect("the heartbeat's rule is valid"));
        let name = format!("{}instances", context.settings.prefix);
        let mut heartbeat = Keyspace::new(Arc::clone(&context), &rule, &name, None);
        // Others see it lapse only at their own next heartbeat, which must still be within a lease.
        heartbeat.lease -= context.settings.heartbeat_interval() * 11 / 10;
        let (keyspaces, heartbeat) = (Mutex::default(), Arc::new(heartbeat));
        Arc::new(Self { context, backend, keyspaces, heartbeat, blocks: OnceLock::new() })
    }

    pub(super) fn open(self: &Arc<Self>, rule: &Arc<CheckedRule>) -> Arc<Keyspace> {
        if self.context.settings.is_instance && !self.context.has_joined.swap(true, Relaxed) {
            self.send(self.heartbeat(true));
            background::spawn(keep_up(Arc::downgrade(self), Arc::clone(&self.context)));
        }
        let stem = self.stem(rule);
        let (mut keyspaces, id) = (lock(&self.keyspaces), (stem, rule.fair_by.is_some()));
        let previous = keyspaces.get(&id).map(Arc::as_ref);
        let keyspace = Arc::new(Keyspace::new(Arc::clone(&self.context), rule, &id.0, previous));
        keyspaces.insert(id, Arc::clone(&keyspace));
        keyspace
    }

    fn stem(&self, rule: &CheckedRule) -> String {
        format!("{}{}:{}:", self.context.settings.prefix, rule.name, rule.limit.name)
    }

    pub(crate) fn blocks(self: &Arc<Self>) -> &SharedBlocks {
        self.blocks.get_or_init(|| {
            let client = Client::new(&self.context, &self.backend, &self.heartbeat.rule);
            let (shared, store) = (SharedBlocks::new(client), Arc::downgrade(self));
            let on_lift = move |rule: RuleName, keys: Vec<KeyId>, was_revived| {
                let Some(store) = store.upgrade() else { return };
                store.forget_blocks(&rule, &keys);
                // A store that has gone back in time has the ban's copies again too.
                if was_revived {
                    background::spawn(async move {
                        store.unblock_under_any_algorithm(&rule, &keys).await
                    });
                }
            };
            background::spawn(task::run(Arc::clone(&shared), on_lift));
            shared
        })
    }

    /// The cache may have met the copy of a ban in its key's state, and would uphold that in an outage.
    fn forget_blocks(&self, rule: &str, keys: &[KeyId]) {
        for keyspace in lock(&self.keyspaces).values().filter(|it| it.rule.name == *rule) {
            keys.iter()
                .for_each(|key| keyspace.cache.unblock(&Check::plain(&keyspace.rule, *key, 1)));
        }
    }

    /// Lifts the keys' blocks under every algorithm and shard that the rule may have had. Otherwise the copy of a ban
    /// would come back with a reload to the algorithm that it was set under.
    pub(crate) async fn unblock_under_any_algorithm(
        &self,
        rule: &str,
        keys: &[KeyId],
    ) -> Result<(), Error> {
        if keys.is_empty() {
            return Ok(());
        }
        // An unblock leaves the key's numbers as they are, so these rules only tell the keys' names.
        let (rate, named) =
            (Rate::per_second(MAX_SHARDS), |limit| Rule::new(rule, Key::manual(), limit));
        let mut calls = Vec::new();
        for rule in [
            named(Limit::token_bucket(rate)),
            named(Limit::token_bucket(rate)).shards(MAX_SHARDS as u8),
            named(Limit::token_bucket(rate).warm_up(Duration::from_secs(1))),
            named(Limit::leaky_bucket(rate)),
            named(Limit::fixed_window(rate)),
            named(Limit::sliding_window(rate)),
            named(Limit::sliding_log(rate)),
            named(Limit::concurrency(1)),
        ] {
            let rule = Arc::new(rule.checked()?);
            let keyspace =
                Arc::new(Keyspace::new(Arc::clone(&self.context), &rule, &self.stem(&rule), None));
            for check in keys.iter().map(|key| Check::plain(&rule, *key, 1)) {
                let call =
                    |shard| Call::new(Operation::Unblock, Target::new(&keyspace, &check, shard));
                calls.extend((0..rule.shards).map(|shard| self.ask(call(shard))));
            }
        }
        for reply in calls {
            reply.await?;
        }
        Ok(())
    }

    /// Sends the call at once.
    fn ask(&self, mut call: Box<Call>) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let ((caller, reply), name) = (oneshot::channel(), self.context.settings.name);
        call.caller = Some(caller);
        self.send(call);
        async move { reply.await.unwrap_or(Reply::Overloaded).into_result(name) }
    }

    pub(super) fn queue_for(&self, keyspace: &Keyspace, key: KeyId, shard: u8) -> Arc<Queue> {
        self.backend.queue_for(&keyspace.key_name(key, shard))
    }

    pub(super) fn send(&self, call: Box<Call>) {
        self.backend.queue_for(&call.first_key_name()).push(call);
    }

    pub(super) fn send_all(&self, calls: impl IntoIterator<Item = Box<Call>>) {
        calls.into_iter().for_each(|call| self.send(call));
    }

    /// Sends a report of the key's slots, unless one is queued.
    pub(super) fn report_slots(&self, keyspace: &Arc<Keyspace>, check: &Check) {
        if keyspace.local.with(check.key, |key| key.slots.begin_report()) {
            self.send(Call::report_of_slots(keyspace, check));
        }
    }

    pub(super) fn return_prefetched(&self, keyspace: &Arc<Keyspace>, unspent: Vec<(KeyId, u64)>) {
        let call = |(key, tokens)| writes::return_prefetched(keyspace, key, tokens);
        self.send_all(unspent.into_iter().map(call));
    }

    fn heartbeat(&self, is_alive: bool) -> Box<Call> {
        let check = Check::plain(&self.heartbeat.rule, 0, 1);
        Call::new(Operation::Heartbeat(is_alive), Target::new(&self.heartbeat, &check, 0))
    }

    /// Joins the fleet and leaves it again, which proves that the store can be read and written.
    pub(crate) async fn ping(&self) -> Result<(), Error> {
        for is_alive in [true, false] {
            self.ask(self.heartbeat(is_alive)).await?;
        }
        Ok(())
    }

    /// Whether any instance is sending heartbeats under this prefix.
    #[cfg(feature = "cli")]
    pub(crate) async fn has_instances(&self) -> Result<bool, Error> {
        let target = Target::new(&self.heartbeat, &Check::plain(&self.heartbeat.rule, 0, 1), 0);
        let reply = self.ask(Call::new(Operation::Peek, target)).await?;
        Ok(matches!(reply, Reply::Statuses(statuses) if statuses[0].level.used > 0))
    }

    pub(crate) async fn flush(&self) -> Result<(), Error> {
        let settings = &self.context.settings;
        let limit = settings.connect_timeout() + Duration::from_nanos(settings.patience());
        let is_down = || self.backend.queues().iter().any(|queue| queue.is_down());
        self.context.pending.flush(limit, is_down).await
    }

    pub(crate) fn snapshot(&self) -> StoreSnapshot {
        let (context, queues) = (&self.context, self.backend.queues());
        StoreSnapshot {
            down: queues.iter().any(|queue| queue.is_down()),
            instances: context.fleet.instances(),
            errors: context.errors.load(Relaxed),
            round_trips: Timings(Distribution::of([&context.round_trips])),
            backlog: queues.iter().map(|queue| queue.backlog()).sum(),
            overloaded: context.overloaded.load(Relaxed),
            owed: context.pending.pending(),
            given_up: context.pending.given_up(),
        }
    }

    /// Also forgets those that no policy or request uses, and that have nothing left to write.
    fn keyspaces(&self) -> Vec<Arc<Keyspace>> {
        let mut keyspaces = lock(&self.keyspaces);
        keyspaces.retain(|_, keyspace| {
            let is_used = Arc::strong_count(keyspace) > 1 || Arc::strong_count(&keyspace.local) > 1;
            is_used || !keyspace.local.is_empty() || keyspace.owed.has_any()
        });
        keyspaces.values().cloned().collect()
    }

    /// One round for one rule. True if it has anything left for the next.
    fn keep_up(&self, keyspace: &Arc<Keyspace>) -> bool {
        let now = self.context.now();
        let is_ready = |key| self.queue_for(keyspace, key, 0).is_ready();
        let upkeep = keyspace.local.upkeep(now, self.context.next_renewal());
        // A renewal must not wait for a short queue, or a lasting load would let the lease lapse.
        let is_up = |check: &&Check| self.queue_for(keyspace, check.key, 0).is_up();
        let reports = upkeep.reports.iter().filter(is_up).chain(&upkeep.polls);
        reports.for_each(|check| self.report_slots(keyspace, check));
        let renewals = upkeep.hold_renewals.into_iter();
        self.send_all(renewals.map(|(key, lease)| writes::renew_holds(keyspace, key, lease)));
        self.return_prefetched(keyspace, upkeep.unspent_tokens);
        if keyspace.owed.has_any() {
            let keys = keyspace.owed.upkeep(now).into_iter().filter(|key| is_ready(*key));
            keys.for_each(|key| self.send_all(writes::owed(keyspace, key)));
        }
        !keyspace.local.is_empty() || keyspace.owed.has_any()
    }
}

impl Drop for RemoteStore {
    /// Sends what is left. The drivers end once they have nothing more.
    fn drop(&mut self) {
        for keyspace in self.keyspaces() {
            self.return_prefetched(&keyspace, keyspace.local.take_prefetched());
            let keys = keyspace.owed.all_keys().into_iter();
            keys.for_each(|key| self.send_all(writes::owed(&keyspace, key)));
        }
        if self.context.has_joined.load(Relaxed) {
            self.send(self.heartbeat(false));
        }
    }
}

/// Sends the heartbeat, and looks after the rules for as long as any has work.
async fn keep_up(store: Weak<RemoteStore>, context: Arc<StoreContext>) {
    let interval = Duration::from_nanos(context.settings.heartbeat_interval());
    let (mut next_heartbeat, mut has_work) = (Instant::now() + interval, false);
    loop {
        if has_work || timeout_at(next_heartbeat, context.needs_upkeep.notified()).await.is_ok() {
            sleep(UPKEEP_INTERVAL).await;
        }
        let Some(store) = store.upgrade() else { return };
        let is_heartbeat_due = Instant::now() >= next_heartbeat;
        if is_heartbeat_due {
            next_heartbeat = Instant::now() + interval;
            store.send(store.heartbeat(true));
        }
        has_work = false;
        for keyspace in store.keyspaces() {
            has_work |= store.keep_up(&keyspace);
            if is_heartbeat_due {
                keyspace.cache.sweep();
                keyspace.share.sweep();
            }
        }
    }
}
