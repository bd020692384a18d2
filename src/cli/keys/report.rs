//! What `sluice keys` prints, for people or as JSON. It never repeats the key that it was given, which may be a token.

use std::time::Duration;

use serde_json::{Value, json};

use crate::cli::output::grouped;
use crate::engine::{BlockList, BlockedKey, Usage};
use crate::time::{DAY, HOUR, MINUTE, SECOND, nanos};

const NO_PLAN: &str = "These are the rule's own numbers. `--plan NAME` gives a plan's.";

pub(super) enum Report {
    /// Each rule's name and list.
    Blocked(Vec<(String, BlockList)>),
    /// `may_have_plan` is true if the rule has plans and `--plan` named none, so `usage` has the
    /// rule's own numbers.
    Usage {
        rule: String,
        usage: Usage,
        block: Option<BlockedKey>,
        may_have_plan: bool,
    },
    Banned {
        rule: String,
        time: Duration,
    },
    Unblocked {
        rule: String,
    },
    Reset {
        rule: String,
    },
}

impl Report {
    /// The report as lines of text. The caller must still escape them with `printable`.
    pub(super) fn lines(&self) -> Vec<String> {
        match self {
            Self::Blocked(lists) => table(lists),
            Self::Usage { rule, usage, block, may_have_plan } => {
                let mut lines = vec![format!("{rule}: {}", counts(usage))];
                lines.extend(standing(usage, block.as_ref(), *may_have_plan));
                lines.extend(may_have_plan.then(|| NO_PLAN.to_owned()));
                lines
            }
            Self::Banned { rule, time } => {
                vec![format!("{rule}: the key is banned for {}.", rounded(*time))]
            }
            Self::Unblocked { rule } => {
                vec![format!("{rule}: the block is lifted, and the count is kept.")]
            }
            Self::Reset { rule } => {
                vec![format!("{rule}: the count is forgotten, and any block is lifted.")]
            }
        }
    }

    pub(super) fn json(&self, warnings: &[String]) -> String {
        let block =
            |it: &BlockedKey| json!({ "kind": kind(it), "seconds_left": seconds(it.time_left) });
        let mut value = match self {
            Self::Blocked(lists) => {
                let entry = |rule: &str, it: &BlockedKey| {
                    let mut entry = block(it);
                    (entry["rule"], entry["key"]) = (json!(rule), json!(it.key));
                    entry
                };
                let entries = lists
                    .iter()
                    .flat_map(|(rule, list)| list.keys.iter().map(|it| entry(rule, it)));
                let cut_short =
                    lists.iter().filter(|(_, list)| list.is_cut_short).map(|(rule, _)| rule);
                json!({ "blocked": Vec::from_iter(entries), "cut_short": Vec::from_iter(cut_short) })
            }
            Self::Usage { rule, usage, block: blocked, .. } => json!({
                "rule": rule,
                "limit": usage.limit(),
                "used": usage.used(),
                "held": usage.held(),
                "remaining": usage.limit().map(|_| usage.remaining()),
                "reset_seconds": seconds(usage.reset_after()),
                "wait_seconds": usage.wait().map(seconds),
                "block": blocked.as_ref().map(block),
            }),
            Self::Banned { rule, time } => {
                json!({ "rule": rule, "banned_seconds": seconds(*time) })
            }
            Self::Unblocked { rule } => json!({ "rule": rule, "unblocked": true }),
            Self::Reset { rule } => json!({ "rule": rule, "reset": true }),
        };
        let remark = matches!(self, Self::Usage { may_have_plan: true, .. }).then_some(NO_PLAN);
        value["warnings"] = warnings.iter().map(String::as_str).chain(remark).collect();
        in_ascii(&value)
    }
}

/// The key comes last, so that it can be copied whole and cannot pose as another column.
fn table(lists: &[(String, BlockList)]) -> Vec<String> {
    let blocking = || lists.iter().filter(|(_, list)| !list.keys.is_empty());
    let Some(width) = blocking().map(|(rule, _)| rule.len().max("RULE".len())).max() else {
        return vec!["No key is blocked.".to_owned()];
    };
    let row = |rule: &str, kind: &str, time: &str, key: &str| {
        format!("{rule:width$}  {kind:8}  {time:10}  {key}")
    };
    let mut lines = vec![row("RULE", "BLOCK", "TIME LEFT", "KEY")];
    for (rule, list) in blocking() {
        lines.extend(
            list.keys.iter().map(|it| row(rule, kind(it), &rounded(it.time_left), &it.key)),
        );
    }
    for (rule, list) in blocking().filter(|(_, list)| list.is_cut_short) {
        let listed = grouped(list.keys.len() as u64);
        lines
            .push(format!("The list of {rule} is cut short: more than {listed} keys are blocked."));
    }
    lines
}

fn counts(usage: &Usage) -> String {
    let Some(limit) = usage.limit() else { return "the plan has no limit.".to_owned() };
    let held = if usage.held() > 0 {
        format!(", and {} more held", grouped(usage.held()))
    } else {
        String::new()
    };
    format!("{} of {} used{held}.", grouped(usage.used()), grouped(limit))
}

/// Why the key is refused, if it is.
fn standing(usage: &Usage, block: Option<&BlockedKey>, may_have_plan: bool) -> Vec<String> {
    let blocked = block.map(|it| {
        let how = if it.is_ban { "banned by hand" } else { "locked out" };
        format!("It is {how} for another {}.", rounded(it.time_left))
    });
    let is_spent =
        usage.limit().is_some_and(|limit| usage.used().saturating_add(usage.held()) >= limit);
    let limited = match usage.wait() {
        None => Some("Its limit is 0, so no request passes.".to_owned()),
        Some(wait) if is_spent => {
            Some(format!("It is at its limit. A request passes in {}.", rounded(wait)))
        }
        _ if block.is_some() => None,
        Some(Duration::ZERO) => Some("A request passes now.".to_owned()),
        Some(wait) => Some(format!("A request passes in {}.", rounded(wait))),
    };
    let condition = if may_have_plan { "Without a plan: " } else { "" };
    blocked.into_iter().chain(limited.map(|verdict| format!("{condition}{verdict}"))).collect()
}

fn kind(block: &BlockedKey) -> &'static str {
    if block.is_ban { "ban" } else { "lock-out" }
}

fn seconds(time: Duration) -> u64 {
    nanos(time).div_ceil(SECOND)
}

/// Formats `time` in its two largest units, as in `2h 5min`.
fn rounded(time: Duration) -> String {
    let time = seconds(time).saturating_mul(SECOND);
    let pairs = [(DAY, "d", HOUR, "h"), (HOUR, "h", MINUTE, "min"), (MINUTE, "min", SECOND, "s")];
    match pairs.into_iter().find(|(large, ..)| time >= *large) {
        Some((large, name, small, small_name)) => {
            format!("{}{name} {}{small_name}", time / large, time % large / small)
        }
        None => format!("{}s", time / SECOND),
    }
}

/// Serializes `value` as pure ASCII. serde_json escapes only the first 32 control characters, and a
/// terminal would obey the others.
fn in_ascii(value: &Value) -> String {
    let escape = |unit: u16| match char::from_u32(unit.into()) {
        Some(c @ ' '..='~') => c.to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(escape).collect()
}
