use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::grpc;
use crate::algorithm::Completion;
use crate::engine::InFlight;

pin_project! {
    /// The inner service's response body, or a refusal's. It holds the request's concurrency slots
    /// until it ends, fails or is dropped, and an adaptive limit's until its first frame. The default is empty.
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Inner { #[pin] body: B, in_flight: Option<InFlight> },
        Own { bytes: Bytes },
    }
}

impl<B> ResponseBody<B> {
    /// The request stays `in_flight` until the body ends.
    pub(super) fn new(body: B, in_flight: Option<InFlight>) -> Self {
        Self { kind: Kind::Inner { body, in_flight } }
    }
}

impl<B> From<Bytes> for ResponseBody<B> {
    fn from(bytes: Bytes) -> Self {
        Self { kind: Kind::Own { bytes } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<B: Body<Data: From<Bytes>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let (mut body, in_flight) = match self.project().kind.project() {
            KindProjection::Inner { body, in_flight } => (body, in_flight),
            KindProjection::Own { bytes } if bytes.is_empty() => return Poll::Ready(None),
            KindProjection::Own { bytes } => {
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes).into()))));
            }
        };
        let poll = body.as_mut().poll_frame(cx);
        let Some(request) = in_flight else { return poll };
        let ending = match &poll {
            Poll::Pending => None,
            Poll::Ready(None) => Some(Completion::Succeeded),
            Poll::Ready(Some(Err(_))) => Some(Completion::Failed),
            Poll::Ready(Some(Ok(frame))) => match frame.trailers_ref() {
                Some(trailers) => Some(grpc::completion(trailers).unwrap_or(Completion::Succeeded)),
                None => body.is_end_stream().then_some(Completion::Succeeded),
            },
        };
        if let Some(completion) = ending {
            request.report(completion);
        }
        request.polled_body(poll.is_ready());
        if ending.is_some() {
            *in_flight = None;
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Own { bytes } => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Own { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

opaque_debug!(ResponseBody<B>);
