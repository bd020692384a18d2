use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::reservation::{Caller, Reservation};
use crate::config::key_writer::{AsKey, KeyId};
use crate::config::plan::Plan;
use crate::engine::acquisition::{Acquisition, Progress};
use crate::engine::permit::Permit;
use crate::engine::quota::{Quota, Usage};
use crate::engine::refusal::{Refusal, Wording};
use crate::engine::rule::ActiveRule;
use crate::engine::runtime::Engine;
use crate::error::Error;
use crate::monitor::event::Outcome;
use crate::monitor::snapshot::Snapshot;
use crate::store::check::{Check, Decision, Reason, Status};
use crate::time::{FOREVER, Nanos, nanos};

/// A keyed limit without HTTP: for handlers, producers, consumers and outbound calls.
///
/// Clones share their counts. Dropping a pending call cancels it and gives its turn back.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use tower_sluice::{Limit, Limiter, Rate};
///
/// let limiter = Limiter::new(Limit::token_bucket(Rate::per_second(50)).burst(1))?;
/// limiter.acquire("tenant-7", 1).await?; // at once
/// limiter.acquire("tenant-7", 1).await?; // 20 ms later
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Limiter {
    engine: Arc<Engine>,
    rule: Rule,
    plan: Option<Arc<Plan>>,
}

#[derive(Clone)]
enum Rule {
    Own(Arc<ActiveRule>),
    /// Looked up at each call, so that it follows the layer's reloads.
    OfLayer(&'static str, Wording),
}

impl Limiter {
    pub(crate) fn own(engine: Arc<Engine>, gate: Arc<ActiveRule>) -> Self {
        Self { engine, rule: Rule::Own(gate), plan: None }
    }

    pub(crate) fn of_layer(engine: Arc<Engine>, rule: &'static str, wording: Wording) -> Self {
        Self { engine, rule: Rule::OfLayer(rule, wording), plan: None }
    }

    /// The same counts, judged by a customer's plan.
    #[must_use]
    pub fn with_plan(&self, plan: Plan) -> Self {
        Self { plan: Some(Arc::new(plan)), ..self.clone() }
    }

    /// Takes `cost` if it passes now.
    pub fn try_acquire<K: AsKey>(
        &self,
        key: K,
        cost: u64,
    ) -> impl Future<Output = Result<Permit, Refusal>> + Send + use<K> {
        self.acquire_within(key, cost, Duration::ZERO)
    }

    /// Waits for its turn. It is refused only past the rule's `max_wait` or `max_queue`, past the
    /// cap on all waiters, or where waiting cannot help.
    pub fn acquire<K: AsKey>(
        &self,
        key: K,
        cost: u64,
    ) -> impl Future<Output = Result<Permit, Refusal>> + Send + use<K> {
        self.acquire_within(key, cost, Duration::MAX)
    }

