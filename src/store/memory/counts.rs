//! One rule's counts in memory: the path without a lock, and the way to the shard's lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::shard::Shard;
use super::stats::TableStats;
use super::sync::AtomicUsize;
use super::table::{Fingerprint, Slot};
use crate::algorithm::bucket::Bucket;
use crate::algorithm::{Algorithm, Booking};
use crate::clock::Clock;
use crate::config::key_writer::KeyId;
use crate::config::settings::RuleSettings;
use crate::store::check::{Check, Decision, Ending, Reason, Receipt, Status, UNKNOWN_WAIT};
use crate::time::Nanos;

pub(crate) struct Memory {
    keys: Arc<Keys>,
    /// The rule's numbers, if it is a bucket.
    bucket: Option<Bucket>,
    /// Words may be read in terms of `bucket` only while the keys are of this generation.
    generation: usize,
    max_queue: usize,
}

/// Outlives reloads.
struct Keys {
    shards: Box<[Shard]>,
    generation: AtomicUsize,
    census: TableStats,
}

/// A decision on a key's word alone.
#[derive(Clone, Copy)]
pub(crate) struct WordDecision<'a> {
    pub bucket: &'a Bucket,
    now: Nanos,
    full_at: u64,
    /// 0 if the cost was taken.
    pub wait: Nanos,
}

impl WordDecision<'_> {
    #[inline]
    pub(crate) fn status(&self) -> Status {
        Status::of(self.wait, false, Reason::OverLimit, self.bucket.level(self.full_at, self.now))
    }
}

impl Memory {
    pub(crate) fn new(settings: &RuleSettings, clock: Clock) -> Self {
        let RuleSettings { name, algorithm, max_keys, .. } = *settings;
        // Enough keys in each shard that all fill alike, and few enough that one grows in under 1 ms.
        let shards =
            (max_keys / 1024).min(64).max(max_keys / 16_384).clamp(1, 4096).next_power_of_two();
        let census = TableStats {
            rule: name,
            made_at: clock.now(),
            clock,
            shards,
            max_keys: max_keys.into(),
            keys: Default::default(),
            forgotten: Default::default(),
            open_breakers: 0.into(),
            reached_cap: Default::default(),
        };
        let shards =
            (0..shards).map(|_| Shard::new(algorithm, max_keys.div_ceil(shards))).collect();
        Self::over(Arc::new(Keys { shards, generation: AtomicUsize::new(0), census }), settings)
    }

    fn over(keys: Arc<Keys>, settings: &RuleSettings) -> Self {
        let bucket = match settings.algorithm {
            Algorithm::Bucket(bucket) => Some(bucket),
            _ => None,
        };
        Self {
            generation: keys.generation.load(Acquire),
            keys,
            bucket,
            max_queue: settings.max_queue,
        }
    }

    /// The same keys under new settings. Requests that still hold `self` count against the new numbers.
    pub(crate) fn carry_over(&self, old: &RuleSettings, new: &RuleSettings) -> Self {
        let Keys { shards, generation, census } = &*self.keys;
        census.max_keys.store(new.max_keys, Relaxed);
        if (old.algorithm, &old.plans) != (new.algorithm, &new.plans) {
            let successor = |from: &Algorithm| match old
                .plans
                .iter()
                .find(|(_, plan)| plan.as_deref() == Some(from))
            {
                _ if *from == old.algorithm => Some(new.algorithm),
                Some((name, _)) => new.plan(name)?.as_deref().copied(),
                None => None,
            };
            generation.fetch_add(1, AcqRel);
            shards.iter().for_each(|shard| shard.lock(census).convert(new.algorithm, successor));
        }
        Self::over(Arc::clone(&self.keys), new)
    }

    #[inline]
    fn locate(&self, key: KeyId) -> (Fingerprint, &Shard) {
        let key = Fingerprint::new(key as u64);
        (key, &self.keys.shards[key.shard(self.keys.shards.len())])
    }

