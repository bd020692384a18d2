//! The script, and the bytes that go to it and come back. Unlike stored values these are no format
//! to keep: each release sends its own script.

use std::sync::LazyLock;

use bytes::{Buf, BufMut};

use crate::algorithm::window::Shape;
use crate::algorithm::{Algorithm, Charge, Level};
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
            include_str!("script/bucket.lua"),
            include_str!("script/warm_up.lua"),
            include_str!("script/window.lua"),
            include_str!("script/slots.lua"),
            include_str!("script/value.lua"),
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

/// One gate of one operation. `main.lua` says what the arguments mean.
pub(super) struct Instruction {
    pub code: Code,
    pub times: u16,
    pub row_length: u8,
    /// Counted from 0.
    pub key: usize,
    pub limit: usize,
    pub cost: u64,
    pub arguments: [u64; 3],
}

impl Instruction {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.put_u8(self.code as u8);
        out.put_u16_le(self.times);
        out.put_u8(self.row_length);
        out.put_u16_le(self.key as u16 + 1);
        out.put_u16_le(self.limit as u16 + 1);
        out.put_f64_le(self.cost as f64);
        self.arguments.iter().for_each(|argument| out.put_f64_le(*argument as f64));
    }
}

pub(super) fn micros(time: Nanos) -> u64 {
    time / 1_000
}

/// `age` is how long these numbers have been in force here.
pub(super) fn write_limit(out: &mut Vec<u8>, algorithm: &Algorithm, lease: Nanos, age: Nanos) {
    let (kind, size) = match algorithm {
        Algorithm::Bucket(bucket) => (1, bucket.burst as f64),
        Algorithm::WarmUp(warm_up) => (2, warm_up.warm_up.div_ceil(1_000) as f64),
        Algorithm::Window(window) => match window.shape {
            Shape::Cells(cells) => (3, cells.into()),
            Shape::Log => (3, 0.0),
            Shape::FromFirstRequest => (3, -1.0),
            Shape::Aligned => (3, -2.0),
            Shape::CalendarMonth => (3, -3.0),
        },
        Algorithm::Concurrency(_) | Algorithm::Breaker(_) | Algorithm::Shed(_) => (4, 0.0),
    };
    let (count, period) = algorithm.rate().unwrap_or((algorithm.capacity(), lease));
    out.put_slice(&[kind, algorithm.takes_any_cost().into()]);
    // A limit of 0 is refused before it gets here, but may still be reset.
    for number in [count.max(1) as f64, period.div_ceil(1_000) as f64, size, micros(age) as f64] {
        out.put_f64_le(number);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Passed,
    Held,
    /// An outlook of a request that would pass or wait.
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
    pub charge: Charge,
    /// The turn reserved before a held request's, or the tokens taken ahead by one that passed.
    pub extra: u64,
}

impl Record {
    /// Numbers out of range saturate, so no stored value can cause a panic here.
    pub(super) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let verdict = *[Verdict::Passed, Verdict::Held, Verdict::Allowed, Verdict::Refused]
            .get(usize::from(bytes.try_get_u8().ok()?).checked_sub(1)?)?;
        let times = usize::from(bytes.try_get_u16_le().ok().filter(|times| *times > 0)?);
        let mut number = || bytes.try_get_f64_le().ok().map(|number| number as u64);
        let wait = number()?.saturating_mul(1_000);
        let level = Level { remaining: number()?, grows_in: number()?.saturating_mul(1_000) };
        Some(Self {
            verdict,
            times,
            wait,
            level,
            charge: Charge { turn: number()?, expires: number()? },
            extra: number()?,
        })
    }
}
