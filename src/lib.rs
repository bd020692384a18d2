//! x
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(test)]
extern crate self as tower_sluice;

// Each part uses only those above it.
mod error;
mod sync;
mod time;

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
pub use monitor::{Event, Outcome, RuleSnapshot, Snapshot, StoreSnapshot, Timings};
pub use policy::{
    Cost, Headers, Key, OnMissingKey, PlanSource, Policy, PolicyBuilder, RequestHead, Rule,
};
#[cfg(feature = "retry")]
pub use retry::RetryPolicy;
#[cfg(feature = "redis")]
pub use store::RedisStore;
pub use store::{Alternative, AsKey, KeyWriter, OnStoreError, Reason, Store};

/// The types that a layer makes, which few programs need to name.
pub mod service {
    pub use crate::layer::{CallFuture, Calls, Http, RateLimit, ResponseBody, ResponseFuture};
}
