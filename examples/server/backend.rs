//! `/busy/{ms}`: a backend with a real capacity, like a pool of threads or of database connections.
//! Eight workers finish 80 requests of 100 ms a second. Any more only make its queue longer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::routing::any;
use tokio::sync::Semaphore;

pub struct Backend {
    workers: u16,
    idle_workers: Semaphore,
    in_flight: AtomicUsize,
}

impl Backend {
    pub fn new(workers: u16) -> Arc<Self> {
        let idle_workers = Semaphore::new(workers.into());
        Arc::new(Self { workers, idle_workers, in_flight: AtomicUsize::new(0) })
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        Router::new().route("/busy/{ms}", any(busy)).with_state(self.clone())
    }

    pub fn workers(&self) -> u16 {
        self.workers
    }

    /// The requests that hold a worker or queue for one.
    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }
}

async fn busy(State(backend): State<Arc<Backend>>, Path(ms): Path<u32>) -> &'static str {
    let _counted = InFlight::new(&backend.in_flight);
    let _worker = backend.idle_workers.acquire().await.expect("the semaphore is never closed");
    tokio::time::sleep(Duration::from_millis(ms.into())).await;
    "ok\n"
}

/// Counts a request until it is dropped, which also happens when its client hangs up.
struct InFlight<'a>(&'a AtomicUsize);

impl<'a> InFlight<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
