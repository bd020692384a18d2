use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::charge::Charge;
use super::quota::Quota;
use crate::store::check::Reason;
use crate::time::Nanos;

/// How the layer that a limiter belongs to words its answers. Opaque here, where HTTP is unknown.
pub(crate) type Wording = Arc<dyn Any + Send + Sync>;

/// A request that was not let through. It has been charged nothing.
///
/// It converts into the layer's usual answer: an `http::Response`, an axum response, or a
/// `tonic::Status`. So a handler can return it with `?`.
#[derive(Clone)]
pub struct Refusal {
    reason: Reason,
    rule: &'static str,
    other_rules: Option<Box<[&'static str]>>,
    wait: Nanos,
    /// Of the rule with the longest wait.
    pub(crate) quota: Option<Quota>,
    pub(crate) wording: Option<Wording>,
}

impl Refusal {
    #[inline]
    pub(crate) fn new(
        reason: Reason,
        rule: &'static str,
        wait: Nanos,
        quota: Option<Quota>,
    ) -> Self {
        Self { reason, rule, other_rules: None, wait, quota, wording: None }
    }

    pub(crate) fn from_steps(charges: &[Charge<'_>], refusing: usize) -> Self {
        let charge = &charges[refusing];
        let reason = charge.refused.unwrap_or(Reason::OverLimit);
        let enforced = || charges.iter().filter(|charge| !charge.is_shadow());
        let wait_at = |charge: &Charge<'_>| charge.status.map_or(0, |status| status.wait);
        let longest = enforced().fold(charge, |longest, charge| {
            if wait_at(charge) > wait_at(longest) { charge } else { longest }
        });
        let described = match reason {
            Reason::OverLimit => Some(longest),
            Reason::NeverFits => Some(charge),
            _ => None,
        };
        let quota = described.and_then(Charge::quota);
        let also_refuses = |other: &&Charge<'_>| {
            !std::ptr::eq(*other, charge)
                && other.refused.or(other.status.and_then(|status| status.refusal)).is_some()
        };
        let other_rules =
            enforced().filter(also_refuses).map(|charge| charge.gate.settings.name).collect();
        Self {
            other_rules: Some(other_rules),
            ..Self::new(reason, charge.gate.settings.name, wait_at(longest), quota)
        }
    }

    pub(crate) fn worded(self, wording: Option<Wording>) -> Self {
        Self { wording, ..self }
    }

    /// Why it was refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the rule that refused it.
    pub fn rule(&self) -> &str {
        self.rule
    }

    /// That rule, and every other that would have refused it too.
    pub fn violated_rules(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.rule).chain(self.other_rules.iter().flatten().copied())
    }

    /// The shortest time after which it would pass all its limits without waiting, absent other
    /// traffic; 1 s where that cannot be known. `None` if no wait will help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.reason.passes_with_time().then(|| Duration::from_nanos(self.wait))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {}: {}", self.rule, self.reason)
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut refusal = f.debug_struct("Refusal");
        refusal
            .field("reason", &self.reason)
            .field("rule", &self.rule)
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

impl std::error::Error for Refusal {}
