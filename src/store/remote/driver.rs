//! The task that keeps a queue's server connected for as long as the queue has calls.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::backend::Server;
use super::background;
use super::queue::Queue;
use super::session::Session;

/// The pause after a failed attempt to connect doubles, from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));

pub(crate) struct Driver {
    queue: Arc<Queue>,
    server: Arc<dyn Server>,
    has_ended: bool,
}

impl Driver {
    /// It begins on our own thread, and moves to the runtime of the first request that has worker threads.
    pub(crate) fn start(queue: Arc<Queue>, server: Arc<dyn Server>) {
        background::spawn(Self { queue, server, has_ended: false }.run());
    }

    async fn run(mut self) {
        let mut pause = PAUSES.0;
        while self.is_needed().await {
            if let Some(runtime) = self.queue.take_new_runtime() {
                return self.move_to(&runtime);
            }
            if self.serve().await {
                pause = PAUSES.0;
            } else {
                self.server.note_failure();
                tokio::time::sleep(pause).await;
                pause = PAUSES.1.min(pause * 2);
            }
        }
        self.queue.close();
        self.has_ended = true;
    }

    fn move_to(self, runtime: &tokio::runtime::Handle) {
        runtime.spawn(self.run());
    }

    /// Waits for a call. In an outage none is queued, so it goes on trying without one.
    async fn is_needed(&self) -> bool {
        poll_fn(|cx| match self.queue.poll_calls(cx) {
            Poll::Pending if self.queue.outage().is_some() => Poll::Ready(true),
            other => other,
        })
        .await
    }

    /// Opens a connection and uses it to its end. Says whether the server was there.
    async fn serve(&self) -> bool {
        let (queue, server) = (Arc::clone(&self.queue), Arc::clone(&self.server));
        match Arc::clone(&server).connect().await {
            Ok(connection) => {
                let mut session = Session::new(queue, server, connection);
                poll_fn(|cx| session.poll(cx)).await.is_ok()
            }
            Err(error) => {
                queue.go_down(&error);
                false
            }
        }
    }
}

impl Drop for Driver {
    /// If its runtime has shut down, our own thread takes over.
    fn drop(&mut self) {
        if !self.has_ended {
            Self::start(Arc::clone(&self.queue), Arc::clone(&self.server));
        }
    }
}
