//! From a [`Rule`] to one that can run, or to the error that says why not.

use std::sync::Arc;

use super::cost::{Cost, PlanSource};
use super::key::{Key, OnMissingKey};
use super::plan_table::PlanTable;
use super::request::Callback;
use super::route::Route;
use super::rule::Rule;
use super::settings::{DEFAULT_MAX_KEYS, MAX_WAITERS_PER_KEY, RuleSettings};
use crate::algorithm::checked::CheckedLimit;
use crate::algorithm::interface::Properties;
use crate::error::{Error, ensure};
use crate::rule_name::RuleName;
use crate::time::{FOREVER, nanos};

const MAX_KEYS: usize = 1_000_000_000;
const MAX_SHARDS: u8 = 64;

/// A rule without mistakes.
pub(crate) struct CheckedRule {
    pub settings: RuleSettings,
    pub key: Key,
    pub routes: Box<[Route]>,
    pub except: Box<[Route]>,
    pub when: Option<Callback<bool>>,
    pub cost: Cost,
    pub default_cost: u64,
    pub plan: Option<PlanSource>,
    #[cfg(feature = "cli")]
    pub plan_names: Vec<String>,
    pub wants_ticket: bool,
    pub on_missing_key: Option<OnMissingKey>,
}

impl Rule {
    pub(crate) fn checked(self) -> Result<CheckedRule, Error> {
        self.check().map_err(|error| error.in_rule(&self.name))
    }

    fn check(&self) -> Result<CheckedRule, Error> {
        let name = RuleName::new(&self.name).ok_or_else(|| {
            Error::expected("name", &self.name, "1 to 64 letters, digits, `-`, `_` or `.`")
        })?;
        let limit = self.limit.checked()?;
        let parse = |setting, texts: &[String]| {
            texts.iter().map(|text| Route::parse(setting, text)).collect::<Result<Box<_>, _>>()
        };
        let routes = parse("route", &self.routes)?;
        self.key.check(&routes)?;
        self.check_manual()?;
        self.check_cost(&limit)?;
        self.check_algorithm_suits(&limit)?;
        self.check_sharing(&limit)?;
        Ok(CheckedRule {
            settings: self.settings(name, limit)?,
            key: self.key.clone(),
            routes,
            except: parse("except", &self.except)?,
            when: self.when.clone(),
            cost: self.cost.clone(),
            default_cost: self.default_cost.unwrap_or(1),
            plan: self.plan.clone(),
            wants_ticket: self.settle,
            #[cfg(feature = "cli")]
            plan_names: self.plans.iter().map(|(name, _)| name.clone()).collect(),
            on_missing_key: self.on_missing_key,
        })
    }

    fn settings(&self, name: RuleName, limit: CheckedLimit) -> Result<RuleSettings, Error> {
        let max_keys =
            self.max_keys.unwrap_or(if self.key.is_global() { 1 } else { DEFAULT_MAX_KEYS });
        if !(1..=MAX_KEYS).contains(&max_keys) {
            return Err(Error::expected("max_keys", max_keys, format_args!("1 to {MAX_KEYS}")));
        }
        self.plan.iter().try_for_each(PlanSource::check)?;
        ensure(
            self.plans.is_empty() || self.plan.is_some() || self.key.is_manual(),
            "plans",
            "needs `plan`, which says where a request's plan comes from",
        )?;
        let mut plans = PlanTable::new(limit);
        for (name, plan) in &self.plans {
            if !plans.add(name, self.limit.under(plan).map_err(|error| error.in_plan(name))?) {
                return Err(Error::about("plans", format!("`plans` has {name:?} twice")));
            }
        }
        Ok(RuleSettings {
            name,
            key: self.key.to_string(),
            limit: self.limit.clone(),
            plans: Arc::new(plans),
            count_statuses: self.count_statuses.as_ref().map(|list| list.iter().copied().collect()),
            max_wait: self.max_wait.map(nanos).or(self.max_queue.map(|_| FOREVER)),
            max_queue: self.max_queue.unwrap_or(MAX_WAITERS_PER_KEY),
            max_cost: self.max_cost.unwrap_or(u64::MAX),
            max_keys,
            settles: self.settle || self.count_statuses.is_some(),
            shadow: self.shadow,
            local: self.local,
            prefetch: self.prefetch.unwrap_or(0),
            shards: self.shards.unwrap_or(1),
            on_store_error: self.on_store_error.unwrap_or_default(),
        })
    }

