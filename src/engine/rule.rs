//! A rule in force, and the counting of what it decides.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrayvec::ArrayString;
use tracing::level_filters::LevelFilter;

use super::options::{Environment, Options};
use super::rule_names::RuleNames;
use super::usage::Usage;
use crate::algorithm::Level;
use crate::clock::Clock;
use crate::config::{AsKey, CheckedPlan, CheckedRule, Gauge, IgnoredPlan, KeyId, KeyWriter, Plan};
use crate::monitor::counters::RuleCounters;
use crate::monitor::event::{Event, Outcome};
use crate::monitor::snapshot::{GaugeSnapshot, RuleSnapshot};
use crate::monitor::timings::{Distribution, Timings};
use crate::reason::Reason;
use crate::store::blocks::rule::RuleBlocks;
use crate::store::remote::store::RemoteStore;
use crate::store::{Check, RuleStore, Status};
use crate::sync::Once;
use crate::time::Nanos;

/// A rule's name, inline in a `Refusal`. It is short, since every caller's `Result` must have room for
/// a refusal. A name of over 24 bytes leaves it empty, and goes into the refusal's boxed details.
pub(super) type ShortName = ArrayString<24>;

/// A rule in force: the [`CheckedRule`] that it derefs to, with its keys' state and its counters.
///
/// The alignment keeps the `Arc`'s reference count, which requests with slots write, off the cache
/// lines that every request reads.
#[repr(align(128))]
pub(crate) struct ActiveRule {
    /// Its place in the order that requests pass the rules.
    pub index: usize,
    checked: Arc<CheckedRule>,
    pub store: RuleStore,
    pub blocks: Arc<RuleBlocks>,
    /// Whether its keys are hashed to digests. Under a shared store even a local rule's are, since its bans are shared.
    pub has_digests: bool,
    pub counters: Arc<RuleCounters>,
    pub(super) environment: Arc<Environment>,
    pub(super) short_name: ShortName,
    /// The names of all rules in its policy.
    names: Arc<RuleNames>,
    pub warnings: Warnings,
}

/// Warnings about requests that lack a key, peer address or tenant. Each is logged once per reload.
#[derive(Default)]
pub(crate) struct Warnings {
    pub missing_key: Once,
    pub missing_peer: Once,
    pub missing_tenant: Once,
}

impl Deref for ActiveRule {
    type Target = CheckedRule;

    #[inline]
    fn deref(&self) -> &CheckedRule {
        &self.checked
    }
}

impl ActiveRule {
    /// `previous` is the rule of the same name before a reload.
    pub(super) fn new(
        index: usize,
        mut checked: Arc<CheckedRule>,
        environment: &Arc<Environment>,
        names: &Arc<RuleNames>,
        previous: Option<&Self>,
    ) -> Self {
        let Options { store, clock, most_rejected, max_waiters, .. } = &environment.options;
        if checked.fair_by.is_some() {
            // The rule's fair queue must fill up before the waiting room, which ignores tenants.
            Arc::make_mut(&mut checked).max_queue = checked.max_queue.min(max_waiters.div_ceil(2));
        }
        if store.shares(&checked) {
            Arc::make_mut(&mut checked).is_shared = true;
        }
        let same_counts = previous.filter(|old| old.counts_the_same_as(&checked));
        // What a shadow rule would have refused must not show as refused once it is enforced.
        let counters = match previous {
            Some(old) if old.shadow == checked.shadow => Arc::clone(&old.counters),
            _ => Arc::new(RuleCounters::new(*most_rejected)),
        };
        Self {
            index,
            store: store.open(&checked, clock, same_counts.map(|old| &old.store)),
            blocks: environment.blocks.rule(checked.name),
            has_digests: store.remote().is_some(),
            counters,
            environment: Arc::clone(environment),
            short_name: ShortName::from(&checked.name).unwrap_or_default(),
            names: Arc::clone(names),
            warnings: Warnings::default(),
            checked,
        }
    }

