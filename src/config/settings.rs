use std::sync::Arc;

use super::limit::Limit;
use super::plan::{Plan, PlanKind};
use crate::algorithm::Algorithm;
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

/// A checked rule, less everything that concerns HTTP.
#[derive(Clone, Debug)]
#[cfg_attr(
    not(any(feature = "redis", feature = "cli")),
    expect(dead_code, reason = "policies name Redis settings with or without it")
)]
pub(crate) struct RuleSettings {
    pub name: &'static str,
    /// What the key is made of. Counts outlive a reload only if this stays.
    pub key: String,
    pub limit: Limit,
    pub algorithm: Algorithm,
    /// `None` is unlimited.
    pub plans: Vec<(String, Option<Arc<Algorithm>>)>,
    /// `None` if the rule does not wait.
    pub max_wait: Option<Nanos>,
    pub max_queue: usize,
    pub max_cost: u64,
    pub max_keys: usize,
    pub settles: bool,
    pub shadow: bool,
    pub local: bool,
    pub prefetch: u64,
    pub shards: u8,
    pub on_store_error: OnStoreError,
}

impl RuleSettings {
    pub(crate) fn counts_the_same_as(&self, other: &Self) -> bool {
        self.key == other.key && self.algorithm.name() == other.algorithm.name()
    }

    /// What a request with this plan is judged by: `None` if unlimited, `Some(None)` if the rule's own numbers.
    #[inline]
    pub(crate) fn numbers_for(&self, plan: Option<&Plan>) -> Option<Option<Arc<Algorithm>>> {
        let Some(plan) = plan else { return Some(None) };
        let chosen = match &plan.kind {
            PlanKind::Named(name) => self.plan(name).cloned(),
            _ => self.limit.under(plan).ok().map(|numbers| numbers.map(Arc::new)),
        };
        chosen.map_or(Some(None), |numbers| {
            numbers.map(|numbers| (*numbers != self.algorithm).then_some(numbers))
        })
    }

    pub(crate) fn plan(&self, name: &str) -> Option<&Option<Arc<Algorithm>>> {
        self.plans.iter().find(|(plan, _)| plan == name).map(|(_, algorithm)| algorithm)
    }

    #[cfg(feature = "redis")]
    pub(crate) fn is_shareable(&self) -> bool {
        !self.local && !matches!(self.algorithm, Algorithm::Breaker(_) | Algorithm::Shed(_))
    }
}
