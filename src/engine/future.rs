//! The future of a limited service, for HTTP and for any other calls.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::acquisition::{Acquisition, Progress};
use super::resume;

const POLLED_AGAIN: &str = "a future is not polled after it has finished";

/// What HTTP and other calls do differently, once a request's rules have decided.
pub(crate) trait Frontend<Request>: Clone {
    /// Is kept while the inner service works on the request.
    type Admitted;
    /// Is given to the caller in place of the inner service's response.
    type Rejection;

    /// Commits an acquisition that has passed or is refused.
    fn admit<const N: usize>(
        &self,
        acquisition: &mut Acquisition<'_, N>,
        request: &mut Request,
    ) -> Result<Self::Admitted, Self::Rejection>;
}

pin_project! {
    #[project = Projection]
    pub(crate) enum LimitedFuture<S, Request, F>
    where
        S: Service<Request>,
        F: Frontend<Request>,
    {
        Called { #[pin] future: S::Future, admitted: F::Admitted },
        Refused { rejection: Option<F::Rejection> },
        // Boxed, so that requests which pass at once do not carry its size.
        Waiting { waiter: Option<Box<Waiter<S, Request, F>>> },
    }
}

/// A request that waits for its turn or for Redis, and then for the inner service to be ready.
pub(crate) struct Waiter<S, Request, F> {
    /// Has the acquisition until that is decided.
    deciding: Option<Pin<Box<dyn Future<Output = Acquisition<'static>> + Send + Sync>>>,
    /// Is committed only once the service is ready, so that a drop until then still rolls back.
    decided: Acquisition<'static>,
    service: S,
    request: Request,
    frontend: F,
}

/// How a [`LimitedFuture`] ends.
pub(crate) enum Finished<'a, Response, E, Admitted, Rejection> {
    Responded(Response, &'a mut Admitted),
    Failed(E, &'a mut Admitted),
    Refused(Rejection),
    /// The inner service failed to get ready after a wait.
    NotReady(E),
}

type FinishedBy<'a, S, Request, F> = Finished<
    'a,
    <S as Service<Request>>::Response,
    <S as Service<Request>>::Error,
    <F as Frontend<Request>>::Admitted,
    <F as Frontend<Request>>::Rejection,
>;

impl<S: Service<Request>, Request, F: Frontend<Request>> LimitedFuture<S, Request, F> {
    /// Goes as far as it can without waiting, and calls `service` if the request passes. A waiter's
    /// turn in memory is reserved before this returns.
    #[inline]
    pub(crate) fn start<const N: usize>(
        frontend: &F,
        acquisition: &mut Acquisition<'_, N>,
        service: &mut S,
        mut request: Request,
    ) -> Self
    where
        S: Clone,
    {
        if let Progress::Waiting | Progress::NeedsRedis = acquisition.advance() {
            return Self::wait(frontend, acquisition.detach(), service, request);
        }
        match frontend.admit(acquisition, &mut request) {
            Ok(admitted) => Self::Called { future: service.call(request), admitted },
            Err(rejection) => {
                release_readiness(service);
                Self::Refused { rejection: Some(rejection) }
            }
        }
    }

    fn wait(
        frontend: &F,
        mut acquisition: Acquisition<'static>,
        service: &mut S,
        request: Request,
    ) -> Self
    where
        S: Clone,
    {
        release_readiness(service);
        let deciding = Box::pin(async move {
            resume::finish(&mut acquisition).await;
            acquisition
        });
        let (decided, service, frontend) =
            (Acquisition::default(), service.clone(), frontend.clone());
        let waiter = Waiter { deciding: Some(deciding), decided, service, request, frontend };
        Self::Waiting { waiter: Some(Box::new(waiter)) }
    }

    #[inline]
    pub(crate) fn poll<'a>(
        mut self: Pin<&'a mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<FinishedBy<'a, S, Request, F>> {
        if let Self::Waiting { .. } = &*self
            && let Err(error) = ready!(self.as_mut().poll_waiter(cx))
        {
            return Poll::Ready(Finished::NotReady(error));
        }
        Poll::Ready(match self.project() {
            Projection::Called { future, admitted } => match ready!(future.poll(cx)) {
                Ok(response) => Finished::Responded(response, admitted),
                Err(error) => Finished::Failed(error, admitted),
            },
            Projection::Refused { rejection } => {
                Finished::Refused(rejection.take().expect(POLLED_AGAIN))
            }
            Projection::Waiting { .. } => unreachable!("the wait has just ended"),
        })
    }

    /// Becomes `Called` or `Refused` once the wait is over.
    fn poll_waiter(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let Projection::Waiting { waiter: slot } = self.as_mut().project() else {
            return Poll::Ready(Ok(()));
        };
        let waiter = slot.as_mut().expect(POLLED_AGAIN);
        if let Some(deciding) = &mut waiter.deciding {
            waiter.decided = ready!(deciding.as_mut().poll(cx));
            waiter.deciding = None;
        }
        if !waiter.decided.is_refused() {
            ready!(waiter.service.poll_ready(cx))?;
        }
        let Waiter { mut decided, mut service, mut request, frontend, .. } =
            *slot.take().expect(POLLED_AGAIN);
        self.set(match frontend.admit(&mut decided, &mut request) {
            Ok(admitted) => Self::Called { future: service.call(request), admitted },
            Err(rejection) => Self::Refused { rejection: Some(rejection) },
        });
        Poll::Ready(Ok(()))
    }
}

/// Drops the service that was polled, and with it any capacity that it reserved. A clone has none.
fn release_readiness<S: Clone>(service: &mut S) {
    *service = service.clone();
}
