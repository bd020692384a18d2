//! The turns that this process has reserved at one key in Redis.
//!
//! Redis takes back only a key's newest turn. So a turn whose waiter has left stays on the books
//! until those after it have gone, or its time has come.

use std::collections::{BTreeMap, BTreeSet};

use crate::store::check::{Check, Receipt};
use crate::time::Nanos;

/// The turn on the server's clock, and the waiter's number.
type Place = (u64, u64);

fn place_of(receipt: &Receipt) -> Place {
    (receipt.booking.turn, receipt.id)
}

#[derive(Default)]
pub(crate) struct Turns {
    /// Every turn that Redis may still hold, with its time on our clock.
    booked: BTreeMap<Place, Nanos>,
    waiting: BTreeSet<Place>,
    /// Those that have been left, and not yet offered back.
    left: BTreeMap<Place, (Check, Receipt)>,
}

impl Turns {
    pub(crate) fn join(&mut self, receipt: &Receipt, at: Nanos) {
        self.booked.insert(place_of(receipt), at);
        self.waiting.insert(place_of(receipt));
    }

    /// Returns what can now be offered back, newest first.
    pub(crate) fn leave(&mut self, check: &Check, receipt: Receipt) -> Vec<(Check, Receipt)> {
        if !self.waiting.remove(&place_of(&receipt)) {
            return vec![(*check, receipt)];
        }
        self.left.insert(place_of(&receipt), (*check, receipt));
        let newest_wanted = self.waiting.last().map_or(0, |(turn, _)| *turn);
        self.left.split_off(&(newest_wanted, 0)).into_values().rev().collect()
    }

    /// Redis has taken the turn back.
    pub(crate) fn forget(&mut self, receipt: &Receipt) {
        self.booked.remove(&place_of(receipt));
    }

    pub(super) fn expire(&mut self, now: Nanos) {
        while let Some(oldest) = self.booked.first_entry().filter(|oldest| *oldest.get() <= now) {
            let (place, _) = oldest.remove_entry();
            self.waiting.remove(&place);
            self.left.remove(&place);
        }
    }

    /// Abandoned turns count too, or a client who keeps leaving could book the key without end.
    pub(super) fn room(&self, max_queue: usize) -> usize {
        let for_bookings = max_queue.saturating_mul(2).saturating_sub(self.booked.len());
        max_queue.saturating_sub(self.waiting.len()).min(for_bookings)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.booked.is_empty()
    }
}
