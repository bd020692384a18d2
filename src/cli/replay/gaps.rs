//! What a policy needs of a log, and what the log lacks.

use std::collections::HashSet;

use serde::Serialize;

use super::traffic::{Traffic, Wanted};
use crate::algorithm::checked::Params;
use crate::config::checked_rule::CheckedRule;
use crate::config::key::{Key, KeyKind};
use crate::config::policy::Policy;
use crate::config::toml::draft::Draft;
use crate::config::toml::rule::kind_and_name;

#[derive(Serialize)]
pub(super) struct Gap {
    pub rule: String,
    pub lacks: String,
    /// The end of the sentence "rule NAME was left out: ...".
    pub reason: String,
    /// Whether the rule is left out of the replay. Without its key, for example, a rule would put
    /// all requests in one bucket, and hide what the other rules do.
    #[serde(rename = "left_out")]
    pub is_left_out: bool,
}

impl Gap {
    fn adaptive(rule: &CheckedRule) -> Self {
        let reason =
            "an adaptive limit learns from a running service, and a log has none".to_owned();
        Self {
            rule: rule.name.to_string(),
            lacks: "a service to measure".to_owned(),
            reason,
            is_left_out: true,
        }
    }

    /// `lacks` is a column's name, or words for what no log can have.
    fn in_log(rule: &CheckedRule, lacks: String, is_left_out: bool) -> Self {
        let reason = match lacks.as_str() {
            words if words.starts_with("the ") => format!("the log lacks {lacks}"),
            column => {
                let is_own =
                    matches!(column, "ip" | "method" | "path" | "host" | "status" | "duration");
                let kind = if is_own || column.starts_with("custom:") { "" } else { "header:" };
                format!(
                    "the log lacks {lacks} (if a field has it, pass --field {kind}{lacks}=FIELD)"
                )
            }
        };
        Self { rule: rule.name.to_string(), lacks, reason, is_left_out }
    }
}

pub(super) fn wanted(policy: &Policy, draft: &Draft<'_>) -> Wanted {
    let rules = &policy.0.rules;
    let tenants = || rules.iter().filter_map(|rule| rule.fair_by.as_ref());
    let leaves = || rules.iter().map(|rule| &rule.key).chain(tenants()).flat_map(Key::leaves);
    let mut columns = vec![
        policy.0.client_ip.header.to_string(),
        "content-type".to_owned(),
        "grpc-timeout".to_owned(),
    ];
    columns.extend(leaves().filter_map(column_of));
    for rule in rules {
        for setting in ["host", "when", "unless", "cost", "plan"] {
            columns.extend(columns_read_by(setting, rule, draft));
        }
    }
    columns.extend(rules.iter().filter_map(|rule| gauge_column(rule)));
    let query = leaves().any(|leaf| matches!(leaf, KeyKind::Query(_)));
    let has_routes = !policy.0.exempt.is_empty()
        || rules.iter().any(|rule| !rule.routes.is_empty() || !rule.except.is_empty());
    Wanted {
        address: leaves().any(|leaf| matches!(leaf, KeyKind::Ip)),
        path: query || has_routes || leaves().any(|leaf| matches!(leaf, KeyKind::Route)),
        query,
        // An error refunds a hold, but a rule that settles can be replayed without statuses.
        status: rules.iter().any(|rule| needs_status(rule) || rule.has_holds),
        duration: rules.iter().any(|rule| reads_duration(rule)),
        columns,
        costs: rules.iter().flat_map(|rule| columns_read_by("cost", rule, draft)).collect(),
    }
}

fn needs_status(rule: &CheckedRule) -> bool {
    rule.count_statuses.is_some() || matches!(rule.limit.params, Params::CircuitBreaker(_))
}

fn reads_duration(rule: &CheckedRule) -> bool {
    match rule.limit.params {
        Params::Slots(_) => true,
        Params::CircuitBreaker(breaker) => breaker.slow_call.is_some(),
        // A charge is held for as long as its request lasts.
        _ => rule.has_holds,
    }
}

