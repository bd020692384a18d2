//! One request at one gate.

use std::borrow::Cow;
use std::sync::Arc;

use super::quota::Quota;
use super::rule::ActiveRule;
use crate::algorithm::{Algorithm, Level};
use crate::store::check::{Check, Ending, Reason, Receipt, Status};
use crate::time::Nanos;

pub(crate) struct Charge<'a> {
    /// Borrowed until the request has to wait: a shared count would be contended by every request.
    pub gate: Cow<'a, Arc<ActiveRule>>,
    pub check: Check,
    /// The longest it may wait, counted from its arrival.
    pub max_wait: Nanos,
    /// What it has taken, until that is given back, settled or kept for good.
    pub receipt: Option<Receipt>,
    pub level: Level,
    pub waited: Option<Nanos>,
    /// Why this gate refused it.
    pub refused: Option<Reason>,
    /// How it stands here, once some gate has refused it.
    pub status: Option<Status>,
}

impl<'a> Charge<'a> {
    #[inline]
    pub(crate) fn new(gate: Cow<'a, Arc<ActiveRule>>, check: Check) -> Self {
        let max_wait = check.max_wait;
        Self {
            gate,
            check,
            max_wait,
            receipt: None,
            level: Level::default(),
            waited: None,
            refused: None,
            status: None,
        }
    }

    #[inline]
    pub(crate) fn algorithm(&self) -> &Algorithm {
        self.check.plan.as_deref().unwrap_or(&self.gate.settings.algorithm)
    }

    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.gate.settings.shadow
    }

    pub(crate) fn refuse(&mut self, status: Status) {
        self.refused = status.refusal;
        self.status = Some(status);
    }

    /// Says whether there was anything to end.
    pub(crate) fn end(&mut self, ending: Ending) -> bool {
        self.receipt
            .take()
            .map(|receipt| self.gate.counts.end(&self.check, receipt, ending))
            .is_some()
    }

    #[inline]
    pub(crate) fn quota(&self) -> Option<Quota> {
        let level = self.status.map_or(self.level, |status| status.level);
        let retry = self.status.map(|status| status.wait);
        Quota::exists_for(self.algorithm())
            .then(|| Quota::new(self.gate.settings.name, self.algorithm(), level, retry))
    }

    pub(crate) fn into_owned(self) -> Charge<'static> {
        Charge { gate: Cow::Owned(self.gate.into_owned()), ..self }
    }
}
