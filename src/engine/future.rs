//! The future of a limited service, for HTTP and for any other calls.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::acquisition::Acquisition;
use super::charge::RuleRef;
use super::resume;

const FINISHED: &str = "a future is not polled after it has finished";

/// What HTTP and other calls do differently, once a request's rules have decided.
pub(crate) trait Frontend<Request> {
    /// The state that is kept while the inner service works on the request.
    type Admitted;
    /// What the caller of a refused request gets in place of the inner service's response.
    type Rejection;

    /// Commits an acquisition that has passed or is refused.
    fn admit(
        &self,
        acquisition: &mut Acquisition<impl RuleRef>,
        request: &mut Request,
    ) -> Result<Self::Admitted, Self::Rejection>;
}

type AdmissionBy<F, R> = Result<<F as Frontend<R>>::Admitted, <F as Frontend<R>>::Rejection>;

pin_project! {
    #[project = Projection]
    pub(crate) enum LimitedFuture<S: Service<R>, R, F: Frontend<R>> {
        Called { #[pin] future: S::Future, admitted: F::Admitted },
        Refused { rejection: Option<F::Rejection> },
        // Boxed, so that requests which pass at once do not carry its size.
        Waiting { waiter: Option<Box<SuspendedCall<S, R, F>>> },
    }
}

/// A request that waits for its turn or for a shared store, and then for the inner service to be ready.
pub(crate) struct SuspendedCall<S, R, F> {
    /// The future that owns the acquisition until the request has passed or is refused.
    deciding: Option<Pin<Box<dyn Future<Output = Acquisition> + Send + Sync>>>,
    /// The result. It is committed only once the service is ready, so an earlier drop still rolls back.
    decided: Acquisition,
    service: S,
    request: R,
    frontend: F,
}

/// A request whose wait, if it had one, is over.
pub(crate) enum Decided<'a, S: Service<R>, R, F: Frontend<R>> {
    /// The request was admitted, and the frontend must poll the inner service's future.
    Called(Pin<&'a mut S::Future>, &'a mut F::Admitted),
    Refused(F::Rejection),
}

impl<S: Service<R> + Clone, R, F: Frontend<R>> LimitedFuture<S, R, F> {
    /// Calls `inner` if the request has been admitted.
    #[inline]
    pub(crate) fn new(admission: AdmissionBy<F, R>, inner: &mut S, request: R) -> Self {
        match admission {
            Ok(admitted) => Self::Called { admitted, future: inner.call(request) },
            Err(rejection) => {
                release_readiness(inner);
                Self::Refused { rejection: Some(rejection) }
            }
        }
    }

    /// For a request that has to wait for its turn or for a shared store, or to yield.
    pub(crate) fn waiting(frontend: F, mut begun: Acquisition, inner: &mut S, request: R) -> Self {
        release_readiness(inner);
        let deciding = Box::pin(async move {
            resume::finish(&mut begun, true).await;
            begun
        });
        let (decided, service) = (Acquisition::new(), inner.clone());
        let waiter =
            SuspendedCall { deciding: Some(deciding), decided, service, request, frontend };
        Self::Waiting { waiter: Some(Box::new(waiter)) }
    }
}

impl<S: Service<R>, R, F: Frontend<R>> LimitedFuture<S, R, F> {
    /// Polls until the request is admitted or refused. Fails if `poll_ready` fails after a wait.
    #[inline]
    pub(crate) fn poll_decided<'a>(
        mut self: Pin<&'a mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Decided<'a, S, R, F>, S::Error>> {
        if let Self::Waiting { .. } = &*self {
            ready!(self.as_mut().poll_waiter(cx))?;
        }
        Poll::Ready(Ok(match self.project() {
            Projection::Called { future, admitted } => Decided::Called(future, admitted),
            Projection::Refused { rejection } => {
                Decided::Refused(rejection.take().expect(FINISHED))
            }
            Projection::Waiting { .. } => unreachable!("the wait has just ended"),
        }))
    }

    /// Becomes `Called` or `Refused` once the wait is over.
    #[cold]
    fn poll_waiter(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let Projection::Waiting { waiter: slot } = self.as_mut().project() else {
            return Poll::Ready(Ok(()));
        };
        let waiter = slot.as_mut().expect(FINISHED);
        if let Some(deciding) = &mut waiter.deciding {
            waiter.decided = ready!(deciding.as_mut().poll(cx));
            waiter.deciding = None;
        }
        if !waiter.decided.is_refused {
            ready!(waiter.service.poll_ready(cx))?;
        }
        let waiter = slot.take().expect(FINISHED);
        let SuspendedCall { mut decided, mut service, mut request, frontend, .. } = *waiter;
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
