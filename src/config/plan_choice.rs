//! Working out what a request's [`Plan`] means under one rule.

use super::checked_rule::CheckedRule;
use super::cost::PlanOrigin;
use super::plan::{Plan, PlanKind};
use super::plan_table::CheckedPlan;
use super::request::{Found, RequestHead};
use crate::algorithm::Numbers;
use crate::error::Error;

/// Why a request gets a rule's own numbers, and not its plan's.
pub(crate) enum IgnoredPlan<'a> {
    Unknown(&'a [u8]),
    Unsuitable(Error),
    /// The plan has no `for_rule` entry for this rule, but has one for the rule with this name. That is
    /// a mistake only if no such rule exists.
    ForOtherRule(&'a str),
}

type OnIgnored<'a> = &'a dyn Fn(IgnoredPlan<'_>);

/// Each of these returns `None` for an unlimited plan, under which the rule does not apply.
impl CheckedRule {
    pub(crate) fn plan_of(&self, head: &RequestHead, ignore: OnIgnored) -> Option<CheckedPlan> {
        match self.plan_source.as_ref().map(|source| &source.0) {
            Some(PlanOrigin::Extension) => self.resolve_plan(head.extensions.get(), ignore),
            Some(PlanOrigin::Custom(plan)) => self.resolve_plan(plan.0(head).as_ref(), ignore),
            Some(PlanOrigin::Header(header)) => match Found::among(header.values(head)) {
                Found::One(name) => self.named_plan(name, ignore),
                _ => Some(self.own_plan),
            },
            None => Some(self.own_plan),
        }
    }

    pub(crate) fn resolve_plan(
        &self,
        plan: Option<&Plan>,
        ignore: OnIgnored,
    ) -> Option<CheckedPlan> {
        let Some(general) = plan else { return Some(self.own_plan) };
        let for_this_rule = general.made_for(&self.name);
        let plan = for_this_rule.unwrap_or(general);
        if for_this_rule.is_none() {
            general.rules().for_each(|name| ignore(IgnoredPlan::ForOtherRule(name)));
        } else if plan.allows_nothing() {
            let nothing = Numbers { count: 0, capacity: 0, ..self.limit.numbers() };
            return Some(CheckedPlan::unlisted(nothing));
        }
        let chosen = match &plan.kind {
            PlanKind::Named(name) => self.named_plan(name.as_bytes(), ignore)?,
            PlanKind::Unlimited if plan.burst.is_none() => return None,
            _ => self.own_plan,
        };
        let unsuitable = |cause| ignore(IgnoredPlan::Unsuitable(cause));
        let amended = if self.fair_by.is_some() {
            // One plan may have numbers for other rules, and a weight for this one.
            if !plan.has_share() && !matches!(plan.kind, PlanKind::Named(_)) {
                _ = plan.check_is_share().map_err(unsuitable);
            }
            general.apply_share(chosen).and_then(|share| plan.apply_share(share))
        } else {
            self.apply_numbers(chosen, plan, for_this_rule.is_some())
        };
        let chosen = amended.map_err(unsuitable).unwrap_or(chosen);
        Some(match plan.anchor.or(general.anchor) {
            anchor @ Some(_) if self.limit_as_written.takes_anchor() => {
                CheckedPlan::unlisted(Numbers { anchor, ..chosen.numbers })
            }
            _ => chosen,
        })
    }

    #[inline]
    fn named_plan(&self, name: &[u8], ignore: OnIgnored) -> Option<CheckedPlan> {
        self.plans.named(name).copied().unwrap_or_else(|| {
            ignore(IgnoredPlan::Unknown(name));
            Some(self.own_plan)
        })
    }

    /// `base` with the numbers that `plan` sets. On top of a named plan, that can only be a burst.
    fn apply_numbers(
        &self,
        base: CheckedPlan,
        plan: &Plan,
        is_for_this_rule: bool,
    ) -> Result<CheckedPlan, Error> {
        let numbers = match (&plan.kind, plan.burst) {
            (PlanKind::Named(_), None) => None,
            (PlanKind::Named(_), Some(burst)) => {
                self.limit_as_written.with_plan(&Plan::default().burst(burst), false)?;
                let capacity = burst + u64::from(self.limit.takes_any_cost);
                (base.numbers.count > 0).then_some(Numbers { capacity, ..base.numbers })
            }
            _ => {
                let limit = self.limit_as_written.with_plan(plan, is_for_this_rule)?;
                limit.iter().filter(|_| self.is_shared).try_for_each(Self::check_shared_log)?;
                limit.filter(|limit| *limit != self.limit).map(|limit| limit.numbers())
            }
        };
        Ok(numbers.map_or(base, CheckedPlan::unlisted))
    }
}
