//! The blocks of all rules, by their names. A layer or limiter in memory has its own, and a shared store has one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::SetOnce;

use super::rule::RuleBlocks;
use crate::clock::Clock;
use crate::config::RuleName;
use crate::sync::lock;

pub(crate) struct Registry {
    rules: Mutex<HashMap<Box<str>, Arc<RuleBlocks>>>,
    /// Set, under the lock of `rules`, once requests need not wait for a shared store's bans.
    loaded: SetOnce<()>,
    clock: Clock,
}

impl Registry {
    /// If it `is_loading`, requests wait for [`Self::end_loading`].
    pub(crate) fn new(clock: Clock, is_loading: bool) -> Arc<Self> {
        let loaded = SetOnce::new_with((!is_loading).then_some(()));
        Arc::new(Self { rules: Mutex::default(), loaded, clock })
    }

    pub(crate) fn rule(&self, name: RuleName) -> Arc<RuleBlocks> {
        let new = || Arc::new(RuleBlocks::new(self.clock.clone(), !self.loaded.initialized()));
        Arc::clone(lock(&self.rules).entry(name.as_str().into()).or_insert_with(new))
    }

    pub(crate) fn rules(&self) -> Vec<(RuleName, Arc<RuleBlocks>)> {
        let name = |text: &str| RuleName::from(text).expect("it was a rule's name");
        lock(&self.rules).iter().map(|(text, blocks)| (name(text), Arc::clone(blocks))).collect()
    }

    /// Frees what has ended, and forgets the names that have neither a rule nor a block.
    pub(crate) fn sweep(&self) {
        lock(&self.rules).retain(|_, blocks| !blocks.is_empty() || Arc::strong_count(blocks) > 1);
    }

    pub(crate) fn end_loading(&self) {
        if !self.loaded.initialized() {
            let rules = lock(&self.rules);
            rules.values().for_each(|blocks| blocks.change_bans(|bans| bans.is_loading = false));
            _ = self.loaded.set(());
        }
    }

    pub(crate) async fn loaded(&self) {
        self.loaded.wait().await;
    }
}
