//! The stored form of the list of bans, and of a label. See "Blocks" in docs/redis-format.md.

use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::page::{Entry, PAGES, Page};
use crate::config::RuleName;
use crate::error::Error;
use crate::store::blocks::bans::Ban;
use crate::time::Nanos;

const FORMAT: u8 = 1;

/// For each page, a hash of its bytes, or 0 if it is blank.
pub(super) type Stamps = [u64; PAGES];

/// A damaged head counts as absent. One from a newer release is an error, so that it is never overwritten.
pub(super) fn read_head(bytes: &[u8]) -> Result<Stamps, Error> {
    match bytes {
        [FORMAT, stamps @ ..] if stamps.len() == 8 * PAGES => {
            Ok(std::array::from_fn(|page| (&stamps[8 * page..]).get_u64()))
        }
        [format, ..] if *format > FORMAT => Err(Error::new(format!(
            "the list of bans is in format {format}, from a newer release of tower-sluice: upgrade this one"
        ))),
        _ => Ok([0; PAGES]),
    }
}

pub(super) fn write_head(stamps: &Stamps) -> Vec<u8> {
    [&[FORMAT], stamps.map(u64::to_be_bytes).as_flattened()].concat()
}

pub(super) fn write_page(page: &Page) -> Vec<u8> {
    let mut out = vec![FORMAT];
    out.put_u64(page.kept_until);
    out.put_u64(page.lifts);
    out.put_u8(page.tombstones.len() as u8);
    page.tombstones.iter().for_each(|serial| out.put_u64(*serial));
    for Entry { rule, ban, serial, ends, length } in &page.entries {
        for text in [rule.as_str(), &*ban.label] {
            out.put_u32(text.len() as u32);
            out.put_slice(text.as_bytes());
        }
        [serial, ends, length].into_iter().for_each(|number| out.put_u64(*number));
        out.put_u16(ban.keys.len() as u16);
        ban.keys.iter().for_each(|key| out.put_u128(*key));
    }
    out
}

/// The store's `date` is this process's `now`. `None` if the page is absent or damaged.
pub(super) fn read_page(bytes: &[u8], date: Nanos, now: Nanos) -> Option<Page> {
    let mut bytes = bytes.strip_prefix(&[FORMAT])?;
    let (kept_until, lifts) = (bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
    let count = bytes.try_get_u8().ok()?;
    let tombstones = (0..count).map(|_| bytes.try_get_u64().ok()).collect::<Option<_>>()?;
    let mut entries = Vec::new();
    while !bytes.is_empty() {
        entries.push(read_entry(&mut bytes, date, now)?);
    }
    Some(Page { entries, lifts, tombstones, kept_until })
}

fn read_entry(bytes: &mut &[u8], date: Nanos, now: Nanos) -> Option<Entry> {
    let (rule, label) = (RuleName::from(read_text(bytes)?).ok()?, read_text(bytes)?.into());
    let mut number = || bytes.try_get_u64().ok();
    let (serial, ends, length) = (number()?, number()?, number()?);
    let count = bytes.try_get_u16().ok().filter(|count| *count > 0)?;
    let keys = (0..count).map(|_| bytes.try_get_u128().ok()).collect::<Option<_>>()?;
    let until = now.saturating_add(ends.saturating_sub(date).min(length));
    Some(Entry { rule, ban: Arc::new(Ban { keys, label, until }), serial, ends, length })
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
