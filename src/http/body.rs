use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::grpc;
use crate::algorithm::Completion;
use crate::engine::InFlight;

pin_project! {
    /// The inner service's response body, or a refusal's. It holds the request's concurrency slots
    /// until it ends, fails or is dropped. The default is empty.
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

impl<B: Body> ResponseBody<B> {
    pub(super) fn new(body: B) -> Self {
        Self { kind: Kind::Inner { body, in_flight: None } }
    }

    /// Keeps the request in flight until the body ends.
    pub(super) fn keep_in_flight(&mut self, request: Option<InFlight>) {
        if let Kind::Inner { in_flight, .. } = &mut self.kind {
            *in_flight = request;
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Own { bytes } => bytes.is_empty(),
        }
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
        let frame = ready!(body.as_mut().poll_frame(cx));
        let (has_ended, completion) = match &frame {
            None => (true, None),
            Some(Err(_)) => (true, Some(Completion::Failed)),
            Some(Ok(frame)) => match frame.trailers_ref() {
                Some(trailers) => (true, grpc::completion(trailers)),
                None => (body.is_end_stream(), None),
            },
        };
        if has_ended && let Some(mut in_flight) = in_flight.take() {
            in_flight.report(completion.unwrap_or(Completion::Succeeded));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended()
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Own { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

opaque_debug!(ResponseBody<B>);
