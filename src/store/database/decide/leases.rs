//! The concurrency slots of one key.
//!
//! An instance has one lease for all the slots that it holds, and one for each of its first few waiters. Each
//! lapses by itself, so a crashed instance frees its slots while the others go on.

use super::encoding::{Reader, Writer};
use crate::algorithm::Level;
use crate::store::remote::command::SlotReport;
use crate::time::Nanos;

#[derive(Clone)]
pub(super) struct Leases {
    pub count: u64,
    /// In order of arrival.
    list: Vec<Lease>,
}

#[derive(Clone, Copy, PartialEq)]
struct Lease {
    holder: u64,
    /// `None` for the slots that the instance holds.
    waiter: Option<u32>,
    cost: u64,
    lapses_at: Nanos,
    is_granted: bool,
}

impl Leases {
    pub(super) fn new(count: u64) -> Self {
        Self { count, list: Vec::new() }
    }

    fn used(&self) -> u64 {
        let granted = self.list.iter().filter(|lease| lease.is_granted);
        granted.fold(0, |used, lease| used.saturating_add(lease.cost))
    }

    /// Nobody overtakes a waiter.
    pub(super) fn admits(&self, cost: u64) -> bool {
        self.list.iter().all(|lease| lease.is_granted)
            && self.used() <= self.count.saturating_sub(cost)
    }

    pub(super) fn level(&self) -> Level {
        let used = self.used();
        Level { remaining: self.count.saturating_sub(used), used, ..Level::default() }
    }

    pub(super) fn last_lapse(&self) -> Nanos {
        self.list.iter().map(|lease| lease.lapses_at).max().unwrap_or(0)
    }

    fn position(&self, holder: u64, waiter: Option<u32>) -> Option<usize> {
        self.list.iter().position(|lease| (lease.holder, lease.waiter) == (holder, waiter))
    }

    pub(super) fn held_by(&self, holder: u64) -> u64 {
        self.position(holder, None).map_or(0, |index| self.list[index].cost)
    }

    pub(super) fn set_held(&mut self, holder: u64, cost: u64, lapses_at: Nanos) {
        self.list.retain(|lease| (lease.holder, lease.waiter) != (holder, None));
        if cost > 0 {
            self.list.push(Lease { holder, waiter: None, cost, lapses_at, is_granted: true });
        }
    }

    /// Gives free slots to the oldest waiters. Says whether any got them.
    pub(super) fn hand_over(&mut self) -> bool {
        let (mut used, mut has_granted) = (self.used(), false);
        for waiter in self.list.iter_mut().filter(|lease| !lease.is_granted) {
            if used > self.count.saturating_sub(waiter.cost) {
                break;
            }
            (waiter.is_granted, has_granted) = (true, true);
            used = used.saturating_add(waiter.cost);
        }
        has_granted
    }

    /// Applies an instance's report, with leases that last until `lapses_at`. Says whether anything has changed.
    /// A waiter is polled for often, so a lease that lapses after `renews_before` is left as it is.
    pub(super) fn report(
        &mut self,
        SlotReport { holder, change, held, requested }: SlotReport,
        waiters: &[(u32, u64)],
        [renews_before, lapses_at]: [Nanos; 2],
    ) -> bool {
        let (before, old) = (self.list.clone(), self.held_by(holder));
        let slots = old.saturating_add_signed(change).clamp(held, held.saturating_add(requested));
        let is_renewal = change == 0 && waiters.is_empty();
        let is_due = |index: usize| is_renewal || self.list[index].lapses_at < renews_before;
        if slots != old || self.position(holder, None).is_some_and(is_due) {
            self.set_held(holder, slots, lapses_at);
        }
        let is_listed = |number| waiters.iter().any(|(listed, _)| *listed == number);
        self.list.retain(|lease| lease.holder != holder || lease.waiter.is_none_or(is_listed));
        for &(number, cost) in waiters {
            let waiter = Some(number);
            match self.position(holder, waiter).map(|index| &mut self.list[index]) {
                Some(lease) if lease.lapses_at < renews_before => lease.lapses_at = lapses_at,
                Some(_) => {}
                None => {
                    self.list.push(Lease { holder, waiter, cost, lapses_at, is_granted: false })
                }
            }
        }
        self.list != before
    }

    /// A bit for each of the instance's `waiters` that has got its slots, with the oldest's lowest.
    pub(super) fn granted(&self, holder: u64, waiters: &[(u32, u64)]) -> u64 {
        let is_granted =
            |number| self.position(holder, Some(number)).is_some_and(|at| self.list[at].is_granted);
        waiters.iter().rev().fold(0, |bits, (number, _)| bits << 1 | u64::from(is_granted(*number)))
    }

    pub(super) fn write(&self, out: &mut Writer) {
        out.numbers([self.count, self.list.len() as u64]);
        for Lease { holder, waiter, cost, lapses_at, is_granted } in &self.list {
            let waiter = waiter.map_or(0, |number| u64::from(number) + 1);
            out.numbers([*holder, waiter, *cost, out.until(*lapses_at), (*is_granted).into()]);
        }
    }

    pub(super) fn read(value: &mut Reader<'_>) -> Option<Self> {
        let (count, entries) = (value.number()?, value.list()?);
        let lease = |[holder, waiter, cost, lapses_in, is_granted]: [u64; 5]| Lease {
            holder,
            waiter: waiter.checked_sub(1).map(|number| number as u32),
            cost,
            lapses_at: value.time(lapses_in),
            is_granted: is_granted > 0,
        };
        let list = entries.into_iter().map(lease).filter(|it| it.lapses_at > value.now).collect();
        Some(Self { count, list })
    }
}
