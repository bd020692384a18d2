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

pub(crate) use self::client_ip::ClientIp;
pub(crate) use self::cost::whole_number;
pub(crate) use self::gauge::{Gauge, Reader};
pub(crate) use self::key::{Key, KeyKind, OnMissingKey};
pub(crate) use self::key_writer::{AsKey, KeyId, KeyWriter, address_bits};
pub(crate) use self::limit::Limit;
pub(crate) use self::plan::Plan;
pub(crate) use self::plan_table::{PlanChoice, PlanTable};
pub(crate) use self::policy::{Headers, Policy};
pub(crate) use self::rate::Rate;
pub(crate) use self::request::{Found, RequestHead};
pub(crate) use self::route::{Affixes, Route, Segment};
pub(crate) use self::rule::Rule;
pub(crate) use self::rule_check::CheckedRule;
pub(crate) use self::settings::RuleSettings;
