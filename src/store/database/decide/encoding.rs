//! A row's value: the format's number, the time of the write, and a list of numbers in LEB128. See
//! docs/database-format.md.
//!
//! Times are stored as distances from the write. That keeps them short, and lets them all follow a step
//! back of the database's clock.

use crate::algorithm::DateStep;
use crate::error::Error;
use crate::store::database::interface::Row;
use crate::time::{Nanos, SECOND};

pub(in crate::store::database) const FORMAT: u8 = 1;

/// A smaller step back of the clock counts as no time passing. Clocks that merely differ would otherwise
/// give a key their difference each time that they took turns.
const MIN_CLOCK_STEP: Nanos = SECOND;
/// A row outlives its key's recovery by this. So a busy key is not deleted and inserted again and again, and
/// a reload to a longer period still finds it.
const LINGER: Nanos = 10 * SECOND;

/// Refuses a value that a newer release has written, so that it is never overwritten.
pub(in crate::store::database) fn check_format(value: &[u8]) -> Result<(), Error> {
    match value.first() {
        Some(format) if *format > FORMAT => Err(Error::new(format!(
            "the table is in format {format}, from a newer release of tower-sluice. This one reads format \
             {FORMAT}: upgrade it"
        ))),
        _ => Ok(()),
    }
}

/// In microseconds since 1970.
pub(in crate::store::database) fn written_at(value: &[u8]) -> Option<i64> {
    Reader::new(value, 0).map(|reader| (reader.written.from / 1_000) as i64)
}

pub(super) struct Writer {
    bytes: Vec<u8>,
    pub now: Nanos,
}

impl Writer {
    /// `now` is a whole number of microseconds.
    pub(super) fn new(now: Nanos) -> Self {
        let mut writer = Self { bytes: Vec::with_capacity(48), now };
        writer.bytes.push(FORMAT);
        writer.numbers([now / 1_000]);
        writer
    }

    pub(super) fn numbers(&mut self, numbers: impl IntoIterator<Item = u64>) {
        for mut number in numbers {
            while number >= 0x80 {
                self.bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.bytes.push(number as u8);
        }
    }

    /// How a time is stored. One that has passed is as good as the present.
    pub(super) fn until(&self, time: Nanos) -> u64 {
        time.saturating_sub(self.now)
    }

    pub(super) fn into_row(self, key: Vec<u8>, needed_until: Nanos) -> Row {
        let expires_at = (needed_until.max(self.now).saturating_add(LINGER) / 1_000) as i64;
        Row { key, value: self.bytes, expires_at }
    }
}

/// Each method gives `None` if the value is damaged.
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    /// The time of the write as it was called then, and as it is called after a step back of the clock.
    pub written: DateStep,
    /// The present for this row, which is never before the write.
    pub now: Nanos,
}

impl<'a> Reader<'a> {
    pub(super) fn new(value: &'a [u8], now: Nanos) -> Option<Self> {
        let bytes = value.strip_prefix(&[FORMAT])?;
        let mut reader = Self { bytes, written: DateStep::default(), now };
        let from = reader.number()?.checked_mul(1_000)?;
        let to = if from.saturating_sub(now) >= MIN_CLOCK_STEP { now } else { from };
        Some(Self { written: DateStep { from, to }, now: now.max(to), ..reader })
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn number(&mut self) -> Option<u64> {
        let last = self.bytes.iter().take(10).position(|byte| *byte < 0x80)?;
        let digits = self.bytes.split_off(..=last)?;
        Some(digits.iter().rev().fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f)))
    }

    pub(super) fn numbers<const COUNT: usize>(&mut self) -> Option<[u64; COUNT]> {
        let mut numbers = [0; COUNT];
        for number in &mut numbers {
            *number = self.number()?;
        }
        Some(numbers)
    }

    /// A count, and then so many entries.
    pub(super) fn list<const FIELDS: usize>(&mut self) -> Option<Vec<[u64; FIELDS]>> {
        (0..self.number()?).map(|_| self.numbers()).collect()
    }

    /// The time that was stored as [`Writer::until`].
    pub(super) fn time(&self, until: u64) -> Nanos {
        self.written.to.saturating_add(until)
    }
}
