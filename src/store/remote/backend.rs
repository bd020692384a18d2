//! What a shared store implements: finding a key's server, connecting to it, and running batches there.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::command::{BatchCommands, Record};
use super::key_name::KeyName;
use super::query::{Answer, Query};
use super::queue::Queue;
use crate::error::Error;

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The most pipelines that a connection has in flight.
pub(crate) const MAX_PIPELINES: usize = 32;

/// A store's servers. Each has a queue of its own, so one that is down holds up only its own keys.
pub(crate) trait Backend: Send + Sync {
    fn queue_for(&self, key: &KeyName<'_>) -> Arc<Queue>;

    /// The queues that have been started.
    fn queues(&self) -> Vec<Arc<Queue>>;
}

/// The server behind one queue.
pub(crate) trait Server: Send + Sync {
    /// It must end within a time limit of its own.
    fn connect(self: Arc<Self>) -> BoxFuture<Result<Box<dyn Connection>, Error>>;

    /// Hears that the server has failed, so that the backend can look for its successor.
    fn note_failure(&self);
}

/// Runs batches in the order in which they were added, each atomically and at most once.
pub(crate) trait Connection: Send {
    /// Adds a batch to the next pipeline.
    fn add(&mut self, batch: &BatchCommands<'_>);

    /// Adds a query to the next pipeline, where it counts as a batch. The flags are as in [`BatchCommands`].
    fn add_query(&mut self, query: &Arc<Query>, is_retry: bool, is_redirected: bool);

    /// Sends the pipeline. One with no batches only asks whether the server is there.
    fn send(&mut self);

    /// The outcome of each batch in the oldest pipeline. A pipeline with no batches has an outcome only
    /// if the server refuses it. An error means that the connection is lost, even with nothing in flight.
    fn poll_outcomes(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Outcome>, Error>>;

    /// Ready once another server has taken this one's place. It is not polled again after that.
    fn poll_superseded(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

/// What became of a batch. Only `Ran`, `Answered` and `Unknown` can have changed anything.
pub(crate) enum Outcome {
    Ran(Vec<Record>),
    Answered(Answer),
    /// The connection has learnt what the server needs, so the batch can be sent again at once.
    Retry,
    /// The server is healthy, but cannot run this batch yet.
    RetryLater,
    /// Another server has the batch's key. If that `is_temporary`, only this batch is to follow it there.
    Moved {
        to: Arc<Queue>,
        is_temporary: bool,
    },
    Refused(Error),
    /// The batch has not run, and the server counts as down until a new connection succeeds.
    Down(Error),
    Unknown(Error),
}
