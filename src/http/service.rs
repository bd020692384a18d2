use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Method, Request, Response};
use http_body::Body;
use tower_service::Service;

use super::admit::Call;
use super::body::ResponseBody;
use super::future::{Arrival, ResponseFuture, State};
use super::layer::Http;
use super::state::CompiledPolicy;
use crate::config::request::RequestView;
use crate::engine::acquisition::{Acquisition, Progress};
use crate::engine::future::{Waiting, release_readiness};
use crate::engine::in_flight::InFlight;
use crate::engine::permit::Permit;

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
///
/// `poll_ready` is forwarded, and a request that passes at once calls the service that was polled.
/// One that waits or is refused holds none of that readiness.
#[derive(Clone, Debug)]
pub struct RateLimit<S, Mode = Http> {
    pub(crate) inner: S,
    pub(crate) mode: Mode,
}

impl<S, Mode> RateLimit<S, Mode> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The inner service, without its limits.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, RequestBody, B> Service<Request<RequestBody>> for RateLimit<S>
where
    S: Service<Request<RequestBody>, Response = Response<B>> + Clone,
    B: Body,
{
    type Response = Response<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, RequestBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let shared = &self.mode.0;
        let active = shared.active.load();
        let Some(decision) = shared.pass_plainly(&active, &(&request).into()) else {
            return self.pass_gates(&active, request);
        };
        let underway = InFlight::start(&shared.engine, Permit::empty());
        let is_head = request.method() == Method::HEAD;
        let future = self.inner.call(request);
        let call = Call::new(underway, is_head, active.announce_plainly(&decision), &active);
        ResponseFuture { state: State::Called { future, call } }
    }
}

impl<S: Clone> RateLimit<S> {
    /// Goes as far as it can without waiting. A waiter's turn is reserved before this returns.
    #[inline(never)]
    fn pass_gates<B>(
        &mut self,
        active: &Arc<CompiledPolicy>,
        mut request: Request<B>,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        let (shared, policy) = (&self.mode.0, &active.policy);
        let mut acquisition = Acquisition::default();
        let with_ticket = policy.resolve(
            &RequestView::new(&(&request).into(), policy),
            &active.gates,
            &mut acquisition,
        ) || shared.always_tickets;
        if let Progress::Held | Progress::Remote = acquisition.advance() {
            let (shared, active) = (Arc::clone(shared), Arc::clone(active));
            let arrival = Arrival { shared, active, with_ticket };
            let waiting = Waiting::new(acquisition.detach(), &mut self.inner, request, arrival);
            return ResponseFuture { state: State::Waiting { waiting } };
        }
        let state = match shared.admit(active, &mut acquisition, &mut request, with_ticket) {
            Ok(call) => State::Called { future: self.inner.call(request), call },
            Err(response) => {
                release_readiness(&mut self.inner);
                State::Refused { response: Some(response) }
            }
        };
        ResponseFuture { state }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
