//! What all shards of a rule share: its caps, and its totals.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

use crate::algorithm::{Evidence, KeyState, Learnt};
use crate::sync::Once;
use crate::time::Nanos;

/// The heap budget for a rule's sliding logs and windows: this many bytes for each of its `max_keys`,
/// and at least [`MIN_HEAP_BUDGET`]. Past it, they count in tenths of the period.
const HEAP_BYTES_PER_KEY: usize = 100;
const MIN_HEAP_BUDGET: usize = 12_000_000;

/// A rule with `fair_by` remembers about this many tenants, over all its keys.
const MAX_TENANTS: usize = 100_000;

#[derive(Default)]
pub(crate) struct TableStats {
    rule: String,
    pub(super) made_at: Nanos,
    pub(super) max_keys: AtomicUsize,
    pub keys: CachePadded<AtomicUsize>,
    /// Keys that were dropped at the cap before they had recovered.
    pub forgotten: AtomicU64,
    pub open_breakers: AtomicUsize,
    /// The sum of all keys' adaptive limits.
    pub adaptive_slots: AtomicU64,
    /// The sum of the keys' unloaded latencies, and how many keys have learnt one.
    learnt_latencies: (AtomicU64, AtomicU64),
    /// How many keys' adaptive limits are being enforced, and when the last of them would lapse.
    enforced: (AtomicUsize, AtomicU64),
    tenants: AtomicUsize,
    heap_bytes: AtomicUsize,
    key_cap_warning: Once,
    heap_warning: Once,
}

impl TableStats {
    pub(super) fn new(rule: &str, made_at: Nanos, max_keys: usize) -> Self {
        Self { rule: rule.to_owned(), made_at, max_keys: max_keys.into(), ..Self::default() }
    }

    /// Counts one more key, unless the rule is at its cap.
    pub(super) fn try_add_key(&self) -> bool {
        let max_keys = self.max_keys.load(Relaxed);
        let add_one = |keys| (keys < max_keys).then_some(keys + 1);
        self.keys.fetch_update(Relaxed, Relaxed, add_one).is_ok()
    }

    pub(super) fn note_forgotten(&self) {
        self.forgotten.fetch_add(1, Relaxed);
        if self.key_cap_warning.is_first() {
            tracing::warn!(
                rule = self.rule,
                "reached `max_keys`: forgetting the least used keys, and lock-outs if they fill the table"
            );
        }
    }

    /// The mean unloaded latency, over the keys that have learnt one.
    pub(crate) fn unloaded_latency(&self) -> Option<Nanos> {
        self.learnt_latencies.0.load(Relaxed).checked_div(self.learnt_latencies.1.load(Relaxed))
    }

    /// Whether any key's adaptive limit is enforced. An idle key is not updated, so `now` shows its lapse.
    pub(crate) fn is_enforced(&self, now: Nanos) -> bool {
        self.enforced.0.load(Relaxed) > 0 && now < self.enforced.1.load(Relaxed)
    }

    pub(super) fn has_many_tenants(&self) -> bool {
        self.tenants.load(Relaxed) >= MAX_TENANTS
    }

    pub(super) fn is_short_of_memory(&self) -> bool {
        let budget = self.max_keys.load(Relaxed).saturating_mul(HEAP_BYTES_PER_KEY);
        let is_short = self.heap_bytes.load(Relaxed) > budget.max(MIN_HEAP_BUDGET);
        if is_short && self.heap_warning.is_first() {
            let message = "counting in tenths of the period. Raise `max_keys` for more";
            tracing::warn!(rule = self.rule, "short of memory: {message}");
        }
        is_short
    }

    /// Updates the totals after a change of one key's state. An absent key has the default footprint.
    #[inline]
    pub(super) fn note_change(&self, before: Footprint, after: Footprint) {
        if before.heap_bytes != after.heap_bytes {
            self.heap_bytes.fetch_add(after.heap_bytes.wrapping_sub(before.heap_bytes), Relaxed);
        }
        if before.tenants != after.tenants {
            self.tenants.fetch_add(after.tenants.wrapping_sub(before.tenants), Relaxed);
        }
        if before.learnt != after.learnt {
            self.note_learning(before.learnt, after.learnt);
        }
        if before.is_open_breaker != after.is_open_breaker {
            self.note_breaker(after.is_open_breaker);
        }
    }

    fn note_learning(&self, before: Learnt, after: Learnt) {
        let ((sum, count), (keys, until)) = (&self.learnt_latencies, &self.enforced);
        self.adaptive_slots.fetch_add(after.slots.wrapping_sub(before.slots), Relaxed);
        sum.fetch_add(after.latency.wrapping_sub(before.latency), Relaxed);
        count.fetch_add(after.latency.min(1).wrapping_sub(before.latency.min(1)), Relaxed);
        until.fetch_max(after.enforced_until, Relaxed);
        if before.enforced_until == 0 && after.enforced_until > 0 {
            keys.fetch_add(1, Relaxed);
        } else if before.enforced_until > 0
            && after.enforced_until == 0
            && keys.fetch_sub(1, Relaxed) == 1
        {
            until.store(0, Relaxed);
            tracing::info!(rule = self.rule, "the adaptive limit is no longer enforced");
        }
    }

    /// Logs that a key's adaptive limit is now enforced, unless another key's is already.
    #[cold]
    pub(super) fn note_evidence(&self, evidence: Evidence, now: Nanos) {
        if !self.is_enforced(now) {
            tracing::warn!(rule = self.rule, "enforcing the adaptive limit: {evidence}");
        }
    }

    /// Logs for the rule and not for each key, so that many failing keys cannot flood the log.
    fn note_breaker(&self, is_open: bool) {
        let rule = self.rule.as_str();
        if is_open && self.open_breakers.fetch_add(1, Relaxed) == 0 {
            tracing::warn!(rule, "a breaker opened");
        } else if !is_open && self.open_breakers.fetch_sub(1, Relaxed) == 1 {
            tracing::info!(rule, "all breakers are closed again");
        }
    }
}

/// What one key adds to its rule's totals.
#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    pub heap_bytes: usize,
    is_open_breaker: bool,
    pub learnt: Learnt,
    tenants: usize,
}

impl Footprint {
    pub(super) fn of(state: &impl KeyState, queued_tenants: usize) -> Self {
        let (heap_bytes, tenants) = (state.heap_bytes(), state.tenants() + queued_tenants);
        Self {
            heap_bytes,
            is_open_breaker: state.is_open_breaker(),
            learnt: state.learnt(),
            tenants,
        }
    }
}
