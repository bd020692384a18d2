//! Where counts live. A store keeps state for each key, and applies an algorithm to it atomically.

pub(crate) mod check;
pub(crate) mod memory;
#[cfg(test)]
pub(crate) mod model_check;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "redis")]
pub(crate) mod remote;
pub(crate) mod rule_store;
pub(crate) mod shedder;

pub(crate) use self::check::{Check, Decision, Ending, Receipt, Signal, Status, Until};
pub(crate) use self::rule_store::{RuleStore, Store};