    /// Waits for its turn if that is at most `max_wait` away, and is otherwise refused at once.
    pub fn acquire_within<K: AsKey>(
        &self,
        key: K,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Refusal>> + Send + use<K> {
        let mut reservation = self.prepare(&key, cost, nanos(max_wait));
        async move { reservation.take_turn().await }
    }

    /// Reserves a turn and tells the wait, without waiting.
    pub fn reserve<K: AsKey>(
        &self,
        key: K,
        cost: u64,
    ) -> impl Future<Output = Result<Reservation, Refusal>> + Send + use<K> {
        self.prepare(&key, cost, FOREVER).confirm()
    }

    /// [`try_acquire`](Self::try_acquire) for limits in memory, with no runtime. On a limit in Redis
    /// it refuses with [`Reason::NeedsAsync`].
    #[inline(always)]
    pub fn try_acquire_sync(&self, key: impl AsKey, cost: u64) -> Result<Permit, Refusal> {
        if let (Rule::Own(gate), None) = (&self.rule, &self.plan)
            && let Some(plain) = gate.plain(cost)
        {
            let mut writer = plain.key_writer();
            key.write_key(&mut writer);
            match plain.take(writer.finish()) {
                Some(decision) if decision.wait == 0 => return Ok(Permit::empty()),
                Some(decision) if !gate.is_watched() => {
                    gate.counters.count(Outcome::Reject);
                    let rule = gate.settings.name;
                    let quota = Quota::of_bucket(rule, &decision);
                    return Err(Refusal::new(Reason::OverLimit, rule, decision.wait, Some(quota)));
                }
                _ => {}
            }
        }
        self.try_in_full(&key, cost)
    }

    #[inline(never)]
    fn try_in_full(&self, key: &dyn AsKey, cost: u64) -> Result<Permit, Refusal> {
        let mut acquisition: Acquisition<'_> = Acquisition::default();
        if let Some((gate, check)) = self.ask(key, cost, 0) {
            acquisition.push(gate, check);
        }
        if acquisition.advance() == Progress::Remote && !acquisition.is_refused() {
            acquisition.accept(Decision::Refuse(Status::refused(Reason::NeedsAsync, 0)));
        }
        acquisition
            .commit(false, |gate| gate.label(|writer| key.write_key(writer)))
            .map_err(|refusal| refusal.worded(self.wording()))
    }

    /// How the key stands, without spending anything. Fails only if Redis is out of reach.
    pub fn usage<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<Usage, Error>> + Send + use<K> {
        let asked = self.ask(&key, 1, 0).map(|(gate, check)| (gate.into_owned(), check));
        async move {
            let Some((gate, check)) = asked else { return Ok(Usage::UNLIMITED) };
            let algorithm = *check.plan.as_deref().unwrap_or(&gate.settings.algorithm);
            let status = match algorithm.capacity() {
                0 => Status::refused(Reason::NeverFits, FOREVER),
                _ => gate.counts.look_up(&check).await?,
            };
            Ok(Usage::new(&algorithm, status))
        }
    }

    /// Forgets what the key has used. Waiters keep their turns, and requests in progress their slots.
    /// Fails only if Redis is out of reach.
    pub fn reset<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<K> {
        let asked = self.ask(&key, 1, 0).map(|(gate, check)| (gate.into_owned(), check));
        async move {
            let Some((gate, check)) = asked else { return Ok(()) };
            gate.counts.reset(&check).await
        }
    }

    /// What it has counted; for a layer's rule, the whole layer's counts.
    pub fn snapshot(&self) -> Snapshot {
        self.engine.snapshot()
    }

    /// Hands the counts to the `metrics` recorder now. See [`Builder::metrics`](crate::Builder::metrics).
    #[cfg(feature = "metrics")]
    pub fn publish_metrics(&self) {
        self.engine.publish_metrics();
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Everything that needs the key, so that the future borrows nothing. Nothing is taken yet.
    pub(crate) fn prepare(&self, key: &dyn AsKey, cost: u64, max_wait: Nanos) -> Reservation {
        let mut acquisition = Acquisition::default();
        let mut label = String::new();
        if let Some((gate, check)) = self.ask(key, cost, max_wait) {
            if gate.is_watched() {
                label = gate.label(|writer| key.write_key(writer));
            }
            acquisition.push(Cow::Owned(gate.into_owned()), check);
        }
        Reservation { acquisition, caller: Caller { label, wording: self.wording() } }
    }

    /// `None` if no limit applies: the plan is unlimited, or a reload has removed the rule.
    fn ask(
        &self,
        key: &dyn AsKey,
        cost: u64,
        max_wait: Nanos,
    ) -> Option<(Cow<'_, Arc<ActiveRule>>, Check)> {
        let gate = match &self.rule {
            Rule::Own(gate) => Cow::Borrowed(gate),
            Rule::OfLayer(name, _) => Cow::Owned(self.engine.gate(name)?),
        };
        let plan = gate.settings.numbers_for(self.plan.as_deref())?;
        let max_wait = max_wait.min(gate.settings.max_wait.unwrap_or(FOREVER));
        let check = Check { key: key_id(&gate, key), cost, plan, max_wait };
        Some((gate, check))
    }

    fn wording(&self) -> Option<Wording> {
        match &self.rule {
            Rule::Own(_) => None,
            Rule::OfLayer(_, wording) => Some(Arc::clone(wording)),
        }
    }
}

fn key_id(gate: &ActiveRule, key: &dyn AsKey) -> KeyId {
    let mut writer = gate.key_writer();
    key.write_key(&mut writer);
    writer.finish()
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule = match &self.rule {
            Rule::Own(gate) => gate.settings.name,
            Rule::OfLayer(name, _) => name,
        };
        f.debug_struct("Limiter")
            .field("rule", &rule)
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}
