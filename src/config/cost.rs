//! The numbers that a rule reads from a request: its cost and its plan.

use std::sync::Arc;

use super::plan::Plan;
use super::plan_table::PlanChoice;
use super::request::{Callback, Found, HeaderSetting, RequestHead};
use super::settings::RuleSettings;
use crate::error::Error;

/// What a request costs. A plain number converts into one.
///
/// A cost read from the request is at least 1, is [`default_cost`](crate::Rule::default_cost) when
/// absent or unreadable, and never fits above [`max_cost`](crate::Rule::max_cost).
#[derive(Clone, Debug)]
pub struct Cost(pub(crate) CostKind);

#[derive(Clone, Debug)]
pub(crate) enum CostKind {
    Fixed(u64),
    Header(HeaderSetting),
    Custom(Callback<Option<u64>>),
}

impl From<u64> for Cost {
    fn from(cost: u64) -> Self {
        Self(CostKind::Fixed(cost))
    }
}

impl Cost {
    /// The whole number in this header; the highest, if there are several.
    pub fn header(name: &str) -> Self {
        Self(CostKind::Header(HeaderSetting::new(name)))
    }

    /// The body's declared length. A body without one costs `default_cost`, so set that high.
    pub fn content_length() -> Self {
        Self::header("content-length")
    }

    /// Whatever `cost` finds.
    pub fn from_fn(cost: impl Fn(&RequestHead<'_>) -> Option<u64> + Send + Sync + 'static) -> Self {
        Self(CostKind::Custom(Callback(Arc::new(cost))))
    }

    #[inline]
    pub(crate) fn fixed(&self) -> Option<u64> {
        match self.0 {
            CostKind::Fixed(cost) => Some(cost),
            _ => None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match &self.0 {
            CostKind::Header(header) => header.check("cost"),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn of(&self, request: &RequestHead<'_>, default: u64) -> u64 {
        self.fixed().unwrap_or_else(|| self.read(request, default))
    }

    fn read(&self, request: &RequestHead<'_>, default: u64) -> u64 {
        let read = match &self.0 {
            CostKind::Fixed(cost) => Some(*cost),
            CostKind::Header(header) => {
                header.values(request).map(|value| whole_number(value).unwrap_or(default)).max()
            }
            CostKind::Custom(cost) => cost.0(request),
        };
        read.unwrap_or(default).max(1)
    }
}

/// Saturates, so that a number too long to read is too large to fit rather than cheap.
pub(crate) fn whole_number(text: &[u8]) -> Option<u64> {
    let digits = text.strip_prefix(b"+").unwrap_or(text);
    let push = |number: u64, digit: &u8| {
        digit
            .is_ascii_digit()
            .then(|| number.saturating_mul(10).saturating_add((digit - b'0').into()))
    };
    digits.iter().try_fold(0, push).filter(|_| !digits.is_empty())
}

/// Where a request's [`Plan`] comes from.
#[derive(Clone, Debug)]
pub struct PlanSource(Source);

#[derive(Clone, Debug)]
enum Source {
    Extension,
    Header(HeaderSetting),
    Custom(Callback<Option<Plan>>),
}

impl PlanSource {
    /// The [`Plan`] that an auth layer has put in the request's extensions.
    pub fn extension() -> Self {
        Self(Source::Extension)
    }

    /// The plan named in this header. Clients can send any header, so use it only behind a proxy that
    /// overwrites this one.
    pub fn header(name: &str) -> Self {
        Self(Source::Header(HeaderSetting::new(name)))
    }

    /// Whatever `plan` finds.
    pub fn from_fn(
        plan: impl Fn(&RequestHead<'_>) -> Option<Plan> + Send + Sync + 'static,
    ) -> Self {
        Self(Source::Custom(Callback(Arc::new(plan))))
    }

    pub(crate) fn header_name(&self) -> Option<&HeaderSetting> {
        match &self.0 {
            Source::Header(header) => Some(header),
            Source::Extension | Source::Custom(_) => None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.header_name().map_or(Ok(()), |header| header.check("plan"))
    }

    /// The numbers that `rule` judges this request by. `None` if its plan is unlimited.
    pub(crate) fn choose(
        &self,
        request: &RequestHead<'_>,
        rule: &RuleSettings,
    ) -> Option<PlanChoice> {
        let choose =
            |plan: Option<&Plan>| plan.map_or(Some(PlanChoice::OWN), |plan| rule.choose(plan));
        match &self.0 {
            Source::Extension => choose(request.extensions.get()),
            Source::Custom(plan) => choose(plan.0(request).as_ref()),
            Source::Header(header) => match Found::among(header.values(request)) {
                Found::One(name) => rule.plans.named(name),
                _ => Some(PlanChoice::OWN),
            },
        }
    }
}
