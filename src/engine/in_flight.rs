//! The guard that an admitted request holds, over HTTP and in any other call.

use std::task::Poll;

use super::grant::Grant;
use crate::algorithm::Completion;
use crate::monitor::counters::{CallCounters, InProgress};

/// An admitted request, for as long as the inner service works on it. Dropping it frees its slots.
pub(crate) struct InFlight {
    in_progress: InProgress,
    pub grant: Grant,
    verdict: Verdict,
}

/// Whether the call's end has been reported. This is a whole word, because
/// moving a `bool` and its padding stalls the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Verdict {
    Awaited,
    Given,
}

impl InFlight {
    #[inline]
    pub(crate) fn start(calls: &CallCounters, grant: Grant) -> Self {
        Self { in_progress: calls.start(), grant, verdict: Verdict::Awaited }
    }

    /// The inner service's future has finished, though a response's body may still be to come.
    #[inline]
    pub(crate) fn responded(&self) {
        self.in_progress.responded();
        if let Some(open) = self.grant.open_charges() {
            open.note_response();
        }
    }

    /// The response's body has been polled for its first frame.
    #[inline]
    pub(crate) fn polled_first_frame(&self, is_ready: bool) {
        match self.grant.open_charges() {
            Some(open) if is_ready => open.note_first_frame(),
            Some(open) => open.note_silent_body(),
            None => {}
        }
    }

    /// Says how the call ended. Only the first report counts.
    #[inline]
    pub(crate) fn report(&mut self, completion: Completion) {
        if std::mem::replace(&mut self.verdict, Verdict::Given) == Verdict::Awaited {
            if completion.is_failure() {
                self.in_progress.failed();
            }
            self.grant.report(completion);
        }
    }
}

/// Runs one poll of the inner service's future. If that panics, the call ends as a failure there and
/// then: whoever catches the panic may drop the future much later, when nothing shows the panic.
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
        && let Some(open) = in_flight.as_ref().and_then(|in_flight| in_flight.grant.open_charges())
    {
        open.note_await();
    }
    result
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if self.verdict == Verdict::Awaited {
            self.report(if std::thread::panicking() {
                Completion::Failed
            } else {
                Completion::Abandoned
            });
        }
    }
}
