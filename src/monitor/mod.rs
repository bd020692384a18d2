//! What the limiter counts about itself, and the ways to see it.

mod event;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod snapshot;
mod tally;
mod top_keys;

pub use event::{Event, Outcome};
pub use snapshot::{GaugeSnapshot, KeySnapshot, RuleSnapshot, Snapshot};
pub(crate) use tally::{CallTally, InProgress, RuleTally};
