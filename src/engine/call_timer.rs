//! Times an admitted call, for the rules that await its result: breakers and adaptive limits.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64};

use super::rule::ActiveRule;
use crate::algorithm::{CallResult, Completion};
use crate::clock::Clock;
use crate::time::{Nanos, SECOND};

/// Sentinel time: the inner service has not responded, or the call is timed to the end of its body.
const NOT_YET: Nanos = Nanos::MAX;
/// Sentinel time: the body has been polled, and has sent no frame yet.
const AWAITING_FIRST_FRAME: Nanos = Nanos::MAX - 1;

/// A call that takes this long (100 µs) without awaiting counts as blocking its thread.
const MIN_BLOCKING: Nanos = 100_000;
/// After a blocking call, requests yield for this many times its length, up to 1 s. So all requests
/// yield once blocking calls take a twentieth of a thread's time, and seldom do otherwise.
const YIELD_FACTOR: u64 = 20;

pub(crate) struct CallTimer {
    clock: Clock,
    admitted_at: Nanos,
    /// When the response's head came. A breaker times the call to this.
    head_at: AtomicU64,
    /// Like `head_at`, or later if the first frame was not ready. An adaptive limit times to this.
    first_frame_at: AtomicU64,
    has_awaited: AtomicBool,
    /// Set once the first frame has come, or if the call is timed to the end of its body.
    ignores_body: AtomicBool,
    /// How many [`KeptSlots`](crate::KeptSlots) an adaptive limit waits for, besides the first frame.
    keepers: AtomicIsize,
    pub(super) completion: OnceLock<Completion>,
}

impl CallTimer {
    pub(super) fn new(clock: Clock, admitted_at: Nanos) -> Self {
        let (head_at, first_frame_at) = (NOT_YET.into(), NOT_YET.into());
        let (has_awaited, ignores_body, keepers, completion) = Default::default();
        Self {
            clock,
            admitted_at,
            head_at,
            first_frame_at,
            has_awaited,
            ignores_body,
            keepers,
            completion,
        }
    }

    /// The inner service's future has returned `Pending`.
    pub(super) fn note_await(&self) {
        self.has_awaited.store(true, Relaxed);
    }

    /// The response's head has come. Its result may be known only at the end of its body.
    pub(super) fn note_response(&self) {
        let now = self.clock.now();
        self.head_at.store(now, Relaxed);
        self.first_frame_at.store(now, Relaxed);
    }

    /// The response's body has been polled. True if adaptive slots are to be freed now.
    pub(super) fn note_body_poll(&self, is_ready: bool) -> bool {
        if self.ignores_body.load(Relaxed) {
            return false;
        }
        if !is_ready {
            self.note_await();
            self.first_frame_at.store(AWAITING_FIRST_FRAME, Relaxed);
            return false;
        }
        self.ignores_body.store(true, Relaxed);
        // A frame that was ready at the first poll adds no latency, since any delay was the reader's.
        if self.first_frame_at.load(Relaxed) == AWAITING_FIRST_FRAME {
            self.first_frame_at.store(self.clock.now(), Relaxed);
        }
        self.keepers.fetch_sub(1, AcqRel) == 0
    }

    /// Makes adaptive limits time the call to the end of its body.
    pub(crate) fn time_to_end(&self) {
        self.first_frame_at.store(NOT_YET, Relaxed);
        self.ignores_body.store(true, Relaxed);
        self.note_await();
    }

    pub(super) fn add_keeper(&self) {
        self.note_await();
        self.keepers.fetch_add(1, AcqRel);
    }

    /// True if adaptive slots are to be freed now.
    pub(crate) fn remove_keeper(&self) -> bool {
        self.first_frame_at.store(self.clock.now(), Relaxed);
        self.keepers.fetch_sub(1, AcqRel) == 0
    }

    /// How the call went, as the breaker or the adaptive limit of `rule` sees it.
    pub(super) fn result(&self, rule: &ActiveRule) -> CallResult {
        let is_adaptive = rule.limit.is_adaptive();
        let mark = if is_adaptive { &self.first_frame_at } else { &self.head_at }.load(Relaxed);
        let end = if mark >= AWAITING_FIRST_FRAME { self.clock.now() } else { mark };
        let latency = end.saturating_sub(self.admitted_at);
        let completion = match self.completion.get() {
            _ if mark == AWAITING_FIRST_FRAME => Completion::LeftSilentStream,
            Some(reported) => *reported,
            None if is_adaptive => Completion::Succeeded,
            None => Completion::Abandoned,
        };
        let may_have_blocked = is_adaptive && !self.has_awaited.load(Relaxed);
        if may_have_blocked && latency >= MIN_BLOCKING {
            let until = end.saturating_add(latency.saturating_mul(YIELD_FACTOR).min(SECOND));
            rule.counters.yields_until.fetch_max(until, Relaxed);
        }
        // A permit has no response, and nobody knows whether its holder awaits.
        let never_awaited = may_have_blocked && self.head_at.load(Relaxed) != NOT_YET;
        CallResult { completion, latency, never_awaited }
    }
}
