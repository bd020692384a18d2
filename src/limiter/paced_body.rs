//! Limiting bandwidth: an HTTP body whose bytes wait for their turns.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};

use super::handle::Limiter;
use super::reservation::Turn;
use crate::config::AsKey;
use crate::time::{FOREVER, MILLISECOND, Nanos, scale_down};

/// Chunks are split into pieces of what the rate allows in this time, so that the flow looks even.
const PIECE_TIME: Nanos = 100 * MILLISECOND;
/// The smallest piece under a low rate, if the limit has room for it, since each piece costs a decision.
const MIN_PIECE: u64 = 16 * 1024;

/// Takes the next piece off a chunk, and asks for its turn.
type NextPiece = Box<dyn FnMut(&mut Bytes) -> (Bytes, Turn) + Send>;

pin_project_lite::pin_project! {
    /// A body that flows no faster than its limiter allows. See [`Limiter::pace_body`].
    pub struct PacedBody<B> {
        #[pin]
        body: B,
        next_piece: NextPiece,
        waiting: Option<(Bytes, Turn)>,
        // What is left of the chunk that was read last.
        rest: Bytes,
    }
}

opaque_debug!(PacedBody<B>);

impl Limiter {
    /// Paces a request's or a response's body, at a cost of 1 for each byte. Bodies with the same key
    /// share the rate.
    ///
    /// ```
    /// # use {axum::body::Body, tower_sluice::{Limit, Limiter, Rate}};
    /// # let download = Body::from("a large file");
    /// let bandwidth = Limiter::new(Limit::token_bucket(Rate::per_second(1_000_000)))?;
    /// let paced = Body::new(bandwidth.pace_body("user-7", download));
    /// # Ok::<(), tower_sluice::Error>(())
    /// ```
    ///
    /// Chunks may have any size. A body is finished even after [`close`](Self::close), and does not count
    /// against `max_waiters`. If the limiter refuses, as past the rule's `max_wait`, the body ends with
    /// that [`Refusal`](crate::Refusal) as its error.
    pub fn pace_body<B: Body>(&self, key: impl AsKey + Send + 'static, body: B) -> PacedBody<B> {
        let limiter = self.clone();
        let next_piece = move |chunk: &mut Bytes| {
            let piece = chunk.split_to(limiter.piece_size().min(chunk.len() as u64) as usize);
            let mut turn = limiter.prepare(&key, piece.len() as u64, FOREVER);
            turn.acquisition.needs.no_waiting_room = true;
            (piece, turn.into_future())
        };
        PacedBody { body, next_piece: Box::new(next_piece), waiting: None, rest: Bytes::new() }
    }

    /// The size is worked out anew for each piece, since a reload may have changed the numbers.
    fn piece_size(&self) -> u64 {
        let Some(rule) = self.rule_in_force() else { return u64::MAX };
        let Some(plan) = self.plan_under(&rule) else { return u64::MAX };
        let limit = plan.numbers;
        let even = scale_down(limit.count, PIECE_TIME, limit.period);
        let size =
            if rule.limit.takes_any_cost { even } else { even.max(MIN_PIECE).min(limit.capacity) };
        size.min(rule.max_cost).max(1)
    }
}

impl<B: Body<Error: Into<Box<dyn Error + Send + Sync>>>> Body for PacedBody<B> {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let mut this = self.project();
        while this.waiting.is_none() && this.rest.is_empty() {
            let Some(frame) = ready!(this.body.as_mut().poll_frame(cx)) else {
                return Poll::Ready(None);
            };
            let frame = frame
                .map_err(Into::into)?
                .map_data(|mut data| data.copy_to_bytes(data.remaining()));
            match frame.into_data() {
                Ok(chunk) => *this.rest = chunk,
                Err(trailers) => return Poll::Ready(Some(Ok(trailers))),
            }
        }
        let (piece, turn) = this.waiting.get_or_insert_with(|| (this.next_piece)(this.rest));
        let admission = ready!(turn.as_mut().poll(cx));
        let piece = std::mem::take(piece);
        *this.waiting = None;
        Poll::Ready(Some(admission.map(|_| Frame::data(piece)).map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.waiting.is_none() && self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let held = self.rest.len() + self.waiting.as_ref().map_or(0, |(piece, _)| piece.len());
        let (inner, mut hint) = (self.body.size_hint(), SizeHint::new());
        hint.set_lower(inner.lower().saturating_add(held as u64));
        if let Some(upper) = inner.upper() {
            hint.set_upper(upper.saturating_add(held as u64));
        }
        hint
    }
}
