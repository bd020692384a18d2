//! One rule's counts in Redis, as the engine sees them.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::background;
use super::call::{Call, Calls, Operation, Reply, Target};
use super::fallback::Fallback;
use super::keyspace::Keyspace;
use super::link::Link;
use super::store::RedisStore;
use crate::algorithm::checked::Params;
use crate::algorithm::interface::Level;
use crate::algorithm::window::{Shape, Window};
use crate::clock::Clock;
use crate::config::checked_rule::CheckedRule;
use crate::config::key_writer::KeyId;
use crate::error::Error;
use crate::store::check::{Check, Decision, Ending, Receipt, Source, Status};
use crate::time::{Nanos, scale_up};

/// Each request that passes rewrites the whole value, at 16 bytes an entry.
const MAX_LOG: u64 = 10_000;
/// How often waiters for slots are polled for, since another instance's release cannot call them.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct RedisRule {
    link: Arc<Link>,
    keyspace: Arc<Keyspace>,
    upkeep: Once,
}

impl RedisRule {
    /// Refuses settings that only memory can honour.
    pub(crate) fn check(rule: &CheckedRule) -> Result<(), Error> {
        for limit in &rule.plans.limits {
            match limit.params {
                Params::Bucket(bucket) if bucket.initial < bucket.burst => {
                    let problem =
                        "`initial` works only in memory: remove it, or make the rule `local`";
                    return Err(Error::about("initial", problem));
                }
                Params::Window(Window { count, shape: Shape::Log, .. }) if count > MAX_LOG => {
                    let expected = format!("expected at most {MAX_LOG} for a sliding log in Redis");
                    return Err(Error::about(
                        "rate",
                        format!("`rate` has a count of {count}, {expected}"),
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn new(
        store: &RedisStore,
        rule: &Arc<CheckedRule>,
        clock: &Clock,
        previous: Option<&Self>,
    ) -> Arc<Self> {
        let link = Arc::clone(store.link());
        let keyspace = Keyspace::new(
            Arc::clone(&link.context),
            rule,
            clock,
            previous.map(|old| &*old.keyspace),
        );
        Arc::new(Self { link, keyspace: Arc::new(keyspace), upkeep: Once::new() })
    }

    pub(crate) fn fallback(&self) -> &Fallback {
        &self.keyspace.fallback
    }

    /// Whether it can be in the call that begins with `first`. A prefetching rule mostly needs no call at all.
    pub(crate) fn travels_with(&self, first: &Self) -> bool {
        Arc::ptr_eq(&self.link, &first.link)
            && !self.link.context.has_one_key_per_script.load(Relaxed)
            && self.keyspace.rule.prefetch == 0
    }

    /// Takes a request through consecutive rules, this one first, in one atomic call.
    pub(crate) fn take<'a>(
        &self,
        row: impl Iterator<Item = (&'a Arc<Self>, &'a Check)>,
    ) -> Pending {
        let mut call = Call::empty(Operation::Take);
        for (rule, check) in row {
            let keyspace = &rule.keyspace;
            let target = Target::new(keyspace, check, keyspace.pick_shard(check, true), 0);
            if target.can_stay() || keyspace.rule.prefetch > 0 || keyspace.rule.has_holds {
                let start = || {
                    background::spawn(keep_up(
                        Arc::downgrade(rule),
                        Arc::clone(&keyspace.needs_upkeep),
                    ))
                };
                rule.upkeep.call_once(start);
            }
            call.row.push(target);
        }
        let now = self.link.context.clock.now();
        let recall = |target: &Target| {
            target.keyspace.refusals.recall(target.check.key, || call.row_hash(), now)
        };
        let Some(statuses) = call.row.iter().find_map(recall) else { return self.ask(call) };
        let (caller, reply) = oneshot::channel();
        _ = caller.send(Reply::Statuses(statuses));
        Pending { reply, link: Arc::clone(&self.link) }
    }

    pub(crate) fn peek<'a>(
        &self,
        row: impl Iterator<Item = (&'a Arc<Self>, &'a Check)>,
    ) -> Pending {
        let mut call = Call::empty(Operation::Peek);
        call.row.extend(row.map(|(rule, check)| {
            Target::new(&rule.keyspace, check, rule.keyspace.pick_shard(check, false), 0)
        }));
        self.ask(call)
    }

    fn ask(&self, mut call: Box<Call>) -> Pending {
        let (caller, reply) = oneshot::channel();
        call.caller = Some(caller);
        self.link.send(call);
        Pending { reply, link: Arc::clone(&self.link) }
    }

    pub(crate) fn take_prefetched(&self, check: &Check) -> Option<Decision> {
        if self.keyspace.rule.prefetch == 0 {
            return None;
        }
        let remaining = self.keyspace.local.with(check.key, |key| {
            key.prefetched.tokens =
                key.prefetched.tokens.checked_sub(check.cost).filter(|_| check.cost > 0)?;
            Some(key.prefetched.tokens.saturating_add(key.prefetched.remaining_in_redis))
        })?;
        let source = Source::Redis { shard: 0, hold_entry: 0, hold_lease: 0, previous_turn: 0 };
        let limit = check.plan.numbers;
        let used = limit.capacity.saturating_sub(remaining);
        let level = Level {
            remaining,
            used,
            held: 0,
            grows_in: 0,
            whole_in: scale_up(used, limit.period, limit.count),
        };
        Some(Decision::Pass(Receipt { source, ..Receipt::default() }, level))
    }

    /// Sends what is owed without waiting for the reply.
    pub(crate) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        let keyspace = &self.keyspace;
        match (receipt.source, ending) {
            (Source::Nowhere, _) => {}
            (Source::Memory, _) => keyspace.fallback.end(check, receipt, ending),
            (Source::Redis { .. }, Ending::Settle(actual)) => {
                self.link.send(Call::settlement(keyspace, check, receipt, actual));
            }
            (Source::Redis { .. }, _) => {
                let mut calls = Calls::new();
                Call::give_back(keyspace, check, receipt, &mut calls);
                calls.into_iter().for_each(|call| self.link.send(call));
            }
        }
    }

    /// Sends all prefetched tokens back.
    pub(crate) fn return_prefetched(&self) {
        self.return_tokens(self.keyspace.local.take_prefetched());
    }

    fn return_tokens(&self, unspent: Vec<(KeyId, u64)>) {
        for (key, cost) in unspent {
            let target =
                Target::new(&self.keyspace, &Check::plain(&self.keyspace.rule, key, cost), 0, 0);
            self.link.send(Call::new(Operation::Settle(Receipt::default(), 0), target));
        }
    }

    pub(crate) async fn look_up(&self, check: &Check) -> Result<Status, Error> {
        let mut shards = Vec::new();
        for reply in
            self.ask_shards(self.keyspace.shards(check.plan), Operation::Peek, check).await?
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

    /// False if there was nothing to forget.
    pub(crate) async fn reset(&self, check: &Check) -> Result<bool, Error> {
        self.keyspace.fallback.reset(check);
        let replies = self.ask_shards(self.keyspace.rule.shards, Operation::Reset, check).await?;
        Ok(replies.iter().any(|reply| matches!(reply, Reply::Done(true))))
    }

    /// The fallback has the block even if Redis cannot be reached.
    pub(crate) async fn block(&self, check: &Check, time: Nanos) -> Result<(), Error> {
        self.keyspace.fallback.block(check, time, true);
        let blocking = self.ask_shards(self.keyspace.rule.shards, Operation::Block(time), check);
        let result = blocking.await.map(drop);
        let tokens =
            self.keyspace.local.with(check.key, |key| std::mem::take(&mut key.prefetched.tokens));
        if tokens > 0 {
            self.return_tokens(vec![(check.key, tokens)]);
        }
        result
    }

    async fn ask_shards(
        &self,
        shards: u8,
        operation: Operation,
        check: &Check,
    ) -> Result<Vec<Reply>, Error> {
        let ask =
            |shard| self.ask(Call::new(operation, Target::new(&self.keyspace, check, shard, 0)));
        let mut replies = Vec::new();
        for pending in (0..shards).map(ask).collect::<Vec<_>>() {
            match pending.await {
                Reply::Unreachable(error) => return Err(error),
                Reply::Overloaded => {
                    return Err(Error::new("too many calls are waiting for Redis"));
                }
                reply => replies.push(reply),
            }
        }
        Ok(replies)
    }
}

impl Drop for RedisRule {
    /// Wakes the upkeep, which then ends.
    fn drop(&mut self) {
        self.keyspace.needs_upkeep.notify_one();
    }
}

/// Renews a rule's leases, polls for its waiters and returns its unspent tokens, while it has any.
async fn keep_up(rule: Weak<RedisRule>, needs_upkeep: Arc<Notify>) {
    loop {
        needs_upkeep.notified().await;
        let Some(rule) = rule.upgrade() else { return };
        let mut has_keys_left = true;
        // Every lease and hold keeps its rule alive. If nothing does, the keys left are a later policy's.
        while has_keys_left && (Arc::strong_count(&rule) > 1 || rule.keyspace.rule.prefetch > 0) {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            let (keyspace, context) = (&rule.keyspace, &rule.link.context);
            let upkeep = keyspace.local.upkeep(context.clock.now(), context.next_renewal());
            upkeep
                .renewals
                .into_iter()
                .for_each(|lease| rule.link.send(Call::renewal(keyspace, lease)));
            for (key, lease) in upkeep.hold_renewals {
                rule.link.send(Call::renewal_of_holds(keyspace, key, lease));
            }
            rule.return_tokens(upkeep.unspent_tokens);
            has_keys_left = upkeep.has_keys_left;
        }
    }
}

/// A reply on its way. If it is dropped, what has been granted goes back.
pub(crate) struct Pending {
    reply: oneshot::Receiver<Reply>,
    link: Arc<Link>,
}

impl Future for Pending {
    type Output = Reply;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reply> {
        let lost = |_| Reply::Unreachable(Error::new("the call was dropped on its way to Redis"));
        Pin::new(&mut self.reply).poll(cx).map(|reply| reply.unwrap_or_else(lost))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.reply.close();
        if let Ok(Reply::Decisions(call)) = self.reply.try_recv() {
            let mut calls = Calls::new();
            call.undo(&mut calls);
            calls.into_iter().for_each(|call| self.link.send(call));
        }
    }
}
