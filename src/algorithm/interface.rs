//! What the rest of the crate knows of an algorithm. Waiting, refunding and settling are written
//! once, in the stores, from the methods of [`Algorithm`].

use super::anchor::Anchor;
use super::learnt::{Evidence, Learnt};
use crate::reason::Reason;
use crate::time::{MILLISECOND, Nanos};

/// A kind of limit that keeps state for each key. A value holds the numbers, such as a rate and a
/// burst, which all keys share.
pub(crate) trait Algorithm: Copy + Send + 'static {
    type State: KeyState;

    /// The state of a key never seen, under a rule that was made at `_made_at`.
    fn new_state(&self, _made_at: Nanos) -> Self::State {
        Self::State::default()
    }

    /// The earliest time, `now` or later, at which `cost` passes. A cost above the capacity needs
    /// the whole capacity: that is how a request fits one instance's share of a larger limit.
    fn turn(&self, state: &Self::State, now: Nanos, cost: u64) -> Nanos;

    /// Like [`Self::turn`], but as if `held` of the key's charged tokens had been refunded at `now`.
    fn turn_without(&self, state: &Self::State, now: Nanos, cost: u64, held: u64) -> Nanos {
        let mut state = state.clone();
        self.refund(&mut state, now, Booking { turn: now, epoch: 0 }, held);
        self.turn(&state, now, cost)
    }

    /// Whether a limit that is only an estimate can admit one more request than [`Self::turn`] does. A
    /// fair queue gives such slots to tenants that have none.
    fn has_spare_slot(&self, _state: &Self::State) -> bool {
        false
    }

    /// Charges `cost` at `turn`, whether or not it fits.
    fn take(&self, state: &mut Self::State, now: Nanos, turn: Nanos, cost: u64) -> Booking;

    /// Charges an unused key so that it stands at about `level`, which another store has reported.
    /// Returns the booking of the newest charge, which includes all of `level.held`.
    fn restore(&self, state: &mut Self::State, now: Nanos, level: Level) -> Booking {
        self.take(state, now, now, level.used)
    }

    /// Returns `amount` of an earlier booking, never filling above the capacity.
    fn refund(&self, state: &mut Self::State, now: Nanos, booking: Booking, amount: u64);

    /// Observes each request before it is decided. `is_held_up` is true if the request must wait or be refused.
    /// Returns whether the arrival has changed the limit. `date` is called only if the date is needed.
    fn note_arrival(
        &self,
        _state: &mut Self::State,
        _now: Nanos,
        _date: impl FnOnce() -> Nanos,
        _is_held_up: bool,
    ) -> bool {
        false
    }

    /// Records how an admitted call went, for a limit that has [`Properties::held_until`]. The
    /// store refunds the booking afterwards.
    fn record(
        &self,
        _state: &mut Self::State,
        _now: Nanos,
        _booking: Booking,
        _result: CallResult,
    ) {
    }

    fn level(&self, state: &Self::State, at: Nanos) -> Level;

    /// The time from which the key acts like one never seen, so that its state can be dropped.
    fn recovers_at(&self, state: &Self::State) -> Nanos;

    /// Carries the key's usage over to other numbers, after a reload or a change of plan.
    fn convert(&self, _state: &mut Self::State, _to: &Self, _at: Conversion) -> Moves {
        Moves::default()
    }

    /// Carries the key's usage across a step of the date. Only limits that can follow the calendar
    /// are given the date, and so need this.
    fn follow_date(&self, _state: &mut Self::State, _step: DateStep) -> Moves {
        Moves::default()
    }

    /// The usage that evicting the key would forget, in units of cost. At `max_keys` the key with
    /// the lowest value is evicted first. `None` if the key must not be evicted.
    fn eviction_cost(&self, state: &Self::State, now: Nanos) -> Option<u64> {
        let Level { used, remaining, .. } = self.level(state, now);
        // Of two keys that have used the same, the one that is being refused stays.
        Some(used.saturating_add((remaining == 0).into()))
    }

    /// Forgets what the key has used.
    fn reset(&self, state: &mut Self::State) {
        *state = Self::State::default();
    }

    /// This limit as it applies to one of the tenants that share it.
    fn for_tenant(&self, _tenant: Tenant) -> Self {
        *self
    }

    /// A version of this limit that keeps less state and admits no more. Used while memory is short.
    fn coarser(&self) -> Self {
        *self
    }
}

