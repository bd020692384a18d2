//! The numbers that a rule can judge a request by: its own, and those of its named plans.

use foldhash::HashMap;

use crate::algorithm::{CheckedLimit, Numbers};

#[derive(Debug, PartialEq)]
pub(crate) struct PlanTable {
    /// The rule's own numbers, then those of each named plan that is not unlimited.
    pub limits: Vec<CheckedLimit>,
    /// The name that goes with each of `limits`. The first is empty, and is never looked up.
    names: Vec<String>,
    /// Each plan's index in `limits`, or `None` if it is unlimited.
    indices: HashMap<Box<[u8]>, Option<usize>>,
}

/// The numbers that one request is judged by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PlanChoice {
    /// An index into the rule's [`PlanTable`].
    Listed(usize),
    /// Numbers that came with the request.
    Custom(Numbers),
}

impl PlanChoice {
    pub(crate) const OWN: Self = Self::Listed(0);
}

impl PlanTable {
    pub(super) fn new(own: CheckedLimit) -> Self {
        Self { limits: vec![own], names: vec![String::new()], indices: HashMap::default() }
    }

    /// Adds a plan, whose `limit` is `None` if it is unlimited. False if the name is taken.
    pub(super) fn add(&mut self, name: &str, limit: Option<CheckedLimit>) -> bool {
        let index = limit.map(|limit| {
            self.limits.push(limit);
            self.names.push(name.to_owned());
            self.limits.len() - 1
        });
        self.indices.insert(name.as_bytes().into(), index).is_none()
    }

    /// Whether the rule has no named plans.
    pub(super) fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }

    #[inline]
    pub(crate) fn own(&self) -> &CheckedLimit {
        &self.limits[0]
    }

    #[inline]
    pub(crate) fn numbers(&self, plan: PlanChoice) -> Numbers {
        match plan {
            PlanChoice::Listed(index) => self.limits[index].numbers(),
            PlanChoice::Custom(numbers) => numbers,
        }
    }

    pub(crate) fn get(&self, plan: PlanChoice) -> CheckedLimit {
        match plan {
            PlanChoice::Listed(index) => self.limits[index],
            PlanChoice::Custom(numbers) => self.own().with_numbers(numbers),
        }
    }

    /// `None` if that plan is unlimited. An unknown name gets the rule's own numbers.
    #[inline]
    pub(crate) fn named(&self, name: &[u8], on_unknown: impl FnOnce()) -> Option<PlanChoice> {
        let Some(index) = self.indices.get(name) else {
            on_unknown();
            return Some(PlanChoice::OWN);
        };
        index.map(PlanChoice::Listed)
    }

    /// The plan here that has the name of the one at `index` in `old`, if it has numbers.
    pub(crate) fn namesake_of(&self, old: &Self, index: usize) -> Option<PlanChoice> {
        if index == 0 {
            return Some(PlanChoice::OWN);
        }
        self.indices.get(old.names[index].as_bytes())?.map(PlanChoice::Listed)
    }

    /// The same plans, each with a share of its numbers.
    #[cfg(feature = "redis")]
    pub(crate) fn share(&self, instances: u64) -> Self {
        let limits = self.limits.iter().map(|limit| limit.share(instances)).collect();
        Self { limits, names: self.names.clone(), indices: self.indices.clone() }
    }
}
