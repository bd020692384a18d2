use std::any::Any;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::charge::{Charge, RuleRef};
use super::quota::{Quota, QuotaReport, Usage};
use super::refusal_mark;
use super::rule::ActiveRule;
use crate::config::CheckedPlan;
use crate::reason::Reason;
use crate::rule_name::{RuleName, ShortName};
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
    rule: ShortName,
    wait: Nanos,
    quota: Option<Quota>,
    details: Option<Box<Details>>,
}

/// What a refusal by a limiter's only rule does without.
#[derive(Clone, Default)]
struct Details {
    /// The name of the rule that refused, if it does not fit in place.
    long_name: Option<RuleName>,
    other_rules: Vec<OtherRule>,
    /// Which of those has the longest wait, if the one that refused has not.
    slowest: Option<usize>,
    wording: Option<Wording>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Details {
    #[cold]
    fn with_long_name(name: &RuleName) -> Box<Self> {
        Box::new(Self { long_name: Some(*name), ..Self::default() })
    }
}

#[derive(Clone)]
struct OtherRule {
    name: RuleName,
    quota: Option<Quota>,
    is_violated: bool,
}

impl Refusal {
    #[inline(always)]
    pub(crate) fn new(rule: &ActiveRule, plan: CheckedPlan, status: Status) -> Self {
        refusal_mark::mark();
        let reason = status.refusal.unwrap_or(Reason::OverLimit);
        let quota = if reason.is_about_quota() { rule.quota(plan, status.level) } else { None };
        let (name, wait) = (&rule.name, status.wait);
        let short_name = ShortName::of(name);
        let details = short_name.as_bytes().is_none().then(|| Details::with_long_name(name));
        Self { reason, rule: short_name, wait, quota, details }
    }

    /// Takes in how the request stands under another of its rules.
    pub(super) fn add_other_rule(&mut self, other: &Charge<impl RuleRef>) {
        let reason = other.refused.or(other.status.and_then(|status| status.refusal));
        let quota = other.quota().filter(|_| reason.is_none_or(Reason::is_about_quota));
        let details = self.details.get_or_insert_default();
        if other.retry_after() > self.wait {
            self.wait = other.retry_after();
            if matches!(self.reason, Reason::OverLimit | Reason::Blocked) {
                details.slowest = Some(details.other_rules.len());
            }
        }
        let name = other.rule().name;
        details.other_rules.push(OtherRule { name, quota, is_violated: reason.is_some() });
    }

    fn other_rules(&self) -> &[OtherRule] {
        self.details.as_ref().map_or(&[], |details| &details.other_rules)
    }

    /// Of each of the request's rules that has a quota, beginning with the one that refused.
    pub(crate) fn usages(&self) -> impl Iterator<Item = (&str, Usage)> {
        let others = self.other_rules().iter().map(|other| (other.name.as_str(), other.quota));
        let all = std::iter::once((self.rule(), self.quota)).chain(others);
        all.filter_map(|(name, quota)| Some((name, quota?.usage())))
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
        let (rule, quota) = match self.details.as_ref().and_then(|details| details.slowest) {
            Some(index) => {
                (self.other_rules()[index].name.as_bytes(), self.other_rules()[index].quota)
            }
            None => (self.rule().as_bytes(), self.quota),
        };
        let Quota { count, period, level, .. } = quota?;
        let reset = if self.reason.passes_with_time() { self.wait.max(1) } else { FOREVER };
        Some(QuotaReport { rule, count, period, remaining: level.remaining, reset })
    }

    /// Why it was refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the rule that refused it.
    pub fn rule(&self) -> &str {
        let long_name = || self.details.as_ref()?.long_name.as_ref().map(RuleName::as_bytes);
        let name = self.rule.as_bytes().or_else(long_name).unwrap_or_default();
        str::from_utf8(name).expect("a rule's name is ASCII")
    }

    /// That rule, and every other that would have refused it too.
    pub fn violated_rules(&self) -> impl Iterator<Item = &str> {
        let others = self.other_rules().iter().filter(|other| other.is_violated);
        std::iter::once(self.rule()).chain(others.map(|other| other.name.as_str()))
    }

    /// How the key stands under any of the request's rules. `None` if that rule did not apply, or has no count.
    pub fn usage(&self, rule: &str) -> Option<Usage> {
        self.usages().find(|(name, _)| *name == rule).map(|(_, usage)| usage)
    }

    /// The shortest time after which it would pass all its limits without waiting, absent other
    /// traffic; 1 s where that cannot be known, as for slots and holds. `None` if no wait will help.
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
            .field("rule", &self.rule())
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

impl Error for Refusal {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.details.as_ref()?.source.as_deref()?)
    }
}
