//! The bytes that come back from the script. Numbers out of range saturate, so no stored value can cause a
//! panic here.

use bytes::Buf;
use smallvec::SmallVec;

use crate::algorithm::{Booking, Level};
use crate::store::remote::command::{BatchCommands, Record, Turn, Verdict};
use crate::time::Nanos;

/// The first byte of what follows a record for a hold, and for a queued request. A record's is its verdict.
const OF_HOLDS: u8 = 100;
const OF_QUEUE: u8 = 101;
/// The fast path answers a pass with the key's new value.
const VALUE_MAGIC: &[u8] = b"sl1";

/// What it takes to read a batch's reply: for each item its `times`, and whether its limit pays later.
pub(super) struct ReplyReader(SmallVec<[(u16, bool); 8]>);

impl ReplyReader {
    pub(super) fn new(batch: &BatchCommands<'_>) -> Self {
        let pays_later = |command: usize| batch.commands[command].limit.takes_any_cost;
        Self(batch.items.iter().map(|item| (item.times as u16, pays_later(item.command))).collect())
    }

    /// `None` if the bytes are not the script's.
    pub(super) fn read(&self, mut bytes: &[u8]) -> Option<Vec<Record>> {
        let mut records = Vec::<Record>::with_capacity(self.0.len());
        while !bytes.is_empty() {
            if let Some(value) = bytes.strip_prefix(VALUE_MAGIC) {
                // The fast path comes first, and has one record for each item.
                let (times, pays_later) = *self.0.get(records.len())?;
                bytes = value;
                records.push(read_value(&mut bytes, times, pays_later)?);
                continue;
            }
            match bytes.get_u8() {
                OF_HOLDS => {
                    let [held, certain_wait, entry] = numbers(&mut bytes)?;
                    let record = records.last_mut()?;
                    record.level.held = record.level.used.min(held as u64);
                    (record.certain_wait, record.hold_entry) = (nanos(certain_wait), entry as u32);
                }
                OF_QUEUE => {
                    let [at, cost] = numbers(&mut bytes)?.map(|number| number as u64);
                    records.last_mut()?.previous = Turn { at, cost };
                }
                verdict => records.push(read_record(verdict, &mut bytes)?),
            }
        }
        Some(records)
    }
}

fn read_record(verdict: u8, bytes: &mut &[u8]) -> Option<Record> {
    use Verdict::{Allowed, NoRoom, Passed, Queued, Refused, Struck};
    let verdicts = [Passed, Queued, Allowed, Refused, Struck, NoRoom];
    let verdict = *verdicts.get(usize::from(verdict).checked_sub(1)?)?;
    let times = bytes.try_get_u16_le().ok().filter(|times| *times > 0)?;
    let [wait, turn, epoch, extra, remaining, used, grows_in, whole_in] = numbers(bytes)?;
    let (prefetched, blocked_for) = match verdict {
        Passed | Queued => (extra as u64, 0),
        _ => (0, nanos(extra)),
    };
    let passed = pass(times, [turn, epoch], [remaining, used, grows_in, whole_in]);
    let (wait, certain_wait) = (nanos(wait), nanos(wait));
    // A report of slots has no booking, and answers in its place.
    Some(Record {
        verdict,
        wait,
        certain_wait,
        prefetched,
        blocked_for,
        granted: epoch as u64,
        ..passed
    })
}

/// The level is that of `bucket.lua` or `window.lua`. docs/redis-format.md names the fields.
fn read_value(bytes: &mut &[u8], times: u16, pays_later: bool) -> Option<Record> {
    let [now, _, _, _, count, period, size, _, a, b] = numbers(bytes)?;
    if size < 0.0 {
        let [ends, used] = numbers(bytes)?;
        return Some(pass(times, [now, ends], [count - used, used, ends - now, ends - now]));
    }
    let left = (size - b + (now - a) * count / period).floor();
    let remaining = if left >= 0.0 { left + f64::from(pays_later) } else { 0.0 };
    Some(pass(times, [now, 0.0], [remaining, size - left, 0.0, a + b * period / count - now]))
}

fn pass(times: u16, [turn, epoch]: [f64; 2], level: [f64; 4]) -> Record {
    let [remaining, used, grows_in, whole_in] = level;
    let (grows_in, whole_in) = (nanos(grows_in), nanos(whole_in));
    Record {
        verdict: Verdict::Passed,
        times: times.into(),
        level: Level {
            remaining: remaining as u64,
            used: used as u64,
            held: 0,
            grows_in,
            whole_in,
        },
        booking: Booking { turn: turn as u64, epoch: epoch as u64 },
        ..Record::default()
    }
}

fn numbers<const COUNT: usize>(bytes: &mut &[u8]) -> Option<[f64; COUNT]> {
    (bytes.len() >= 8 * COUNT).then(|| std::array::from_fn(|_| bytes.get_f64_le()))
}

fn nanos(micros: f64) -> Nanos {
    (micros as u64).saturating_mul(1_000)
}
