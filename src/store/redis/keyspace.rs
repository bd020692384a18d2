//! One rule's keys in Redis under one policy: their names, their numbers, and what is known of them here.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Notify;

use super::context::StoreContext;
use super::fallback::Fallback;
use super::local::keys::LocalKeys;
use super::refusals::Refusals;
use crate::algorithm::bucket::Bucket;
use crate::algorithm::checked::{CheckedLimit, Params};
use crate::algorithm::window::{Shape, Window};
use crate::algorithm::{Level, Numbers};
use crate::clock::Clock;
use crate::config::checked_rule::CheckedRule;
use crate::config::plan_table::CheckedPlan;
use crate::store::check::{Check, Receipt, Source};
use crate::time::{Nanos, scale_down};

/// A log that can have more entries than this is read in parts.
const SHORT_LOG: u64 = 64;
/// How many entries of a list take Redis about as long as one decision.
const LOG_ENTRIES_PER_DECISION: u64 = 100;
const LEASES_PER_DECISION: u64 = 4;

pub(super) struct Keyspace {
    pub context: Arc<StoreContext>,
    pub rule: Arc<CheckedRule>,
    /// Its keys' names, up to the digest.
    pub stem: Box<str>,
    /// When its numbers came in force.
    pub since: Nanos,
    pub local: Arc<LocalKeys>,
    /// Told when `local` has gained something that needs upkeep.
    pub needs_upkeep: Arc<Notify>,
    pub refusals: Refusals,
    pub fallback: Fallback,
    pub is_leased: bool,
    pub has_long_logs: bool,
    /// What reading and writing a key's list has lately cost Redis, in decisions.
    list_work: AtomicUsize,
    /// Shards are used in turn. Several counters, lest keys that take turns too each keep to one shard.
    next_shard: [AtomicUsize; 16],
}

impl Keyspace {
    pub(super) fn new(
        context: Arc<StoreContext>,
        rule: &Arc<CheckedRule>,
        clock: &Clock,
        previous: Option<&Self>,
    ) -> Self {
        let (config, own) = (&context.config, rule.limit);
        let is_long_log = |limit: &CheckedLimit| matches!(limit.params, Params::Window(Window { shape: Shape::Log, count, .. }) if count > SHORT_LOG);
        let keyspace = Self {
            stem: format!("{}{}:{}:", config.prefix, rule.name, own.name).into(),
            since: context.clock.now(),
            local: previous.map(|old| Arc::clone(&old.local)).unwrap_or_default(),
            needs_upkeep: Arc::default(),
            refusals: Refusals::default(),
            fallback: Fallback::new(
                rule,
                config.instances,
                clock,
                previous.map(|old| &old.fallback),
            ),
            is_leased: own.held_until.is_some(),
            has_long_logs: rule.plans.limits.iter().any(is_long_log),
            list_work: 0.into(),
            next_shard: Default::default(),
            rule: Arc::clone(rule),
            context,
        };
        // Until Redis has told otherwise, every list counts as full.
        keyspace.note_level(rule.own_plan, 0);
        keyspace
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

    /// Whether what the request takes is a hold.
    pub(super) fn is_hold(&self, check: &Check) -> bool {
        self.rule.is_hold(check.cost)
    }

    /// Stops renewing a grant's hold, which has cost `actual`. False if it is no hold.
    pub(super) fn end_hold(&self, check: &Check, receipt: Receipt, actual: u64) -> bool {
        let Source::Redis { hold_lease, .. } = receipt.source else { return false };
        if !self.is_hold(check) {
            return false;
        }
        self.local.with(check.key, |key| key.holds.remove(hold_lease));
        self.fallback.follow_settlement(check, actual);
        true
    }

    pub(super) fn list_work(&self) -> usize {
        self.list_work.load(Relaxed)
    }

    /// A key's list has at most an entry for each token or slot that is in use.
    pub(super) fn note_level(&self, plan: CheckedPlan, remaining: u64) {
        if self.is_leased || self.has_long_logs {
            let entries = plan.numbers.capacity.saturating_sub(remaining);
            let work = entries
                / if self.is_leased { LEASES_PER_DECISION } else { LOG_ENTRIES_PER_DECISION };
            self.list_work
                .store((work.min(1024) as usize).max(self.list_work() * 15 / 16), Relaxed);
        }
    }
}
