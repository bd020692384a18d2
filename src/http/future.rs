use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::response::Parts;
use http::{Request, Response};
use http_body::{Body, SizeHint};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use super::compiled::CompiledPolicy;
use crate::engine::{Decided, LimitedFuture, Releases, poll_guarded};

pin_project! {
    /// The future of [`RateLimit`](crate::service::RateLimit). Dropping it while it waits gives its turn back.
    pub struct ResponseFuture<S: Service<Request<RequestBody>>, RequestBody> {
        #[pin]
        pub(super) inner: LimitedFuture<S, Request<RequestBody>, Arc<CompiledPolicy>>,
        pub(super) ending: Option<Box<Ending>>,
    }
}

/// A response that has no body to send, while it waits for its slots to be freed.
pub(super) struct Ending {
    head: Parts,
    size: SizeHint,
    releases: Releases,
}

impl<S, RequestBody, B> Future for ResponseFuture<S, RequestBody>
where
    S: Service<Request<RequestBody>, Response = Response<B>>,
    B: Body,
{
    type Output = Result<Response<ResponseBody<B>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if this.ending.is_some() {
            return poll_ending(this.ending, cx).map(Ok);
        }
        let (future, awaited) = match ready!(this.inner.poll_decided(cx))? {
            Decided::Called(future, awaited) => (future, awaited),
            Decided::Refused(response) => return Poll::Ready(Ok(response.map(ResponseBody::from))),
        };
        let output = ready!(poll_guarded(&mut awaited.in_flight, || future.poll(cx)));
        let (mut head, body) = output.inspect_err(|_| awaited.fail())?.into_parts();
        let mut releases = None;
        let in_flight = awaited.respond(&mut head, body.is_end_stream(), |it| releases = Some(it));
        if let Some(releases) = releases {
            // The body is dropped, so that the future need not be able to hold one.
            let size =
                if body.is_end_stream() { SizeHint::with_exact(0) } else { body.size_hint() };
            *this.ending = Some(Box::new(Ending { head, size, releases }));
            return poll_ending(this.ending, cx).map(Ok);
        }
        let body = ResponseBody::new(body, in_flight, &head.headers);
        Poll::Ready(Ok(Response::from_parts(head, body)))
    }
}

#[cold]
fn poll_ending<B>(
    ending: &mut Option<Box<Ending>>,
    cx: &mut Context<'_>,
) -> Poll<Response<ResponseBody<B>>> {
    match ending.take_if(|ending| ending.releases.poll(cx).is_ready()) {
        Some(ended) => {
            Poll::Ready(Response::from_parts(ended.head, ResponseBody::omitted(ended.size)))
        }
        None => Poll::Pending,
    }
}

opaque_debug!(ResponseFuture<S: Service<Request<RequestBody>>, RequestBody>);
