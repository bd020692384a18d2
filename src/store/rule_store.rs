//! The one interface that the engine has to all stores.

use std::sync::Arc;

use super::check::{Check, Confirmation, Decision, Ending, Receipt, Status};
use super::memory::stats::TableStats;
use super::memory::store::MemoryStore;
#[cfg(feature = "redis")]
use super::redis::store::RedisStore;
#[cfg(feature = "redis")]
use super::remote::RemoteRule;
use super::shedder::Shedder;
use crate::algorithm::{FromLimit, Shedding};
use crate::clock::{CachedTime, Clock};
use crate::config::CheckedRule;
use crate::error::Error;
use crate::monitor::snapshot::StoreSnapshot;
use crate::time::{FOREVER, Nanos};

/// Where the counts live: in this process's memory (the default), or in Redis.
///
/// With the feature `redis`, a `RedisStore` converts into one.
#[derive(Clone, Debug, Default)]
pub struct Store {
    #[cfg(feature = "redis")]
    redis: Option<RedisStore>,
}

impl Store {
    /// Counts in this process. Each layer or limiter has its own.
    pub fn memory() -> Self {
        Self::default()
    }

    /// Refuses settings that this store cannot honour.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables, reason = "memory honours all"))]
    pub(crate) fn check(&self, rules: &[Arc<CheckedRule>], clock: &Clock) -> Result<(), Error> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            redis.check()?;
            for rule in rules.iter().filter(|rule| !rule.local) {
                let remote = redis.remote();
                RemoteRule::check(remote, rule, clock)
                    .map_err(|error| error.in_rule(&rule.name))?;
            }
        }
        Ok(())
    }

    pub(crate) async fn flush(&self) -> Result<(), Error> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            redis.remote().flush().await?;
        }
        Ok(())
    }

    pub(crate) fn snapshot(&self) -> Option<StoreSnapshot> {
        #[cfg(feature = "redis")]
        return self.redis.as_ref().map(|redis| redis.remote().snapshot());
        #[cfg(not(feature = "redis"))]
        None
    }

    /// Whether the rule's counts are kept outside this process.
    pub(crate) fn shares(&self, rule: &CheckedRule) -> bool {
        #[cfg(feature = "redis")]
        let is_shared = self.redis.is_some();
        #[cfg(not(feature = "redis"))]
        let is_shared = false;
        is_shared && !rule.local
    }

    /// One rule's counts. `previous` are those from before a reload, if they count the same things.
    pub(crate) fn open(
        &self,
        rule: &Arc<CheckedRule>,
        clock: &Clock,
        previous: Option<&RuleStore>,
    ) -> RuleStore {
        if let Some(gauge) = rule.limit_as_written.gauge() {
            let shedding = Shedding::from_limit(&rule.limit);
            let shedder = Shedder::new(shedding, gauge, rule.max_queue, clock.clone());
            if let Some(RuleStore::Shed(old)) = previous {
                shedder.continue_from(old);
            }
            return RuleStore::Shed(shedder);
        }
        #[cfg(feature = "redis")]
        if let Some(store) = self.redis.as_ref().filter(|_| !rule.local) {
            return RuleStore::Remote(RemoteRule::new(store.remote(), rule));
        }
        RuleStore::Memory(match previous {
            Some(RuleStore::Memory(memory)) => memory.carry_over(Arc::clone(rule)),
            _ => MemoryStore::new(Arc::clone(rule), clock.clone()),
        })
    }
}

#[cfg(feature = "redis")]
impl From<RedisStore> for Store {
    fn from(redis: RedisStore) -> Self {
        Self { redis: Some(redis) }
    }
}

/// One rule's counts in its store.
#[repr(u8)]
pub(crate) enum RuleStore {
    Memory(MemoryStore),
    Shed(Arc<Shedder>),
    #[cfg(feature = "redis")]
    Remote(RemoteRule),
}

impl RuleStore {
    /// Decides, and takes the cost unless it refuses. `None` if that needs a round trip.
    #[inline]
    pub(crate) fn acquire(&self, check: &Check, now: &mut CachedTime) -> Option<Decision> {
        match self {
            Self::Memory(memory) => Some(memory.acquire(check, now)),
            Self::Shed(shedder) => Some(shedder.acquire(check)),
            #[cfg(feature = "redis")]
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
            #[cfg(feature = "redis")]
            Self::Remote(_) => None,
        }
    }

    pub(crate) fn end(&self, check: &Check, receipt: Receipt, ending: Ending) {
        match self {
            Self::Memory(memory) => memory.end(check, receipt, ending),
            Self::Shed(shedder) => shedder.leave(receipt),
            #[cfg(feature = "redis")]
            Self::Remote(rule) => rule.end(check, receipt, ending),
        }
    }

    /// Frees a request's slots, and drops `confirm` once every instance can have them.
    pub(crate) fn release(&self, check: &Check, receipt: Receipt, confirm: Confirmation) {
        #[cfg(feature = "redis")]
        if let Self::Remote(rule) = self {
            return rule.release(check, receipt, Some(confirm));
        }
        self.end(check, receipt, Ending::Release(None));
        drop(confirm);
    }

    /// Like [`Self::peek`], with the round trip if one is needed.
    pub(crate) async fn look_up(&self, check: &Check) -> Result<Status, Error> {
        #[cfg(feature = "redis")]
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
            #[cfg(feature = "redis")]
            Self::Remote(rule) => rule.reset(check).await,
        }
    }

    pub(crate) async fn block(&self, check: &Check, time: Nanos) -> Result<(), Error> {
        match self {
            Self::Memory(memory) if memory.block(check, time, true) => Ok(()),
            Self::Memory(_) => Err(Error::new("no room to block another key: raise `max_keys`")),
            Self::Shed(_) => Err(Error::new("shedding keeps no keys, so none can be blocked")),
            #[cfg(feature = "redis")]
            Self::Remote(rule) => rule.block(check, time).await,
        }
    }

    pub(crate) fn return_prefetched(&self) {
        #[cfg(feature = "redis")]
        self.as_remote().into_iter().for_each(|rule| rule.return_prefetched());
    }

    /// The keys that this process holds: the counts, or what a shared store last said of them.
    pub(crate) fn table_stats(&self) -> Option<&TableStats> {
        match self {
            Self::Memory(memory) => Some(memory.stats()),
            Self::Shed(_) => None,
            #[cfg(feature = "redis")]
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
            #[cfg(feature = "redis")]
            Self::Remote(_) => None,
        }
    }

    pub(crate) fn share_shed(&self) -> f64 {
        if let Self::Shed(shedder) = self { shedder.share_shed() } else { 0.0 }
    }

    #[inline]
    pub(crate) fn is_remote(&self) -> bool {
        !matches!(self, Self::Memory(_) | Self::Shed(_))
    }

    #[cfg(feature = "redis")]
    pub(crate) fn as_remote(&self) -> Option<&RemoteRule> {
        if let Self::Remote(rule) = self { Some(rule) } else { None }
    }
}
