//! The script, and the bytes that go to it and come back. Unlike stored values these are no format
//! to keep: each release sends its own script.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::{Buf, BufMut};

use crate::algorithm::checked::{CheckedLimit, Params};
use crate::algorithm::interface::{Booking, Level};
use crate::algorithm::window::Shape;
use crate::time::Nanos;

pub(super) struct Script {
    pub source: String,
    pub hash: String,
}

pub(super) static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::with_clock(include_str!("script/clock.lua")));

impl Script {
    pub(super) fn with_clock(clock: &str) -> Self {
        let parts = [
            clock,
            include_str!("script/common.lua"),
            include_str!("script/plain.lua"),
            // Lua makes its functions anew in each run, so these wait until a batch needs them.
            "local function define_gates()\n",
            include_str!("script/algorithm.lua"),
            include_str!("script/bucket.lua"),
            include_str!("script/warm_up.lua"),
            include_str!("script/window.lua"),
            include_str!("script/slots.lua"),
            include_str!("script/value.lua"),
            include_str!("script/gates.lua"),
            "end\n",
            include_str!("script/main.lua"),
        ];
        let source = parts.concat();
        Self { hash: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    Take = 1,
    Peek,
    GiveBack,
    Settle,
    Reset,
    Renew,
}

/// One gate of one operation, done at each of some keys. `gates.lua` says what the arguments mean.
pub(super) struct Instruction {
    pub keys: Range<usize>,
    pub order: Order,
}

#[derive(PartialEq)]
pub(super) struct Order {
    pub code: Code,
    pub times: u16,
    pub row_length: u8,
    pub limit: usize,
    pub cost: u64,
    pub arguments: [u64; 3],
}

impl Instruction {
    /// Takes in the next one, if that does the same at the next key.
    pub(super) fn absorbs(&mut self, next: &Self) -> bool {
        let absorbs = self.keys.end == next.keys.start && self.order == next.order;
        if absorbs {
            self.keys.end = next.keys.end;
        }
        absorbs
    }

    /// Lua counts from 1.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let Order { code, times, row_length, limit, cost, arguments } = self.order;
        out.put_u8(code as u8);
        out.put_u16_le(times);
        out.put_u8(row_length);
        for index in [self.keys.start + 1, self.keys.end, limit + 1] {
            out.put_u16_le(index as u16);
        }
        out.put_f64_le(cost as f64);
        arguments.iter().for_each(|argument| out.put_f64_le(*argument as f64));
    }
}

pub(super) fn micros(time: Nanos) -> u64 {
    time / 1_000
}

/// `age` is how long these numbers have been in force here.
pub(super) fn write_limit(out: &mut Vec<u8>, algorithm: &CheckedLimit, lease: Nanos, age: Nanos) {
    let (kind, size) = match algorithm.params {
        Params::Bucket(bucket) => (1, bucket.burst as f64),
        Params::WarmUp(warm_up) => (2, warm_up.warm_up.div_ceil(1_000) as f64),
        Params::Window(window) => match window.shape {
            Shape::Cells(cells) => (3, cells.into()),
            Shape::Log => (3, 0.0),
            Shape::FromFirstRequest => (3, -1.0),
            Shape::Aligned => (3, -2.0),
            Shape::CalendarMonth => (3, -3.0),
        },
        Params::Slots(_) | Params::CircuitBreaker(_) | Params::Shedding(_) => (4, 0.0),
    };
    let (count, period) =
        (algorithm.count, if algorithm.has_rate() { algorithm.period } else { lease });
    out.put_slice(&[kind, algorithm.takes_any_cost.into()]);
    // A limit of 0 is refused before it gets here, but may still be reset.
    for number in [count.max(1) as f64, period.div_ceil(1_000) as f64, size, micros(age) as f64] {
        out.put_f64_le(number);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Passed,
    Held,
    /// An status of a request that would pass or wait.
    Allowed,
    Refused,
}

/// What the script says of one gate, for `times` equal requests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub verdict: Verdict,
    pub times: usize,
    pub wait: Nanos,
    /// After the last of them.
    pub level: Level,
    /// In the script's microseconds, and only ever handed back to it.
    pub booking: Booking,
    /// The turn reserved before a held request's, or the tokens taken ahead by one that passed.
    pub extra: u64,
}

/// Reads a reply. Numbers out of range saturate, so no stored value can cause a panic here.
pub(super) struct Records<'a> {
    bytes: &'a [u8],
    /// The short way tells of many keys at once: what their records share, and how many are to come.
    run: Option<(Record, u16)>,
}

impl<'a> Records<'a> {
    const ALL_PASSED: u8 = 5;

    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, run: None }
    }

    fn number(&mut self) -> Option<u64> {
        self.bytes.try_get_f64_le().ok().map(|number| number as u64)
    }

    fn nanos(&mut self) -> Option<Nanos> {
        self.number().map(|micros| micros.saturating_mul(1_000))
    }
}

impl Iterator for Records<'_> {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        if let Some((record, left @ 1..)) = self.run {
            self.run = Some((record, left - 1));
            return Some(Record { level: Level::of(self.number()?), ..record });
        }
        let kind = self.bytes.try_get_u8().ok()?;
        let times = usize::from(self.bytes.try_get_u16_le().ok().filter(|times| *times > 0)?);
        if kind == Self::ALL_PASSED {
            let keys = self.bytes.try_get_u16_le().ok().filter(|keys| *keys > 0)?;
            let (level, booking) = (Level::default(), Booking { turn: self.number()?, epoch: 0 });
            let record =
                Record { verdict: Verdict::Passed, times, wait: 0, level, booking, extra: 0 };
            self.run = Some((record, keys));
            return self.next();
        }
        let verdicts = [Verdict::Passed, Verdict::Held, Verdict::Allowed, Verdict::Refused];
        Some(Record {
            verdict: *verdicts.get(usize::from(kind).checked_sub(1)?)?,
            times,
            wait: self.nanos()?,
            level: Level { remaining: self.number()?, grows_in: self.nanos()? },
            booking: Booking { turn: self.number()?, epoch: self.number()? },
            extra: self.number()?,
        })
    }
}
