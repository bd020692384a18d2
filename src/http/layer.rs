//! The tower layer, its service, future and body.

use std::fmt;
use std::sync::Arc;

use tower_layer::Layer;

use super::service::RateLimit;
use super::state::Shared;
use crate::builder::Builder;
use crate::config::key::Key;
use crate::config::limit::Limit;
use crate::config::policy::Policy;
use crate::config::rate::Rate;
use crate::config::rule::Rule;
use crate::error::Error;
use crate::limiter::handle::Limiter;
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

/// The usual mode of a [`RateLimitLayer`]: HTTP and gRPC requests, under a [`Policy`].
#[derive(Clone)]
pub struct Http(pub(crate) Arc<Shared>);

impl RateLimitLayer {
    /// A layer that counts in memory.
    pub fn new(policy: Policy) -> Self {
        Self::builder(policy).assemble()
    }

    /// A token bucket for each client address, in a rule named `per-ip`.
    ///
    /// A rate that [`PolicyBuilder::build`](crate::PolicyBuilder::build) would refuse is logged as an
    /// error, and the layer refuses everything. Use a policy for rates that come from configuration.
    pub fn per_ip(rate: Rate) -> Self {
        let policy = |rate| {
            Policy::builder()
                .rule(Rule::new("per-ip", Key::ip(), Limit::token_bucket(rate)))
                .build()
        };
        policy(rate).map_or_else(
            |error| {
                tracing::error!(%error, "refusing every request");
                Self::per_ip(Rate::per_second(0))
            },
            Self::new,
        )
    }

    /// A layer with more settings: a store, a clock, monitoring.
    pub fn builder(policy: Policy) -> Builder<Policy> {
        Builder::new(policy)
    }

    /// Puts a new policy in force for this layer and its clones, atomically.
    ///
    /// A rule whose name, key and algorithm are unchanged keeps its counts, and reserved turns stand.
    /// Adding or removing `warm_up`, or in Redis `local` or `shards`, begins them anew.
    ///
    /// New numbers are applied to every key before this returns, so with millions of keys call it off
    /// the runtime's threads. It fails, leaving the old policy, if the store cannot honour the new one.
    pub fn reload(&self, policy: Policy) -> Result<(), Error> {
        self.mode.0.reload(Ok(policy))
    }

    /// A rule's limiter: to apply a [manual](Key::manual) rule, or to look up or reset any rule's keys.
    ///
    /// It follows reloads, and passes everything while the policy has no rule of that name.
    pub fn limiter(&self, rule: &str) -> Result<Limiter, Error> {
        self.mode.0.limiter(rule)
    }

    /// What it has counted so far.
    pub fn snapshot(&self) -> Snapshot {
        self.mode.0.engine.snapshot()
    }

    /// Hands the counts to the `metrics` recorder now. See [`Builder::metrics`].
    #[cfg(feature = "metrics")]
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

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.active.load().policy.fmt(f)
    }
}
