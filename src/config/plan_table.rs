//! The plans that a rule lists: its own numbers, and those of its named plans.

use foldhash::HashMap;

use crate::algorithm::{CheckedLimit, Numbers};

/// A [`Plan`](crate::Plan) as it applies to one rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CheckedPlan {
    pub numbers: Numbers,
    /// The tenant's weight and priority. Only a rule with `fair_by` reads them.
    pub weight: u32,
    pub priority: i8,
    /// The index in [`PlanTable::limits`], or `None` if the numbers came with the request. A plan can
    /// outlive its policy, so this is only a hint: [`PlanTable::index_of`] verifies it.
    pub table_index: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PlanTable {
    /// The rule's own limit, and then one for each of `names`. An unlimited plan repeats the first.
    pub limits: Vec<CheckedLimit>,
    pub names: Vec<String>,
    /// `None` for an unlimited plan.
    by_name: HashMap<Box<[u8]>, Option<CheckedPlan>>,
}

/// Where an anchor was set, from the most general to the most specific. A request with no anchor falls back
/// to a more general one. The key's open window then stays: leaving the anchor out does not choose another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AnchorSource {
    Rule,
    NamedPlan,
    Request,
}

impl CheckedPlan {
    /// The plan for the rule's own `limit`.
    #[inline]
    pub(crate) fn own(limit: &CheckedLimit) -> Self {
        Self { table_index: Some(0), ..Self::unlisted(limit.numbers()) }
    }

    #[inline]
    pub(crate) fn unlisted(numbers: Numbers) -> Self {
        Self { numbers, weight: 1, priority: 0, table_index: None }
    }
}

impl PlanTable {
    pub(super) fn new(own: CheckedLimit) -> Self {
        Self { limits: vec![own], names: Vec::new(), by_name: HashMap::default() }
    }

    /// The plan for the `limit` that is to be added next.
    pub(super) fn next_plan(&self, limit: &CheckedLimit) -> CheckedPlan {
        let table_index = self.limits.len().try_into().ok();
        CheckedPlan { table_index, ..CheckedPlan::unlisted(limit.numbers()) }
    }

    /// Adds a named plan, which is `None` if it is unlimited. False if the name is taken.
    pub(super) fn add(&mut self, name: &str, plan: Option<(CheckedPlan, CheckedLimit)>) -> bool {
        self.limits.push(plan.map_or(self.limits[0], |(_, limit)| limit));
        self.names.push(name.to_owned());
        self.by_name.insert(name.as_bytes().into(), plan.map(|(plan, _)| plan)).is_none()
    }

    /// `None` if the name is unknown, and `Some(None)` if its plan is unlimited.
    #[inline]
    pub(crate) fn named(&self, name: &[u8]) -> Option<&Option<CheckedPlan>> {
        self.by_name.get(name)
    }

    /// The index in `limits` of a plan that was chosen from `origin`. If that table is older than a reload,
    /// the index must still have the same name and numbers. Index 0 always means the rule's current limit.
    #[inline]
    pub(crate) fn index_of(&self, plan: &CheckedPlan, origin: &Self) -> Option<usize> {
        let index = usize::from(plan.table_index?);
        let Some(named) = index.checked_sub(1) else { return Some(0) };
        let has_same_name = self.names.get(named)? == origin.names.get(named)?;
        (has_same_name && self.limits[index].numbers() == plan.numbers).then_some(index)
    }

    pub(crate) fn limit_under(&self, plan: &CheckedPlan) -> CheckedLimit {
        let unlisted = || self.limits[0].with_numbers(plan.numbers);
        self.index_of(plan, self).map_or_else(unlisted, |index| self.limits[index])
    }

    pub(crate) fn source_of_anchor(&self, limit: &CheckedLimit) -> AnchorSource {
        match self.limits.iter().position(|listed| listed.anchor == limit.anchor) {
            Some(0) => AnchorSource::Rule,
            Some(_) => AnchorSource::NamedPlan,
            None => AnchorSource::Request,
        }
    }

    /// This table's plan with the name that `index` had in `old`. `None` if that plan is gone or unlimited.
    pub(crate) fn successor(&self, old: &Self, index: usize) -> Option<CheckedPlan> {
        match index.checked_sub(1) {
            Some(named) => *self.named(old.names.get(named)?.as_bytes())?,
            None => Some(CheckedPlan::own(&self.limits[0])),
        }
    }
}
