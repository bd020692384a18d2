//! The places for waiters that all rules of an engine share.
//!
//! When all places are taken, the key with the most waiters loses its newest one to a newcomer of
//! another key. So one client's long queue cannot keep everyone else from waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use foldhash::HashMap;
use tokio::sync::oneshot;

use crate::config::KeyId;
use crate::reason::Reason;
use crate::sync::lock;

/// A rule's index, and a key under that rule.
pub(super) type RuleKey = (usize, KeyId);

#[derive(Default)]
pub(super) struct WaitingRoom(Mutex<Places>);

#[derive(Default)]
struct Places {
    /// Each owner's waiters, oldest first, with the sender that evicts each.
    taken: BTreeMap<(RuleKey, u64), oneshot::Sender<Reason>>,
    counts: HashMap<RuleKey, usize>,
    by_count: BTreeSet<(usize, RuleKey)>,
    last_number: u64,
    is_closed: bool,
}

/// One waiter's place. It must be given to [`WaitingRoom::leave`].
pub(super) struct Place {
    id: (RuleKey, u64),
    /// Tells the waiter why it has lost the place.
    pub eviction: oneshot::Receiver<Reason>,
}

impl WaitingRoom {
    /// `max_per_key` caps the owner's waiters. It is set for `Until::Retry`, which no store's queue counts.
    pub(super) fn enter(
        &self,
        owner: RuleKey,
        max_per_key: Option<usize>,
        max_waiters: usize,
    ) -> Result<Place, Reason> {
        let mut places = lock(&self.0);
        if places.is_closed {
            return Err(Reason::Closed);
        }
        if max_per_key.is_some_and(|most| places.counts.get(&owner).copied().unwrap_or(0) >= most) {
            return Err(Reason::OverLimit);
        }
        if places.taken.len() >= max_waiters {
            places.make_room_for(owner).ok_or(Reason::TooManyWaiters)?;
        }
        let (evict, eviction) = oneshot::channel();
        places.last_number += 1;
        let id = (owner, places.last_number);
        places.taken.insert(id, evict);
        places.recount(owner, 1);
        Ok(Place { id, eviction })
    }

    pub(super) fn leave(&self, place: &Place) {
        lock(&self.0).remove(place.id);
    }

    /// Evicts every waiter, and refuses all later ones.
    pub(super) fn close(&self) {
        let closed = Places { is_closed: true, ..Places::default() };
        let places = std::mem::replace(&mut *lock(&self.0), closed);
        places.taken.into_values().for_each(|evict| _ = evict.send(Reason::Closed));
    }
}

impl Places {
    /// Evicts the newest waiter of the owner with the most, if that is at least 2 more than `newcomer` has.
    fn make_room_for(&mut self, newcomer: RuleKey) -> Option<()> {
        let own = self.counts.get(&newcomer).copied().unwrap_or(0);
        let (_, richest) = *self.by_count.last().filter(|(count, _)| *count > own + 1)?;
        let (newest, _) = self.taken.range(..=(richest, u64::MAX)).next_back()?;
        _ = self.remove(*newest)?.send(Reason::TooManyWaiters);
        Some(())
    }

    fn remove(&mut self, id: (RuleKey, u64)) -> Option<oneshot::Sender<Reason>> {
        self.taken.remove(&id).inspect(|_| self.recount(id.0, -1))
    }

    fn recount(&mut self, owner: RuleKey, change: isize) {
        let old = self.counts.remove(&owner).unwrap_or(0);
        self.by_count.remove(&(old, owner));
        if let new @ 1.. = old.saturating_add_signed(change) {
            self.counts.insert(owner, new);
            self.by_count.insert((new, owner));
        }
    }
}
