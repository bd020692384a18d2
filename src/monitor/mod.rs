//! What the limiter counts about itself, and the ways to see it.

pub(crate) mod counters;
pub(crate) mod event;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
pub(crate) mod snapshot;
pub(crate) mod striped;
pub(crate) mod timings;
pub(crate) mod top_keys;
