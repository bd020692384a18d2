use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::rate::Rate;
use crate::algorithm::Anchor;

/// The numbers that one customer gets in place of a rule's own. The default changes nothing.
///
/// ```
/// # use tower_sluice::{Plan, Rate};
/// // On the plan "pro", billed on the 17th, and support has raised one rule's rate.
/// let plan = Plan::named("pro")
///     .anchor("2026-03-17".parse()?)
///     .for_rule("requests", Plan::rate(Rate::per_second(50)));
/// # Ok::<(), tower_sluice::Error>(())
/// ```
///
/// The algorithm stays the rule's, and so does the period, except under [`for_rule`](Self::for_rule). A
/// plan that is unknown, or whose numbers do not suit the rule, gets the rule's own numbers. That is
/// logged once, and counted in [`plans_ignored`](crate::RuleSnapshot::plans_ignored).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub(crate) kind: PlanKind,
    pub(super) burst: Option<u64>,
    pub(super) anchor: Option<Anchor>,
    pub(super) weight: Option<u32>,
    pub(super) priority: Option<i8>,
    by_rule: Option<Arc<BTreeMap<String, Plan>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum PlanKind {
    #[default]
    Own,
    Named(Cow<'static, str>),
    Rate(Rate),
    Concurrency(u64),
    Unlimited,
}

impl Plan {
    /// One of the rule's [`plans`](crate::Rule::plans), by a literal or a `String`.
    pub fn named(name: impl Into<Cow<'static, str>>) -> Self {
        Self::of(PlanKind::Named(name.into()))
    }

    /// Another rate, with the same period as the rule's.
    pub fn rate(rate: Rate) -> Self {
        Self::of(PlanKind::Rate(rate))
    }

    /// Another number of slots, for a concurrency rule.
    pub fn concurrency(slots: u64) -> Self {
        Self::of(PlanKind::Concurrency(slots))
    }

    /// The rule does not apply.
    pub fn unlimited() -> Self {
        Self::of(PlanKind::Unlimited)
    }

    /// A token bucket's burst under this plan. Default: the count of a plan that has a rate, and
    /// otherwise the burst of the rule or of its named plan.
    #[must_use]
    pub fn burst(mut self, burst: u64) -> Self {
        self.burst = Some(burst);
        self
    }

    /// Where this customer's fixed windows begin, such as on the billing day. Rules with other
    /// algorithms take no notice of it. Default: the rule's.
    #[must_use]
    pub fn anchor(mut self, anchor: Anchor) -> Self {
        self.anchor = Some(anchor);
        self
    }

    /// Under a rule with [`fair_by`](crate::Rule::fair_by), this tenant's share beside the others':
    /// 1 to 1,000,000. Other rules take no notice of it. Default: 1.
    #[must_use]
    pub fn weight(mut self, weight: u32) -> Self {
        self.weight = Some(weight);
        self
    }

    /// Under slots with [`fair_by`](crate::Rule::fair_by), a higher priority is served first and
    /// dropped last. Other rules take no notice of it. Default: 0.
    #[must_use]
    pub fn priority(mut self, priority: i8) -> Self {
        self.priority = Some(priority);
        self
    }

    /// Gives the rule with this name a plan of its own, and leaves the other rules as they are.
    ///
    /// Here a bucket's rate may have any period, and a count of 0 refuses under any rule. A name that no
    /// rule in this process has is logged and counted, as an unknown plan is.
    #[must_use]
    pub fn for_rule(mut self, rule: impl Into<String>, plan: Plan) -> Self {
        Arc::make_mut(self.by_rule.get_or_insert_default()).insert(rule.into(), plan);
        self
    }

    fn of(kind: PlanKind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// What [`Self::for_rule`] has given this rule.
    #[inline]
    pub(super) fn made_for(&self, rule: &str) -> Option<&Self> {
        self.by_rule.as_ref()?.get(rule)
    }

    /// The names that have been given to [`Self::for_rule`].
    #[inline]
    pub(super) fn rules(&self) -> impl Iterator<Item = &str> {
        self.by_rule.iter().flat_map(|plans| plans.keys().map(String::as_str))
    }

    pub(super) fn allows_nothing(&self) -> bool {
        match self.kind {
            PlanKind::Rate(rate) => rate.count.as_fraction().0 == 0,
            PlanKind::Concurrency(slots) => slots == 0,
            _ => false,
        }
    }
}