    /// The key's hash: a fingerprint, or a digest if the rule [has those](Self::has_digests).
    #[inline(always)]
    pub(crate) fn key_id(&self, key: &impl AsKey) -> KeyId {
        self.key_id_of(|writer| key.write_key(writer)).0
    }

    /// Like [`Self::key_id`], for the key that `write` writes. Also returns the result of `write`.
    #[inline(always)]
    pub(crate) fn key_id_of<T>(&self, write: impl FnOnce(&mut KeyWriter) -> T) -> (KeyId, T) {
        if self.has_digests {
            return KeyWriter::digest(self.prefixes, write);
        }
        KeyWriter::fingerprint(self.prefixes, write)
    }

    /// The `Check` for a limiter's call. Under a global rule with `fair_by`, `key` is the call's tenant.
    /// Under any other global rule a key other than `()` is a mistake, which [`Self::accepts_key`] detects.
    #[inline(always)]
    pub(crate) fn check_for(
        &self,
        key: &impl AsKey,
        cost: u64,
        plan: CheckedPlan,
        max_wait: Nanos,
    ) -> Check {
        let (key, tenant) = match (self.key_id(key), &self.fair_by) {
            (tenant, Some(_)) if self.key.is_global() => (self.key_id(&()), Some(tenant as u64)),
            // The call brings the rule's own key, so its tenant is unknown.
            (key, Some(_)) => (key, Some(0)),
            (key, None) => (key, None),
        };
        Check { key, tenant, cost, plan, max_wait }
    }

    /// Whether `key` is valid here. A global rule has room only for `()`, and another key would evict it.
    #[inline]
    pub(crate) fn accepts_key(&self, key: KeyId) -> bool {
        !self.key.is_global() || key == self.key_id(&())
    }

    /// Returns `NeedlessKey`, and logs it once, if a limiter's call gives a key to a global rule.
    #[inline]
    pub(crate) fn needless_key(&self, check: &Check) -> Option<Reason> {
        (!self.accepts_key(check.key)).then(|| self.log_needless_key())
    }

    #[cold]
    fn log_needless_key(&self) -> Reason {
        if self.counters.needless_key_error.is_first() {
            tracing::error!(rule = self.name.as_str(), "{}", Reason::NeedlessKey);
        }
        Reason::NeedlessKey
    }

