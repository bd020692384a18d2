//! The names of all rules in this process. One plan may serve several layers and limiters, so only a
//! name that none of them has is a mistake in `Plan::for_rule`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::RwLock;

use crate::config::RuleName;
use crate::sync::{read, write};

/// How many policies have each name.
static ALL: RwLock<BTreeMap<RuleName, usize>> = RwLock::new(BTreeMap::new());

/// The names of one policy's rules. They stay on the process's list until this is dropped.
pub(super) struct RuleNames(BTreeSet<RuleName>);

impl RuleNames {
    pub(super) fn new(names: BTreeSet<RuleName>) -> Self {
        let mut all = write(&ALL);
        names.iter().for_each(|name| *all.entry(*name).or_default() += 1);
        Self(names)
    }

    /// Looks in this policy first, since taking the lock writes a cache line that all threads share.
    pub(super) fn exists_anywhere(&self, name: &str) -> bool {
        self.0.contains(name) || read(&ALL).contains_key(name)
    }
}

impl Drop for RuleNames {
    fn drop(&mut self) {
        let mut all = write(&ALL);
        for name in &self.0 {
            match all.get_mut(name) {
                Some(policies) if *policies > 1 => *policies -= 1,
                _ => _ = all.remove(name),
            }
        }
    }
}
