//! Local state for each key: this process's slots, waiters, holds and prefetched tokens.

use std::collections::hash_map::Entry;
use std::sync::Mutex;

use foldhash::HashMap;

use super::holds::HoldLeases;
use super::slots::Slots;
use super::turns::Turns;
use crate::config::KeyId;
use crate::store::check::Check;
use crate::sync::lock;
use crate::time::{MILLISECOND, Nanos};

/// How many keys' waiters are polled for in a round. With more keys than that, they take turns.
const POLLS_PER_ROUND: usize = 32;
/// Prefetched tokens go back after this long.
const KEEP_PREFETCHED: Nanos = 250 * MILLISECOND;

#[derive(Default)]
pub(crate) struct LocalKeys(Mutex<HashMap<KeyId, Box<LocalKey>>>);

#[derive(Default)]
pub(crate) struct LocalKey {
    pub turns: Turns,
    pub slots: Slots,
    pub holds: HoldLeases,
    pub prefetched: Prefetched,
    /// How many takes in flight may join the queue or prefetch.
    pub may_join: usize,
}

#[derive(Default)]
pub(crate) struct Prefetched {
    pub tokens: u64,
    pub since: Nanos,
    pub remaining_in_store: u64,
}

/// What a round of upkeep has to send.
#[derive(Default)]
pub(crate) struct Upkeep {
    /// Reports of slots that can wait for the server to be ready, and those that poll for waiters.
    pub reports: Vec<Check>,
    pub polls: Vec<Check>,
    pub hold_renewals: Vec<(KeyId, u16)>,
    pub unspent_tokens: Vec<(KeyId, u64)>,
}

impl LocalKey {
    /// How many more requests may wait.
    pub(crate) fn room(&mut self, max_queue: usize, now: Nanos) -> usize {
        self.turns.expire(now);
        self.turns.room(max_queue).saturating_sub(self.slots.waiting())
    }

    fn is_empty(&self) -> bool {
        self.turns.is_empty()
            && self.slots.is_empty()
            && self.holds.is_empty()
            && self.prefetched.tokens == 0
            && self.may_join == 0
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
                    entry.insert(Box::new(new));
                }
                result
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// The holds' leases that are renewed now are next due at `renew_at`.
    pub(crate) fn upkeep(&self, now: Nanos, renew_at: Nanos) -> Upkeep {
        let (mut keys, mut upkeep) = (lock(&self.0), Upkeep::default());
        keys.retain(|id, key| {
            key.turns.expire(now);
            upkeep.reports.extend(key.slots.due_report(now));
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
        let all_slots = keys.values_mut().map(|key| &mut key.slots);
        let mut queues: Vec<_> = all_slots.filter(|slots| slots.poll().is_some()).collect();
        if queues.len() > POLLS_PER_ROUND {
            queues.select_nth_unstable_by_key(POLLS_PER_ROUND, |slots| slots.polled_at);
        }
        for slots in queues.into_iter().take(POLLS_PER_ROUND) {
            slots.polled_at = now;
            upkeep.polls.extend(slots.poll());
        }
        if keys.is_empty() {
            keys.shrink_to_fit();
        }
        upkeep
    }

    pub(crate) fn take_prefetched(&self) -> Vec<(KeyId, u64)> {
        let mut keys = lock(&self.0);
        let taken =
            keys.iter_mut().map(|(id, key)| (*id, std::mem::take(&mut key.prefetched.tokens)));
        taken.filter(|(_, tokens)| *tokens > 0).collect()
    }
}
