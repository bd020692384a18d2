//! The bytes that go to the script and come back. Unlike stored values these are no format to keep:
//! each release sends its own script.

use bytes::{Buf, BufMut};

use super::script::{Part, Parts};
use crate::algorithm::BlockSchedule;
use crate::algorithm::calendar::Calendar;
use crate::algorithm::checked::{CheckedLimit, Params};
use crate::algorithm::interface::{Booking, Level};
use crate::algorithm::window::Shape;
use crate::config::AnchorSource;
use crate::time::Nanos;

/// The most window edges in an order. A waiter whose turn lies beyond them asks again when it comes.
const MAX_EDGES: usize = 64;

/// An operation with its arguments. `script/take.lua` and `script/endings.lua` say what they mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Take(Terms),
    Peek(Terms),
    GiveBack { booking: Booking, previous_turn: u64, holder: u64, entry: u32 },
    Settle { booking: Booking, actual: u64, holder: u64, entry: u32 },
    Reset,
    Block(Nanos),
    Renew { holder: u64, has_slots: bool },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Terms {
    pub max_wait: Nanos,
    /// How many may join the key's queue.
    pub room: u64,
    /// How many of those are written down, if they wait for slots.
    pub listed: u64,
    pub prefetch: u64,
    pub holder: u64,
    /// False if `room` leaves places for other takes that are on their way.
    pub is_room_certain: bool,
}

/// What to do at a key. Most of a batch's calls share their orders.
pub(super) struct Order<'a> {
    pub action: Action,
    pub ends_row: bool,
    pub limit: CheckedLimit,
    pub lease: Nanos,
    /// How long the limit's numbers have been in force here.
    pub age: Nanos,
    pub cost: u64,
    /// Whether the key's holds are to be read, and a take is one.
    pub has_holds: bool,
    pub anchor_source: AnchorSource,
    /// The server's date, as far as it is known here.
    pub date: Nanos,
    pub block_for: Option<&'a BlockSchedule>,
    /// Under `fair_by`: the weight, and the indices of the tenant's key and of the strangers'.
    pub share: Option<(u32, [usize; 2])>,
}

pub(super) fn micros(time: Nanos) -> u64 {
    time / 1_000
}

impl Order<'_> {
    /// Also adds the `parts` that the script needs for it.
    pub(super) fn write(&self, out: &mut Vec<u8>, parts: &mut Parts) {
        let Self { action, ends_row, limit, lease, age, cost, .. } = self;
        let (algorithm, size) = match limit.params {
            Params::Bucket(bucket) => (Part::Bucket, bucket.burst as f64),
            Params::WarmUp(warm_up) => (Part::WarmUp, warm_up.warm_up.div_ceil(1_000) as f64),
            Params::Window(window) => match window.shape {
                Shape::Cells(cells) => (Part::Window, cells.into()),
                Shape::Log => (Part::Window, 0.0),
                Shape::FromFirstRequest => (Part::Window, -1.0),
                Shape::Aligned => (Part::Window, -2.0),
                Shape::Months(_) => (Part::Window, -3.0),
            },
            _ => (Part::Slots, 0.0),
        };
        let terms = |terms: Terms| {
            [micros(terms.max_wait), terms.room, terms.listed, terms.prefetch, terms.holder]
        };
        let (operation, arguments) = match *action {
            Action::Take(asked) => (1, terms(asked)),
            Action::Peek(asked) => (2, terms(asked)),
            Action::GiveBack { booking, previous_turn, holder, entry } => {
                (3, [booking.turn, booking.epoch, previous_turn, holder, entry.into()])
            }
            Action::Settle { booking, actual, holder, entry } => {
                (4, [booking.turn, booking.epoch, actual, holder, entry.into()])
            }
            Action::Reset => (5, [0; 5]),
            Action::Block(time) => (7, [time.div_ceil(1_000), 0, 0, 0, 0]),
            Action::Renew { holder, has_slots } => (6, [holder, has_slots.into(), 0, 0, 0]),
        };
        let period = if limit.has_rate() { limit.period } else { *lease };
        let extras = self.extras();
        out.put_slice(&[
            operation,
            (*ends_row).into(),
            algorithm as u8 + 1,
            limit.takes_any_cost.into(),
            self.share.is_some().into(),
            extras.len() as u8,
        ]);
        // A limit of 0 is refused before it gets here, but may still be reset.
        let numbers = [
            limit.count.max(1) as f64,
            period.div_ceil(1_000) as f64,
            size,
            micros(*age) as f64,
            *cost as f64,
        ];
        numbers
            .into_iter()
            .chain(arguments.map(|argument| argument as f64))
            .chain(extras)
            .for_each(|number| out.put_f64_le(number));
        parts.add(algorithm);
        if operation > 2 {
            parts.add(Part::Endings);
        } else if self.share.is_some() {
            parts.add(Part::Fair);
        }
        if self.has_holds {
            parts.add(Part::Holds);
        }
    }

    /// The lease of holds, the calendar, and what a strike or a fair share needs. Mostly empty.
    fn extras(&self) -> Vec<f64> {
        let (phase, edges) = self.calendar();
        let rest = match (self.share, self.action, self.block_for) {
            (Some((weight, [tenant, strangers])), ..) => {
                vec![weight.into(), tenant as u64 + 1, strangers as u64 + 1]
            }
            (_, Action::Take(terms), Some(schedule)) => {
                let times = std::iter::once(&schedule.memory).chain(&*schedule.times);
                let times = times.map(|time| time.div_ceil(1_000));
                std::iter::once(terms.is_room_certain.into()).chain(times).collect()
            }
            _ => Vec::new(),
        };
        let has_anchor = self.limit.anchor.is_some() && self.can_open_window();
        let anchor = if has_anchor { 1 + self.anchor_source as u64 } else { 0 };
        let lease = if self.has_holds { micros(self.lease) } else { 0 };
        let head = [lease, anchor, micros(phase), edges.len() as u64];
        if head == [0; 4] && rest.is_empty() {
            return Vec::new();
        }
        let numbers = head.into_iter().chain(edges.into_iter().map(micros)).chain(rest);
        numbers.map(|number| number as f64).collect()
    }

    fn can_open_window(&self) -> bool {
        match self.action {
            Action::Take(_) | Action::Peek(_) => true,
            Action::Settle { actual, .. } => actual > self.cost,
            _ => false,
        }
    }

    /// The phase of even edges, or else the edges themselves: from the window before the present one to
    /// the window after the latest turn that the order may take. So the script needs no calendar.
    fn calendar(&self) -> (Nanos, Vec<Nanos>) {
        let Params::Window(window) = self.limit.params else { return Default::default() };
        if !self.limit.follows_calendar || !self.can_open_window() {
            return Default::default();
        }
        let max_wait = if let Action::Take(terms) = self.action { terms.max_wait } else { 0 };
        let count = usize::try_from(max_wait.div_ceil(window.period))
            .map_or(MAX_EDGES, |windows| windows + 4);
        match window.calendar() {
            Calendar::Even { phase, .. } => (phase, Vec::new()),
            Calendar::Uneven(edges) => {
                (0, edges.around(self.date, -1).take(count.min(MAX_EDGES)).collect())
            }
        }
    }
}

