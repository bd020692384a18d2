//! Validating a [`Rule`] into a [`CheckedRule`].

use std::sync::Arc;

use super::checked_rule::{CheckedRule, RuleName};
use super::client_ip::Prefixes;
use super::cost::PlanSource;
use super::host::HostPattern;
use super::key::KeyKind;
use super::plan::Plan;
use super::plan_table::{CheckedPlan, PlanTable};
use super::rate::checked_time;
use super::route::Route;
use super::rule::Rule;
use crate::algorithm::{BlockSchedule, CheckedLimit, Properties};
use crate::error::{Error, ensure, require};
use crate::time::{DAY, FOREVER, nanos};

/// Bounds a key's queue where the rule sets no `max_queue`.
pub(crate) const MAX_WAITERS_PER_KEY: usize = 100_000;
const DEFAULT_MAX_KEYS: usize = 1_000_000;
const MAX_KEYS: usize = 1_000_000_000;
const MAX_BLOCK_TIMES: usize = 16;
pub(crate) const MAX_SHARDS: u64 = 64;

impl Rule {
    pub(crate) fn checked(self) -> Result<CheckedRule, Error> {
        self.check().map_err(|error| error.in_rule(&self.name))
    }

    fn check(&self) -> Result<CheckedRule, Error> {
        // Such a name needs no escaping in a header, in JSON or in a Redis key.
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let name = RuleName::from(&self.name).unwrap_or_default();
        let expected = "1 to 64 letters, digits, `-`, `_` or `.`";
        require(!name.is_empty() && name.chars().all(is_allowed), "name", &self.name, expected)?;
        let limit = self.limit.checked()?;
        let parse = |setting, texts: &[String]| {
            texts.iter().map(|text| Route::parse(setting, text)).collect::<Result<Box<_>, _>>()
        };
        let routes = parse("route", &self.routes)?;
        self.key.check("key", &routes)?;
        self.fair_by.iter().try_for_each(|tenant| tenant.check("fair_by", &routes))?;
        let keys = self.fair_by.iter().chain([&self.key]).flat_map(|key| key.leaves());
        let has_token = keys.into_iter().any(|leaf| matches!(leaf, KeyKind::Bearer));
        forbid(
            has_token,
            &[("show_key", self.show_key)],
            "would show a bearer token, which is a secret",
        )?;
        self.check_fairness(&limit)?;
        self.check_manual()?;
        self.check_cost(&limit)?;
        self.check_algorithm_suits(&limit)?;
        self.check_redis_settings(&limit)?;
        let default_max_keys = if self.key.is_global() { 1 } else { DEFAULT_MAX_KEYS };
        let max_keys = self.max_keys.unwrap_or(default_max_keys);
        require((1..=MAX_KEYS).contains(&max_keys), "max_keys", max_keys, "1 to 1000000000")?;
        // A token bucket with `fair_by` does not wait, even for a limiter's caller who would.
        let is_fair_bucket = self.fair_by.is_some() && limit.has_rate();
        let default_max_queue = if is_fair_bucket { 0 } else { MAX_WAITERS_PER_KEY };
        let hosts = self.hosts.iter().map(|text| HostPattern::parse(text));
        // Every `when` runs first, so that it can guard an `unless`.
        let mut conditions = Box::<[_]>::from(self.conditions.clone());
        conditions.sort_by_key(|(_, must_hold)| !must_hold);
        Ok(CheckedRule {
            name,
            key: self.key.clone(),
            key_cache_id: None,
            fair_by: self.fair_by.clone(),
            prefixes: Prefixes::default(),
            exempt_ips: Arc::default(),
            routes,
            except: parse("except", &self.except)?,
            hosts: hosts.collect::<Result<_, _>>()?,
            conditions,
            on_missing_key: self.on_missing_key,
            limit,
            limit_as_written: self.limit.clone(),
            own_plan: CheckedPlan::own(&limit),
            plan_source: self.plan.clone(),
            plans: Arc::new(self.plan_table(limit)?),
            cost: self.cost.clone(),
            counts_bytes: self.cost.is_content_length(),
            default_cost: self.default_cost.unwrap_or(1),
            max_cost: self.max_cost.unwrap_or(u64::MAX),
            max_wait: self.max_wait.map(nanos).or(self.max_queue.map(|_| FOREVER)),
            max_queue: self.max_queue.unwrap_or(default_max_queue),
            max_keys,
            is_shared: false,
            has_holds: self.has_holds(),
            is_settled_by_caller: self.settle,
            count_statuses: self.count_statuses.as_ref().map(|list| list.iter().copied().collect()),
            block_for: self.block_schedule(&limit)?,
            shadow: self.shadow,
            show_key: self.show_key,
            local: self.stays_in_memory(&limit),
            prefetch: self.prefetch.unwrap_or(0),
            shards: self.shards.unwrap_or(1),
            on_store_error: self.on_store_error.unwrap_or_default(),
        })
    }