fn column_of(leaf: &KeyKind) -> Option<String> {
    match leaf {
        KeyKind::Ip => Some("ip".to_owned()),
        KeyKind::Host => Some("host".to_owned()),
        KeyKind::Bearer => Some("authorization".to_owned()),
        KeyKind::Cookie(_) => Some("cookie".to_owned()),
        KeyKind::Query(_) => Some("path".to_owned()),
        KeyKind::Header(name) => Some(name.to_string()),
        KeyKind::Custom { name, .. } => Some(format!("custom:{name}")),
        _ => None,
    }
}

fn columns_read_by(setting: &'static str, rule: &CheckedRule, draft: &Draft<'_>) -> Vec<String> {
    let column = |text: &String| match kind_and_name(text) {
        _ if setting == "host" => "host".to_owned(),
        (kind, Some(name)) if kind == "custom" => format!("custom:{name}"),
        (_, Some(header)) => header.split('=').next().unwrap_or_default().trim().to_owned(),
        (header, None) => header,
    };
    let mut columns: Vec<_> = draft.written(&rule.name, setting).iter().map(column).collect();
    columns.dedup();
    columns
}

fn gauge_column(rule: &CheckedRule) -> Option<String> {
    rule.limit_as_written.gauge().map(|gauge| format!("custom:{}", gauge.name()))
}

pub(super) fn find(policy: &Policy, draft: &Draft<'_>, traffic: &Traffic) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for rule in &policy.0.rules {
        if let Params::AdaptiveSlots(_) = rule.limit.params {
            gaps.push(Gap::adaptive(rule));
            continue;
        }
        let mut note = |lacks, is_left_out| gaps.push(Gap::in_log(rule, lacks, is_left_out));
        let mut lacking = Vec::new();
        let keys = std::iter::once(&rule.key).chain(&rule.fair_by);
        let keys_lacking =
            keys.filter(|key| !accepts_key(key, rule, policy, traffic, &mut lacking)).count();
        for lacks in lacking {
            note(lacks, keys_lacking > 0);
        }
        let algorithm = rule.limit.params;
        let own =
            |is_needed: bool, column: &str| Vec::from_iter(is_needed.then(|| column.to_owned()));
        let needs = [
            (own(!rule.routes.is_empty(), "path"), true),
            (columns_read_by("host", rule, draft), true),
            (columns_read_by("when", rule, draft), true),
            (Vec::from_iter(gauge_column(rule)), true),
            (own(matches!(algorithm, Params::Slots(_)), "duration"), true),
            (own(needs_status(rule), "status"), true),
            (own(rule.routes.iter().any(|route| route.method.is_some()), "method"), false),
            (columns_read_by("unless", rule, draft), false),
            (columns_read_by("cost", rule, draft), false),
            (columns_read_by("plan", rule, draft), false),
        ];
        for (columns, is_essential) in needs {
            for column in columns.into_iter().filter(|column| !traffic.has(column)) {
                note(column, is_essential);
            }
        }
        if rule.is_settled_by_caller {
            note("the true cost that the handler settles".to_owned(), false);
        }
    }
    // A rule that was left out never ran, so drop the gaps that say it ran on its defaults.
    let left_out: HashSet<_> =
        gaps.iter().filter(|gap| gap.is_left_out).map(|gap| gap.rule.clone()).collect();
    gaps.retain(|gap| gap.is_left_out || !left_out.contains(&gap.rule));
    gaps
}

fn accepts_key(
    key: &Key,
    rule: &CheckedRule,
    policy: &Policy,
    traffic: &Traffic,
    lacking: &mut Vec<String>,
) -> bool {
    let mut count_had = |keys: &[Key]| {
        keys.iter().filter(|key| accepts_key(key, rule, policy, traffic, lacking)).count()
    };
    let client_ip = &policy.0.client_ip;
    let lacks = match &key.0 {
        KeyKind::All(parts) => return count_had(parts) == parts.len(),
        KeyKind::First(alternatives) => return count_had(alternatives) > 0,
        KeyKind::Manual => Some("the keys that a handler gives it".to_owned()),
        KeyKind::Ip if client_ip.hops.is_some() && traffic.has(client_ip.header.as_str()) => None,
        KeyKind::Route | KeyKind::Param(_) if rule.routes.is_empty() => {
            Some("the app's own routes".to_owned())
        }
        leaf => column_of(leaf).filter(|column| !traffic.has(column)),
    };
    let is_present = lacks.is_none();
    lacking.extend(lacks);
    is_present
}
