//! What the HTTP layer does with a decision, and with the head of the response that follows.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body::Body;

use super::body::ResponseBody;
use super::compiled::CompiledPolicy;
use super::grpc;
use super::headers::write_quota;
use super::refusal::is_refusal;
use super::ticket::Ticket;
use crate::config::policy::Headers;
use crate::engine::acquisition::Acquisition;
use crate::engine::future::Frontend;
use crate::engine::in_flight::InFlight;
use crate::engine::quota::QuotaReport;

/// An admitted request, until its response begins.
pub(crate) struct AwaitedResponse {
    /// Moves on to the response's body.
    in_flight: Option<InFlight>,
    headers: Headers,
    quota: Option<QuotaReport>,
    is_head: bool,
}

impl<B> Frontend<Request<B>> for Arc<CompiledPolicy> {
    type Admitted = AwaitedResponse;
    type Rejection = Box<Response<Bytes>>;

    #[inline]
    fn admit<const N: usize>(
        &self,
        acquisition: &mut Acquisition<'_, N>,
        request: &mut Request<B>,
    ) -> Result<AwaitedResponse, Box<Response<Bytes>>> {
        let headers = self.style.headers;
        let quota = if headers == Headers::None { None } else { acquisition.tightest_quota() };
        let view = self.view(request);
        let mut permit = match acquisition.commit(|rule| self.label(&view, rule)) {
            Ok(permit) => permit,
            Err(refusal) => return Err(Box::new(self.style.answer(refusal, request.headers()))),
        };
        if acquisition.wants_ticket {
            let client_ip = view.client().ip();
            Ticket::issue(&mut permit, client_ip, request.extensions_mut());
        }
        let in_flight = Some(InFlight::start(&self.engine.calls, permit));
        Ok(AwaitedResponse { in_flight, headers, quota, is_head: request.method() == Method::HEAD })
    }
}

impl AwaitedResponse {
    pub(super) fn fail(&mut self) {
        if let Some(mut in_flight) = self.in_flight.take() {
            in_flight.responded();
            in_flight.report(true);
        }
    }

    /// Adds the quota headers, and keeps the request in flight until the body ends.
    #[inline]
    pub(super) fn respond<B: Body>(
        &mut self,
        mut response: Response<B>,
    ) -> Response<ResponseBody<B>> {
        if let Some(in_flight) = &mut self.in_flight {
            judge(in_flight, &response);
            // Such a body may never be polled.
            if self.is_head || response.body().is_end_stream() {
                in_flight.report(false);
                self.in_flight = None;
            }
        }
        if let Some(quota) = &self.quota {
            write_quota(self.headers, quota, response.headers_mut());
        }
        response.map(|body| ResponseBody::new(body, self.in_flight.take()))
    }
}

/// Settles by the status, and reports the result unless that comes with gRPC's trailers.
#[inline]
fn judge<B>(in_flight: &mut InFlight, response: &Response<B>) {
    in_flight.responded();
    let (status, headers) = (response.status(), response.headers());
    // The response decides this, since a client could call any request gRPC.
    let is_grpc = grpc::is_grpc(headers);
    if !is_grpc && let Some(open) = in_flight.permit().open_charges() {
        open.settle(|rule| !rule.counts_status(status.as_u16()), 0);
    }
    if !response.extensions().is_empty() && is_refusal(response.extensions()) {
        in_flight.disregard();
    } else if !(is_grpc && status.is_success()) {
        in_flight.report(status.is_server_error());
    } else if let Some(failed) = grpc::is_failure(headers) {
        in_flight.report(failed);
    }
}