    /// Whether both are the same rule of one layer or limiter, perhaps before and after a reload.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.environment, &other.environment) && self.name == other.name
    }

    /// The key that `write` writes, for people to read.
    pub(crate) fn label(&self, write: impl FnOnce(&mut KeyWriter)) -> String {
        KeyWriter::label(self.prefixes, self.show_key, write)
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.environment.options.clock
    }

    /// Whether an observer, `most_rejected` or the debug log needs the key of a refused or delayed request.
    #[inline(always)]
    pub(crate) fn is_watched(&self) -> bool {
        let Options { observer, most_rejected, .. } = &self.environment.options;
        let may_be_logged = LevelFilter::current() >= LevelFilter::DEBUG;
        observer.is_some() || *most_rejected > 0 || (may_be_logged && is_logged())
    }

    /// The refusal of a cost that can never pass, with the key's level if that needs no round trip.
    #[cold]
    pub(crate) fn never_fits(&self, check: Check) -> Status {
        let has_counts = check.plan.numbers.capacity > 0;
        let status = if has_counts { self.store.peek(&check) } else { None };
        Status { refusal: Some(Reason::NeverFits), ..status.unwrap_or_default() }
    }

    /// The rule's numbers under `plan`, or its own if there is no plan. `None` if the plan is unlimited.
    #[inline]
    pub(crate) fn resolve_plan(&self, plan: Option<&Plan>) -> Option<CheckedPlan> {
        if plan.is_none() {
            return Some(self.own_plan);
        }
        self.checked.resolve_plan(plan, &|cause| self.count_ignored_plan(cause))
    }

    /// Each kind of cause gets a warning of its own. Otherwise a plan name that is left out on purpose
    /// would use up the warning, and hide a real mistake.
    pub(crate) fn count_ignored_plan(&self, cause: IgnoredPlan<'_>) {
        const RESULT: &str = "such requests get the rule's own numbers";
        if matches!(cause, IgnoredPlan::ForOtherRule(name) if self.names.exists_anywhere(name)) {
            return;
        }
        self.counters.count_ignored_plan();
        let rule = self.name.as_str();
        match cause {
            IgnoredPlan::Unknown(name) if self.counters.unknown_plan_warning.is_first() => {
                // A client may have written the name.
                let plan = String::from_utf8_lossy(&name[..name.len().min(64)]);
                tracing::warn!(rule, ?plan, "`plans` has no plan of this name: {RESULT}");
            }
            IgnoredPlan::Unsuitable(cause) if self.counters.unsuitable_plan_warning.is_first() => {
                let fix = "`Plan::for_rule` gives each rule its own";
                tracing::warn!(rule, %cause, "a plan does not suit the rule: {RESULT}. {fix}");
            }
            IgnoredPlan::ForOtherRule(name) if self.counters.unknown_rule_warning.is_first() => {
                let fix = "check its spelling";
                tracing::warn!(rule, for_rule = ?name, "`Plan::for_rule` names a rule that does not exist: {fix}");
            }
            _ => {}
        }
    }

    /// The layer's shared store, which has the rule's bans even if its counts are local.
    pub(super) fn remote(&self) -> Option<&Arc<RemoteStore>> {
        self.environment.options.store.remote()
    }

    /// Waits until the first reading of a shared store's bans has succeeded or failed.
    pub(crate) async fn bans_loaded(&self) {
        self.environment.blocks.loaded().await;
    }

    /// Whether this process may have locked out or paused one of the rule's keys in the last `time`.
    pub(super) fn may_have_blocked_within(&self, time: Nanos) -> bool {
        let since = self.clock().now().saturating_sub(time);
        self.block_for.is_some() || self.counters.last_blocked_before.load(Relaxed) > since
    }

    /// `None` for a limit that gives clients no allowance.
    #[inline(always)]
    pub(super) fn usage(&self, check: &Check, level: Level) -> Option<Usage> {
        self.limit.has_quota.then(|| {
            let mut usage = Usage::from_level(check.plan.numbers, self.limit.refills, level);
            usage.counts_bytes = self.counts_bytes;
            usage
        })
    }

    #[inline]
    pub(crate) fn count_pass(&self) {
        self.counters.count(Outcome::Pass);
    }

    /// Counts a refusal, or a delay if the status has none. `label` gives the readable key, and is
    /// called only if the rule [is watched](Self::is_watched) or the key has just been found locked out.
    #[inline(always)]
    pub(crate) fn count_event(
        &self,
        key: KeyId,
        Status { refusal: reason, wait, level }: Status,
        label: impl FnOnce(&Self) -> String,
    ) {
        if reason.is_some() {
            self.counters.count(Outcome::Reject);
        } else {
            self.counters.count(Outcome::Delay);
            self.counters.waits.record(wait);
        }
        let may_be_locked_out = match reason {
            Some(Reason::OverLimit) => self.block_for.is_some(),
            reason => reason == Some(Reason::Blocked),
        };
        // The wait may be that of a window which outlasts the block.
        let blocked_for = wait.min(level.grows_in);
        let needs_label = may_be_locked_out && self.lacks_label(key, blocked_for);
        if needs_label || self.is_watched() {
            let label = label(self);
            if needs_label {
                self.note_lock_out(key, label.clone(), blocked_for);
            }
            self.emit_event(key, label, reason, wait);
        }
    }

    /// Whether a listing could not name a key that may be locked out for `time`. Any refusal under a lock-out
    /// tells its label, so one that the store has lost, or that an older release has set, is listed again.
    #[cold]
    fn lacks_label(&self, key: KeyId, time: Nanos) -> bool {
        let ends = self.blocks.now().saturating_add(time);
        self.blocks.banned_for(key) == 0
            && self.blocks.labels().get(key).is_none_or(|it| it.until < ends)
    }

    /// The `label` is empty if a limiter's call has not kept it.
    #[cold]
    pub(super) fn note_lock_out(&self, key: KeyId, label: String, time: Nanos) {
        let Some(label) = Some(label).filter(|label| !label.is_empty()) else { return };
        let mut labels = self.blocks.labels();
        let remote = self.remote().filter(|_| self.is_shared);
        labels.unwritten.extend(remote.map(|_| key));
        labels.insert(key, label.into(), self.blocks.now().saturating_add(time));
        remote.inspect(|remote| remote.blocks().write_labels());
    }

    #[cold]
    fn emit_event(&self, key: KeyId, label: String, reason: Option<Reason>, wait: Nanos) {
        let CheckedRule { name, shadow, .. } = *self.checked;
        let event = Event { rule: name, key: label, shadow, reason, wait };
        if let Some(reason) = reason {
            self.counters.count_refused_key(key, &event.key);
            // `?` quotes and escapes the key, which a client may have written.
            tracing::debug!(rule = event.rule(), key = ?event.key, ?reason, wait = ?event.wait(), shadow, "refused");
        }
        if let Some(observer) = &self.environment.options.observer {
            observer(&event);
        }
    }

    /// Warns if a reload to `next` leaves this rule's bans with no effect.
    pub(super) fn check_bans_carry_over(&self, next: Option<&Self>) {
        let keys = |rule: &Self| (rule.key.to_string(), rule.prefixes, rule.shadow);
        let may_lose_effect = next.is_none_or(|next| keys(next) != keys(self)) && !self.shadow;
        if let bans @ 1.. = if may_lose_effect { self.blocks.bans().len() } else { 0 } {
            let change = "the rule is gone, or has another key, or is now a shadow rule";
            tracing::warn!(
                rule = self.name.as_str(),
                bans,
                "{change}, so its bans may no longer refuse anyone"
            );
        }
    }

    pub(super) fn snapshot(&self) -> RuleSnapshot {
        let (counters, stats) = (&self.counters, self.store.table_stats());
        let read = |of: &Gauge| GaugeSnapshot { name: of.name().to_owned(), value: of.value() };
        RuleSnapshot {
            name: self.name.to_string(),
            shadow: self.shadow,
            passed: counters.total(Outcome::Pass),
            delayed: counters.total(Outcome::Delay),
            rejected: counters.total(Outcome::Reject),
            cancelled: counters.cancelled.load(Relaxed),
            queue_drops: counters.queue_drops.load(Relaxed),
            adaptive_limit: stats
                .filter(|_| self.limit.is_adaptive())
                .map(|stats| stats.adaptive_slots.load(Relaxed)),
            adaptive_enforced: stats.is_some_and(|stats| stats.is_enforced(self.clock().now())),
            unloaded_latency: stats
                .and_then(|stats| stats.unloaded_latency())
                .map(Duration::from_nanos),
            waiting: counters.waiting.load(Relaxed),
            waits: Timings(Distribution::of([&counters.waits])),
            keys: stats.map_or(0, |stats| stats.keys.load(Relaxed)),
            keys_forgotten: stats.map_or(0, |stats| stats.forgotten.load(Relaxed)),
            open_breakers: stats.map_or(0, |stats| stats.open_breakers.load(Relaxed)),
            gauge: self.limit_as_written.gauge().map(read),
            shed_share: self.store.share_shed(),
            store_fallbacks: counters.store_fallbacks.load(Relaxed),
            plans_ignored: counters.plans_ignored(),
            most_rejected: counters.most_rejected(),
        }
    }
}

#[cold]
fn is_logged() -> bool {
    tracing::enabled!(tracing::Level::DEBUG)
}
