//! From a request to the limits, keys and costs that apply, and from a decision to a response.

use std::fmt;
use std::sync::Arc;

use super::policy_builder::PolicyBuilder;
use super::route::Routes;
use super::rule_check::CheckedRule;
use super::settings::RuleSettings;
use crate::http::client_ip::ClientIp;
use crate::http::compiled::Target;
use crate::http::headers::Headers;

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
    pub everywhere: Vec<usize>,
    /// One rule covers every request, with nothing to choose and nothing to settle.
    pub is_plain: bool,
    pub routes: Routes<Target>,
    pub client_ip: ClientIp,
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

    pub(crate) fn settings(&self) -> impl Iterator<Item = &RuleSettings> {
        self.0.rules.iter().map(|rule| &rule.settings)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> = self.settings().map(|rule| rule.name).collect();
        f.debug_struct("Policy").field("rules", &rules).finish_non_exhaustive()
    }
}
