//! A rule's recent refusals, so that a client who keeps knocking does not cost a round trip each time.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::config::key_writer::KeyId;
use crate::store::check::Status;
use crate::sync::lock;
use crate::time::{MILLISECOND, Nanos};

/// Another instance may give tokens back or reset the key, and we would not know.
const LONGEST: Nanos = 100 * MILLISECOND;
const MOST: usize = 4096;

/// One for each rule of a call.
pub(crate) type Statuses = Arc<[Status]>;

#[derive(Default)]
pub(super) struct Refusals {
    /// Spares requests the lock while nobody is being refused.
    useful_until: AtomicU64,
    /// By the key that refused, and a hash of all the call's targets.
    recent: Mutex<BTreeMap<(KeyId, u64), Remembered>>,
}

struct Remembered {
    at: Nanos,
    until: Nanos,
    statuses: Statuses,
}

impl Refusals {
    pub(super) fn remember(
        &self,
        key: KeyId,
        targets: u64,
        statuses: Statuses,
        now: Nanos,
        lasts: Nanos,
    ) {
        let until = now + lasts.min(LONGEST);
        let mut recent = lock(&self.recent);
        if recent.len() >= MOST {
            recent.clear();
        }
        recent.insert((key, targets), Remembered { at: now, until, statuses });
        self.useful_until.fetch_max(until, Relaxed);
    }

    pub(super) fn recall(
        &self,
        key: KeyId,
        targets: impl FnOnce() -> u64,
        now: Nanos,
    ) -> Option<Statuses> {
        if now >= self.useful_until.load(Relaxed) {
            return None;
        }
        let id = (key, targets());
        let recent = lock(&self.recent);
        let Remembered { at, statuses, .. } =
            recent.get(&id).filter(|remembered| now < remembered.until)?;
        // A wait stays above 0, so that the same rule is seen to refuse.
        let aged = |wait: Nanos| wait.saturating_sub(now.saturating_sub(*at)).max(wait.min(1));
        Some(statuses.iter().map(|status| Status { wait: aged(status.wait), ..*status }).collect())
    }

    fn may_have_any(&self, now: impl FnOnce() -> Nanos) -> bool {
        let until = self.useful_until.load(Relaxed);
        until > 0 && now() < until
    }

    pub(super) fn forget(&self, key: KeyId, now: impl FnOnce() -> Nanos) {
        if self.may_have_any(now) {
            let mut recent = lock(&self.recent);
            while let Some((&id, _)) = recent.range((key, 0)..=(key, u64::MAX)).next() {
                recent.remove(&id);
            }
        }
    }
}
