//! What the HTTP layer does with a decision, and with the head of the response that follows.

use std::sync::Arc;

use bytes::Bytes;
use http::response::Parts;
use http::{Method, Request, Response, StatusCode};

use super::compiled::CompiledPolicy;
use super::headers::QuotaHeaders;
use super::refusal::is_refusal;
use super::rpc;
use super::ticket::Ticket;
use crate::algorithm::{Completion, HeldUntil};
use crate::engine::{Acquisition, Charge, Frontend, InFlight, OpenCharges, Releases, RuleRef};
use crate::time::{MINUTE, Nanos};

/// An RPC's stream that must end within this time is a job, and not a subscription. An adaptive limit
/// times a job to its end, since its stream may well begin in time and still miss the deadline.
const MAX_JOB_DEADLINE: Nanos = MINUTE;

/// An admitted request, until its response begins.
pub(crate) struct AwaitedResponse {
    /// The guard, until the response's body takes it over.
    pub(super) in_flight: Option<InFlight>,
    quota: Option<QuotaHeaders>,
    /// Present in place of `quota` if the headers are worked out only with the response.
    policy: Option<Arc<CompiledPolicy>>,
    is_head: bool,
    /// HTTP/2 opens a WebSocket with `CONNECT`, and answers with 200.
    is_connect: bool,
    /// Whether the call is timed, and its deadline is within [`MAX_JOB_DEADLINE`].
    has_short_deadline: bool,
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
        let (quota, policy) = match acquisition.needs.all_charges {
            true => (None, Some(Arc::clone(self))),
            false => (self.quota_headers(&acquisition.charges), None),
        };
        let mut grant = match acquisition.commit(|rule| self.label(&self.view(request), rule)) {
            Ok(grant) => grant,
            Err(refusal) => return Err(Box::new(self.style.answer(refusal, &(&*request).into()))),
        };
        if acquisition.needs.ticket {
            let client_ip = self.view(request).client().ip();
            Ticket::issue(&mut grant, client_ip, request.extensions_mut());
        }
        let has_short_deadline = grant.timer().is_some()
            && rpc::timeout(request.headers()).is_some_and(|time| time <= MAX_JOB_DEADLINE);
        let in_flight = Some(InFlight::start(&self.engine.calls, grant));
        let (is_head, is_connect) =
            (request.method() == Method::HEAD, request.method() == Method::CONNECT);
        Ok(AwaitedResponse { in_flight, quota, policy, is_head, is_connect, has_short_deadline })
    }
}

impl AwaitedResponse {
    pub(super) fn fail(&mut self) {
        if let Some(mut in_flight) = self.in_flight.take() {
            in_flight.responded();
            in_flight.report(Completion::Failed);
        }
    }

    /// Adds the quota headers. Returns the guard for the body to hold, unless the request has ended. If it
    /// has, `await_releases` gets the releases that the response is to wait for.
    #[inline]
    pub(super) fn respond(
        &mut self,
        response: &mut Parts,
        has_no_body: bool,
        await_releases: impl FnOnce(Releases),
    ) -> Option<InFlight> {
        let in_flight = self.in_flight.as_mut()?;
        // The response decides this, since a client could call any request an RPC.
        let is_rpc = rpc::is_stream(&response.headers);
        if let Some(quota) = &self.quota {
            quota.append_to(&mut response.headers);
        }
        in_flight.responded();
        if let Some(completion) = completion_of(response, is_rpc) {
            in_flight.report(completion);
        }
        // An empty body, or the body of a response to `HEAD`, may never be polled.
        let has_ended = self.is_head || has_no_body;
        if let Some(open) = in_flight.grant.open_charges() {
            if open.has_holds {
                open.charges().iter_mut().for_each(|it| settle_by_status(it, response, is_rpc));
            }
            let status = response.status;
            if status == StatusCode::SWITCHING_PROTOCOLS || (self.is_connect && status.is_success())
            {
                end_for_upgrade(open);
            }
            if let Some(policy) = &self.policy {
                policy.write_usage(open, &mut response.headers);
            }
            if let (Some(timer), true) =
                (&open.timer, self.has_short_deadline && is_rpc && !has_ended)
            {
                timer.time_to_end();
            }
        }
        if has_ended {
            in_flight.report(Completion::Succeeded);
            if let Some(releases) = in_flight.release_shared_slots() {
                await_releases(releases);
            }
            self.in_flight = None;
        }
        self.in_flight.take()
    }
}

/// Ends a hold if the response's status tells its cost.
fn settle_by_status(charge: &mut Charge, response: &Parts, is_rpc: bool) {
    let status = response.status.as_u16();
    let is_rpc_error = || rpc::is_error(&response.headers) || is_refusal(&response.extensions);
    let is_error = || status >= 400 || (is_rpc && is_rpc_error());
    match &charge.rule.count_statuses {
        Some(counted) if !is_rpc && !counted.contains(&status) => _ = charge.settle(0),
        // The estimate is the true cost, unless the handler has yet to tell it.
        Some(_) if !charge.rule.is_settled_by_caller => _ = charge.settle(charge.check.cost),
        None if charge.rule.has_holds && is_error() => charge.refund_unless_settled(),
        _ => {}
    }
}

/// hyper hands an upgraded connection to the handler, and gives a layer no way to see it end. So the
/// request's slots are freed with the response. That is logged as a mistake, unless the handler keeps them.
#[cold]
fn end_for_upgrade(open: &OpenCharges) {
    // An open socket is not load, so adaptive slots are freed even if the handler keeps its other slots.
    open.release_adaptive_slots();
    for rule in open.charges().iter().map(Charge::rule).filter(|_| !open.are_slots_kept()) {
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

/// How the call ended. `None` if only the end of an RPC's stream will tell.
#[inline]
fn completion_of(response: &Parts, is_rpc: bool) -> Option<Completion> {
    if !response.extensions.is_empty() && is_refusal(&response.extensions) {
        return Some(Completion::RefusedFurtherIn);
    }
    Some(match response.status.as_u16() {
        200..300 if is_rpc => rpc::completion(&response.headers)?,
        429 => Completion::Throttled,
        // 529 is how some AI providers say that they are overloaded.
        503 | 529 => Completion::Unavailable,
        504 => Completion::TimedOut,
        500..600 => Completion::Failed,
        _ => Completion::Succeeded,
    })
}
