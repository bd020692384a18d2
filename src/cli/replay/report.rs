//! The summary of a replay. Scripts rely on its JSON field names, so they must not change.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::engine::Decision;
use super::gaps::Gap;
use super::plot::Timeline;
use super::timestamp;
use super::traffic::{Traffic, Unreadable};
use crate::cli::output::grouped;
use crate::config::RuleName;
use crate::config::policy::Policy;
use crate::monitor::event::Outcome;
use crate::monitor::snapshot::{RuleSnapshot, Snapshot};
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

/// Finds the busiest second. It keeps counts only for the seconds that can still gain requests.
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
    client_fields: Vec<String>,
    passed: u64,
    delayed: u64,
    rejected: u64,
    busiest_second_offered: Second,
    busiest_second_admitted: Second,
    rules: Vec<RuleReport>,
    missing_data: Vec<Gap>,
    warnings: Vec<String>,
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
        client_fields: Vec<String>,
        missing_data: Vec<Gap>,
        warnings: Vec<String>,
    ) -> Report<'a> {
        let [passed, delayed, rejected] = self.outcomes;
        let mut rules = Vec::new();
        for rule in &snapshot.rules {
            let tally = self.rules.remove(rule.name.as_str());
            let mut report = tally.unwrap_or_default().into_report(rule);
            for client in &mut report.most_rejected {
                client.key = traffic.host_names.restore(&client.key).into();
            }
            rules.push(report);
        }
        Report {
            requests: traffic.len() as u64,
            from: timestamp::show(traffic.span().0),
            to: timestamp::show(traffic.span().1),
            client_fields,
            passed,
            delayed,
            rejected,
            busiest_second_offered: self.offered.busiest(),
            busiest_second_admitted: self.admitted.busiest(),
            rules,
            missing_data,
            warnings,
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
    /// The summary as text. The caveats come first, so that nobody picks a limit without seeing them.
    pub(super) fn lines(&self) -> Vec<String> {
        let mut lines = caveats(&self.missing_data, &self.warnings);
        if !lines.is_empty() {
            lines.push(String::new());
        }
        let outcomes = outcomes(self.passed, self.delayed, self.rejected);
        let percent = 100.0 * self.rejected as f64 / self.requests as f64;
        lines.extend([
            format!("{} requests from {} to {}", grouped(self.requests), self.from, self.to),
            format!("  {outcomes} ({percent:.2}%)"),
            format!("  busiest second before: {}", self.busiest_second_offered.text()),
            format!("  busiest second after:  {}", self.busiest_second_admitted.text()),
        ]);
        if !self.client_fields.is_empty() {
            lines.push(format!("  clients taken from: {}", self.client_fields.join(", ")));
        }
        for rule in &self.rules {
            lines.push(String::new());
            lines.extend(rule.lines());
        }
        if self.unreadable_lines > 0 {
            lines.push(String::new());
            lines.extend(skipped_lines(self.unreadable_lines, self.first_unreadable));
        }
        lines
    }
}

impl Second {
    fn text(&self) -> String {
        match &self.at {
            Some(at) => format!("{} at {at}", grouped(self.requests)),
            None => grouped(self.requests),
        }
    }
}

impl RuleReport {
    fn lines(&self) -> Vec<String> {
        let from = match self.keys_rejected {
            0 => String::new(),
            1 => " from 1 client".to_owned(),
            clients => format!(" from {} clients", grouped(clients as u64)),
        };
        let mut lines = vec![
            format!("rule {}{}", self.name, if self.shadow { " (shadow)" } else { "" }),
            format!("  {}{from}", outcomes(self.passed, self.delayed, self.rejected)),
        ];
        if let Some(Waits { median, p99, longest }) = self.wait_seconds {
            lines.push(format!(
                "  waits: median {median:.3} s, 99th percentile {p99:.3} s, longest {longest:.3} s"
            ));
        }
        if !self.most_rejected.is_empty() {
            lines.push(format!("  {:>10} {:>10}  clients hit most", "refused", "waited"));
        }
        for Client { key, rejected, delayed } in &self.most_rejected {
            let (rejected, delayed) = (grouped((*rejected).into()), grouped((*delayed).into()));
            lines.push(format!("  {rejected:>10} {delayed:>10}  {key}"));
        }
        lines
    }
}

/// What the figures leave out, beginning with whole rules.
pub(super) fn caveats(gaps: &[Gap], warnings: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    for (is_left_out, what) in [(true, "was left out"), (false, "ran on its defaults")] {
        for gap in gaps.iter().filter(|gap| gap.is_left_out == is_left_out) {
            lines.push(format!("rule {} {what}: {}", gap.rule, gap.reason));
        }
    }
    lines.extend_from_slice(warnings);
    lines
}

pub(super) fn skipped_lines(unreadable: u64, examples: &[Unreadable]) -> Vec<String> {
    let mut lines = Vec::new();
    match unreadable {
        0 => {}
        1 => lines.push("1 unreadable line was skipped:".to_owned()),
        _ => lines.push(format!("{} unreadable lines were skipped:", grouped(unreadable))),
    }
    for Unreadable { file, line, problem } in examples {
        lines.push(format!("  {file}, line {line}: {problem}"));
    }
    lines
}

fn outcomes(passed: u64, delayed: u64, rejected: u64) -> String {
    format!(
        "{} passed, {} waited, {} refused",
        grouped(passed),
        grouped(delayed),
        grouped(rejected)
    )
}
