use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use super::compiled::CompiledPolicy;
use crate::engine::{Decided, LimitedFuture, poll_guarded};

pin_project! {
    /// The future of [`RateLimit`](crate::service::RateLimit). Dropping it while it waits gives its turn back.
    pub struct ResponseFuture<S: Service<Request<RequestBody>>, RequestBody> {
        #[pin]
        pub(super) inner: LimitedFuture<S, Request<RequestBody>, Arc<CompiledPolicy>>,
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
        let (future, awaited) = match ready!(self.project().inner.poll_decided(cx))? {
            Decided::Called(future, awaited) => (future, awaited),
            Decided::Refused(response) => return Poll::Ready(Ok(response.map(ResponseBody::from))),
        };
        let output = ready!(poll_guarded(&mut awaited.in_flight, || future.poll(cx)));
        let (mut head, body) = output.inspect_err(|_| awaited.fail())?.into_parts();
        let in_flight = awaited.respond(&mut head, body.is_end_stream());
        Poll::Ready(Ok(Response::from_parts(head, ResponseBody::new(body, in_flight))))
    }
}

opaque_debug!(ResponseFuture<S: Service<Request<RequestBody>>, RequestBody>);
