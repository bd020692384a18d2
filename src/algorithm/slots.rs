//! The concurrency limit: a request holds as many slots as it costs until its response ends.
//!
//! Invariant: a request is admitted only if the slots in use then stay within `count`, or it is the only holder.

use super::interface::{Algorithm, Booking, HeldUntil, KeyState, Level, Properties};
use crate::time::{FOREVER, Nanos, UNKNOWN_WAIT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slots {
    pub count: u64,
}

#[derive(Clone, Default)]
pub(crate) struct SlotsInUse {
    used: u64,
    last_taken_at: Nanos,
}

impl Slots {
    pub(super) fn properties(&self) -> Properties {
        let quota = Properties::quota("concurrency", self.count, 0);
        Properties { held_until: Some(HeldUntil::End), ..quota }
    }
}

impl Algorithm for Slots {
    type State = SlotsInUse;

    /// Time alone frees no slot, so a later turn is only a guess.
    fn turn(&self, slots: &SlotsInUse, now: Nanos, cost: u64) -> Nanos {
        let has_room = slots.used <= self.count.saturating_sub(cost);
        if has_room { now } else { now.saturating_add(UNKNOWN_WAIT) }
    }

    fn take(&self, slots: &mut SlotsInUse, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        slots.used += cost;
        slots.last_taken_at = now;
        Booking { turn, epoch: 0 }
    }

    fn refund(&self, slots: &mut SlotsInUse, _now: Nanos, _booking: Booking, amount: u64) {
        debug_assert!(amount <= slots.used, "slots are freed once, and their key is never evicted");
        slots.used = slots.used.saturating_sub(amount);
    }

    fn level(&self, slots: &SlotsInUse, _at: Nanos) -> Level {
        Level {
            remaining: self.count.saturating_sub(slots.used),
            used: slots.used,
            ..Level::default()
        }
    }

    fn recovers_at(&self, slots: &SlotsInUse) -> Nanos {
        if slots.used == 0 { slots.last_taken_at } else { FOREVER }
    }

    fn eviction_cost(&self, slots: &SlotsInUse, _now: Nanos) -> Option<u64> {
        (slots.used == 0).then_some(0)
    }
}

impl KeyState for SlotsInUse {
    type Rest = Nanos;

    fn split(self) -> (u64, Nanos) {
        (self.used, self.last_taken_at)
    }

    fn join(used: u64, last_taken_at: Nanos) -> Self {
        Self { used, last_taken_at }
    }
}
