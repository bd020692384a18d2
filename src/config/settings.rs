use std::collections::BTreeSet;
use std::sync::Arc;

use super::key::Key;
use super::limit::Limit;
use super::plan::{Plan, PlanKind};
use super::plan_table::{PlanChoice, PlanTable};
use crate::algorithm::{BlockSchedule, Numbers};
use crate::error::Error;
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

/// Why a request gets a rule's own numbers, and not its plan's.
pub(crate) enum IgnoredPlan<'a> {
    Unknown(&'a [u8]),
    Unsuitable(Error),
    /// The plan has nothing for this rule, but something for one of this name. That is a mistake only
    /// if no such rule exists.
    ForOtherRule(&'a str),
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
    pub key: Key,
    pub fair_by: Option<Key>,
    /// The policy's: how many leading bits of an IPv6 address make one key.
    pub ipv6_prefix: u8,
    pub limit: Arc<Limit>,
    pub plans: Arc<PlanTable>,
    /// `None` if the rule does not wait.
    pub max_wait: Option<Nanos>,
    pub max_queue: usize,
    pub max_cost: u64,
    pub max_keys: usize,
    /// Whether a charge is a hold until its true cost is known.
    pub settles: bool,
    /// Whether the rule has `settle`, and not only `count_statuses`.
    pub is_settled_by_caller: bool,
    /// If present, a response with any other status is settled at 0.
    pub count_statuses: Option<BTreeSet<u16>>,
    pub block_for: Option<BlockSchedule>,
    pub shadow: bool,
    /// Whether it stays in memory even if the store is Redis.
    pub local: bool,
    pub prefetch: u64,
    pub shards: u8,
    pub on_store_error: OnStoreError,
}

impl RuleSettings {
    pub(crate) fn counts_the_same_as(&self, other: &Self) -> bool {
        self.key.to_string() == other.key.to_string()
            && self.plans.is_fair == other.plans.is_fair
            && self.plans.own().name == other.plans.own().name
    }

    /// Whether a limiter's caller brings the key or the tenant. Such a rule sees no requests.
    pub(crate) fn is_manual(&self) -> bool {
        self.fair_by.as_ref().unwrap_or(&self.key).is_manual()
    }

    /// Whether `cost` can ever pass under this plan.
    #[inline]
    pub(crate) fn fits(&self, cost: u64, plan: PlanChoice) -> bool {
        cost <= self.max_cost && self.plans.own().fits(cost, self.plans.numbers(plan).capacity)
    }

    /// The numbers for a request with this plan, or with none. `None` if it is unlimited.
    #[inline]
    pub(crate) fn choose(
        &self,
        plan: Option<&Plan>,
        on_ignored: impl Fn(IgnoredPlan<'_>),
    ) -> Option<PlanChoice> {
        let Some(general) = plan else { return Some(PlanChoice::OWN) };
        let made_for_this = general.made_for(&self.name);
        let plan = made_for_this.unwrap_or(general);
        if made_for_this.is_none() {
            general.rules().for_each(|name| on_ignored(IgnoredPlan::ForOtherRule(name)));
        }
        let choice = match &plan.kind {
            PlanKind::Named(name) => {
                self.with_burst(self.named_plan(name.as_bytes(), &on_ignored)?, plan, &on_ignored)
            }
            _ => self.unnamed_plan(plan, made_for_this.is_some(), &on_ignored)?,
        };
        if self.plans.is_fair && !matches!(choice, PlanChoice::Custom(_)) {
            let share = general.share_over(choice).and_then(|share| plan.share_over(share));
            return Some(
                share.map_err(|cause| on_ignored(IgnoredPlan::Unsuitable(cause))).unwrap_or(choice),
            );
        }
        Some(match plan.anchor.or(general.anchor) {
            anchor @ Some(_) if self.limit.takes_anchor() => {
                PlanChoice::Custom(Numbers { anchor, ..self.plans.numbers(choice) })
            }
            _ => choice,
        })
    }

    #[inline]
    pub(super) fn named_plan(
        &self,
        name: &[u8],
        on_ignored: impl Fn(IgnoredPlan<'_>),
    ) -> Option<PlanChoice> {
        self.plans.named(name, || on_ignored(IgnoredPlan::Unknown(name)))
    }

    /// A named plan's numbers, with the burst that the request's plan sets on top of them.
    #[inline]
    fn with_burst(
        &self,
        named: PlanChoice,
        plan: &Plan,
        on_ignored: impl Fn(IgnoredPlan<'_>),
    ) -> PlanChoice {
        let Some(burst) = plan.burst.filter(|_| !self.plans.is_fair) else { return named };
        let numbers = self.plans.numbers(named);
        match self.limit.under(&Plan::default().burst(burst), false) {
            Ok(Some(limit)) if numbers.count > 0 => {
                let capacity = burst + u64::from(limit.takes_any_cost);
                PlanChoice::Custom(Numbers { capacity, ..numbers })
            }
            Ok(_) => named,
            Err(cause) => {
                on_ignored(IgnoredPlan::Unsuitable(cause));
                named
            }
        }
    }

    fn unnamed_plan(
        &self,
        plan: &Plan,
        for_this_rule: bool,
        on_ignored: impl Fn(IgnoredPlan<'_>),
    ) -> Option<PlanChoice> {
        let own = *self.plans.own();
        if for_this_rule && plan.allows_nothing() {
            return Some(PlanChoice::Custom(Numbers { count: 0, capacity: 0, ..own.numbers() }));
        }
        if self.plans.is_fair && plan.kind != PlanKind::Unlimited {
            // One plan may have numbers for other rules, and a weight for this one.
            if let (Err(cause), false) = (plan.check_is_share(), plan.has_share()) {
                on_ignored(IgnoredPlan::Unsuitable(cause));
            }
            return Some(PlanChoice::OWN);
        }
        let limit = self.limit.under(plan, for_this_rule).unwrap_or_else(|cause| {
            on_ignored(IgnoredPlan::Unsuitable(cause));
            Some(own)
        })?;
        Some(if limit == own { PlanChoice::OWN } else { PlanChoice::Custom(limit.numbers()) })
    }

    #[cfg(feature = "redis")]
    pub(crate) fn is_shareable(&self) -> bool {
        !self.local
    }
}
