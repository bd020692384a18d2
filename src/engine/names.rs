//! The names of all rules in this process. One plan may serve several layers and limiters, so only a
//! name that none of them has is a mistake in `Plan::for_rule`.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use crate::rule_name::RuleName;

/// How many rules have each name.
static NAMES: RwLock<BTreeMap<Box<str>, usize>> = RwLock::new(BTreeMap::new());

/// Keeps a name on the list until it is dropped.
pub(super) struct NameInUse(Box<str>);

impl NameInUse {
    pub(super) fn new(name: &RuleName) -> Self {
        let mut names = NAMES.write().unwrap_or_else(PoisonError::into_inner);
        *names.entry(name.as_str().into()).or_default() += 1;
        Self(name.as_str().into())
    }
}

impl Drop for NameInUse {
    fn drop(&mut self) {
        let mut names = NAMES.write().unwrap_or_else(PoisonError::into_inner);
        match names.get_mut(&self.0) {
            Some(rules) if *rules > 1 => *rules -= 1,
            _ => _ = names.remove(&self.0),
        }
    }
}

pub(super) fn is_in_use(name: &str) -> bool {
    NAMES.read().unwrap_or_else(PoisonError::into_inner).contains_key(name)
}
