//! Rates, limits, keys, rules and policies as users write them, and their checking.

pub(crate) mod breaker;
pub(crate) mod client_ip;
pub(crate) mod cost;
pub(crate) mod gauge;
pub(crate) mod key;
pub(crate) mod key_writer;
pub(crate) mod limit;
pub(crate) mod limit_check;
pub(crate) mod plan;
pub(crate) mod plan_table;
pub(crate) mod policy;
pub(crate) mod policy_builder;
pub(crate) mod rate;
pub(crate) mod request;
pub(crate) mod route;
pub(crate) mod rule;
pub(crate) mod rule_check;
pub(crate) mod settings;
#[cfg(feature = "toml")]
pub(crate) mod toml;
pub(crate) mod units;
