//! What the limiter counts about itself, and the ways to see it.

mod event;
mod histogram;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod snapshot;
mod tally;
mod top_keys;

pub use event::{Event, Outcome};
pub(crate) use histogram::{Distribution, Histogram};
pub use snapshot::{RuleSnapshot, Snapshot, StoreSnapshot, Timings};
pub(crate) use tally::{CallTally, InProgress, RuleTally};
