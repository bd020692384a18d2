//! A set of one rule's bans.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::KeyId;
use crate::error::Error;
use crate::time::Nanos;

/// The most bans of one rule. Every instance keeps them all in memory.
pub(crate) const MAX_BANS: usize = 10_000;

pub(crate) fn too_many_bans() -> Error {
    Error::new(format!(
        "it has {MAX_BANS} bans, which is the most that a rule can: lift some first"
    ))
}

pub(crate) struct Ban {
    /// Every key that the banned name can stand for, such as the text "42" and the number 42. Never empty.
    pub keys: Box<[KeyId]>,
    pub label: Box<str>,
    /// On this process's steady clock, so that a step of the date does not move it.
    pub until: Nanos,
}

impl Ban {
    /// The same for all bans of the same keys. For a ban of one key, it is that key.
    pub(crate) fn id(&self) -> KeyId {
        self.keys.iter().fold(0, |id, key| id ^ key)
    }
}

#[derive(Default)]
pub(crate) struct BanSet {
    /// By each of a ban's keys, and then its id.
    by_key: BTreeMap<(KeyId, KeyId), Arc<Ban>>,
    /// By a ban's end, and then its id.
    by_end: BTreeMap<(Nanos, KeyId), Arc<Ban>>,
}

impl BanSet {
    pub(crate) fn len(&self) -> usize {
        self.by_end.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Ban>> {
        self.by_end.values()
    }

    pub(crate) fn of_key(&self, key: KeyId) -> impl Iterator<Item = &Arc<Ban>> {
        self.by_key.range((key, 0)..=(key, KeyId::MAX)).map(|(_, ban)| ban)
    }

    /// The set's ban of the same keys as `ban`, whenever it ends.
    pub(crate) fn like(&self, ban: &Ban) -> Option<&Arc<Ban>> {
        self.by_key.get(&(ban.keys[0], ban.id()))
    }

    /// When the last ban ends, or 0 if there is none.
    pub(crate) fn last_end(&self) -> Nanos {
        self.by_end.last_key_value().map_or(0, |((until, _), _)| *until)
    }

    /// Of two bans of the same keys, the one that ends later stays.
    pub(crate) fn insert(&mut self, ban: Arc<Ban>) {
        match self.like(&ban).cloned() {
            Some(old) if old.until >= ban.until => return,
            Some(old) => self.remove(&old),
            None => {}
        }
        let id = ban.id();
        self.by_key.extend(ban.keys.iter().map(|key| ((*key, id), Arc::clone(&ban))));
        self.by_end.insert((ban.until, id), ban);
    }

    /// Does nothing if a longer ban has replaced `ban`.
    pub(crate) fn remove(&mut self, ban: &Ban) {
        let id = ban.id();
        if self.by_end.remove(&(ban.until, id)).is_some() {
            ban.keys.iter().for_each(|key| drop(self.by_key.remove(&(*key, id))));
        }
    }

    pub(crate) fn remove_ended(&mut self, now: Nanos) {
        while let Some(first) = self.by_end.first_entry().filter(|first| first.key().0 <= now) {
            let ban = Arc::clone(first.get());
            self.remove(&ban);
        }
    }
}
