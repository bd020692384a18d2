//! The layer around any other tower service: a job handler, an outbound client.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::call_error::CallError;
use super::handle::Limiter;
use super::reservation::{CallContext, Reservation};
use crate::algorithm::Completion;
use crate::config::AsKey;
use crate::engine::{
    Acquisition, Decided, Engine, Frontend, InFlight, LimitedFuture, Progress, Refusal, RuleRef,
    poll_guarded, refusal_mark,
};
use crate::http::{RateLimit, RateLimitLayer};
use crate::time::FOREVER;

type Prepare<Request> = Arc<dyn Fn(&Limiter, &Request) -> Reservation + Send + Sync>;

/// The mode of a [`RateLimitLayer`] made by [`for_calls`](RateLimitLayer::for_calls).
pub struct Calls<Request> {
    limiter: Limiter,
    prepare: Prepare<Request>,
}

impl<Request> RateLimitLayer<Calls<Request>> {
    /// Limits any tower service. Each call waits as in [`Limiter::acquire`]. To refuse at once
    /// instead, give the limiter's rule a `max_wait` of zero.
    ///
    /// Slots are held until the call's future ends, and a breaker counts its errors and panics as failures.
    /// A refusal by another limiter further in counts as nothing.
    pub fn for_calls<K: AsKey>(
        limiter: Limiter,
        key: impl Fn(&Request) -> K + Send + Sync + 'static,
        cost: impl Fn(&Request) -> u64 + Send + Sync + 'static,
    ) -> Self {
        let prepare = move |limiter: &Limiter, request: &Request| {
            limiter.prepare(&key(request), cost(request), FOREVER)
        };
        Self { mode: Calls { limiter, prepare: Arc::new(prepare) } }
    }
}

impl<S: Service<Request> + Clone, Request> Service<Request> for RateLimit<S, Calls<Request>> {
    type Response = S::Response;
    type Error = CallError<S::Error>;
    type Future = CallFuture<S, Request>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(CallError::Inner)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let limiter = &self.mode.limiter;
        let Reservation { mut acquisition, context } = (self.mode.prepare)(limiter, &request);
        let frontend = CallFrontend { context, engine: Arc::clone(&limiter.engine) };
        let inner = if let Progress::Passed | Progress::Refused = acquisition.advance() {
            let admission = frontend.admit(&mut acquisition, &mut request);
            LimitedFuture::new(admission, &mut self.inner, request)
        } else {
            LimitedFuture::waiting(frontend, acquisition, &mut self.inner, request)
        };
        CallFuture { inner }
    }
}

struct CallFrontend {
    context: CallContext,
    engine: Arc<Engine>,
}

impl<Request> Frontend<Request> for CallFrontend {
    type Admitted = Option<InFlight>;
    type Rejection = Refusal;

    fn admit(
        &self,
        acquisition: &mut Acquisition<impl RuleRef>,
        _request: &mut Request,
    ) -> Result<Option<InFlight>, Refusal> {
        Ok(Some(InFlight::start(&self.engine.calls, self.context.commit(acquisition)?)))
    }
}

pin_project! {
    /// The future of a service limited by [`for_calls`](RateLimitLayer::for_calls).
    pub struct CallFuture<S: Service<Request>, Request> {
        #[pin]
        inner: LimitedFuture<S, Request, CallFrontend>,
    }
}

impl<S: Service<Request>, Request> Future for CallFuture<S, Request> {
    type Output = Result<S::Response, CallError<S::Error>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let decided = ready!(self.project().inner.poll_decided(cx)).map_err(CallError::Inner)?;
        let (future, in_flight) = match decided {
            Decided::Called(future, in_flight) => (future, in_flight),
            Decided::Refused(refusal) => {
                refusal_mark::mark();
                #[cfg(feature = "tonic")]
                let refusal = refusal.clone().with_source(refusal.into());
                return Poll::Ready(Err(CallError::Refused(refusal)));
            }
        };
        let (poll, met_refusal) =
            refusal_mark::watch(|| poll_guarded(in_flight, || future.poll(cx)));
        let result = ready!(poll).map_err(CallError::Inner);
        if let Some(mut in_flight) = in_flight.take() {
            in_flight.responded();
            in_flight.report(match result {
                Ok(_) => Completion::Succeeded,
                Err(_) if met_refusal => Completion::RefusedFurtherIn,
                Err(_) => Completion::Failed,
            });
        }
        Poll::Ready(result)
    }
}

impl<Request> Clone for Calls<Request> {
    fn clone(&self) -> Self {
        Self { limiter: self.limiter.clone(), prepare: Arc::clone(&self.prepare) }
    }
}

impl<Request> fmt::Debug for Calls<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limiter.fmt(f)
    }
}

opaque_debug!(CallFuture<S: Service<Request>, Request>);
