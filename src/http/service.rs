use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::body::ResponseBody;
use super::future::ResponseFuture;
use super::state::LayerState;
use crate::engine::{Acquisition, Frontend, LimitedFuture, Progress};

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
///
/// `poll_ready` is forwarded, and a request that passes at once calls the service that was polled.
/// One that waits or is refused holds none of that readiness.
#[derive(Clone, Debug)]
pub struct RateLimit<S, Mode = Http> {
    pub(crate) inner: S,
    pub(crate) mode: Mode,
}

/// The usual mode of a [`RateLimitLayer`](crate::RateLimitLayer): HTTP and gRPC requests, under a [`Policy`](crate::Policy).
#[derive(Clone)]
pub struct Http(pub(crate) Arc<LayerState>);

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

    fn call(&mut self, mut request: Request<RequestBody>) -> Self::Future {
        let admission = {
            let policy = self.mode.0.policy.load();
            let mut acquisition = Acquisition::new();
            policy.resolve(&policy.view(&request), &mut acquisition);
            if !matches!(acquisition.advance(), Progress::Passed | Progress::Refused) {
                let (policy, acquisition) = (Arc::clone(&policy), acquisition.detach());
                let inner = LimitedFuture::waiting(policy, acquisition, &mut self.inner, request);
                return ResponseFuture { inner, ending: None };
            }
            policy.admit(&mut acquisition, &mut request)
        };
        let inner = LimitedFuture::new(admission, &mut self.inner, request);
        ResponseFuture { inner, ending: None }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.policy.load().policy.fmt(f)
    }
}
