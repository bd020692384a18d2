use std::fmt;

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
    /// The store is out of reach and the rule says `deny`, or the key has had its ration of a long quota. 503.
    StoreDown,
    /// It has no key and the rule says `reject`. 400.
    MissingKey,
    /// The server does not pass on the peer's address: a mistake in its set-up. 500.
    MissingPeerAddress,
    /// A synchronous call on a limit that lives in a shared store: a mistake in the program. 500.
    NeedsAsync,
    /// It would have had to wait, and the layer or limiter has been closed. 503.
    Closed,
    /// Its key is blocked, by [`Limiter::block`](crate::Limiter::block) or the rule's `block_for`. 429.
    Blocked,
    /// An adaptive limit has no slot free: the service has all the work that it can take. 503.
    Overloaded,
    /// A limiter was given a key, and its rule has one count for all: a mistake in the program. 500.
    NeedlessKey,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

impl Reason {
    pub(crate) fn passes_with_time(self) -> bool {
        use Reason::{MissingKey, MissingPeerAddress, NeedlessKey, NeedsAsync, NeverFits};
        !matches!(self, NeverFits | MissingKey | MissingPeerAddress | NeedsAsync | NeedlessKey)
    }

    /// Whether the refusal concerns the client's own allowance, which is then known.
    pub(crate) fn is_about_quota(self) -> bool {
        matches!(self, Self::OverLimit | Self::NeverFits | Self::Blocked)
    }

    pub(crate) fn text(self) -> &'static str {
        match self {
            Self::OverLimit => "over the limit",
            Self::NeverFits => "the request can never fit the limit",
            Self::Blocked => "blocked for a while",
            Self::Overloaded => "the service is overloaded",
            Self::Shed => "the service is shedding load",
            Self::BreakerOpen => "the breaker is open",
            Self::TooManyWaiters => "too many requests are waiting",
            Self::Closed => "the service is shutting down",
            Self::TooManyKeys => "too many clients are in progress",
            Self::StoreDown => "the limit's store is out of reach",
            Self::MissingKey => "the request lacks the key that it is counted by",
            Self::MissingPeerAddress => {
                "the peer address is unknown. With axum, serve \
                 app.into_make_service_with_connect_info::<SocketAddr>() and turn on tower-sluice's feature `axum`; \
                 with tonic, turn on its feature `tonic`; with hyper, insert the SocketAddr into the request's extensions"
            }
            Self::NeedlessKey => {
                "the rule has one count for all clients, so its limiter takes the key (). To count \
                 keys apart, give the rule the key `manual`"
            }
            Self::NeedsAsync => {
                "the limit is kept in a shared store: call try_acquire, not try_acquire_sync"
            }
        }
    }
}
