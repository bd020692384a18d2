//! What a store is asked, and what it answers. Times are relative, since each store has its own clock.

use tokio::sync::oneshot;

use crate::algorithm::{Booking, CallResult, Level};
use crate::config::{CheckedPlan, CheckedRule, KeyId};
use crate::reason::Reason;
use crate::time::{MINUTE, Nanos, UNKNOWN_WAIT};

/// What one request asks of one rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Check {
    pub key: KeyId,
    /// Who shares the key's limit with others, if the rule has `fair_by`.
    pub tenant: Option<u64>,
    pub cost: u64,
    pub plan: CheckedPlan,
    /// The longest that the request may wait.
    pub max_wait: Nanos,
}

impl Check {
    /// A check under the rule's own numbers, with no tenant and no waiting.
    #[inline]
    pub(crate) fn plain(rule: &CheckedRule, key: KeyId, cost: u64) -> Self {
        Self { key, tenant: None, cost, plan: CheckedPlan::own(&rule.limit), max_wait: 0 }
    }
}

/// A store's answer to a [`Check`]. The level is what the key has left after the request.
#[derive(Debug)]
pub(crate) enum Decision {
    Pass(Receipt, Level),
    Wait(Receipt, Level, Until),
    Refuse(Status),
}

/// What a waiter waits for.
#[derive(Debug)]
pub(crate) enum Until {
    /// A reserved turn, this far ahead.
    Turn(Nanos),
    /// Nothing is reserved, and the request asks anew after this long.
    Retry(Nanos),
    /// A signal from the store. If the store drops the sender, or has sent nothing after
    /// `ask_again`, the request asks anew.
    Signalled { signal: oneshot::Receiver<Signal>, ask_again: Option<Nanos> },
}

/// A request reserves no turn that holds have pushed out by more than this. It would sleep there, and
/// keep all later requests behind it, long after the holds were settled.
pub(crate) const MAX_DELAY_BY_HOLDS: Nanos = MINUTE;

/// The retry time for a request that would `wait` so long now, and for `certain_wait` even if all
/// holds were refunded. A hold can be settled at any moment.
pub(crate) fn retry_time(wait: Nanos, certain_wait: Nanos) -> Nanos {
    wait.min(certain_wait.max(UNKNOWN_WAIT))
}

/// Is dropped once a shared store has heard of a release, or cannot be told.
pub(crate) type Confirmation = oneshot::Sender<()>;

/// What a store tells a waiter.
#[derive(Debug)]
pub(crate) enum Signal {
    Go,
    /// A full queue has given its place to another request.
    Displaced,
}

impl Until {
    pub(crate) fn turn(&self) -> Option<Nanos> {
        match self {
            Self::Turn(wait) => Some(*wait),
            Self::Retry(_) | Self::Signalled { .. } => None,
        }
    }
}

/// How a key stands, with nothing taken.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Status {
    /// Why the request would be refused, if it would.
    pub refusal: Option<Reason>,
    /// How long until it would pass without waiting.
    pub wait: Nanos,
    pub level: Level,
}

impl Status {
    pub(crate) fn refused(reason: Reason, wait: Nanos) -> Self {
        Self { refusal: Some(reason), wait, level: Level::default() }
    }

    /// The time left of the key's block, in the status of a request that may not wait.
    pub(crate) fn blocked_for(&self) -> Nanos {
        if self.refusal == Some(Reason::Blocked) { self.level.grows_in } else { 0 }
    }

    /// The same for a key that also has a ban, with this much `time` left.
    pub(crate) fn banned_for(self, time: Nanos) -> Self {
        if time == 0 {
            return self;
        }
        let level = self.level.blocked_for(time.max(self.blocked_for()));
        Self { refusal: Some(Reason::Blocked), wait: self.wait.max(time), level }
    }

    /// A request that would have to wait for `wait`, and is refused for `reason` unless it `may_wait`.
    pub(crate) fn of(wait: Nanos, may_wait: bool, reason: Reason, level: Level) -> Self {
        Self { refusal: (wait > 0 && !may_wait).then_some(reason), wait, level }
    }
}

/// What a store needs in order to undo or finish what it granted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub booking: Booking,
    /// A waiter's, a hold's or a lease's number, or else 0.
    pub id: u64,
    pub source: Source,
}

/// Where a grant was counted.
#[derive(Clone, Copy, Debug, Default)]
#[repr(u8)]
pub(crate) enum Source {
    #[default]
    Memory,
    Remote {
        shard: u8,
        /// For a hold, the numbers of the lease that it is under, and of its entry in the key's value.
        hold_lease: u16,
        hold_entry: u32,
    },
    /// In an outage. It is owed to the window that ends at `expires_at`, and `is_counted` unless the rule
    /// allows everything then.
    Fallback { is_counted: bool, shard: u8, expires_at: Nanos },
    /// Nothing was taken, and the request is to ask again.
    Nowhere,
}

impl Receipt {
    pub(crate) const UNCOUNTED: Self =
        Self { booking: Booking { turn: 0, epoch: 0 }, id: 0, source: Source::Nowhere };

    pub(crate) fn new(booking: Booking, id: u64) -> Self {
        Self { booking, id, source: Source::Memory }
    }

    pub(crate) fn is_counted(&self) -> bool {
        !matches!(self.source, Source::Nowhere | Source::Fallback { is_counted: false, .. })
    }
}

/// How a grant ends. Each ends at most once.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    /// The request never reached the service.
    Refund,
    /// Its true cost is known, or its estimate has become final.
    Settle(u64),
    /// It no longer needs the booking that it held. It has no result if it was cancelled, or if the
    /// limit awaits none.
    Release(Option<CallResult>),
}
