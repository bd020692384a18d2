//! Waiters for concurrency slots, first in, first out. Nobody knows when a slot will be free, so
//! the request that frees one hands it to the next waiter and wakes it.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use super::queue::{LockedKey, Queue};
use crate::algorithm::{Algorithm, Booking, Level};
use crate::store::check::{Check, Decision, Receipt, Signal, Until};
use crate::time::{Nanos, UNKNOWN_WAIT};

#[derive(Default)]
pub(super) struct SlotQueue(VecDeque<Waiter>);

struct Waiter {
    id: u64,
    cost: u64,
    /// `None` once it has been told to ask again.
    grant: Option<oneshot::Sender<Signal>>,
}

/// The answer to a request that joins a queue for slots, and the way to wake it.
pub(super) fn wait_for_slot<A: Algorithm>(
    key: &LockedKey<A>,
    id: u64,
) -> (oneshot::Sender<Signal>, Decision) {
    let (grant, signal) = oneshot::channel();
    // No request frees a slot when a block ends, so the waiter itself must look then.
    let ask_again = Some(key.block.time_left(key.now)).filter(|time| *time > 0);
    let until = Until::Signalled { signal, ask_again };
    // A shadow rule's request goes ahead at once, and its call is timed from this turn.
    let booking = Booking { turn: key.now, ..Booking::default() };
    (grant, Decision::Wait(Receipt::new(booking, id), Level::default(), until))
}

impl Queue for SlotQueue {
    fn wait_time<A: Algorithm>(&mut self, key: &LockedKey<A>, check: &Check) -> Nanos {
        (key.turn(check.cost) - key.now).max(if self.0.is_empty() { 0 } else { UNKNOWN_WAIT })
    }

    fn admits(&self, _now: Nanos, _wait: Nanos, check: &Check, max_queue: usize) -> bool {
        check.max_wait > 0 && self.0.len() < max_queue
    }

    fn join<A: Algorithm>(
        &mut self,
        key: &mut LockedKey<A>,
        check: &Check,
        id: u64,
        _max_queue: usize,
    ) -> Decision {
        let (grant, decision) = wait_for_slot(key, id);
        self.0.push_back(Waiter { id, cost: check.cost, grant: Some(grant) });
        decision
    }

    /// A waiter that is no longer in the queue has been handed a slot, whether it has noticed or not.
    fn give_back<A: Algorithm>(&mut self, key: &mut LockedKey<'_, A>, receipt: Receipt, cost: u64) {
        match self.0.binary_search_by_key(&receipt.id, |waiter| waiter.id) {
            Ok(index) => drop(self.0.remove(index)),
            Err(_) => key.refund(receipt.booking, cost),
        }
        self.wake(key);
    }

    fn wake<A: Algorithm>(&mut self, key: &mut LockedKey<'_, A>) {
        while self.0.front().is_some_and(|next| key.turn(next.cost) == key.now)
            && let Some(next) = self.0.pop_front()
        {
            key.take(key.now, next.cost);
            // If the waiter is leaving, its `give_back` is about to free the slot again.
            let _ = next.grant.map(|grant| grant.send(Signal::Go));
        }
    }

    fn interrupt(&mut self) {
        self.0.iter_mut().for_each(|waiter| waiter.grant = None);
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
