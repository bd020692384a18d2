//! `sluice check`.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use http::Method;

use super::columns::Columns;
use super::describe;
use super::output::{Failure, printable};
use crate::config::CheckedRule;
use crate::config::cost::CostKind;
use crate::config::key::KeyKind;
use crate::config::policy::Policy;
use crate::config::route::Route;
use crate::config::rule_check::MAX_WAITERS_PER_KEY;
use crate::config::toml::draft::{Draft, read_draft};
use crate::config::toml::file::text_of;
use crate::config::toml::rule::kind_and_name;
use crate::error::Error;

pub(super) fn run(path: &Path, out: &mut impl Write) -> Result<(), Failure> {
    let text = text_of(path)?;
    let draft = read_draft(&text, Some(path), &Columns::default())?;
    let policy = draft.build()?;
    let rules = &policy.0.rules;
    for rule in rules {
        writeln!(out, "{}: {}", rule.name, printable(&describe::rule(rule, &draft)))?;
    }
    let warnings = warnings(&policy, &draft);
    for warning in &warnings {
        writeln!(out, "warning: {}", printable(warning))?;
    }
    let counted =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let remark = if warnings.is_empty() {
        String::new()
    } else {
        format!(", with {}", counted(warnings.len(), "warning"))
    };
    let meaning = if rules.is_empty() { ", so everything passes" } else { "" };
    Ok(writeln!(
        out,
        "{} is valid: {}{meaning}{remark}.",
        printable(&path.display().to_string()),
        counted(rules.len(), "rule")
    )?)
}

fn warnings(policy: &Policy, draft: &Draft<'_>) -> Vec<String> {
    let client_ip = &policy.0.client_ip;
    let placed = |warning: Error| {
        let place = draft.place(warning.rule(), warning.setting());
        warning.at(place).to_string()
    };
    let mut warnings: Vec<_> = policy.warnings().into_iter().map(placed).collect();
    let is_vast = |network: &&ipnet::IpNet| network.prefix_len() < 7;
    for network in client_ip.trusted.iter().filter(is_vast) {
        let place = draft.place(None, Some("trusted_proxies"));
        warnings.push(format!("{place}: `trusted_proxies` has {network}, which trusts every client there as a proxy: each can claim any address. List only your own proxies."));
    }
    for network in client_ip.exempt.iter().filter(is_vast) {
        warnings.push(format!(
            "{}: `exempt_ips` has {network}, which exempts much of the internet.",
            draft.place(None, Some("exempt_ips"))
        ));
    }
    let mut by_address = Coverage::default();
    for rule in &policy.0.rules {
        let name = rule.name.as_str();
        for (setting, warning) in rule_warnings(rule, &by_address, draft) {
            warnings.push(format!(
                "{}: rule {name:?}: {warning}",
                draft.place(Some(name), Some(setting))
            ));
        }
        let leaves = rule.key.leaves();
        let is_by_address = leaves.iter().any(|leaf| matches!(leaf, KeyKind::Ip))
            && leaves.iter().all(|leaf| matches!(leaf, KeyKind::Ip | KeyKind::Route));
        if is_by_address && !rule.shadow && rule.hosts.is_empty() {
            by_address.add(rule);
        }
    }
    warnings
}

/// The requests that a set of rules is sure to match, judged only by the text of their route patterns.
#[derive(Default)]
struct Coverage<'a> {
    patterns: HashSet<(Option<&'a Method>, &'a str)>,
    /// The part before `{*rest}` of each wildcard pattern. The empty prefix matches any path.
    prefixes: HashSet<(Option<&'a Method>, &'a str)>,
}

impl<'a> Coverage<'a> {
    fn add(&mut self, rule: &'a CheckedRule) {
        if rule.routes.is_empty() {
            self.prefixes.insert((None, ""));
        }
        for Route { method, pattern, .. } in &rule.routes {
            match pattern.split_once("{*") {
                Some((prefix, _)) => self.prefixes.insert((method.as_ref(), prefix)),
                None if pattern == "*" => self.prefixes.insert((method.as_ref(), "")),
                None => self.patterns.insert((method.as_ref(), pattern)),
            };
        }
    }

