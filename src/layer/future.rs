use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use super::call::Call;
use super::shared::{Active, Shared};
use crate::limiter::Passage;

pin_project! {
    /// The future of [`RateLimit`](crate::service::RateLimit). Dropping it while it waits gives its turn back.
    pub struct ResponseFuture<S, RequestBody>
    where
        S: Service<Request<RequestBody>>,
    {
        #[pin]
        pub(super) state: State<S, RequestBody, S::Future>,
    }
}

pin_project! {
    #[project = StateProjection]
    pub(super) enum State<S, RequestBody, F> {
        Called { #[pin] future: F, call: Call },
        Refused { response: Option<Box<Response<Bytes>>> },
        Waiting { waiting: Waiting, rest: Option<Box<(S, Request<RequestBody>)>> },
    }
}

/// The part of a waiting request that does not depend on the service's types. Boxed, so that
/// requests which pass at once do not carry its size.
pub(super) struct Waiting(Box<Wait>);

struct Wait {
    shared: Arc<Shared>,
    active: Arc<Active>,

    with_ticket: bool,
    stage: Stage,
}

enum Stage {
    Underway(Pin<Box<dyn Future<Output = Box<Passage<'static>>> + Send + Sync>>),
    Finished(Box<Passage<'static>>),
}

impl Waiting {
    pub(super) fn new(
        shared: Arc<Shared>,
        active: Arc<Active>,
        mut passage: Box<Passage<'static>>,

        with_ticket: bool,
    ) -> Self {
        let stage = Stage::Underway(Box::pin(async move {
            passage.finish().await;
            passage
        }));
        Self(Box::new(Wait { shared, active, with_ticket, stage }))
    }
}

impl<S, RequestBody, B> Future for ResponseFuture<S, RequestBody>
where
    S: Service<Request<RequestBody>, Response = Response<B>>,
    B: Body,
{
    type Output = Result<Response<ResponseBody<B>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        const DONE: &str = "a future is not polled after it has finished";
        let mut state = self.project().state;
        loop {
            let next = match state.as_mut().project() {
                StateProjection::Called { future, call } => {
                    let mut result = future.poll(cx);
                    let Poll::Ready(response) = &mut result else { return Poll::Pending };
                    let progress = call.finish(response.as_mut().ok());
                    return result
                        .map_ok(|response| response.map(|body| ResponseBody::new(body, progress)));
                }
                StateProjection::Refused { response } => {
                    return Poll::Ready(Ok(response.take().expect(DONE).map(ResponseBody::from)));
                }
                StateProjection::Waiting { waiting: Waiting(wait), rest } => {
                    let passage = match &mut wait.stage {
                        Stage::Finished(passage) => passage,
                        Stage::Underway(future) => {
                            wait.stage = Stage::Finished(ready!(future.as_mut().poll(cx)));
                            continue;
                        }
                    };
                    // The passage stays open until the service is ready, so a drop still gives back.
                    if !passage.is_refused() {
                        ready!(rest.as_mut().expect(DONE).0.poll_ready(cx))?;
                    }
                    let (mut service, mut request) = *rest.take().expect(DONE);
                    match wait.shared.admit(&wait.active, passage, &mut request, wait.with_ticket) {
                        Ok(call) => State::Called { future: service.call(request), call },
                        Err(response) => State::Refused { response: Some(response) },
                    }
                }
            };
            state.set(next);
        }
    }
}

impl<S: Service<Request<RequestBody>>, RequestBody> fmt::Debug for ResponseFuture<S, RequestBody> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
