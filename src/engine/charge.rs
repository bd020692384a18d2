use std::borrow::Cow;
use std::sync::Arc;

use super::quota::Quota;
use super::rule::ActiveRule;
use crate::algorithm::checked::CheckedLimit;
use crate::algorithm::interface::{Level, Properties};
use crate::monitor::event::Outcome;
use crate::reason::Reason;
use crate::store::check::{Check, Ending, Receipt, Status};
use crate::time::Nanos;

/// One request's business with one rule.
pub(crate) struct Charge<'a> {
    /// Borrowed until the request has to wait. All threads would contend for the reference count.
    pub rule: Cow<'a, Arc<ActiveRule>>,
    pub check: Check,
    /// The longest it may wait, counted from its arrival. `check` has what is left of that.
    pub max_wait: Nanos,
    /// What it has taken, until that is refunded, settled or final.
    pub receipt: Option<Receipt>,
    /// What the key had left after that.
    pub level: Level,
    pub waited: Option<Nanos>,
    /// Why this rule refused it.
    pub refused: Option<Reason>,
    /// How it stands under this rule. Known only once some rule has refused it.
    pub status: Option<Status>,
}

impl<'a> Charge<'a> {
    #[inline]
    pub(super) fn new(rule: Cow<'a, Arc<ActiveRule>>, check: Check) -> Self {
        let (max_wait, level) = (check.max_wait, Level::default());
        Self {
            rule,
            check,
            max_wait,
            receipt: None,
            level,
            waited: None,
            refused: None,
            status: None,
        }
    }

    /// The rule's numbers, or those of the request's plan.
    #[inline]
    pub(super) fn limit(&self) -> &CheckedLimit {
        self.rule.settings.plans.get(&self.check.plan)
    }

    #[inline]
    pub(super) fn is_shadow(&self) -> bool {
        self.rule.settings.shadow
    }

    /// How long until the request would pass this rule, once some rule has refused it.
    #[inline]
    pub(super) fn retry_after(&self) -> Nanos {
        self.status.map_or(0, |status| status.wait)
    }

    /// Ends what the request has taken. False if that has been done, or it took nothing.
    #[inline]
    pub(super) fn end(&mut self, ending: Ending) -> bool {
        let Some(receipt) = self.receipt.take() else { return false };
        self.rule.store.end(&self.check, receipt, ending);
        true
    }

    /// Counts what the rule did with the request. `label` gives the readable key.
    #[inline]
    pub(super) fn count(&self, label: impl FnOnce(&ActiveRule) -> String) {
        let (rule, counters) = (&self.rule, &self.rule.counters);
        let wait = match (self.refused, self.waited) {
            (None, None) => return counters.count(Outcome::Pass),
            (None, Some(waited)) => {
                counters.count(Outcome::Delay);
                counters.waits.record(waited);
                waited
            }
            (Some(_), _) => {
                counters.count(Outcome::Reject);
                self.retry_after()
            }
        };
        if rule.is_watched() {
            rule.emit_event(self.check.key, label(rule), self.refused, wait);
        }
    }

    #[inline]
    pub(super) fn quota(&self) -> Option<Quota> {
        let Properties { count, period, has_quota, .. } = **self.limit();
        let remaining = self.status.map_or(self.level, |status| status.level).remaining;
        has_quota.then_some(Quota { count, period, remaining })
    }

    pub(super) fn into_owned(self) -> Charge<'static> {
        Charge { rule: Cow::Owned(self.rule.into_owned()), ..self }
    }
}
