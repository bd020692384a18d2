//! A key's holds: the charges whose true cost is not known yet.
//!
//! A hold is charged to the algorithm like any other cost. This list only says which part of the
//! charges may still go back, and where each is booked now.

use std::collections::BTreeMap;

use crate::algorithm::{Booking, Moves};
use crate::time::{Nanos, saturate};

/// The default is empty and allocates nothing.
#[derive(Clone, Default)]
pub(super) struct Holds {
    /// Each hold's booking and cost, by request id. That is also the order in which their windows end.
    by_id: BTreeMap<u64, (Booking, u64)>,
    total: u128,
}

impl Holds {
    pub(super) fn total(&self) -> u64 {
        saturate(self.total)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    #[inline(never)]
    pub(super) fn add(&mut self, id: u64, booking: Booking, cost: u64) {
        self.by_id.insert(id, (booking, cost));
        self.total += u128::from(cost);
    }

    /// Removes up to `cost` from a hold. Returns its booking and the amount removed. `None` if the
    /// hold's window has ended, or its key has been reset or evicted.
    pub(super) fn remove(&mut self, id: u64, cost: u64) -> Option<(Booking, u64)> {
        let (booking, held) = self.by_id.remove(&id)?;
        if held > cost {
            self.by_id.insert(id, (booking, held - cost));
        }
        self.total -= u128::from(held.min(cost));
        Some((booking, held.min(cost)))
    }

    /// Drops the holds whose windows have ended. A bucket's holds have no epoch, and stay.
    pub(super) fn remove_expired(&mut self, now: Nanos) {
        while let Some((&id, (booking, _))) = self.by_id.first_key_value()
            && (1..=now).contains(&booking.epoch)
        {
            self.remove(id, u64::MAX);
        }
    }

    /// Gives each hold the booking that `take` makes for its cost.
    pub(super) fn book_anew(&mut self, mut take: impl FnMut(u64) -> Booking) {
        self.by_id.values_mut().for_each(|(booking, cost)| *booking = take(*cost));
    }

    pub(super) fn rebook(&mut self, moves: &Moves) {
        self.by_id.values_mut().for_each(|(booking, _)| moves.apply(booking));
    }
}
