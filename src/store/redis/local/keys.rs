//! The keys at which this process has anything going.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::holds::HoldLeases;
use super::leases::{LeaseRef, Leases};
use super::turns::Turns;
use crate::config::key_writer::KeyId;
use crate::sync::lock;
use crate::time::{MILLISECOND, Nanos};

/// How many keys' waiters are polled for in a round. With more keys than that, they take turns.
const POLLS_PER_ROUND: usize = 32;
/// Prefetched tokens go back after this long.
const KEEP_PREFETCHED: Nanos = 250 * MILLISECOND;

#[derive(Default)]
pub(crate) struct LocalKeys(Mutex<HashMap<KeyId, LocalKey>>);

#[derive(Default)]
pub(crate) struct LocalKey {
    pub turns: Turns,
    pub leases: Leases,
    pub holds: HoldLeases,
    pub prefetched: Prefetched,
    /// Takes on their way that may join the queue or prefetch.
    pub in_flight: usize,
}

#[derive(Default)]
pub(crate) struct Prefetched {
    pub tokens: u64,
    pub since: Nanos,
    pub remaining_in_redis: u64,
}

/// Counts a take in [`LocalKey::in_flight`] until it is dropped.
pub(crate) struct PendingTake(Arc<LocalKeys>, KeyId);

/// What a round of upkeep has to send.
#[derive(Default)]
pub(crate) struct Upkeep {
    pub renewals: Vec<LeaseRef>,
    pub hold_renewals: Vec<(KeyId, u16)>,
    pub unspent_tokens: Vec<(KeyId, u64)>,
    pub has_keys_left: bool,
}

impl LocalKey {
    /// How many more requests may wait.
    pub(crate) fn room(&mut self, max_queue: usize, now: Nanos) -> usize {
        self.turns.expire(now);
        self.turns.room(max_queue).saturating_sub(self.leases.waiting())
    }

    fn is_empty(&self) -> bool {
        self.turns.is_empty()
            && self.leases.is_empty()
            && self.holds.is_empty()
            && self.prefetched.tokens == 0
            && self.in_flight == 0
    }
}

impl LocalKeys {
    /// A key is stored only while it has something.
    pub(crate) fn with<R>(&self, key: KeyId, work: impl FnOnce(&mut LocalKey) -> R) -> R {
        match lock(&self.0).entry(key) {
            Entry::Occupied(mut entry) => {
                let result = work(entry.get_mut());
                if entry.get().is_empty() {
                    entry.remove();
                }
                result
            }
            Entry::Vacant(entry) => {
                let mut new = LocalKey::default();
                let result = work(&mut new);
                if !new.is_empty() {
                    entry.insert(new);
                }
                result
            }
        }
    }

    pub(crate) fn begin_take(self: &Arc<Self>, key: KeyId) -> PendingTake {
        self.with(key, |key| key.in_flight += 1);
        PendingTake(Arc::clone(self), key)
    }

    /// Leases that are renewed now are next due at `renew_at`.
    pub(crate) fn upkeep(&self, now: Nanos, renew_at: Nanos) -> Upkeep {
        let (mut keys, mut upkeep) = (lock(&self.0), Upkeep::default());
        keys.retain(|id, key| {
            key.turns.expire(now);
            upkeep.renewals.extend(key.leases.take_due(now, renew_at));
            upkeep
                .hold_renewals
                .extend(key.holds.take_due(now, renew_at).map(|lease| (*id, lease)));
            if key.prefetched.tokens > 0
                && now.saturating_sub(key.prefetched.since) >= KEEP_PREFETCHED
            {
                upkeep.unspent_tokens.push((*id, std::mem::take(&mut key.prefetched.tokens)));
            }
            !key.is_empty()
        });
        let mut queues: Vec<_> = keys
            .values_mut()
            .map(|key| &mut key.leases)
            .filter(|leases| leases.waiting() > 0)
            .collect();
        if queues.len() > POLLS_PER_ROUND {
            queues.select_nth_unstable_by_key(POLLS_PER_ROUND, |leases| leases.polled_at);
        }
        for leases in queues.into_iter().take(POLLS_PER_ROUND) {
            leases.polled_at = now;
            upkeep.renewals.extend(leases.first_waiter());
        }
        upkeep.has_keys_left = !keys.is_empty();
        if keys.is_empty() {
            keys.shrink_to_fit();
        }
        upkeep
    }

    pub(crate) fn take_prefetched(&self) -> Vec<(KeyId, u64)> {
        let take =
            |(id, key): (&KeyId, &mut LocalKey)| (*id, std::mem::take(&mut key.prefetched.tokens));
        lock(&self.0).iter_mut().map(take).filter(|(_, tokens)| *tokens > 0).collect()
    }
}

impl Drop for PendingTake {
    fn drop(&mut self) {
        self.0.with(self.1, |key| key.in_flight -= 1);
    }
}
