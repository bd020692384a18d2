use std::fmt;

use tower_layer::Layer;

use super::service::{Http, RateLimit};
use crate::config::Policy;
use crate::error::Error;
use crate::monitor::snapshot::Snapshot;

/// Passes, delays or refuses the requests of the service it wraps.
///
/// Clones, and all the services made from them, share one set of counts. It can be built outside a
/// runtime and needs no background task.
///
/// The type parameter matters only for [`for_calls`](Self::for_calls), which wraps services that do
/// not speak HTTP.
#[derive(Clone)]
pub struct RateLimitLayer<Mode = Http> {
    pub(crate) mode: Mode,
}

impl RateLimitLayer {
    /// Puts a new policy in force for this layer and its clones, atomically.
    ///
    /// A rule whose name, key and algorithm are unchanged keeps its counts, and reserved turns stand.
    /// Adding or removing `warm_up`, `fair_by`, `local` or `shards` may begin them anew, and so does a new
    /// `ipv4_prefix` or `ipv6_prefix` for keys with an address.
    ///
    /// New numbers are applied to every key before this returns, so with millions of keys call it off
    /// the runtime's threads. It fails, leaving the old policy, if the store cannot honour the new one.
    pub fn reload(&self, policy: Policy) -> Result<(), Error> {
        self.mode.0.reload(Ok(policy))
    }

    /// For shutting down: every request that waits, now or later, gets a 503 at once and is refunded.
    /// Running requests and paced bodies finish, and requests that need not wait still pass. It also
    /// closes the layer's limiters, and cannot be undone.
    pub fn close(&self) {
        self.mode.0.engine.close();
    }

    /// Waits until the store has every release, refund and settlement made so far, what passed in an outage, and
    /// the prefetched tokens. Call it before the process exits. In memory it returns at once.
    ///
    /// It fails if 11 s pass (2 s for Redis, and more under a longer `deadline`) in which none lands, or if any have
    /// been given up since the last flush. The error says how many.
    pub async fn flush(&self) -> Result<(), Error> {
        self.mode.0.engine.flush().await
    }

    /// What it has counted so far.
    pub fn snapshot(&self) -> Snapshot {
        self.mode.0.engine.snapshot()
    }

    /// Hands the counts to the `metrics` recorder now. See [`Builder::metrics`](crate::Builder::metrics).
    #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
    pub fn publish_metrics(&self) {
        self.mode.0.engine.publish_metrics();
    }
}

impl<S, Mode: Clone> Layer<S> for RateLimitLayer<Mode> {
    type Service = RateLimit<S, Mode>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimit { inner, mode: self.mode.clone() }
    }
}

impl<Mode: fmt::Debug> fmt::Debug for RateLimitLayer<Mode> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitLayer").field(&self.mode).finish()
    }
}
