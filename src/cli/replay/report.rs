//! The summary of a replay. Its JSON field names are a promise to scripts.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::engine::Decision;
use super::gaps::Gap;
use super::plot::Timeline;
use super::timestamp;
use super::traffic::{Traffic, Unreadable};
use crate::cli::output::grouped;
use crate::config::policy::Policy;
use crate::monitor::event::Outcome;
use crate::monitor::snapshot::{RuleSnapshot, Snapshot};
use crate::rule_name::RuleName;
use crate::time::{Nanos, SECOND};

const MAX_CLIENTS: usize = 10;

/// What is gathered as decisions come in.
pub(super) struct Tally {
    outcomes: [u64; 3],
    rules: HashMap<RuleName, RuleTally>,
    offered: Seconds,
    admitted: Seconds,
    pub timeline: Timeline,
}

#[derive(Default)]
struct RuleTally {
    waits: Vec<Nanos>,
    /// Refusals and delays, by key.
    clients: HashMap<Box<str>, (u32, u32)>,
}

/// Finds the busiest second, keeping only those that can still gain.
#[derive(Default)]
struct Seconds {
    open: BTreeMap<u64, u64>,
    busiest: (u64, u64),
}

impl Seconds {
    fn count(&mut self, time: Nanos, now: Nanos) {
        while let Some(past) = self.open.first_entry().filter(|first| *first.key() < now / SECOND) {
            past.remove();
        }
        let requests = self.open.entry(time / SECOND).or_default();
        *requests += 1;
        if *requests > self.busiest.1 {
            self.busiest = (time / SECOND, *requests);
        }
    }

    fn busiest(&self) -> Second {
        let (second, requests) = self.busiest;
        Second { requests, at: (requests > 0).then(|| timestamp::show(second * SECOND)) }
    }
}

#[derive(Serialize)]
pub(super) struct Report<'a> {
    requests: u64,
    from: String,
    to: String,
    passed: u64,
    delayed: u64,
    rejected: u64,
    busiest_second_offered: Second,
    busiest_second_admitted: Second,
    rules: Vec<RuleReport>,
    missing_data: Vec<Gap>,
    warnings: Vec<&'static str>,
    unreadable_lines: u64,
    first_unreadable: &'a [Unreadable],
}

#[derive(Serialize)]
struct Second {
    requests: u64,
    at: Option<String>,
}

#[derive(Serialize)]
struct RuleReport {
    name: String,
    shadow: bool,
    passed: u64,
    delayed: u64,
    rejected: u64,
    wait_seconds: Option<Waits>,
    keys_rejected: usize,
    most_rejected: Vec<Client>,
}

#[derive(Serialize)]
struct Waits {
    median: f64,
    p99: f64,
    longest: f64,
}

#[derive(Serialize)]
struct Client {
    key: Box<str>,
    rejected: u32,
    delayed: u32,
}

impl Tally {
    pub(super) fn new(policy: &Policy, traffic: &Traffic) -> Self {
        Self {
            outcomes: [0; 3],
            rules: HashMap::new(),
            offered: Seconds::default(),
            admitted: Seconds::default(),
            timeline: Timeline::new(policy, traffic.span()),
        }
    }

    pub(super) fn add(&mut self, decision: &Decision) {
        self.outcomes[decision.outcome as usize] += 1;
        self.offered.count(decision.arrived, decision.arrived);
        if decision.outcome != Outcome::Reject {
            self.admitted.count(decision.arrived + decision.wait, decision.arrived);
        }
        for event in &decision.events {
            let rule = self.rules.entry(event.rule).or_default();
            let (rejected, delayed) = rule.clients.entry(event.key().into()).or_default();
            if event.outcome() == Outcome::Reject {
                *rejected = rejected.saturating_add(1);
            } else {
                *delayed = delayed.saturating_add(1);
                rule.waits.push(event.wait);
            }
        }
        self.timeline.add(decision);
    }

    pub(super) fn into_report<'a>(
        mut self,
        snapshot: &Snapshot,
        traffic: &'a Traffic,
        missing_data: Vec<Gap>,
    ) -> Report<'a> {
        let [passed, delayed, rejected] = self.outcomes;
        Report {
            requests: traffic.len() as u64,
            from: timestamp::show(traffic.span().0),
            to: timestamp::show(traffic.span().1),
            passed,
            delayed,
            rejected,
            busiest_second_offered: self.offered.busiest(),
            busiest_second_admitted: self.admitted.busiest(),
            rules: snapshot
                .rules
                .iter()
                .map(|rule| {
                    let tally = RuleName::new(&rule.name).and_then(|name| self.rules.remove(&name));
                    tally.unwrap_or_default().into_report(rule)
                })
                .collect(),
            missing_data,
            warnings: warnings(traffic),
            unreadable_lines: traffic.unreadable,
            first_unreadable: &traffic.examples,
        }
    }
}

