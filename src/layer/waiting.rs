//! A request that waits: for its turn or for Redis, and then for the inner service.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tower_service::Service;

use crate::limiter::Passage;

pub(super) const POLLED_AGAIN: &str = "a future is not polled after it has finished";

/// Boxed, so that requests which pass at once do not carry its size. `Rest` is whatever else its
/// layer needs to admit it.
pub(super) struct Waiting<S, Request, Rest> {
    passing: Option<Pin<Box<dyn Future<Output = Passage<'static>> + Send + Sync>>>,
    waiter: Option<Box<Waiter<S, Request, Rest>>>,
}

pub(super) struct Waiter<S, Request, Rest> {
    pub passage: Passage<'static>,
    pub service: S,
    pub request: Request,
    pub rest: Rest,
}

impl<S: Service<Request>, Request, Rest> Waiting<S, Request, Rest> {
    pub(super) fn new(
        mut passage: Passage<'static>,
        inner: &mut S,
        request: Request,
        rest: Rest,
    ) -> Self
    where
        S: Clone,
    {
        release_readiness(inner);
        let waiter = Waiter { passage: Passage::default(), service: inner.clone(), request, rest };
        let passing = Box::pin(async move {
            passage.finish().await;
            passage
        });
        Self { passing: Some(passing), waiter: Some(Box::new(waiter)) }
    }

    /// Ends once it is refused, or has passed and its service is ready. The passage stays open until
    /// then, so a drop still gives back.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Waiter<S, Request, Rest>, S::Error>> {
        let waiter = self.waiter.as_mut().expect(POLLED_AGAIN);
        if let Some(passing) = &mut self.passing {
            waiter.passage = ready!(passing.as_mut().poll(cx));
            self.passing = None;
        }
        if !waiter.passage.is_refused() {
            ready!(waiter.service.poll_ready(cx))?;
        }
        Poll::Ready(Ok(*self.waiter.take().expect(POLLED_AGAIN)))
    }
}

/// Drops the service that was polled, and with it any capacity it reserved: a clone has none.
pub(super) fn release_readiness<S: Clone>(inner: &mut S) {
    *inner = inner.clone();
}
