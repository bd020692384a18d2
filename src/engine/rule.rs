//! A rule at work: its settings, its counts in the store, and its counters.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::runtime::Options;
use crate::algorithm::Algorithm;
use crate::clock::Clock;
use crate::config::key_writer::{KeyId, KeyWriter};
use crate::config::settings::RuleSettings;
use crate::monitor::counters::RuleCounters;
use crate::monitor::event::{Event, Outcome};
use crate::monitor::snapshot::{GaugeSnapshot, RuleSnapshot};
use crate::monitor::timings::{Distribution, Timings};
use crate::store::check::Reason;
use crate::store::memory::counts::{Memory, WordDecision};
use crate::store::rule_store::RuleStore;
use crate::time::Nanos;

/// What a engine's gates share.
pub(crate) struct Environment {
    pub options: Options,
    pub waiters: AtomicUsize,
}

pub(crate) struct ActiveRule {
    /// Its place in the row.
    pub index: usize,
    pub settings: RuleSettings,
    pub(crate) counts: RuleStore,
    pub(crate) counters: Arc<RuleCounters>,
    /// Lower costs fit, and need nothing but the bucket: no shadowing and no settling.
    plain_costs_below: u64,
    ipv6_prefix: u8,
    environment: Arc<Environment>,
}

impl ActiveRule {
    pub(crate) fn new(
        index: usize,
        settings: RuleSettings,
        ipv6_prefix: u8,
        environment: &Arc<Environment>,
        namesake: Option<&Self>,
    ) -> Self {
        let Options { store, clock, most_rejected, .. } = &environment.options;
        let same_counts = namesake.filter(|old| old.settings.counts_the_same_as(&settings));
        let counts =
            store.open(&settings, clock, same_counts.map(|old| (&old.counts, &old.settings)));
        // What a shadow rule would have refused must not show as refused once it is enforced.
        let same_tally = namesake.filter(|old| old.settings.shadow == settings.shadow);
        let counters = same_tally.map_or_else(
            || Arc::new(RuleCounters::new(*most_rejected)),
            |old| Arc::clone(&old.counters),
        );
        let algorithm = &settings.algorithm;
        let is_plain = !settings.shadow && !settings.settles && algorithm.capacity() > 0;
        let largest_fit = if algorithm.takes_any_cost() { u64::MAX } else { algorithm.capacity() };
        let plain_costs_below = match algorithm {
            Algorithm::Bucket(_) if is_plain => {
                largest_fit.min(settings.max_cost).saturating_add(1)
            }
            _ => 0,
        };
        Self {
            index,
            settings,
            counts,
            counters,
            plain_costs_below,
            ipv6_prefix,
            environment: Arc::clone(environment),
        }
    }

    #[inline]
    pub(crate) fn key_writer(&self) -> KeyWriter {
        self.counts.key_writer(self.ipv6_prefix)
    }

    pub(crate) fn label(&self, write: impl FnOnce(&mut KeyWriter)) -> String {
        KeyWriter::label(self.ipv6_prefix, write)
    }

    /// The short way for a request with no other gate: a plain bucket in memory needs no
    /// [`Acquisition`](super::Acquisition) for a key that it knows.
    #[inline(always)]
    pub(crate) fn plain(&self, cost: u64) -> Option<Plain<'_>> {
        match &self.counts {
            RuleStore::Memory(memory) if cost < self.plain_costs_below => {
                Some(Plain { gate: self, memory, cost })
            }
            _ => None,
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.environment.options.clock
    }

    /// Whether anything is left to do once a request has been admitted.
    #[inline]
    pub(crate) fn follows_request(&self) -> bool {
        self.settings.settles
            || matches!(self.settings.algorithm, Algorithm::Concurrency(_) | Algorithm::Breaker(_))
    }