/// One order at one key, for `times` equal calls. Lua counts from 1.
pub(super) fn write_step(out: &mut Vec<u8>, key: usize, order: usize, times: usize) {
    [key + 1, order + 1, times].into_iter().for_each(|number| out.put_u16_le(number as u16));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Passed,
    Queued,
    /// The request would pass or wait, and has taken nothing.
    Allowed,
    Refused,
    /// It is refused, and its key has been blocked for that.
    Struck,
}

/// What the script says of one key, for `times` equal requests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub verdict: Verdict,
    pub times: usize,
    pub wait: Nanos,
    /// The part of `wait` that would remain if every hold were refunded.
    pub certain_wait: Nanos,
    pub hold_entry: u32,
    /// After the last of them.
    pub level: Level,
    /// In the script's microseconds, and only ever handed back to it. A queued request that has
    /// reserved nothing has a turn of 0.
    pub booking: Booking,
    /// If it passed, the tokens prefetched. If it is queued, the turn reserved before its own, or for
    /// slots 1 if it is listed. For a waiter's renewal, how many later leases of ours have slots.
    /// After a look or a refusal, see [`Self::blocked_for`].
    pub extra: u64,
}

impl Record {
    pub(super) fn blocked_for(&self) -> Nanos {
        match self.verdict {
            Verdict::Passed | Verdict::Queued => 0,
            _ => self.extra.saturating_mul(1_000),
        }
    }

    /// It `has_holds` for a take or a peek under a rule that settles. Numbers out of range saturate, so
    /// no stored value can cause a panic here.
    pub(super) fn read(bytes: &mut &[u8], has_holds: bool) -> Option<Self> {
        let verdicts =
            [Verdict::Passed, Verdict::Queued, Verdict::Allowed, Verdict::Refused, Verdict::Struck];
        let verdict = *verdicts.get(usize::from(bytes.try_get_u8().ok()?).checked_sub(1)?)?;
        let times = bytes.try_get_u16_le().ok().filter(|times| *times > 0)?.into();
        let mut number = || bytes.try_get_f64_le().ok().map(|number| number as u64);
        let nanos = |micros: u64| micros.saturating_mul(1_000);
        let wait = nanos(number()?);
        let (booking, extra) = (Booking { turn: number()?, epoch: number()? }, number()?);
        let (remaining, used) = (number()?, number()?);
        let (grows_in, whole_in) = (nanos(number()?), nanos(number()?));
        let (held, certain_wait, hold_entry) =
            if has_holds { (number()?, nanos(number()?), number()? as u32) } else { (0, wait, 0) };
        let level = Level { remaining, used, held: held.min(used), grows_in, whole_in };
        Some(Self { verdict, times, wait, certain_wait, hold_entry, level, booking, extra })
    }
}
