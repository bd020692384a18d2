//! The turns that this process has reserved at one key.
//!
//! Two requests must never share a turn, so an abandoned one stays charged while a later one is reserved.
//! It is kept here while that later turn is ours. After that it goes to the store, which keeps it for as
//! long as another instance has a later one.

use std::collections::BTreeMap;

use crate::store::check::{Check, Receipt};
use crate::store::remote::command::Turn;
use crate::time::Nanos;

/// The turn on the server's clock, and the waiter's number.
type Place = (u64, u64);

/// A turn to give back, with the one that was reserved before it.
type Unwanted = (Check, Receipt, Turn);

fn place_of(receipt: &Receipt) -> Place {
    (receipt.booking.turn, receipt.id)
}

#[derive(Default)]
pub(crate) struct Turns {
    /// Every turn that the store has not taken back, with its time on our clock.
    booked: BTreeMap<Place, Nanos>,
    /// Those that are waited for, each with the turn that was reserved before it.
    waiting: BTreeMap<Place, Turn>,
    /// Those that are abandoned, and not yet offered back.
    abandoned: BTreeMap<Place, Unwanted>,
}

impl Turns {
    pub(crate) fn join(&mut self, receipt: &Receipt, previous: Turn, at: Nanos) {
        self.booked.insert(place_of(receipt), at);
        self.waiting.insert(place_of(receipt), previous);
    }

    /// Returns what can now be offered back, newest first.
    pub(crate) fn leave(&mut self, check: &Check, receipt: Receipt) -> Vec<Unwanted> {
        let Some(previous) = self.waiting.remove(&place_of(&receipt)) else {
            return vec![(*check, receipt, Turn::default())];
        };
        self.abandoned.insert(place_of(&receipt), (*check, receipt, previous));
        let newest_wanted = self.waiting.last_key_value().map_or((0, 0), |(place, _)| *place);
        self.abandoned.split_off(&newest_wanted).into_values().rev().collect()
    }

    /// The store has taken the turn back.
    pub(crate) fn forget(&mut self, receipt: &Receipt) {
        self.booked.remove(&place_of(receipt));
    }

    pub(super) fn expire(&mut self, now: Nanos) {
        while let Some(oldest) = self.booked.first_entry().filter(|oldest| *oldest.get() <= now) {
            let (place, _) = oldest.remove_entry();
            self.waiting.remove(&place);
            self.abandoned.remove(&place);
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
