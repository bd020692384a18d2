//! The service, whose `call` resolves a request's rules, acquires and commits.
//!
//! A passing request under buckets in memory writes its keys' words, and otherwise only cache lines of its own thread.
//! Counters are striped by thread, and the policy is loaded with no reference count. These shared lines remain:
//!
//! | Line | Written by |
//! |---|---|
//! | a shard's lock, and the rule's totals when they change | a new key, any algorithm but a plain bucket, holds and `fair_by` |
//! | a rule's reference count | slots, breakers, holds, tickets and `usage_headers`; every `Limiter` call but `try_acquire_sync` on its own rule |
//! | the policy's reference count | holds, tickets and `usage_headers` |
//! | the layer's reference count | a server that clones the service for each request, as axum does |
//! | the lock on the process's rule names | a `Plan::for_rule` that names a rule of another layer |
//! | the reference count of a `RateLimit-Policy` value | requests under a rule that came after the first 4,096 values |
//! | a stripe of counters | threads beyond twice the number of cores |
//! | the time of the next sweep; the count of requests inspected for a proxy | one request a second; the first 1,000 requests |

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
