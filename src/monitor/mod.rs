//! What the limiter counts about itself, and the ways to see it.

pub(crate) mod counters;
pub(crate) mod event;
#[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
pub(crate) mod metrics;
#[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
mod recorder;
pub(crate) mod snapshot;
pub(crate) mod striped;
pub(crate) mod timings;
pub(crate) mod top_keys;
