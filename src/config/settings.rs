use std::collections::BTreeSet;
use std::sync::Arc;

use super::limit::Limit;
use super::plan::{Plan, PlanKind};
use super::plan_table::{PlanChoice, PlanTable};
use crate::rule_name::RuleName;
use crate::time::Nanos;

pub(crate) const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// Bounds a key's queue where the rule sets no `max_queue`.
pub(crate) const MAX_WAITERS_PER_KEY: usize = 100_000;

/// What a rule does while Redis is out of reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// Counts in memory, against this instance's share of the limit.
    #[default]
    Local,
    /// Passes everything.
    Allow,
    /// Refuses everything with 503. A ceiling that must never be passed needs this.
    Deny,
}

/// The part of a checked rule that the engine and the stores need. It reads nothing from a request.
#[derive(Clone, Debug)]
#[cfg_attr(
    not(any(feature = "redis", feature = "cli")),
    expect(dead_code, reason = "policies name Redis settings with or without it")
)]
pub(crate) struct RuleSettings {
    pub name: RuleName,
    /// What the key is made of. Counts outlive a reload only if this stays.
    pub key: String,
    /// The policy's: how many leading bits of an IPv6 address make one key.
    pub ipv6_prefix: u8,
    pub limit: Limit,
    pub plans: Arc<PlanTable>,
    /// `None` if the rule does not wait.
    pub max_wait: Option<Nanos>,
    pub max_queue: usize,
    pub max_cost: u64,
    pub max_keys: usize,
    pub settles: bool,
    /// If present, a response with any other status is settled at 0.
    pub count_statuses: Option<BTreeSet<u16>>,
    pub shadow: bool,
    pub local: bool,
    pub prefetch: u64,
    pub shards: u8,
    pub on_store_error: OnStoreError,
}

impl RuleSettings {
    pub(crate) fn counts_the_same_as(&self, other: &Self) -> bool {
        self.key == other.key && self.plans.own().name == other.plans.own().name
    }

    pub(crate) fn counts_status(&self, status: u16) -> bool {
        self.count_statuses.as_ref().is_none_or(|counted| counted.contains(&status))
    }

    /// Whether `cost` can ever pass under this plan.
    #[inline]
    pub(crate) fn fits(&self, cost: u64, plan: PlanChoice) -> bool {
        cost <= self.max_cost && self.plans.own().fits(cost, self.plans.numbers(plan).capacity)
    }

    /// The numbers for a request with this plan, or with none. `None` if it is unlimited.
    pub(crate) fn choose(&self, plan: Option<&Plan>) -> Option<PlanChoice> {
        let Some(plan) = plan else { return Some(PlanChoice::OWN) };
        if let PlanKind::Named(name) = &plan.kind {
            return self.plans.named(name.as_bytes());
        }
        // A plan that does not suit the rule gets the rule's own numbers.
        let own = *self.plans.own();
        let limit = self.limit.under(plan).unwrap_or(Some(own))?;
        Some(if limit == own { PlanChoice::OWN } else { PlanChoice::Custom(limit.numbers()) })
    }

    #[cfg(feature = "redis")]
    pub(crate) fn is_shareable(&self) -> bool {
        !self.local && self.plans.own().has_quota
    }
}
