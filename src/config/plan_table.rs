//! The numbers that a rule can judge a request by: its own, and those of its named plans.

use foldhash::HashMap;

use super::key_writer::KeyId;
use crate::algorithm::{CheckedLimit, Numbers};

#[derive(Debug, PartialEq)]
pub(crate) struct PlanTable {
    /// The rule's own numbers, then those of each named plan that is not unlimited.
    pub limits: Vec<CheckedLimit>,
    /// The name that goes with each of `limits`. The first is empty, and is never looked up.
    names: Vec<String>,
    /// What each name stands for, or `None` if that plan is unlimited.
    choices: HashMap<Box<[u8]>, Option<PlanChoice>>,
    /// Whether the rule has `fair_by`. Its plans are then shares, and have no numbers.
    pub is_fair: bool,
}

/// The numbers that one request is judged by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PlanChoice {
    /// An index into the rule's [`PlanTable`].
    Listed(usize),
    /// Numbers that came with the request.
    Custom(Numbers),
    /// The rule's own numbers, which the request's tenant shares with others.
    Shared(Share),
}

/// Where an anchor was set. A request that brings none falls back to one that is earlier in this list.
/// That leaves an open window as it is: a caller who left the anchor out has not chosen another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AnchorSource {
    Rule,
    NamedPlan,
    Request,
}

/// A tenant's standing under a rule with `fair_by`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    pub tenant: u64,
    pub weight: u32,
    pub priority: i8,
}

impl PlanChoice {
    pub(crate) const OWN: Self = Self::Listed(0);

    pub(crate) fn share(self) -> Share {
        if let Self::Shared(share) = self {
            share
        } else {
            Share { tenant: 0, weight: 1, priority: 0 }
        }
    }

    /// For a rule with `fair_by`. Its only custom plan is the one that allows nothing.
    pub(crate) fn for_tenant(self, tenant: KeyId) -> Self {
        match self {
            Self::Custom(_) => self,
            _ => Self::Shared(Share { tenant: tenant as u64, ..self.share() }),
        }
    }
}

impl PlanTable {
    pub(super) fn new(own: CheckedLimit, is_fair: bool) -> Self {
        Self { limits: vec![own], names: vec![String::new()], choices: HashMap::default(), is_fair }
    }

    /// Keeps a named plan's numbers.
    pub(super) fn list(&mut self, name: &str, limit: CheckedLimit) -> PlanChoice {
        self.limits.push(limit);
        self.names.push(name.to_owned());
        PlanChoice::Listed(self.limits.len() - 1)
    }

    /// `choice` is `None` for an unlimited plan. False if the name is taken.
    pub(super) fn name(&mut self, name: &str, choice: Option<PlanChoice>) -> bool {
        self.choices.insert(name.as_bytes().into(), choice).is_none()
    }

    /// Whether the rule has no named plans.
    pub(super) fn is_empty(&self) -> bool {
        self.choices.is_empty()
    }

    #[inline]
    pub(crate) fn own(&self) -> &CheckedLimit {
        &self.limits[0]
    }

    pub(crate) fn source_of_anchor(&self, limit: &CheckedLimit) -> AnchorSource {
        match self.limits.iter().position(|listed| listed.anchor == limit.anchor) {
            Some(0) => AnchorSource::Rule,
            Some(_) => AnchorSource::NamedPlan,
            None => AnchorSource::Request,
        }
    }

    #[inline]
    pub(crate) fn numbers(&self, plan: PlanChoice) -> Numbers {
        match plan {
            PlanChoice::Listed(index) => self.limits[index].numbers(),
            PlanChoice::Custom(numbers) => numbers,
            PlanChoice::Shared(_) => self.own().numbers(),
        }
    }

    pub(crate) fn get(&self, plan: PlanChoice) -> CheckedLimit {
        match plan {
            PlanChoice::Listed(index) => self.limits[index],
            PlanChoice::Custom(numbers) => self.own().with_numbers(numbers),
            PlanChoice::Shared(_) => *self.own(),
        }
    }

    /// `None` if that plan is unlimited. An unknown name gets the rule's own numbers.
    #[inline]
    pub(crate) fn named(&self, name: &[u8], on_unknown: impl FnOnce()) -> Option<PlanChoice> {
        let Some(choice) = self.choices.get(name) else {
            on_unknown();
            return Some(PlanChoice::OWN);
        };
        *choice
    }

    /// The plan here that has the name of the one at `index` in `old`, if it has numbers.
    pub(crate) fn namesake_of(&self, old: &Self, index: usize) -> Option<PlanChoice> {
        if index == 0 {
            return Some(PlanChoice::OWN);
        }
        *self.choices.get(old.names[index].as_bytes())?
    }

    /// The same plans, each with a share of its numbers.
    #[cfg(feature = "redis")]
    pub(crate) fn share(&self, instances: u64) -> Self {
        let limits = self.limits.iter().map(|limit| limit.share(instances)).collect();
        Self {
            limits,
            names: self.names.clone(),
            choices: self.choices.clone(),
            is_fair: self.is_fair,
        }
    }
}
