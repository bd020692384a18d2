//! An admitted request in the inner service, from the call to the end of the response body.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Method, Response};
use http_body::Body;

use super::ResponseBody;
use super::shared::{Active, Shared};
use crate::limiter::{Passage, Quota};
use crate::monitor::InProgress;
use crate::policy::{answer, grpc};
use crate::{Headers, Permit, Policy};

/// Until the response begins.
pub(super) struct Call {
    progress: Progress,
    quota: Option<Quota>,
    headers: Headers,
    is_head: bool,
    /// Present if there is anything to settle.
    policy: Option<Policy>,
}

/// Until its body ends. Dropping it frees the slots.
pub(super) struct Progress {
    in_progress: InProgress,
    permit: Permit,
    awaits_result: bool,
}

impl Shared {
    /// Ends a passage that has passed or is refused.
    #[inline]
    pub(super) fn admit(
        &self,
        active: &Active,
        passage: &mut Passage<'_>,
        head: &mut Parts,
        with_ticket: bool,
    ) -> Result<Call, Box<Response<Bytes>>> {
        let headers = active.style.headers;
        let quota = if headers == Headers::None { None } else { passage.tightest_quota() };
        let permit = active
            .conclude(passage, head, with_ticket)
            .map_err(|refusal| active.style.answer(refusal, &head.headers))?;
        let policy = permit.admitted().map(|_| Policy(Arc::clone(&active.policy.0)));
        let progress =
            Progress { in_progress: self.site.calls.start(), permit, awaits_result: true };
        Ok(Call { progress, quota, headers, is_head: head.method == Method::HEAD, policy })
    }
}

impl Call {
    #[inline]
    pub(super) fn finish<B: Body, E>(
        mut self,
        result: Result<Response<B>, E>,
    ) -> Result<Response<ResponseBody<B>>, E> {
        self.progress.in_progress.responded();
        let mut response = result.inspect_err(|_| self.progress.report(true))?;
        self.judge(response.status(), response.headers(), response.extensions());
        if let Some(quota) = &self.quota {
            self.headers.write(quota, response.headers_mut());
        }
        // Such a body may never be polled.
        let has_ended = self.is_head || response.body().is_end_stream();
        if has_ended {
            self.progress.report(false);
        }
        Ok(response.map(|body| ResponseBody::new(body, (!has_ended).then_some(self.progress))))
    }

    /// Goes by the response, since a client could call any request gRPC.
    #[inline]
    fn judge(
        &mut self,
        status: http::StatusCode,
        headers: &HeaderMap,
        extensions: &http::Extensions,
    ) {
        let is_grpc = grpc::is_grpc(headers);
        if let (Some(admitted), Some(policy)) = (self.progress.permit.admitted(), &self.policy) {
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
                self.progress.awaits_result = false
            }
            Some(failed) => self.progress.report(failed),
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
