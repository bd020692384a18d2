//! What the HTTP layer does with a decision, and with the head of the response that follows.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body::Body;

use super::body::ResponseBody;
use super::compiled::CompiledPolicy;
use super::grpc;
use super::headers::QuotaHeaders;
use super::refusal::is_refusal;
use super::ticket::Ticket;
use crate::algorithm::Completion;
use crate::engine::{Acquisition, Frontend, InFlight, RuleRef, UsageReadAt};

/// An admitted request, until its response begins.
pub(crate) struct AwaitedResponse {
    /// Moves on to the response's body.
    pub(super) in_flight: Option<InFlight>,
    quota: Option<QuotaHeaders>,
    /// Present in place of `quota` if the headers are worked out only with the response.
    policy: Option<Arc<CompiledPolicy>>,
    is_head: bool,
}

impl<B> Frontend<Request<B>> for Arc<CompiledPolicy> {
    type Admitted = AwaitedResponse;
    type Rejection = Box<Response<Bytes>>;

    #[inline]
    fn admit(
        &self,
        acquisition: &mut Acquisition<impl RuleRef>,
        request: &mut Request<B>,
    ) -> Result<AwaitedResponse, Box<Response<Bytes>>> {
        let (quota, policy) = match acquisition.usage_read_at {
            UsageReadAt::Admission => (self.quota_headers(acquisition.charges()), None),
            UsageReadAt::Response | UsageReadAt::AnyTime => (None, Some(Arc::clone(self))),
        };
        let mut permit = match acquisition.commit(|rule| self.label(&self.view(request), rule)) {
            Ok(permit) => permit,
            Err(refusal) => return Err(Box::new(self.style.answer(refusal, request.headers()))),
        };
        if acquisition.usage_read_at == UsageReadAt::AnyTime {
            let client_ip = self.view(request).client().ip();
            Ticket::issue(&mut permit, client_ip, request.extensions_mut());
        }
        let in_flight = Some(InFlight::start(&self.engine.calls, permit));
        Ok(AwaitedResponse { in_flight, quota, policy, is_head: request.method() == Method::HEAD })
    }
}

impl AwaitedResponse {
    pub(super) fn fail(&mut self) {
        if let Some(mut in_flight) = self.in_flight.take() {
            in_flight.responded();
            in_flight.report(Completion::Failed);
        }
    }

    /// Adds the quota headers, and keeps the request in flight until the body ends.
    #[inline]
    pub(super) fn respond<B: Body>(&mut self, response: &mut Response<ResponseBody<B>>) {
        let Some(in_flight) = &mut self.in_flight else { return };
        judge(in_flight, response);
        if let Some(policy) = &self.policy
            && let Some(open) = in_flight.permit.open_charges()
        {
            policy.write_usage(open, response.headers_mut());
        } else if let Some(quota) = &mut self.quota {
            quota.append_to(response.headers_mut());
        }
        // Such a body may never be polled.
        if self.is_head || response.body().has_ended() {
            in_flight.report(Completion::Succeeded);
            self.in_flight = None;
        } else {
            response.body_mut().keep_in_flight(self.in_flight.take());
        }
    }
}

/// Settles by the status, and reports the result unless that comes with gRPC's trailers.
#[inline]
fn judge<B>(in_flight: &mut InFlight, response: &Response<B>) {
    in_flight.responded();
    let (status, headers) = (response.status(), response.headers());
    // The response decides this, since a client could call any request gRPC.
    let is_grpc = grpc::is_grpc(headers);
    if !is_grpc && let Some(open) = in_flight.permit.open_charges() {
        open.settle(|rule| !rule.counts_status(status.as_u16()), 0);
    }
    if !response.extensions().is_empty() && is_refusal(response.extensions()) {
        in_flight.report(Completion::RefusedFurtherIn);
    } else if !(is_grpc && status.is_success()) {
        in_flight.report(match status.as_u16() {
            429 => Completion::Throttled,
            503 => Completion::Unavailable,
            504 => Completion::TimedOut,
            500..600 => Completion::Failed,
            _ => Completion::Succeeded,
        });
    } else if let Some(completion) = grpc::completion(headers) {
        in_flight.report(completion);
    }
}
