//! Serving a queue over one connection.
//!
//! A call that finds the connection free leaves at once, and calls that come together leave together,
//! so batching needs no timer and grows with the load. Several pipelines may be in flight at a time.
//!
//! The deadline is counted in ticks, and a tick that comes late still counts as one. So it measures
//! how long the server was silent while this process was listening.

use std::collections::VecDeque;
use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::backend::{Connection, MAX_PIPELINES, Outcome, Server};
use super::call::Calls;
use super::pipeline::{Pipeline, Resend};
use super::queue::Queue;
use crate::error::Error;
use crate::time::{MILLISECOND, Nanos};

/// In decisions. A server may run all that it has read before it answers any of it.
const MAX_WORK_IN_FLIGHT: usize = 2048;
/// Well below the time after which balancers drop an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(5);
/// After an error the connection is replaced, in case the name now leads to another server. But it
/// is first kept for this long, so that a lasting error causes no storm of connections.
const SHORTEST_LIFE: Duration = Duration::from_millis(500);

pub(super) struct Session {
    queue: Arc<Queue>,
    server: Arc<dyn Server>,
    connection: Box<dyn Connection>,
    /// The connection takes no more calls, and is closed as soon as nothing is in flight.
    is_closing: bool,
    pipelines: VecDeque<Pipeline>,
    resend: Resend,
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
        queue: Arc<Queue>,
        server: Arc<dyn Server>,
        connection: Box<dyn Connection>,
    ) -> Self {
        let mut session = Self {
            queue,
            server,
            connection,
            is_closing: false,
            pipelines: VecDeque::new(),
            resend: Resend::default(),
            opened_at: Instant::now(),
            has_answered: false,
            has_failed: false,
            has_gathered: false,
            timer: Box::pin(sleep(KEEPALIVE)),
            is_ticking: false,
            silence: 0,
        };
        if session.queue.outage().is_some() {
            session.send(Calls::new(), 0);
        }
        session
    }

    /// Ready when the connection has ended, with an error if the server is to count as down.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        // With nothing in flight there is nothing to read, so the other tasks may as well go first.
        if self.pipelines.is_empty()
            && !self.has_gathered
            && self.queue.poll_calls(cx) == Poll::Ready(true)
        {
            return self.gather(cx);
        }
        self.is_closing = self.is_closing || self.connection.poll_superseded(cx).is_ready();
        loop {
            while let Poll::Ready(outcomes) = self.connection.poll_outcomes(cx) {
                match outcomes {
                    Ok(outcomes) => self.finish_oldest(outcomes)?,
                    Err(error) => return Poll::Ready(self.lose(error)),
                }
                if self.pipelines.is_empty() {
                    break;
                }
            }
            while self.timer.as_mut().poll(cx).is_ready() {
                if let Some(end) = self.tick() {
                    return Poll::Ready(end);
                }
            }
            if self.pipelines.is_empty() && self.is_closing {
                return Poll::Ready(Ok(()));
            }
            if !self.has_room() {
                return Poll::Pending;
            }
            match self.queue.poll_calls(cx) {
                Poll::Pending => return Poll::Pending,
                Poll::Ready(false) => self.is_closing = true,
                Poll::Ready(true) if !self.has_gathered => return self.gather(cx),
                Poll::Ready(true) if self.queue.has_new_runtime() => self.is_closing = true,
                Poll::Ready(true) => {
                    self.has_gathered = false;
                    let is_first_of_two = self.pipelines.is_empty() && self.max_pipelines() > 1;
                    let (calls, work) = self.queue.next_pipeline(is_first_of_two);
                    if !calls.is_empty() {
                        self.send(calls, work);
                    }
                }
            }
        }
    }

    /// Gives the tasks that are ready to run their turn, so that their calls join the next pipeline.
    fn gather<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.has_gathered = true;
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn max_pipelines(&self) -> usize {
        if self.queue.context.settings.holds_locks { 1 } else { MAX_PIPELINES }
    }

    fn has_room(&self) -> bool {
        !self.is_closing
            && self.pipelines.len() < self.max_pipelines()
            && self.pipelines.iter().map(|it| it.work).sum::<usize>() < MAX_WORK_IN_FLIGHT
            && self.queue.outage().is_none()
    }

    /// With no calls it sends a ping.
    fn send(&mut self, calls: Calls, work: usize) {
        let pipeline = Pipeline::new(calls, work, &self.queue, &mut *self.connection);
        self.connection.send();
        self.pipelines.push_back(pipeline);
        if !self.is_ticking {
            self.set_timer(true);
        }
    }

    /// An error if the server is down.
    fn finish_oldest(&mut self, outcomes: Vec<Outcome>) -> Result<(), Error> {
        let Some(pipeline) = self.pipelines.pop_front() else { return Ok(()) };
        if let [.., Outcome::Down(error)] = &outcomes[..] {
            let error = error.clone();
            self.queue.go_down(&error);
            pipeline.finish(outcomes, &mut self.resend);
            return Err(error);
        }
        let context = &self.queue.context;
        (self.silence, self.has_answered) = (0, true);
        // Before the callers wake, so that they find the queue and its figures as they now are.
        let is_success = is_success(&outcomes, context.has_joined.load(Relaxed));
        self.queue.note_answer(is_success);
        if is_success && pipeline.is_timed {
            context.round_trips.record(context.now().saturating_sub(pipeline.sent_at));
        }
        let failure = pipeline.finish(outcomes, &mut self.resend);
        self.queue.put_back(take(&mut self.resend.now));
        if let Some(error) = failure {
            self.queue.note_failure(&error);
            self.queue.note_refusal();
            self.has_failed = true;
            self.server.note_failure();
        }
        Ok(())
    }

    /// Returns the session's end, if it has come.
    fn tick(&mut self) -> Option<Result<(), Error>> {
        if !self.is_ticking {
            self.send(Calls::new(), 0);
            return None;
        }
        self.is_closing |= self.has_failed && self.opened_at.elapsed() >= SHORTEST_LIFE;
        self.retry_postponed();
        self.set_timer(self.has_failed || !self.pipelines.is_empty());
        if self.pipelines.is_empty() {
            return None;
        }
        let (tick, queue) = (self.tick_length(), Arc::clone(&self.queue));
        queue.listen(tick);
        self.silence += tick;
        // The first tick may have begun before the silence did.
        let (silence, settings) = (self.silence - tick, &queue.context.settings);
        if silence < settings.deadline {
            return None;
        }
        let error =
            Error::new(format!("no answer within {:?}", Duration::from_nanos(settings.deadline)));
        // An answer that comes late tells what is to be undone, so the connection is kept for a while.
        if silence >= settings.patience()
            || self.is_closing
            || self.pipelines.iter().all(Pipeline::is_ping)
        {
            return Some(self.lose(error));
        }
        if queue.outage().is_none() {
            queue.go_down(&error);
            self.pipelines.iter_mut().for_each(|pipeline| pipeline.time_out(&error));
            self.server.note_failure();
        }
        None
    }

    /// Queues the calls that the server could not run a moment ago. That is no outage, so a request
    /// that has tried for too long is turned away, and never gets a local count.
    fn retry_postponed(&mut self) {
        let (tick, patience) = (self.tick_length(), self.queue.context.settings.patience());
        for mut call in take(&mut self.resend.later) {
            call.postponed_for += tick;
            if call.caller.is_some() && call.postponed_for > patience {
                self.queue.turn_away(call);
            } else {
                self.queue.push(call);
            }
        }
    }

    fn tick_length(&self) -> Nanos {
        (self.queue.context.settings.deadline / 8).clamp(MILLISECOND, 25 * MILLISECOND)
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
            self.queue.go_down(&error);
        } else if !self.pipelines.iter().all(Pipeline::is_ping) {
            self.queue.note_failure(&error);
        }
        self.abandon_pipelines(&error);
        if self.has_answered { Ok(()) } else { Err(error) }
    }

    fn abandon_pipelines(&mut self, error: &Error) {
        let repairs = &mut self.resend.on_next_connection;
        self.pipelines.drain(..).for_each(|pipeline| pipeline.lose(error, repairs));
    }
}

/// A server that refuses writes still answers queries. So where a heartbeat will tell, those alone end no failure.
fn is_success(outcomes: &[Outcome], has_heartbeat: bool) -> bool {
    let is_only_queries = matches!(outcomes, [Outcome::Answered(_), ..]);
    outcomes.iter().all(|outcome| matches!(outcome, Outcome::Ran(_) | Outcome::Answered(_)))
        && !(is_only_queries && has_heartbeat)
}

impl Drop for Session {
    fn drop(&mut self) {
        self.abandon_pipelines(&Error::new("the runtime that had the connection has shut down"));
        self.queue.put_back(take(&mut self.resend.later));
        self.queue.put_back(take(&mut self.resend.on_next_connection));
    }
}
