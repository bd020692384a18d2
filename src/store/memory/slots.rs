//! One key's concurrency slots, and those who wait for them, first in, first out.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use crate::algorithm::Level;
use crate::store::check::{Check, Decision, Reason, Receipt, Status, UNKNOWN_WAIT, Until};

pub(super) struct Slots {
    limit: u64,
    used: u64,
    waiters: VecDeque<Waiter>,
}

struct Waiter {
    id: u64,
    cost: u64,
    grant: oneshot::Sender<()>,
}

impl Slots {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit, used: 0, waiters: VecDeque::new() }
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    pub(super) fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
        self.hand_over();
    }

    pub(super) fn is_idle(&self) -> bool {
        self.used == 0 && self.waiters.is_empty()
    }

    pub(super) fn status(&self, limit: u64, check: &Check, max_queue: usize) -> Status {
        let wait = if self.waiters.is_empty() && fits(self.used, check.cost, limit) {
            0
        } else {
            UNKNOWN_WAIT
        };
        let may_wait = check.max_wait > 0 && self.waiters.len() < max_queue;
        Status::of(wait, may_wait, Reason::OverLimit, Level::of(limit.saturating_sub(self.used)))
    }

    pub(super) fn take(&mut self, id: u64, check: &Check, max_queue: usize) -> Decision {
        let status = self.status(self.limit, check, max_queue);
        if status.refusal.is_some() {
            Decision::Refuse(status)
        } else if status.wait == 0 {
            self.used += check.cost;
            Decision::Pass(Receipt::numbered(id), Level::of(self.limit.saturating_sub(self.used)))
        } else {
            let (grant, signal) = oneshot::channel();
            self.waiters.push_back(Waiter { id, cost: check.cost, grant });
            Decision::Wait(
                Receipt::numbered(id),
                Level::default(),
                Until::Granted { signal, ask_again: None },
            )
        }
    }

    /// A waiter that is no longer in the queue has been handed a slot, whether it has noticed or not.
    pub(super) fn release(&mut self, id: u64, cost: u64) {
        match self.waiters.binary_search_by_key(&id, |waiter| waiter.id) {
            Ok(index) => drop(self.waiters.remove(index)),
            Err(_) => self.used = self.used.saturating_sub(cost),
        }
        self.hand_over();
    }

    fn hand_over(&mut self) {
        while let Some(next) =
            self.waiters.pop_front_if(|next| fits(self.used, next.cost, self.limit))
        {
            self.used += next.cost;
            let _ = next.grant.send(());
        }
    }
}

fn fits(used: u64, cost: u64, limit: u64) -> bool {
    used <= limit.saturating_sub(cost)
}
