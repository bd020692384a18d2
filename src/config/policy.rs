use std::fmt;
use std::sync::Arc;

use super::checked_rule::CheckedRule;
use super::client_ip::ClientIp;
use super::route::Route;

/// Rules, exemptions, how to find the client's address, and which headers to send.
///
/// Every rule that matches a request applies to it, and an empty policy passes everything. A policy
/// holds no counts: those belong to the layer that it is given to. Cloning is cheap.
#[derive(Clone)]
pub struct Policy(pub(crate) Arc<CheckedPolicy>);

pub(crate) struct CheckedPolicy {
    /// In the order that requests pass them.
    pub rules: Vec<Arc<CheckedRule>>,
    pub exempt: Vec<Route>,
    pub client_ip: ClientIp,
    pub headers: Headers,
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> = self.0.rules.iter().map(|rule| rule.name).collect();
        f.debug_struct("Policy").field("rules", &rules).finish_non_exhaustive()
    }
}

/// Which quota headers responses carry. `Retry-After` is sent with any of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit-Policy` and `RateLimit`, always as in draft 10.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, the last in seconds from now.
    Legacy,
    /// Both kinds.
    Both,
    /// None, which spares each response their allocations.
    None,
}
