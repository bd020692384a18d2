//! How many instances share the store, as its heartbeats tell.
//!
//! A heartbeat is the lease of one slot, at a key that all instances under the prefix share. So the slots
//! in use there are the living instances.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::time::{FOREVER, MILLISECOND, Nanos, SECOND};

/// The longest that a living instance takes to reconnect and send a heartbeat.
const TIME_TO_REJOIN: Nanos = 3 * SECOND;
/// An instance may notice the end of an outage later than we do, by its pause between two attempts to
/// connect and the attempt itself. That is never longer than the outage, or than this.
const MAX_RECONNECT_LAG: Nanos = 1500 * MILLISECOND;
/// What it then needs in order to report its slots.
const TIME_TO_REPORT: Nanos = 200 * MILLISECOND;
pub(super) const LONGEST_RECOVERY: Nanos = MAX_RECONNECT_LAG + TIME_TO_REPORT;

pub(super) struct Fleet {
    least: u64,
    counted: AtomicU64,
    /// From when a lower count is believed.
    complete_at: AtomicU64,
    recovering_until: AtomicU64,
}

impl Fleet {
    pub(super) fn new(least: u64) -> Self {
        Self { least, counted: 0.into(), complete_at: FOREVER.into(), recovering_until: 0.into() }
    }

    pub(super) fn instances(&self) -> u64 {
        self.counted.load(Relaxed).max(self.least)
    }

    /// The store has `count` instances, and `was_listed` says whether it still had this one.
    ///
    /// After an outage or a loss of data, the first instance to come back finds itself alone. It keeps
    /// its old count until the others have had time to follow, in case the store goes down again.
    pub(super) fn note_heartbeat(&self, count: u64, was_listed: bool, now: Nanos) {
        if !was_listed || self.complete_at.load(Relaxed) == FOREVER {
            self.complete_at.store(now + TIME_TO_REJOIN, Relaxed);
        }
        if now >= self.complete_at.load(Relaxed) {
            self.counted.store(count, Relaxed);
        } else {
            self.counted.fetch_max(count, Relaxed);
        }
    }

    pub(super) fn note_missed_heartbeat(&self) {
        self.complete_at.store(FOREVER, Relaxed);
    }

    /// A server answers again, after an outage that `lasted` so long.
    pub(super) fn note_recovery(&self, lasted: Nanos, now: Nanos) {
        let until = now + lasted.min(MAX_RECONNECT_LAG) + TIME_TO_REPORT;
        self.recovering_until.fetch_max(until, Relaxed);
    }

    /// Whether other instances may hold slots from an outage that the store has not heard of yet.
    pub(super) fn is_recovering(&self, now: Nanos) -> bool {
        now < self.recovering_until.load(Relaxed)
    }
}
