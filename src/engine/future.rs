//! A request that waits: for its turn or for Redis, and then for the inner service.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tower_service::Service;

use super::acquisition::Acquisition;

pub(crate) const POLLED_AGAIN: &str = "a future is not polled after it has finished";

/// Boxed, so that requests which pass at once do not carry its size. `Rest` is whatever else its
/// layer needs to admit it.
pub(crate) struct Waiting<S, Request, Rest> {
    passing: Option<Pin<Box<dyn Future<Output = Acquisition<'static>> + Send + Sync>>>,
    waiter: Option<Box<Waiter<S, Request, Rest>>>,
}

pub(crate) struct Waiter<S, Request, Rest> {
    pub acquisition: Acquisition<'static>,
    pub service: S,
    pub request: Request,
    pub rest: Rest,
}

impl<S: Service<Request>, Request, Rest> Waiting<S, Request, Rest> {
    pub(crate) fn new(
        mut acquisition: Acquisition<'static>,
        inner: &mut S,
        request: Request,
        rest: Rest,
    ) -> Self
    where
        S: Clone,
    {
        release_readiness(inner);
        let waiter =
            Waiter { acquisition: Acquisition::default(), service: inner.clone(), request, rest };
        let passing = Box::pin(async move {
            acquisition.finish().await;
            acquisition
        });
        Self { passing: Some(passing), waiter: Some(Box::new(waiter)) }
    }

    /// Ends once it is refused, or has passed and its service is ready. The acquisition stays open until
    /// then, so a drop still gives back.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Waiter<S, Request, Rest>, S::Error>> {
        let waiter = self.waiter.as_mut().expect(POLLED_AGAIN);
        if let Some(passing) = &mut self.passing {
            waiter.acquisition = ready!(passing.as_mut().poll(cx));
            self.passing = None;
        }
        if !waiter.acquisition.is_refused() {
            ready!(waiter.service.poll_ready(cx))?;
        }
        Poll::Ready(Ok(*self.waiter.take().expect(POLLED_AGAIN)))
    }
}

/// Drops the service that was polled, and with it any capacity it reserved: a clone has none.
pub(crate) fn release_readiness<S: Clone>(inner: &mut S) {
    *inner = inner.clone();
}
