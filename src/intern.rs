//! Values that are kept for good, so that a request can carry one without touching a count that all
//! threads share. They come from configuration, never from clients, and each is kept once.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::sync::lock;

pub(crate) struct Interned<T: 'static>(Mutex<BTreeSet<&'static T>>);

impl<T: Ord> Interned<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeSet::new()))
    }

    pub(crate) fn get(&self, value: T) -> &'static T {
        let mut known = lock(&self.0);
        known.get(&value).copied().unwrap_or_else(|| {
            let value = Box::leak(Box::new(value));
            known.insert(value);
            value
        })
    }
}

pub(crate) fn text(text: &str) -> &'static str {
    static TEXTS: Interned<String> = Interned::new();
    TEXTS.get(text.to_owned())
}
