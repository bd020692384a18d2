//! Which settings combine with `fair_by`, and what a plan means under it.

use super::limit::Family;
use super::plan::{Plan, PlanKind};
use super::plan_table::CheckedPlan;
use super::rule::Rule;
use crate::algorithm::Properties;
use crate::error::{Error, ensure, require};

const MAX_WEIGHT: u32 = 1_000_000;

impl Rule {
    pub(super) fn check_fairness(&self, limit: &Properties) -> Result<(), Error> {
        let Some(tenant) = &self.fair_by else { return Ok(()) };
        let why = "needs a key that tells tenants apart within the rule's `key`, which is often \"global\"";
        let is_the_key = tenant.to_string() == self.key.to_string() && !tenant.is_closure();
        ensure(!tenant.is_global() && !is_the_key, "fair_by", why)?;
        let why = "does not go with a manual `key`: a limiter is given one key at each call, so make that the tenant";
        ensure(!self.key.is_manual(), "fair_by", why)?;
        let why = "is manual, so a call brings only the tenant: the rule's key must be global";
        ensure(!tenant.is_manual() || self.key.is_global(), "fair_by", why)?;
        let why = "does not go with `fair_by`: it would block all tenants";
        ensure(self.block_for.is_none(), "block_for", why)?;
        if limit.has_slots() {
            let why =
                "shares slots by the order of their queue, so it needs `max_wait` or `max_queue`";
            return ensure(self.waits(), "fair_by", why);
        }
        let is_plain_bucket = self.limit.is(Family::TokenBucket) && !limit.takes_any_cost;
        ensure(is_plain_bucket, "fair_by", "needs `concurrency`, or a plain token bucket")?;
        let why = "on a token bucket does not go with `max_wait` or `max_queue`";
        ensure(!self.waits(), "fair_by", why)?;
        let is_exact = !self.has_holds() && self.prefetch.is_none() && self.shards.is_none();
        let why = "does not go with `settle`, `count_statuses`, `prefetch` or `shards`";
        ensure(is_exact, "fair_by", why)?;
        let why = "has a `priority`, which needs slots: a token bucket takes only weights";
        ensure(self.plans.iter().all(|(_, plan)| plan.priority.is_none()), "plans", why)
    }
}

impl Plan {
    pub(super) fn has_share(&self) -> bool {
        self.weight.is_some() || self.priority.is_some()
    }

    /// Fails if the plan sets a rate, slots or a burst: tenants share one limit, and cannot change it.
    pub(super) fn check_is_share(&self) -> Result<(), Error> {
        let has_numbers = matches!(self.kind, PlanKind::Rate(_) | PlanKind::Concurrency(_))
            || self.burst.is_some();
        let why = "takes plans with a `weight` or a `priority`, and no numbers";
        ensure(!has_numbers, "fair_by", why)
    }

    /// `base` with this plan's weight and priority, where it has them.
    pub(super) fn apply_share(&self, base: CheckedPlan) -> Result<CheckedPlan, Error> {
        let weight = self.weight.unwrap_or(base.weight);
        require((1..=MAX_WEIGHT).contains(&weight), "weight", weight, "1 to 1000000")?;
        Ok(CheckedPlan { weight, priority: self.priority.unwrap_or(base.priority), ..base })
    }
}
