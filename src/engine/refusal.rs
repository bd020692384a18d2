use std::any::Any;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::charge::{Charge, RuleRef};
use super::quota::{Quota, QuotaReport};
use super::refusal_mark;
use super::rule::ActiveRule;
use crate::config::PlanChoice;
use crate::reason::Reason;
use crate::rule_name::RuleName;
use crate::store::Status;
use crate::time::{FOREVER, Nanos};

/// Leads from a limiter's refusal to its layer's style of response. Opaque here, where HTTP is unknown.
pub(crate) type Wording = Arc<dyn Any + Send + Sync>;

/// A request that was not let through. It has been charged nothing.
///
/// It converts into the layer's usual answer: an `http::Response`, an axum response, or a
/// `tonic::Status`. So a handler can return it with `?`.
#[derive(Clone)]
pub struct Refusal {
    reason: Reason,
    rule: RuleName,
    wait: Nanos,
    /// Of the rule with the longest wait.
    quota: Option<Quota>,
    details: Option<Box<Details>>,
}

/// What a refusal by a limiter's only rule does without.
#[derive(Clone, Default)]
struct Details {
    other_rules: Vec<RuleName>,
    /// The rule with the longest wait, if that is not the one that refused.
    slowest_rule: Option<RuleName>,
    wording: Option<Wording>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Refusal {
    #[inline(always)]
    pub(crate) fn new(rule: &ActiveRule, plan: PlanChoice, status: Status) -> Self {
        refusal_mark::mark();
        let reason = status.refusal.unwrap_or(Reason::OverLimit);
        let is_about_quota = matches!(reason, Reason::OverLimit | Reason::NeverFits);
        let quota = if is_about_quota { rule.quota(plan, status.level) } else { None };
        Self { reason, rule: rule.settings.name, wait: status.wait, quota, details: None }
    }

    /// Takes in how the request stands under another of its rules.
    pub(super) fn add_other_rule(&mut self, other: &Charge<impl RuleRef>) {
        let name = other.rule().settings.name;
        if other.refused.is_some() || other.status.is_some_and(|status| status.refusal.is_some()) {
            self.details.get_or_insert_default().other_rules.push(name);
        }
        if other.retry_after() > self.wait {
            self.wait = other.retry_after();
            if self.reason == Reason::OverLimit {
                self.quota = other.quota();
                self.details.get_or_insert_default().slowest_rule = Some(name);
            }
        }
    }

    pub(crate) fn worded(mut self, wording: Option<&Wording>) -> Self {
        if let Some(wording) = wording {
            self.details.get_or_insert_default().wording = Some(Arc::clone(wording));
        }
        self
    }

    /// tonic looks for a `Status` among an error's sources.
    #[cfg(feature = "tonic")]
    pub(crate) fn with_source(mut self, status: tonic::Status) -> Self {
        self.details.get_or_insert_default().source = Some(Arc::new(status));
        self
    }

    pub(crate) fn take_wording(&mut self) -> Option<Wording> {
        self.details.as_mut()?.wording.take()
    }

    pub(crate) fn quota_report(&self) -> Option<QuotaReport<'_>> {
        let slowest = self.details.as_ref().and_then(|details| details.slowest_rule.as_ref());
        let reset = if self.reason.passes_with_time() { self.wait.max(1) } else { FOREVER };
        Some(QuotaReport { rule: slowest.unwrap_or(&self.rule), quota: self.quota?, reset })
    }

    /// Why it was refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the rule that refused it.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// That rule, and every other that would have refused it too.
    pub fn violated_rules(&self) -> impl Iterator<Item = &str> {
        let others = self.details.iter().flat_map(|details| &details.other_rules);
        std::iter::once(&self.rule).chain(others).map(RuleName::as_str)
    }

    /// The shortest time after which it would pass all its limits without waiting, absent other
    /// traffic; 1 s where that cannot be known. `None` if no wait will help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.reason.passes_with_time().then(|| Duration::from_nanos(self.wait))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {}: {}", self.rule(), self.reason)
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refusal")
            .field("reason", &self.reason)
            .field("rule", &self.rule)
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

impl Error for Refusal {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.details.as_ref()?.source.as_deref()?)
    }
}
