//! The stored form of the list of bans, and of a label. See "Blocks" in docs/redis-format.md.

use std::sync::Arc;

use bytes::{Buf, BufMut};

use crate::config::{KeyId, RuleName};
use crate::error::Error;
use crate::store::blocks::bans::Ban;
use crate::time::Nanos;

const FORMAT: u8 = 1;
pub(super) const PAGES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Head {
    /// Chosen at random by the first writer, so that readers can tell when the store has lost the list.
    /// 0 if there is no list.
    pub id: u64,
    /// For each page, a hash of its bytes. 0 if it has never been written.
    pub stamps: [u64; PAGES],
}

#[derive(Clone)]
pub(super) struct Entry {
    pub rule: RuleName,
    pub ban: Arc<Ban>,
    /// The store's date at the ban's end. It is never converted back from `ban.until`, or each instance
    /// that rewrites the page would add its latency.
    pub ends: Nanos,
    /// The time that was left when it was first written. No step back of the date makes it last longer than that.
    pub length: Nanos,
}

pub(super) fn page_of(ban: &Ban) -> usize {
    (ban.id() % PAGES as KeyId) as usize
}

impl Head {
    pub(super) const ABSENT: Self = Self { id: 0, stamps: [0; PAGES] };

    /// A damaged head counts as absent. One from a newer release is an error, so that it is never overwritten.
    pub(super) fn read(bytes: &[u8]) -> Result<Self, Error> {
        match bytes {
            [FORMAT, numbers @ ..] if numbers.len() == 8 * (1 + PAGES) => {
                let mut numbers = numbers;
                let id = numbers.get_u64();
                Ok(Self { id, stamps: std::array::from_fn(|_| numbers.get_u64()) })
            }
            [format, ..] if *format > FORMAT => Err(Error::new(format!(
                "the list of bans is in format {format}, from a newer release of tower-sluice: upgrade this one"
            ))),
            _ => Ok(Self::ABSENT),
        }
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let numbers = std::iter::once(self.id).chain(self.stamps).flat_map(u64::to_be_bytes);
        std::iter::once(FORMAT).chain(numbers).collect()
    }
}

pub(super) fn write_page(entries: &[Entry]) -> Vec<u8> {
    let mut out = vec![FORMAT];
    for Entry { rule, ban, ends, length } in entries {
        for text in [rule.as_str(), &*ban.label] {
            out.put_u32(text.len() as u32);
            out.put_slice(text.as_bytes());
        }
        out.put_u64(*ends);
        out.put_u64(*length);
        out.put_u8(ban.keys.len() as u8);
        ban.keys.iter().for_each(|key| out.put_u128(*key));
    }
    out
}

/// The store's `date` is this process's `now`. A damaged page gives the entries before the damage.
pub(super) fn read_page(bytes: &[u8], date: Nanos, now: Nanos) -> Vec<Entry> {
    let mut bytes = bytes.strip_prefix(&[FORMAT]).unwrap_or_default();
    std::iter::from_fn(|| read_entry(&mut bytes, date, now)).collect()
}

fn read_entry(bytes: &mut &[u8], date: Nanos, now: Nanos) -> Option<Entry> {
    let (rule, label) = (RuleName::from(read_text(bytes)?).ok()?, read_text(bytes)?.into());
    let (ends, length) = (bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
    let count = bytes.try_get_u8().ok().filter(|count| *count > 0)?;
    let keys = (0..count).map(|_| bytes.try_get_u128().ok()).collect::<Option<_>>()?;
    let until = now.saturating_add(ends.saturating_sub(date).min(length));
    Some(Entry { rule, ban: Arc::new(Ban { keys, label, until }), ends, length })
}

fn read_text<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    let length = bytes.try_get_u32().ok()? as usize;
    str::from_utf8(bytes.split_off(..length)?).ok()
}

pub(super) fn write_label(text: &str) -> Vec<u8> {
    [&[FORMAT], text.as_bytes()].concat()
}

pub(super) fn read_label(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes.strip_prefix(&[FORMAT])?).ok()
}
