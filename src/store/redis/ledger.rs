//! What this process owes Redis: releases, refunds and settlements that have not landed yet.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::error::Error;
use crate::sync::lock;

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const FLUSH_POLL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Ledger(Mutex<State>);

#[derive(Default)]
struct State {
    /// Debts are numbered in order of their making.
    open: BTreeSet<u64>,
    next_number: u64,
    given_up: u64,
    given_up_at_last_flush: u64,
    logged_at: Option<Instant>,
}

/// Counts as given up if it is dropped unpaid.
pub(super) struct Debt {
    ledger: Arc<Ledger>,
    number: u64,
    is_paid: bool,
}

impl Ledger {
    pub(super) fn owe(self: &Arc<Self>) -> Debt {
        let mut state = lock(&self.0);
        let number = state.next_number;
        state.next_number += 1;
        state.open.insert(number);
        Debt { ledger: Arc::clone(self), number, is_paid: false }
    }

    pub(super) fn given_up(&self) -> u64 {
        lock(&self.0).given_up
    }

    /// Waits for the debts made so far, and not for later ones.
    pub(super) async fn flush(&self, limit: Duration) -> Result<(), Error> {
        let (end, started) = (lock(&self.0).next_number, Instant::now());
        while lock(&self.0).open.first().is_some_and(|oldest| *oldest < end)
            && started.elapsed() < limit
        {
            tokio::time::sleep(FLUSH_POLL).await;
        }
        let state = &mut *lock(&self.0);
        let waiting = state.open.range(..end).count();
        let given_up =
            state.given_up - std::mem::replace(&mut state.given_up_at_last_flush, state.given_up);
        if waiting == 0 && given_up == 0 {
            return Ok(());
        }
        Err(Error::new(format!(
            "not all releases, refunds and settlements have reached Redis: {waiting} still waiting, {given_up} given up \
             since the last flush"
        )))
    }
}

impl Debt {
    pub(super) fn pay(mut self) {
        self.is_paid = true;
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        let mut state = lock(&self.ledger.0);
        state.open.remove(&self.number);
        if self.is_paid {
            return;
        }
        state.given_up += 1;
        if state.logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            state.logged_at = Some(Instant::now());
            let total = state.given_up;
            drop(state);
            tracing::warn!(
                total,
                "gave up on a release, refund or settlement that may not have reached Redis"
            );
        }
    }
}
