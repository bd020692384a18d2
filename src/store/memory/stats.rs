//! What all shards of a rule share: its clock, its cap, and its counts of keys.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::clock::Clock;
use crate::sync::{Once, Padded};
use crate::time::Nanos;

pub(super) struct TableStats {
    pub rule: &'static str,
    pub clock: Clock,
    pub made_at: Nanos,
    pub shards: usize,
    pub max_keys: AtomicUsize,
    pub keys: Padded<AtomicUsize>,
    pub forgotten: Padded<AtomicU64>,
    pub open_breakers: AtomicUsize,
    pub reached_cap: Once,
}

impl TableStats {
    /// Counts a key that was dropped before it had recovered.
    pub(super) fn note_forgotten(&self) {
        self.forgotten.0.fetch_add(1, Relaxed);
        if self.reached_cap.is_first() {
            tracing::warn!(rule = self.rule, "reached `max_keys`: forgetting the least used keys");
        }
    }

    /// Logs per rule, not per key, so that many failing keys cannot flood the log.
    pub(super) fn note_breaker(&self, was_open: bool, is_open: bool) {
        let Self { rule, open_breakers, .. } = self;
        if is_open && !was_open && open_breakers.fetch_add(1, Relaxed) == 0 {
            tracing::warn!(rule, "a breaker opened");
        } else if was_open && !is_open && open_breakers.fetch_sub(1, Relaxed) == 1 {
            tracing::info!(rule, "all breakers are closed again");
        }
    }
}
