use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::permit::Permit;
use super::reservation::{CallContext, Reservation};
use super::rule_id::Registration;
use crate::algorithm::Level;
use crate::clock::CachedTime;
use crate::config::{AsKey, CheckedPlan, KeyId, KeyWriter, Plan};
use crate::engine::{Acquisition, ActiveRule, Charge, Engine, Grant, LayerStyle, Refusal};
use crate::error::Error;
use crate::http::{RateLimitLayer, StyleSource};
use crate::monitor::snapshot::Snapshot;
use crate::reason::Reason;
use crate::store::{Check, Decision, Receipt, Status};
use crate::time::{FOREVER, Nanos, nanos};

type Admission = Result<Permit, Refusal>;

/// The key of a call under an unlimited plan, which only a ban can refuse.
pub(super) struct Unlimited(pub KeyId);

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
    pub(super) engine: Arc<Engine>,
    rule: RuleSource,
    plan: Option<Arc<Plan>>,
}

#[derive(Clone)]
enum RuleSource {
    Own(Arc<ActiveRule>, Arc<Registration>),
    /// The rule is looked up by its name at each call, so that the limiter follows reloads.
    Layer(Arc<str>, LayerStyle),
}

impl RateLimitLayer {
    /// A rule's limiter: to apply a [manual](crate::Key::manual) rule, or to look up, block or reset
    /// any rule's keys.
    ///
    /// It follows reloads, and passes everything while the policy has no rule of that name. That is
    /// logged, and counted in [`Snapshot::calls_without_rule`].
    pub fn limiter(&self, rule: &str) -> Result<Limiter, Error> {
        let state = Arc::clone(&self.mode.0);
        let engine = Arc::clone(&state.engine);
        if engine.rule(rule).is_none() {
            let policy = &state.policy.load().policy;
            let names: Vec<_> = policy.0.rules.iter().map(|rule| rule.name).collect();
            let message = format!("the policy has no rule {rule:?}, expected one of {names:?}");
            return Err(Error::new(message));
        }
        let style = Arc::new(StyleSource(Box::new(move || state.policy.load().style.clone())));
        Ok(Limiter { engine, rule: RuleSource::Layer(rule.into(), style), plan: None })
    }
}

impl Limiter {
    pub(crate) fn own(engine: Arc<Engine>, rule: Arc<ActiveRule>) -> Self {
        let registration = Arc::new(Registration::new(&rule));
        Self { engine, rule: RuleSource::Own(rule, registration), plan: None }
    }

    /// A limiter that shares this one's counts, and applies a customer's plan to them.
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

    /// [`try_acquire`](Self::try_acquire) for limits in memory, with no runtime. On a shared limit
    /// it refuses with [`Reason::NeedsAsync`].
    #[inline(always)]
    pub fn try_acquire_sync(&self, key: impl AsKey, cost: u64) -> Result<Permit, Refusal> {
        if let (RuleSource::Own(rule, registration), None) = (&self.rule, &self.plan)
            && let Some(store) = rule.store.lock_free()
            && !rule.has_digests
            && !rule.blocks.may_have_bans()
        {
            let (id, ()) = KeyWriter::fingerprint(rule.prefixes, |writer| key.write_key(writer));
            let check = Check::plain(rule, id, cost);
            if rule.fits(cost, &check.plan)
                && let Some((receipt, status)) =
                    store.acquire_lock_free(&check, &mut CachedTime::default())
            {
                if status.refusal.is_some() {
                    return refuse(rule, &key, &check, status);
                }
                rule.count_pass();
                let mut charge = Charge::new(rule, check);
                charge.note_grant(receipt, status.level);
                return Ok(Permit::from_charge(&charge, Some(registration.0)));
            }
        }
        // The result is unwrapped and wrapped again, so that no call gets the address of ours. The compiler
        // can then keep the fast path's result in registers, and leave out what the caller does not read.
        #[expect(clippy::needless_question_mark, reason = "it saves a quarter of the instructions")]
        Ok(self.decide_now(key, cost)?)
    }

    /// The general path of [`Self::try_acquire_sync`]. With one rule and no waiting there is nothing to
    /// roll back or resume, so no `Acquisition` is needed.
    #[inline(never)]
    fn decide_now(&self, key: impl AsKey, cost: u64) -> Admission {
        let Some(rule) = self.rule_in_force() else { return Ok(Permit::EMPTY) };
        let plan = self.plan_under(&rule);
        let check = rule.check_for(&key, cost, plan.unwrap_or(rule.own_plan), 0);
        let banned_for = rule.blocks.banned_for(check.key);
        let status = match plan.and_then(|_| rule.needless_key(&check)) {
            Some(reason) => Status::refused(reason, 0),
            None if plan.is_none() && banned_for == 0 => return Ok(Permit::EMPTY),
            None if plan.is_none() => Status::default().banned_for(banned_for),
            None if !rule.fits(cost, &check.plan) => rule.never_fits(check),
            None if banned_for > 0 => rule.status_under_ban(&check, banned_for),
            None => match rule.store.acquire(&check, &mut CachedTime::default()) {
                Some(Decision::Pass(receipt, level)) => {
                    return Ok(self.permit(&rule, check, receipt, level));
                }
                Some(Decision::Refuse(status)) => status,
                None => Status::refused(Reason::NeedsAsync, 0),
                Some(Decision::Wait(..)) => unreachable!("its `max_wait` is 0"),
            },
        };
        refuse(&rule, &key, &check, status).map_err(|refusal| refusal.with_style(self.style()))
    }

