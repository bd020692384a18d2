//! What can be asked of a locked shard, whatever its algorithm.

use std::sync::Arc;

use super::queue::{LockedKey, Queue};
use super::table::{Fingerprint, Table};
use crate::algorithm::{Algorithm, BlockSchedule};
use crate::config::PlanTable;
use crate::reason::Reason;
use crate::store::check::{Check, Decision, Ending, Receipt, Status};
use crate::time::Nanos;

/// One request's access to its key.
pub(super) struct Access<'a> {
    pub table: &'a Table,
    pub key: Fingerprint,
    pub check: &'a Check,
    /// The table that the check's plan refers to.
    pub plans: &'a Arc<PlanTable>,
    pub max_queue: usize,
    pub block_for: Option<&'a BlockSchedule>,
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
            && queue.admits(key.now, wait, self.check, self.max_queue);
        let reason = if blocked_for > 0 { Reason::Blocked } else { key.limit.reason };
        Status::of(wait, may_wait, reason, key.level(key.now))
    }

    /// Passes the request, queues it under the number `id`, or refuses it.
    #[inline]
    pub(super) fn decide<A: Algorithm>(
        &self,
        key: &mut LockedKey<A>,
        queue: &mut impl Queue,
        id: u64,
    ) -> Decision {
        let mut is_held_up = queue.wait_time(key, self.check) > 0;
        if key.algorithm.note_arrival(key.state, key.now, is_held_up) {
            queue.wake(key);
            is_held_up = queue.wait_time(key, self.check) > 0;
        }
        if !is_held_up {
            return Decision::Pass(queue.pass(key, self.check, id), key.level(key.now));
        }
        let mut status = self.status(key, queue);
        match (status.refusal, self.block_for) {
            (None, _) => return queue.join(key, self.check, id, self.max_queue),
            (Some(Reason::OverLimit), Some(schedule)) => {
                key.block.strike(key.now, schedule);
                queue.interrupt();
                (status.wait, status.level) =
                    (queue.wait_time(key, self.check), key.level(key.now));
            }
            _ => {}
        }
        Decision::Refuse(status)
    }
}

/// A shard's keys.
pub(super) trait AnyKeys: Send {
    /// Sets the time for the calls that follow. An earlier reading counts as the latest one.
    fn advance_to(&mut self, now: Nanos);

    /// The same for a reading of the date, which must have been taken under this lock. If the date
    /// has been set back, every key goes back with it.
    fn advance_to_date(&mut self, table: &Table, now: Nanos);

    fn acquire(&mut self, access: &Access<'_>) -> Decision;

    fn peek(&mut self, access: &Access<'_>) -> Status;

    fn end(&mut self, access: &Access<'_>, receipt: Receipt, ending: Ending);

    /// Forgets what the key has used, and lifts its block. False if there was neither.
    fn reset(&mut self, access: &Access<'_>) -> bool;

    /// False if the key is new and there is no room for it.
    fn block(&mut self, access: &Access<'_>, time: Nanos) -> bool;

    /// Hands free slots to the key's waiters if its block has ended. Returns what is left of the block.
    fn wake_unless_blocked(&mut self, access: &Access<'_>) -> Nanos;

    /// Carries every key over to the numbers of a reloaded rule.
    fn convert(&mut self, table: &Table, plans: &Arc<PlanTable>);

    /// Removes recovered keys from the next stretch of the table. True if they were many.
    fn sweep(&mut self, table: &Table) -> bool;
}
