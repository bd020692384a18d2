//! A request in the inner service, and whether it succeeded there.

use http::Response;

use super::permit::Permit;
use super::runtime::Engine;
use crate::config::policy::Policy;
use crate::http::grpc;
use crate::http::refusal::is_ours;
use crate::monitor::counters::InProgress;

/// It lasts until the response's body ends. Dropping it frees the slots.
pub(crate) struct InFlight {
    in_progress: InProgress,
    permit: Permit,
    verdict: Verdict,
}

/// Whether the call has been counted as a success or a failure. A whole word, since the padding
/// after a `bool` is copied in overlapping pieces that stall the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Verdict {
    Awaited,
    Given,
}

impl InFlight {
    #[inline(always)]
    pub(crate) fn start(engine: &Engine, permit: Permit) -> Self {
        Self { in_progress: engine.calls.start(), permit, verdict: Verdict::Awaited }
    }

    /// Whether any of its gates has something left to do.
    #[inline]
    pub(crate) fn is_followed(&self) -> bool {
        self.permit.admitted().is_some()
    }

    pub(crate) fn fail(&mut self) {
        self.in_progress.responded();
        self.report(true);
    }

    /// Goes by the response, since a client could call any request gRPC.
    #[inline(always)]
    pub(crate) fn judge<B>(&mut self, response: &Response<B>, policy: Option<&Policy>) {
        self.in_progress.responded();
        let (status, headers) = (response.status(), response.headers());
        let is_grpc = !headers.is_empty() && grpc::is_grpc(headers);
        if let (Some(admitted), Some(policy)) = (self.permit.admitted(), policy) {
            admitted.responded();
            admitted.settle(|gate| !is_grpc && !policy.counts_status(gate, status), 0);
        }
        let failed = if is_grpc && status.is_success() {
            grpc::is_failure(headers)
        } else {
            Some(status.is_server_error())
        };
        if !response.extensions().is_empty() && is_ours(response.extensions()) {
            self.verdict = Verdict::Given;
        } else if let Some(failed) = failed {
            self.report(failed);
        }
    }

    /// Only the first result counts.
    #[inline]
    pub(crate) fn report(&mut self, failed: bool) {
        if std::mem::replace(&mut self.verdict, Verdict::Given) == Verdict::Awaited {
            if failed {
                self.in_progress.failed();
            }
            if let Some(admitted) = self.permit.admitted() {
                admitted.report(failed);
            }
        }
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if self.verdict == Verdict::Awaited && std::thread::panicking() {
            self.report(true);
        }
    }
}
