//! A validated rule, in the form that the engine, the stores and the `sluice` command all share.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrayvec::ArrayString;
use ipnet::IpNet;

use super::client_ip::Prefixes;
use super::cost::{Cost, PlanSource};
use super::host::HostPattern;
use super::key::{Key, OnMissingKey};
use super::limit::Limit;
use super::plan_table::{CheckedPlan, PlanTable};
use super::request::Callback;
use super::route::Route;
use super::rule::OnStoreError;
use crate::algorithm::{BlockSchedule, CheckedLimit};
use crate::error::Error;
use crate::time::{DAY, Nanos};

/// In a shared store, each request that passes rewrites its key's whole log, at 16 bytes an entry.
const MAX_SHARED_LOG: u64 = 10_000;

/// Events and refusals outlive their rule. They copy its name, which neither allocates nor touches a
/// reference count that all threads share.
pub(crate) type RuleName = ArrayString<64>;

/// A [`Rule`](crate::Rule) with its text parsed and its defaults filled in. It holds no counts.
#[derive(Clone)]
pub(crate) struct CheckedRule {
    pub name: RuleName,
    pub key: Key,
    /// The index of the policy's first rule with the same key, if several have it. The key is then read once.
    pub key_cache_id: Option<usize>,
    pub fair_by: Option<Key>,
    /// The policy sets these for all its rules.
    pub prefixes: Prefixes,
    /// The policy's, so that a ban of such an address is an error.
    pub exempt_ips: Arc<[IpNet]>,
    pub routes: Box<[Route]>,
    pub except: Box<[Route]>,
    pub hosts: Box<[HostPattern]>,
    /// The closures of `when` and `unless`, each with the result that lets the rule apply.
    pub conditions: Box<[(Callback<bool>, bool)]>,
    pub on_missing_key: Option<OnMissingKey>,
    /// The rule's own limit. Its plans differ from it only in their numbers.
    pub limit: CheckedLimit,
    /// The limit before checking. It is kept to check the plans that come with requests.
    pub limit_as_written: Limit,
    /// The plan of a request that has none.
    pub own_plan: CheckedPlan,
    pub plan_source: Option<PlanSource>,
    pub plans: Arc<PlanTable>,
    pub cost: Cost,
    /// Whether the cost is the body's length, which the quota headers announce.
    pub counts_bytes: bool,
    pub default_cost: u64,
    pub max_cost: u64,
    /// `None` if the rule does not wait.
    pub max_wait: Option<Nanos>,
    pub max_queue: usize,
    pub max_keys: usize,
    /// Whether a charge is a hold until its true cost is known: under `settle` or `count_statuses`.
    pub has_holds: bool,
    /// Whether the rule has `settle`, and not only `count_statuses`.
    pub is_settled_by_caller: bool,
    /// If present, a response with any other status is settled at 0.
    pub count_statuses: Option<BTreeSet<u16>>,
    pub block_for: Option<BlockSchedule>,
    pub shadow: bool,
    pub show_key: bool,
    /// Whether the counts stay in memory even if the store is a shared one.
    pub local: bool,
    /// Whether a layer keeps its counts in a shared store. It is set as the rule comes in force.
    pub is_shared: bool,
    pub prefetch: u64,
    pub shards: u8,
    pub on_store_error: OnStoreError,
}

impl CheckedRule {
    /// Refuses a sliding log that is too long for a shared store.
    pub(crate) fn check_shared_log(limit: &CheckedLimit) -> Result<(), Error> {
        if limit.is_log() && limit.count > MAX_SHARED_LOG {
            let expected =
                format!("expected at most {MAX_SHARED_LOG} for a sliding log in a shared store");
            let message = format!("`rate` has a count of {}, {expected}", limit.count);
            return Err(Error::about("rate", message));
        }
        Ok(())
    }

    /// Whether it has a long quota, which a restart must not forget unless the user has chosen that.
    pub(crate) fn needs_chosen_store(&self) -> bool {
        !self.local && self.plans.limits.iter().any(|limit| limit.period > DAY)
    }

    /// Whether a reload from this rule to `new` keeps the counts.
    pub(crate) fn counts_the_same_as(&self, new: &Self) -> bool {
        self.key.to_string() == new.key.to_string()
            && self.fair_by.is_some() == new.fair_by.is_some()
            && self.limit.name == new.limit.name
    }

    /// Whether a limiter's caller brings the key or the tenant. Such a rule sees no requests.
    pub(crate) fn is_manual(&self) -> bool {
        self.fair_by.as_ref().unwrap_or(&self.key).is_manual()
    }

    /// Whether an admitted request has something left to do here: to settle, report or release.
    #[inline]
    pub(crate) fn outlasts_admission(&self) -> bool {
        self.has_holds || self.limit.held_until.is_some()
    }

    #[inline]
    pub(crate) fn has_shared_slots(&self) -> bool {
        self.is_shared && self.limit.has_slots()
    }

    /// Whether a charge of this `cost` is a hold.
    #[inline]
    pub(crate) fn is_hold(&self, cost: u64) -> bool {
        self.has_holds && cost > 0
    }

    /// Whether `cost` can ever pass under `plan`.
    #[inline]
    pub(crate) fn fits(&self, cost: u64, plan: &CheckedPlan) -> bool {
        let capacity = plan.numbers.capacity;
        cost <= self.max_cost && capacity > 0 && (cost <= capacity || self.limit.takes_any_cost)
    }
}
