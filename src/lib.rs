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
//! | [`Store`] | where the counts live: memory, SQLite, PostgreSQL, Redis or a [database] of your own |
//! | [`Limiter`] | a keyed limit without HTTP |
//!
//! Start with [`guide::servers`] or [`guide::recipes`]. No feature is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum`, `tonic` | the peer's address and the route from their requests. **A key by address needs one of them**, or a `SocketAddr` in the request's extensions. |
//! | `sqlite`, `postgres` | those URLs in [`Store::from_url`] |
//! | `redis` | Redis's URLs there, and `RedisStore` |
//! | `toml` | `PolicyReader` |
//! | `serde` | `Deserialize` for `Policy` and `Rate`, to keep them in the app's own configuration |
//! | `metrics`, `metrics-0-24` | `Builder::metrics`, for exporters on version 0.25 or 0.24 of that crate |
//! | `retry` | `RetryPolicy` and `Limiter::pause_as_asked`, for clients |
//! | `stream` | `Limiter::pace` |
//! | `cli` | the `sluice` command |
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(test)]
extern crate self as tower_sluice;

// Each part uses only those above it.
mod drop_out_of_line;
mod error;
#[macro_use]
mod opaque;
mod reason;
mod sync;
mod time;

mod algorithm;
mod clock;

mod config;

mod monitor;

mod store;

mod engine;

mod http;

mod limiter;

mod builder;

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
        feature = "sqlite",
        feature = "toml",
        feature = "serde",
        feature = "metrics",
        feature = "retry",
        feature = "stream"
    )
))]
pub mod guide;

#[cfg(feature = "toml")]
pub use self::http::follow::Follower;
pub use self::http::layer::RateLimitLayer;
pub use self::http::ticket::{KeptSlots, Ticket};
pub use algorithm::Anchor;
pub use builder::Builder;
pub use clock::{Clock, ManualClock};
#[cfg(feature = "toml")]
pub use config::PolicyReader;
pub use config::{
    Adaptive, Alternative, AsKey, Breaker, Cost, Gauge, Headers, Key, KeyWriter, Limit,
    OnMissingKey, OnStoreError, ParsedKey, Plan, PlanSource, Policy, PolicyBuilder, Rate,
    RequestHead, Rule,
};
pub use engine::{BlockList, BlockedKey, Refusal, Usage};
pub use error::Error;
pub use limiter::call_error::CallError;
pub use limiter::claim::Claim;
pub use limiter::handle::Limiter;
#[cfg(feature = "stream")]
pub use limiter::paced::Paced;
pub use limiter::paced_body::PacedBody;
pub use limiter::permit::Permit;
pub use limiter::reservation::Reservation;
pub use monitor::event::{Event, Outcome};
pub use monitor::snapshot::{GaugeSnapshot, KeySnapshot, RuleSnapshot, Snapshot, StoreSnapshot};
pub use monitor::timings::Timings;
pub use reason::Reason;
#[cfg(feature = "retry")]
pub use retry::RetryPolicy;
pub use store::choice::Store;
#[cfg(feature = "redis")]
pub use store::redis::store::RedisStore;

/// What a store of your own implements.
pub mod database {
    pub use crate::store::database::interface::{BoxError, Database, Row};
}

/// The types that a layer makes, which few programs need to name.
pub mod service {
    pub use crate::http::body::ResponseBody;
    pub use crate::http::future::ResponseFuture;
    pub use crate::http::service::{Http, RateLimit};
    pub use crate::limiter::calls::{CallFuture, Calls};
}
