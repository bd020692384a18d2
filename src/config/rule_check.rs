//! From a [`Rule`] to one that can run, or to the error that says why not.

use std::sync::Arc;
use std::time::Duration;

use super::cost::{Cost, PlanSource};
use super::host::HostPattern;
use super::key::{Key, OnMissingKey};
use super::key_writer::DEFAULT_IPV6_PREFIX;
use super::plan::Plan;
use super::plan_table::{PlanChoice, PlanTable};
use super::rate::MAX_PERIOD;
use super::request::Callback;
use super::route::Route;
use super::rule::Rule;
use super::settings::{DEFAULT_MAX_KEYS, MAX_WAITERS_PER_KEY, RuleSettings};
use crate::algorithm::{BlockSchedule, CheckedLimit, Properties};
use crate::error::{Error, ensure, require};
use crate::rule_name::RuleName;
use crate::time::{DAY, FOREVER, nanos};

const MAX_KEYS: usize = 1_000_000_000;
const MAX_BLOCK_TIMES: usize = 16;
const MAX_SHARDS: u64 = 64;

/// A rule without mistakes.
pub(crate) struct CheckedRule {
    pub settings: RuleSettings,
    pub key: Key,
    pub routes: Box<[Route]>,
    pub except: Box<[Route]>,
    pub hosts: Box<[HostPattern]>,
    /// Those of `when` and `unless`, each with what it must say for the rule to apply.
    pub conditions: Box<[(Callback<bool>, bool)]>,
    pub cost: Cost,
    pub default_cost: u64,
    pub plan: Option<PlanSource>,
    #[cfg(feature = "cli")]
    pub plan_names: Vec<String>,
    pub on_missing_key: Option<OnMissingKey>,
}

impl Rule {
    pub(crate) fn checked(self) -> Result<CheckedRule, Error> {
        self.check().map_err(|error| error.in_rule(&self.name))
    }

    fn check(&self) -> Result<CheckedRule, Error> {
        let expected = "1 to 64 letters, digits, `-`, `_` or `.`";
        let Some(name) = RuleName::new(&self.name) else {
            return Err(Error::expected("name", &self.name, expected));
        };
        let limit = self.limit.checked()?;
        let parse = |setting, texts: &[String]| {
            texts.iter().map(|text| Route::parse(setting, text)).collect::<Result<Box<_>, _>>()
        };
        let routes = parse("route", &self.routes)?;
        self.key.check("key", &routes)?;
        if let Some(tenant) = &self.fair_by {
            tenant.check("fair_by", &routes)?;
        }
        self.check_fairness(&limit)?;
        self.check_manual()?;
        self.check_cost(&limit)?;
        self.check_algorithm_suits(&limit)?;
        self.check_sharing(&limit)?;
        let when = self.when.iter().map(|condition| (condition.clone(), true));
        let unless = self.unless.iter().map(|condition| (condition.clone(), false));
        Ok(CheckedRule {
            settings: self.settings(name, limit)?,
            key: self.key.clone(),
            routes,
            except: parse("except", &self.except)?,
            hosts: self
                .hosts
                .iter()
                .map(|text| HostPattern::parse(text))
                .collect::<Result<_, _>>()?,
            conditions: when.chain(unless).collect(),
            cost: self.cost.clone(),
            default_cost: self.default_cost.unwrap_or(1),
            plan: self.plan.clone(),
            #[cfg(feature = "cli")]
            plan_names: self.plans.iter().map(|(name, _)| name.clone()).collect(),
            on_missing_key: self.on_missing_key,
        })
    }

