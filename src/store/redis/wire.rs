//! The bytes that go to the script and come back. Unlike stored values these are no format to keep:
//! each release sends its own script.

use bytes::{Buf, BufMut};

use super::script::Part;
use crate::algorithm::BlockSchedule;
use crate::algorithm::checked::{CheckedLimit, Params};
use crate::algorithm::interface::{Booking, Level};
use crate::algorithm::window::{Shape, Window};
use crate::time::Nanos;

/// An operation with its arguments. `script/take.lua` and `script/endings.lua` say what they mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Take(Terms),
    Peek(Terms),
    GiveBack { booking: Booking, previous_turn: u64, holder: u64 },
    Settle { booking: Booking, actual: u64 },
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
    pub block_for: Option<&'a BlockSchedule>,
    /// Under `fair_by`: the weight, and the indices of the tenant's key and of the strangers'.
    pub share: Option<(u32, [usize; 2])>,
}

pub(super) fn micros(time: Nanos) -> u64 {
    time / 1_000
}

impl Order<'_> {
    /// Returns the parts that the script needs for it.
    pub(super) fn write(&self, out: &mut Vec<u8>) -> [Part; 2] {
        let Self { action, ends_row, limit, lease, age, cost, .. } = self;
        let (algorithm, size) = match limit.params {
            Params::Bucket(bucket) => (Part::Bucket, bucket.burst as f64),
            Params::WarmUp(warm_up) => (Part::WarmUp, warm_up.warm_up.div_ceil(1_000) as f64),
            Params::Window(window) => match window.shape {
                Shape::Cells(cells) => (Part::Window, cells.into()),
                Shape::Log => (Part::Window, 0.0),
                Shape::FromFirstRequest => (Part::Window, -1.0),
                Shape::Aligned => (Part::Window, -2.0),
                Shape::CalendarMonth => (Part::Window, -3.0),
            },
            _ => (Part::Slots, 0.0),
        };
        let terms = |terms: Terms| {
            [micros(terms.max_wait), terms.room, terms.listed, terms.prefetch, terms.holder]
        };
        let (operation, arguments) = match *action {
            Action::Take(asked) => (1, terms(asked)),
            Action::Peek(asked) => (2, terms(asked)),
            Action::GiveBack { booking, previous_turn, holder } => {
                (3, [booking.turn, booking.epoch, previous_turn, holder, 0])
            }
            Action::Settle { booking, actual } => (4, [booking.turn, booking.epoch, actual, 0, 0]),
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
        let other = match self.share {
            _ if operation > 2 => Part::Endings,
            Some(_) => Part::Fair,
            None => algorithm,
        };
        [algorithm, other]
    }

    /// The anchor, and after that what a strike or a fair share needs. Mostly empty.
    fn extras(&self) -> Vec<f64> {
        if let Some((weight, [tenant, strangers])) = self.share {
            return vec![0.0, weight.into(), (tenant + 1) as f64, (strangers + 1) as f64];
        }
        let anchor = self.limit.anchor.map(|anchor| match self.limit.params {
            Params::Window(Window { shape: Shape::CalendarMonth, .. }) => {
                let (day, shift) = anchor.day_and_shift();
                (shift * 32 + day) as f64
            }
            _ => micros(anchor.phase(self.limit.period)) as f64,
        });
        let (Action::Take(terms), Some(schedule)) = (self.action, self.block_for) else {
            return Vec::from_iter(anchor);
        };
        let times = std::iter::once(&schedule.memory).chain(&*schedule.times);
        let start = [anchor.unwrap_or(0.0), u8::from(terms.is_room_certain).into()];
        start.into_iter().chain(times.map(|time| time.div_ceil(1_000) as f64)).collect()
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
    /// After the last of them.
    pub level: Level,
    /// In the script's microseconds, and only ever handed back to it.
    pub booking: Booking,
    /// If it passed, the tokens prefetched. If it is held, the turn reserved before its own, or for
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

    /// Numbers out of range saturate, so no stored value can cause a panic here.
    pub(super) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let verdicts =
            [Verdict::Passed, Verdict::Queued, Verdict::Allowed, Verdict::Refused, Verdict::Struck];
        let verdict = *verdicts.get(usize::from(bytes.try_get_u8().ok()?).checked_sub(1)?)?;
        let times = bytes.try_get_u16_le().ok().filter(|times| *times > 0)?.into();
        let mut number = || bytes.try_get_f64_le().ok().map(|number| number as u64);
        let nanos = |micros: u64| micros.saturating_mul(1_000);
        Some(Self {
            verdict,
            times,
            wait: nanos(number()?),
            booking: Booking { turn: number()?, epoch: number()? },
            extra: number()?,
            level: Level {
                remaining: number()?,
                used: number()?,
                grows_in: nanos(number()?),
                whole_in: nanos(number()?),
            },
        })
    }
}
