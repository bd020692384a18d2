//! The task that keeps a node connected for as long as it has calls.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use super::background;
use super::flight::Router;
use super::node::Node;
use super::session::Session;

/// The pause after a failed attempt to connect doubles, from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));

pub(super) struct Driver {
    node: Arc<Node>,
    router: Option<Weak<dyn Router>>,
    has_ended: bool,
}

impl Driver {
    pub(super) fn start(node: Arc<Node>, router: Option<Weak<dyn Router>>) {
        background::spawn_near_caller(Self { node, router, has_ended: false }.run());
    }

    async fn run(mut self) {
        let mut pause = PAUSES.0;
        while self.is_needed().await {
            if self.serve().await {
                pause = PAUSES.0;
            } else {
                self.router.iter().filter_map(Weak::upgrade).for_each(|router| router.refresh());
                tokio::time::sleep(pause).await;
                pause = PAUSES.1.min(pause * 2);
            }
        }
        self.has_ended = true;
    }

    /// Waits for a call. In an outage none is queued, so it goes on trying without one.
    async fn is_needed(&self) -> bool {
        poll_fn(|cx| match self.node.poll_calls(cx) {
            Poll::Pending if self.node.is_in_outage() => Poll::Ready(true),
            other => other,
        })
        .await
    }

    /// Opens a connection and uses it to its end. Says whether the server was there.
    async fn serve(&self) -> bool {
        match self.node.context.connect(&self.node.address).await {
            Ok((connection, superseded)) => {
                let mut session = Session::new(
                    Arc::clone(&self.node),
                    self.router.clone(),
                    connection,
                    superseded,
                );
                poll_fn(|cx| session.poll(cx)).await.is_ok()
            }
            Err(error) => {
                self.node.go_down(&error);
                false
            }
        }
    }
}

impl Drop for Driver {
    /// If its runtime has shut down, our own thread takes over.
    fn drop(&mut self) {
        if !self.has_ended {
            let successor =
                Self { node: Arc::clone(&self.node), router: self.router.take(), has_ended: false };
            background::spawn(successor.run());
        }
    }
}
