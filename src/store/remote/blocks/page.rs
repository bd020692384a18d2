//! One page of the list of bans, and what to believe when the store's differs from the one that was known.
//!
//! A store can lose a page, or go back to an older one, as Redis does in a restart or a failover. So a ban's absence
//! never means that it was lifted: a lifting leaves a *tombstone*. A reader puts back the bans that are gone without
//! one, and takes out those that it has seen lifted.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::config::{KeyId, RuleName};
use crate::store::blocks::bans::Ban;
use crate::time::{Nanos, SECOND};

pub(super) const PAGES: usize = 64;
/// How many tombstones a page keeps. A reader that has missed more than these takes the page as it is.
pub(super) const TOMBSTONES: usize = 32;
/// How many a reader remembers for each page, in case the store forgets them.
const REMEMBERED_TOMBSTONES: usize = 256;
/// Instances differ a little on when a ban ends. One that is this close to its end is not put back.
const NEARLY_ENDED: Nanos = 2 * SECOND;

#[derive(Clone, Default)]
pub(super) struct Page {
    pub entries: Vec<Entry>,
    /// How many bans have ever been lifted here, and the serials of the latest, oldest first.
    pub lifts: u64,
    pub tombstones: VecDeque<u64>,
    /// The store's date at the end of the longest ban that it has had. Its tombstones must last until then.
    pub kept_until: Nanos,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub rule: RuleName,
    pub ban: Arc<Ban>,
    /// A random number. Another ban of the same keys lifts this one, and gets a serial of its own.
    pub serial: u64,
    /// The store's date at the ban's end. A rewrite of the page keeps it as it is. Converting it back from
    /// `ban.until` each time would add up the writers' latencies.
    pub ends: Nanos,
    /// The time that was left when it was written. No step back of the date makes it last longer than that.
    pub length: Nanos,
}

/// The serials of the latest bans that this process has seen lifted on one page.
#[derive(Default)]
pub(super) struct SeenLifted(VecDeque<u64>);

pub(super) fn page_of(ban: &Ban) -> usize {
    (ban.id() % PAGES as KeyId) as usize
}

impl Entry {
    /// The store's `date` is this process's `now`.
    pub(super) fn new(
        rule: RuleName,
        ban: Arc<Ban>,
        serial: u64,
        (date, now): (Nanos, Nanos),
    ) -> Self {
        let length = ban.until.saturating_sub(now);
        Self { rule, ban, serial, ends: date.saturating_add(length), length }
    }

    /// A page has one entry for each.
    pub(super) fn place(&self) -> (KeyId, RuleName) {
        (self.ban.id(), self.rule)
    }
}

impl SeenLifted {
    pub(super) fn has(&self, entry: &Entry) -> bool {
        self.0.contains(&entry.serial)
    }

    pub(super) fn add(&mut self, page: &Page) {
        for serial in &page.tombstones {
            if !self.0.contains(serial) {
                self.0.push_back(*serial);
            }
        }
        self.0.drain(..self.0.len().saturating_sub(REMEMBERED_TOMBSTONES));
    }
}

impl Page {
    pub(super) fn is_blank(&self) -> bool {
        self.entries.is_empty() && self.lifts == 0
    }

    pub(super) fn add(&mut self, entry: Entry) {
        self.kept_until = self.kept_until.max(entry.ends);
        self.entries.retain(|old| old.place() != entry.place());
        self.entries.push(entry);
    }

    /// Returns the entries that it has lifted.
    pub(super) fn lift(&mut self, is_lifted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let lifted: Vec<_> = self.entries.extract_if(.., |entry| is_lifted(entry)).collect();
        self.lifts = self.lifts.wrapping_add(lifted.len() as u64);
        self.tombstones.extend(lifted.iter().map(|entry| entry.serial));
        self.tombstones.drain(..self.tombstones.len().saturating_sub(TOMBSTONES));
        lifted
    }

    /// Gives a page that has just been read the tombstones that it has lost of the one that was `known`. True if
    /// it had lost any that are still needed at the store's `date`.
    pub(super) fn put_back_tombstones(&mut self, known: &Self, date: Nanos) -> bool {
        if self.lifts >= known.lifts || known.kept_until <= date {
            return false;
        }
        self.tombstones.retain(|serial| !known.tombstones.contains(serial));
        self.lifts = known.lifts.saturating_add(self.tombstones.len() as u64);
        self.tombstones = known.tombstones.iter().chain(&self.tombstones).copied().collect();
        self.tombstones.drain(..self.tombstones.len().saturating_sub(TOMBSTONES));
        self.kept_until = self.kept_until.max(known.kept_until);
        true
    }

    /// The same for bans, where the store's `date` is this process's `now`. A ban that is still there keeps its
    /// end on this process's clock.
    pub(super) fn put_back_bans(
        &mut self,
        known: &Self,
        seen_lifted: &SeenLifted,
        (date, now): (Nanos, Nanos),
    ) -> bool {
        let has_missed_lifts = self.lifts > known.lifts.saturating_add(TOMBSTONES as u64);
        let places: HashMap<_, _> = self.entries.iter().map(Entry::place).zip(0..).collect();
        let mut lost = Vec::new();
        for old in &known.entries {
            match places.get(&old.place()).map(|index| &mut self.entries[*index]) {
                Some(new) if new.serial == old.serial => new.ban = Arc::clone(&old.ban),
                Some(new) if (new.ends, new.serial) > (old.ends, old.serial) => {}
                _ if has_missed_lifts || old.ban.until <= now + NEARLY_ENDED => {}
                _ if seen_lifted.has(old) => {}
                _ => lost.push(Entry::new(old.rule, Arc::clone(&old.ban), old.serial, (date, now))),
            }
        }
        let has_lost_any = !lost.is_empty();
        lost.into_iter().for_each(|entry| self.add(entry));
        has_lost_any
    }
}
