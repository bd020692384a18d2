//! Working out the pages that lifting some bans, and adding this process's own, would change.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::format::{Entry, PAGES, page_of};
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

#[derive(Default)]
pub(super) struct Edit {
    /// The new entries of each page that changes.
    pub pages: BTreeMap<usize, Vec<Entry>>,
    /// For each lift, whether it has found a ban.
    pub found: Vec<bool>,
    /// The own bans that the store has once this is written, or has no room for.
    pub settled: Vec<(RuleName, Arc<Ban>)>,
    /// The rule and id of those that it has no room for.
    pub refused: HashSet<(RuleName, KeyId)>,
}

impl Edit {
    /// `stored` are the pages as they are, and the store's `date` is this process's `now`.
    pub(super) fn new(
        stored: &[Vec<Entry>; PAGES],
        registry: &Registry,
        lifts: &[&Lift],
        (date, now): (Nanos, Nanos),
    ) -> Self {
        let mut edit = Self::default();
        let (mut removed, mut added) = (HashSet::new(), Vec::new());
        for Lift { rule, keys } in lifts {
            let (blocks, before) = (registry.rule(*rule), removed.len());
            // The ban may just have become an own one again, if the store has lost the list.
            let was_own = blocks.lift_own_bans(keys);
            blocks.change_bans(|bans| {
                let lifted = keys.iter().flat_map(|key| bans.stored.of_key(*key));
                removed.extend(lifted.map(|ban| (page_of(ban), *rule, ban.id())));
            });
            edit.found.push(was_own || removed.len() > before);
        }
        for (rule, blocks) in registry.rules() {
            blocks.change_bans(|Bans { own, stored, .. }| {
                let lifted = removed.iter().filter(|(_, of, _)| *of == rule).count();
                let mut room = (MAX_BANS + lifted).saturating_sub(stored.len());
                for ban in own.iter() {
                    edit.settled.push((rule, Arc::clone(ban)));
                    let place = (page_of(ban), rule, ban.id());
                    match stored.like(ban).filter(|_| !removed.contains(&place)) {
                        Some(old) if old.until >= ban.until => continue,
                        Some(_) => _ = removed.insert(place),
                        None if room > 0 => room -= 1,
                        None => {
                            edit.refused.insert((rule, ban.id()));
                            continue;
                        }
                    }
                    let (ban, length) = (Arc::clone(ban), ban.until.saturating_sub(now));
                    added.push(Entry { rule, ban, ends: date.saturating_add(length), length });
                }
            });
        }
        let changed = removed.iter().map(|(page, ..)| *page);
        for page in changed.chain(added.iter().map(|entry| page_of(&entry.ban))) {
            let stays = |Entry { rule, ban, .. }: &&Entry| {
                ban.until > now && !removed.contains(&(page, *rule, ban.id()))
            };
            edit.pages
                .entry(page)
                .or_insert_with(|| stored[page].iter().filter(stays).cloned().collect());
        }
        for entry in added {
            edit.pages.entry(page_of(&entry.ban)).or_default().push(entry);
        }
        edit
    }
}