impl RuleTally {
    fn into_report(mut self, rule: &RuleSnapshot) -> RuleReport {
        self.waits.sort_unstable();
        let percentile = |percent: usize| {
            self.waits[(self.waits.len() * percent).div_ceil(100) - 1] as f64 / 1e9
        };
        let mut clients: Vec<_> = self
            .clients
            .into_iter()
            .map(|(key, (rejected, delayed))| Client { key, rejected, delayed })
            .collect();
        let keys_rejected = clients.iter().filter(|client| client.rejected > 0).count();
        clients.sort_unstable_by(|a, b| {
            (b.rejected, b.delayed, &a.key).cmp(&(a.rejected, a.delayed, &b.key))
        });
        clients.truncate(MAX_CLIENTS);
        let RuleSnapshot { shadow, passed, delayed, rejected, .. } = *rule;
        let wait_seconds = (!self.waits.is_empty()).then(|| Waits {
            median: percentile(50),
            p99: percentile(99),
            longest: percentile(100),
        });
        RuleReport {
            name: rule.name.clone(),
            shadow,
            passed,
            delayed,
            rejected,
            wait_seconds,
            keys_rejected,
            most_rejected: clients,
        }
    }
}

impl Report<'_> {
    pub(super) fn lines(&self) -> Vec<String> {
        let second = |second: &Second| {
            format!(
                "{}{}",
                grouped(second.requests),
                second.at.as_ref().map(|at| format!(" at {at}")).unwrap_or_default()
            )
        };
        let mut lines = vec![
            format!("{} requests from {} to {}", grouped(self.requests), self.from, self.to),
            format!(
                "  {} ({:.2}%)",
                outcomes(self.passed, self.delayed, self.rejected),
                100.0 * self.rejected as f64 / self.requests as f64
            ),
            format!("  busiest second before: {}", second(&self.busiest_second_offered)),
            format!("  busiest second after:  {}", second(&self.busiest_second_admitted)),
        ];
        for rule in &self.rules {
            lines.extend([
                String::new(),
                format!("rule {}{}", rule.name, if rule.shadow { " (shadow)" } else { "" }),
            ]);
            let from = match rule.keys_rejected {
                0 => String::new(),
                1 => " from 1 client".to_owned(),
                clients => format!(" from {} clients", grouped(clients as u64)),
            };
            lines.push(format!("  {}{from}", outcomes(rule.passed, rule.delayed, rule.rejected)));
            lines.extend(rule.wait_seconds.iter().map(|Waits { median, p99, longest }| format!("  waits: median {median:.3} s, 99th percentile {p99:.3} s, longest {longest:.3} s")));
            if !rule.most_rejected.is_empty() {
                lines.push(format!("  {:>10} {:>10}  clients hit most", "refused", "waited"));
            }
            lines.extend(rule.most_rejected.iter().map(|client| {
                format!(
                    "  {:>10} {:>10}  {}",
                    grouped(client.rejected.into()),
                    grouped(client.delayed.into()),
                    client.key
                )
            }));
        }
        let caveats = self.caveats();
        lines.extend((!caveats.is_empty()).then(String::new).into_iter().chain(caveats));
        lines
    }

    /// What the figures leave out.
    pub(super) fn caveats(&self) -> Vec<String> {
        let gap = |gap: &Gap| {
            format!(
                "rule {} {}: the log lacks {}",
                gap.rule,
                if gap.is_left_out { "was left out" } else { "ran on its defaults" },
                gap.lacks
            )
        };
        let mut lines: Vec<_> = self.missing_data.iter().map(gap).collect();
        lines.extend(self.warnings.iter().map(|warning| (*warning).to_owned()));
        if self.unreadable_lines > 0 {
            lines.push(format!(
                "{} unreadable {} skipped:",
                grouped(self.unreadable_lines),
                if self.unreadable_lines == 1 { "line was" } else { "lines were" }
            ));
            lines.extend(
                self.first_unreadable
                    .iter()
                    .map(|bad| format!("  {}, line {}: {}", bad.file, bad.line, bad.problem)),
            );
        }
        lines
    }
}

fn warnings(traffic: &Traffic) -> Vec<&'static str> {
    // Such as 45730.5: in seconds a time on 1 January 1970, but to a spreadsheet a recent date.
    let looks_like_days = traffic.span().0 > 36_500 * SECOND && traffic.span().1 < 55_000 * SECOND;
    let advice =
        "the times were read as seconds; if they are a spreadsheet's days, save them as dates";
    looks_like_days.then_some(advice).into_iter().collect()
}

fn outcomes(passed: u64, delayed: u64, rejected: u64) -> String {
    format!(
        "{} passed, {} waited, {} refused",
        grouped(passed),
        grouped(delayed),
        grouped(rejected)
    )
}
