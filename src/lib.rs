//! A rate limiter for tower, axum and tonic. [`RateLimitLayer`] takes a key from each request, and lets
//! it pass, holds it until its reserved turn, or refuses it.
//!
//! ```
//! use std::time::Duration;
//! use tower_sluice::{Key, Limit, Policy, Rate, RateLimitLayer, Rule};
//!
//! // One line: 10 requests a second for each client address.
//! let layer = RateLimitLayer::per_ip(Rate::per_second(10));
//!
//! // A policy: every rule that matches a request applies to it.
//! let policy = Policy::builder()
//!     .rule(Rule::new("per-ip", Key::ip(), Limit::token_bucket(Rate::per_second(100)).burst(200)))
//!     .rule(
//!         Rule::new("generate", Key::bearer(), Limit::token_bucket(Rate::per_second(5)))
//!             .route("POST /v1/generate")
//!             .max_wait(Duration::from_secs(2)),
//!     )
//!     .build()?;
//! let layer = RateLimitLayer::new(policy);
//! # Ok::<(), tower_sluice::Error>(())
//! ```
//!
//! | Word | Means |
//! |---|---|
//! | [`Rate`] | a count per period |
//! | [`Limit`] | an algorithm and its numbers |
//! | [`Key`] | who is counted |
//! | [`Rule`] | a name, the requests it covers, a key, one limit, a cost, and how long a request may wait |
//! | [`Policy`] | rules, exemptions, how to find the client's address, which headers to send |
//! | [`Store`] | where the counts live: memory or Redis |
//! | [`Limiter`] | a keyed limit without HTTP |
//!
//! Start with [`guide::servers`]. No feature is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum`, `tonic` | the peer's address and the route from their requests. **A key by address needs one of them**, or a `SocketAddr` in the request's extensions. |
//! | `redis` | `RedisStore` |
//! | `toml` | `PolicyReader` |
//! | `metrics` | `Builder::metrics` |
//! | `retry` | `RetryPolicy`, for clients |
//! | `stream` | `Limiter::pace` |
//! | `cli` | the `sluice` command |
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(test)]
extern crate self as tower_sluice;

// Each part uses only those above it.
mod error;
mod intern;
mod sync;
mod time;
mod timings;

mod algorithm;
mod clock;

mod limit;

mod store;

mod monitor;

mod limiter;

mod policy;

mod layer;

mod builder;

#[cfg(feature = "toml")]
mod file;
#[cfg(feature = "retry")]
mod retry;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

// Its snippets need every feature.
#[cfg(any(
    all(doc, not(doctest)),
    all(
        doctest,
        feature = "axum",
        feature = "tonic",
        feature = "redis",
        feature = "toml",
        feature = "metrics",
        feature = "stream"
    )
))]
pub mod guide;

pub use builder::Builder;
pub use clock::{Clock, ManualClock};
pub use error::Error;
#[cfg(feature = "toml")]
pub use file::{Follower, PolicyReader};
pub use layer::{CallError, KeptSlots, RateLimitLayer, Ticket};
pub use limit::{Breaker, Gauge, Limit, Plan, Rate};
#[cfg(feature = "stream")]
pub use limiter::Paced;
pub use limiter::{Limiter, Permit, Refusal, Reservation, Usage};
pub use monitor::{Event, GaugeSnapshot, KeySnapshot, Outcome, RuleSnapshot, Snapshot};
pub use policy::{
    Cost, Headers, Key, OnMissingKey, PlanSource, Policy, PolicyBuilder, RequestHead, Rule,
};
#[cfg(feature = "retry")]
pub use retry::RetryPolicy;
#[cfg(feature = "redis")]
pub use store::RedisStore;
pub use store::{Alternative, AsKey, KeyWriter, OnStoreError, Reason, Store, StoreSnapshot};
pub use timings::Timings;

/// The types that a layer makes, which few programs need to name.
pub mod service {
    pub use crate::layer::{CallFuture, Calls, Http, RateLimit, ResponseBody, ResponseFuture};
}
