use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::handle::Limiter;
use super::permit::Permit;
use super::reservation::Turn;
use crate::config::AsKey;
use crate::engine::Refusal;

type Acquire<T> = Box<dyn FnMut(&T) -> Turn + Send>;

pin_project_lite::pin_project! {
    /// A stream whose items each wait for their turn. See [`Limiter::pace`].
    #[must_use = "streams do nothing unless polled"]
    pub struct Paced<S: Stream> {
        #[pin]
        stream: S,
        acquire: Acquire<S::Item>,
        waiting: Option<(S::Item, Turn)>,
    }
}

impl Limiter {
    /// Paces a stream, such as a consumer's messages. `key` and `cost` are asked once per item.
    ///
    /// It reads one item at a time and keeps their order. A refused item comes with its refusal, so
    /// none is lost; keep the permit while working on an item under a concurrency limit.
    pub fn pace<S: Stream, K: AsKey + 'static>(
        &self,
        stream: S,
        mut key: impl FnMut(&S::Item) -> K + Send + 'static,
        mut cost: impl FnMut(&S::Item) -> u64 + Send + 'static,
    ) -> Paced<S> {
        let limiter = self.clone();
        let acquire =
            move |item: &S::Item| -> Turn { Box::pin(limiter.acquire(key(item), cost(item))) };
        Paced { stream, acquire: Box::new(acquire), waiting: None }
    }
}

impl<S: Stream> Stream for Paced<S> {
    type Item = (S::Item, Result<Permit, Refusal>);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.project();
        if this.waiting.is_none() {
            let Some(item) = ready!(this.stream.poll_next(cx)) else { return Poll::Ready(None) };
            let turn = (this.acquire)(&item);
            *this.waiting = Some((item, turn));
        }
        let (_, turn) = this.waiting.as_mut().expect("an item has been read");
        let permit = ready!(turn.as_mut().poll(cx));
        Poll::Ready(this.waiting.take().map(|(item, _)| (item, permit)))
    }
}

impl<S: Stream> fmt::Debug for Paced<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Paced").field("is_waiting", &self.waiting.is_some()).finish_non_exhaustive()
    }
}
