//! Serving a node's queue over one connection.
//!
//! A call that finds the connection free leaves at once, and calls that come together leave together,
//! so batching needs no timer and grows with the load. Several flights may be out at a time.
//!
//! The deadline is counted in ticks, and a tick that comes late still counts as one. So it measures
//! how long the server was silent while this process was listening.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use redis::{Pipeline, Value};
use tokio::time::{Instant, Sleep, sleep};

use super::call::Calls;
use super::flight::{Flight, Router};
use super::node::Node;
use super::transport::connection::{BoxFuture, Connection, MAX_PIPELINES};
use crate::error::Error;
use crate::time::{MILLISECOND, Nanos};

/// In decisions. Redis may run all that it has read before it answers any of it.
const MAX_WORK_IN_FLIGHT: usize = 2048;
/// Well below the time after which balancers drop an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(5);
/// After an error the connection is replaced, in case the name now leads to another server. But it
/// is first kept for this long, so that a lasting error causes no storm of connections.
const SHORTEST_LIFE: Duration = Duration::from_millis(500);

pub(super) struct Session {
    node: Arc<Node>,
    router: Option<Weak<dyn Router>>,
    connection: Connection,
    /// Ends if another server takes this one's place. `None` once the connection is to be closed,
    /// which happens as soon as nothing is in flight.
    superseded: Option<BoxFuture<()>>,
    flights: VecDeque<Flight>,
    loaded_scripts: u128,
    refused_debts: Calls,
    opened_at: Instant,
    has_answered: bool,
    has_failed: bool,
    has_gathered: bool,
    /// The next tick, or while the connection is idle the next keepalive.
    timer: Pin<Box<Sleep>>,
    is_ticking: bool,
    silence: Nanos,
}

impl Session {
    pub(super) fn new(
        node: Arc<Node>,
        router: Option<Weak<dyn Router>>,
        connection: Connection,
        superseded: BoxFuture<()>,
    ) -> Self {
        let mut session = Self {
            node,
            router,
            connection,
            superseded: Some(superseded),
            flights: VecDeque::new(),
            loaded_scripts: 0,
            refused_debts: Calls::new(),
            opened_at: Instant::now(),
            has_answered: false,
            has_failed: false,
            has_gathered: false,
            timer: Box::pin(sleep(KEEPALIVE)),
            is_ticking: false,
            silence: 0,
        };
        if session.node.is_in_outage() {
            session.send(Flight::ping(&session.node.context));
        }
        session
    }

    /// Ready when the connection has ended, with an error if the server is to count as down.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self
            .superseded
            .as_mut()
            .is_some_and(|superseded| superseded.as_mut().poll(cx).is_ready())
        {
            self.superseded = None;
        }
        loop {
            while let Poll::Ready(replies) = self.connection.poll_replies(cx) {
                match replies {
                    Ok(replies) => self.land(replies),
                    Err(error) => return Poll::Ready(self.lose(error)),
                }
            }
            while self.timer.as_mut().poll(cx).is_ready() {
                if let Some(end) = self.tick() {
                    return Poll::Ready(end);
                }
            }
            if self.flights.is_empty() && self.superseded.is_none() {
                return Poll::Ready(Ok(()));
            }
            if !self.has_room() {
                return Poll::Pending;
            }
            match self.node.poll_calls(cx) {
                Poll::Pending => return Poll::Pending,
                Poll::Ready(false) => self.superseded = None,
                // Tasks that are ready to run get their turn first, and their calls join this flight.
                Poll::Ready(true) if !self.has_gathered => {
                    self.has_gathered = true;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Poll::Ready(true) => {
                    self.has_gathered = false;
                    self.send_queued();
                }
            }
        }
    }

    fn has_room(&self) -> bool {
        self.superseded.is_some()
            && self.flights.len() < MAX_PIPELINES
            && self.flights.iter().map(|flight| flight.work).sum::<usize>() < MAX_WORK_IN_FLIGHT
            && !self.node.is_in_outage()
    }

