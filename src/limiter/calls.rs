//! The layer around any other tower service: a job handler, an outbound client.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::handle::Limiter;
use super::reservation::{Caller, Reservation};
use crate::config::key_writer::AsKey;
use crate::engine::acquisition::Progress;
use crate::engine::future::{POLLED_AGAIN, Waiter, Waiting};
use crate::engine::permit::Permit;
use crate::engine::refusal::Refusal;
use crate::engine::runtime::Engine;
use crate::http::layer::RateLimitLayer;
use crate::http::service::RateLimit;
use crate::monitor::counters::InProgress;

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
    /// Slots are held until the call's future ends, and a breaker counts its errors as failures.
    pub fn for_calls<K: AsKey>(
        limiter: Limiter,
        key: impl Fn(&Request) -> K + Send + Sync + 'static,
        cost: impl Fn(&Request) -> u64 + Send + Sync + 'static,
    ) -> Self {
        let prepare = move |limiter: &Limiter, request: &Request| {
            limiter.prepare(&key(request), cost(request), crate::time::FOREVER)
        };
        Self { mode: Calls { limiter, prepare: Arc::new(prepare) } }
    }
}

/// The error of a service limited by [`for_calls`](RateLimitLayer::for_calls).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CallError<E> {
    /// The call was not made.
    Refused(Refusal),
    /// The inner service failed.
    Inner(E),
}

impl<S: Service<Request> + Clone, Request> Service<Request> for RateLimit<S, Calls<Request>> {
    type Response = S::Response;
    type Error = CallError<S::Error>;
    type Future = CallFuture<S, Request>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(CallError::Inner)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let limiter = &self.mode.limiter;
        let Reservation { mut acquisition, mut caller } = (self.mode.prepare)(limiter, &request);
        let state = if acquisition.advance() == Progress::Passed {
            State::start(
                caller.commit(&mut acquisition),
                limiter.engine(),
                &mut self.inner,
                request,
            )
        } else {
            let rest = (caller, Arc::clone(limiter.engine()));
            State::Waiting { waiting: Waiting::new(acquisition, &mut self.inner, request, rest) }
        };
        CallFuture { state }
    }
}

pin_project! {
    /// The future of a service limited by [`for_calls`](RateLimitLayer::for_calls).
    pub struct CallFuture<S, Request>
    where
        S: Service<Request>,
    {
        #[pin]
        state: State<S, Request, S::Future>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S, Request, F> {
        Called { #[pin] future: F, held: Option<(Permit, InProgress)> },
        Refused { refusal: Refusal },
        Waiting { waiting: Waiting<S, Request, (Caller, Arc<Engine>)> },
    }
}

impl<S: Service<Request>, Request> State<S, Request, S::Future> {
    fn start(
        decision: Result<Permit, Refusal>,
        engine: &Engine,
        service: &mut S,
        request: Request,
    ) -> Self {
        match decision {
            Ok(permit) => Self::Called {
                held: Some((permit, engine.calls.start())),
                future: service.call(request),
            },
            Err(refusal) => Self::Refused { refusal },
        }
    }
}

impl<S: Service<Request>, Request> Future for CallFuture<S, Request> {
    type Output = Result<S::Response, CallError<S::Error>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let next = match state.as_mut().project() {
                StateProjection::Called { future, held } => {
                    let result = ready!(future.poll(cx));
                    let (permit, in_progress) = held.take().expect(POLLED_AGAIN);
                    in_progress.responded();
                    if result.is_ok() {
                        permit.succeed();
                    } else {
                        in_progress.failed();
                        permit.fail();
                    }
                    return Poll::Ready(result.map_err(CallError::Inner));
                }
                StateProjection::Refused { refusal } => {
                    return Poll::Ready(Err(CallError::Refused(refusal.clone())));
                }
                StateProjection::Waiting { waiting } => {
                    let Waiter {
                        mut acquisition,
                        mut service,
                        request,
                        rest: (mut caller, engine),
                    } = ready!(waiting.poll(cx)).map_err(CallError::Inner)?;
                    State::start(caller.commit(&mut acquisition), &engine, &mut service, request)
                }
            };
            state.set(next);
        }
    }
}

impl<E: fmt::Display> fmt::Display for CallError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Inner(error) => error.fmt(f),
        }
    }
}

// With no `Error` bound on `E`, so that it also wraps tower's `BoxError`.
impl<E: fmt::Display + fmt::Debug> std::error::Error for CallError<E> {}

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

impl<S: Service<Request>, Request> fmt::Debug for CallFuture<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallFuture").finish_non_exhaustive()
    }
}
