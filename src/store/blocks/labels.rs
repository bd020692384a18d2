//! The labels of one rule's locked-out keys.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::KeyId;
use crate::time::{Nanos, SECOND};

/// Ten times what a listing shows, since some are of lock-outs that have been lifted or evicted.
const MAX_LABELS: usize = 100_000;
/// A label outlasts its lock-out by this, so that a refusal which tells a slightly later end is no news.
const SLACK: Nanos = SECOND;

#[derive(Clone)]
pub(crate) struct Label {
    pub text: Box<str>,
    pub until: Nanos,
}

#[derive(Default)]
pub(crate) struct Labels {
    by_key: BTreeMap<KeyId, Label>,
    by_end: BTreeSet<(Nanos, KeyId)>,
    /// The keys whose labels a shared store does not have yet.
    pub unwritten: BTreeSet<KeyId>,
}

impl Labels {
    pub(crate) fn get(&self, key: KeyId) -> Option<&Label> {
        self.by_key.get(&key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&KeyId, &Label)> {
        self.by_key.iter()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// For a lock-out that `ends` at that time. At the bound, the label that ends soonest goes.
    pub(crate) fn insert(&mut self, key: KeyId, text: Box<str>, ends: Nanos) {
        let until = ends.saturating_add(SLACK);
        if self.by_key.get(&key).is_some_and(|old| old.until >= until) {
            return;
        }
        if let Some(old) = self.by_key.insert(key, Label { text, until }) {
            self.by_end.remove(&(old.until, key));
        }
        self.by_end.insert((until, key));
        if self.by_key.len() > MAX_LABELS {
            self.remove_first();
        }
    }

    pub(crate) fn remove_ended(&mut self, now: Nanos) {
        while self.by_end.first().is_some_and(|(until, _)| *until <= now) {
            self.remove_first();
        }
    }

    fn remove_first(&mut self) {
        if let Some((_, key)) = self.by_end.pop_first() {
            self.by_key.remove(&key);
            self.unwritten.remove(&key);
        }
    }
}
