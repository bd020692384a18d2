//! Settings that are valid, but can never take effect or put distinct clients into one bucket.
//! A layer logs them when it is given the policy, and `sluice check` prints them.

use std::collections::HashSet;

use ipnet::IpNet;

use super::checked_rule::CheckedRule;
use super::client_ip::ClientIp;
use super::policy::Policy;
use super::route::{Route, Segment};
use super::units::Span;
use crate::error::Error;

/// A provider commonly has a /32, so a shorter prefix joins whole providers.
const MIN_IPV6_PREFIX: u8 = 32;
/// Likewise for an IPv4 /16.
const MIN_IPV4_PREFIX: u8 = 16;

impl Policy {
    /// Each warning names its setting and the fix.
    pub(crate) fn warnings(&self) -> Vec<Error> {
        let mut warnings = client_warnings(&self.0.client_ip);
        warnings.extend(
            self.0.exempt.iter().filter_map(|route| bracket_param_warning("exempt", route)),
        );
        let exempt = self.0.exempt.iter().map(Route::to_string).collect();
        for rule in &self.0.rules {
            let in_rule = |warning: Error| warning.in_rule(&rule.name);
            warnings.extend(rule_warnings(rule, &exempt).into_iter().map(in_rule));
        }
        warnings
    }
}

fn client_warnings(settings: &ClientIp) -> Vec<Error> {
    let mut warnings = Vec::new();
    // The ranges are sorted and disjoint, so only the last to start at or before a network can contain it.
    let trusted = IpNet::aggregate(&settings.trusted);
    for exempt in &settings.exempt {
        let after = trusted.partition_point(|proxies| proxies.network() <= exempt.network());
        if trusted[..after].last().is_some_and(|proxies| proxies.contains(exempt)) {
            let message = format!(
                "`exempt_ips` has {exempt}, which is within `trusted_proxies`. A proxy is never taken \
                 for the client, so it matches nothing. Exempt health checks by their route: exempt = [\"/healthz\"]."
            );
            warnings.push(Error::about("exempt_ips", message));
        }
    }
    if settings.prefixes.ipv4 < MIN_IPV4_PREFIX {
        let message = "`ipv4_prefix` is so short that all customers of a provider count as one client. Use 24 to 32.";
        warnings.push(Error::about("ipv4_prefix", message));
    }
    if settings.prefixes.ipv6 < MIN_IPV6_PREFIX {
        let message = "`ipv6_prefix` is so short that all customers of a provider count as one client. Use 48 to 64.";
        warnings.push(Error::about("ipv6_prefix", message));
    }
    warnings
}

/// `exempt` has the policy's exempt routes, as text.
fn rule_warnings(rule: &CheckedRule, exempt: &HashSet<String>) -> Vec<Error> {
    let mut warnings = Vec::new();
    warnings.extend(rule.routes.iter().filter_map(|route| bracket_param_warning("route", route)));
    warnings.extend(rule.except.iter().filter_map(|route| bracket_param_warning("except", route)));
    let except: HashSet<_> = rule.except.iter().map(Route::to_string).collect();
    let is_let_off = |route: &str| exempt.contains(route) || except.contains(route);
    for route in &rule.routes {
        if is_let_off(&route.to_string()) || is_let_off(&route.pattern) || is_let_off("*") {
            let message = format!(
                "`exempt` or `except` lets {route} off, so the rule never applies there. Remove one of the two."
            );
            warnings.push(Error::about("route", message));
        }
    }
    if rule.plan_source.as_ref().is_some_and(|plan| plan.header_name().is_some())
        && rule.plans.names.is_empty()
    {
        let message =
            "the header can only name a plan, and the rule has none. List them in `plans`.";
        warnings.push(Error::about("plan", message));
    }
    if rule.max_queue == 0 && rule.max_wait.is_some_and(|wait| wait > 0) {
        let message = "`max_queue` is 0, so no request waits. Raise it, or leave it out.";
        warnings.push(Error::about("max_queue", message));
    }
    warnings.extend(short_block_warning(rule));
    warnings
}

/// Warns of a `block_for` that ends before the limit would let the key in again anyway.
fn short_block_warning(rule: &CheckedRule) -> Option<Error> {
    let longest = *rule.block_for.as_ref()?.times.iter().max()?;
    let limit = rule.limit;
    let (what, lasts) = if limit.refills {
        ("wait for one token", limit.period / limit.count.max(1))
    } else {
        ("window", limit.period)
    };
    (longest < lasts).then(|| {
        let message = format!(
            "`block_for` is at most {}, and the rule's {what} outlasts it, so a key that is over the limit \
             is refused for up to {} anyway. Block for longer than that, or shorten the rate's period.",
            Span(longest),
            Span(lasts)
        );
        Error::about("block_for", message)
    })
}

/// Warns of a parameter in another framework's syntax, such as `<id>`, `<int:id>` or `[id]`.
fn bracket_param_warning(setting: &'static str, route: &Route) -> Option<Error> {
    let name = route.segments.iter().find_map(|segment| match segment {
        Segment::Literal(text) => match &text[..] {
            [b'<', name @ .., b'>'] | [b'[', name @ .., b']'] => Some(name),
            _ => None,
        },
        _ => None,
    })?;
    let name = String::from_utf8_lossy(name);
    let name = name.rsplit(':').next()?;
    let fix =
        if name.contains("..") { format!("*{}", name.trim_matches('.')) } else { name.into() };
    let message = format!("{route} has brackets, which match only themselves. Write {{{fix}}}.");
    Some(Error::about(setting, message))
}