    fn check_manual(&self) -> Result<(), Error> {
        let reads_requests = [
            ("route", !self.routes.is_empty()),
            ("except", !self.except.is_empty()),
            ("when", self.when.is_some()),
            ("cost", self.cost.fixed() != Some(1)),
            ("count_statuses", self.count_statuses.is_some()),
            ("plan", self.plan.is_some()),
            ("on_missing_key", self.on_missing_key.is_some()),
        ];
        forbid(
            self.key.is_manual(),
            &reads_requests,
            "does not go with a manual key: such a rule sees no requests",
        )
    }

    fn check_cost(&self, limit: &Properties) -> Result<(), Error> {
        self.cost.check()?;
        let fixed = self.cost.fixed();
        ensure(
            fixed != Some(0) || self.settle,
            "cost",
            "is 0, expected at least 1 unless it is an estimate to `settle`",
        )?;
        ensure(
            self.default_cost.is_none() || fixed.is_none(),
            "default_cost",
            "needs a `cost` that is read from the request",
        )?;
        ensure(self.default_cost != Some(0), "default_cost", "is 0, expected at least 1")?;
        let usual = fixed.or(self.default_cost).unwrap_or(1).max(1);
        match self.max_cost {
            Some(max_cost) if max_cost < usual => Err(Error::expected(
                "max_cost",
                max_cost,
                format_args!("at least the usual cost, which is {usual}"),
            )),
            None if fixed.is_none() && limit.takes_any_cost => Err(Error::about(
                "cost",
                "`cost` is read from the request and this algorithm takes any cost, so one request could lock its key for years: set `max_cost`",
            )),
            _ => Ok(()),
        }
    }

    fn check_algorithm_suits(&self, limit: &Properties) -> Result<(), Error> {
        let settling = [("settle", self.settle), ("count_statuses", self.count_statuses.is_some())];
        forbid(!limit.has_rate(), &settling, "needs a limit with a rate")?;
        let waiting =
            [("max_wait", self.max_wait.is_some()), ("max_queue", self.max_queue.is_some())];
        forbid(!limit.can_wait, &waiting, "does not go with a breaker, which refuses at once")?;
        forbid(
            !limit.has_quota,
            &[("cost", self.cost.fixed() != Some(1))],
            "does not go with shedding or a breaker, which count requests",
        )?;
        ensure(
            self.count_statuses.as_ref().is_none_or(|statuses| !statuses.is_empty()),
            "count_statuses",
            "is empty, so nothing would count",
        )?;
        match self.count_statuses.iter().flatten().find(|status| !(100..600).contains(*status)) {
            Some(status) => {
                Err(Error::expected("count_statuses", status, "HTTP statuses from 100 to 599"))
            }
            None => Ok(()),
        }
    }

    fn check_sharing(&self, limit: &Properties) -> Result<(), Error> {
        let for_redis = [
            ("prefetch", self.prefetch.is_some()),
            ("shards", self.shards.is_some()),
            ("on_store_error", self.on_store_error.is_some()),
        ];
        forbid(
            self.local || !limit.has_quota,
            &for_redis,
            "concerns Redis, and this rule is always kept in memory",
        )?;
        let is_plain = limit.refills
            && !limit.takes_any_cost
            && self.max_wait.is_none()
            && self.max_queue.is_none()
            && !self.settle
            && self.count_statuses.is_none();
        forbid(
            !is_plain,
            &for_redis[..2],
            "needs a plain token bucket that neither waits nor settles",
        )?;
        ensure(
            self.prefetch.is_none() || self.shards.is_none(),
            "shards",
            "does not go with `prefetch`",
        )?;
        let burst = limit.capacity.max(1);
        match (self.prefetch, self.shards) {
            (Some(tokens), _) if !(1..=burst).contains(&tokens) => Err(Error::expected(
                "prefetch",
                tokens,
                format_args!("1 to the burst, which is {burst}"),
            )),
            (_, Some(shards)) if !(1..=burst.min(MAX_SHARDS.into())).contains(&shards.into()) => {
                Err(Error::expected(
                    "shards",
                    shards,
                    format_args!("1 to {MAX_SHARDS}, and at most the burst, which is {burst}"),
                ))
            }
            _ => Ok(()),
        }
    }
}

fn forbid(applies: bool, settings: &[(&'static str, bool)], why: &str) -> Result<(), Error> {
    settings.iter().try_for_each(|(setting, is_set)| ensure(!(applies && *is_set), setting, why))
}
