//! A service that does whatever kind of work each request names, on tokio's clock. Times are seconds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tower_sluice::{KeptSlots, Ticket};

/// An LLM's time to its first token when nothing queues, and for each further frame.
const PREFILL: f64 = 0.1;
const FRAME: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// Waits this long for something that has capacity to spare.
    Wait(f64),
    /// Needs a worker for this long.
    Pool(f64),
    /// The same, in a task of its own, which goes on when the client leaves.
    Detached(f64),
    /// As `Pool`, but is answered with this status if no worker is free.
    PoolOr(f64, u16),
    /// Is answered with this status after this long.
    Fail(f64, u16),
    /// Server-sent events: the first after this long, and then a keep-alive every 15 s.
    Events(f64),
    /// An LLM's answer, which needs a seat in the batch (a worker) until its last frame.
    Generate { frames: usize, speed: f64, preamble: Preamble },
    /// A gRPC stream, each of whose messages needs a worker for `each`.
    Messages { count: usize, each: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preamble {
    None,
    /// A frame is sent before the work has begun.
    Sent,
    /// The same, and the handler keeps its slots until the first token.
    SentAndKept,
}

#[derive(Clone)]
pub struct Backend(Arc<Semaphore>);

pub async fn pause(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds)).await;
}

impl Backend {
    pub fn new(workers: usize) -> Self {
        Self(Arc::new(Semaphore::new(workers)))
    }

    pub async fn use_worker(&self, time: f64) {
        let _worker = self.0.acquire().await;
        pause(time).await;
    }

    /// The work is in the request's extensions.
    pub async fn serve(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let mut response = Response::new(Body::from("done"));
        match *request.extensions().get::<Work>().unwrap() {
            Work::Wait(time) => pause(time).await,
            Work::PoolOr(_, status) if self.0.available_permits() == 0 => {
                *response.status_mut() = StatusCode::from_u16(status).unwrap();
            }
            Work::Pool(time) | Work::PoolOr(time, _) => self.use_worker(time).await,
            Work::Detached(time) => {
                tokio::spawn(async move { self.use_worker(time).await }).await.unwrap();
            }
            Work::Fail(time, status) => {
                pause(time).await;
                *response.status_mut() = StatusCode::from_u16(status).unwrap();
            }
            Work::Events(first) => {
                let gaps = stream::iter([first]).chain(stream::repeat(15.0));
                *response.body_mut() = body(gaps.then(pause).map(|()| "data: news\n\n"));
            }
            Work::Generate { frames, speed, preamble } => {
                let ticket = request.extensions().get::<Ticket>();
                let kept =
                    ticket.filter(|_| preamble == Preamble::SentAndKept).map(Ticket::keep_slots);
                let hello = stream::iter((preamble != Preamble::None).then_some(": hello\n\n"));
                *response.body_mut() = body(hello.chain(self.generate(frames, speed, kept)));
            }
            Work::Messages { count, each } => {
                let message = move |backend: Self| async move {
                    backend.use_worker(each).await;
                    Frame::data(Bytes::from("message"))
                };
                let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let frames = stream::repeat(self)
                    .take(count)
                    .then(message)
                    .chain(stream::iter([Frame::trailers(ok)]));
                *response.body_mut() = Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)));
                response.headers_mut().insert("content-type", "application/grpc".parse().unwrap());
            }
        }
        Ok(response)
    }

    fn generate(
        self,
        frames: usize,
        speed: f64,
        kept: Option<KeptSlots>,
    ) -> impl Stream<Item = &'static str> {
        let prefill = async move {
            let seat = self.0.acquire_owned().await;
            pause(PREFILL / speed).await;
            drop(kept);
            let gaps = stream::iter([0.0]).chain(stream::repeat(FRAME / speed)).take(frames);
            gaps.then(pause).map(move |()| {
                let _held_by_the_stream = &seat;
                "data: tokens\n\n"
            })
        };
        stream::once(prefill).flatten()
    }
}

fn body(frames: impl Stream<Item = &'static str> + Send + 'static) -> Body {
    Body::from_stream(frames.map(Ok::<_, Infallible>))
}
