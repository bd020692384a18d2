//! The numbers that a rule reads from a request: its cost and its plan.

use std::sync::Arc;

use super::plan::Plan;
use super::request::{Callback, HeaderSetting, RequestHead};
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

    pub(crate) fn fixed(&self) -> Option<u64> {
        if let CostKind::Fixed(cost) = self.0 { Some(cost) } else { None }
    }

    pub(crate) fn is_content_length(&self) -> bool {
        matches!(&self.0, CostKind::Header(header) if header.as_str() == "content-length")
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if let CostKind::Header(header) = &self.0 { header.check("cost") } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn of(&self, request: &RequestHead<'_>, default: u64) -> u64 {
        let read = match &self.0 {
            CostKind::Fixed(cost) => return *cost,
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
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let values = digits.iter().map(|digit| u64::from(digit - b'0'));
    Some(values.fold(0, |number, digit| number.saturating_mul(10).saturating_add(digit)))
}

/// Where a request's [`Plan`] comes from.
#[derive(Clone, Debug)]
pub struct PlanSource(pub(super) PlanOrigin);

#[derive(Clone, Debug)]
pub(super) enum PlanOrigin {
    Extension,
    Header(HeaderSetting),
    Custom(Callback<Option<Plan>>),
}

impl PlanSource {
    /// The [`Plan`] that an auth layer has put in the request's extensions.
    pub fn extension() -> Self {
        Self(PlanOrigin::Extension)
    }

    /// The plan named in this header. Clients can send any header, so use it only behind a proxy that
    /// overwrites this one.
    pub fn header(name: &str) -> Self {
        Self(PlanOrigin::Header(HeaderSetting::new(name)))
    }

    /// Whatever `plan` finds.
    pub fn from_fn(
        plan: impl Fn(&RequestHead<'_>) -> Option<Plan> + Send + Sync + 'static,
    ) -> Self {
        Self(PlanOrigin::Custom(Callback(Arc::new(plan))))
    }

    pub(crate) fn header_name(&self) -> Option<&HeaderSetting> {
        if let PlanOrigin::Header(header) = &self.0 { Some(header) } else { None }
    }
}
