//! Working out the pages that lifting some bans, and adding this process's own, would change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::page::{Entry, PAGES, Page, page_of};
use crate::config::{KeyId, RuleName};
use crate::store::blocks::bans::{Ban, MAX_BANS};
use crate::store::blocks::registry::Registry;
use crate::store::blocks::rule::{Bans, RuleBlocks};
use crate::time::Nanos;

/// A request to lift the bans of some keys.
pub(super) struct Lift {
    pub rule: RuleName,
    pub keys: Vec<KeyId>,
}

/// The bans of one rule that were still to be written at some moment.
pub(super) struct OwnBans {
    rule: RuleName,
    blocks: Arc<RuleBlocks>,
    bans: Vec<Arc<Ban>>,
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
    pub(super) fn add(&mut self, own: &OwnBans) {
        let lifted = self.lifted.remove(&own.rule).unwrap_or_default();
        let stored = own.blocks.change_bans(|bans| bans.stored.len());
        let mut room = (MAX_BANS + lifted.len()).saturating_sub(stored);
        for ban in &own.bans {
            let (is_lifted, is_stored) = own.blocks.change_bans(|bans| {
                (bans.own.like(ban).is_none(), bans.stored.like(ban).is_some())
            });
            let is_new = !is_stored || lifted.contains(&ban.id());
            if is_lifted {
                continue;
            } else if is_new && room == 0 {
                self.changes.refused += 1;
            } else {
                room -= usize::from(is_new);
                self.put(own.rule, ban);
            }
            self.changes.settled.push((own.rule, Arc::clone(ban)));
        }
    }

    /// The later end wins, but always under a new serial. The old ban may be one that a store which has gone
    /// back in time has revived, and that another instance is about to lift again.
    fn put(&mut self, rule: RuleName, ban: &Arc<Ban>) {
        let serial = RandomState::new().hash_one(());
        let new = Entry::new(rule, Arc::clone(ban), serial, (self.date, self.now));
        let page = self.page(page_of(ban));
        let longer = page
            .lift(|old| old.place() == new.place())
            .pop()
            .filter(|old| old.ban.until > ban.until);
        page.add(longer.map_or(new, |old| Entry { serial, ..old }));
    }
}

impl OwnBans {
    /// Those of each rule that has any.
    pub(super) fn of_all_rules(registry: &Registry) -> Vec<Self> {
        let of_rule = |(rule, blocks): (RuleName, Arc<RuleBlocks>)| {
            let bans: Vec<_> = blocks.change_bans(|bans| bans.own.iter().cloned().collect());
            (!bans.is_empty()).then_some(Self { rule, blocks, bans })
        };
        registry.rules().into_iter().filter_map(of_rule).collect()
    }
}
