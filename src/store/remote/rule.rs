//! One rule's counts in a shared store, as the engine sees them.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use super::call::{Call, Calls, Operation, Reply, Target};
use super::keyspace::Keyspace;
use super::outage::fallback;
use super::outage::owed::Block;
use super::settings::Settings;
use super::store::RemoteStore;
use super::writes;
use crate::algorithm::{Level, Params};
use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::error::Error;
use crate::store::check::{Check, Confirmation, Decision, Ending, Receipt, Source, Status};
use crate::store::memory::stats::TableStats;
use crate::time::{Nanos, scale_up};

pub(crate) struct RemoteRule {
    store: Arc<RemoteStore>,
    keyspace: Arc<Keyspace>,
}

impl RemoteRule {
    /// Refuses settings that only memory can honour.
    pub(crate) fn check(
        store: &RemoteStore,
        rule: &CheckedRule,
        clock: &Clock,
    ) -> Result<(), Error> {
        let Settings { name, clock: own_clock, .. } = &store.context.settings;
        if clock.is_manual() && !own_clock.is_manual() {
            let fix = "test with the memory store, or make the rule `local`";
            return Err(Error::new(format!("a `ManualClock` cannot move {name}'s clock: {fix}")));
        }
        for limit in &rule.plans.limits {
            if matches!(limit.params, Params::Bucket(bucket) if bucket.initial < bucket.burst) {
                let problem = "`initial` works only in memory: remove it, or make the rule `local`";
                return Err(Error::about("initial", problem));
            }
            CheckedRule::check_shared_log(limit)?;
        }
        Ok(())
    }

    pub(crate) fn new(store: &Arc<RemoteStore>, rule: &Arc<CheckedRule>) -> Self {
        Self { keyspace: store.open(rule), store: Arc::clone(store) }
    }

    /// Whether it can be in the call that begins with `first`. A prefetching rule mostly needs no call at all.
    pub(crate) fn travels_with(&self, first: &Self) -> bool {
        Arc::ptr_eq(&self.store, &first.store)
            && !self.store.context.has_one_key_per_batch.load(Relaxed)
            && self.keyspace.rule.prefetch == 0
    }

