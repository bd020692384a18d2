use std::any::Any;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::refusal_mark;
use super::rule::{ActiveRule, ShortName};
use super::usage::Usage;
use crate::config::RuleName;
use crate::drop_out_of_line::DropOutOfLine;
use crate::reason::Reason;
use crate::store::{Check, Status};
use crate::time::Nanos;

/// The `StyleSource` of the layer that a limiter belongs to. It is opaque, since the engine knows no HTTP.
pub(crate) type LayerStyle = Arc<dyn Any + Send + Sync>;

/// A request that was not let through. It has been charged nothing.
///
/// It converts into the layer's usual answer: an `http::Response`, an axum response, or a
/// `tonic::Status`. So a handler can return it with `?`.
#[derive(Clone)]
pub struct Refusal {
    reason: Reason,
    rule: ShortName,
    wait: Nanos,
    usage: Option<Usage>,
    details: DropOutOfLine<Box<Details>>,
}

/// Boxed, since the usual refusal, by a limiter's only rule, needs none of this.
#[derive(Clone, Default)]
struct Details {
    /// The name of the rule that refused, if it is too long for a [`ShortName`].
    long_name: RuleName,
    other_rules: Vec<OtherRule>,
    /// The index in `other_rules` of the longest wait. `None` if the headers describe the rule that refused.
    slowest: Option<usize>,
    style: Option<LayerStyle>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Details {
    #[cold]
    fn with_long_name(name: &RuleName) -> Box<Self> {
        Box::new(Self { long_name: *name, ..Self::default() })
    }
}

#[derive(Clone)]
struct OtherRule {
    name: RuleName,
    usage: Option<Usage>,
    is_violated: bool,
}

impl Refusal {
    #[inline(always)]
    pub(crate) fn new(rule: &ActiveRule, check: &Check, status: Status) -> Self {
        refusal_mark::mark();
        let reason = status.refusal.unwrap_or(Reason::OverLimit);
        let usage = rule.usage(check, status.level).filter(|_| reason.is_about_quota());
        let details = rule.short_name.is_empty().then(|| Details::with_long_name(&rule.name));
        let (wait, details) = (status.wait, DropOutOfLine::new(details));
        Self { reason, rule: rule.short_name, wait, usage, details }
    }

    /// Adds the request's status under another of its rules.
    pub(super) fn add_other_rule(&mut self, rule: &ActiveRule, check: &Check, status: Status) {
        let Status { refusal, wait, level } = status;
        let usage = rule.usage(check, level).filter(|_| refusal.is_none_or(Reason::is_about_quota));
        let details = self.details.get_or_insert_default();
        if wait > self.wait && matches!(self.reason, Reason::OverLimit | Reason::Blocked) {
            details.slowest = Some(details.other_rules.len());
        }
        self.wait = self.wait.max(wait);
        details.other_rules.push(OtherRule {
            name: rule.name,
            usage,
            is_violated: refusal.is_some(),
        });
    }

    fn other_rules(&self) -> &[OtherRule] {
        self.details.as_ref().map_or(&[], |details| &details.other_rules)
    }

    /// The usage under each of the request's rules that has a quota, beginning with the one that refused.
    pub(crate) fn usages(&self) -> impl Iterator<Item = (&str, Usage)> {
        let others = self.other_rules().iter().map(|other| (other.name.as_str(), other.usage));
        let all = std::iter::once((self.rule(), self.usage)).chain(others);
        all.filter_map(|(name, usage)| Some((name, usage?)))
    }

    /// The rule that the quota headers describe, and the usage under it.
    pub(crate) fn slowest_rule(&self) -> Option<(&str, Usage)> {
        let slowest = self.details.as_ref().and_then(|it| it.other_rules.get(it.slowest?));
        let (name, usage) = slowest.map_or((self.rule(), self.usage), |it| (&it.name, it.usage));
        Some((name, usage?))
    }

    pub(crate) fn with_style(mut self, style: Option<&LayerStyle>) -> Self {
        if let Some(style) = style {
            self.details.get_or_insert_default().style = Some(Arc::clone(style));
        }
        self
    }

    pub(crate) fn take_style(&mut self) -> Option<LayerStyle> {
        self.details.as_mut()?.style.take()
    }

    /// tonic looks for a `Status` among an error's sources.
    #[cfg(feature = "tonic")]
    pub(crate) fn with_source(mut self, status: tonic::Status) -> Self {
        self.details.get_or_insert_default().source = Some(Arc::new(status));
        self
    }

    /// Why it was refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the rule that refused it.
    pub fn rule(&self) -> &str {
        match &*self.details {
            Some(details) if self.rule.is_empty() => &details.long_name,
            _ => &self.rule,
        }
    }

    /// The name of the rule that refused it, and of every other rule that would have refused it too.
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
