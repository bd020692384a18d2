//! Deciding one request at its locked key, for any algorithm and queue.

use super::queue::{LockedKey, Queue};
use super::table::{Fingerprint, Table};
use crate::algorithm::{Algorithm, Tenant};
use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::reason::Reason;
use crate::store::check::{
    Check, Decision, Ending, MAX_DELAY_BY_HOLDS, Receipt, Status, Until, retry_time,
};
use crate::time::Nanos;

/// One request at its key, in a shard whose lock is held.
pub(super) struct KeyRequest<'a> {
    pub table: &'a Table,
    pub key: Fingerprint,
    pub check: &'a Check,
    /// The rule as it was when the request arrived. A reload may have replaced it since.
    pub rule: &'a CheckedRule,
    pub clock: &'a Clock,
}

impl KeyRequest<'_> {
    /// Lets the key's algorithm know which tenant asks, if the rule has `fair_by`.
    #[inline]
    pub(super) fn name_tenant(&self, key: &mut LockedKey<impl Algorithm>) {
        if let Some(id) = self.check.tenant {
            let (weight, is_crowded) = (self.check.plan.weight, key.stats.has_many_tenants());
            key.algorithm = key.algorithm.for_tenant(Tenant { id, weight, is_crowded });
        }
    }

    /// The request's status, with nothing taken.
    pub(super) fn status(&self, key: &LockedKey<impl Algorithm>, queue: &mut impl Queue) -> Status {
        let (wait, max_wait) = (queue.wait_time(key, self.check), self.check.max_wait);
        let blocked_for = key.block.time_left(key.now);
        let may_wait = key.limit.can_wait
            && blocked_for <= max_wait
            && queue.admits(key.now, wait, self.check, self.rule.max_queue);
        let reason = if blocked_for > 0 { Reason::Blocked } else { key.limit.reason };
        let wait = retry_time(wait, self.wait_without_holds(key, queue).unwrap_or(wait));
        Status::of(wait, may_wait, reason, key.level(key.now))
    }

    /// How long the request would wait even if every hold were refunded. `None` if the key has no holds.
    fn wait_without_holds(
        &self,
        key: &LockedKey<impl Algorithm>,
        queue: &impl Queue,
    ) -> Option<Nanos> {
        let turn = || key.turn_without_holds(self.check.cost).max(queue.last_turn().unwrap_or(0));
        (!key.holds.is_empty()).then(|| turn() - key.now)
    }

    /// Whether only holds cause the refusal of a request that would have to `wait`. That is not a strike.
    fn is_refused_by_holds(&self, key: &LockedKey<impl Algorithm>, wait: Nanos) -> bool {
        let allowed = if wait > self.check.max_wait { self.check.max_wait } else { 0 };
        !key.holds.is_empty() && key.turn_without_holds(self.check.cost) - key.now <= allowed
    }

    /// Passes the request, queues it under this `id`, or refuses it.
    #[inline(always)]
    pub(super) fn decide<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        id: u64,
    ) -> Decision {
        self.name_tenant(key);
        // A waiter that nobody polls, such as a shadow rule's, does not wake itself when a block ends.
        queue.wake(key);
        let mut wait = queue.wait_time(key, self.check);
        // A wait for a block does not tell an adaptive limit that it is too small.
        let is_held_up = wait > 0 && key.block.time_left(key.now) == 0;
        if key.algorithm.note_arrival(key.state, key.now, || self.clock.calendar_now(), is_held_up)
        {
            queue.wake(key);
            wait = queue.wait_time(key, self.check);
        }
        if wait > 0 {
            return self.queue_or_refuse(key, queue, id, wait);
        }
        let mut receipt = queue.pass(key, self.check, id);
        if self.rule.is_hold(self.check.cost) {
            receipt.id = id;
            key.holds.add(id, receipt.booking, self.check.cost);
        }
        Decision::Pass(receipt, key.level(key.now))
    }

    #[inline(never)]
    fn queue_or_refuse<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        id: u64,
        wait: Nanos,
    ) -> Decision {
        let status = self.status(key, queue);
        if let Some(reason) = status.refusal {
            let is_strike = reason == Reason::OverLimit && !self.is_refused_by_holds(key, wait);
            let Some(schedule) = self.rule.block_for.as_ref().filter(|_| is_strike) else {
                return Decision::Refuse(status);
            };
            key.block.strike(key.now, schedule);
            queue.on_block();
            return Decision::Refuse(Status { refusal: Some(reason), ..self.status(key, queue) });
        }
        let certain_wait = self.wait_without_holds(key, queue).unwrap_or(wait);
        if wait.saturating_sub(certain_wait) > MAX_DELAY_BY_HOLDS {
            let until = Until::Retry(retry_time(wait, certain_wait));
            return Decision::Wait(Receipt::UNCOUNTED, key.level(key.now), until);
        }
        queue.make_room(key.now, self.rule.max_queue);
        let mut decision = queue.join(key, self.check, id);
        if self.rule.is_hold(self.check.cost)
            && let Decision::Wait(receipt, level, _) = &mut decision
        {
            key.holds.add(id, receipt.booking, self.check.cost);
            level.held = key.holds.total().min(level.used);
        }
        decision
    }

    /// Refunds, settles or releases what the request was granted.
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
            // If the hold is gone, so is its charge, and a refund would come out of other requests' charges.
            (receipt.booking, refundable) =
                key.holds.remove(receipt.id, cost).unwrap_or((receipt.booking, 0));
        }
        match ending {
            Ending::Settle(actual) if actual > cost => _ = key.take(key.now, actual - cost),
            Ending::Settle(actual) => {
                let surplus = refundable.saturating_sub(actual).min(queue.max_refund(key));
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
