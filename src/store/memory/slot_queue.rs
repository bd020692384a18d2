//! Waiters for concurrency slots, first in, first out. Nobody knows when a slot will be free, so
//! the request that frees one hands it to the next waiter and wakes it.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use super::queue::{LockedKey, Queue};
use crate::algorithm::interface::{Algorithm, Booking, Level};
use crate::store::check::{Check, Decision, Receipt, Status, Until};
use crate::time::UNKNOWN_WAIT;

#[derive(Default)]
pub(super) struct SlotQueue(VecDeque<Waiter>);

struct Waiter {
    id: u64,
    cost: u64,
    grant: oneshot::Sender<()>,
}

impl Queue for SlotQueue {
    fn status<A: Algorithm>(
        &mut self,
        key: &LockedKey<'_, A>,
        check: &Check,
        max_queue: usize,
    ) -> Status {
        let passes = self.0.is_empty() && key.turn(check.cost) == key.now;
        let wait = if passes { 0 } else { UNKNOWN_WAIT };
        let may_wait = check.max_wait > 0 && self.0.len() < max_queue;
        Status::of(wait, may_wait, key.limit.reason, key.level(key.now))
    }

    fn acquire<A: Algorithm>(
        &mut self,
        key: &mut LockedKey<'_, A>,
        check: &Check,
        max_queue: usize,
        id: u64,
    ) -> Decision {
        let status = self.status(key, check, max_queue);
        if status.refusal.is_some() {
            return Decision::Refuse(status);
        }
        if status.wait == 0 {
            let booking = key.take(key.now, check.cost);
            return Decision::Pass(Receipt::new(booking, 0), key.level(key.now));
        }
        let (grant, signal) = oneshot::channel();
        self.0.push_back(Waiter { id, cost: check.cost, grant });
        let until = Until::Granted { signal, ask_again: None };
        Decision::Wait(Receipt::new(Booking::default(), id), Level::default(), until)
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
        while let Some(next) = self.0.pop_front_if(|next| key.turn(next.cost) == key.now) {
            key.take(key.now, next.cost);
            // If the waiter is leaving, its `give_back` is about to free the slot again.
            let _ = next.grant.send(());
        }
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