    fn settings(&self, name: RuleName, limit: CheckedLimit) -> Result<RuleSettings, Error> {
        let default_max_keys = if self.key.is_global() { 1 } else { DEFAULT_MAX_KEYS };
        let max_keys = self.max_keys.unwrap_or(default_max_keys);
        require(
            (1..=MAX_KEYS).contains(&max_keys),
            "max_keys",
            max_keys,
            format_args!("1 to {MAX_KEYS}"),
        )?;
        if let Some(header) = self.plan.as_ref().and_then(PlanSource::header_name) {
            header.check("plan")?;
        }
        let why = "needs `plan`, which says where a request's plan comes from";
        ensure(self.plans.is_empty() || self.plan.is_some() || self.is_manual(), "plans", why)?;
        let mut plans = PlanTable::new(limit, self.fair_by.is_some());
        for (name, plan) in &self.plans {
            let choice =
                self.add_plan(&mut plans, name, plan).map_err(|error| error.in_plan(name))?;
            ensure(plans.name(name, choice), "plans", &format!("has {name:?} twice"))?;
        }
        Ok(RuleSettings {
            name,
            key: self.key.clone(),
            fair_by: self.fair_by.clone(),
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
            limit: Arc::new(self.limit.clone()),
            plans: Arc::new(plans),
            count_statuses: self.count_statuses.as_ref().map(|list| list.iter().copied().collect()),
            max_wait: self.max_wait.map(nanos).or(self.max_queue.map(|_| FOREVER)),
            max_queue: self.max_queue.unwrap_or(MAX_WAITERS_PER_KEY),
            max_cost: self.max_cost.unwrap_or(u64::MAX),
            max_keys,
            settles: self.settle || self.count_statuses.is_some(),
            is_settled_by_caller: self.settle,
            block_for: self.block_schedule(&limit)?,
            shadow: self.shadow,
            local: self.stays_in_memory(&limit),
            prefetch: self.prefetch.unwrap_or(0),
            shards: self.shards.unwrap_or(1),
            on_store_error: self.on_store_error.unwrap_or_default(),
        })
    }

    /// `None` if the plan is unlimited.
    fn add_plan(
        &self,
        table: &mut PlanTable,
        name: &str,
        plan: &Plan,
    ) -> Result<Option<PlanChoice>, Error> {
        if !table.is_fair {
            ensure(
                !plan.has_share(),
                "fair_by",
                "is missing, and a `weight` or `priority` needs it",
            )?;
            return Ok(self.limit.under_named(plan)?.map(|limit| table.list(name, limit)));
        }
        plan.check_is_share()?;
        self.limit.under_named(plan)?.map(|_| plan.share_over(PlanChoice::OWN)).transpose()
    }

    /// Redis shares neither what guards one instance, nor the order of a queue.
    fn stays_in_memory(&self, limit: &Properties) -> bool {
        self.local || !limit.has_quota || (self.fair_by.is_some() && !limit.has_rate())
    }

    fn block_schedule(&self, limit: &Properties) -> Result<Option<BlockSchedule>, Error> {
        let Some(times) = &self.block_for else {
            return ensure(self.block_memory.is_none(), "block_memory", "needs `block_for`")
                .map(|()| None);
        };
        let why = "does not go with shedding, a breaker or an adaptive limit, whose refusals are no client's fault";
        ensure(limit.has_quota, "block_for", why)?;
        let why = "would block all clients together: count by a key that tells them apart";
        ensure(!self.key.is_shared(), "block_for", why)?;
        let approximate =
            [("prefetch", self.prefetch.is_some()), ("shards", self.shards.is_some())];
        forbid(true, &approximate, "does not go with `block_for`")?;
        let why = r#"needs 1 to 16 times, such as "15min" or ["1min", "10min", "1h"]"#;
        ensure((1..=MAX_BLOCK_TIMES).contains(&times.len()), "block_for", why)?;
        let checked = |setting, time: Duration| {
            let expected = "a time above 0 and of at most 10 years";
            require((1..=MAX_PERIOD).contains(&nanos(time)), setting, time, expected)
                .map(|()| nanos(time))
        };
        let times =
            times.iter().map(|time| checked("block_for", *time)).collect::<Result<_, _>>()?;
        let memory = self.block_memory.map_or(Ok(DAY), |time| checked("block_memory", time))?;
        Ok(Some(BlockSchedule { times, memory }))
    }

