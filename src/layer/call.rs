//! An admitted request in the inner service, from the call to the end of the response body.

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response};
use http_body::Body;

use super::Ticket;
use super::shared::{Active, Shared};
use crate::limiter::{Passage, Quota};
use crate::monitor::InProgress;
use crate::policy::{Subject, answer, grpc};
use crate::{Headers, Permit, Policy};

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
struct Announced {
    headers: Headers,
    quota: Quota,
    policy_field: Option<&'static str>,
}

/// Until its body ends. Dropping it frees the slots.
pub(super) struct Progress {
    in_progress: InProgress,
    permit: Permit,
    awaits_result: bool,
}

impl Shared {
    /// Admits a request that needs no passage.
    #[inline(always)]
    pub(super) fn admit_plainly<B>(&self, active: &Active, request: &Request<B>) -> Option<Call> {
        if self.always_tickets {
            return None;
        }
        let decision = active.policy.pass_plainly(&request.into(), &active.gates)?;
        let quota = || Some((Quota::of_bucket(active.gates[0].settings.name, &decision), Some(0)));
        Some(self.start(active, request.method(), active.announce(quota), Permit::empty()))
    }

    /// Ends a passage that has passed or is refused, and gives an admitted request its ticket.
    pub(super) fn admit<B>(
        &self,
        active: &Active,
        passage: &mut Passage<'_>,
        request: &mut Request<B>,
        with_ticket: bool,
    ) -> Result<Call, Box<Response<Bytes>>> {
        let announced = active.announce(|| passage.tightest_quota());
        let head = (&*request).into();
        let subject = Subject::new(&head, &active.policy);
        let concluded = passage.conclude(with_ticket, |gate| active.policy.label(&subject, gate));
        let permit = concluded.map_err(|refusal| active.style.answer(refusal, head.headers))?;
        if with_ticket {
            let ticket = Ticket::new(&permit, subject.address(), request.extensions_mut().remove());
            request.extensions_mut().insert(ticket);
        }
        Ok(self.start(active, request.method(), announced, permit))
    }

    #[inline(always)]
    fn start(
        &self,
        active: &Active,
        method: &Method,
        announced: Option<Announced>,
        permit: Permit,
    ) -> Call {
        let policy = permit.admitted().map(|_| active.policy.clone());
        let progress =
            Progress { in_progress: self.site.calls.start(), permit, awaits_result: true };
        Call { progress: Some(progress), announced, is_head: method == Method::HEAD, policy }
    }
}

impl Active {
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
            policy_field: rule.map(|rule| self.policy.0.rules[rule].policy_field),
        })
    }
}

impl Call {
    /// Works in place: copying a response costs as much as deciding on its request.
    #[inline(always)]
    pub(super) fn finish<B: Body>(
        &mut self,
        response: Option<&mut Response<B>>,
    ) -> Option<Progress> {
        let mut progress = self.progress.take()?;
        progress.in_progress.responded();
        let Some(response) = response else {
            progress.report(true);
            return None;
        };
        self.judge(&mut progress, response.status(), response.headers(), response.extensions());
        if let Some(Announced { headers, quota, policy_field }) = &self.announced {
            headers.write(quota, *policy_field, response.headers_mut());
        }
        // Such a body may never be polled.
        if self.is_head || response.body().is_end_stream() {
            progress.report(false);
            return None;
        }
        Some(progress)
    }

    /// Goes by the response, since a client could call any request gRPC.
    #[inline]
    fn judge(
        &self,
        progress: &mut Progress,
        status: http::StatusCode,
        headers: &HeaderMap,
        extensions: &http::Extensions,
    ) {
        let is_grpc = !headers.is_empty() && grpc::is_grpc(headers);
        if let (Some(admitted), Some(policy)) = (progress.permit.admitted(), &self.policy) {
            admitted.responded();
            let is_free = |rule: usize| {
                policy.0.rules[rule]
                    .count_statuses
                    .as_ref()
                    .is_some_and(|counted| !counted.contains(&status.as_u16()))
            };
            admitted.settle(|gate| !is_grpc && is_free(gate.index), 0);
        }
        let failed = if is_grpc && status.is_success() {
            grpc::is_failure(headers)
        } else {
            Some(status.is_server_error())
        };
        match failed {
            _ if !extensions.is_empty() && answer::is_ours(extensions) => {
                progress.awaits_result = false
            }
            Some(failed) => progress.report(failed),
            None => {}
        }
    }
}

impl Progress {
    /// Only the first result counts.
    #[inline]
    pub(super) fn report(&mut self, failed: bool) {
        if std::mem::take(&mut self.awaits_result) {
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
        if self.awaits_result && std::thread::panicking() {
            self.report(true);
        }
    }
}
