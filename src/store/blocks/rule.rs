//! The bans and labels under one rule's name.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, RwLock};

use super::bans::{Ban, BanSet, MAX_BANS, too_many_bans};
use super::labels::Labels;
use crate::clock::Clock;
use crate::config::KeyId;
use crate::error::Error;
use crate::sync::{lock, read, write};
use crate::time::Nanos;

pub(crate) struct RuleBlocks {
    /// All that a request reads while the rule has no bans.
    may_have_bans: AtomicBool,
    bans: RwLock<Bans>,
    /// Allocated at their first use, so that an unused rule is small.
    labels: OnceLock<Box<Mutex<Labels>>>,
    clock: Clock,
}

#[derive(Default)]
pub(crate) struct Bans {
    /// Those that only this process has: in memory all, and otherwise those that are still to be written.
    pub own: BanSet,
    /// This process's copy of those in a shared store.
    pub stored: BanSet,
    /// Set until the first reading of a shared store's bans has succeeded or failed.
    pub is_loading: bool,
}

impl Bans {
    fn may_have_any(&self, now: Nanos) -> bool {
        self.is_loading || self.own.last_end().max(self.stored.last_end()) > now
    }
}

impl RuleBlocks {
    pub(super) fn new(clock: Clock, is_loading: bool) -> Self {
        let bans = RwLock::new(Bans { is_loading, ..Bans::default() });
        Self { may_have_bans: is_loading.into(), bans, labels: OnceLock::new(), clock }
    }

    #[inline(always)]
    pub(crate) fn may_have_bans(&self) -> bool {
        self.may_have_bans.load(Acquire)
    }

    pub(crate) fn is_loading(&self) -> bool {
        self.may_have_bans() && read(&self.bans).is_loading
    }

    pub(crate) fn now(&self) -> Nanos {
        self.clock.now()
    }

    /// The time left of the key's ban, or 0 if it has none.
    pub(crate) fn banned_for(&self, key: KeyId) -> Nanos {
        if !self.may_have_bans() {
            return 0;
        }
        let (now, bans) = (self.now(), read(&self.bans));
        if !bans.may_have_any(now) {
            drop(bans);
            // The last ban has ended. Any change drops the ended ones, and clears the flag.
            self.change_bans(|_| ());
            return 0;
        }
        let ends = bans.own.of_key(key).chain(bans.stored.of_key(key)).map(|ban| ban.until);
        ends.max().unwrap_or(0).saturating_sub(now)
    }

    /// `change` sees only bans that have not ended.
    pub(crate) fn change_bans<R>(&self, change: impl FnOnce(&mut Bans) -> R) -> R {
        let (now, bans) = (self.now(), &mut *write(&self.bans));
        bans.own.remove_ended(now);
        bans.stored.remove_ended(now);
        let result = change(bans);
        self.may_have_bans.store(bans.may_have_any(now), Release);
        result
    }

    pub(crate) fn add_own_ban(&self, ban: Arc<Ban>) -> Result<(), Error> {
        self.change_bans(|Bans { own, .. }| {
            if own.len() >= MAX_BANS && own.like(&ban).is_none() {
                return Err(too_many_bans());
            }
            own.insert(ban);
            Ok(())
        })
    }

    /// For a ban that a shared store was to be given. One that has ended counts as in force.
    pub(crate) fn check_is_in_force(&self, ban: &Ban) -> Result<(), Error> {
        self.change_bans(|Bans { own, stored, .. }| match stored.like(ban).or(own.like(ban)) {
            None if ban.until > self.now() && stored.len() >= MAX_BANS => Err(too_many_bans()),
            None if ban.until > self.now() => {
                Err(Error::new("the ban was lifted as soon as it was set"))
            }
            _ => Ok(()),
        })
    }

    /// False if none of the `keys` had such a ban.
    pub(crate) fn lift_own_bans(&self, keys: &[KeyId]) -> bool {
        self.change_bans(|Bans { own, .. }| {
            let lifted: Vec<_> = keys.iter().flat_map(|key| own.of_key(*key)).cloned().collect();
            lifted.iter().for_each(|ban| own.remove(ban));
            !lifted.is_empty()
        })
    }

    /// The bans in force, in no order.
    pub(crate) fn bans(&self) -> Vec<Arc<Ban>> {
        let mut all = BanSet::default();
        self.change_bans(|Bans { own, stored, .. }| {
            stored.iter().chain(own.iter()).for_each(|ban| all.insert(Arc::clone(ban)));
        });
        all.iter().cloned().collect()
    }

    /// Without those that have ended.
    pub(crate) fn labels(&self) -> MutexGuard<'_, Labels> {
        let mut labels = lock(self.labels.get_or_init(Box::default));
        labels.remove_ended(self.now());
        labels
    }

    pub(super) fn is_empty(&self) -> bool {
        let has_bans = self.change_bans(|bans| bans.may_have_any(self.now()));
        let has_labels = self.labels.get().is_some() && !self.labels().is_empty();
        !has_bans && !has_labels
    }
}
