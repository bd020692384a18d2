use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::client_ip::{ClientIp, ClientIpSettings};
use super::policy::{CheckedPolicy, Headers, Policy};
use super::route::Route;
use super::rule::Rule;
use crate::error::Error;

const MAX_RULES: usize = 10_000;

/// Collects a [`Policy`]. Mistakes are reported by [`build`](Self::build).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PolicyBuilder {
    rules: Vec<Rule>,
    exempt: Vec<String>,
    client_ip: ClientIpSettings,
    headers: Headers,
}

impl Policy {
    /// An empty policy to add rules to.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }
}

impl PolicyBuilder {
    /// Adds a rule, up to 10,000. Requests pass rules in this order, except that those which all
    /// clients share (keyed only by global or route) come last.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Adds a [route](Rule::route) that no rule applies to. Only the plain spelling of a path is exempt.
    pub fn exempt(mut self, route: impl Into<String>) -> Self {
        self.exempt.push(route.into());
        self
    }

    /// Adds addresses or networks, such as `192.0.2.0/24`, that no rule applies to.
    pub fn exempt_ips(mut self, networks: impl IntoIterator<Item: Into<String>>) -> Self {
        self.client_ip.exempt.extend(networks.into_iter().map(Into::into));
        self
    }

    /// Believes the forwarding header as far as these addresses or networks wrote it. Default: none,
    /// and forwarding headers are ignored.
    pub fn trusted_proxies(mut self, networks: impl IntoIterator<Item: Into<String>>) -> Self {
        self.client_ip.trusted.extend(networks.into_iter().map(Into::into));
        self
    }

    /// Takes the forwarding header's entry this far from the right, and needs no peer address. Safe
    /// only where clients cannot get round the proxies. Default: off.
    pub fn proxy_hops(mut self, hops: usize) -> Self {
        self.client_ip.hops = Some(hops);
        self
    }

    /// The one forwarding header that is read: `forwarded`, or any that lists addresses, such as
    /// `x-real-ip`. Default: `x-forwarded-for`.
    pub fn client_ip_header(mut self, name: impl Into<String>) -> Self {
        self.client_ip.header = Some(name.into());
        self
    }

    /// How many leading bits of an IPv4 address make one client. Default: 32.
    pub fn ipv4_prefix(mut self, bits: u8) -> Self {
        self.client_ip.prefixes.ipv4 = bits;
        self
    }

    /// How many leading bits of an IPv6 address make one client. Default: 56.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.client_ip.prefixes.ipv6 = bits;
        self
    }

    /// Which quota headers responses carry. Default: [`Headers::Ietf`].
    pub fn headers(mut self, headers: Headers) -> Self {
        self.headers = headers;
        self
    }

    /// Checks everything.
    pub fn build(self) -> Result<Policy, Error> {
        if self.rules.len() > MAX_RULES {
            let count = self.rules.len();
            let message = format!("the policy has {count} rules, expected at most {MAX_RULES}");
            return Err(Error::new(message));
        }
        let mut rules = self.rules.into_iter().map(Rule::checked).collect::<Result<Vec<_>, _>>()?;
        let mut names = HashSet::new();
        if let Some(second) = rules.iter().find(|rule| !names.insert(rule.name.as_str())) {
            let message = "an earlier rule has this name, expected each name once";
            return Err(Error::about("name", message).in_rule(&second.name));
        }
        rules.sort_by_key(|rule| rule.key.is_same_for_everyone());

        let exempt = self.exempt.iter().map(|text| Route::parse("exempt", text));
        let exempt = exempt.collect::<Result<_, _>>()?;
        let client_ip = ClientIp::new(&self.client_ip)?;
        let mut first_with_key = HashMap::new();
        let exempt_ips = Arc::from(&client_ip.exempt[..]);
        for index in 0..rules.len() {
            rules[index].exempt_ips = Arc::clone(&exempt_ips);
            rules[index].prefixes = client_ip.prefixes;
            let Some(identity) = rules[index].key.identity() else { continue };
            let first = *first_with_key.entry(identity).or_insert(index);
            if first != index {
                (rules[first].key_cache_id, rules[index].key_cache_id) = (Some(first), Some(first));
            }
        }
        let rules = rules.into_iter().map(Arc::new).collect();
        Ok(Policy(Arc::new(CheckedPolicy { rules, exempt, client_ip, headers: self.headers })))
    }
}
