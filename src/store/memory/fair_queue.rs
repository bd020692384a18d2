//! Waiters for slots under a rule with `fair_by`: start-time fair queueing, by slot time.
//!
//! A free slot goes to the highest priority, and within it to the tenant that has had the least slot
//! time for its weight. A request is charged its tenant's usual time when it starts, and the
//! difference when it ends. So a tenant whose requests are ten times slower gets a tenth as many.
//!
//! A tenant that has been away starts level with the one served last, so it can save up nothing.
//! Tenants that have never been served share one flow. Otherwise each key of a flood would get a
//! whole share, and together they would starve everyone else.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::flows::{FlowId, Flows};
use super::queue::{LockedKey, Queue};
use super::slot_queue::wait_for_slot;
use crate::algorithm::Algorithm;
use crate::store::check::{Check, Decision, Receipt, Signal};
use crate::time::{Nanos, UNKNOWN_WAIT};

/// Virtual time counts in this many parts of a nanosecond, so that a large weight rounds nothing away.
const SCALE: u128 = 1 << 20;
/// A usual time follows about this many of the latest requests.
const SMOOTHING: u64 = 5;

#[derive(Default)]
pub(super) struct FairQueue {
    flows: Flows,
    /// Each flow's waiters by their numbers, so oldest first.
    waiters: BTreeMap<(FlowId, u64), Waiter>,
    /// Every request that waits or holds slots.
    requests: HashMap<u64, Request>,
    /// For each priority, the virtual time at which its latest request started.
    clocks: HashMap<i8, u128>,
    /// Of all tenants' requests. It stands in for that of a new tenant.
    usual_time: Nanos,
}

#[derive(Clone, Copy)]
struct Share {
    tenant: u64,
    weight: u32,
    priority: i8,
}

impl Share {
    fn of(Check { tenant, plan, .. }: &Check) -> Self {
        Self { tenant: tenant.unwrap_or(0), weight: plan.weight, priority: plan.priority }
    }
}

struct Waiter {
    share: Share,
    cost: u64,
    /// `None` once it has been told to ask again.
    signal: Option<oneshot::Sender<Signal>>,
}

enum Request {
    Waiting(FlowId),
    Running { flow: FlowId, weight: u32, since: Nanos, estimate: Nanos },
}

impl FairQueue {
    fn flow_of(&self, Share { tenant, priority, .. }: Share) -> FlowId {
        let own = FlowId { priority, tenant: Some(tenant) };
        if self.flows.get(own).is_some() { own } else { FlowId { priority, tenant: None } }
    }

    /// Whether a known tenant has no waiter and few slots, and no waiter has a higher priority. With
    /// no waiter at all it may be the only tenant, and fewer count as few.
    fn is_quiet(&self, Share { tenant, priority, .. }: Share) -> bool {
        let own = self.flows.get(FlowId { priority, tenant: Some(tenant) });
        let most = if self.waiters.is_empty() { 1 } else { 3 };
        own.is_some_and(|flow| flow.waiting == 0 && flow.running <= most)
            && self.flows.next_to_serve().is_none_or(|next| next.priority <= priority)
    }

    /// The oldest waiters of a backlog would get their slots just as their callers give up, so the
    /// newest go first.
    fn is_newest_first(&self, flow: FlowId, now: Nanos) -> bool {
        self.flows.get(flow).is_some_and(|flow| flow.waiting > 0 && now > flow.backlogged_at)
    }

    /// The number of the flow's newest or oldest waiter.
    fn waiter_at_end(&self, flow: FlowId, is_newest: bool) -> Option<u64> {
        let mut waiters = self.waiters.range((flow, 0)..=(flow, u64::MAX));
        let ((_, id), _) = if is_newest { waiters.next_back() } else { waiters.next() }?;
        Some(*id)
    }

    fn remove_waiter(&mut self, flow: FlowId, id: u64) -> Option<Waiter> {
        self.requests.remove(&id);
        self.flows.change(flow, |flow| flow.waiting -= 1);
        self.waiters.remove(&(flow, id))
    }

    /// Gives a request its slots, and charges its flow for them.
    fn start<A: Algorithm>(
        &mut self,
        key: &mut LockedKey<A>,
        flow: FlowId,
        share: Share,
        cost: u64,
        id: u64,
    ) -> Receipt {
        let (clock, usual_time) = (self.clocks.entry(flow.priority).or_default(), self.usual_time);
        let weight = if flow.tenant.is_some() { share.weight } else { 1 };
        let estimate = self.flows.change(flow, |flow| {
            let estimate = if flow.usual_time > 0 { flow.usual_time } else { usual_time.max(1) };
            if flow.waiting == 0 {
                flow.virtual_time = flow.virtual_time.max(*clock);
            }
            *clock = flow.virtual_time.max(*clock);
            flow.virtual_time += virtual_time(estimate, cost, weight);
            (flow.running, flow.last_served, flow.has_returned) = (flow.running + 1, id, true);
            estimate
        });
        self.requests.insert(id, Request::Running { flow, weight, since: key.now, estimate });
        if flow.tenant.is_none() {
            if key.stats.has_many_tenants() {
                self.flows.forget_one();
            }
            let own = FlowId { tenant: Some(share.tenant), ..flow };
            self.flows.change(own, |flow| flow.last_served = id);
        }
        Receipt::new(key.take(key.now, cost), id)
    }
}