    /// Takes a request through consecutive rules, this one first, in one atomic call.
    pub(crate) fn take<'a>(
        &self,
        rules: impl Iterator<Item = (&'a Self, &'a Check)>,
    ) -> PendingReply<'_> {
        let call = Self::call(Operation::Take, rules);
        let now = self.store.context.now();
        let recall = |target: &Target| {
            target.keyspace.refusals.recall(target.check.key, || call.hash_of_targets(), now)
        };
        match call.targets.iter().find_map(recall) {
            Some(statuses) => self.answered(Reply::Statuses(statuses)),
            None => self.ask(call),
        }
    }

    pub(crate) fn peek<'a>(
        &self,
        rules: impl Iterator<Item = (&'a Self, &'a Check)>,
    ) -> PendingReply<'_> {
        self.ask(Self::call(Operation::Peek, rules))
    }

    fn call<'a>(
        operation: Operation,
        rules: impl Iterator<Item = (&'a Self, &'a Check)>,
    ) -> Box<Call> {
        let (is_take, mut call) = (matches!(operation, Operation::Take), Call::empty(operation));
        call.targets.reserve_exact(rules.size_hint().1.unwrap_or(0));
        for (Self { keyspace, .. }, check) in rules {
            call.targets.push(Target::new(keyspace, check, keyspace.pick_shard(check, is_take)));
        }
        call
    }

    /// What an outage has left at the call's keys is sent first, so that the answer includes it.
    fn ask(&self, mut call: Box<Call>) -> PendingReply<'_> {
        for Target { keyspace, check, shard, .. } in &call.targets {
            let has_unreported_slots = keyspace.has_slots
                && keyspace.local.with(check.key, |key| key.slots.has_unreported_change());
            if has_unreported_slots || keyspace.owed.has_any() {
                if let Some(error) = self.store.queue_for(keyspace, check.key, *shard).outage() {
                    return self.answered(Reply::Unreachable(error));
                }
                if has_unreported_slots {
                    self.store.report_slots(keyspace, check);
                }
                self.store.send_all(writes::owed(keyspace, check.key));
            }
        }
        let (caller, reply) = oneshot::channel();
        call.caller = Some(caller);
        self.store.send(call);
        PendingReply { reply, store: &self.store }
    }

    fn answered(&self, answer: Reply) -> PendingReply<'_> {
        let (caller, reply) = oneshot::channel();
        _ = caller.send(answer);
        PendingReply { reply, store: &self.store }
    }

    /// Decides by `on_store_error`. The store `is_answering` if only our own queue was too long.
    pub(crate) fn fall_back(&self, check: &Check, is_answering: bool) -> Decision {
        fallback::decide(&self.keyspace, check, is_answering)
    }

    /// How the key stood when the store last told, for the answer to a request that another rule refuses.
    pub(crate) fn estimate(&self, check: &Check) -> Status {
        let mut status = self.keyspace.cache.status(check);
        if self.keyspace.has_slots {
            status.level.used = self.keyspace.local.with(check.key, |key| key.slots.held());
            status.level.remaining = status.level.remaining.saturating_sub(status.level.used);
        }
        status
    }

    pub(crate) fn cache_stats(&self) -> &TableStats {
        self.keyspace.cache.stats()
    }

    pub(crate) fn take_prefetched(&self, check: &Check) -> Option<Decision> {
        if self.keyspace.rule.prefetch == 0 {
            return None;
        }
        let remaining = self.keyspace.local.with(check.key, |key| {
            key.prefetched.tokens =
                key.prefetched.tokens.checked_sub(check.cost).filter(|_| check.cost > 0)?;
            Some(key.prefetched.tokens.saturating_add(key.prefetched.remaining_in_store))
        })?;
        let source = Source::Remote { shard: 0, hold_entry: 0, hold_lease: 0 };
        let limit = check.plan.numbers;
        let used = limit.capacity.saturating_sub(remaining);
        let whole_in = scale_up(used, limit.period, limit.count);
        let level = Level { remaining, used, whole_in, ..Level::default() };
        Some(Decision::Pass(Receipt { source, ..Receipt::default() }, level))
    }

    /// Sends what is owed without waiting for the reply.
    pub(crate) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        let keyspace = &self.keyspace;
        match (receipt.source, ending) {
            _ if keyspace.has_slots => self.release(check, receipt, None),
            (Source::Remote { .. }, Ending::Settle(actual)) => {
                self.store.send(writes::settle(keyspace, check, receipt, actual));
            }
            (Source::Remote { .. }, _) => {
                let mut calls = Calls::new();
                writes::give_back(keyspace, check, receipt, &mut calls);
                self.store.send_all(calls);
            }
            _ => fallback::end(keyspace, check, receipt, ending),
        }
    }

    /// Frees a request's slots. `confirm` is dropped once the store has heard of that, or cannot be told.
    pub(crate) fn release(&self, check: &Check, receipt: Receipt, confirm: Option<Confirmation>) {
        let is_up = |_: &_| self.store.queue_for(&self.keyspace, check.key, 0).is_up();
        self.store.send_all(writes::release(&self.keyspace, check, receipt, confirm.filter(is_up)));
    }

    pub(crate) fn return_prefetched(&self) {
        self.store.return_prefetched(&self.keyspace, self.keyspace.local.take_prefetched());
    }

    pub(crate) async fn look_up(&self, check: &Check) -> Result<Status, Error> {
        let mut shards = Vec::new();
        for reply in
            self.ask_shards(self.keyspace.shards(check.plan), || Operation::Peek, check).await?
        {
            if let Reply::Statuses(statuses) = reply {
                shards.extend_from_slice(&statuses);
            }
        }
        shards.sort_by_key(|shard| shard.wait);
        let mut whole = shards.first().copied().unwrap_or_default();
        for Status { level, .. } in shards.iter().skip(1) {
            whole.level.remaining = whole.level.remaining.saturating_add(level.remaining);
            whole.level.used = whole.level.used.saturating_add(level.used);
            whole.level.whole_in = whole.level.whole_in.max(level.whole_in);
        }
        Ok(whole)
    }

    /// A peek at each key's first shard, all in one round trip.
    pub(crate) async fn peek_each(&self, checks: &[Check]) -> Result<Vec<Status>, Error> {
        let peek = |check| Call::new(Operation::Peek, Target::new(&self.keyspace, check, 0));
        let status =
            |reply| if let Reply::Statuses(all) = reply { all[0] } else { Status::default() };
        Ok(self.ask_all(checks.iter().map(peek)).await?.into_iter().map(status).collect())
    }

    /// False if there was nothing to forget.
    pub(crate) async fn reset(&self, check: &Check) -> Result<bool, Error> {
        let was_found = self.lift(|| Operation::Reset, check).await?;
        self.keyspace.cache.reset(check);
        Ok(was_found)
    }

    /// False if the key was not blocked.
    pub(crate) async fn unblock(&self, check: &Check) -> Result<bool, Error> {
        let was_found = self.lift(|| Operation::Unblock, check).await?;
        self.keyspace.cache.unblock(check);
        Ok(was_found)
    }

    /// Even if the store is out of reach, this drops a block that it is still owed.
    async fn lift(&self, operation: impl Fn() -> Operation, check: &Check) -> Result<bool, Error> {
        let keyspace = &self.keyspace;
        if keyspace.owed.with_known(check.key, |key| key.drop_block()) == Some(true) {
            keyspace.cache.unblock(check);
        }
        let replies = self.ask_shards(keyspace.rule.shards, operation, check).await?;
        Ok(replies.iter().any(|reply| matches!(reply, Reply::Done(true))))
    }

    /// Each shard is raised to its part.
    pub(crate) async fn raise_used(&self, check: &Check) -> Result<(), Error> {
        let shards = self.keyspace.shards(check.plan);
        let raise = |shard: u8| {
            let (whole, shards) = (check.cost, u64::from(shards));
            let cost = whole / shards + u64::from(u64::from(shard) < whole % shards);
            Call::new(
                Operation::Raise,
                Target::new(&self.keyspace, &Check { cost, ..*check }, shard),
            )
        };
        self.ask_all((0..shards).map(raise)).await?;
        // The peek brings the cache up to date, so that an outage starts from the raised count.
        _ = self.look_up(&Check { cost: 1, ..*check }).await;
        Ok(())
    }

    /// Sets the block in the key's own state, where any instance of any release meets it at once.
    pub(crate) async fn block(&self, check: &Check, time: Nanos) -> Result<(), Error> {
        self.ask_shards(self.keyspace.rule.shards, || Operation::Block(time), check).await.map(drop)
    }

    /// Like [`Self::block`]. If the store cannot be reached, the block holds on this instance and is owed.
    pub(crate) async fn pause(&self, check: &Check, time: Nanos) -> Result<(), Error> {
        let keyspace = &self.keyspace;
        let until = keyspace.context.now().saturating_add(time);
        keyspace.cache.block(check, time);
        let result = self.block(check, time).await;
        if result.is_err() {
            let block = Block { until, is_strike: false };
            keyspace.with_owed(check, |key| key.add_block(block, keyspace.pending()));
        }
        // Answers that were on their way know nothing of the block.
        keyspace.cache.block(check, until.saturating_sub(keyspace.context.now()));
        let tokens =
            keyspace.local.with(check.key, |key| std::mem::take(&mut key.prefetched.tokens));
        if tokens > 0 {
            self.store.return_prefetched(keyspace, vec![(check.key, tokens)]);
        }
        result.map_err(|error| {
            Error::new(format!("{error}. Only this instance has the block, until it can write it"))
        })
    }

    async fn ask_shards(
        &self,
        shards: u8,
        operation: impl Fn() -> Operation,
        check: &Check,
    ) -> Result<Vec<Reply>, Error> {
        let call = |shard| Call::new(operation(), Target::new(&self.keyspace, check, shard));
        self.ask_all((0..shards).map(call)).await
    }

    async fn ask_all(&self, calls: impl Iterator<Item = Box<Call>>) -> Result<Vec<Reply>, Error> {
        let mut replies = Vec::new();
        for pending in calls.map(|call| self.ask(call)).collect::<Vec<_>>() {
            replies.push(pending.await.into_result(self.store.context.settings.name)?);
        }
        Ok(replies)
    }
}

/// A reply on its way. If it is dropped, what has been granted goes back.
pub(crate) struct PendingReply<'a> {
    reply: oneshot::Receiver<Reply>,
    store: &'a RemoteStore,
}

impl Future for PendingReply<'_> {
    type Output = Reply;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reply> {
        let lost =
            |_| Reply::Unreachable(Error::new("the call was dropped on its way to the store"));
        Pin::new(&mut self.reply).poll(cx).map(|reply| reply.unwrap_or_else(lost))
    }
}

impl Drop for PendingReply<'_> {
    fn drop(&mut self) {
        self.reply.close();
        if let Ok(Reply::Decisions(call)) = self.reply.try_recv() {
            let mut calls = Calls::new();
            writes::undo(&call, &mut calls);
            self.store.send_all(calls);
        }
    }
}
