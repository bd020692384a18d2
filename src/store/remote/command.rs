//! What a server is asked to do at a key, and what it answers.

use super::key_name::KeyName;
use crate::algorithm::{BlockSchedule, Booking, CheckedLimit, Level};
use crate::config::AnchorSource;
use crate::time::Nanos;

/// A batch as a backend sees it. The `items` run in order.
pub(crate) struct BatchCommands<'a> {
    /// Each with whether it is a long sliding log, which is best read in parts.
    pub keys: Vec<(KeyName<'a>, bool)>,
    /// Most of a batch's items share their commands.
    pub commands: Vec<Command>,
    pub items: Vec<Item>,
    /// Whether a server has turned one of its calls down before.
    pub is_retry: bool,
    /// Whether it follows a temporary redirection.
    pub is_redirected: bool,
}

/// One command at one key, for `times` equal calls. `key` and `command` are indices.
#[derive(Clone, Copy)]
pub(crate) struct Item {
    pub key: usize,
    pub command: usize,
    pub times: usize,
}

/// An action, and the numbers that it is done under.
#[derive(Clone)]
pub(crate) struct Command {
    pub action: Action,
    /// False if the next item is the same request at its next rule. Such items pass all or nothing.
    pub ends_call: bool,
    pub limit: CheckedLimit,
    pub lease: Nanos,
    /// How long the limit's numbers have been in force here.
    pub age: Nanos,
    pub cost: u64,
    /// Whether the key's holds are to be read, and a take is one.
    pub has_holds: bool,
    pub anchor_source: AnchorSource,
    pub block_for: Option<BlockSchedule>,
    pub tenant: Option<Tenant>,
    /// For a report of slots, each waiter's number and cost, oldest first.
    pub waiters: Vec<(u32, u64)>,
}

/// Who asks, under `fair_by`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tenant {
    pub id: u64,
    pub weight: u32,
    /// The index of the key that the tenants share.
    pub key: usize,
}

/// Only a take, a peek or a raise moves a key to the command's numbers. Any other action may be of an older policy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Take(Terms),
    Peek(Terms),
    /// Undoes a take whose request never reached the service.
    GiveBack {
        booking: Booking,
        previous: Turn,
        hold: HoldRef,
    },
    Settle {
        booking: Booking,
        actual: u64,
        hold: HoldRef,
    },
    Reset,
    /// Charges what the key's final count lacks of the command's cost.
    Raise,
    /// Lifts the key's block, and forgets its strikes.
    Unblock,
    /// If it `is_strike` and the key is not blocked, the key also moves up the rule's `block_for`.
    Block {
        time: Nanos,
        is_strike: bool,
    },
    RenewHolds {
        holder: u64,
    },
    ReportSlots(SlotReport),
    /// Charges what passed in an outage to the window that ends in `expires_in`, whether or not it fits.
    /// A negative amount is a refund.
    Charge {
        amount: i64,
        expires_in: Nanos,
    },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Terms {
    pub max_wait: Nanos,
    /// How many may join the key's queue.
    pub room: u64,
    /// False if `room` leaves places for other takes that are on their way.
    pub is_room_certain: bool,
    /// Nobody joins the queue while it has this many abandoned turns.
    pub max_abandoned: u64,
    /// The most slots that this instance may hold after the take. Above 0, its first request always may pass.
    pub max_held: u64,
    /// How many more tokens to take, if there are any.
    pub prefetch: u64,
    /// The number of this instance's lease, for slots or for a hold.
    pub holder: u64,
}

/// A reserved turn on the server's clock, and the cost of all who had reserved it by then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Turn {
    pub at: u64,
    pub cost: u64,
}

/// Where a hold is listed: the number of its lease, and of its entry under that lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct HoldRef {
    pub holder: u64,
    pub entry: u32,
}

/// All that an instance has at a key of slots. It renews the lease, and replaces the instance's waiters.
///
/// The server adds `change` to the slots under the lease, and then keeps their number from `held` to
/// `held + requested`. So the count is exact while nothing is lost, and heals after any loss. A whole
/// number alone would erase the takes in flight that pass, or count those that are refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotReport {
    pub holder: u64,
    /// What the instance has gained or freed since its last report, other than by takes.
    pub change: i64,
    pub held: u64,
    /// The slots of earlier takes whose answers the instance has not seen.
    pub requested: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The request has passed, or another action has found what it was meant for.
    #[default]
    Passed,
    Queued,
    /// The request would pass or wait, and has taken nothing.
    Allowed,
    Refused,
    /// It is refused, and its key has been blocked for that.
    Struck,
    /// It is refused only for lack of [`Terms::room`].
    NoRoom,
}

/// What a server says of one key, for `times` equal calls.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Record {
    pub verdict: Verdict,
    pub times: usize,
    pub wait: Nanos,
    /// The part of `wait` that would remain if every hold were refunded.
    pub certain_wait: Nanos,
    /// After the last of them. For a queued request, at its turn.
    pub level: Level,
    /// On the server's clock, and only ever handed back to it. A queued request that is to ask again has
    /// a turn of 0.
    pub booking: Booking,
    /// For a queued request, the turn that was reserved before its own.
    pub previous: Turn,
    pub hold_entry: u32,
    pub prefetched: u64,
    pub blocked_for: Nanos,
    /// After a report of slots, a bit for each waiter that has got its slots, with the oldest's lowest.
    pub granted: u64,
}
