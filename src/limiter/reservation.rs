use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use super::permit::Permit;
use crate::config::AsKey;
use crate::engine::{
    Acquisition, ActiveRule, Charge, Grant, LayerStyle, Progress, Refusal, RuleRef, resume,
};

pub(super) type Turn = Pin<Box<dyn Future<Output = Result<Permit, Refusal>> + Send>>;

/// A turn that has been reserved. Await it to take the turn; drop it to give the turn back.
#[must_use = "a reservation that is dropped is given back: await it"]
pub struct Reservation {
    pub(super) acquisition: Acquisition,
    pub(super) context: CallContext,
}

/// What a limiter's call needs in order to report its outcome, once the key is no longer borrowed.
pub(super) struct CallContext {
    /// The readable key under each rule that [is watched](ActiveRule::is_watched), or may lock it out.
    pub labels: Vec<(Arc<ActiveRule>, String)>,
    pub style: Option<LayerStyle>,
}

impl CallContext {
    pub(super) fn add_label(&mut self, rule: &Arc<ActiveRule>, key: &impl AsKey) {
        if rule.is_watched() || rule.block_for.is_some() {
            self.labels.push((Arc::clone(rule), rule.label(|writer| key.write_key(writer))));
        }
    }

    pub(super) fn commit(
        &self,
        acquisition: &mut Acquisition<impl RuleRef>,
    ) -> Result<Grant, Refusal> {
        let admission = acquisition.commit(|rule| {
            let known = self.labels.iter().find(|(known, _)| std::ptr::eq(&**known, rule));
            known.map(|(_, label)| label.clone()).unwrap_or_default()
        });
        admission.map_err(|refusal| refusal.with_style(self.style.as_ref()))
    }
}

impl Reservation {
    /// The wait from when it was reserved, or the time left of a ban that it waits for. `None` where it waits
    /// for a slot, a gauge or the settling of holds, and so for an unknown time.
    pub fn wait(&self) -> Option<Duration> {
        self.acquisition.reserved_wait().map(Duration::from_nanos)
    }

    pub(super) async fn confirm(mut self) -> Result<Self, Refusal> {
        if resume::reserve(&mut self.acquisition).await == Progress::Refused {
            self.context.commit(&mut self.acquisition)?;
        }
        Ok(self)
    }

    pub(super) async fn take_turn(&mut self) -> Result<Permit, Refusal> {
        // `try_acquire` must answer at its first poll, so it never yields.
        let may_yield = self.acquisition.charges.iter().any(|charge| charge.check.max_wait > 0);
        resume::finish(&mut self.acquisition, may_yield).await;
        self.commit()
    }

    #[inline]
    fn commit(&mut self) -> Result<Permit, Refusal> {
        let Self { acquisition, context } = self;
        if let [only] = &acquisition.charges[..]
            && !only.rule.outlasts_admission()
            && only.receipt.is_some()
        {
            let permit = Permit::from_charge(only, None);
            return context.commit(acquisition).map(|_| permit);
        }
        let mut rules = acquisition.charges.iter().map(Charge::rule);
        let slots = rules.find(|rule| rule.limit.has_slots()).cloned();
        acquisition.needs.all_charges = true;
        context.commit(acquisition).map(|grant| Permit::from_grant(grant, slots.as_ref()))
    }
}

/// Awaiting a reservation can still end in a refusal: a wait for a slot can run out, and a leaky
/// bucket's waiter that wakes late needs a new turn.
impl IntoFuture for Reservation {
    type Output = Result<Permit, Refusal>;
    type IntoFuture = Turn;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move { self.take_turn().await })
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("wait", &self.wait()).finish_non_exhaustive()
    }
}
