use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::admit::Call;
use super::body::ResponseBody;
use super::state::{CompiledPolicy, Shared};
use crate::engine::future::{POLLED_AGAIN, Waiter, Waiting};

pin_project! {
    /// The future of [`RateLimit`](crate::service::RateLimit). Dropping it while it waits gives its turn back.
    pub struct ResponseFuture<S, RequestBody>
    where
        S: Service<Request<RequestBody>>,
    {
        #[pin]
        pub(crate) state: State<S, RequestBody, S::Future>,
    }
}

pin_project! {
    #[project = StateProjection]
    pub(crate) enum State<S, RequestBody, F> {
        Called { #[pin] future: F, call: Call },
        Refused { response: Option<Box<Response<Bytes>>> },
        Waiting { waiting: Waiting<S, Request<RequestBody>, Arrival> },
    }
}

/// What a waiting request remembers of its arrival.
pub(crate) struct Arrival {
    pub shared: Arc<Shared>,
    pub active: Arc<CompiledPolicy>,
    pub with_ticket: bool,
}

impl<S, RequestBody, B> Future for ResponseFuture<S, RequestBody>
where
    S: Service<Request<RequestBody>, Response = Response<B>>,
    B: Body,
{
    type Output = Result<Response<ResponseBody<B>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                StateProjection::Called { future, call } => {
                    let mut output =
                        future.poll(cx).map_ok(|response| response.map(ResponseBody::new));
                    match &mut output {
                        Poll::Ready(Ok(response)) => call.respond(response),
                        Poll::Ready(Err(_)) => call.fail(),
                        Poll::Pending => {}
                    }
                    return output;
                }
                StateProjection::Refused { response } => {
                    let response = response.take().expect(POLLED_AGAIN);
                    return Poll::Ready(Ok(response.map(ResponseBody::from)));
                }
                StateProjection::Waiting { waiting } => {
                    let waiter = ready!(waiting.poll(cx))?;
                    State::end_wait(state.as_mut(), waiter);
                }
            }
        }
    }
}

impl<S: Service<Request<RequestBody>>, RequestBody> State<S, RequestBody, S::Future> {
    #[inline(never)]
    fn end_wait(mut self: Pin<&mut Self>, waiter: Waiter<S, Request<RequestBody>, Arrival>) {
        let Waiter { mut acquisition, mut service, mut request, rest } = waiter;
        let Arrival { shared, active, with_ticket } = rest;
        self.set(match shared.admit(&active, &mut acquisition, &mut request, with_ticket) {
            Ok(call) => Self::Called { future: service.call(request), call },
            Err(response) => Self::Refused { response: Some(response) },
        });
    }
}

impl<S: Service<Request<RequestBody>>, RequestBody> fmt::Debug for ResponseFuture<S, RequestBody> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
