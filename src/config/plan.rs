use std::borrow::Cow;

use super::rate::Rate;

/// The numbers that one customer gets in place of a rule's own.
///
/// The algorithm and the period stay the rule's. A plan that is unknown, or whose numbers do not
/// suit the rule, gets the rule's own numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) kind: PlanKind,
    pub(super) burst: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PlanKind {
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

    /// A token bucket's burst under this plan. Default: the plan's count.
    #[must_use]
    pub fn burst(mut self, burst: u64) -> Self {
        self.burst = Some(burst);
        self
    }

    fn of(kind: PlanKind) -> Self {
        Self { kind, burst: None }
    }
}
