//! Counters that a request can increment without contending with other threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use crossbeam_utils::CachePadded;

use super::event::Outcome;
use super::snapshot::KeySnapshot;
use super::striped::Striped;
use super::timings::{Distribution, Histogram};
use super::top_keys::TopKeys;
use crate::clock::Clock;
use crate::config::key_writer::KeyId;
use crate::sync::{Once, lock};
use crate::time::Nanos;

/// The index of the count of ignored plans in a stripe, after the counts of the three outcomes.
const IGNORED_PLANS: usize = 3;

/// What one rule has done. It outlives reloads that keep the rule's name.
#[derive(Default)]
pub(crate) struct RuleCounters {
    /// Made at the first request, so that an unused rule takes little memory.
    counts: OnceLock<Striped<CachePadded<[AtomicU64; IGNORED_PLANS + 1]>>>,
    pub cancelled: AtomicU64,
    pub queue_drops: AtomicU64,
    pub waiting: AtomicUsize,
    pub waits: Histogram,
    /// Decisions made without the store, because it was out of reach or the queue to it was too long.
    pub store_fallbacks: AtomicU64,
    pub unknown_plan_warning: Once,
    pub unsuitable_plan_warning: Once,
    pub unknown_rule_warning: Once,
    pub needless_key_error: Once,
    pub upgrade_error: Once,
    pub ambiguous_settle_warning: Once,
    /// How many of a limiter's first concurrency permits have been timed, to detect permits that
    /// are dropped at once.
    pub timed_permits: AtomicU64,
    /// How many of the timed permits were dropped at once.
    pub dropped_permits: AtomicU64,
    pub dropped_permit_warning: Once,
    /// The time just after this process last paused a key for an upstream's retry time, or 0.
    pub last_blocked_before: AtomicU64,
    /// Until this time an adaptive rule's requests yield to the runtime, because a call has blocked its thread.
    pub yields_until: AtomicU64,
    most_rejected: Option<Box<Mutex<TopKeys>>>,
}

impl RuleCounters {
    pub(crate) fn new(most_rejected: usize) -> Self {
        let most_rejected =
            (most_rejected > 0).then(|| Box::new(Mutex::new(TopKeys::new(most_rejected))));
        Self { most_rejected, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn count(&self, outcome: Outcome) {
        self.add_one(outcome as usize);
    }

    pub(crate) fn count_ignored_plan(&self) {
        self.add_one(IGNORED_PLANS);
    }

    #[inline(always)]
    fn add_one(&self, index: usize) {
        let stripes = self.counts.get_or_init(|| Striped::new(CachePadded::default));
        let counter = &stripes.mine()[index];
        // A counter with one writer needs no atomic addition, which would be a quarter of a decision's time.
        if stripes.is_mine_alone() {
            counter.store(counter.load(Relaxed) + 1, Relaxed);
        } else {
            counter.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn total(&self, outcome: Outcome) -> u64 {
        self.sum(outcome as usize)
    }

    pub(crate) fn plans_ignored(&self) -> u64 {
        self.sum(IGNORED_PLANS)
    }

    fn sum(&self, index: usize) -> u64 {
        let stripes = self.counts.get().into_iter().flat_map(Striped::iter);
        stripes.map(|stripe| stripe[index].load(Relaxed)).sum()
    }

    pub(crate) fn count_refused_key(&self, key: KeyId, label: &str) {
        if let Some(most_rejected) = &self.most_rejected {
            lock(most_rejected).count(key, label);
        }
    }

    /// The most rejected keys that have this `label`.
    pub(crate) fn rejected_as(&self, label: &str) -> Vec<KeyId> {
        self.most_rejected.iter().flat_map(|keys| lock(keys).find(label)).collect()
    }

    pub(crate) fn most_rejected(&self) -> Vec<KeySnapshot> {
        let keys = self.most_rejected.iter().flat_map(|keys| lock(keys).list());
        keys.map(|(key, rejected)| KeySnapshot { key, rejected }).collect()
    }
}

/// What the inner service has done.
pub(crate) struct CallCounters(Striped<Arc<CachePadded<Calls>>>);

#[derive(Default)]
struct Calls {
    /// Present if responses are timed.
    clock: Option<Clock>,
    failures: AtomicU64,
    response_times: Histogram,
}

/// A guard for one request in progress. It holds an `Arc` of a stripe, so the reference counts give
/// the number of such requests.
pub(crate) struct InProgress {
    calls: Arc<CachePadded<Calls>>,
    started: Nanos,
}

impl CallCounters {
    pub(crate) fn new(clock: Option<&Clock>) -> Self {
        let calls = || Calls { clock: clock.cloned(), ..Calls::default() };
        Self(Striped::new(|| Arc::new(CachePadded::new(calls()))))
    }

    #[inline]
    pub(crate) fn start(&self) -> InProgress {
        let calls = Arc::clone(self.0.mine());
        InProgress { started: calls.clock.as_ref().map_or(0, read), calls }
    }

    pub(crate) fn in_progress(&self) -> usize {
        self.0.iter().map(|stripe| Arc::strong_count(stripe) - 1).sum()
    }

    pub(crate) fn failures(&self) -> u64 {
        self.0.iter().map(|stripe| stripe.failures.load(Relaxed)).sum()
    }

    pub(crate) fn response_times(&self) -> Distribution {
        Distribution::of(self.0.iter().map(|stripe| &stripe.response_times))
    }
}

/// Reads the clock. Never inlined, because most layers do not time responses.
#[inline(never)]
fn read(clock: &Clock) -> Nanos {
    clock.now()
}

impl InProgress {
    #[inline]
    pub(crate) fn responded(&self) {
        let Calls { clock, response_times, .. } = &**self.calls;
        if let Some(clock) = clock {
            response_times.record(read(clock).saturating_sub(self.started));
        }
    }

    pub(crate) fn failed(&self) {
        self.calls.failures.fetch_add(1, Relaxed);
    }
}
