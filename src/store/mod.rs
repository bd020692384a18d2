//! Where counts live. A store keeps state per key and applies an algorithm to it atomically.

mod exchange;
mod key;
mod memory;
#[cfg(test)]
mod model_check;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod settings;
mod shedder;

use std::sync::Arc;

pub use exchange::Reason;
pub(crate) use exchange::{Answer, Ask, Ending, Outlook, Receipt, UNKNOWN_WAIT, Until};
pub use key::{Alternative, AsKey, KeyWriter};
pub(crate) use key::{DEFAULT_IPV6_PREFIX, KeyId};
pub(crate) use memory::{Memory, WordDecision};
pub use settings::OnStoreError;
pub(crate) use settings::{DEFAULT_MAX_KEYS, MOST_WAITERS_PER_KEY, Settings};

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
use crate::algorithm::Algorithm;
use crate::{Clock, Error, Timings};
use shedder::Shedder;

/// Where the counts live: in this process's memory (the default), or in Redis.
///
/// With the feature `redis`, a `RedisStore` converts into one.
#[derive(Clone, Debug, Default)]
pub struct Store {
    #[cfg(feature = "redis")]
    pub(crate) redis: Option<RedisStore>,
}

impl Store {
    /// Counts in this process. Each layer or limiter has its own.
    pub fn memory() -> Self {
        Self::default()
    }

    /// Refuses settings that this store cannot honour.
    pub(crate) fn check<'a>(
        &self,
        rules: impl IntoIterator<Item = &'a Settings>,
    ) -> Result<(), Error> {
        #[cfg(feature = "redis")]
        self.redis.iter().try_for_each(RedisStore::check)?;
        rules.into_iter().try_for_each(|rule| match rule {
            #[cfg(feature = "redis")]
            _ if self.redis.is_some() && rule.is_shareable() => {
                redis::check(rule).map_err(|error| error.in_rule(rule.name))
            }
            _ => Ok(()),
        })
    }

    pub(crate) fn snapshot(&self) -> Option<StoreSnapshot> {
        #[cfg(feature = "redis")]
        return self.redis.as_ref().map(RedisStore::snapshot);
        #[cfg(not(feature = "redis"))]
        None
    }

    /// One rule's counts, taken over from `previous` where that kept the same things.
    pub(crate) fn open(
        &self,
        settings: &Settings,
        clock: &Clock,
        previous: Option<(&Counts, &Settings)>,
    ) -> Counts {
        if let (Algorithm::Shed(ramp), Some(gauge)) = (settings.algorithm, settings.limit.gauge()) {
            let shedder = Shedder::new(ramp, gauge, settings.max_queue, clock.clone());
            if let Some((Counts::Shed(old), _)) = previous {
                shedder.continue_from(old);
            }
            return Counts::Shed(shedder);
        }
        #[cfg(feature = "redis")]
        if let Some(store) = self.redis.as_ref().filter(|_| settings.is_shareable()) {
            let previous = previous.and_then(|(counts, _)| counts.as_redis());
            return Counts::Redis(redis::Rule::new(
                store,
                settings,
                clock,
                previous.map(|rule| &**rule),
            ));
        }
        Counts::Memory(match previous {
            Some((Counts::Memory(memory), old)) => memory.carry_over(old, settings),
            _ => Memory::new(settings, clock.clone()),
        })
    }
}

/// How the calls to Redis have gone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreSnapshot {
    /// Whether a server is being treated as down now.
    pub down: bool,
    /// Round trips that failed or ran past the deadline.
    pub errors: u64,
    /// Round trips that succeeded. One may carry many decisions.
    pub round_trips: Timings,
}

/// One rule's counts in its store.
pub(crate) enum Counts {
    Memory(Memory),
    Shed(Arc<Shedder>),
    #[cfg(feature = "redis")]
    Redis(Arc<redis::Rule>),
}

impl Counts {
    #[inline]
    pub(crate) fn key_writer(&self, ipv6_prefix: u8) -> KeyWriter {
        match self {
            #[cfg(feature = "redis")]
            Self::Redis(_) => KeyWriter::digest(ipv6_prefix),
            _ => KeyWriter::fingerprint(ipv6_prefix),
        }
    }

    /// Decides and takes. `None` if that needs a round trip.
    #[inline]
    pub(crate) fn take(&self, ask: &Ask) -> Option<Answer> {
        match self {
            Self::Memory(memory) => Some(memory.take(ask)),
            Self::Shed(shedder) => Some(shedder.take(ask)),
            #[cfg(feature = "redis")]
            Self::Redis(rule) => rule.take_prefetched(ask),
        }
    }

    /// Looks without taking. `None` if that needs a round trip.
    pub(crate) fn peek(&self, ask: &Ask) -> Option<Outlook> {
        match self {
            Self::Memory(memory) => Some(memory.peek(ask)),
            Self::Shed(shedder) => Some(shedder.peek(ask)),
            #[cfg(feature = "redis")]
            Self::Redis(_) => None,
        }
    }

    pub(crate) fn end(&self, ask: &Ask, receipt: Receipt, ending: Ending) {
        match self {
            Self::Memory(memory) => memory.end(ask, receipt, ending),
            Self::Shed(shedder) => shedder.leave(receipt),
            #[cfg(feature = "redis")]
            Self::Redis(rule) => rule.end(ask, receipt, ending),
        }
    }

    pub(crate) async fn look_up(&self, ask: &Ask) -> Result<Outlook, Error> {
        match self {
            Self::Memory(memory) => Ok(memory.peek(ask)),
            Self::Shed(shedder) => Ok(shedder.peek(ask)),
            #[cfg(feature = "redis")]
            Self::Redis(rule) => rule.look_up(ask).await,
        }
    }

    pub(crate) async fn reset(&self, ask: &Ask) -> Result<(), Error> {
        match self {
            Self::Memory(memory) => memory.reset(ask),
            Self::Shed(_) => {}
            #[cfg(feature = "redis")]
            Self::Redis(rule) => rule.reset(ask).await?,
        }
        Ok(())
    }

    /// What this process holds: the counts, or the stand-in for Redis.
    pub(crate) fn memory(&self) -> Option<&Memory> {
        match self {
            Self::Memory(memory) => Some(memory),
            Self::Shed(_) => None,
            #[cfg(feature = "redis")]
            Self::Redis(rule) => Some(rule.fallback()),
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn as_redis(&self) -> Option<&Arc<redis::Rule>> {
        match self {
            Self::Redis(rule) => Some(rule),
            _ => None,
        }
    }
}
