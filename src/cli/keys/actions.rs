//! Carrying out each action, and noticing where it may not do what the operator expects.

use std::time::Duration;

use super::report::Report;
use crate::cli::output::{Failure, printable};
use crate::config::toml::table::advice;
use crate::config::units::parse_duration;
use crate::config::{CheckedRule, MAX_PERIOD, Plan};
use crate::engine::Usage;
use crate::http::RateLimitLayer;
use crate::limiter::handle::Limiter;

const LOCAL: &str =
    "it is local, so each instance has its own counts and lock-outs, which only the app can reach";

/// One key under one rule.
pub(super) struct Subject<'a> {
    rule: &'a CheckedRule,
    /// The rule's limiter, with the key's plan if `--plan` named one.
    limiter: Limiter,
    may_have_plan: bool,
    text: String,
    warnings: &'a mut Vec<String>,
}

pub(super) async fn list(
    layer: &RateLimitLayer,
    rules: &[&CheckedRule],
    warnings: &mut Vec<String>,
) -> Result<Report, Failure> {
    let mut lists = Vec::new();
    for rule in rules {
        let name = rule.name.to_string();
        let list = layer.limiter(&name)?.blocked().await?;
        if rule.local && rule.block_for.is_some() {
            warnings.push(format!("rule {name:?}: {LOCAL}"));
        }
        if rule.shadow && !list.keys.is_empty() {
            warnings
                .push(format!("rule {name:?}: it is a shadow rule, so its blocks refuse nobody"));
        }
        lists.push((name, list));
    }
    Ok(Report::Blocked(lists))
}

impl<'a> Subject<'a> {
    pub(super) async fn new(
        layer: &RateLimitLayer,
        rule: &'a CheckedRule,
        key: &str,
        plan: Option<&str>,
        warnings: &'a mut Vec<String>,
    ) -> Result<Self, Failure> {
        let (mut limiter, name) = (layer.limiter(&rule.name)?, rule.name.as_str());
        let plans: Vec<_> = rule.plans.names.iter().map(String::as_str).collect();
        match plan {
            Some(plan) if plans.contains(&plan) => {
                limiter = limiter.with_plan(Plan::named(plan.to_owned()))
            }
            Some(plan) => {
                return Err(
                    format!("rule {name:?} has no plan {plan:?}{}", advice(plan, &plans)).into()
                );
            }
            None => {}
        }
        let may_have_plan = plan.is_none() && (rule.plan_source.is_some() || !plans.is_empty());
        let text = unescaped(&limiter, key).await;
        Ok(Self { rule, limiter, may_have_plan, text, warnings })
    }

    pub(super) async fn usage(mut self) -> Result<Report, Failure> {
        self.expect_shared_counts()?;
        let key = self.limiter.parse_key(&self.text)?;
        let (usage, block) = (self.limiter.usage(&key).await?, self.limiter.block_of(&key).await?);
        if self.rule.shadow {
            self.warn("it is a shadow rule, so it refuses nobody");
        }
        Ok(Report::Usage { rule: self.name(), usage, block, may_have_plan: self.may_have_plan })
    }

    pub(super) async fn block(mut self, time: &str) -> Result<Report, Failure> {
        let time = parse_duration(time).filter(|time| (1..=MAX_PERIOD).contains(time));
        let time = time.ok_or(
            "expected a time with its unit, above 0 and at most 10 years, such as 30min or 7d",
        )?;
        let (key, mut time) = (self.limiter.parse_key(&self.text)?, Duration::from_nanos(time));
        let (usage, earlier) = (self.shared_usage().await, self.limiter.block_of(&key).await?);
        self.limiter.block(key, time).await?;
        match earlier {
            Some(block) if block.time_left > time => {
                self.warn("the key was blocked for longer already, and the later end wins. To shorten that, unblock it first");
                time = block.time_left;
            }
            None if usage.is_some_and(|it| it.limit().is_some() && it.used() + it.held() == 0) => {
                self.warn("it has no count for this key. If the client is active and has a limit, check the key and the policy file");
            }
            _ => {}
        }
        Ok(Report::Banned { rule: self.name(), time })
    }

    pub(super) async fn unblock(mut self) -> Result<Report, Failure> {
        // Read the usage first: a digest identifies its key only while the key is blocked.
        let usage = self.shared_usage().await;
        let may_be_locked_out_locally = self.rule.local && self.rule.block_for.is_some();
        match self.limiter.unblock(&self.text).await? {
            false if may_be_locked_out_locally => {
                return Err(self.error(&format!("the key has no ban, and {LOCAL}")));
            }
            false => return Err(self.error("the key is not blocked")),
            true if may_be_locked_out_locally => self.warn(LOCAL),
            // The key's own limit is unknown, and advice to `reset` could erase a paid count.
            true if self.may_have_plan => {}
            true if usage.is_some_and(|it| it.limit().is_some_and(|limit| it.used() >= limit)) => {
                self.warn("the key is still at its limit, so its next request may be refused. `reset` forgets the count");
            }
            true => {}
        }
        Ok(Report::Unblocked { rule: self.name() })
    }

    pub(super) async fn reset(self) -> Result<Report, Failure> {
        self.expect_shared_counts()?;
        if !self.limiter.reset(self.limiter.parse_key(&self.text)?).await? {
            return Err(self.error("the key has no count and no block"));
        }
        Ok(Report::Reset { rule: self.name() })
    }

    /// The key's usage in the shared store. Only warnings need it, so a failure gives `None` and no error.
    async fn shared_usage(&self) -> Option<Usage> {
        let key = self.limiter.parse_key(&self.text).ok().filter(|_| !self.rule.local)?;
        self.limiter.usage(key).await.ok()
    }

    fn expect_shared_counts(&self) -> Result<(), Failure> {
        if self.rule.local { Err(self.error(LOCAL)) } else { Ok(()) }
    }

    fn name(&self) -> String {
        self.rule.name.to_string()
    }

    fn error(&self, problem: &str) -> Failure {
        format!("rule {:?}: {problem}", self.name()).into()
    }

    fn warn(&mut self, problem: &str) {
        self.warnings.push(self.error(problem).to_string());
    }
}

/// Undoes the escaping of control characters in a listing. Returns the blocked key that prints as
/// `text`, or else `text` itself.
async fn unescaped(limiter: &Limiter, text: &str) -> String {
    let list = if text.contains('\\') { limiter.blocked().await.ok() } else { None };
    let mut keys = list.into_iter().flat_map(|list| list.keys).map(|blocked| blocked.key);
    keys.find(|key| printable(key) == text).unwrap_or_else(|| text.to_owned())
}
