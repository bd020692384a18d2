//! What all of a store's rules and connections share.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use super::config::Config;
use super::ledger::Ledger;
use super::transport::connection::{BoxFuture, Connection, within};
use super::transport::dialer::Dialer;
use super::transport::sentinel::Sentinels;
use super::transport::url::{Address, Topology};
use crate::clock::Clock;
use crate::error::Error;
use crate::monitor::timings::Histogram;
use crate::time::Nanos;

pub(super) struct StoreContext {
    pub config: Config,
    /// Always the system's: Redis runs in real time.
    pub clock: Clock,
    pub hasher: RandomState,
    pub dialer: Arc<Dialer>,
    sentinels: Option<Arc<Sentinels>>,
    /// Set for a cluster, and for a single endpoint once it has refused a script across slots.
    pub has_one_key_per_script: AtomicBool,
    pub ledger: Arc<Ledger>,
    pub round_trips: Histogram,
    pub errors: AtomicU64,
    pub overloaded: AtomicU64,
    next_id: AtomicU64,
    /// Added to the number of a hold's lease, it tells this instance's from those of others.
    first_holder: u64,
    /// How far the server's date is ahead of ours, once it has complained of that. It wraps if it is behind.
    date_offset: AtomicU64,
}

impl StoreContext {
    pub(super) fn new(config: Config) -> Self {
        let (hasher, clock) = (RandomState::new(), Clock::default());
        #[cfg(test)]
        let clock = config.test_clock.clone().map_or(clock, Clock::from);
        let (dialer, topology) =
            (Arc::new(Dialer::new(config.access.clone())), &config.access.url.topology);
        let sentinels = match topology {
            Topology::Sentinel { master } => Some(Arc::new(Sentinels::new(
                Arc::clone(&dialer),
                master.clone(),
                config.sentinel_timeout(),
            ))),
            _ => None,
        };
        Self {
            has_one_key_per_script: (*topology == Topology::Cluster).into(),
            // Leases' numbers must differ between instances, and stay exact in a double.
            next_id: ((hasher.hash_one(0) >> 12) + 1).into(),
            first_holder: (hasher.hash_one(1) >> 12) + 1,
            date_offset: 0.into(),
            config,
            clock,
            hasher,
            dialer,
            sentinels,
            ledger: Arc::default(),
            round_trips: Histogram::default(),
            errors: 0.into(),
            overloaded: 0.into(),
        }
    }

    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// The lease for a hold that is taken now. One serves all that are taken within a third of its
    /// length, so a key's value does not grow with the rate of requests.
    pub(super) fn hold_lease(&self) -> u16 {
        (self.clock.now() / (self.config.lease / 3)) as u16
    }

    /// The number by which Redis knows that lease.
    pub(super) fn holder(&self, hold_lease: u16) -> u64 {
        self.first_holder + u64::from(hold_lease)
    }

    pub(super) fn server_date(&self) -> Nanos {
        self.clock.calendar_now().wrapping_add(self.date_offset.load(Relaxed))
    }

    pub(super) fn set_server_date(&self, date: Nanos) {
        self.date_offset.store(date.wrapping_sub(self.clock.calendar_now()), Relaxed);
    }

    /// When a lease that is written now is to be renewed. That leaves time to try again.
    pub(super) fn next_renewal(&self) -> u64 {
        self.clock.now() + self.config.lease / 3
    }

    /// Also returns a future that ends if another server takes this one's place. With Sentinels the
    /// server is whichever they name, and not `address`.
    pub(super) async fn connect(
        &self,
        address: &Address,
    ) -> Result<(Connection, BoxFuture<()>), Error> {
        if let Some(sentinels) = &self.sentinels {
            let (connection, master) = sentinels.connect_to_master().await?;
            return Ok((connection, Box::pin(Arc::clone(sentinels).master_changes(master))));
        }
        let connection =
            within(self.config.connect_timeout(), self.dialer.connect(address)).await?;
        Ok((connection, Box::pin(std::future::pending())))
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        self.ledger
            .flush(self.config.connect_timeout() + Duration::from_nanos(self.config.patience()))
            .await
    }
}
