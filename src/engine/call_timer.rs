//! Times an admitted call, for the rules that await its result: breakers and adaptive limits.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64};

use super::rule::ActiveRule;
use crate::algorithm::{CallResult, Completion};
use crate::time::{Nanos, SECOND};

/// In place of a time: the inner service has not responded.
const NOT_YET: Nanos = Nanos::MAX;
/// In place of a time: the body has been asked for its first frame, and has had none.
const SILENT: Nanos = Nanos::MAX - 1;

/// A call that takes this long without awaiting has kept other tasks from its thread.
const MIN_BLOCKING: Nanos = 100_000;
/// Requests then yield for this many times that call's length. So they all do once such calls take a
/// twentieth of a thread, and seldom do otherwise.
const YIELD_FACTOR: u64 = 20;

pub(super) struct CallTimer {
    admitted_at: Nanos,
    /// When the response's head came. A breaker times the call to this.
    responded_at: AtomicU64,
    /// The same, or later if the service then kept the body waiting. An adaptive limit times it to this.
    answered_at: AtomicU64,
    has_awaited: AtomicBool,
    /// How many [`KeptSlots`](crate::KeptSlots) an adaptive limit waits for, besides the first frame.
    keepers: AtomicIsize,
}

impl CallTimer {
    pub(super) fn new(admitted_at: Nanos) -> Self {
        let (responded_at, answered_at) = (NOT_YET.into(), NOT_YET.into());
        Self {
            admitted_at,
            responded_at,
            answered_at,
            has_awaited: false.into(),
            keepers: 0.into(),
        }
    }

    pub(super) fn note_await(&self) {
        self.has_awaited.store(true, Relaxed);
    }

    pub(super) fn note_response(&self, now: Nanos) {
        self.responded_at.store(now, Relaxed);
        self.answered_at.store(now, Relaxed);
    }

    pub(super) fn note_silent_body(&self) {
        self.note_await();
        self.answered_at.store(SILENT, Relaxed);
    }

    /// A frame that was ready when it was first asked for adds no time, since the reader was late.
    pub(super) fn note_first_frame(&self, now: impl FnOnce() -> Nanos) {
        if self.answered_at.load(Relaxed) == SILENT {
            self.answered_at.store(now(), Relaxed);
        }
    }

    pub(super) fn time_to_end(&self) {
        self.answered_at.store(NOT_YET, Relaxed);
        self.note_await();
    }

    pub(super) fn add_keeper(&self) {
        self.note_await();
        self.keepers.fetch_add(1, AcqRel);
    }

    pub(super) fn note_keeper_gone(&self, now: Nanos) {
        self.answered_at.store(now, Relaxed);
    }

    /// Counts off the first frame or a keeper. True for the last of them.
    pub(super) fn count_down(&self) -> bool {
        self.keepers.fetch_sub(1, AcqRel) == 0
    }

    pub(super) fn breaker_result(&self, rule: &ActiveRule, completion: Completion) -> CallResult {
        CallResult {
            completion,
            latency: self.end(rule, &self.responded_at).1,
            never_awaited: false,
        }
    }

    pub(super) fn adaptive_result(&self, rule: &ActiveRule, completion: Completion) -> CallResult {
        if self.answered_at.load(Relaxed) == SILENT {
            let latency = rule.clock().now().saturating_sub(self.admitted_at);
            return CallResult {
                completion: Completion::LeftSilentStream,
                latency,
                never_awaited: false,
            };
        }
        let (end, latency) = self.end(rule, &self.answered_at);
        let may_have_blocked = !self.has_awaited.load(Relaxed);
        if may_have_blocked && latency >= MIN_BLOCKING {
            let until = end.saturating_add(latency.saturating_mul(YIELD_FACTOR).min(SECOND));
            rule.counters.yields_until.fetch_max(until, Relaxed);
        }
        // A permit has no response, and nobody knows whether its holder awaits.
        let never_awaited = may_have_blocked && self.responded_at.load(Relaxed) != NOT_YET;
        CallResult { completion, latency, never_awaited }
    }

    /// The time in `mark`, or else now, and how long after the admission that is.
    fn end(&self, rule: &ActiveRule, mark: &AtomicU64) -> (Nanos, Nanos) {
        let end = match mark.load(Relaxed) {
            NOT_YET => rule.clock().now(),
            time => time,
        };
        (end, end.saturating_sub(self.admitted_at))
    }
}
