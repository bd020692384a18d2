//! Working out the pages that lifting some bans, and adding this process's own, would change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::page::{Entry, PAGES, Page, page_of};
use crate::config::{KeyId, RuleName};
use crate::store::blocks::bans::{Ban, MAX_BANS};
use crate::store::blocks::registry::Registry;
use crate::store::blocks::rule::Bans;
use crate::time::Nanos;

/// A request to lift the bans of some keys.
pub(super) struct Lift {
    pub rule: RuleName,
    pub keys: Vec<KeyId>,
}

pub(super) struct Edit<'a> {
    stored: &'a [Page; PAGES],
    /// The store's date, and this process's time then.
    date: Nanos,
    now: Nanos,
    lifted: HashMap<RuleName, HashSet<KeyId>>,
    pub changes: Changes,
}

#[derive(Default)]
pub(super) struct Changes {
    /// Each page that is to be written.
    pub pages: BTreeMap<usize, Page>,
    /// For each lift, all keys of the bans that it has found.
    pub lifted_keys: Vec<Vec<KeyId>>,
    /// The own bans that the store has once this is written, or has no room for.
    pub settled: Vec<(RuleName, Arc<Ban>)>,
    /// How many it has no room for.
    pub refused: usize,
}

impl<'a> Edit<'a> {
    pub(super) fn new(stored: &'a [Page; PAGES], (date, now): (Nanos, Nanos)) -> Self {
        Self { stored, date, now, lifted: HashMap::new(), changes: Changes::default() }
    }

    /// The page as it is to be written, which is without the bans that have ended.
    pub(super) fn page(&mut self, index: usize) -> &mut Page {
        self.changes.pages.entry(index).or_insert_with(|| {
            let mut page = self.stored[index].clone();
            page.entries.retain(|entry| entry.ban.until > self.now);
            page
        })
    }

    pub(super) fn lift(&mut self, registry: &Registry, Lift { rule, keys }: &Lift) {
        let found: Vec<_> = registry.rule(*rule).change_bans(|Bans { stored, .. }| {
            keys.iter().flat_map(|key| stored.of_key(*key)).cloned().collect()
        });
        let mut lifted_keys = Vec::new();
        for ban in found {
            let place = (ban.id(), *rule);
            if !self.page(page_of(&ban)).lift(|entry| entry.place() == place).is_empty() {
                self.lifted.entry(*rule).or_default().insert(ban.id());
                lifted_keys.extend(&ban.keys);
            }
        }
        self.changes.lifted_keys.push(lifted_keys);
    }

    /// It comes after the lifts, since a lift has already removed any own ban that is older.
    pub(super) fn add_own_bans(&mut self, registry: &Registry) {
        for (rule, blocks) in registry.rules() {
            let lifted = self.lifted.remove(&rule).unwrap_or_default();
            let (mut room, own) = blocks.change_bans(|Bans { own, stored, .. }| {
                let with_old_end = |ban: &Arc<Ban>| {
                    let old = stored.like(ban).filter(|old| !lifted.contains(&old.id()));
                    (Arc::clone(ban), old.map(|old| old.until))
                };
                let room = (MAX_BANS + lifted.len()).saturating_sub(stored.len());
                (room, own.iter().map(with_old_end).collect::<Vec<_>>())
            });
            for (ban, old_end) in own {
                match old_end {
                    Some(end) if end >= ban.until => {}
                    None if room == 0 => self.changes.refused += 1,
                    _ => {
                        room -= usize::from(old_end.is_none());
                        self.add(rule, Arc::clone(&ban));
                    }
                }
                self.changes.settled.push((rule, ban));
            }
        }
    }

    fn add(&mut self, rule: RuleName, ban: Arc<Ban>) {
        let (length, place) = (ban.until.saturating_sub(self.now), (ban.id(), rule));
        let ends = self.date.saturating_add(length);
        let page = self.page(page_of(&ban));
        let old = page.entries.iter().find(|entry| entry.place() == place);
        let serial = old.map_or_else(|| RandomState::new().hash_one(()), |old| old.serial);
        // An extension must count as the later one, also after the store's date has stepped back.
        let ends = old.map_or(ends, |old| ends.max(old.ends.saturating_add(1)));
        page.add(Entry { rule, ban, serial, ends, length });
    }
}
