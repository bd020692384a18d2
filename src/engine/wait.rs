//! A request that waits at a rule. It sleeps until its turn, or until the store wakes it.
//!
//! A wait holds a place in the engine's `WaitingRoom`, unless it is a paced body's. It can end in other ways than with its turn:
//!
//! | The waiter | Then |
//! |---|---|
//! | is dropped | Everything is refunded. A turn stays charged if it has come, or for as long as a later one is reserved. |
//! | wakes too late for a leaky bucket's pace | It asks for a new turn. |
//! | would wait over a minute longer because of holds | It reserves nothing, and asks again. |
//! | finds that its key has been blocked | It gives its turn back and asks again. |
//! | waits for a ban's end | It reserves nothing, and asks again each second. |
//! | loses its place to another key, or the layer is closed | It is refused. |

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::options::Environment;
use super::rule::ActiveRule;
use super::waiting_room::Place;
use crate::algorithm::Numbers;
use crate::clock::Moment;
use crate::reason::Reason;
use crate::store::{Check, Signal, Until};
use crate::time::{FOREVER, MILLISECOND, Nanos};

/// A paced waiter that wakes late would start too close to the next one. It may be late by 1/20 of the
/// interval between requests, and always by `TIMER_LATENESS`, which is common for timers.
const LATENESS_PER_INTERVAL: u64 = 20;
const TIMER_LATENESS: Nanos = 10 * MILLISECOND;

/// One request's wait at one rule. With a `place`, it counts against `max_waiters` until it is dropped.
pub(super) struct Wait {
    rule: Arc<ActiveRule>,
    place: Option<Place>,
    until: Until,
    since: Nanos,
    alarm: Moment,
    /// `check.max_wait` counts from when the alarm was last set.
    check: Check,
    max_lateness: Nanos,
}

/// Why a waiter woke.
pub(super) enum Wakeup {
    Granted,
    /// The waiter woke too late to keep the pace. Its turn stays charged, and it needs a new one.
    MissedTurn,
    /// The store has dropped the waiter's signal, or the time that it set for asking again has come.
    AskAgain,
    /// The waiter's `max_wait` is over, or the engine has been closed.
    Refused(Reason),
    /// A full queue or waiting room has given the waiter's place to another request.
    Displaced(Reason),
}

impl Wait {
    /// Fails if `needs_place` is set and the waiting room has no place for the request, or is closed.
    pub(super) fn new(
        rule: &Arc<ActiveRule>,
        until: Until,
        check: &Check,
        needs_place: bool,
    ) -> Result<Self, Reason> {
        let Environment { waiting_room, options, .. } = &*rule.environment;
        let max_per_key = matches!(until, Until::Retry(_)).then_some(rule.max_queue);
        let enter =
            || waiting_room.enter((rule.index, check.key), max_per_key, options.max_waiters);
        let place = needs_place.then(enter).transpose()?;
        rule.counters.waiting.fetch_add(1, Relaxed);
        let alarm = match until {
            Until::Turn(wait) | Until::Retry(wait) => wait,
            Until::Signalled { ask_again, .. } => ask_again.unwrap_or(FOREVER).min(check.max_wait),
        };
        let Numbers { count, period, .. } = check.plan.numbers;
        let lateness = (period / count.max(1) / LATENESS_PER_INTERVAL).max(TIMER_LATENESS);
        Ok(Self {
            rule: Arc::clone(rule),
            place,
            until,
            since: rule.clock().now(),
            alarm: rule.clock().after(alarm),
            check: *check,
            max_lateness: if rule.limit.is_paced { lateness } else { FOREVER },
        })
    }

    pub(super) fn turn(&self) -> Option<Nanos> {
        self.until.turn()
    }

    pub(super) fn has_had_turn(&self) -> bool {
        self.turn().is_some() && self.alarm.passed().is_some()
    }

    /// Sleeps until the wait ends. Returns why it ended, and how long it lasted.
    pub(super) async fn sleep(&mut self) -> (Wakeup, Nanos) {
        loop {
            let woken = self.sleep_until_alarm().await;
            let waited = self.rule.clock().now().saturating_sub(self.since);
            if let Some(wakeup) = woken.or_else(|| self.on_alarm()) {
                return (wakeup, waited);
            }
        }
    }

    /// `None` if the alarm came before any signal or eviction.
    async fn sleep_until_alarm(&mut self) -> Option<Wakeup> {
        let mut alarm = pin!(self.alarm.reached());
        poll_fn(|cx| {
            if let Until::Signalled { signal, .. } = &mut self.until
                && let Poll::Ready(signal) = Pin::new(signal).poll(cx)
            {
                return Poll::Ready(Some(match signal {
                    Ok(Signal::Go) => Wakeup::Granted,
                    Ok(Signal::Displaced) => Wakeup::Displaced(self.rule.limit.reason),
                    Err(_) => Wakeup::AskAgain,
                }));
            }
            if alarm.as_mut().poll(cx).is_ready() {
                return Poll::Ready(None);
            }
            let Some(place) = &mut self.place else { return Poll::Pending };
            Pin::new(&mut place.eviction).poll(cx).map(|reason| match reason {
                Ok(Reason::TooManyWaiters) => Some(Wakeup::Displaced(Reason::TooManyWaiters)),
                _ => Some(Wakeup::Refused(Reason::Closed)),
            })
        })
        .await
    }

    /// `None` if the wait goes on, with a new alarm.
    fn on_alarm(&mut self) -> Option<Wakeup> {
        let ask_again = match &mut self.until {
            Until::Turn(_) if self.alarm.passed() > Some(self.max_lateness) => {
                return Some(Wakeup::MissedTurn);
            }
            Until::Turn(_) => return Some(Wakeup::Granted),
            Until::Retry(_) => return Some(Wakeup::AskAgain),
            Until::Signalled { ask_again, .. } => ask_again,
        };
        let late = self.alarm.passed().unwrap_or(0);
        let Some(slept) = ask_again
            .map(|time| time.saturating_add(late))
            .filter(|slept| *slept < self.check.max_wait)
        else {
            return Some(Wakeup::Refused(self.rule.limit.reason));
        };
        // The block may have been extended or the gauge fed meanwhile, and then the waiter keeps its place.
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
        self.place.iter().for_each(|place| self.rule.environment.waiting_room.leave(place));
        self.rule.counters.waiting.fetch_sub(1, Relaxed);
    }
}
