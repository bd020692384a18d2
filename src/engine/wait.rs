//! A request that waits at a rule. It sleeps once, until its turn or until the store wakes it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::options::Environment;
use super::rule::ActiveRule;
use crate::algorithm::Numbers;
use crate::clock::Moment;
use crate::reason::Reason;
use crate::store::{Check, Until};
use crate::time::{FOREVER, MILLISECOND, Nanos};

/// A paced waiter that wakes late would leave too close to the one behind it. It may be late by
/// this share of the interval between requests, and always by as much as timers commonly are.
const LATENESS_PER_INTERVAL: u64 = 20;
const TIMER_LATENESS: Nanos = 10 * MILLISECOND;

/// It counts against the engine's `max_waiters` until it is dropped.
pub(super) struct Wait {
    rule: Arc<ActiveRule>,
    until: Until,
    since: Nanos,
    alarm: Moment,
    /// Its `max_wait` counts from when the alarm was set.
    check: Check,
    max_lateness: Nanos,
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
    pub(super) fn new(rule: &Arc<ActiveRule>, until: Until, check: &Check) -> Option<Self> {
        let Environment { waiters, options, .. } = &*rule.environment;
        let add_one = |waiters| (waiters < options.max_waiters).then_some(waiters + 1);
        waiters.fetch_update(Relaxed, Relaxed, add_one).ok()?;
        rule.counters.waiting.fetch_add(1, Relaxed);
        let alarm = match until {
            Until::Turn(wait) => wait,
            Until::Granted { ask_again, .. } => ask_again.unwrap_or(FOREVER).min(check.max_wait),
        };
        let Numbers { count, period, .. } = rule.settings.plans.numbers(check.plan);
        let lateness = (period / count.max(1) / LATENESS_PER_INTERVAL).max(TIMER_LATENESS);
        Some(Self {
            rule: Arc::clone(rule),
            until,
            since: rule.clock().now(),
            alarm: rule.clock().after(alarm),
            check: *check,
            max_lateness: if rule.properties.is_paced { lateness } else { FOREVER },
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
        loop {
            let woken = self.sleep_until_alarm().await;
            let waited = self.rule.clock().now().saturating_sub(self.since);
            if let Some(wakeup) = woken.or_else(|| self.on_alarm()) {
                return (wakeup, waited);
            }
        }
    }

    /// `None` if nothing woke it before the alarm.
    async fn sleep_until_alarm(&mut self) -> Option<Wakeup> {
        let mut alarm = pin!(self.alarm.reached());
        let mut shutdown = pin!(self.rule.environment.shutdown.acquire());
        poll_fn(|cx| {
            if let Until::Granted { signal, .. } = &mut self.until
                && let Poll::Ready(signal) = Pin::new(signal).poll(cx)
            {
                return Poll::Ready(Some(signal.map_or(Wakeup::AskAgain, |()| Wakeup::Granted)));
            }
            if alarm.as_mut().poll(cx).is_ready() {
                return Poll::Ready(None);
            }
            shutdown.as_mut().poll(cx).map(|_| Some(Wakeup::Refused(Reason::Closed)))
        })
        .await
    }

    /// `None` if it has set the alarm again.
    fn on_alarm(&mut self) -> Option<Wakeup> {
        let Until::Granted { ask_again, .. } = &mut self.until else {
            let is_late = self.alarm.passed() > Some(self.max_lateness);
            return Some(if is_late { Wakeup::MissedTurn } else { Wakeup::Granted });
        };
        let Some(slept) = ask_again.filter(|slept| *slept < self.check.max_wait) else {
            return Some(Wakeup::Refused(self.rule.properties.reason));
        };
        // The reason to wait may have been renewed meanwhile, and then the waiter keeps its place.
        let Some(more) = self.rule.store.keeps_waiter_for(&self.check) else {
            return Some(Wakeup::AskAgain);
        };
        self.check.max_wait -= slept;
        *ask_again = Some(more);
        self.alarm = self.rule.clock().after(more.min(self.check.max_wait));
        None
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.rule.environment.waiters.fetch_sub(1, Relaxed);
        self.rule.counters.waiting.fetch_sub(1, Relaxed);
    }
}
