//! Recent refusals, so that a client who keeps knocking does not cost a round trip each time.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::call::{Statuses, Target};
use crate::store::check::Status;
use crate::sync::lock;
use crate::time::{MILLISECOND, Nanos};

/// Another instance may give tokens back or reset the key, and we would not know.
const LONGEST: Nanos = 100 * MILLISECOND;
const MOST: usize = 4096;

#[derive(Default)]
pub(super) struct Refusals {
    hasher: RandomState,
    /// Spares requests the lock while nobody is being refused.
    useful_until: AtomicU64,
    recent: Mutex<HashMap<u64, Remembered>>,
}

struct Remembered {
    at: Nanos,
    until: Nanos,
    statuses: Statuses,
}

impl Refusals {
    pub(super) fn remember(&self, row: &[Target], statuses: &Statuses, now: Nanos) {
        // Slots and settled tokens come back at any moment.
        if row.iter().any(|target| target.rule.is_leased() || target.rule.settings.settles) {
            return;
        }
        let Some((target, status)) =
            row.iter().zip(statuses.iter()).find(|(_, status)| status.wait > 0)
        else {
            return;
        };
        let until = now + status.wait.saturating_sub(target.check.max_wait).min(LONGEST);
        let mut recent = lock(&self.recent);
        if recent.len() >= MOST {
            recent.clear();
        }
        recent
            .insert(self.identify(row), Remembered { at: now, until, statuses: statuses.clone() });
        self.useful_until.fetch_max(until, Relaxed);
    }

    pub(super) fn recall(&self, row: &[Target], now: Nanos) -> Option<Statuses> {
        if now >= self.useful_until.load(Relaxed) {
            return None;
        }
        let id = self.identify(row);
        let recent = lock(&self.recent);
        let Remembered { at, statuses, .. } =
            recent.get(&id).filter(|remembered| now < remembered.until)?;
        // A wait stays above 0, so that the same gate is seen to refuse.
        let aged = |wait: Nanos| wait.saturating_sub(now.saturating_sub(*at)).max(wait.min(1));
        Some(statuses.iter().map(|status| Status { wait: aged(status.wait), ..*status }).collect())
    }

    pub(super) fn forget_all(&self) {
        if self.useful_until.swap(0, Relaxed) > 0 {
            lock(&self.recent).clear();
        }
    }

    fn identify(&self, row: &[Target]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for Target { rule, check, shard, .. } in row {
            let plan = rule.settings.plans.numbers(check.plan);
            (&rule.stem, rule.since, check.key, shard, check.cost, check.max_wait, plan)
                .hash(&mut hasher);
        }
        hasher.finish()
    }
}
