//! What can be asked of a locked shard, whatever its algorithm.

use std::sync::Arc;

use super::queue::{LockedKey, Queue};
use super::table::{Fingerprint, Table};
use crate::algorithm::Algorithm;
use crate::clock::Clock;
use crate::config::{CheckedRule, PlanTable};
use crate::reason::Reason;
use crate::store::check::{
    Check, Decision, Ending, MAX_DELAY_BY_HOLDS, Receipt, Status, Until, retry_time,
};
use crate::time::Nanos;

/// One request's access to its key.
pub(super) struct Access<'a> {
    pub table: &'a Table,
    pub key: Fingerprint,
    pub check: &'a Check,
    /// The rule as it was when the request arrived. A reload may have replaced it since.
    pub rule: &'a CheckedRule,
    pub clock: &'a Clock,
}

impl Access<'_> {
    /// How the request stands, with nothing taken.
    pub(super) fn status<A: Algorithm>(
        &self,
        key: &LockedKey<A>,
        queue: &mut impl Queue,
    ) -> Status {
        let (wait, max_wait) = (queue.wait_time(key, self.check), self.check.max_wait);
        let blocked_for = key.block.time_left(key.now);
        let may_wait = key.limit.can_wait
            && blocked_for <= max_wait
            && queue.admits(key.now, wait, self.check, self.rule.max_queue);
        let reason = if blocked_for > 0 { Reason::Blocked } else { key.limit.reason };
        let wait = retry_time(wait, self.certain_wait(key, queue, wait));
        Status::of(wait, may_wait, reason, key.level(key.now))
    }

    /// The part of the request's `wait` that would remain if every hold were refunded.
    fn certain_wait<A: Algorithm>(
        &self,
        key: &LockedKey<A>,
        queue: &impl Queue,
        wait: Nanos,
    ) -> Nanos {
        if key.holds.is_empty() {
            return wait;
        }
        key.turn_without_holds(self.check.cost).max(queue.last_turn().unwrap_or(0)) - key.now
    }

    /// Whether a request that is refused, and would have had to `wait`, would get in without the holds.
    fn is_refused_by_holds<A: Algorithm>(&self, key: &LockedKey<A>, wait: Nanos) -> bool {
        let without = || key.turn_without_holds(self.check.cost) - key.now;
        let allowed = if wait > self.check.max_wait { self.check.max_wait } else { 0 };
        !key.holds.is_empty() && without() <= allowed
    }

    /// Passes the request, queues it under the number `id`, or refuses it.
    #[inline(always)]
    pub(super) fn decide<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        id: u64,
    ) -> Decision {
        let mut wait = queue.wait_time(key, self.check);
        // A block says nothing of the limit's size.
        let is_held_up = wait > 0 && key.block.time_left(key.now) == 0;
        if key.algorithm.note_arrival(key.state, key.now, || self.clock.calendar_now(), is_held_up)
        {
            queue.wake(key);
            wait = queue.wait_time(key, self.check);
        }
        if wait == 0 {
            let mut receipt = queue.pass(key, self.check, id);
            if self.rule.is_hold(self.check.cost) {
                receipt.id = id;
                key.holds.add(id, receipt.booking, self.check.cost);
            }
            return Decision::Pass(receipt, key.level(key.now));
        }
        self.queue_or_refuse(key, queue, id, wait)
    }

    /// For a request that would have to `wait`.
    #[inline(never)]
    fn queue_or_refuse<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        id: u64,
        wait: Nanos,
    ) -> Decision {
        let mut status = self.status(key, queue);
        match (status.refusal, &self.rule.block_for) {
            (None, _) => return self.begin_wait(key, queue, id, wait),
            (Some(Reason::OverLimit), Some(schedule)) if !self.is_refused_by_holds(key, wait) => {
                key.block.strike(key.now, schedule);
                queue.interrupt();
                status = Status { refusal: status.refusal, ..self.status(key, queue) };
            }
            _ => {}
        }
        Decision::Refuse(status)
    }

    fn begin_wait<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        id: u64,
        wait: Nanos,
    ) -> Decision {
        let certain_wait = self.certain_wait(key, queue, wait);
        if wait.saturating_sub(certain_wait) > MAX_DELAY_BY_HOLDS {
            let until = Until::Retry(retry_time(wait, certain_wait));
            return Decision::Wait(Receipt::UNCOUNTED, key.level(key.now), until);
        }
        let mut decision = queue.join(key, self.check, id, self.rule.max_queue);
        if self.rule.is_hold(self.check.cost)
            && let Decision::Wait(receipt, level, _) = &mut decision
        {
            key.holds.add(id, receipt.booking, self.check.cost);
            level.held = key.holds.total().min(level.used);
        }
        decision
    }

    /// Refunds, settles or releases what [`Self::decide`] granted.
    #[inline(always)]
    pub(super) fn end<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        mut receipt: Receipt,
        ending: Ending,
    ) {
        let (cost, mut refundable) = (self.check.cost, self.check.cost);
        if self.rule.is_hold(self.check.cost) {
            // If the hold is gone, so is its charge, and a refund would come out of those of others.
            (receipt.booking, refundable) =
                key.holds.remove(receipt.id, cost).unwrap_or((receipt.booking, 0));
        }
        match ending {
            Ending::Settle(actual) if actual > cost => _ = key.take(key.now, actual - cost),
            Ending::Settle(actual) => {
                let surplus = refundable.saturating_sub(actual).min(queue.room_for_surplus(key));
                key.refund(receipt.booking, surplus);
            }
            Ending::Release(Some(result)) => {
                key.algorithm.record(key.state, key.now, receipt.booking, result);
                queue.give_back(key, receipt, cost);
            }
            Ending::Release(None) | Ending::Refund => queue.give_back(key, receipt, refundable),
        }
    }
}

/// A shard's keys.
pub(super) trait AnyKeys: Send {
    /// Sets the time for the calls that follow. An earlier reading counts as the latest one.
    fn advance_to(&mut self, now: Nanos);

    /// The same for a shard that runs on the date. Both clocks must have been read under this lock.
    /// If the date has stepped away from the `steady` time, every key is carried across the step.
    fn advance_to_date(&mut self, table: &Table, steady: Nanos, date: Nanos);

    fn acquire(&mut self, access: &Access<'_>) -> Decision;

    fn peek(&mut self, access: &Access<'_>) -> Status;

    fn end(&mut self, access: &Access<'_>, receipt: Receipt, ending: Ending);

    #[cfg(feature = "redis")]
    fn replace_hold(&mut self, access: &Access<'_>, amount: u64);

    /// Forgets what the key has used, and lifts its block. False if there was neither.
    fn reset(&mut self, access: &Access<'_>) -> bool;

    /// False if the key is new and there is no room for it.
    fn block(&mut self, access: &Access<'_>, time: Nanos, is_ban: bool) -> bool;

    /// Hands free slots to the key's waiters if its block has ended. Returns what is left of the block.
    fn wake_unless_blocked(&mut self, access: &Access<'_>) -> Nanos;

    /// Carries every key over to the numbers of a reloaded rule.
    fn convert(&mut self, table: &Table, plans: &Arc<PlanTable>);

    /// Removes recovered keys from the next stretch of the table. True if they were many.
    fn sweep(&mut self, table: &Table) -> bool;
}
