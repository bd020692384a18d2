//! The turns reserved on one key.
//!
//! Each waiter sleeps by itself; this list exists to undo turns. Two requests must never share a
//! turn, so a dropped one stays charged while a later one is reserved, and goes back once it is last.

use std::collections::VecDeque;

use crate::algorithm::{Algorithm, Booking, Meter};
use crate::store::check::Receipt;
use crate::time::Nanos;

/// Boxed, since most keys have none.
#[derive(Default)]
pub(super) struct Queue(Option<Box<Turns>>);

/// Earliest first, and the last is never dropped.
#[derive(Default)]
struct Turns {
    list: VecDeque<Turn>,
    dropped: usize,
}

struct Turn {
    id: u64,
    at: Nanos,
    charge: Booking,
    cost: u64,
    is_dropped: bool,
}

impl Queue {
    pub(super) fn last_turn(&self) -> Option<Nanos> {
        self.0.as_ref()?.list.back().map(|turn| turn.at)
    }

    /// Dropped turns count too, up to as many again: a client that keeps leaving and coming back
    /// could otherwise push the queue's end away without limit.
    pub(super) fn has_room(&self, max_queue: usize) -> bool {
        let (all, dropped) =
            self.0.as_ref().map_or((0, 0), |turns| (turns.list.len(), turns.dropped));
        all - dropped < max_queue && all < max_queue.saturating_mul(2)
    }

    pub(super) fn join(&mut self, id: u64, charge: Booking, cost: u64) {
        self.0.get_or_insert_default().list.push_back(Turn {
            id,
            at: charge.turn,
            charge,
            cost,
            is_dropped: false,
        });
    }

    /// Forgets the turns that have come.
    pub(super) fn let_go(&mut self, now: Nanos) {
        let Some(turns) = &mut self.0 else { return };
        while let Some(first) = turns.list.pop_front_if(|first| first.at <= now) {
            turns.dropped -= usize::from(first.is_dropped);
        }
        if turns.list.is_empty() {
            self.0 = None;
        }
    }

    pub(super) fn give_back(
        &mut self,
        meter: &mut dyn Meter,
        now: Nanos,
        receipt: Receipt,
        cost: u64,
    ) {
        self.let_go(now);
        let Some(turns) = &mut self.0 else { return meter.refund(now, receipt.charge, cost) };
        match turns.list.binary_search_by_key(&receipt.id, |turn| turn.id) {
            Ok(index) if receipt.id != 0 => turns.list[index].is_dropped = true,
            // It had passed before the others came: it goes back only if they all leave.
            _ => {
                let at = turns.list.front().map_or(now, |first| first.at);
                turns.list.push_front(Turn {
                    id: 0,
                    at,
                    charge: receipt.charge,
                    cost,
                    is_dropped: true,
                });
            }
        }
        turns.dropped += 1;
        while let Some(last) = turns.list.pop_back_if(|last| last.is_dropped) {
            turns.dropped -= 1;
            meter.refund(now, last.charge, last.cost);
        }
        self.let_go(now);
    }

    /// How much of a surplus a bucket can still hold: at the last turn it must have room for those who
    /// take it. Any more would let the next request leave beside them, over the burst.
    pub(super) fn room_for_surplus(&mut self, meter: &dyn Meter, now: Nanos) -> u64 {
        self.let_go(now);
        let algorithm = meter.algorithm();
        let (Some(turns), Some(last), false) =
            (&self.0, self.last_turn(), matches!(algorithm, Algorithm::Window(_)))
        else {
            return u64::MAX;
        };
        let at_last_turn = turns.list.iter().rev().take_while(|turn| turn.charge.turn == last);
        at_last_turn.fold(algorithm.capacity() - meter.level(last).remaining, |room, turn| {
            room.saturating_sub(turn.cost)
        })
    }

    /// After a reset the turns stand, but have nothing to give back.
    pub(super) fn write_off(&mut self) {
        self.0.iter_mut().flat_map(|turns| &mut turns.list).for_each(|turn| turn.cost = 0);
    }
}
