//! One server's queue of calls, and whether the server counts as down.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use foldhash::HashSet;
use tokio::runtime::Handle;

use super::background;
use super::call::{Call, Calls, Reply};
use super::context::StoreContext;
use super::fleet::LONGEST_RECOVERY;
use super::key_name::KeyName;
use crate::error::Error;
use crate::sync::lock;
use crate::time::{FOREVER, MILLISECOND, Nanos, SECOND};

/// Calls that a request waits for get this much of the queue. Writes in the background get as much again.
const MAX_QUEUE: usize = 65_536;
/// Small enough that the server works on one pipeline while this process wakes the callers of another.
const MAX_PIPELINE: usize = 256;
/// Below this, a second batch costs more than the overlap of two pipelines saves.
const MIN_HALF_PIPELINE: usize = 4;
/// What the long logs of one pipeline may cost the server, in decisions.
const MAX_LOG_WORK: usize = 256;
/// An outage's end is logged after this long without a failure, so one that flaps is logged once.
const CALM: Nanos = SECOND;
/// Writes that can wait leave the queue to requests while it is longer than this.
const SHORT_QUEUE: usize = 2048;
/// Writes in the background wait this long after a failure, so that a server that refuses writes is not flooded.
const PAUSE_AFTER_FAILURE: Nanos = 250 * MILLISECOND;

pub(crate) struct Queue {
    /// The server's address, for the log.
    server: String,
    pub(super) context: Arc<StoreContext>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Box<Call>>,
    /// How long the driver has listened for answers. A pause of this process adds nothing.
    listened: Nanos,
    driver: Option<Waker>,
    /// The runtime that the driver is to move to. It moves only once.
    new_runtime: Option<Handle>,
    has_chosen_runtime: bool,
    /// The store is gone, or no longer has this server.
    is_retired: bool,
    /// The cause and the start of an outage. While there is one, calls fail at once and refunds wait.
    outage: Option<(Error, Nanos)>,
    /// Whether the last batch failed, which it can do on a server that answers.
    is_failing: bool,
    /// The time of the last failure, until the recovery has been logged.
    failed_at: Option<Nanos>,
    /// When the others will have reported their slots, after the server has answered with an error. It is
    /// `FOREVER` until the next success, since nobody can report before that.
    reported_at: Nanos,
}

impl Queue {
    pub(crate) fn new(server: String, context: Arc<StoreContext>) -> Self {
        let state = State { has_chosen_runtime: context.settings.holds_locks, ..State::default() };
        Self { server, context, state: Mutex::new(state) }
    }

    pub(super) fn push(&self, mut call: Box<Call>) {
        let mut state = lock(&self.state);
        let (is_request, is_query) = (call.caller.is_some(), call.is_query());
        if let Some((error, _)) = state.outage.clone().filter(|_| call.kept_until.is_none()) {
            drop(state);
            call.fail(Reply::Unreachable(error));
        } else if !is_query
            && state.calls.len() >= if is_request { MAX_QUEUE } else { 2 * MAX_QUEUE }
        {
            drop(state);
            self.turn_away(call);
        } else {
            if is_request && !state.has_chosen_runtime {
                state.new_runtime = background::callers_runtime();
                state.has_chosen_runtime = state.new_runtime.is_some();
            }
            call.queued_at = state.listened;
            // A ban is needed most in a flood, so a query does not wait behind one. Each has a caller who waits
            // for it, so they are few.
            if is_query {
                state.calls.push_front(call)
            } else {
                state.calls.push_back(call)
            }
            let driver = state.driver.take();
            drop(state);
            driver.into_iter().for_each(Waker::wake);
        }
    }

    /// For the driver: these calls go first, in their order.
    pub(super) fn put_back(&self, calls: Calls) {
        if !calls.is_empty() {
            let mut state = lock(&self.state);
            calls.into_iter().rev().for_each(|call| state.calls.push_front(call));
        }
    }

