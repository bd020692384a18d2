use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::rpc;
use crate::algorithm::Completion;
use crate::engine::{InFlight, Releases};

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
        Inner { #[pin] body: B, in_flight: Option<InFlight>, shared_slots: Option<Box<SharedSlots>> },
        Own { bytes: Bytes },
        Omitted { size: SizeHint },
    }
}

/// Under slots in a shared store, a body's last frame waits until the store has heard of their release.
enum SharedSlots {
    /// With what is left of the `Content-Length`, if there is one. A server stops polling there.
    Held { unsent: Option<u64> },
    /// `last` is `None` if the body has ended without a frame.
    Releasing { releases: Releases, last: Option<Frame<Bytes>> },
}

impl SharedSlots {
    #[cold]
    fn new(headers: &HeaderMap) -> Box<Self> {
        let length = headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        Box::new(Self::Held { unsent: length })
    }

    /// Counts a frame. True if it completes the `Content-Length`.
    fn is_completed_by(&mut self, frame: Option<&Frame<impl Buf>>) -> bool {
        let Self::Held { unsent: Some(unsent) } = self else { return false };
        let length = frame.and_then(Frame::data_ref).map_or(0, Buf::remaining);
        *unsent = unsent.saturating_sub(length as u64);
        *unsent == 0
    }
}

impl<B> ResponseBody<B> {
    /// The request stays `in_flight` until the body ends.
    #[inline]
    pub(super) fn new(body: B, in_flight: Option<InFlight>, headers: &HeaderMap) -> Self {
        let open = in_flight.as_ref().and_then(|request| request.grant.open_charges());
        let shared_slots = open.filter(|it| it.has_shared_slots).map(|_| SharedSlots::new(headers));
        Self { kind: Kind::Inner { body, in_flight, shared_slots } }
    }

    /// Stands for a body that is not sent. In a response to `HEAD`, a server takes the length from its `size`.
    pub(super) fn omitted(size: SizeHint) -> Self {
        Self { kind: Kind::Omitted { size } }
    }

    /// The length of the last frame, while that waits.
    fn withheld(&self) -> Option<usize> {
        let Kind::Inner { shared_slots: Some(slots), .. } = &self.kind else { return None };
        let SharedSlots::Releasing { last, .. } = &**slots else { return None };
        Some(last.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len))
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
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let (mut body, in_flight, shared_slots) = match self.as_mut().project().kind.project() {
            KindProjection::Inner { body, in_flight, shared_slots } => {
                (body, in_flight, shared_slots)
            }
            KindProjection::Omitted { .. } => return Poll::Ready(None),
            KindProjection::Own { bytes } if bytes.is_empty() => return Poll::Ready(None),
            KindProjection::Own { bytes } => {
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes).into()))));
            }
        };
        if let Some(SharedSlots::Releasing { releases, last }) = shared_slots.as_deref_mut() {
            ready!(releases.poll(cx));
            let last = last.take().map(|frame| Ok(frame.map_data(Into::into)));
            *shared_slots = None;
            return Poll::Ready(last);
        }
        let poll = body.as_mut().poll_frame(cx);
        let Some(request) = in_flight else { return poll };
        let ending = match &poll {
            Poll::Pending => None,
            Poll::Ready(None) => Some(Completion::Succeeded),
            Poll::Ready(Some(Err(_))) => Some(Completion::Failed),
            Poll::Ready(Some(Ok(frame))) => match frame.trailers_ref() {
                Some(trailers) => Some(rpc::completion(trailers).unwrap_or(Completion::Succeeded)),
                None => body.is_end_stream().then_some(Completion::Succeeded),
            },
        };
        if let Some(completion) = ending {
            request.report(completion);
        }
        request.polled_body(poll.is_ready());
        let is_last = match (shared_slots.as_deref_mut(), &poll) {
            (None, _) | (_, Poll::Pending | Poll::Ready(Some(Err(_)))) => false,
            (Some(slots), Poll::Ready(frame)) => {
                ending.is_some() || slots.is_completed_by(frame.iter().flatten().next())
            }
        };
        let releases = if is_last { request.release_shared_slots() } else { None };
        if ending.is_some() {
            *in_flight = None;
        }
        match (releases, poll) {
            (Some(releases), Poll::Ready(frame)) => {
                let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
                let last = frame.and_then(Result::ok).map(|frame| frame.map_data(to_bytes));
                *shared_slots = Some(Box::new(SharedSlots::Releasing { releases, last }));
                self.poll_frame(cx)
            }
            (_, poll) => poll,
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream() && self.withheld().is_none(),
            Kind::Own { bytes } => bytes.is_empty(),
            Kind::Omitted { size } => size.exact() == Some(0),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => match self.withheld() {
                Some(length) => SizeHint::with_exact(length as u64),
                None => body.size_hint(),
            },
            Kind::Omitted { size } => SizeHint::clone(size),
            Kind::Own { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

opaque_debug!(ResponseBody<B>);
