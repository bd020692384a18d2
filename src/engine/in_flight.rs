//! The guard that an admitted request holds, over HTTP and in any other call.

use std::task::Poll;

use super::grant::Grant;
use super::releases::Releases;
use crate::algorithm::Completion;
use crate::monitor::counters::{CallCounters, InProgress};

/// An admitted request, for as long as the inner service works on it. Dropping it frees its slots.
pub(crate) struct InFlight {
    in_progress: InProgress,
    pub grant: Grant,
    state: CallState,
}

/// Whether the call's end has been reported. It is word-sized, because copying a `bool` and its padding
/// stalls the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum CallState {
    Unreported,
    Reported,
}

impl InFlight {
    #[inline]
    pub(crate) fn start(calls: &CallCounters, grant: Grant) -> Self {
        Self { in_progress: calls.start(), grant, state: CallState::Unreported }
    }

    /// The inner service's future has finished, though a response's body may still be to come.
    #[inline]
    pub(crate) fn responded(&self) {
        self.in_progress.responded();
        if let Some(timer) = self.grant.timer() {
            timer.note_response();
        }
    }

    /// Notes a poll of the response's body. The first frame ends the call for adaptive limits, unless the
    /// handler keeps its slots: a stream may stay open for hours after that, which says nothing about load.
    #[inline]
    pub(crate) fn polled_body(&self, is_ready: bool) {
        if let Some(open) = self.grant.open_charges()
            && open.timer.as_ref().is_some_and(|timer| timer.note_body_poll(is_ready))
        {
            open.release_adaptive_slots();
        }
    }

    /// Frees the request's slots in a shared store, if it has any. The end of its response is to wait for that.
    #[inline]
    pub(crate) fn release_shared_slots(&self) -> Option<Releases> {
        self.grant.open_charges().filter(|open| open.has_shared_slots).and_then(Releases::begin)
    }

    /// Reports how the call ended. Only the first report counts.
    #[inline(always)]
    pub(crate) fn report(&mut self, completion: Completion) {
        if std::mem::replace(&mut self.state, CallState::Reported) == CallState::Unreported {
            if completion.is_failure() {
                self.in_progress.failed();
            }
            self.grant.open_charges().inspect(|open| open.report(completion));
        }
    }
}

/// Runs one poll of the inner service's future. If that panics, the call is reported as failed at once.
/// Whoever catches the panic may drop the future much later, which would look like a cancellation.
#[inline]
pub(crate) fn poll_guarded<T>(
    in_flight: &mut Option<InFlight>,
    poll: impl FnOnce() -> Poll<T>,
) -> Poll<T> {
    struct DropOnPanic<'a>(&'a mut Option<InFlight>);

    impl Drop for DropOnPanic<'_> {
        fn drop(&mut self) {
            *self.0 = None;
        }
    }

    let guard = DropOnPanic(in_flight);
    let result = poll();
    std::mem::forget(guard);
    if result.is_pending()
        && let Some(timer) = in_flight.as_ref().and_then(|in_flight| in_flight.grant.timer())
    {
        timer.note_await();
    }
    result
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if self.state == CallState::Unreported {
            let is_panic = std::thread::panicking();
            self.report(if is_panic { Completion::Failed } else { Completion::Abandoned });
        }
    }
}