    /// Ready with `true` when there are calls, and with `false` when there will be no more.
    pub(super) fn poll_calls(&self, cx: &Context<'_>) -> Poll<bool> {
        let mut state = lock(&self.state);
        if !state.calls.is_empty() || state.is_retired {
            return Poll::Ready(!state.calls.is_empty());
        }
        state.driver = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn has_new_runtime(&self) -> bool {
        lock(&self.state).new_runtime.is_some()
    }

    pub(super) fn take_new_runtime(&self) -> Option<Handle> {
        lock(&self.state).new_runtime.take()
    }

    /// The calls of the next pipeline, and their work for the server, counted in decisions.
    ///
    /// If it `is_first_of_two`, it gets half of the queue. If all left together, they would also come
    /// back together, and the server and this process would take turns at standing still.
    pub(super) fn next_pipeline(&self, is_first_of_two: bool) -> (Calls, usize) {
        let now = self.context.now();
        let mut state = lock(&self.state);
        let half = state.calls.len() / 2;
        let most =
            if is_first_of_two && half >= MIN_HALF_PIPELINE { half } else { state.calls.len() };
        let (count, log_work) = state.next_pipeline(most.min(MAX_PIPELINE));
        let mut calls: Calls = state.calls.drain(..count).collect();
        drop(state);
        calls.retain(|call| call.is_wanted(now));
        let work = calls.len() + log_work;
        (calls, work)
    }

    /// Moves the listening clock on, and turns away the requests that have queued for too long.
    pub(super) fn listen(&self, time: Nanos) {
        let mut state = lock(&self.state);
        state.listened += time;
        let cutoff = state.listened.saturating_sub(self.context.settings.patience());
        let oldest_request = state.calls.iter().find(|call| call.caller.is_some());
        if oldest_request.is_some_and(|oldest| oldest.queued_at < cutoff) {
            let late = state.remove(|call| call.caller.is_some() && call.queued_at < cutoff);
            drop(state);
            late.into_iter().for_each(|call| self.turn_away(call));
        }
    }

    pub(super) fn turn_away(&self, call: Box<Call>) {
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
        if state.failed_at.replace(self.context.now()).is_none() {
            drop(state);
            let store = self.context.settings.name;
            tracing::warn!(server = %self.server, %error, "{store} is out of reach: rules follow `on_store_error`");
        }
    }

    pub(super) fn note_refusal(&self) {
        lock(&self.state).reported_at = FOREVER;
    }

    /// Whether other instances may hold slots that the server has not heard of yet. One that refuses writes
    /// refuses their reports too, and may take writes again at any moment.
    pub(super) fn may_lack_slots(&self) -> bool {
        let fleet = &self.context.fleet;
        if fleet.instances() == 1 {
            return false;
        }
        let now = self.context.now();
        fleet.is_recovering(now) || now < lock(&self.state).reported_at
    }

    /// Fails what is queued, and all that comes until the server answers again. Refunds and settlements stay.
    pub(super) fn go_down(&self, error: &Error) {
        self.note_failure(error);
        let (now, mut state) = (self.context.now(), lock(&self.state));
        let began = state.outage.as_ref().map_or(now, |(_, began)| *began);
        state.outage = Some((error.clone(), began));
        let is_retired = state.is_retired;
        let failed = state.remove(|call| is_retired || call.kept_until <= Some(now));
        drop(state);
        failed.into_iter().for_each(|call| call.fail(Reply::Unreachable(error.clone())));
    }

    /// The server has answered, though perhaps with an error.
    pub(super) fn note_answer(&self, is_success: bool) {
        let (now, mut state) = (self.context.now(), lock(&self.state));
        if let Some((_, began)) = state.outage.take() {
            self.context.fleet.note_recovery(now.saturating_sub(began), now);
        }
        state.is_failing &= !is_success;
        if is_success && state.reported_at == FOREVER {
            state.reported_at = now + LONGEST_RECOVERY;
        }
        if is_success && state.failed_at.take_if(|at| now.saturating_sub(*at) >= CALM).is_some() {
            drop(state);
            tracing::info!(server = %self.server, "{} is back", self.context.settings.name);
        }
    }

    /// The driver ends once it has sent what is queued.
    pub(crate) fn retire(&self) {
        let mut state = lock(&self.state);
        state.is_retired = true;
        let driver = state.driver.take();
        drop(state);
        driver.into_iter().for_each(Waker::wake);
    }

    /// The driver has ended. A call that was routed here just before that must not wait for it.
    pub(super) fn close(&self) {
        let (error, mut state) = (Error::new("the server has left the store"), lock(&self.state));
        state.outage = Some((error.clone(), self.context.now()));
        let left = std::mem::take(&mut state.calls);
        drop(state);
        left.into_iter().for_each(|call| call.fail(Reply::Unreachable(error.clone())));
    }

    /// Retires the queue, and moves each of its calls to the queue that now has the call's key.
    pub(crate) fn hand_over(&self, queue_for: impl Fn(&KeyName<'_>) -> Arc<Self>) {
        if self.outage().is_some() {
            self.context.fleet.note_recovery(LONGEST_RECOVERY, self.context.now());
        }
        let calls = std::mem::take(&mut lock(&self.state).calls);
        self.retire();
        calls.into_iter().for_each(|call| queue_for(&call.first_key_name()).push(call));
    }

    pub(super) fn outage(&self) -> Option<Error> {
        lock(&self.state).outage.as_ref().map(|(error, _)| error.clone())
    }

    /// Whether a write that has failed is worth another try.
    pub(super) fn is_up(&self) -> bool {
        let (now, state) = (self.context.now(), lock(&self.state));
        let has_just_failed = state.is_failing
            && state.failed_at.is_some_and(|at| now.saturating_sub(at) < PAUSE_AFTER_FAILURE);
        state.outage.is_none() && !has_just_failed
    }

    /// Whether this is a good time for writes that can wait.
    pub(super) fn is_ready(&self) -> bool {
        self.is_up() && self.backlog() < SHORT_QUEUE
    }

    pub(crate) fn is_down(&self) -> bool {
        lock(&self.state).is_failing
    }

    pub(super) fn backlog(&self) -> usize {
        lock(&self.state).calls.len()
    }
}

impl State {
    /// How many calls go in it, and what their logs cost. Each key's log is read once.
    fn next_pipeline(&self, most: usize) -> (usize, usize) {
        let (mut keys, mut log_work) = (HashSet::default(), 0);
        for (count, call) in self.calls.iter().take(most).enumerate() {
            let logs = call.targets.iter().filter(|target| target.keyspace.log_work() > 0);
            let more: usize = logs
                .filter(|target| keys.insert(target.key_name()))
                .map(|target| target.keyspace.log_work())
                .sum();
            if more > 0 && log_work > 0 && log_work + more > MAX_LOG_WORK {
                return (count, log_work);
            }
            log_work += more;
        }
        (most, log_work)
    }

    fn remove(&mut self, is_removed: impl Fn(&Call) -> bool) -> VecDeque<Box<Call>> {
        let removed;
        (removed, self.calls) =
            std::mem::take(&mut self.calls).into_iter().partition(|call| is_removed(call));
        removed
    }
}
