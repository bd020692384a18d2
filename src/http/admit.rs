//! What the HTTP layer does with a decision, and with the head of the response that follows.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body::Body;

use super::body::ResponseBody;
use super::compiled::CompiledPolicy;
use super::grpc;
use super::headers::QuotaHeaders;
use super::refusal::is_refusal;
use super::ticket::Ticket;
use crate::algorithm::{Completion, HeldUntil};
use crate::engine::{Acquisition, Charge, Frontend, InFlight, OpenCharges, RuleRef, UsageReadAt};
use crate::time::{MINUTE, Nanos};

/// An admitted request, until its response begins.
pub(crate) struct AwaitedResponse {
    /// Moves on to the response's body.
    pub(super) in_flight: Option<InFlight>,
    quota: Option<QuotaHeaders>,
    /// Present in place of `quota` if the headers are worked out only with the response.
    policy: Option<Arc<CompiledPolicy>>,
    is_head: bool,
    /// HTTP/2 opens a WebSocket with `CONNECT`, and answers with 200.
    is_connect: bool,
    timing: Timing,
}

/// A gRPC stream that must end within this time is a job, and not a subscription.
const MAX_JOB_DEADLINE: Nanos = MINUTE;

/// How long an adaptive limit times a call for, and keeps its slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    /// No adaptive limit applies.
    None,
    ToFirstFrame,
    /// The request has a gRPC deadline. Its stream may well begin in time, and still miss that.
    ToEndIfGrpc,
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
        let mut grant = match acquisition.commit(|rule| self.label(&self.view(request), rule)) {
            Ok(grant) => grant,
            Err(refusal) => return Err(Box::new(self.style.answer(refusal, request.headers()))),
        };
        if acquisition.usage_read_at == UsageReadAt::AnyTime {
            let client_ip = self.view(request).client().ip();
            Ticket::issue(&mut grant, client_ip, request.extensions_mut());
        }
        let timing = if !grant.open_charges().is_some_and(OpenCharges::is_adaptive) {
            Timing::None
        } else if grpc::timeout(request.headers()).is_some_and(|time| time <= MAX_JOB_DEADLINE) {
            Timing::ToEndIfGrpc
        } else {
            Timing::ToFirstFrame
        };
        let in_flight = Some(InFlight::start(&self.engine.calls, grant));
        let (is_head, is_connect) =
            (request.method() == Method::HEAD, request.method() == Method::CONNECT);
        Ok(AwaitedResponse { in_flight, quota, policy, is_head, is_connect, timing })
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
        if let Some(open) = in_flight.grant.open_charges() {
            open.for_each_hold(|hold| settle_by_status(hold, response));
        }
        judge(in_flight, response);
        let status = response.status();
        if (status == StatusCode::SWITCHING_PROTOCOLS || (self.is_connect && status.is_success()))
            && let Some(open) = in_flight.grant.open_charges()
        {
            check_upgrade(open);
            // An open socket is no work, even if the handler keeps its slots under other rules.
            open.release_adaptive_slots();
        }
        if let Some(policy) = &self.policy
            && let Some(open) = in_flight.grant.open_charges()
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
            let is_job = self.timing == Timing::ToEndIfGrpc && grpc::is_grpc(response.headers());
            if is_job && let Some(open) = in_flight.grant.open_charges() {
                open.time_to_end();
            }
            let awaits_first_frame = self.timing != Timing::None && !is_job;
            response.body_mut().keep_in_flight(self.in_flight.take(), awaits_first_frame);
        }
    }
}

/// Ends a hold if the response's status tells its cost.
fn settle_by_status<B>(hold: &mut Charge, response: &Response<B>) {
    let (status, headers) = (response.status().as_u16(), response.headers());
    // The response decides this, since a client could call any request gRPC.
    let is_grpc = grpc::is_grpc(headers);
    match &hold.rule().count_statuses {
        Some(counted) if !is_grpc && !counted.contains(&status) => _ = hold.settle(0),
        // The estimate is the true cost, unless the handler has yet to tell it.
        Some(_) if !hold.rule().is_settled_by_caller => _ = hold.settle(hold.check.cost),
        None if status >= 400 || (is_grpc && grpc::is_error(headers)) => {
            hold.refund_unless_settled()
        }
        _ => {}
    }
}

/// hyper hands an upgraded connection to the handler, and gives a layer no way to see it end.
#[cold]
fn check_upgrade(open: &OpenCharges) {
    if open.are_slots_kept() {
        return;
    }
    let charges = open.charges();
    for rule in charges.iter().map(Charge::rule) {
        if rule.limit.held_until == Some(HeldUntil::End) && rule.counters.upgrade_error.is_first() {
            tracing::error!(
                rule = rule.name.as_str(),
                "an upgraded connection, such as a WebSocket, frees its slot at once and so is not limited: \
                 build the layer with `tickets(true)` and keep `Ticket::keep_slots()` while the socket is open, \
                 or put the route in the rule's `except`"
            );
        }
    }
}

/// Reports the result unless that comes with gRPC's trailers.
#[inline]
fn judge<B>(in_flight: &mut InFlight, response: &Response<B>) {
    in_flight.responded();
    let (status, headers) = (response.status(), response.headers());
    let is_grpc = grpc::is_grpc(headers);
    if !response.extensions().is_empty() && is_refusal(response.extensions()) {
        in_flight.report(Completion::RefusedFurtherIn);
    } else if !(is_grpc && status.is_success()) {
        in_flight.report(match status.as_u16() {
            429 => Completion::Throttled,
            // 529 is how some AI providers say that they are overloaded.
            503 | 529 => Completion::Unavailable,
            504 => Completion::TimedOut,
            500..600 => Completion::Failed,
            _ => Completion::Succeeded,
        });
    } else if let Some(completion) = grpc::completion(headers) {
        in_flight.report(completion);
    }
}
