//! What all of a store's rules and queues share.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tokio::sync::Notify;

use super::fleet::Fleet;
use super::pending::PendingWrites;
use super::settings::Settings;
use crate::monitor::timings::Histogram;
use crate::time::Nanos;

pub(crate) struct StoreContext {
    pub settings: Settings,
    /// Set by a backend whose keys may lie on different servers.
    pub has_one_key_per_batch: AtomicBool,
    /// Set once this instance sends heartbeats, which it does from its first shared rule on.
    pub(super) has_joined: AtomicBool,
    pub(super) hasher: RandomState,
    pub(super) fleet: Fleet,
    pub(super) pending: Arc<PendingWrites>,
    /// Told when a rule has gained something to renew, poll for or write.
    pub(super) needs_upkeep: Notify,
    pub(super) round_trips: Histogram,
    pub(super) errors: AtomicU64,
    pub(super) overloaded: AtomicU64,
    /// The number of this instance's leases. It is random, and small enough to stay exact in a double.
    pub(super) holder: u64,
    next_id: AtomicU64,
}

impl StoreContext {
    pub(crate) fn new(settings: Settings) -> Self {
        let hasher = RandomState::new();
        Self {
            has_one_key_per_batch: false.into(),
            has_joined: false.into(),
            fleet: Fleet::new(settings.instances),
            pending: Arc::new(PendingWrites::new(settings.name)),
            needs_upkeep: Notify::new(),
            round_trips: Histogram::default(),
            errors: 0.into(),
            overloaded: 0.into(),
            holder: (hasher.hash_one(0) >> 12) + 1,
            next_id: 1.into(),
            hasher,
            settings,
        }
    }

    pub(super) fn now(&self) -> Nanos {
        self.settings.clock.now()
    }

    /// A waiter's number. It is never 0, and rises.
    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// The lease for a hold that is taken now. One serves all that are taken within a third of its
    /// length, so a key's value does not grow with the rate of requests.
    pub(super) fn hold_lease(&self) -> u16 {
        (self.now() / (self.settings.lease / 3)) as u16
    }

    /// The number by which the store knows that lease.
    pub(super) fn holder_of_holds(&self, hold_lease: u16) -> u64 {
        self.holder + u64::from(hold_lease)
    }

    /// When a lease that is written now is to be renewed. That leaves time to try again.
    pub(super) fn next_renewal(&self) -> Nanos {
        self.now() + self.settings.lease / 3
    }
}
