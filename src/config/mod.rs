//! Rates, limits, keys, rules and policies as users write them, and their checking.

pub(crate) mod adaptive;
mod anchor;
pub(crate) mod breaker;
pub(crate) mod checked_rule;
pub(crate) mod client_ip;
pub(crate) mod cost;
mod fair;
pub(crate) mod gauge;
pub(crate) mod host;
pub(crate) mod key;
pub(crate) mod key_text;
pub(crate) mod key_writer;
pub(crate) mod limit;
pub(crate) mod limit_check;
mod lint;
pub(crate) mod plan;
mod plan_choice;
pub(crate) mod plan_table;
pub(crate) mod policy;
pub(crate) mod policy_builder;
pub(crate) mod rate;
pub(crate) mod request;
pub(crate) mod route;
pub(crate) mod rule;
pub(crate) mod rule_check;
#[cfg(feature = "toml")]
pub(crate) mod toml;
pub(crate) mod units;

pub use self::adaptive::Adaptive;
pub use self::breaker::Breaker;
pub(crate) use self::checked_rule::{CheckedRule, RuleName};
pub(crate) use self::client_ip::ClientIp;
pub(crate) use self::cost::whole_number;
pub use self::cost::{Cost, PlanSource};
pub use self::gauge::Gauge;
pub(crate) use self::gauge::Subscriber;
pub(crate) use self::key::KeyKind;
pub use self::key::{Key, OnMissingKey};
pub use self::key_text::ParsedKey;
pub use self::key_writer::{Alternative, AsKey, KeyWriter};
pub(crate) use self::key_writer::{KeyId, address_bits};
pub use self::limit::Limit;
pub use self::plan::Plan;
pub(crate) use self::plan_choice::IgnoredPlan;
pub(crate) use self::plan_table::{AnchorSource, CheckedPlan, PlanTable};
pub use self::policy::{Headers, Policy};
pub use self::policy_builder::PolicyBuilder;
pub use self::rate::Rate;
pub(crate) use self::rate::{MAX_COUNT, MAX_MONTHS, MAX_PERIOD};
pub(crate) use self::request::Found;
pub use self::request::RequestHead;
pub(crate) use self::route::{Affixes, Route, Segment};
pub use self::rule::{OnStoreError, Rule};
#[cfg(feature = "toml")]
pub use self::toml::reader::PolicyReader;
