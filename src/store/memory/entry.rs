//! A key's state where one word is not enough.

use super::queue::Queue;
use super::slots::Slots;
use super::table::Slot;
use crate::algorithm::breaker::Circuit;
use crate::algorithm::bucket::BucketMeter;
use crate::algorithm::{Algorithm, Level, Meter};
use crate::store::check::{Check, Decision, Ending, Reason, Receipt, Status, UNKNOWN_WAIT, Until};
use crate::time::{FOREVER, Nanos, scale_up};

/// One call's view of the world.
pub(super) struct Visit {
    pub now: Nanos,
    pub algorithm: Algorithm,
    /// Higher than that of any earlier visit to this key.
    pub id: u64,
}

pub(super) enum Entry {
    Metered(Box<dyn Meter>, Queue),
    Slots(Box<Slots>),
    Breaker(Box<Circuit>),
}

impl Entry {
    /// For a key that has no entry: it is a plain bucket's word in `slot`, or has never been seen.
    pub(super) fn of(slot: Option<Slot>, own: &Algorithm, visit: &Visit, made_at: Nanos) -> Self {
        let meter: Option<Box<dyn Meter>> = match (slot, *own) {
            (Some(slot), Algorithm::Bucket(bucket)) => {
                Some(Box::new(BucketMeter { bucket, full_at: slot.word() }))
            }
            _ => visit.algorithm.new_meter(made_at),
        };
        match (meter, visit.algorithm) {
            (Some(meter), _) => Self::Metered(meter, Queue::default()),
            (None, Algorithm::Concurrency(limit)) => Self::Slots(Box::new(Slots::new(limit))),
            (None, _) => Self::Breaker(Box::default()),
        }
    }

    /// The word that says it all, for a bucket with the rule's own numbers and no waiters.
    pub(super) fn as_word(&self, own: &Algorithm) -> Option<u64> {
        match self {
            Self::Metered(meter, queue) if queue.last_turn().is_none() => {
                meter.as_word().filter(|_| meter.algorithm() == *own)
            }
            _ => None,
        }
    }

    pub(super) fn take(&mut self, visit: &Visit, check: &Check, max_queue: usize) -> Decision {
        let Visit { now, algorithm, id } = *visit;
        self.convert(now, |_| Some(algorithm));
        match (self, algorithm) {
            (Self::Metered(meter, queue), _) => {
                let status = status(&**meter, queue, now, check, max_queue);
                if status.refusal.is_some() {
                    return Decision::Refuse(status);
                }
                let turn = now.saturating_add(status.wait);
                let charge = meter.take(now, turn, check.cost);
                if status.wait == 0 {
                    return Decision::Pass(Receipt::new(charge, 0), meter.level(now));
                }
                queue.join(id, charge, check.cost);
                Decision::Wait(
                    Receipt::new(charge, id),
                    meter.level(turn),
                    Until::Turn(status.wait),
                )
            }
            (Self::Slots(slots), _) => slots.take(id, check, max_queue),
            (Self::Breaker(circuit), Algorithm::Breaker(limits)) => {
                match circuit.admit(&limits, now) {
                    Ok(round) => Decision::Pass(Receipt::numbered(round), Level::default()),
                    Err(left) => Decision::Refuse(breaker_open(left)),
                }
            }
            (Self::Breaker(_), _) => Decision::Pass(Receipt::default(), Level::default()),
        }
    }

    pub(super) fn peek(&mut self, visit: &Visit, check: &Check, max_queue: usize) -> Status {
        let Visit { now, algorithm, .. } = *visit;
        match (self, algorithm) {
            (Self::Metered(meter, queue), _) if meter.algorithm() == algorithm => {
                status(&**meter, queue, now, check, max_queue)
            }
            (Self::Metered(meter, queue), _) => {
                let mut converted = meter.duplicate();
                converted.convert(now, &algorithm);
                status(&*converted, queue, now, check, max_queue)
            }
            (Self::Slots(slots), _) => slots.status(algorithm.capacity(), check, max_queue),
            (Self::Breaker(circuit), Algorithm::Breaker(limits)) => circuit
                .blocked_for(&limits, now)
                .map_or(Status::clear(Level::default()), breaker_open),
            (Self::Breaker(_), _) => Status::clear(Level::default()),
        }
    }

