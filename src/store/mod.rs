//! Where counts live. A store keeps state for each key, and applies an algorithm to it atomically.

pub(crate) mod blocks;
pub(crate) mod check;
pub(crate) mod choice;
pub(crate) mod database;
pub(crate) mod memory;
#[cfg(test)]
pub(crate) mod model_check;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only Redis has several servers"))]
pub(crate) mod remote;
pub(crate) mod rule_store;
pub(crate) mod shedder;
#[cfg(test)]
mod tests;
#[cfg(any(feature = "redis", feature = "postgres"))]
mod tls;

pub(crate) use self::check::{Check, Decision, Ending, Receipt, Signal, Status, Until};
pub(crate) use self::choice::Store;
pub(crate) use self::rule_store::RuleStore;
