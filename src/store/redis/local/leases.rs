//! The slots that this process holds, or waits for, at one key in Redis.
//!
//! Only the first few waiters are listed in Redis, and only the very first is polled for. The rest
//! cost Redis nothing until they move up.
//!
//! Redis grants slots in the order in which it listed the waiters. That is nearly always our own
//! order, but a lost call or lost data can change it. So a poll also tells whether a later waiter
//! has got slots: if nobody claimed those, the first waiter could wait for them in vain.

use std::collections::BTreeMap;

use tokio::sync::oneshot;

use crate::store::check::{Check, Signal};
use crate::time::Nanos;

const LISTED_WAITERS: usize = 16;

/// A lease's number, and the request that it is for.
pub(crate) type LeaseRef = (u64, Check);

#[derive(Default)]
pub(crate) struct Leases {
    holders: BTreeMap<u64, Lease>,
    /// By number, and so in order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    /// When Redis last answered about this key.
    heard_at: Nanos,
    pub polled_at: Nanos,
}

struct Lease {
    check: Check,
    renew_at: Nanos,
}

struct Waiter {
    lease: Lease,
    grant: oneshot::Sender<Signal>,
    is_listed: bool,
    /// A slot may have come free for it, and Redis is being asked.
    is_called: bool,
}

impl Leases {
    pub(crate) fn add_holder(&mut self, id: u64, check: Check, renew_at: Nanos) {
        self.holders.insert(id, Lease { check, renew_at });
    }

    /// One that is not listed yet is renewed, and so listed, as soon as it has moved up.
    pub(crate) fn add_waiter(
        &mut self,
        id: u64,
        check: Check,
        is_listed: bool,
        now: Nanos,
        renew_at: Nanos,
    ) -> oneshot::Receiver<Signal> {
        let (grant, signal) = oneshot::channel();
        let lease = Lease { check, renew_at: if is_listed { renew_at } else { now } };
        self.waiters.insert(id, Waiter { lease, grant, is_listed, is_called: false });
        self.heard_at = now;
        signal
    }

    /// How many new waiters may be listed. None may go ahead of one that is not listed yet.
    pub(crate) fn room_on_list(&self) -> usize {
        match self.waiters.last_key_value() {
            Some((_, last)) if !last.is_listed => 0,
            _ => LISTED_WAITERS.saturating_sub(self.waiters.len()),
        }
    }

    /// Whether the lease has its slots. `None` if it has ended.
    pub(crate) fn is_held(&self, id: u64) -> Option<bool> {
        let is_held = self.holders.contains_key(&id);
        (is_held || self.waiters.contains_key(&id)).then_some(is_held)
    }

    /// Says whether it had its slots.
    pub(crate) fn remove(&mut self, id: u64) -> bool {
        self.waiters.remove(&id);
        self.holders.remove(&id).is_some()
    }

    /// The waiter to ask about, now that a slot may be free.
    pub(crate) fn call_next(&mut self) -> Option<LeaseRef> {
        let (id, waiter) =
            self.waiters.iter_mut().take(LISTED_WAITERS).find(|(_, waiter)| !waiter.is_called)?;
        waiter.is_called = true;
        Some((*id, waiter.lease.check))
    }

    /// Takes in Redis's answer. If a waiter has got its slots, returns the signal that tells it.
    pub(crate) fn renewed(
        &mut self,
        id: u64,
        has_slots: bool,
        now: Nanos,
    ) -> Option<oneshot::Sender<Signal>> {
        self.heard_at = now;
        let waiter = self.waiters.get_mut(&id)?;
        (waiter.is_listed, waiter.is_called) = (true, false);
        let Waiter { lease, grant, .. } = has_slots.then(|| self.waiters.remove(&id))??;
        self.holders.insert(id, lease);
        Some(grant)
    }

    /// Redis says that `later_holders` of our leases after `id` have slots. If that is more than we
    /// know of, returns the waiters that may be among them.
    pub(crate) fn possible_overtakers(&self, id: u64, later_holders: u64) -> Vec<LeaseRef> {
        let is_first = self.first_waiter().is_some_and(|(first, _)| first == id);
        if !is_first || self.holders.range(id..).count() as u64 >= later_holders {
            return Vec::new();
        }
        let others = self.waiters.iter().take(LISTED_WAITERS).skip(1);
        others.map(|(id, waiter)| (*id, waiter.lease.check)).collect()
    }

    /// Waiters keep their places for as long as Redis would. Then they are hung up on, and ask anew.
    pub(crate) fn not_renewed(&mut self, id: u64, now: Nanos, lease: Nanos) {
        let retry_at = now + lease / 20;
        if let Some(holder) = self.holders.get_mut(&id) {
            holder.renew_at = retry_at;
        } else if now.saturating_sub(self.heard_at) > lease {
            self.waiters.clear();
        } else if let Some(waiter) = self.waiters.get_mut(&id) {
            (waiter.lease.renew_at, waiter.is_called) = (retry_at, false);
        }
    }

    /// The leases to renew now, which are next due at `renew_at`.
    pub(super) fn take_due(
        &mut self,
        now: Nanos,
        renew_at: Nanos,
    ) -> impl Iterator<Item = LeaseRef> {
        let listed = self
            .waiters
            .iter_mut()
            .take(LISTED_WAITERS)
            .map(|(id, waiter)| (id, &mut waiter.lease));
        let due =
            self.holders.iter_mut().chain(listed).filter(move |(_, lease)| lease.renew_at <= now);
        due.map(move |(id, lease)| {
            lease.renew_at = renew_at;
            (*id, lease.check)
        })
    }

    pub(super) fn first_waiter(&self) -> Option<LeaseRef> {
        self.waiters.first_key_value().map(|(id, waiter)| (*id, waiter.lease.check))
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.waiters.is_empty()
    }
}
