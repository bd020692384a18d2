//! The queue of calls for one server, its deadline and its breaker.
//!
//! One batch is in flight at a time. A call that finds the lane idle leaves at once, and those that
//! come meanwhile leave together next, so batching needs no timer and grows with the load.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Context;
use std::time::Duration;

use tokio::runtime::{self, Handle};

use super::batch::Batch;
use super::call::{Call, Operation, Outbox};
use super::config::Address;
use super::connection::Connection;
use super::link::{Link, Servers};
use crate::algorithm::breaker::{Circuit, CircuitBreaker};
use crate::algorithm::interface::{Algorithm, Booking, CallResult, KeyState};
use crate::error::Error;
use crate::sync::lock;
use crate::time::{FOREVER, Nanos, SECOND};

/// With [`super::MAX_ROW`], this keeps a batch's keys within what Lua can unpack.
const MAX_BATCH: usize = 1024;
const UNSPLIT_BATCH: usize = 256;
const MAX_QUEUE: usize = 65_536;
const BREAKER: CircuitBreaker = CircuitBreaker {
    failure_share: 0.5,
    min_calls: 3,
    window: 60 * SECOND,
    open_for: SECOND,
    probes: 1,
    slow_call: None,
};

type Calls = Vec<Box<Call>>;

pub(super) struct Lane {
    pub address: Address,
    state: Mutex<State>,
}

struct State {
    queue: VecDeque<Box<Call>>,
    /// Absent while a task is driving the lane.
    connection: Option<Connection>,
    /// That task's runtime.
    driven_by: Option<runtime::Id>,
    circuit: Circuit,
    /// How long the last successful one took.
    round_trip: Nanos,
    /// The last failure and its time, until recovery has been logged.
    outage: Option<(Error, Nanos)>,
}

impl Lane {
    pub(super) fn new(address: Address) -> Arc<Self> {
        let state = State {
            queue: VecDeque::new(),
            connection: Some(Connection::default()),
            driven_by: None,
            circuit: Circuit::default(),
            round_trip: FOREVER,
            outage: None,
        };
        Arc::new(Self { address, state: Mutex::new(state) })
    }

    pub(super) fn is_down(&self) -> bool {
        lock(&self.state).circuit.is_open_breaker()
    }

    /// Returns the runtime that will send it, if it is sure to leave with the next batch.
    pub(super) fn carry(
        self: &Arc<Self>,
        link: &Arc<Link>,
        call: Box<Call>,
    ) -> Option<runtime::Id> {
        let mut state = lock(&self.state);
        if state.queue.len() >= MAX_QUEUE
            || BREAKER.turn(&state.circuit, call.made_at, 1) > call.made_at
        {
            let error = state.cause();
            drop(state);
            call.fail(&error);
            return None;
        }
        state.queue.push_back(call);
        let Some(connection) = state.connection.take() else {
            return state.driven_by.filter(|_| state.queue.len() <= UNSPLIT_BATCH);
        };
        let runtime = link.runtime();
        state.driven_by = runtime.as_ref().map(Handle::id);
        drop(state);
        let (lane, link) = (Arc::clone(self), Arc::clone(link));
        let driver = Driver { lane, link, connection: Some(connection), last_batch_size: 0 };
        let runtime = runtime?;
        runtime.spawn(driver.run());
        Some(runtime.id())
    }

    /// Logs an outage and its end once each, however many calls it touches.
    fn record(&self, link: &Arc<Link>, round: Booking, started: Nanos, result: Result<(), Error>) {
        let (now, server) = (link.clock.now(), &self.address);
        let mut state = lock(&self.state);
        let outcome = CallResult { failed: result.is_err(), known_at: now, latency: 0 };
        BREAKER.record(&mut state.circuit, round, outcome);
        BREAKER.refund(&mut state.circuit, now, round, 1);
        let Err(error) = result else {
            state.round_trip = now.saturating_sub(started);
            link.round_trips.record(state.round_trip);
            if state.outage.take_if(|(_, at)| now.saturating_sub(*at) >= BREAKER.open_for).is_some()
            {
                tracing::info!(%server, "Redis is back");
            }
            return;
        };
        link.errors.fetch_add(1, Relaxed);
        if state.outage.replace((error.clone(), now)).is_none() {
            tracing::warn!(%server, %error, "Redis is out of reach: rules follow `on_store_error`");
        }
        // These have used up most of their deadline already.
        let queued = std::mem::take(&mut state.queue);
        drop(state);
        queued.into_iter().for_each(|call| call.fail(&error));
        if let Servers::Cluster(cluster) = &link.servers {
            cluster.refresh(link);
        }
    }
}