    fn plan_table(&self, own: CheckedLimit) -> Result<PlanTable, Error> {
        if let Some(header) = self.plan.as_ref().and_then(PlanSource::header_name) {
            header.check("plan")?;
        }
        let why = "needs `plan`, which says where a request's plan comes from";
        ensure(self.plans.is_empty() || self.plan.is_some() || self.is_manual(), "plans", why)?;
        let mut table = PlanTable::new(own);
        for (name, plan) in &self.plans {
            let checked = self.check_plan(plan, &table).map_err(|error| error.in_plan(name))?;
            ensure(table.add(name, checked), "plans", &format!("has {name:?} twice"))?;
        }
        Ok(table)
    }

    /// Checks a named plan that is about to be added to `table`. `None` if the plan is unlimited.
    fn check_plan(
        &self,
        plan: &Plan,
        table: &PlanTable,
    ) -> Result<Option<(CheckedPlan, CheckedLimit)>, Error> {
        if self.fair_by.is_none() {
            let why = "is missing, and a `weight` or `priority` needs it";
            ensure(!plan.has_share(), "fair_by", why)?;
            let limit = self.limit.with_named_plan(plan)?;
            return Ok(limit.map(|limit| (table.next_plan(&limit), limit)));
        }
        plan.check_is_share()?;
        let Some(limit) = self.limit.with_named_plan(plan)? else { return Ok(None) };
        Ok(Some((plan.apply_share(CheckedPlan::own(&limit))?, limit)))
    }

    /// A shared store keeps neither the limits that guard one instance, nor the queue of slots with `fair_by`.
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
        ensure(!self.key.is_same_for_everyone(), "block_for", why)?;
        let approximate =
            [("prefetch", self.prefetch.is_some()), ("shards", self.shards.is_some())];
        forbid(true, &approximate, "does not go with `block_for`")?;
        let why = r#"needs 1 to 16 times, such as "15min" or ["1min", "10min", "1h"]"#;
        ensure((1..=MAX_BLOCK_TIMES).contains(&times.len()), "block_for", why)?;
        let times =
            times.iter().map(|time| checked_time("block_for", *time)).collect::<Result<_, _>>()?;
        let memory =
            self.block_memory.map_or(Ok(DAY), |time| checked_time("block_memory", time))?;
        Ok(Some(BlockSchedule { times, memory }))
    }

    fn check_manual(&self) -> Result<(), Error> {
        let reads_requests = [
            ("route", !self.routes.is_empty()),
            ("except", !self.except.is_empty()),
            ("host", !self.hosts.is_empty()),
            ("when", self.conditions.iter().any(|(_, must_hold)| *must_hold)),
            ("unless", !self.conditions.is_empty()),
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
            let expected = format!("at least the usual cost, which is {usual}");
            return require(max_cost >= usual, "max_cost", max_cost, expected);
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

    fn check_redis_settings(&self, limit: &Properties) -> Result<(), Error> {
        let for_redis = [
            ("prefetch", self.prefetch.is_some()),
            ("shards", self.shards.is_some()),
            ("on_store_error", self.on_store_error.is_some()),
        ];
        let why = "concerns a shared store, and this rule is always kept in memory";
        forbid(self.stays_in_memory(limit), &for_redis, why)?;
        let is_plain = limit.refills && !limit.takes_any_cost && !self.waits() && !self.has_holds();
        let why = "needs a plain token bucket that neither waits nor settles";
        forbid(!is_plain, &for_redis[..2], why)?;
        let burst = limit.capacity.max(1);
        if let Some(tokens) = self.prefetch {
            ensure(self.shards.is_none(), "shards", "does not go with `prefetch`")?;
            let expected = format!("1 to the burst, which is {burst}");
            require((1..=burst).contains(&tokens), "prefetch", tokens, expected)?;
        }
        let Some(shards) = self.shards.map(u64::from) else { return Ok(()) };
        let expected = format!("1 to {MAX_SHARDS}, and at most the burst, which is {burst}");
        require((1..=burst.min(MAX_SHARDS)).contains(&shards), "shards", shards, expected)
    }
}

/// Fails with `why` for the first of the `settings` that is set, if the prohibition `applies`.
fn forbid(applies: bool, settings: &[(&'static str, bool)], why: &str) -> Result<(), Error> {
    settings.iter().try_for_each(|(setting, is_set)| ensure(!(applies && *is_set), setting, why))
}
