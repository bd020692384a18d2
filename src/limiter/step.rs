//! One request at one gate.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Gate, Quota};
use crate::algorithm::{Algorithm, Level};
use crate::store::{Ask, Ending, Outlook, Reason, Receipt};
use crate::time::Nanos;

pub(super) struct Step<'a> {
    /// Borrowed until the request has to wait: a shared count would be contended by every request.
    pub gate: Cow<'a, Arc<Gate>>,
    pub ask: Ask,
    /// The longest it may wait, counted from its arrival.
    pub max_wait: Nanos,
    /// What it has taken, until that is given back, settled or kept for good.
    pub receipt: Option<Receipt>,
    pub level: Level,
    pub waited: Option<Nanos>,
    /// Why this gate refused it.
    pub refused: Option<Reason>,
    /// How it stands here, once some gate has refused it.
    pub outlook: Option<Outlook>,
}

impl<'a> Step<'a> {
    #[inline]
    pub(super) fn new(gate: Cow<'a, Arc<Gate>>, ask: Ask) -> Self {
        let max_wait = ask.patience;
        Self {
            gate,
            ask,
            max_wait,
            receipt: None,
            level: Level::default(),
            waited: None,
            refused: None,
            outlook: None,
        }
    }

    #[inline]
    pub(super) fn algorithm(&self) -> &Algorithm {
        self.ask.plan.as_deref().unwrap_or(&self.gate.settings.algorithm)
    }

    #[inline]
    pub(super) fn is_shadow(&self) -> bool {
        self.gate.settings.shadow
    }

    pub(super) fn refuse(&mut self, outlook: Outlook) {
        self.refused = outlook.refusal;
        self.outlook = Some(outlook);
    }

    /// Says whether there was anything to end.
    pub(super) fn end(&mut self, ending: Ending) -> bool {
        self.receipt
            .take()
            .map(|receipt| self.gate.counts.end(&self.ask, receipt, ending))
            .is_some()
    }

    #[inline]
    pub(super) fn quota(&self) -> Option<Quota> {
        let level = self.outlook.map_or(self.level, |outlook| outlook.level);
        let retry = self.outlook.map(|outlook| outlook.wait);
        Quota::exists_for(self.algorithm())
            .then(|| Quota::new(self.gate.settings.name, self.algorithm(), level, retry))
    }

    pub(super) fn into_owned(self) -> Step<'static> {
        Step { gate: Cow::Owned(self.gate.into_owned()), ..self }
    }
}
