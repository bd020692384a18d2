use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::future::{ResponseFuture, State, Waiting};
use super::shared::Active;
use super::{Http, ResponseBody};
use crate::limiter::{Passage, Progress};
use crate::policy::Subject;

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
///
/// `poll_ready` is forwarded, and a request that passes at once calls the service that was polled.
/// One that waits or is refused holds none of that readiness.
#[derive(Clone, Debug)]
pub struct RateLimit<S, Mode = Http> {
    pub(super) inner: S,
    pub(super) mode: Mode,
}

/// Drops the service that was polled, and with it any capacity it reserved: a clone has none.
pub(super) fn release_readiness<S: Clone>(inner: &mut S) {
    *inner = inner.clone();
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

    #[inline(never)]
    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let active = self.mode.0.active.load();
        match self.mode.0.admit_plainly(&active, &request) {
            Some(call) => {
                ResponseFuture { state: State::Called { future: self.inner.call(request), call } }
            }
            None => self.pass_gates(&active, request),
        }
    }
}

impl<S: Clone> RateLimit<S> {
    /// Goes as far as it can without waiting. A waiter's turn is reserved before this returns.
    #[inline(never)]
    fn pass_gates<B>(
        &mut self,
        active: &Arc<Active>,
        mut request: Request<B>,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        let (shared, policy) = (&self.mode.0, &active.policy);
        let mut passage = Passage::default();
        let with_ticket =
            policy.line_up(&Subject::new(&(&request).into(), policy), &active.gates, &mut passage)
                || shared.always_tickets;
        let state = match passage.advance() {
            Progress::Passed | Progress::Refused => {
                match shared.admit(active, &mut passage, &mut request, with_ticket) {
                    Ok(call) => {
                        return ResponseFuture {
                            state: State::Called { future: self.inner.call(request), call },
                        };
                    }
                    Err(response) => State::Refused { response: Some(response) },
                }
            }
            Progress::Held | Progress::Remote => {
                let waiting = Waiting::new(
                    Arc::clone(shared),
                    Arc::clone(active),
                    passage.detach(),
                    with_ticket,
                );
                State::Waiting { waiting, rest: Some(Box::new((self.inner.clone(), request))) }
            }
        };
        release_readiness(&mut self.inner);
        ResponseFuture { state }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