impl State {
    /// Where round trips are cheap, a crowd of callers is split in two, so that the halves take turns at
    /// Redis and in this process. Those of the last batch count as on their way back.
    fn next_batch_size(&self, last: usize, deadline: Nanos) -> usize {
        let half = (self.queue.len() + last).div_ceil(2).max(UNSPLIT_BATCH);
        // Turns that are given back together must travel together.
        let splits = self.round_trip < deadline / 10
            && self.queue.get(half).is_some_and(|call| call.reply.is_some());
        if splits { half } else { self.queue.len() }.min(MAX_BATCH)
    }

    fn cause(&self) -> Error {
        self.outage.as_ref().map_or_else(
            || Error::new("too many calls are waiting for Redis"),
            |(error, _)| error.clone(),
        )
    }
}

/// The task that empties a lane, and ends when it has.
struct Driver {
    lane: Arc<Lane>,
    link: Arc<Link>,
    connection: Option<Connection>,
    last_batch_size: usize,
}

impl Driver {
    async fn run(mut self) {
        let (mut earlier, mut latest) = (Outbox::default(), Outbox::default());
        while let Some((calls, admitted)) = self.next_calls() {
            match admitted {
                Ok(round) => {
                    let mut sending = pin!(self.send(calls, round, &mut latest));
                    // A batch leaves before the last one's callers wake, so Redis works while they do.
                    let send_then_wake = |cx: &mut Context<'_>| {
                        let sent = sending.as_mut().poll(cx);
                        earlier.send();
                        sent
                    };
                    poll_fn(send_then_wake).await;
                }
                Err(error) => {
                    earlier.send();
                    calls.into_iter().for_each(|call| call.fail(&error));
                }
            }
            std::mem::swap(&mut earlier, &mut latest);
        }
        earlier.send();
    }

    fn next_calls(&mut self) -> Option<(Calls, Result<Booking, Error>)> {
        let mut state = lock(&self.lane.state);
        if state.queue.is_empty() {
            state.connection = self.connection.take();
            return None;
        }
        let count = state.next_batch_size(self.last_batch_size, self.link.config.deadline);
        self.last_batch_size = count;
        let now = self.link.clock.now();
        let admitted = if BREAKER.turn(&state.circuit, now, 1) > now {
            Err(state.cause())
        } else {
            Ok(BREAKER.take(&mut state.circuit, now, now, 1))
        };
        Some((state.queue.drain(..count).collect(), admitted))
    }

    async fn send(&mut self, mut calls: Calls, round: Booking, out: &mut Outbox) {
        let Self { lane, link, connection, .. } = self;
        calls.retain(|call| call.reply.as_ref().is_none_or(|reply| !reply.is_closed()));
        if calls.is_empty() {
            return BREAKER.refund(&mut lock(&lane.state).circuit, 0, round, 1);
        }
        let awaited = calls.iter().filter(|call| call.reply.is_some());
        let oldest = awaited.map(|call| call.made_at).min().unwrap_or_else(|| link.clock.now());
        newest_turn_first(&mut calls);
        let mut batches = match &link.servers {
            Servers::Cluster(_) => super::cluster::batch_by_key(calls),
            Servers::One(_) => {
                let mut batch = Batch::with_capacity(calls.len());
                calls.into_iter().for_each(|call| batch.add(call));
                vec![batch]
            }
        };
        let started = link.clock.now();
        let left = Duration::from_nanos(
            oldest.saturating_add(link.config.deadline).saturating_sub(started),
        );
        let connection = connection.get_or_insert_default();
        let result =
            tokio::time::timeout(left, connection.run(link, &lane.address, &mut batches, out))
                .await;
        let result = result.unwrap_or_else(|_| {
            Err(Error::new(format!(
                "no answer within {:?}",
                Duration::from_nanos(link.config.deadline)
            )))
        });
        // Before the callers hear of it, so that their next calls meet the breaker as it now is.
        lane.record(link, round, started, result.clone());
        if let Err(error) = result {
            // The next connection is looked up anew, which is how a new master is found.
            connection.close();
            batches.into_iter().flat_map(Batch::into_calls).for_each(|call| call.fail(&error));
        }
    }
}

/// Only the newest turn can go back, so turns given back together unwind from the tail.
fn newest_turn_first(calls: &mut [Box<Call>]) {
    let turn = |call: &Call| match call.operation {
        Operation::GiveBack(receipt) => Some(receipt.booking.turn),
        _ => None,
    };
    for run in calls
        .chunk_by_mut(|a, b| turn(a).is_some() && turn(b).is_some())
        .filter(|run| run.len() > 1)
    {
        run.sort_by_key(|call| std::cmp::Reverse(turn(call)));
    }
}

impl Drop for Driver {
    /// Its runtime has shut down, and the connection with it. The next call starts afresh.
    fn drop(&mut self) {
        if self.connection.is_some() {
            let mut state = lock(&self.lane.state);
            state.connection = Some(Connection::default());
            let _unanswered = std::mem::take(&mut state.queue);
            drop(state);
        }
    }
}
