//! The one interface that the engine has to all stores.

use std::sync::Arc;

use super::check::{Check, Confirmation, Decision, Ending, Receipt, Status};
use super::memory::stats::TableStats;
use super::memory::store::MemoryStore;
use super::remote::RemoteRule;
use super::shedder::Shedder;
use crate::clock::CachedTime;
use crate::error::Error;
use crate::time::{FOREVER, Nanos};

/// One rule's counts in its store.
#[repr(u8)]
pub(crate) enum RuleStore {
    Memory(MemoryStore),
    Shed(Arc<Shedder>),
    Remote(RemoteRule),
}

impl RuleStore {
    /// Decides, and takes the cost unless it refuses. `None` if that needs a round trip.
    #[inline]
    pub(crate) fn acquire(&self, check: &Check, now: &mut CachedTime) -> Option<Decision> {
        match self {
            Self::Memory(memory) => Some(memory.acquire(check, now)),
            Self::Shed(shedder) => Some(shedder.acquire(check)),
            Self::Remote(rule) => rule.take_prefetched(check),
        }
    }

    /// The store, if it decides most requests [without a lock](MemoryStore::acquire_lock_free). Callers try
    /// that first, since building and matching a [`Decision`] takes half as long again.
    #[inline(always)]
    pub(crate) fn lock_free(&self) -> Option<&MemoryStore> {
        if let Self::Memory(memory) = self { memory.is_lock_free().then_some(memory) } else { None }
    }

    /// Looks without taking. `None` if that needs a round trip.
    pub(crate) fn peek(&self, check: &Check) -> Option<Status> {
        match self {
            Self::Memory(memory) => Some(memory.peek(check)),
            Self::Shed(shedder) => Some(shedder.peek(check)),
            Self::Remote(_) => None,
        }
    }

    /// Like [`Self::peek`], from what a shared store last said.
    pub(crate) fn estimate(&self, check: &Check) -> Status {
        if let Self::Remote(rule) = self {
            rule.estimate(check)
        } else {
            self.peek(check).unwrap_or_default()
        }
    }

    pub(crate) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        match self {
            Self::Memory(memory) => memory.end(check, receipt, ending),
            Self::Shed(shedder) => shedder.leave(receipt),
            Self::Remote(rule) => rule.end(check, receipt, ending),
        }
    }

    /// Frees a request's slots, and drops `confirm` once every instance can have them.
    pub(crate) fn release(&self, check: &Check, receipt: Receipt, confirm: Confirmation) {
        if let Self::Remote(rule) = self {
            return rule.release(check, receipt, Some(confirm));
        }
        self.end(check, receipt, Ending::Release(None));
        drop(confirm);
    }

    /// Like [`Self::peek`], with the round trip if one is needed.
    pub(crate) async fn look_up(&self, check: &Check) -> Result<Status, Error> {
        if let Self::Remote(rule) = self {
            return rule.look_up(check).await;
        }
        Ok(self.peek(check).unwrap_or_default())
    }

    /// False if there was nothing to forget.
    pub(crate) async fn reset(&self, check: &Check) -> Result<bool, Error> {
        match self {
            Self::Memory(memory) => Ok(memory.reset(check)),
            Self::Shed(_) => Ok(false),
            Self::Remote(rule) => rule.reset(check).await,
        }
    }

    /// Raises the key's final count to the check's cost.
    pub(crate) async fn raise_used(&self, check: &Check) -> Result<(), Error> {
        match self {
            Self::Memory(memory) => memory.raise_used(check).then_some(()).ok_or_else(no_room),
            Self::Shed(_) => Err(keeps_no_keys()),
            Self::Remote(rule) => rule.raise_used(check).await,
        }
    }

    /// Sets the block in the key's own state, as a lock-out does. That is no ban.
    pub(crate) async fn pause(&self, check: &Check, time: Nanos) -> Result<(), Error> {
        match self {
            Self::Memory(memory) => memory.block(check, time).then_some(()).ok_or_else(no_room),
            Self::Shed(_) => Err(keeps_no_keys()),
            Self::Remote(rule) => rule.pause(check, time).await,
        }
    }

    /// Lifts the block in the key's own state. False if it had none.
    pub(crate) async fn unblock(&self, check: &Check) -> Result<bool, Error> {
        match self {
            Self::Memory(memory) => Ok(memory.unblock(check)),
            Self::Shed(_) => Ok(false),
            Self::Remote(rule) => rule.unblock(check).await,
        }
    }

    /// The time left of the block in each key's own state.
    pub(crate) async fn blocked_for(&self, checks: &[Check]) -> Result<Vec<Nanos>, Error> {
        let statuses = match self {
            Self::Remote(rule) => rule.peek_each(checks).await?,
            _ => checks.iter().map(|check| self.estimate(check)).collect(),
        };
        Ok(statuses.iter().map(Status::blocked_for).collect())
    }

    pub(crate) fn return_prefetched(&self) {
        self.as_remote().into_iter().for_each(|rule| rule.return_prefetched());
    }

    /// The keys that this process holds: the counts, or what a shared store last said of them.
    pub(crate) fn table_stats(&self) -> Option<&TableStats> {
        match self {
            Self::Memory(memory) => Some(memory.stats()),
            Self::Shed(_) => None,
            Self::Remote(rule) => Some(rule.cache_stats()),
        }
    }

    /// Is asked when a waiter's `ask_again` is over: how much longer it can wait in its place.
    /// `None` if it must ask anew.
    pub(crate) fn keeps_waiter_for(&self, check: &Check) -> Option<Nanos> {
        match self {
            Self::Memory(memory) => match memory.wake_unless_blocked(check) {
                0 => Some(FOREVER),
                blocked_for => Some(blocked_for),
            },
            Self::Shed(shedder) => shedder.fresh_for(),
            Self::Remote(_) => None,
        }
    }

    pub(crate) fn share_shed(&self) -> f64 {
        if let Self::Shed(shedder) = self { shedder.share_shed() } else { 0.0 }
    }

    pub(crate) fn as_remote(&self) -> Option<&RemoteRule> {
        if let Self::Remote(rule) = self { Some(rule) } else { None }
    }
}

fn no_room() -> Error {
    Error::new("no room for another key: raise `max_keys`")
}

fn keeps_no_keys() -> Error {
    Error::new("shedding keeps no keys")
}
