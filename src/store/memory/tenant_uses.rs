//! What each tenant has lately taken from a token bucket with `fair_by`. Nobody waits here.

use foldhash::HashMap;

use super::queue::{LockedKey, Queue};
use crate::algorithm::Algorithm;
use crate::algorithm::fair_bucket::{FairBucket, RecentUse};
use crate::store::check::{Check, Decision, Receipt};
use crate::time::Nanos;

/// Tenants are forgotten a generation at a time: one that passes moves to the young generation, and
/// when that has lasted long enough it becomes the old one.
#[derive(Default)]
pub(super) struct TenantUses {
    young: HashMap<u64, RecentUse>,
    old: HashMap<u64, RecentUse>,
    young_since: Nanos,
    /// The first requests of all unknown tenants count as one tenant's. Otherwise each key of a
    /// flood would count as a light user.
    strangers: RecentUse,
}

impl TenantUses {
    fn known(&self, bucket: &FairBucket, tenant: u64, now: Nanos) -> Option<RecentUse> {
        let recent = self.young.get(&tenant).or_else(|| self.old.get(&tenant));
        recent.copied().filter(|recent| bucket.remembers(*recent, now))
    }
}

impl Queue for TenantUses {
    fn wait_time<A: Algorithm>(&mut self, key: &LockedKey<A>, check: &Check) -> Nanos {
        let (bucket, tenant) = (FairBucket::of(key.limit), check.tenant.unwrap_or(0));
        let recent = self.known(&bucket, tenant, key.now).unwrap_or(self.strangers);
        let full_in = key.algorithm.level(key.state, key.now).whole_in;
        bucket
            .wait(recent, check.plan.weight, check.cost, key.now, full_in)
            .max(key.turn(check.cost) - key.now)
    }

    fn pass<A: Algorithm>(&mut self, key: &mut LockedKey<A>, check: &Check, _id: u64) -> Receipt {
        let (bucket, tenant, now) = (FairBucket::of(key.limit), check.tenant.unwrap_or(0), key.now);
        let known = self.known(&bucket, tenant, now);
        let full_in = key.algorithm.level(key.state, now).whole_in;
        if known.is_none() {
            self.strangers = bucket.after_taking(self.strangers, now, check.cost, full_in).shared();
        }
        // Near the cap, generations turn as soon as the young one has caught up with the old.
        let is_crowded = key.stats.has_many_tenants() && self.young.len() >= self.old.len();
        if is_crowded || now.saturating_sub(self.young_since) >= bucket.memory() {
            (self.old, self.young_since) = (std::mem::take(&mut self.young), now);
        }
        self.old.remove(&tenant);
        self.young.insert(
            tenant,
            bucket.after_taking(known.unwrap_or_default(), now, check.cost, full_in),
        );
        Receipt::new(key.take(now, check.cost), 0)
    }

    fn admits(&self, _now: Nanos, _wait: Nanos, _check: &Check, _max_queue: usize) -> bool {
        false
    }

    fn join<A: Algorithm>(
        &mut self,
        _: &mut LockedKey<A>,
        _: &Check,
        _: u64,
        _: usize,
    ) -> Decision {
        unreachable!("it admits no waiter")
    }

    fn give_back<A: Algorithm>(&mut self, key: &mut LockedKey<'_, A>, receipt: Receipt, cost: u64) {
        key.refund(receipt.booking, cost);
    }

    fn reset<A: Algorithm>(&mut self, key: &mut LockedKey<'_, A>) {
        *key.state = A::State::default();
    }

    fn tenants(&self) -> usize {
        self.young.len() + self.old.len()
    }

    fn is_empty(&self) -> bool {
        self.tenants() == 0
    }

    fn has_waiters(&self, _now: Nanos) -> bool {
        false
    }
}