fn virtual_time(slot_time: Nanos, slots: u64, weight: u32) -> u128 {
    u128::from(slot_time) * u128::from(slots) * SCALE / u128::from(weight)
}

fn smoothed(usual: Nanos, latest: Nanos) -> Nanos {
    if usual == 0 { latest } else { usual - usual / SMOOTHING + latest / SMOOTHING }
}

impl Queue for FairQueue {
    fn wait_time<A: Algorithm>(&mut self, key: &LockedKey<A>, check: &Check) -> Nanos {
        if key.algorithm.has_spare_slot(key.state) && self.is_quiet(Share::of(check)) {
            return key.block.time_left(key.now);
        }
        (key.turn(check.cost) - key.now).max(if self.waiters.is_empty() { 0 } else { UNKNOWN_WAIT })
    }

    fn pass<A: Algorithm>(&mut self, key: &mut LockedKey<A>, check: &Check, id: u64) -> Receipt {
        let share = Share::of(check);
        self.start(key, self.flow_of(share), share, check.cost, id)
    }

    /// A full queue admits a request unless that very request is the one that it would drop.
    fn admits(&self, now: Nanos, _wait: Nanos, check: &Check, max_queue: usize) -> bool {
        if check.max_wait == 0 || self.waiters.len() < max_queue {
            return check.max_wait > 0;
        }
        let Some((loser, length)) = self.flows.next_to_drop_from() else { return false };
        let own = self.flow_of(Share::of(check));
        let own_length = self.flows.get(own).map_or(0, |flow| flow.waiting) + 1;
        match own.priority.cmp(&loser.priority) {
            _ if own == loser => self.is_newest_first(own, now),
            std::cmp::Ordering::Equal => own_length <= length,
            order => order.is_gt(),
        }
    }

    fn join<A: Algorithm>(
        &mut self,
        key: &mut LockedKey<A>,
        check: &Check,
        id: u64,
        max_queue: usize,
    ) -> Decision {
        if self.waiters.len() >= max_queue
            && let Some((loser, _)) = self.flows.next_to_drop_from()
            && let Some(last) = self.waiter_at_end(loser, !self.is_newest_first(loser, key.now))
            && let Some(signal) = self.remove_waiter(loser, last).and_then(|waiter| waiter.signal)
        {
            _ = signal.send(Signal::Displaced);
        }
        let (share, (signal, decision)) = (Share::of(check), wait_for_slot(key, id));
        let flow = self.flow_of(share);
        let clock = self.clocks.get(&flow.priority).copied().unwrap_or(0);
        self.flows.change(flow, |flow| {
            if flow.waiting == 0 {
                flow.virtual_time = flow.virtual_time.max(clock);
                flow.backlogged_at = key.now.saturating_add(check.max_wait);
            }
            flow.waiting += 1;
        });
        self.waiters.insert((flow, id), Waiter { share, cost: check.cost, signal: Some(signal) });
        self.requests.insert(id, Request::Waiting(flow));
        // A cheaper request may fit where the one that was next did not.
        self.wake(key);
        decision
    }

    /// A request that it does not know has been displaced, and holds nothing.
    fn give_back<A: Algorithm>(&mut self, key: &mut LockedKey<'_, A>, receipt: Receipt, cost: u64) {
        match self.requests.remove(&receipt.id) {
            Some(Request::Waiting(flow)) => drop(self.remove_waiter(flow, receipt.id)),
            Some(Request::Running { flow, weight, since, estimate }) => {
                let held_for = key.now.saturating_sub(since);
                self.flows.change(flow, |flow| {
                    flow.virtual_time += virtual_time(held_for, cost, weight);
                    flow.virtual_time -= virtual_time(estimate, cost, weight);
                    flow.usual_time = smoothed(flow.usual_time, held_for);
                    flow.running -= 1;
                });
                self.usual_time = smoothed(self.usual_time, held_for);
                key.refund(receipt.booking, cost);
            }
            None => {}
        }
        self.wake(key);
    }

    fn wake<A: Algorithm>(&mut self, key: &mut LockedKey<'_, A>) {
        while let Some(flow) = self.flows.next_to_serve()
            && let Some(id) = self.waiter_at_end(flow, self.is_newest_first(flow, key.now))
            && let Some(&Waiter { share, cost, .. }) = self.waiters.get(&(flow, id))
            && key.turn(cost) == key.now
        {
            let waiter = self.remove_waiter(flow, id);
            self.start(key, flow, share, cost, id);
            // If the waiter is leaving, its `give_back` is about to free the slots again.
            _ = waiter.and_then(|waiter| waiter.signal).map(|signal| signal.send(Signal::Go));
        }
    }

    fn interrupt(&mut self) {
        self.waiters.values_mut().for_each(|waiter| waiter.signal = None);
    }

    fn tenants(&self) -> usize {
        self.flows.len()
    }

    fn is_empty(&self) -> bool {
        self.flows.len() == 0
    }

    fn has_waiters(&self, _now: Nanos) -> bool {
        !self.waiters.is_empty()
    }
}