    fn check_manual(&self) -> Result<(), Error> {
        let reads_requests = [
            ("route", !self.routes.is_empty()),
            ("except", !self.except.is_empty()),
            ("host", !self.hosts.is_empty()),
            ("when", !self.when.is_empty()),
            ("unless", !self.unless.is_empty()),
            ("cost", self.cost.fixed() != Some(1)),
            ("count_statuses", self.count_statuses.is_some()),
            ("plan", self.plan.is_some()),
            ("on_missing_key", self.on_missing_key.is_some()),
        ];
        let why = "does not go with a manual key: such a rule sees no requests";
        forbid(self.is_manual(), &reads_requests, why)
    }

    fn check_cost(&self, limit: &Properties) -> Result<(), Error> {
        self.cost.check()?;
        let fixed = self.cost.fixed();
        let why = "is 0, expected at least 1 unless it is an estimate to `settle`";
        ensure(fixed != Some(0) || self.settle, "cost", why)?;
        let why = "needs a `cost` that is read from the request";
        ensure(self.default_cost.is_none() || fixed.is_none(), "default_cost", why)?;
        ensure(self.default_cost != Some(0), "default_cost", "is 0, expected at least 1")?;
        let usual = fixed.or(self.default_cost).unwrap_or(1).max(1);
        if let Some(max_cost) = self.max_cost {
            return require(
                max_cost >= usual,
                "max_cost",
                max_cost,
                format_args!("at least the usual cost, which is {usual}"),
            );
        }
        let why = "is read from the request and this algorithm takes any cost, \
                   so one request could lock its key for years: set `max_cost`";
        ensure(fixed.is_some() || !limit.takes_any_cost, "cost", why)
    }

    fn check_algorithm_suits(&self, limit: &Properties) -> Result<(), Error> {
        let settling = [("settle", self.settle), ("count_statuses", self.count_statuses.is_some())];
        forbid(!limit.has_rate(), &settling, "needs a limit with a rate")?;
        let waiting =
            [("max_wait", self.max_wait.is_some()), ("max_queue", self.max_queue.is_some())];
        forbid(!limit.can_wait, &waiting, "does not go with a breaker, which refuses at once")?;
        let why =
            "does not go with shedding or a breaker or an adaptive limit, which count requests";
        ensure(limit.has_quota || self.cost.fixed() == Some(1), "cost", why)?;
        let Some(statuses) = &self.count_statuses else { return Ok(()) };
        let expected = "HTTP statuses from 100 to 599";
        for status in statuses {
            require((100..600).contains(status), "count_statuses", status, expected)?;
        }
        ensure(!statuses.is_empty(), "count_statuses", "is empty, so nothing would count")
    }

    fn check_sharing(&self, limit: &Properties) -> Result<(), Error> {
        let for_redis = [
            ("prefetch", self.prefetch.is_some()),
            ("shards", self.shards.is_some()),
            ("on_store_error", self.on_store_error.is_some()),
        ];
        let why = "concerns Redis, and this rule is always kept in memory";
        forbid(self.stays_in_memory(limit), &for_redis, why)?;
        let waits = self.max_wait.is_some() || self.max_queue.is_some();
        let settles = self.settle || self.count_statuses.is_some();
        let why = "needs a plain token bucket that neither waits nor settles";
        forbid(!limit.refills || limit.takes_any_cost || waits || settles, &for_redis[..2], why)?;
        let burst = limit.capacity.max(1);
        if let Some(tokens) = self.prefetch {
            ensure(self.shards.is_none(), "shards", "does not go with `prefetch`")?;
            require(
                (1..=burst).contains(&tokens),
                "prefetch",
                tokens,
                format_args!("1 to the burst, which is {burst}"),
            )?;
        }
        let shards = u64::from(self.shards.unwrap_or(1));
        require(
            (1..=burst.min(MAX_SHARDS)).contains(&shards),
            "shards",
            shards,
            format_args!("1 to {MAX_SHARDS}, and at most the burst, which is {burst}"),
        )
    }
}

fn forbid(applies: bool, settings: &[(&'static str, bool)], why: &str) -> Result<(), Error> {
    settings.iter().try_for_each(|(setting, is_set)| ensure(!(applies && *is_set), setting, why))
}
