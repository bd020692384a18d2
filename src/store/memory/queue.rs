//! A key under its shard's lock, and the [`Queue`] that decides in which order its waiters are served.

use super::holds::Holds;
use super::stats::TableStats;
use crate::algorithm::{Algorithm, Block, Booking, Conversion, DateStep, Level, Moves, Properties};
use crate::store::check::{Check, Decision, Receipt};
use crate::time::Nanos;

/// One key's state with its numbers, while its shard is locked.
pub(super) struct LockedKey<'a, A: Algorithm> {
    pub algorithm: A,
    pub limit: &'a Properties,
    pub state: &'a mut A::State,
    pub block: &'a mut Block,
    pub holds: &'a mut Holds,
    pub stats: &'a TableStats,
    pub now: Nanos,
}

impl<A: Algorithm> LockedKey<'_, A> {
    pub(super) fn turn(&self, cost: u64) -> Nanos {
        self.algorithm.turn(self.state, self.now, cost).max(self.block.until)
    }

    /// The turn that `cost` would have if every hold were refunded.
    pub(super) fn turn_without_holds(&self, cost: u64) -> Nanos {
        let turn = self.algorithm.turn_without(self.state, self.now, cost, self.holds.total());
        turn.max(self.block.until)
    }

    pub(super) fn take(&mut self, turn: Nanos, cost: u64) -> Booking {
        self.algorithm.take(self.state, self.now, turn, cost)
    }

    pub(super) fn refund(&mut self, booking: Booking, amount: u64) {
        self.algorithm.refund(self.state, self.now, booking, amount);
    }

    #[inline(always)]
    pub(super) fn level(&self, at: Nanos) -> Level {
        let level = self.algorithm.level(self.state, at).blocked_for(self.block.time_left(at));
        if self.holds.is_empty() {
            return level;
        }
        // A bucket may have earned a hold's tokens back already.
        Level { held: self.holds.total().min(level.used), ..level }
    }

    /// See [`MemoryStore::set_level`](super::store::MemoryStore::set_level).
    pub(super) fn set_level(&mut self, level: Level, blocked_for: Option<Nanos>) {
        let (now, id) = (self.now, Receipt::default().id);
        self.algorithm.reset(self.state);
        let booking = self.algorithm.restore(self.state, now, level);
        if !self.holds.is_empty() {
            self.holds.remove(id, u64::MAX);
            self.holds.book_anew(|cost| self.algorithm.take(self.state, now, now, cost));
        }
        if level.held > 0 {
            self.holds.add(id, booking, level.held);
        }
        match blocked_for {
            Some(0) => self.block.until = self.block.until.min(now),
            Some(time) => self.block.extend(now, time),
            None => {}
        }
    }

    /// The [`Conversion`] for a change of the key's numbers, where `old` is the algorithm of `from`.
    pub(super) fn conversion(
        &self,
        (old, from): (A, &Properties),
        to: &Properties,
        queue: &impl Queue,
    ) -> Conversion {
        let (last_turn, held) = (queue.last_turn().unwrap_or(0).max(self.now), self.holds.total());
        let at = Conversion { now: self.now, last_turn, held };
        at.after_reserved_time((&old, self.state), from, to, self.block.until)
    }

    /// Updates the bookings of holds and waiters, after their charges have moved to other windows.
    pub(super) fn rebook(&mut self, moves: &Moves, queue: &mut impl Queue) {
        if !moves.is_empty() {
            self.holds.rebook(moves);
            queue.rebook(moves);
        }
    }

    pub(super) fn follow_date(&mut self, step: DateStep, queue: &mut impl Queue) {
        let moves = self.algorithm.follow_date(self.state, step);
        self.rebook(&moves, queue);
        queue.follow_date(step);
    }
}

/// The waiters of one key. The default is empty and allocates nothing, and an empty queue is not kept.
pub(super) trait Queue: Default + Send + 'static {
    /// How long a request that came now would wait. 0 if it passes.
    fn wait_time(&mut self, key: &LockedKey<impl Algorithm>, check: &Check) -> Nanos;

    /// Charges a request that need not wait. `id` is higher than any that this queue has seen.
    #[inline]
    fn pass(&mut self, key: &mut LockedKey<impl Algorithm>, check: &Check, _id: u64) -> Receipt {
        Receipt::new(key.take(key.now, check.cost), 0)
    }

    /// Whether a request may join the queue, given its [`Self::wait_time`].
    fn admits(&self, now: Nanos, wait: Nanos, check: &Check, max_queue: usize) -> bool;

    /// If the queue is full, drops a waiter in favour of a request that [`Self::admits`] has just accepted.
    fn make_room(&mut self, _now: Nanos, _max_queue: usize) {}

    /// Adds a waiter that [`Self::admits`] has accepted. `id` is as for [`Self::pass`].
    fn join(&mut self, key: &mut LockedKey<impl Algorithm>, check: &Check, id: u64) -> Decision;

    /// Undoes a request's charge, whether it passed at once, has waited or still waits.
    fn give_back(&mut self, key: &mut LockedKey<impl Algorithm>, receipt: Receipt, cost: u64);

    /// How much of a settled request's surplus may go back without harm to the waiters.
    fn max_refund(&mut self, _key: &LockedKey<impl Algorithm>) -> u64 {
        u64::MAX
    }

    /// Forgets what the key has used. Waiters keep their turns, and requests in progress their slots.
    fn reset(&mut self, _key: &mut LockedKey<impl Algorithm>) {}

    /// Makes waiters with no known turn ask again when the key gets blocked, so that they learn for how long.
    fn on_block(&mut self) {}

    /// Wakes the waiters that new numbers, or the end of a block, have made room for.
    fn wake(&mut self, _key: &mut LockedKey<impl Algorithm>) {}

    /// Updates the waiters' bookings, after their charges have moved to other windows.
    fn rebook(&mut self, _moves: &Moves) {}

    /// Shifts the reserved turns by a step of the date. Waiters sleep on steady timers, and are not affected.
    fn follow_date(&mut self, _step: DateStep) {}

    /// The latest turn that has been reserved, if waiters have known turns.
    fn last_turn(&self) -> Option<Nanos> {
        None
    }

    /// How many tenants it remembers.
    fn tenants(&self) -> usize {
        0
    }

    fn is_empty(&self) -> bool;

    /// Whether anyone still waits at `now`. Such a key is never evicted.
    fn has_waiters(&self, now: Nanos) -> bool;
}
