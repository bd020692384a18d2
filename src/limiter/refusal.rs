use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Quota;
use super::step::Step;
use crate::store::Reason;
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
    pub(super) fn new(
        reason: Reason,
        rule: &'static str,
        wait: Nanos,
        quota: Option<Quota>,
    ) -> Self {
        Self { reason, rule, other_rules: None, wait, quota, wording: None }
    }

    pub(super) fn from_steps(steps: &[Step<'_>], refusing: usize) -> Self {
        let step = &steps[refusing];
        let reason = step.refused.unwrap_or(Reason::OverLimit);
        let enforced = || steps.iter().filter(|step| !step.is_shadow());
        let wait_at = |step: &Step<'_>| step.outlook.map_or(0, |outlook| outlook.wait);
        let longest =
            enforced().fold(
                step,
                |longest, step| if wait_at(step) > wait_at(longest) { step } else { longest },
            );
        let described = match reason {
            Reason::OverLimit => Some(longest),
            Reason::NeverFits => Some(step),
            _ => None,
        };
        let quota = described.and_then(Step::quota);
        let also_refuses = |other: &&Step<'_>| {
            !std::ptr::eq(*other, step)
                && other.refused.or(other.outlook.and_then(|outlook| outlook.refusal)).is_some()
        };
        let other_rules =
            enforced().filter(also_refuses).map(|step| step.gate.settings.name).collect();
        Self {
            other_rules: Some(other_rules),
            ..Self::new(reason, step.gate.settings.name, wait_at(longest), quota)
        }
    }

    pub(super) fn worded(self, wording: Option<Wording>) -> Self {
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
