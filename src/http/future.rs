use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{Request, Response};
use http_body::Body;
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
        // The head of a response that has no body to send, while it waits for its slots to be freed.
        pub(super) ending: Option<Box<(Parts, Releases)>>,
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
            // The body is dropped, so that the future need not be able to hold one. In a response to
            // `HEAD`, a server would have taken the length from it.
            if let Some(length) = body.size_hint().exact().filter(|length| *length > 0) {
                head.headers.entry(CONTENT_LENGTH).or_insert(length.into());
            }
            *this.ending = Some(Box::new((head, releases)));
            return poll_ending(this.ending, cx).map(Ok);
        }
        let body = ResponseBody::new(body, in_flight, &head.headers);
        Poll::Ready(Ok(Response::from_parts(head, body)))
    }
}

#[cold]
fn poll_ending<B>(
    ending: &mut Option<Box<(Parts, Releases)>>,
    cx: &mut Context<'_>,
) -> Poll<Response<ResponseBody<B>>> {
    match ending.take_if(|ending| ending.1.poll(cx).is_ready()) {
        Some(ended) => Poll::Ready(Response::from_parts(ended.0, ResponseBody::default())),
        None => Poll::Pending,
    }
}

opaque_debug!(ResponseFuture<S: Service<Request<RequestBody>>, RequestBody>);
