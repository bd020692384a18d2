//! One rule's keys in a shared store under one policy: their names, their numbers, and what is known of them here.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::context::StoreContext;
use super::key_name::KeyName;
use super::local::keys::LocalKeys;
use super::outage::cache::Cache;
use super::outage::owed::{Owed, OwedKey};
use super::outage::share::Share;
use super::pending::PendingWrites;
use super::refusals::Refusals;
use crate::algorithm::{Bucket, CheckedLimit, Level, Numbers, Params};
use crate::config::{CheckedPlan, CheckedRule, KeyId, OnStoreError};
use crate::store::check::{Check, Receipt, Source};
use crate::time::{Nanos, scale_down};

/// A log that can have more entries than this is read in parts.
const SHORT_LOG: u64 = 64;
/// How many entries of a log take a server about as long as one decision.
const LOG_ENTRIES_PER_DECISION: u64 = 100;

/// `local`, `owed` and the tables of `cache` and `share` are shared with the rule's other policies.
pub(super) struct Keyspace {
    pub context: Arc<StoreContext>,
    pub rule: Arc<CheckedRule>,
    /// Its keys' names, up to the digest. The heartbeat's has no colon at the end, and is the whole name.
    pub stem: Box<str>,
    /// When its numbers came in force.
    pub since: Nanos,
    pub lease: Nanos,
    pub local: Arc<LocalKeys>,
    pub owed: Arc<Owed>,
    pub cache: Cache,
    pub share: Share,
    pub refusals: Refusals,
    pub has_slots: bool,
    pub has_long_logs: bool,
    /// What reading and writing a key's log has lately cost the server, in decisions.
    log_work: AtomicUsize,
    /// Shards are used in turn. Several counters, lest keys that take turns too each keep to one shard.
    next_shard: [AtomicUsize; 16],
}

impl Keyspace {
    pub(super) fn new(
        context: Arc<StoreContext>,
        rule: &Arc<CheckedRule>,
        stem: &str,
        previous: Option<&Self>,
    ) -> Self {
        let clock = &context.settings.clock;
        let is_long_log = |limit: &CheckedLimit| limit.is_log() && limit.count > SHORT_LOG;
        let keyspace = Self {
            stem: stem.into(),
            since: context.now(),
            lease: context.settings.lease,
            local: previous.map(|old| Arc::clone(&old.local)).unwrap_or_default(),
            owed: previous.map(|old| Arc::clone(&old.owed)).unwrap_or_default(),
            cache: Cache::new(rule, clock, previous.map(|old| &old.cache)),
            share: Share::new(rule, clock, previous.map(|old| &old.share)),
            refusals: Refusals::default(),
            has_slots: rule.limit.has_slots(),
            has_long_logs: rule.plans.limits.iter().any(is_long_log),
            log_work: 0.into(),
            next_shard: Default::default(),
            rule: Arc::clone(rule),
            context,
        };
        // Until the server has told otherwise, every log counts as full.
        keyspace.note_log_length(rule.own_plan, 0);
        keyspace
    }

    pub(super) fn key_name(&self, key: KeyId, shard: u8) -> KeyName<'_> {
        let digest = self.stem.ends_with(':').then_some(key);
        KeyName { stem: &self.stem, digest, shard: (self.rule.shards > 1).then_some(shard) }
    }

    pub(super) fn pending(&self) -> &Arc<PendingWrites> {
        &self.context.pending
    }

    /// Runs `work` on what the key is owed from an outage.
    pub(super) fn with_owed<R>(&self, check: &Check, work: impl FnOnce(&mut OwedKey) -> R) -> R {
        let result = self.owed.with(check, self.rule.max_keys, work);
        self.context.needs_upkeep.notify_one();
        result
    }

    /// This instance's share of the key's slots.
    pub(super) fn share_of_slots(&self, check: &Check) -> u64 {
        check.plan.numbers.capacity.div_ceil(self.context.fleet.instances())
    }

    /// The most slots that the server may grant this instance. Just after an outage that is still its
    /// share, since other instances have yet to report theirs.
    pub(super) fn max_held(&self, check: &Check, keeps_to_share: bool) -> u64 {
        let has_share = self.rule.on_store_error == OnStoreError::Local;
        if has_share && keeps_to_share { self.share_of_slots(check) } else { u64::MAX }
    }

    /// The shards' bursts add up to the whole, and so do their rates.
    pub(super) fn limit_of_shard(&self, plan: CheckedPlan, shard: u8) -> CheckedLimit {
        let whole = self.rule.plans.limit_under(&plan);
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
    pub(super) fn shards(&self, plan: CheckedPlan) -> u8 {
        plan.numbers.capacity.clamp(1, self.rule.shards.into()) as u8
    }

    /// The shard whose turn it is. Only a take moves the turn on.
    pub(super) fn pick_shard(&self, check: &Check, is_take: bool) -> u8 {
        let next = &self.next_shard[check.key as usize % self.next_shard.len()];
        match self.shards(check.plan) {
            1 => 0,
            shards => (next.fetch_add(is_take.into(), Relaxed) % usize::from(shards)) as u8,
        }
    }

    /// A key's level from that of one of its shards, with `unspent` tokens given back: those that
    /// are prefetched, or were taken for later requests in the same update.
    pub(super) fn whole_level(&self, plan: CheckedPlan, shard: Level, unspent: u64) -> Level {
        let (shards, mut level) = (u64::from(self.shards(plan)), shard);
        level.remaining = shard.remaining.saturating_add(unspent).saturating_mul(shards);
        level.used = shard.used.saturating_sub(unspent).saturating_mul(shards);
        level.held = shard.held.saturating_sub(unspent);
        if unspent > 0 && self.rule.limit.refills {
            let Numbers { count, period, .. } = plan.numbers;
            level.whole_in = shard.whole_in.saturating_sub(scale_down(
                unspent.saturating_mul(shards),
                period,
                count,
            ));
        }
        level
    }

    /// Stops renewing a grant's hold. False if it is no hold.
    pub(super) fn end_hold(&self, check: &Check, receipt: Receipt) -> bool {
        let Source::Remote { hold_lease, .. } = receipt.source else { return false };
        let is_hold = self.rule.is_hold(check.cost);
        if is_hold {
            self.local.with(check.key, |key| key.holds.remove(hold_lease));
        }
        is_hold
    }

    pub(super) fn log_work(&self) -> usize {
        self.log_work.load(Relaxed)
    }

    /// A log has at most an entry for each token that is in use.
    pub(super) fn note_log_length(&self, plan: CheckedPlan, remaining: u64) {
        if self.has_long_logs {
            let work = plan.numbers.capacity.saturating_sub(remaining) / LOG_ENTRIES_PER_DECISION;
            self.log_work.store((work.min(1024) as usize).max(self.log_work() * 15 / 16), Relaxed);
        }
    }
}