    fn send_queued(&mut self) {
        let (calls, work) = self.node.next_flight(self.flights.is_empty());
        if !calls.is_empty() {
            let (flight, pipeline) =
                Flight::new(calls, work, &self.node.context, &mut self.loaded_scripts);
            if !pipeline.is_empty() {
                self.send((flight, pipeline));
            }
        }
    }

    fn send(&mut self, (flight, pipeline): (Flight, Pipeline)) {
        self.connection.send(pipeline);
        self.flights.push_back(flight);
        if !self.is_ticking {
            self.set_timer(true);
        }
    }

    fn land(&mut self, replies: Vec<Value>) {
        let Some(flight) = self.flights.pop_front() else { return };
        let Node { address, context, .. } = &*self.node;
        let (is_ping, took) =
            (flight.is_ping(), context.clock.now().saturating_sub(flight.sent_at));
        (self.silence, self.has_answered) = (0, true);
        // Before the callers wake, so that they find the node and its figures as they now are.
        let is_success = !replies.iter().any(|reply| matches!(reply, Value::ServerError(_)));
        self.node.note_answer(is_success);
        if is_success && !is_ping {
            context.round_trips.record(took);
        }
        let landing = flight.land(replies, context, address, self.router.as_ref());
        self.node.put_back(landing.follow_ups);
        self.refused_debts.extend(landing.refused_debts);
        if let Some(error) = landing.failure {
            self.node.note_failure(&error);
            self.has_failed = true;
            self.refresh_cluster();
        }
    }

    /// Returns the session's end, if it has come.
    fn tick(&mut self) -> Option<Result<(), Error>> {
        if !self.is_ticking {
            self.send(Flight::ping(&self.node.context));
            return None;
        }
        if self.has_failed && self.opened_at.elapsed() >= SHORTEST_LIFE {
            self.superseded = None;
        }
        self.set_timer(self.has_failed || !self.flights.is_empty());
        if self.flights.is_empty() {
            return None;
        }
        let (tick, node) = (self.tick_length(), Arc::clone(&self.node));
        node.listen(tick);
        self.silence += tick;
        // The first tick may have begun before the silence did.
        let (silence, config) = (self.silence - tick, &node.context.config);
        if silence < config.deadline {
            return None;
        }
        let error =
            Error::new(format!("no answer within {:?}", Duration::from_nanos(config.deadline)));
        // An answer that comes late tells what is to be undone, so the connection is kept for a while.
        if silence >= config.patience()
            || self.superseded.is_none()
            || self.flights.iter().all(Flight::is_ping)
        {
            return Some(self.lose(error));
        }
        if !node.is_in_outage() {
            node.go_down(&error);
            self.flights.iter_mut().for_each(|flight| flight.time_out(&error));
            self.refresh_cluster();
        }
        None
    }

    fn tick_length(&self) -> Nanos {
        (self.node.context.config.deadline / 8).clamp(MILLISECOND, 25 * MILLISECOND)
    }

    fn set_timer(&mut self, is_ticking: bool) {
        self.is_ticking = is_ticking;
        let delay = if is_ticking { Duration::from_nanos(self.tick_length()) } else { KEEPALIVE };
        self.timer.as_mut().reset(Instant::now() + delay);
    }

    /// Servers close idle connections, and that is no failure. One that breaks in use is, but the
    /// server counts as down only if it has never answered over it.
    fn lose(&mut self, error: Error) -> Result<(), Error> {
        if !self.has_answered {
            // Before the callers hear of it, so that their next calls fail at once.
            self.node.go_down(&error);
        } else if !self.flights.iter().all(Flight::is_ping) {
            self.node.note_failure(&error);
        }
        self.abandon_flights(&error);
        if self.has_answered { Ok(()) } else { Err(error) }
    }

    fn abandon_flights(&mut self, error: &Error) {
        self.flights.drain(..).for_each(|flight| flight.lose(error, &mut self.refused_debts));
    }

    fn refresh_cluster(&self) {
        self.router.iter().filter_map(Weak::upgrade).for_each(|router| router.refresh());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.abandon_flights(&Error::new(
            "the runtime that had the connection to Redis has shut down",
        ));
        self.node.put_back(std::mem::take(&mut self.refused_debts));
    }
}
