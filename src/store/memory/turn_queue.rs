//! Waiters that have reserved a turn at a known time.
//!
//! Each waiter sleeps on its own timer; this list exists to undo turns. Two requests must never share a turn,
//! so a dropped turn stays charged while a later one is reserved, and is refunded once it is last.

use std::collections::VecDeque;

use super::queue::{LockedKey, Queue};
use crate::algorithm::{Algorithm, Booking, DateStep, Moves, is_slower};
use crate::store::check::{Check, Decision, Receipt, Until};
use crate::time::{Nanos, scale_down, scale_up};

#[derive(Default)]
pub(super) struct TurnQueue {
    /// Earliest first. The last one is never a dropped one.
    turns: VecDeque<Turn>,
    dropped: usize,
}

struct Turn {
    id: u64,
    at: Nanos,
    booking: Booking,
    cost: u64,
    /// Extra tokens that were taken to empty a bucket which would fill during a block.
    drained: u64,
    /// The count and the period of the rate that it was reserved at.
    rate: (u64, Nanos),
    is_dropped: bool,
}

impl TurnQueue {
    fn remove_past_turns(&mut self, now: Nanos) {
        while let Some(first) = self.turns.front().filter(|first| first.at <= now) {
            self.dropped -= usize::from(first.is_dropped);
            self.turns.pop_front();
        }
    }
}

impl Queue for TurnQueue {
    #[inline]
    fn wait_time(&mut self, key: &LockedKey<impl Algorithm>, check: &Check) -> Nanos {
        self.remove_past_turns(key.now);
        // Nobody overtakes a waiter, even if a refund has made room.
        key.turn(check.cost).max(self.last_turn().unwrap_or(0)) - key.now
    }

    /// Live and dropped turns together are capped at twice `max_queue`. Otherwise a client that keeps
    /// leaving and coming back could push the queue's end away without limit.
    fn admits(&self, _now: Nanos, wait: Nanos, check: &Check, max_queue: usize) -> bool {
        let all = self.turns.len();
        wait <= check.max_wait
            && all - self.dropped < max_queue
            && all < max_queue.saturating_mul(2)
    }

    fn join(&mut self, key: &mut LockedKey<impl Algorithm>, check: &Check, id: u64) -> Decision {
        let (at, cost) = (key.now + self.wait_time(key, check), check.cost);
        let mut drained = 0;
        if at == key.block.until && key.limit.refills {
            // The bucket fills during the block. Drain it, or its waiters would all start in one burst.
            let kept = if key.limit.takes_any_cost { 1 } else { cost };
            drained = key.level(at).remaining.saturating_sub(kept);
            key.take(at, drained);
        }
        let booking = key.take(at, cost);
        debug_assert!(self.last_turn() <= Some(at), "turns are reserved in order");
        let rate = key.limit.rate();
        self.turns.push_back(Turn { id, at, booking, cost, drained, rate, is_dropped: false });
        Decision::Wait(Receipt::new(booking, id), key.level(at), Until::Turn(at - key.now))
    }

    fn give_back(&mut self, key: &mut LockedKey<impl Algorithm>, receipt: Receipt, cost: u64) {
        self.remove_past_turns(key.now);
        let Some(first) = self.turns.front() else { return key.refund(receipt.booking, cost) };
        let (rate, mut time_left_over) = (key.limit.rate(), 0);
        match self.turns.binary_search_by_key(&receipt.id, |turn| turn.id) {
            Ok(index) if receipt.id != 0 => self.turns[index].is_dropped = true,
            // This request passed before the waiters came, so it is refunded only if they all leave.
            _ => {
                let (at, booking) = (first.at, receipt.booking);
                let passed = Turn { id: 0, at, booking, cost, drained: 0, rate, is_dropped: true };
                self.turns.push_front(passed);
            }
        }
        self.dropped += 1;
        while let Some(last) = self.turns.back().filter(|last| last.is_dropped) {
            self.dropped -= 1;
            let mut tokens = last.cost.saturating_add(last.drained);
            if key.limit.refills && is_slower(rate, last.rate) {
                // A turn keeps its time under a slower rate, so refund what that rate earns in that time.
                let time =
                    scale_up(tokens, last.rate.1, last.rate.0).saturating_add(time_left_over);
                tokens = scale_down(time, rate.0, rate.1);
                time_left_over = time.saturating_sub(scale_up(tokens, rate.1, rate.0));
            }
            key.refund(last.booking, tokens);
            self.turns.pop_back();
        }
    }

    /// At the last turn, a bucket must still have room for the requests that take that turn. With a
    /// larger refund the next request could leave beside them, and together they would exceed the burst.
    fn max_refund(&mut self, key: &LockedKey<impl Algorithm>) -> u64 {
        self.remove_past_turns(key.now);
        let (Some(last), true) = (self.last_turn(), key.limit.refills) else { return u64::MAX };
        let mut room = key.limit.capacity.saturating_sub(key.level(last).remaining);
        for turn in self.turns.iter().rev().take_while(|turn| turn.booking.turn == last) {
            room = room.saturating_sub(turn.cost);
        }
        room
    }

    /// The reserved turns stand, but a waiter that leaves now has nothing to refund.
    fn reset(&mut self, key: &mut LockedKey<impl Algorithm>) {
        self.turns.iter_mut().for_each(|turn| (turn.cost, turn.drained) = (0, 0));
        key.algorithm.reset(key.state);
    }

    fn rebook(&mut self, moves: &Moves) {
        self.turns.iter_mut().for_each(|turn| moves.apply(&mut turn.booking));
    }

    fn follow_date(&mut self, step: DateStep) {
        self.turns.iter_mut().for_each(|turn| turn.at = step.shift(turn.at));
    }

    fn last_turn(&self) -> Option<Nanos> {
        self.turns.back().map(|turn| turn.at)
    }

    fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    fn has_waiters(&self, now: Nanos) -> bool {
        self.last_turn() > Some(now)
    }
}