    /// Whether anyone wants to know whose request was refused or delayed.
    #[inline]
    pub(crate) fn is_watched(&self) -> bool {
        let options = &self.environment.options;
        options.observer.is_some()
            || options.most_rejected > 0
            || tracing::enabled!(tracing::Level::DEBUG)
    }

    /// Counts a refusal for `reason`, or else a delay.
    pub(crate) fn report(
        &self,
        key: KeyId,
        reason: Option<Reason>,
        wait: Nanos,
        label: impl FnOnce() -> String,
    ) {
        let RuleSettings { name: rule, shadow, .. } = self.settings;
        self.counters.count(if reason.is_some() { Outcome::Reject } else { Outcome::Delay });
        if reason.is_none() {
            self.counters.waits.record(wait);
        }
        if !self.is_watched() {
            return;
        }
        let event = Event { rule, key: label(), shadow, reason, wait };
        if let Some(reason) = reason {
            self.counters.count_refused_key(key, &event.key);
            // `?` quotes and escapes the key, which a client may have written.
            tracing::debug!(rule, key = ?event.key, ?reason, wait = ?event.wait(), shadow, "refused");
        }
        if let Some(observer) = &self.environment.options.observer {
            observer(&event);
        }
    }

    pub(crate) fn snapshot(&self) -> RuleSnapshot {
        let counters = &self.counters;
        let (keys, keys_forgotten, open_breakers) =
            self.counts.memory().map_or((0, 0, 0), |memory| memory.census());
        RuleSnapshot {
            name: self.settings.name.to_owned(),
            shadow: self.settings.shadow,
            passed: counters.total(Outcome::Pass),
            delayed: counters.total(Outcome::Delay),
            rejected: counters.total(Outcome::Reject),
            cancelled: counters.cancelled.load(Relaxed),
            waiting: counters.waiting.load(Relaxed),
            waits: Timings(Distribution::of([&counters.waits])),
            keys,
            keys_forgotten,
            open_breakers,
            gauge: self
                .settings
                .limit
                .gauge()
                .map(|gauge| GaugeSnapshot { name: gauge.name().to_owned(), value: gauge.value() }),
            shed_share: if let RuleStore::Shed(shedder) = &self.counts {
                shedder.share_shed()
            } else {
                0.0
            },
            store_fallbacks: counters.store_fallbacks.load(Relaxed),
            most_rejected: counters.most_rejected(),
        }
    }
}

/// See [`ActiveRule::plain`].
pub(crate) struct Plain<'a> {
    gate: &'a ActiveRule,
    memory: &'a Memory,
    cost: u64,
}

impl<'a> Plain<'a> {
    #[inline(always)]
    pub(crate) fn key_writer(&self) -> KeyWriter {
        KeyWriter::fingerprint(self.gate.ipv6_prefix)
    }

    /// A pass is counted here. Anything else has changed nothing.
    #[inline(always)]
    pub(crate) fn take(&self, key: KeyId) -> Option<WordDecision<'a>> {
        let decision = self.memory.take_from_word(key, self.cost)?;
        if decision.wait == 0 {
            self.gate.counters.count(Outcome::Pass);
        }
        Some(decision)
    }
}

/// One of a engine's limited places for waiters.
pub(crate) struct WaiterSlot(Arc<ActiveRule>);

impl WaiterSlot {
    pub(crate) fn at(gate: &Arc<ActiveRule>) -> Option<Self> {
        let Environment { waiters, options } = &*gate.environment;
        waiters
            .fetch_update(Relaxed, Relaxed, |waiters| {
                (waiters < options.max_waiters).then_some(waiters + 1)
            })
            .ok()?;
        gate.counters.waiting.fetch_add(1, Relaxed);
        Some(Self(Arc::clone(gate)))
    }
}

impl Drop for WaiterSlot {
    fn drop(&mut self) {
        self.0.environment.waiters.fetch_sub(1, Relaxed);
        self.0.counters.waiting.fetch_sub(1, Relaxed);
    }
}
