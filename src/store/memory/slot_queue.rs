//! The waiters for one key's concurrency slots. Nobody knows when a slot will be free, so the request
//! that frees one hands it to the next waiter and wakes it.
//!
//! Waiters are grouped into *flows*, one for each tenant and priority. Without `fair_by` there is a single
//! flow, which is first in, first out.
//!
//! With `fair_by` this is start-time fair queueing, by slot time. A free slot goes to the highest
//! priority, and within it to the tenant that has had the least slot time for its weight. A request is
//! charged its tenant's average slot time when it starts, and the difference when it ends. So a tenant
//! whose requests are ten times slower gets a tenth as many.
//!
//! A tenant that has been idle starts at the virtual time of the one served last, so it saves up no
//! credit. Tenants that have never been served share one flow. Otherwise each key of a flood would get
//! a whole share, and together they would starve everyone else.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::flows::{FlowId, Flows};
use super::queue::{LockedKey, Queue};
use crate::algorithm::{Algorithm, Booking, Level};
use crate::store::check::{Check, Decision, Receipt, Signal, Until};
use crate::time::{FOREVER, Nanos, UNKNOWN_WAIT};

/// Virtual time counts in this many parts of a nanosecond, so that a large weight rounds nothing away.
const SCALE: u128 = 1 << 20;
/// Each `mean_slot_time` is a moving average of slot time, over about this many requests.
const SMOOTHING: u64 = 5;
/// The id on the receipt of a request that has no tenant and did not wait. The queue keeps no record
/// of those, so a key that nobody waits for needs no queue.
const UNRECORDED: u64 = 0;

#[derive(Default)]
pub(super) struct SlotQueue {
    flows: Flows,
    /// Each flow's waiters by their ids, so oldest first.
    waiters: BTreeMap<(FlowId, u64), Waiter>,
    /// The requests that wait or hold slots, by their ids.
    requests: HashMap<u64, Request>,
    /// For each priority, the virtual time at which its latest request started.
    clocks: HashMap<i8, u128>,
    /// The average slot time over all tenants, which is assumed for a new tenant.
    mean_slot_time: Nanos,
}

struct Waiter {
    check: Check,
    /// `None` once the waiter has been told to ask again.
    signal: Option<oneshot::Sender<Signal>>,
}

enum Request {
    Waiting(FlowId),
    Running { flow: FlowId, weight: u32, since: Nanos, estimate: Nanos },
}

fn own_flow(check: &Check) -> FlowId {
    FlowId { priority: check.plan.priority, tenant: check.tenant }
}

impl SlotQueue {
    /// The tenant's own flow, or the shared one if it has never been served.
    fn flow_of(&self, check: &Check) -> FlowId {
        let own = own_flow(check);
        if self.flows.get(own).is_some() { own } else { FlowId { tenant: None, ..own } }
    }

    /// Whether the tenant may have a spare slot: it is known, has no waiter and at most 3 running requests,
    /// and no waiter has a higher priority. If nobody waits it may be the only tenant, so then at most 1.
    fn may_use_spare_slot(&self, check: &Check) -> bool {
        let own = check.tenant.and_then(|_| self.flows.get(own_flow(check)));
        let most = if self.waiters.is_empty() { 1 } else { 3 };
        own.is_some_and(|flow| flow.waiting == 0 && flow.running <= most)
            && self.flows.next_to_serve().is_none_or(|next| next.priority <= check.plan.priority)
    }

    /// A backlogged flow serves its newest waiters first, since the oldest would get their slots just
    /// as their callers give up.
    fn is_newest_first(&self, flow: FlowId, now: Nanos) -> bool {
        self.flows.get(flow).is_some_and(|flow| flow.waiting > 0 && now > flow.backlogged_at)
    }

    /// The flow's newest or oldest waiter, with its id.
    fn waiter_at_end(&self, flow: FlowId, is_newest: bool) -> Option<(u64, &Waiter)> {
        let mut waiters = self.waiters.range((flow, 0)..=(flow, u64::MAX));
        let ((_, id), waiter) = if is_newest { waiters.next_back() } else { waiters.next() }?;
        Some((*id, waiter))
    }

    /// Returns the sender that wakes the waiter, unless the waiter has been told to ask again.
    fn remove_waiter(&mut self, flow: FlowId, id: u64) -> Option<oneshot::Sender<Signal>> {
        self.requests.remove(&id);
        self.flows.change(flow, |flow| flow.waiting -= 1);
        self.waiters.remove(&(flow, id))?.signal
    }

    /// Records that a request gets its slots, and charges its flow the time that it will probably hold them.
    fn start(&mut self, key: &LockedKey<impl Algorithm>, flow: FlowId, check: &Check, id: u64) {
        let (clock, mean_slot_time) =
            (self.clocks.entry(flow.priority).or_default(), self.mean_slot_time);
        let weight = if flow.tenant.is_some() { check.plan.weight } else { 1 };
        let estimate = self.flows.change(flow, |flow| {
            let estimate =
                if flow.mean_slot_time > 0 { flow.mean_slot_time } else { mean_slot_time.max(1) };
            if flow.waiting == 0 {
                flow.virtual_time = flow.virtual_time.max(*clock);
            }
            *clock = flow.virtual_time.max(*clock);
            flow.virtual_time += virtual_time(estimate, check.cost, weight);
            (flow.running, flow.last_served, flow.has_returned) = (flow.running + 1, id, true);
            estimate
        });
        self.requests.insert(id, Request::Running { flow, weight, since: key.now, estimate });
        if flow != own_flow(check) {
            if key.stats.has_many_tenants() {
                self.flows.forget_one();
            }
            self.flows.change(own_flow(check), |flow| flow.last_served = id);
        }
    }

