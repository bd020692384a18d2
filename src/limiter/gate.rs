//! A rule at work: its settings, its counts in the store, and its tally.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::site::Options;
use crate::algorithm::Algorithm;
use crate::monitor::{Event, GaugeSnapshot, Outcome, RuleSnapshot, RuleTally};
use crate::store::{Counts, KeyId, KeyWriter, Memory, Settings, WordDecision};
use crate::time::Nanos;
use crate::timings::{Distribution, Timings};
use crate::{Clock, Reason};

/// What a site's gates share.
pub(super) struct Hall {
    pub options: Options,
    pub waiters: AtomicUsize,
}

pub(crate) struct Gate {
    /// Its place in the row.
    pub index: usize,
    pub settings: Settings,
    pub(super) counts: Counts,
    pub(super) tally: Arc<RuleTally>,
    /// Lower costs fit, and need nothing but the bucket: no shadowing and no settling.
    plain_costs_below: u64,
    ipv6_prefix: u8,
    hall: Arc<Hall>,
}

impl Gate {
    pub(super) fn new(
        index: usize,
        settings: Settings,
        ipv6_prefix: u8,
        hall: &Arc<Hall>,
        namesake: Option<&Self>,
    ) -> Self {
        let Options { store, clock, most_rejected, .. } = &hall.options;
        let same_counts = namesake.filter(|old| old.settings.counts_the_same_as(&settings));
        let counts =
            store.open(&settings, clock, same_counts.map(|old| (&old.counts, &old.settings)));
        // What a shadow rule would have refused must not show as refused once it is enforced.
        let same_tally = namesake.filter(|old| old.settings.shadow == settings.shadow);
        let tally = same_tally
            .map_or_else(|| Arc::new(RuleTally::new(*most_rejected)), |old| Arc::clone(&old.tally));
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
            tally,
            plain_costs_below,
            ipv6_prefix,
            hall: Arc::clone(hall),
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
    /// [`Passage`](super::Passage) for a key that it knows.
    #[inline(always)]
    pub(crate) fn plain(&self, cost: u64) -> Option<Plain<'_>> {
        match &self.counts {
            Counts::Memory(memory) if cost < self.plain_costs_below => {
                Some(Plain { gate: self, memory, cost })
            }
            _ => None,
        }
    }

    pub(super) fn clock(&self) -> &Clock {
        &self.hall.options.clock
    }

    /// Whether anything is left to do once a request has been admitted.
    #[inline]
    pub(super) fn follows_request(&self) -> bool {
        self.settings.settles
            || matches!(self.settings.algorithm, Algorithm::Concurrency(_) | Algorithm::Breaker(_))
    }

    /// Whether anyone wants to know whose request was refused or delayed.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        let options = &self.hall.options;
        options.observer.is_some()
            || options.most_rejected > 0
            || tracing::enabled!(tracing::Level::DEBUG)
    }

    /// Counts a refusal for `reason`, or else a delay.
    pub(super) fn report(
        &self,
        key: KeyId,
        reason: Option<Reason>,
        wait: Nanos,
        label: impl FnOnce() -> String,
    ) {
        let Settings { name: rule, shadow, .. } = self.settings;
        self.tally.count(if reason.is_some() { Outcome::Reject } else { Outcome::Delay });
        if reason.is_none() {
            self.tally.waits.record(wait);
        }
        if !self.is_watched() {
            return;
        }
        let event = Event { rule, key: label(), shadow, reason, wait };
        if let Some(reason) = reason {
            self.tally.count_refused_key(key, &event.key);
            // `?` quotes and escapes the key, which a client may have written.
            tracing::debug!(rule, key = ?event.key, ?reason, wait = ?event.wait(), shadow, "refused");
        }
        if let Some(observer) = &self.hall.options.observer {
            observer(&event);
        }
    }

    pub(super) fn snapshot(&self) -> RuleSnapshot {
        let tally = &self.tally;
        let (keys, keys_forgotten, open_breakers) =
            self.counts.memory().map_or((0, 0, 0), |memory| memory.census());
        RuleSnapshot {
            name: self.settings.name.to_owned(),
            shadow: self.settings.shadow,
            passed: tally.total(Outcome::Pass),
            delayed: tally.total(Outcome::Delay),
            rejected: tally.total(Outcome::Reject),
            cancelled: tally.cancelled.load(Relaxed),
            waiting: tally.waiting.load(Relaxed),
            waits: Timings(Distribution::of([&tally.waits])),
            keys,
            keys_forgotten,
            open_breakers,
            gauge: self
                .settings
                .limit
                .gauge()
                .map(|gauge| GaugeSnapshot { name: gauge.name().to_owned(), value: gauge.value() }),
            shed_share: if let Counts::Shed(shedder) = &self.counts {
                shedder.share_shed()
            } else {
                0.0
            },
            store_fallbacks: tally.store_fallbacks.load(Relaxed),
            most_rejected: tally.most_rejected(),
        }
    }
}

/// See [`Gate::plain`].
pub(crate) struct Plain<'a> {
    gate: &'a Gate,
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
            self.gate.tally.count(Outcome::Pass);
        }
        Some(decision)
    }
}

/// One of a site's limited places for waiters.
pub(super) struct Seat(Arc<Gate>);

impl Seat {
    pub(super) fn at(gate: &Arc<Gate>) -> Option<Self> {
        let Hall { waiters, options } = &*gate.hall;
        waiters
            .fetch_update(Relaxed, Relaxed, |waiters| {
                (waiters < options.max_waiters).then_some(waiters + 1)
            })
            .ok()?;
        gate.tally.waiting.fetch_add(1, Relaxed);
        Some(Self(Arc::clone(gate)))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.hall.waiters.fetch_sub(1, Relaxed);
        self.0.tally.waiting.fetch_sub(1, Relaxed);
    }
}
