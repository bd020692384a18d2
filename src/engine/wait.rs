//! A request held at a gate. It sleeps once, until its turn or until the store calls it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use tokio::sync::oneshot;

use super::rule::{ActiveRule, WaiterSlot};
use crate::algorithm::Algorithm;
use crate::clock::Moment;
use crate::store::check::{Reason, Until};
use crate::time::{MILLISECOND, Nanos};

/// A leaky bucket's waiter that wakes later than this would leave in a clump with those behind it.
const LATE: Nanos = 10 * MILLISECOND;

pub(crate) struct Wait {
    _seat: WaiterSlot,
    since: Nanos,
    alarm: Moment,
    kind: Kind,
}

enum Kind {
    Turn(Nanos),
    Signal { granted: oneshot::Receiver<()>, alarm_is_deadline: bool },
}

pub(crate) enum Waking {
    Go,
    MissedTurn,
    AskAgain,
    OutOfTime(Reason),
}

impl Wait {
    /// `None` if the engine has all the waiters it may.
    pub(crate) fn new(gate: &Arc<ActiveRule>, until: Until, max_wait: Nanos) -> Option<Self> {
        let (alarm, kind) = match until {
            Until::Turn(wait) => (wait, Kind::Turn(wait)),
            Until::Granted { signal, ask_again } => {
                let alarm = ask_again.map_or(max_wait, |ask_again| ask_again.min(max_wait));
                (alarm, Kind::Signal { granted: signal, alarm_is_deadline: alarm == max_wait })
            }
        };
        Some(Self {
            _seat: WaiterSlot::at(gate)?,
            since: gate.clock().now(),
            alarm: gate.clock().after(alarm),
            kind,
        })
    }

    pub(crate) fn turn(&self) -> Option<Nanos> {
        match self.kind {
            Kind::Turn(wait) => Some(wait),
            Kind::Signal { .. } => None,
        }
    }

    pub(crate) fn has_had_turn(&self) -> bool {
        self.turn().is_some() && self.alarm.passed().is_some()
    }

    /// Returns what to do next, and how long it waited.
    pub(crate) async fn wake(&mut self, gate: &ActiveRule) -> (Waking, Nanos) {
        let algorithm = &gate.settings.algorithm;
        let mut alarm = pin!(self.alarm.reached());
        let waking = poll_fn(|cx| match &mut self.kind {
            Kind::Turn(_) => alarm.as_mut().poll(cx).map(|()| {
                if algorithm.is_leaky() && self.alarm.passed() > Some(LATE) {
                    Waking::MissedTurn
                } else {
                    Waking::Go
                }
            }),
            Kind::Signal { granted, alarm_is_deadline } => match Pin::new(granted).poll(cx) {
                Poll::Ready(Ok(())) => Poll::Ready(Waking::Go),
                Poll::Ready(Err(_)) => Poll::Ready(Waking::AskAgain),
                Poll::Pending => alarm.as_mut().poll(cx).map(|()| match algorithm {
                    _ if !*alarm_is_deadline => Waking::AskAgain,
                    Algorithm::Shed(_) => Waking::OutOfTime(Reason::Shed),
                    _ => Waking::OutOfTime(Reason::OverLimit),
                }),
            },
        });
        (waking.await, gate.clock().now().saturating_sub(self.since))
    }
}