/// One key's state. The memory store keeps 63 bits of it in its table, and the rest beside it.
pub(crate) trait KeyState: Clone + Default {
    type Rest: Default + Send;

    fn split(self) -> (u64, Self::Rest);

    fn join(word: u64, rest: Self::Rest) -> Self;

    fn heap_bytes(&self) -> usize {
        0
    }

    /// How many tenants this state remembers.
    fn tenants(&self) -> usize {
        0
    }

    fn is_open_breaker(&self) -> bool {
        false
    }

    fn learnt(&self) -> Learnt {
        Learnt::default()
    }

    /// Why an adaptive limit is being enforced, if it is.
    fn evidence(&self) -> Option<Evidence> {
        None
    }
}

/// The tenant that a request belongs to, under a rule with `fair_by`.
#[derive(Clone, Copy)]
pub(crate) struct Tenant {
    pub id: u64,
    pub weight: u32,
    /// Whether the rule has reached its cap on remembered tenants.
    pub is_crowded: bool,
}

/// Where a cost was booked, so that a refund finds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Booking {
    pub turn: Nanos,
    /// The end of the window, or the round of the breaker, that the booking belongs to. Once that
    /// window or round is over, a refund does nothing.
    pub epoch: u64,
}

/// How a key stands at the moment when its numbers change.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    pub now: Nanos,
    /// The latest turn that a waiter has reserved, or `now` if there is none.
    pub last_turn: Nanos,
    /// How much of what is charged may yet be refunded.
    pub held: u64,
}

impl Conversion {
    /// Puts a change to a slower rate off until the time that the key has reserved is over.
    ///
    /// A bucket counts all the time until its last reserved turn, including any block, as tokens taken.
    /// Converting to a slower rate would stretch that time, and a key that alternates between two plans
    /// would multiply its wait at each change.
    pub(crate) fn after_reserved_time<A: Algorithm>(
        self,
        (old, state): (&A, &A::State),
        from: &Properties,
        to: &Properties,
        blocked_until: Nanos,
    ) -> Self {
        let reserved_until = self.last_turn.max(blocked_until);
        if reserved_until <= self.now || !to.refills || !is_slower(to.rate(), from.rate()) {
            return self;
        }
        let whole_in = old.level(state, self.now).whole_in;
        // An earlier change to a faster rate may have made the bucket refill before `reserved_until`.
        // In that case the slower rate starts as soon as the key's debt is paid off.
        let now = if whole_in.saturating_add(MILLISECOND) >= reserved_until - self.now {
            reserved_until
        } else {
            old.turn(state, self.now, 0).min(reserved_until)
        };
        Self { now, last_turn: self.last_turn.max(now), ..self }
    }
}

/// Whether `rate` is slower than `than`. Each is a count and a period.
pub(crate) fn is_slower(rate: (u64, Nanos), than: (u64, Nanos)) -> bool {
    u128::from(rate.0) * u128::from(than.1) < u128::from(than.0) * u128::from(rate.1)
}

/// A step of the system's date: at one instant, the wall clock jumped from `from` to `to`.
#[derive(Clone, Copy, Default)]
pub(crate) struct DateStep {
    pub from: Nanos,
    pub to: Nanos,
}

impl DateStep {
    pub(crate) fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }

    /// Moves `time` by the size of the step, so that it is as far from `to` as it was from `from`.
    pub(crate) fn shift(self, time: Nanos) -> Nanos {
        time.saturating_add(self.to).saturating_sub(self.from)
    }
}

/// The old and the new epoch of each charge that has been booked again, sorted by the old epoch.
#[derive(Default)]
pub(crate) struct Moves(pub(super) Vec<(u64, u64)>);

impl Moves {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Updates `booking.epoch` if the booking's charge has moved.
    pub(crate) fn apply(&self, booking: &mut Booking) {
        if let Ok(index) = self.0.binary_search_by_key(&booking.epoch, |(old, _)| *old) {
            booking.epoch = self.0[index].1;
        }
    }
}

/// How an admitted call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completion {
    Succeeded,
    /// An error, a panic, or a server-side status other than those below.
    Failed,
    /// The service said 429.
    Throttled,
    /// The service said 503 or 529.
    Unavailable,
    /// The service said 504.
    TimedOut,
    /// The caller left before the result was known.
    Abandoned,
    /// The caller dropped the response before its body's first frame. Only an adaptive limit is told this.
    LeftSilentStream,
    /// An inner limiter refused the call, so the service never saw it.
    RefusedFurtherIn,
}

