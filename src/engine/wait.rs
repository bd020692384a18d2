//! A request that waits at a rule. It sleeps once, until its turn or until the store wakes it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::options::Environment;
use super::rule::ActiveRule;
use crate::algorithm::Properties;
use crate::clock::Moment;
use crate::reason::Reason;
use crate::store::Until;
use crate::time::{FOREVER, MILLISECOND, Nanos};

/// A paced waiter that wakes later than this would leave in a clump with those behind it.
const MAX_LATENESS: Nanos = 10 * MILLISECOND;

/// It counts against the engine's `max_waiters` until it is dropped.
pub(super) struct Wait {
    rule: Arc<ActiveRule>,
    until: Until,
    since: Nanos,
    alarm: Moment,
    /// Whether the alarm is set for the end of the request's `max_wait`.
    alarm_is_deadline: bool,
}

/// Why a waiter woke.
pub(super) enum Wakeup {
    Granted,
    /// It woke too late to keep the pace. Its turn stays charged, and it needs a new one.
    MissedTurn,
    /// The store has lost its place, or wants to decide again.
    AskAgain,
    /// Its `max_wait` is over, or the engine has been closed.
    Refused(Reason),
}

impl Wait {
    /// `None` if the engine has all the waiters that it may.
    pub(super) fn new(rule: &Arc<ActiveRule>, until: Until, max_wait: Nanos) -> Option<Self> {
        let Environment { waiters, options, .. } = &*rule.environment;
        let add_one = |waiters| (waiters < options.max_waiters).then_some(waiters + 1);
        waiters.fetch_update(Relaxed, Relaxed, add_one).ok()?;
        rule.counters.waiting.fetch_add(1, Relaxed);
        let alarm = match until {
            Until::Turn(wait) => wait,
            Until::Granted { ask_again, .. } => ask_again.unwrap_or(FOREVER).min(max_wait),
        };
        Some(Self {
            rule: Arc::clone(rule),
            until,
            since: rule.clock().now(),
            alarm: rule.clock().after(alarm),
            alarm_is_deadline: alarm == max_wait,
        })
    }

    pub(super) fn turn(&self) -> Option<Nanos> {
        self.until.turn()
    }

    pub(super) fn has_had_turn(&self) -> bool {
        self.turn().is_some() && self.alarm.passed().is_some()
    }

    /// Also returns how long it has waited.
    pub(super) async fn sleep(&mut self) -> (Wakeup, Nanos) {
        let mut alarm = pin!(self.alarm.reached());
        let mut shutdown = pin!(self.rule.environment.shutdown.acquire());
        let wakeup = poll_fn(|cx| {
            if let Until::Granted { signal, .. } = &mut self.until
                && let Poll::Ready(signal) = Pin::new(signal).poll(cx)
            {
                return Poll::Ready(signal.map_or(Wakeup::AskAgain, |()| Wakeup::Granted));
            }
            if alarm.as_mut().poll(cx).is_pending() {
                return shutdown.as_mut().poll(cx).map(|_| Wakeup::Refused(Reason::Closed));
            }
            let Properties { is_paced, reason, .. } = self.rule.properties;
            Poll::Ready(match self.until {
                Until::Turn(_) if is_paced && self.alarm.passed() > Some(MAX_LATENESS) => {
                    Wakeup::MissedTurn
                }
                Until::Turn(_) => Wakeup::Granted,
                Until::Granted { .. } if self.alarm_is_deadline => Wakeup::Refused(reason),
                Until::Granted { .. } => Wakeup::AskAgain,
            })
        })
        .await;
        (wakeup, self.rule.clock().now().saturating_sub(self.since))
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.rule.environment.waiters.fetch_sub(1, Relaxed);
        self.rule.counters.waiting.fetch_sub(1, Relaxed);
    }
}
