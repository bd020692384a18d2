//! One server's queue of calls, and whether the server counts as down.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use foldhash::HashSet;

use super::call::{Call, Calls, Reply};
use super::context::StoreContext;
use super::transport::url::Address;
use crate::error::Error;
use crate::sync::lock;
use crate::time::{Nanos, SECOND};

/// Calls that a request waits for get this much of the queue. Debts get as much again.
const MAX_QUEUE: usize = 65_536;
/// Small enough that Redis works on one flight while this process wakes the callers of another.
const MAX_FLIGHT: usize = 256;
/// Below this, a second run of the script costs more than the overlap of two flights saves.
const MIN_HALF_FLIGHT: usize = 4;
/// What the long lists of one flight may cost Redis, in decisions.
const MAX_LIST_WORK: usize = 256;
/// An outage's end is logged after this long without a failure, so one that flaps is logged once.
const CALM: Nanos = SECOND;

pub(super) struct Node {
    pub address: Address,
    pub context: Arc<StoreContext>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Box<Call>>,
    /// How long the driver has listened for answers. A pause of this process adds nothing.
    listened: Nanos,
    driver: Option<Waker>,
    /// The store is gone, or the cluster no longer has this node.
    is_retired: bool,
    /// While there is one, calls fail at once and debts wait.
    outage: Option<Error>,
    /// Whether the last batch failed, which it can do on a server that answers.
    is_failing: bool,
    /// The time of the last failure, until the recovery has been logged.
    failed_at: Option<Nanos>,
}

impl Node {
    pub(super) fn new(address: Address, context: Arc<StoreContext>) -> Self {
        Self { address, context, state: Mutex::default() }
    }

    pub(super) fn push(&self, mut call: Box<Call>) {
        let mut state = lock(&self.state);
        let is_debt = call.debt.is_some();
        if let Some(error) = state.outage.clone().filter(|_| !is_debt) {
            drop(state);
            call.fail(Reply::Unreachable(error));
        } else if state.queue.len() >= if is_debt { 2 * MAX_QUEUE } else { MAX_QUEUE } {
            drop(state);
            self.turn_away(call);
        } else {
            call.queued_at = state.listened;
            state.queue.push_back(call);
            let driver = state.driver.take();
            drop(state);
            driver.into_iter().for_each(Waker::wake);
        }
    }

    /// For the driver: these calls go first, in their order.
    pub(super) fn put_back(&self, calls: Calls) {
        if !calls.is_empty() {
            let mut state = lock(&self.state);
            calls.into_iter().rev().for_each(|call| state.queue.push_front(call));
        }
    }

    /// Ready with `true` when there are calls, and with `false` when there will be no more.
    pub(super) fn poll_calls(&self, cx: &Context<'_>) -> Poll<bool> {
        let mut state = lock(&self.state);
        if !state.queue.is_empty() || state.is_retired {
            return Poll::Ready(!state.queue.is_empty());
        }
        state.driver = Some(cx.waker().clone());
        Poll::Pending
    }

    /// The calls of the next flight, and their work in Redis, counted in decisions.
    ///
    /// An idle connection first gets half of the queue. If all left together, they would also come
    /// back together, and Redis and this process would take turns at standing still.
    pub(super) fn next_flight(&self, is_idle: bool) -> (Calls, usize) {
        let now = self.context.clock.now();
        let mut state = lock(&self.state);
        let half = state.queue.len() / 2;
        let most = if is_idle && half >= MIN_HALF_FLIGHT { half } else { state.queue.len() };
        let (count, list_work) = state.next_flight(most.min(MAX_FLIGHT));
        let mut calls: Calls = state.queue.drain(..count).collect();
        drop(state);
        calls.retain(|call| call.is_wanted(now));
        let work = calls.len() + list_work;
        (calls, work)
    }

    /// Moves the listening clock on, and turns away the calls that have queued for too long.
    pub(super) fn listen(&self, time: Nanos) {
        let mut state = lock(&self.state);
        state.listened += time;
        let cutoff = state.listened.saturating_sub(self.context.config.patience());
        if state.queue.front().is_some_and(|oldest| oldest.queued_at < cutoff) {
            let late = state.remove(|call| call.debt.is_none() && call.queued_at < cutoff);
            drop(state);
            late.into_iter().for_each(|call| self.turn_away(call));
        }
    }

    fn turn_away(&self, mut call: Box<Call>) {
        if call.caller.is_some() {
            self.context.overloaded.fetch_add(1, Relaxed);
        }
        call.fail(Reply::Overloaded);
    }

    /// Counts a failure. An outage is logged once, however many calls it touches.
    pub(super) fn note_failure(&self, error: &Error) {
        self.context.errors.fetch_add(1, Relaxed);
        let mut state = lock(&self.state);
        state.is_failing = true;
        if state.failed_at.replace(self.context.clock.now()).is_none() {
            drop(state);
            tracing::warn!(server = %self.address, %error, "Redis is out of reach: rules follow `on_store_error`");
        }
    }

    /// Fails what is queued, and all that comes until the server answers again. Debts stay.
    pub(super) fn go_down(&self, error: &Error) {
        self.note_failure(error);
        let (now, mut state) = (self.context.clock.now(), lock(&self.state));
        state.outage = Some(error.clone());
        let is_retired = state.is_retired;
        let failed = state.remove(|call| call.debt.is_none() || !call.is_wanted(now) || is_retired);
        drop(state);
        failed.into_iter().for_each(|mut call| call.fail(Reply::Unreachable(error.clone())));
    }

    /// The server has answered, though perhaps with an error.
    pub(super) fn note_answer(&self, is_success: bool) {
        let (now, mut state) = (self.context.clock.now(), lock(&self.state));
        state.outage = None;
        state.is_failing &= !is_success;
        if is_success && state.failed_at.take_if(|at| now.saturating_sub(*at) >= CALM).is_some() {
            drop(state);
            tracing::info!(server = %self.address, "Redis is back");
        }
    }

    /// The driver ends once it has nothing left. Returns the queued calls, unless it `keeps_calls`.
    pub(super) fn retire(&self, keeps_calls: bool) -> VecDeque<Box<Call>> {
        let mut state = lock(&self.state);
        state.is_retired = true;
        let (calls, driver) = (state.remove(|_| !keeps_calls), state.driver.take());
        drop(state);
        driver.into_iter().for_each(Waker::wake);
        calls
    }

    pub(super) fn is_in_outage(&self) -> bool {
        lock(&self.state).outage.is_some()
    }

    pub(super) fn is_down(&self) -> bool {
        lock(&self.state).is_failing
    }

    pub(super) fn backlog(&self) -> usize {
        lock(&self.state).queue.len()
    }
}

impl State {
    /// How many calls go in it, and what their lists cost. Each key's list is read once.
    fn next_flight(&self, most: usize) -> (usize, usize) {
        let (mut keys, mut list_work) = (HashSet::default(), 0);
        for (count, call) in self.queue.iter().take(most).enumerate() {
            let lists = call.row.iter().filter(|target| target.keyspace.list_work() > 0);
            let more: usize = lists
                .filter(|target| keys.insert(target.key_name()))
                .map(|target| target.keyspace.list_work())
                .sum();
            if more > 0 && list_work > 0 && list_work + more > MAX_LIST_WORK {
                return (count, list_work);
            }
            list_work += more;
        }
        (most, list_work)
    }

    fn remove(&mut self, is_removed: impl Fn(&Call) -> bool) -> VecDeque<Box<Call>> {
        let removed;
        (removed, self.queue) =
            std::mem::take(&mut self.queue).into_iter().partition(|call| is_removed(call));
        removed
    }
}