    pub(super) fn end(&mut self, visit: &Visit, cost: u64, receipt: Receipt, ending: Ending) {
        let now = visit.now;
        match (self, ending, visit.algorithm) {
            (Self::Metered(meter, _), Ending::Settle(actual), _) if actual > cost => {
                meter.take(now, now, actual - cost);
            }
            (Self::Metered(meter, queue), Ending::Settle(actual), _) => {
                let surplus = (cost - actual).min(queue.room_for_surplus(&**meter, now));
                meter.refund(now, receipt.charge, surplus);
            }
            (Self::Metered(meter, queue), ..) => queue.give_back(&mut **meter, now, receipt, cost),
            (Self::Slots(slots), ..) => slots.release(receipt.id, cost),
            (
                Self::Breaker(circuit),
                Ending::Result { failed, took },
                Algorithm::Breaker(limits),
            ) => {
                let is_slow = limits.slow_call.is_some_and(|slow| took > slow);
                circuit.record(&limits, now, receipt.id, failed || is_slow);
            }
            (Self::Breaker(circuit), ..) => circuit.cancel(receipt.id),
        }
    }

    /// Waiters keep their turns, and requests in progress their slots.
    pub(super) fn reset(&mut self) {
        match self {
            Self::Metered(meter, queue) => {
                queue.write_off();
                if let Some(full) = meter.algorithm().new_meter(0) {
                    *meter = full;
                }
            }
            Self::Slots(_) => {}
            Self::Breaker(circuit) => **circuit = Circuit::default(),
        }
    }

    pub(super) fn convert(
        &mut self,
        now: Nanos,
        successor: impl Fn(&Algorithm) -> Option<Algorithm>,
    ) {
        let successor = |from: Algorithm| successor(&from).filter(|to| *to != from);
        match self {
            Self::Metered(meter, _) => {
                successor(meter.algorithm()).map_or((), |to| meter.convert(now, &to))
            }
            Self::Slots(slots) => successor(Algorithm::Concurrency(slots.limit()))
                .map_or((), |to| slots.set_limit(to.capacity())),
            Self::Breaker(_) => {}
        }
    }

    pub(super) fn recovers_at(&self, now: Nanos, own: &Algorithm) -> Nanos {
        match (self, own) {
            (Self::Metered(meter, queue), _) => {
                meter.recovers_at().max(queue.last_turn().unwrap_or(now))
            }
            (Self::Breaker(circuit), Algorithm::Breaker(limits)) => circuit.recovers_at(limits),
            _ if self.is_in_use(now) => FOREVER,
            _ => now,
        }
    }

    /// Whether it has waiters or slots, and so must not be forgotten.
    pub(super) fn is_in_use(&self, now: Nanos) -> bool {
        match self {
            Self::Metered(_, queue) => queue.last_turn().is_some_and(|turn| turn > now),
            Self::Slots(slots) => !slots.is_idle(),
            Self::Breaker(_) => false,
        }
    }

    /// How much would be lost by forgetting it, in thousandths, where its time to recover does not
    /// tell: a window with one request lasts as long as a full one.
    pub(super) fn weight(&self, now: Nanos) -> u64 {
        match self {
            Self::Metered(meter, _) => match meter.algorithm() {
                Algorithm::Window(window) => {
                    scale_up(window.count - meter.level(now).remaining, 1000, window.count)
                }
                _ => 0,
            },
            _ => 1000 * u64::from(self.is_open_breaker()),
        }
    }

    pub(super) fn is_open_breaker(&self) -> bool {
        matches!(self, Self::Breaker(circuit) if !circuit.is_closed())
    }
}

fn status(
    meter: &dyn Meter,
    queue: &mut Queue,
    now: Nanos,
    check: &Check,
    max_queue: usize,
) -> Status {
    queue.let_go(now);
    // Nobody overtakes a waiter, even if a refund has made room.
    let wait = meter.turn(now, check.cost).max(queue.last_turn().unwrap_or(now)) - now;
    Status::of(
        wait,
        wait <= check.max_wait && queue.has_room(max_queue),
        Reason::OverLimit,
        meter.level(now),
    )
}

fn breaker_open(left: Nanos) -> Status {
    Status::refused(Reason::BreakerOpen, if left == 0 { UNKNOWN_WAIT } else { left })
}
