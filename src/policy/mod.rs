//! From a request to the limits, keys and costs that apply, and from a decision to a response.

pub(crate) mod answer;
mod builder;
mod client_ip;
mod cost;
mod forwarded;
pub(crate) mod grpc;
mod headers;
mod identify;
mod key;
mod path;
mod request;
mod route;
mod rule;
mod rule_check;
mod select;

use std::fmt;
use std::sync::Arc;

pub use builder::PolicyBuilder;
#[cfg(any(feature = "cli", feature = "retry"))]
pub(crate) use cost::whole_number;
pub use cost::{Cost, PlanSource};
pub use headers::Headers;
pub(crate) use headers::UsualFields;
pub use key::{Key, OnMissingKey};
pub use request::RequestHead;
pub(crate) use request::Subject;
pub use rule::Rule;
pub(crate) use rule_check::CheckedRule;
#[cfg(feature = "cli")]
pub(crate) use {cost::CostKind, forwarded::parse_address};
#[cfg(feature = "toml")]
pub(crate) use {key::KeyKind, request::HeaderSetting};

use crate::store::Settings;

/// Rules, exemptions, how to find the client's address, and which headers to send.
///
/// Every rule that matches a request applies to it, and an empty policy passes everything. A policy
/// holds no counts: those belong to the layer that it is given to. Cloning is cheap.
#[derive(Clone)]
pub struct Policy(pub(crate) Arc<Checked>);

pub(crate) struct Checked {
    /// In the order that requests pass them.
    pub rules: Vec<CheckedRule>,
    /// The rules with no route.
    everywhere: Vec<usize>,
    /// One rule covers every request, with nothing to choose and nothing to settle.
    is_plain: bool,
    routes: route::Routes<select::Target>,
    pub client_ip: client_ip::ClientIp,
    pub headers: Headers,
}

impl Policy {
    /// An empty policy to add rules to.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn has_routes(&self) -> bool {
        !self.0.routes.is_empty()
    }

    pub(crate) fn settings(&self) -> impl Iterator<Item = &Settings> {
        self.0.rules.iter().map(|rule| &rule.settings)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> = self.settings().map(|rule| rule.name).collect();
        f.debug_struct("Policy").field("rules", &rules).finish_non_exhaustive()
    }
}
