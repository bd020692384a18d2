//! Counts the writes that the store is still owed: releases, refunds, settlements, and what passed in an outage.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::error::Error;
use crate::sync::lock;

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const FLUSH_POLL: Duration = Duration::from_millis(1);

pub(super) struct PendingWrites {
    store_name: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Writes are numbered in order of their making.
    open: BTreeSet<u64>,
    next_number: u64,
    /// The sum of the open writes' counts.
    pending: u64,
    given_up: u64,
    given_up_since_flush: u64,
    logged_at: Option<Instant>,
}

/// Travels with a write. It counts as given up if it is dropped before [`Self::finish`].
pub(super) struct PendingWrite {
    all: Arc<PendingWrites>,
    number: u64,
    /// How many requests it stands for, since a key's charges from an outage are summed.
    count: u64,
    is_finished: bool,
}

impl PendingWrites {
    pub(super) fn new(store_name: &'static str) -> Self {
        Self { store_name, state: Mutex::default() }
    }

    pub(super) fn begin(self: &Arc<Self>) -> PendingWrite {
        let mut state = lock(&self.state);
        let number = state.next_number;
        state.next_number += 1;
        state.open.insert(number);
        state.pending += 1;
        PendingWrite { all: Arc::clone(self), number, count: 1, is_finished: false }
    }

    /// The same, for a write that no flush waits for until [`PendingWrite::begin_awaiting`].
    pub(super) fn begin_unawaited(self: &Arc<Self>) -> PendingWrite {
        let write = self.begin();
        lock(&self.state).open.remove(&write.number);
        write
    }

    pub(super) fn pending(&self) -> u64 {
        lock(&self.state).pending
    }

    pub(super) fn given_up(&self) -> u64 {
        lock(&self.state).given_up
    }

    /// Counts a request whose take was lost in flight. It is no write that a flush could have waited for.
    pub(super) fn give_up_take(&self) {
        self.give_up(1, false);
    }

    fn give_up(&self, count: u64, fails_flush: bool) {
        let mut state = lock(&self.state);
        state.given_up += count;
        state.given_up_since_flush += if fails_flush { count } else { 0 };
        if state.logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            state.logged_at = Some(Instant::now());
            let (total, store) = (state.given_up, self.store_name);
            drop(state);
            tracing::warn!(
                total,
                "gave up on a charge or refund that may not have reached {store}"
            );
        }
    }

    /// Waits for the writes begun so far, and not for later ones. It fails after a `patience`, unless some
    /// of them have ended in that time and no server `is_down`.
    pub(super) async fn flush(
        &self,
        patience: Duration,
        is_down: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let end = lock(&self.state).next_number;
        let count_waiting = || lock(&self.state).open.range(..end).count();
        let (mut waiting, mut counted_at) = (count_waiting(), Instant::now());
        while lock(&self.state).open.first().is_some_and(|oldest| *oldest < end) {
            if counted_at.elapsed() >= patience {
                if std::mem::replace(&mut waiting, count_waiting()) == waiting || is_down() {
                    break;
                }
                counted_at = Instant::now();
            }
            tokio::time::sleep(FLUSH_POLL).await;
        }
        let waiting = count_waiting();
        let state = &mut *lock(&self.state);
        let given_up = std::mem::take(&mut state.given_up_since_flush);
        if waiting == 0 && given_up == 0 {
            return Ok(());
        }
        Err(Error::new(format!(
            "not all charges, releases and refunds have reached {}: {waiting} still waiting, {given_up} given up since \
             the last flush. One waiting write may carry many requests of a key",
            self.store_name
        )))
    }
}

impl PendingWrite {
    pub(super) fn begin_awaiting(&self) {
        lock(&self.all.state).open.insert(self.number);
    }

    pub(super) fn requests(&self) -> u64 {
        self.count
    }

    /// Changes the number of requests that it stands for, which stays at least 1.
    pub(super) fn count_requests(&mut self, change: i64) {
        let count = self.count.saturating_add_signed(change).max(1);
        let mut state = lock(&self.all.state);
        state.pending = state.pending + count - self.count;
        self.count = count;
    }

    /// The store has it, or no longer needs it.
    pub(super) fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        // First, so that a flush which finds the write gone also finds it given up.
        if !self.is_finished {
            self.all.give_up(self.count, true);
        }
        let mut state = lock(&self.all.state);
        state.open.remove(&self.number);
        state.pending -= self.count;
    }
}