    /// Counts a pass of [`Self::decide_now`], and makes its permit.
    #[inline(always)]
    fn permit(
        &self,
        rule: &Arc<ActiveRule>,
        check: Check,
        receipt: Receipt,
        level: Level,
    ) -> Permit {
        rule.count_pass();
        let mut charge = Charge::new(rule, check);
        charge.note_grant(receipt, level);
        if rule.outlasts_admission() {
            let mut grant = Grant::EMPTY;
            grant.add(&{ charge });
            return Permit::from_grant(grant, rule.limit.has_slots().then_some(rule));
        }
        let id = if let RuleSource::Own(_, own) = &self.rule { Some(own.0) } else { None };
        Permit::from_charge(&charge, id)
    }

    /// As [`RateLimitLayer::close`]. For a layer's rule, it closes the whole layer.
    pub fn close(&self) {
        self.engine.close();
    }

    /// As [`RateLimitLayer::flush`].
    pub async fn flush(&self) -> Result<(), Error> {
        self.engine.flush().await
    }

    /// What it has counted; for a layer's rule, the whole layer's counts.
    pub fn snapshot(&self) -> Snapshot {
        self.engine.snapshot()
    }

    /// Hands the counts to the `metrics` recorder now. See [`Builder::metrics`](crate::Builder::metrics).
    #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
    pub fn publish_metrics(&self) {
        self.engine.publish_metrics();
    }

    /// Hashes and labels the key, so that the call's future need not borrow it. Nothing is taken yet.
    pub(super) fn prepare(&self, key: &impl AsKey, cost: u64, max_wait: Nanos) -> Reservation {
        let (mut acquisition, mut context) = (Acquisition::new(), self.context());
        if let Some((rule, check)) = self.rule_and_check(key, cost, max_wait) {
            context.add_label(&rule, key);
            match check {
                Ok(check) => {
                    let refusal = rule.needless_key(&check);
                    acquisition.push(rule, check, refusal);
                }
                Err(Unlimited(key)) if rule.blocks.may_have_bans() => {
                    acquisition.push_unlimited(rule, key)
                }
                Err(_) => {}
            }
        }
        Reservation { acquisition, context }
    }

    pub(super) fn context(&self) -> CallContext {
        CallContext { labels: Vec::new(), style: self.style().cloned() }
    }

    /// Fails if a reload has removed the rule.
    pub(crate) fn rule(&self) -> Result<Arc<ActiveRule>, Error> {
        let removed = |name| Error::new("a reload has removed it").in_rule(name);
        match &self.rule {
            RuleSource::Own(rule, _) => Ok(Arc::clone(rule)),
            RuleSource::Layer(name, _) => self.engine.rule(name).ok_or_else(|| removed(name)),
        }
    }

    /// The rule for a call. `None` if a reload has removed it, which is counted.
    #[inline(always)]
    pub(super) fn rule_in_force(&self) -> Option<Cow<'_, Arc<ActiveRule>>> {
        match &self.rule {
            RuleSource::Own(rule, _) => Some(Cow::Borrowed(rule)),
            RuleSource::Layer(name, _) => self.engine.rule_for_limiter(name).map(Cow::Owned),
        }
    }

    /// `None` if the plan is unlimited.
    #[inline(always)]
    pub(super) fn plan_under(&self, rule: &ActiveRule) -> Option<CheckedPlan> {
        rule.resolve_plan(self.plan.as_deref())
    }

    /// `None` if a reload has removed the rule.
    pub(super) fn rule_and_check(
        &self,
        key: &impl AsKey,
        cost: u64,
        max_wait: Nanos,
    ) -> Option<(Arc<ActiveRule>, Result<Check, Unlimited>)> {
        let rule = self.rule_in_force()?.into_owned();
        let (plan, max_wait) =
            (self.plan_under(&rule), max_wait.min(rule.max_wait.unwrap_or(FOREVER)));
        let check = rule.check_for(key, cost, plan.unwrap_or(rule.own_plan), max_wait);
        Some((rule, plan.map(|_| check).ok_or(Unlimited(check.key))))
    }

    fn style(&self) -> Option<&LayerStyle> {
        if let RuleSource::Layer(_, style) = &self.rule { Some(style) } else { None }
    }
}

/// Counts a refusal by a limiter's rule. A shadow rule lets the call through all the same.
#[inline(always)]
fn refuse(rule: &ActiveRule, key: &impl AsKey, check: &Check, status: Status) -> Admission {
    let reason = status.refusal.unwrap_or(Reason::OverLimit);
    let label = |rule: &ActiveRule| rule.label(|writer| key.write_key(writer));
    rule.count_event(check.key, Status { refusal: Some(reason), ..status }, label);
    if rule.shadow {
        return Ok(Permit::EMPTY);
    }
    Err(Refusal::new(rule, check, status))
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule: &str = match &self.rule {
            RuleSource::Own(rule, _) => &rule.name,
            RuleSource::Layer(name, _) => name,
        };
        let mut limiter = f.debug_struct("Limiter");
        limiter.field("rule", &rule).field("plan", &self.plan).finish_non_exhaustive()
    }
}
