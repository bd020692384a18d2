//! Several limiters at once, all or nothing.

use std::sync::Arc;
use std::time::Duration;

use super::handle::{Limiter, Unlimited};
use super::permit::Permit;
use super::reservation::{CallContext, Reservation};
use crate::config::{AsKey, KeyId};
use crate::engine::{Acquisition, ActiveRule, Charge, Refusal, Usage};
use crate::store::Check;
use crate::time::{FOREVER, nanos};

/// Costs at one or more limiters, to be taken together or not at all. See [`Limiter::claim`].
#[must_use = "nothing is taken until it is acquired"]
pub struct Claim {
    checks: Vec<(Arc<ActiveRule>, Check)>,
    unlimited: Vec<(Arc<ActiveRule>, KeyId)>,
    context: CallContext,
    /// Whether one of the limiters is a rate limit that does not count this call, as under an unlimited plan.
    has_uncounted_rate: bool,
}

opaque_debug!(Claim);

impl Limiter {
    /// Begins a [`Claim`], which other limiters' claims can join.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # use tower_sluice::{Limit, Limiter, Rate};
    /// let requests = Limiter::new(Limit::token_bucket(Rate::per_minute(500)))?;
    /// let tokens = Limiter::new(Limit::token_bucket(Rate::per_minute(90_000)))?;
    /// let permit = requests.claim("model-a", 1).and(tokens.claim("model-a", 1200)).acquire().await?;
    /// permit.settle_for(&tokens, 137);
    /// # Ok(()) }
    /// ```
    pub fn claim(&self, key: impl AsKey, cost: u64) -> Claim {
        let (checks, unlimited, context) = (Vec::new(), Vec::new(), self.context());
        // A rule that a reload has removed may have been a rate.
        let mut claim = Claim { checks, unlimited, context, has_uncounted_rate: true };
        if let Some((rule, check)) = self.rule_and_check(&key, cost, FOREVER) {
            claim.context.add_label(&rule, &key);
            claim.has_uncounted_rate = check.is_err() && rule.limit.has_rate();
            match check {
                Ok(check) => claim.checks.push((rule, check)),
                Err(Unlimited(key)) => claim.unlimited.push((rule, key)),
            }
        }
        claim
    }
}

impl Claim {
    /// Adds another limiter's key and cost. They are taken in this order, so name concurrency limits
    /// in the same order everywhere.
    pub fn and(mut self, other: Self) -> Self {
        for (rule, check) in other.checks {
            let is_same = |(known, own): &&mut (_, Check)| {
                Arc::ptr_eq(known, &rule)
                    && own.key == check.key
                    && own.tenant == check.tenant
                    && (own.plan.weight, own.plan.priority)
                        == (check.plan.weight, check.plan.priority)
            };
            match self.checks.iter_mut().find(is_same) {
                Some((_, own)) => own.cost = own.cost.saturating_add(check.cost),
                None => self.checks.push((rule, check)),
            }
        }
        self.unlimited.extend(other.unlimited);
        self.context.labels.extend(other.context.labels);
        self.has_uncounted_rate |= other.has_uncounted_rate;
        self
    }

    /// Takes all costs if they pass now. Otherwise it takes none, and the retry time satisfies them all.
    pub async fn try_acquire(self) -> Result<Permit, Refusal> {
        self.acquire_within(Duration::ZERO).await
    }

    /// Waits for each turn, as [`Limiter::acquire`] does. If one limiter refuses, or the future is
    /// dropped, the others get their costs back.
    pub async fn acquire(self) -> Result<Permit, Refusal> {
        self.acquire_within(Duration::MAX).await
    }

    /// Like [`acquire`](Self::acquire), but waits at most `max_wait` in all.
    pub async fn acquire_within(self, max_wait: Duration) -> Result<Permit, Refusal> {
        let mut acquisition = Acquisition::new();
        for (rule, check) in self.checks {
            let (refusal, max_wait) =
                (rule.needless_key(&check), check.max_wait.min(nanos(max_wait)));
            acquisition.push(rule, Check { max_wait, ..check }, refusal);
        }
        self.unlimited.into_iter().for_each(|(rule, key)| acquisition.push_unlimited(rule, key));
        let mut permit = Reservation { acquisition, context: self.context }.take_turn().await?;
        permit.has_uncounted_rate = self.has_uncounted_rate;
        Ok(permit)
    }
}

impl Permit {
    /// Like [`settle`](Self::settle), for one limiter of a claim. If the claim has several of that
    /// limiter's keys, each is settled to `cost`.
    pub fn settle_for(&self, limiter: &Limiter, cost: u64) -> bool {
        limiter.rule().is_ok_and(|own| self.settle_where(|rule| rule.is_same_as(&own), cost))
    }

    /// How the call's key stood at `limiter` when it was admitted, with the true cost in place of the
    /// estimate once that is settled. `None` if that limiter did not count the call.
    pub fn usage(&self, limiter: &Limiter) -> Option<Usage> {
        let own = limiter.rule().ok()?;
        let usage = |charge: &Charge| charge.usage().filter(|_| charge.rule.is_same_as(&own));
        self.with_charges(|charges| charges.iter().find_map(usage))
    }
}