impl Completion {
    pub(crate) fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Unavailable | Self::TimedOut)
    }
}

/// How an admitted call went.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallResult {
    pub completion: Completion,
    /// The time from the call's admission until its response began: until the head for a breaker,
    /// and until the body's first frame for an adaptive limit.
    pub latency: Nanos,
    /// Whether the service answered without awaiting anything. If so, `latency` is all CPU time and
    /// time in the runtime's run queue.
    pub never_awaited: bool,
}

/// What a key has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Level {
    pub remaining: u64,
    /// Can exceed the capacity after a settlement, or while waiters have reserved turns.
    pub used: u64,
    /// The part of `used` whose true cost is not known yet. The stores fill it in.
    pub held: u64,
    /// How long until a window's oldest charge expires, or a block ends. Otherwise 0.
    pub grows_in: Nanos,
    /// How long until the whole capacity is available again. 0 for slots, which time alone does not free.
    pub whole_in: Nanos,
}

impl Level {
    /// This level for a key whose block lasts another `time`.
    pub(crate) fn blocked_for(self, time: Nanos) -> Self {
        if time == 0 {
            return self;
        }
        Self { remaining: 0, grows_in: time, whole_in: self.whole_in.max(time), ..self }
    }
}

/// How long an admitted request keeps its booking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeldUntil {
    /// Until the call is known to have succeeded or failed.
    Result,
    /// Until the response has ended, or the permit is dropped.
    End,
    /// Until the response's first frame is ready, or the permit is dropped. The algorithm is then
    /// told how the call went.
    FirstFrame,
}

/// The parts of a rule's limit that a plan may override. Each field means the same as in [`Properties`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Numbers {
    pub count: u64,
    pub period: Nanos,
    pub capacity: u64,
    pub anchor: Option<Anchor>,
}

/// Facts about a limit. Other code reads these instead of matching on the algorithm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Properties {
    /// The algorithm's name in policy files and stored keys.
    pub name: &'static str,
    pub count: u64,
    /// 0 for a limit that has no rate.
    pub period: Nanos,
    /// How many requests of cost 1 a recovered key passes at once. 0 refuses everything.
    pub capacity: u64,
    /// Whether a cost above the capacity passes too. Later requests then wait for it.
    pub takes_any_cost: bool,
    /// Whether tokens come back one by one, and not all at once when a window ends.
    pub refills: bool,
    /// Whether requests must leave evenly spaced, so that a waiter that wakes late needs a new turn.
    pub is_paced: bool,
    pub follows_calendar: bool,
    pub anchor: Option<Anchor>,
    /// False for limits that guard the service and give clients no allowance. Those send no quota
    /// headers, take no cost, and are never kept in a shared store.
    pub has_quota: bool,
    pub can_wait: bool,
    /// `None` if the charge is final once the request is admitted.
    pub held_until: Option<HeldUntil>,
    pub reason: Reason,
}

impl Properties {
    /// The properties of a plain quota of `count` in each `period`. Each algorithm overrides what differs.
    pub(super) fn quota(name: &'static str, count: u64, period: Nanos) -> Self {
        Self {
            name,
            count,
            period,
            capacity: count,
            takes_any_cost: false,
            refills: false,
            is_paced: false,
            follows_calendar: false,
            anchor: None,
            has_quota: true,
            can_wait: true,
            held_until: None,
            reason: Reason::OverLimit,
        }
    }

    /// The properties of a limit that guards the service, and refuses for `reason`.
    pub(super) fn guard(name: &'static str, reason: Reason) -> Self {
        Self { has_quota: false, reason, ..Self::quota(name, u64::MAX, 0) }
    }

    pub(crate) fn has_rate(&self) -> bool {
        self.period > 0
    }

    /// The count and the period.
    pub(crate) fn rate(&self) -> (u64, Nanos) {
        (self.count, self.period)
    }

    /// Whether requests hold concurrency slots, fixed or adaptive.
    pub(crate) fn has_slots(&self) -> bool {
        matches!(self.held_until, Some(HeldUntil::End | HeldUntil::FirstFrame))
    }

    #[inline]
    pub(crate) fn is_adaptive(&self) -> bool {
        self.held_until == Some(HeldUntil::FirstFrame)
    }

    pub(crate) fn numbers(&self) -> Numbers {
        Numbers {
            count: self.count,
            period: self.period,
            capacity: self.capacity,
            anchor: self.anchor,
        }
    }
}
