//! A number by which a permit can find its limiter's rule again.
//!
//! Any permit can be settled, and few are. If each held the rule's `Arc`, all threads would contend for
//! its reference count.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, RwLock};

use crate::engine::ActiveRule;
use crate::sync::{read, write};

static RULES: RwLock<BTreeMap<RuleId, Arc<ActiveRule>>> = RwLock::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RuleId(u64);

impl RuleId {
    /// `None` once the rule's limiter has been dropped, and its counts with it.
    pub(super) fn rule(self) -> Option<Arc<ActiveRule>> {
        read(&RULES).get(&self).cloned()
    }
}

/// Keeps a [`RuleId`] valid until this registration is dropped.
pub(super) struct Registration(pub RuleId);

impl Registration {
    pub(super) fn new(rule: &Arc<ActiveRule>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = RuleId(NEXT.fetch_add(1, Relaxed));
        write(&RULES).insert(id, Arc::clone(rule));
        Self(id)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let rule = write(&RULES).remove(&self.0);
        // Drop the rule outside the lock: it may own an observer that owns another limiter.
        drop(rule);
    }
}
