//! Tasks that send requests one after another, through the layer on a shared store and through its peer.

use axum::body::Body;
use futures_util::future::try_join_all;
use http::Request;
use tokio::runtime::Runtime;
use tower::{Layer, ServiceExt};
use tower_sluice::RateLimitLayer;

use crate::layers::{DIRECT, bare};
use crate::measure::{compare, time_each};

const CLIENTS: usize = 10_000;

#[derive(Clone, Copy)]
pub struct Load {
    pub tasks: usize,
    pub clients: usize,
    /// In one round, of all tasks together.
    pub requests: usize,
}

impl Load {
    pub fn of(tasks: usize) -> Self {
        Self { tasks, clients: CLIENTS, requests: (1000 * tasks).min(10_240) }
    }

    /// Nanoseconds a request. Making the requests is not timed.
    fn time<F: Future<Output = bool> + Send + 'static>(
        self,
        runtime: &Runtime,
        passes: impl Fn(Request<Body>) -> F + Clone + Send + 'static,
    ) -> f64 {
        let each = self.requests / self.tasks;
        let task = |_| {
            let request = |_| DIRECT.request(fastrand::usize(..self.clients));
            let (requests, passes) = ((0..each).map(request).collect::<Vec<_>>(), passes.clone());
            async move {
                for request in requests {
                    assert!(passes(request).await);
                }
            }
        };
        let tasks: Vec<_> = (0..self.tasks).map(task).collect();
        time_each(self.tasks * each, || {
            let running = tasks.into_iter().map(|task| runtime.spawn(task));
            runtime.block_on(try_join_all(running)).unwrap();
        })
    }

    /// The `peer` says whether a request has passed.
    pub fn compare<F: Future<Output = bool> + Send + 'static>(
        self,
        runtime: &Runtime,
        name: &str,
        rounds: usize,
        layer: RateLimitLayer,
        peer: impl Fn(Request<Body>) -> F + Clone + Send + 'static,
    ) -> f64 {
        let through_layer = move |request| {
            let response = layer.layer(bare()).oneshot(request);
            async { response.await.unwrap().status().is_success() }
        };
        // So that both sides find their keys in the store, as they would in a running service.
        let warm_up = Self { tasks: 512, requests: 4 * self.clients.max(128), ..self };
        warm_up.time(runtime, through_layer.clone());
        warm_up.time(runtime, peer.clone());
        compare(
            &format!("{name}, {} tasks", self.tasks),
            rounds,
            || self.time(runtime, through_layer.clone()),
            || self.time(runtime, peer.clone()),
        )
    }
}
