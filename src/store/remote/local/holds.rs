//! The holds that this process has at one key, counted by the lease that they are under.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::time::Nanos;

#[derive(Default)]
pub(crate) struct HoldLeases(BTreeMap<u16, Lease>);

struct Lease {
    open_holds: usize,
    renew_at: Nanos,
}

impl HoldLeases {
    pub(crate) fn add(&mut self, lease: u16, renew_at: Nanos) {
        self.0.entry(lease).or_insert(Lease { open_holds: 0, renew_at }).open_holds += 1;
    }

    pub(crate) fn remove(&mut self, lease: u16) {
        if let Entry::Occupied(mut entry) = self.0.entry(lease) {
            entry.get_mut().open_holds -= 1;
            if entry.get().open_holds == 0 {
                entry.remove();
            }
        }
    }

    /// The leases to renew now, which are next due at `renew_at`.
    pub(super) fn take_due(&mut self, now: Nanos, renew_at: Nanos) -> impl Iterator<Item = u16> {
        let due = self.0.iter_mut().filter(move |(_, lease)| lease.renew_at <= now);
        due.map(move |(number, lease)| {
            lease.renew_at = renew_at;
            *number
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
