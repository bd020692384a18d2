//! An admitted request in the inner service, from the call to the end of the response body.

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body::Body;

use super::shared::{Active, Shared};
use super::{ResponseBody, Ticket};
use crate::limiter::{Passage, Quota};
use crate::monitor::InProgress;
use crate::policy::{Subject, UsualFields, answer, grpc};
use crate::store::WordDecision;
use crate::{Headers, Permit, Policy, RequestHead};

/// Until the response begins.
pub(super) struct Call {
    /// Taken when it does.
    progress: Option<Progress>,
    announced: Option<Announced>,
    is_head: bool,
    /// Present if there is anything to settle.
    policy: Option<Policy>,
}

/// What the response's headers will say.
pub(super) struct Announced {
    headers: Headers,
    quota: Quota,
    usual: Option<&'static UsualFields>,
}

/// Until its body ends. Dropping it frees the slots.
pub(super) struct Progress {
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

impl Shared {
    /// Passes a request that needs no passage.
    #[inline(always)]
    pub(super) fn pass_plainly<'a>(
        &self,
        active: &'a Active,
        head: &RequestHead<'_>,
    ) -> Option<WordDecision<'a>> {
        if self.always_tickets { None } else { active.policy.pass_plainly(head, &active.gates) }
    }

    /// Ends a passage that has passed or is refused, and gives an admitted request its ticket.
    pub(super) fn admit<B, const GATES: usize>(
        &self,
        active: &Active,
        passage: &mut Passage<'_, GATES>,
        request: &mut Request<B>,
        with_ticket: bool,
    ) -> Result<Call, Box<Response<Bytes>>> {
        let announced = active.announce(|| passage.tightest_quota());
        let head = (&*request).into();
        let subject = Subject::new(&head, &active.policy);
        let concluded = passage.conclude(with_ticket, |gate| active.policy.label(&subject, gate));
        let permit = concluded.map_err(|refusal| active.style.answer(refusal, head.headers))?;
        if with_ticket {
            let ticket =
                Ticket::new(&permit, subject.client_ip(), request.extensions_mut().remove());
            request.extensions_mut().insert(ticket);
        }
        Ok(Call::new(self.start(permit), request.method() == Method::HEAD, announced, active))
    }

    #[inline(always)]
    pub(super) fn start(&self, permit: Permit) -> Progress {
        Progress { in_progress: self.site.calls.start(), permit, verdict: Verdict::Awaited }
    }
}

impl Active {
    #[inline(always)]
    pub(super) fn announce_plainly(&self, decision: &WordDecision<'_>) -> Option<Announced> {
        self.announce(|| Some((Quota::of_bucket(self.gates[0].settings.name, decision), Some(0))))
    }

    #[inline(always)]
    fn announce(
        &self,
        quota: impl FnOnce() -> Option<(Quota, Option<usize>)>,
    ) -> Option<Announced> {
        let headers = Some(self.style.headers).filter(|headers| *headers != Headers::None)?;
        let (quota, rule) = quota()?;
        Some(Announced {
            headers,
            quota,
            usual: rule.map(|rule| self.policy.0.rules[rule].usual_fields),
        })
    }
}

impl Call {
    #[inline(always)]
    pub(super) fn new(
        progress: Progress,
        is_head: bool,
        announced: Option<Announced>,
        active: &Active,
    ) -> Self {
        let policy = progress.permit.admitted().map(|_| active.policy.clone());
        Self { progress: Some(progress), announced, is_head, policy }
    }

    pub(super) fn fail(&mut self) {
        if let Some(mut progress) = self.progress.take() {
            progress.in_progress.responded();
            progress.report(true);
        }
    }

    /// Works in place: each copy of a response costs a third as much as deciding on its request.
    #[inline(always)]
    pub(super) fn respond<B: Body>(&mut self, response: &mut Response<ResponseBody<B>>) {
        let Some(progress) = &mut self.progress else { return };
        progress.in_progress.responded();
        progress.judge(response, self.policy.as_ref());
        if let Some(Announced { headers, quota, usual }) = &self.announced {
            headers.write(quota, *usual, response.headers_mut());
        }
        // Such a body may never be polled.
        if self.is_head || response.body().has_ended() {
            progress.report(false);
            self.progress = None;
        } else {
            response.body_mut().hold(self.progress.take());
        }
    }
}

impl Progress {
    /// Goes by the response, since a client could call any request gRPC.
    #[inline(always)]
    fn judge<B>(&mut self, response: &Response<B>, policy: Option<&Policy>) {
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
        if !response.extensions().is_empty() && answer::is_ours(response.extensions()) {
            self.verdict = Verdict::Given;
        } else if let Some(failed) = failed {
            self.report(failed);
        }
    }

    /// Only the first result counts.
    #[inline]
    pub(super) fn report(&mut self, failed: bool) {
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

impl Drop for Progress {
    #[inline]
    fn drop(&mut self) {
        if self.verdict == Verdict::Awaited && std::thread::panicking() {
            self.report(true);
        }
    }
}
