//! What a store is asked, and what it answers. Times are relative, since each store has its own clock.

use std::fmt;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::algorithm::{Algorithm, Booking, Level};
use crate::config::key_writer::KeyId;
use crate::time::{Nanos, SECOND};

/// The retry time where the true one cannot be known.
pub(crate) const UNKNOWN_WAIT: Nanos = SECOND;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Its turn is further off than it may wait, or its key's queue is full. 429.
    OverLimit,
    /// Its cost can never pass, or the limit is 0. 429, with no retry time.
    NeverFits,
    /// A gauge is too high. 503.
    Shed,
    /// A breaker is open. 503.
    BreakerOpen,
    /// The layer holds as many waiters as it may. 503.
    TooManyWaiters,
    /// The rule is at `max_keys`, and the keys it holds have waiters or slots. 503.
    TooManyKeys,
    /// Redis is out of reach and the rule says `deny`. 503.
    StoreDown,
    /// It has no key and the rule says `reject`. 400.
    MissingKey,
    /// The server does not pass on the peer's address: a mistake in its set-up. 500.
    MissingPeerAddress,
    /// A synchronous call on a limit that lives in Redis: a mistake in the program. 500.
    NeedsAsync,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

impl Reason {
    pub(crate) fn passes_with_time(self) -> bool {
        !matches!(
            self,
            Self::NeverFits | Self::MissingKey | Self::MissingPeerAddress | Self::NeedsAsync
        )
    }

    pub(crate) fn text(self) -> &'static str {
        match self {
            Self::OverLimit => "over the limit",
            Self::NeverFits => "the request can never fit the limit",
            Self::Shed => "the service is shedding load",
            Self::BreakerOpen => "the breaker is open",
            Self::TooManyWaiters => "too many requests are waiting",
            Self::TooManyKeys => "too many clients are in progress",
            Self::StoreDown => "the limit's store is out of reach",
            Self::MissingKey => "the request lacks the key that it is counted by",
            Self::MissingPeerAddress => {
                "the peer address is unknown. With axum, serve \
                 app.into_make_service_with_connect_info::<SocketAddr>() and turn on tower-sluice's feature `axum`; \
                 with tonic, turn on its feature `tonic`; with hyper, insert the SocketAddr into the request's extensions"
            }
            Self::NeedsAsync => {
                "the limit is kept in Redis: call try_acquire, not try_acquire_sync"
            }
        }
    }
}

/// One request at one limit.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Check {
    pub key: KeyId,
    pub cost: u64,
    /// Numbers in place of the rule's own.
    pub plan: Option<Arc<Algorithm>>,
    /// The longest it may wait.
    pub max_wait: Nanos,
}

#[derive(Debug)]
pub(crate) enum Decision {
    Pass(Receipt, Level),
    Wait(Receipt, Level, Until),
    Refuse(Status),
}

#[derive(Debug)]
pub(crate) enum Until {
    /// A reserved turn, this far ahead.
    Turn(Nanos),
    /// The store says when. Without a word by `ask_again`, or if it hangs up, the request asks anew.
    Granted { signal: oneshot::Receiver<()>, ask_again: Option<Nanos> },
}

/// How a key stands, with nothing taken.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    /// Why the request would be refused, if it would.
    pub refusal: Option<Reason>,
    /// How long until it would pass without waiting.
    pub wait: Nanos,
    pub level: Level,
}

impl Status {
    pub(crate) fn clear(level: Level) -> Self {
        Self { refusal: None, wait: 0, level }
    }

    #[inline]
    pub(crate) fn refused(reason: Reason, wait: Nanos) -> Self {
        Self { refusal: Some(reason), wait, level: Level::default() }
    }

    /// A request that would have to wait for `wait`, and is refused for `reason` unless it `may_wait`.
    #[inline]
    pub(crate) fn of(wait: Nanos, may_wait: bool, reason: Reason, level: Level) -> Self {
        Self { refusal: (wait > 0 && !may_wait).then_some(reason), wait, level }
    }
}

/// What a store needs in order to undo or finish what it granted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub charge: Booking,
    /// A waiter's or slot's number, or a breaker's round.
    pub id: u64,
    #[cfg(feature = "redis")]
    pub source: super::redis::call::Source,
}

impl Receipt {
    #[inline]
    pub(crate) fn new(charge: Booking, id: u64) -> Self {
        Self {
            charge,
            id,
            #[cfg(feature = "redis")]
            source: super::redis::call::Source::Memory,
        }
    }

    /// False where the request was let through without being counted anywhere.
    #[inline]
    pub(crate) fn is_counted(&self) -> bool {
        #[cfg(feature = "redis")]
        return !matches!(self.source, super::redis::call::Source::Nowhere);
        #[cfg(not(feature = "redis"))]
        true
    }

    pub(crate) fn numbered(id: u64) -> Self {
        Self::new(Booking::default(), id)
    }
}

/// How a grant ends. Each ends once.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    /// Unused tokens, a freed slot, or a breaker's call without a result.
    Refund,
    /// The true cost.
    Settle(u64),
    /// A breaker's call.
    Result { failed: bool, took: Nanos },
}