    /// Removes a request that has left, and corrects its flow's charge. True if it held slots.
    fn finish(&mut self, id: u64, slots: u64, now: Nanos) -> bool {
        match self.requests.remove(&id) {
            Some(Request::Running { flow, weight, since, estimate }) => {
                let held_for = now.saturating_sub(since);
                self.flows.change(flow, |flow| {
                    flow.virtual_time += virtual_time(held_for, slots, weight);
                    flow.virtual_time -= virtual_time(estimate, slots, weight);
                    flow.mean_slot_time = smoothed(flow.mean_slot_time, held_for);
                    flow.running -= 1;
                });
                self.mean_slot_time = smoothed(self.mean_slot_time, held_for);
                return true;
            }
            Some(Request::Waiting(flow)) => drop(self.remove_waiter(flow, id)),
            // A full queue has displaced it.
            None => {}
        }
        false
    }
}

fn virtual_time(slot_time: Nanos, slots: u64, weight: u32) -> u128 {
    u128::from(slot_time) * u128::from(slots) * SCALE / u128::from(weight)
}

fn smoothed(mean: Nanos, latest: Nanos) -> Nanos {
    if mean == 0 { latest } else { mean - mean / SMOOTHING + latest / SMOOTHING }
}

impl Queue for SlotQueue {
    #[inline]
    fn wait_time(&mut self, key: &LockedKey<impl Algorithm>, check: &Check) -> Nanos {
        if key.algorithm.has_spare_slot(key.state) && self.may_use_spare_slot(check) {
            return key.block.time_left(key.now);
        }
        (key.turn(check.cost) - key.now).max(if self.waiters.is_empty() { 0 } else { UNKNOWN_WAIT })
    }

    #[inline]
    fn pass(&mut self, key: &mut LockedKey<impl Algorithm>, check: &Check, id: u64) -> Receipt {
        let id = if check.tenant.is_some() { id } else { UNRECORDED };
        if id != UNRECORDED {
            self.start(key, self.flow_of(check), check, id);
        }
        Receipt::new(key.take(key.now, check.cost), id)
    }

    /// A full queue admits a request unless that very request is the one that `make_room` would drop.
    fn admits(&self, now: Nanos, _wait: Nanos, check: &Check, max_queue: usize) -> bool {
        if check.max_wait == 0 || self.waiters.len() < max_queue {
            return check.max_wait > 0;
        }
        let Some((loser, length)) = self.flows.next_to_drop_from() else { return false };
        let own = self.flow_of(check);
        match own.priority.cmp(&loser.priority) {
            _ if own == loser => self.is_newest_first(own, now),
            Ordering::Equal => self.flows.get(own).map_or(0, |flow| flow.waiting) < length,
            order => order.is_gt(),
        }
    }

    fn make_room(&mut self, now: Nanos, max_queue: usize) {
        if self.waiters.len() >= max_queue
            && let Some((loser, _)) = self.flows.next_to_drop_from()
            && let Some((last, _)) = self.waiter_at_end(loser, !self.is_newest_first(loser, now))
            && let Some(signal) = self.remove_waiter(loser, last)
        {
            _ = signal.send(Signal::Displaced);
        }
    }

    fn join(&mut self, key: &mut LockedKey<impl Algorithm>, check: &Check, id: u64) -> Decision {
        let (flow, (sender, signal)) = (self.flow_of(check), oneshot::channel());
        let clock = self.clocks.get(&flow.priority).copied().unwrap_or(0);
        // Without `fair_by` the order stays first in, first out, however long the backlog lasts.
        let patience = if check.tenant.is_some() { check.max_wait } else { FOREVER };
        self.flows.change(flow, |flow| {
            if flow.waiting == 0 {
                flow.virtual_time = flow.virtual_time.max(clock);
                flow.backlogged_at = key.now.saturating_add(patience);
            }
            flow.waiting += 1;
        });
        self.waiters.insert((flow, id), Waiter { check: *check, signal: Some(sender) });
        self.requests.insert(id, Request::Waiting(flow));
        // A cheaper request may fit where the one that was next did not.
        self.wake(key);
        // No request frees a slot when a block ends, so the waiter must wake itself then.
        let ask_again = Some(key.block.time_left(key.now)).filter(|time| *time > 0);
        // A shadow rule's request goes ahead at once, and its call is timed from this turn.
        let receipt = Receipt::new(Booking { turn: key.now, epoch: 0 }, id);
        Decision::Wait(receipt, Level::default(), Until::Signalled { signal, ask_again })
    }

    #[inline]
    fn give_back(&mut self, key: &mut LockedKey<impl Algorithm>, receipt: Receipt, cost: u64) {
        if receipt.id == UNRECORDED || self.finish(receipt.id, cost, key.now) {
            key.refund(receipt.booking, cost);
        }
        self.wake(key);
    }

    fn wake(&mut self, key: &mut LockedKey<impl Algorithm>) {
        while let Some(flow) = self.flows.next_to_serve()
            && let Some((id, &Waiter { check, .. })) =
                self.waiter_at_end(flow, self.is_newest_first(flow, key.now))
            && key.turn(check.cost) == key.now
        {
            let signal = self.remove_waiter(flow, id);
            self.start(key, flow, &check, id);
            key.take(key.now, check.cost);
            // If the waiter is leaving, its `give_back` is about to free the slots again.
            _ = signal.map(|signal| signal.send(Signal::Go));
        }
    }

    fn on_block(&mut self) {
        self.waiters.values_mut().for_each(|waiter| waiter.signal = None);
    }

    /// The shared flow does not count as a tenant.
    fn tenants(&self) -> usize {
        self.flows.len().saturating_sub(1)
    }

    fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.tenants() == 0
    }

    fn has_waiters(&self, _now: Nanos) -> bool {
        !self.waiters.is_empty()
    }
}