    /// Takes from a plain bucket without a lock; a refusal writes nothing. `None` if the key is new,
    /// or is more than a word.
    #[inline(always)]
    pub(crate) fn take_from_word(&self, key: KeyId, cost: u64) -> Option<WordDecision<'_>> {
        let bucket = self.bucket.as_ref()?;
        let (key, shard) = self.locate(key);
        let departures = shard.table.departures();
        let mut place = shard.table.find(key)?;
        // After the word, which is then not from the future.
        let mut now = self.keys.census.clock.now();
        let mut is_now_fresh = true;
        loop {
            // After the word too, which is then this key's and in this generation's terms.
            if place.slot.is_locked()
                || shard.table.departures() != departures
                || self.keys.generation.load(Acquire) != self.generation
            {
                return None;
            }
            let word = place.slot.word();
            let wait = bucket.turn(word, now, cost) - now;
            if wait == 0 {
                let full_at = bucket.take(word, now, cost);
                if place.try_replace(Slot::new(key, full_at)) {
                    return Some(WordDecision { bucket, now, full_at, wait });
                }
                // A lost race is run again at once. An older time is safe to pass on, but not to refuse.
                is_now_fresh = false;
            } else if is_now_fresh {
                return Some(WordDecision { bucket, now, full_at: word, wait });
            } else {
                (now, is_now_fresh) = (self.keys.census.clock.now(), true);
            }
        }
    }

    #[inline]
    pub(crate) fn take(&self, check: &Check) -> Decision {
        self.answer_from_word(check).unwrap_or_else(|| self.take_locked(check))
    }

    #[inline]
    fn answer_from_word(&self, check: &Check) -> Option<Decision> {
        if check.plan.is_some() {
            return None;
        }
        let decision = self.take_from_word(check.key, check.cost)?;
        match decision.wait {
            0 => Some(Decision::Pass(
                Receipt::new(Booking { turn: decision.now, expires: 0 }, 0),
                decision.status().level,
            )),
            wait => (wait > check.max_wait).then(|| Decision::Refuse(decision.status())),
        }
    }

    fn take_locked(&self, check: &Check) -> Decision {
        let (key, shard) = self.locate(check.key);
        let mut shard = shard.lock(&self.keys.census);
        // A plain bucket's newcomer needs a slot and nothing else.
        if self.bucket.is_some()
            && check.plan.is_none()
            && let Some(answer) = shard.place(key).and_then(|_| self.answer_from_word(check))
        {
            return answer;
        }
        let answer = shard.update(key, check.plan.as_deref(), |entry, visit| {
            entry.take(visit, check, self.max_queue)
        });
        answer.unwrap_or(Decision::Refuse(Status::refused(Reason::TooManyKeys, UNKNOWN_WAIT)))
    }

    pub(crate) fn peek(&self, check: &Check) -> Status {
        let (key, shard) = self.locate(check.key);
        shard.lock(&self.keys.census).inspect(key, check.plan.as_deref(), |entry, visit| {
            entry.peek(visit, check, self.max_queue)
        })
    }

    pub(crate) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        let (key, shard) = self.locate(check.key);
        let mut shard = shard.lock(&self.keys.census);
        let only_returns = matches!(ending, Ending::Refund)
            || matches!(ending, Ending::Settle(actual) if actual <= check.cost);
        if shard.has(key) || !only_returns {
            shard.update(key, check.plan.as_deref(), |entry, visit| {
                entry.end(visit, check.cost, receipt, ending)
            });
        }
    }

    pub(crate) fn reset(&self, check: &Check) {
        let (key, shard) = self.locate(check.key);
        let mut shard = shard.lock(&self.keys.census);
        if shard.has(key) {
            shard.update(key, check.plan.as_deref(), |entry, _| entry.reset());
        }
    }

    /// Keys held, keys forgotten before they had recovered, and breakers not closed.
    pub(crate) fn census(&self) -> (usize, u64, usize) {
        let census = &self.keys.census;
        (
            census.keys.0.load(Relaxed),
            census.forgotten.0.load(Relaxed),
            census.open_breakers.load(Relaxed),
        )
    }
}