    fn covers(&self, rule: &'a CheckedRule) -> bool {
        let covers = |method, pattern: &str| {
            let mut prefixes =
                pattern.char_indices().map(|(at, _)| &pattern[..at]).chain([pattern]);
            self.patterns.contains(&(method, pattern))
                || prefixes.any(|prefix| self.prefixes.contains(&(method, prefix)))
        };
        let covers_route = |route: &'a Route| {
            covers(None, &route.pattern) || covers(route.method.as_ref(), &route.pattern)
        };
        if rule.routes.is_empty() { covers(None, "") } else { rule.routes.iter().all(covers_route) }
    }
}

fn rule_warnings(
    rule: &CheckedRule,
    by_address: &Coverage<'_>,
    draft: &Draft<'_>,
) -> Vec<(&'static str, String)> {
    const OVERWRITE: &str = "Make sure that a proxy overwrites it.";
    const METHODS: [&str; 10] =
        ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE", "QUERY"];
    let CheckedRule { max_wait, max_queue, .. } = *rule;
    let limit = rule.limit;
    let mut warnings = Vec::new();
    let is_chosen = |leaf: &&KeyKind| {
        matches!(
            leaf,
            KeyKind::Bearer
                | KeyKind::Header(_)
                | KeyKind::Cookie(_)
                | KeyKind::Query(_)
                | KeyKind::Param(_)
        )
    };
    let is_any_host = |leaf: &&KeyKind| matches!(leaf, KeyKind::Host) && rule.hosts.is_empty();
    if rule.key.leaves().iter().any(|leaf| is_chosen(leaf) || is_any_host(leaf))
        && !by_address.covers(rule)
    {
        warnings.push(("key", format!("clients choose their own `{}`, and get a fresh limit with each new one. Put a rule by `ip` before it.", rule.key)));
    }
    if let Some(tenant) = rule.fair_by.as_ref().filter(|key| key.leaves().iter().any(is_chosen)) {
        warnings.push(("fair_by", format!("clients choose their own `{tenant}`, and get another share with each new one. Share by what your auth layer has verified.")));
    }
    if let Some(header) = rule.plan_source.as_ref().and_then(|plan| plan.header_name()) {
        warnings.push((
            "plan",
            format!(
                "the plan is read from the header {header}, which clients can send. {OVERWRITE}"
            ),
        ));
    }
    match &rule.cost.0 {
        CostKind::Header(header) if header.as_str() != "content-length" => {
            warnings.push((
                "cost",
                format!(
                    "the cost is read from the header {header}, which clients can send. {OVERWRITE}"
                ),
            ));
        }
        CostKind::Header(_) if rule.default_cost == 1 => warnings
            .push(("cost", "a body sent without a length costs 1. Set `default_cost`.".to_owned())),
        CostKind::Fixed(cost) if limit.capacity > 0 && !rule.fits(*cost, &rule.own_plan) => {
            warnings.push((
                "cost",
                format!("a cost of {cost} never fits this limit, so every request is refused."),
            ));
        }
        _ => {}
    }
    if rule.cost.fixed().is_none()
        && limit.capacity > 0
        && !rule.fits(rule.default_cost, &rule.own_plan)
    {
        warnings.push(("default_cost", "`default_cost` never fits, so requests that state no cost are refused, those without a body too.".to_owned()));
    }
    if !limit.has_rate()
        && max_wait.is_some()
        && max_queue == MAX_WAITERS_PER_KEY
        && !rule.key.is_same_for_everyone()
        && rule.fair_by.is_none()
    {
        warnings.push((
            "max_wait",
            "one client could take all of the layer's places for waiters. Set `max_queue`."
                .to_owned(),
        ));
    }
    for method in rule
        .routes
        .iter()
        .filter_map(|route| route.method.as_ref())
        .filter(|method| !METHODS.contains(&method.as_str()))
    {
        warnings.push((
            "route",
            format!("{method} is no standard method, so the route may match nothing."),
        ));
    }
    for (setting, how) in [("when", "leave out"), ("unless", "send")] {
        if draft.written(&rule.name, setting).iter().any(|text| kind_and_name(text).0 == "header") {
            warnings.push((
                setting,
                format!("the rule depends on a header, which clients can {how}. {OVERWRITE}"),
            ));
        }
    }
    warnings
}
