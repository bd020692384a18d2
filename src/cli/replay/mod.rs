//! `sluice replay`: each [`log`] is read into [`traffic`], which the [`engine`] sends through a real layer.

mod engine;
mod gaps;
mod host_names;
mod log;
mod notes;
mod plot;
mod report;
mod requests;
mod timestamp;
mod traffic;
mod warnings;

use std::io::Write;
use std::path::PathBuf;

use engine::Decision;
use log::{Format, Mapping};
use report::Tally;
use traffic::Traffic;
use warnings::ClientCounts;

use super::columns::Columns;
use super::output::{Failure, printable};
use crate::config::policy::Headers;
use crate::config::toml::draft::read_draft;
use crate::config::toml::file::text_of;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The policy, in TOML
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Access logs, JSON lines, W3C logs or CSV files, gzipped or not; - or none for standard input
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// The layout of a text log: alb, envoy, haproxy, istio, or an nginx log_format string
    #[arg(long, value_name = "FORMAT")]
    format: Option<Format>,
    /// The log's field for time, ip, method, path, query, host, status, duration, duration_ms,
    /// header:NAME or custom:NAME, such as ip=request.client_ip; may be repeated
    #[arg(long = "field", value_name = "NAME=FIELD")]
    fields: Vec<Mapping>,
    /// Print a CSV row for each request instead of the summary: line,outcome,wait,rule
    #[arg(long, conflicts_with = "json")]
    decisions: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    /// Draw offered against admitted traffic
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

pub(super) fn run(arguments: &Arguments, out: &mut impl Write) -> Result<(), Failure> {
    let text = text_of(&arguments.policy)?;
    let columns = Columns::default();
    let mut draft = read_draft(&text, Some(&arguments.policy), &columns)?;
    let whole_policy = draft.build()?;

    let mut traffic = Traffic::new(gaps::wanted(&whole_policy, &draft));
    let standard_input = [PathBuf::from("-")];
    let logs = if arguments.logs.is_empty() { &standard_input[..] } else { &arguments.logs };
    log::read_all(logs, arguments.format.as_ref(), &arguments.fields, &mut traffic)?;
    let client_ip = &whole_policy.0.client_ip;
    let clients = ClientCounts::new(client_ip, &traffic);
    traffic.sort();
    let mut warnings = warnings::find(&clients, client_ip, &traffic);
    let gaps = gaps::find(&whole_policy, &draft, &traffic);
    draft.rules.retain(|rule| !gaps.iter().any(|gap| gap.is_left_out && gap.rule == rule.name));
    // Nobody reads the responses, so skip the rate-limit headers.
    draft.settings = draft.settings.headers(Headers::None);
    let policy = draft.build()?;

    let mut tally = Tally::new(&policy, &traffic);
    if arguments.decisions {
        let skipped = report::skipped_lines(traffic.unreadable, &traffic.examples);
        for line in report::caveats(&gaps, &warnings).into_iter().chain(skipped) {
            eprintln!("{}", printable(&line));
        }
        writeln!(out, "line,outcome,wait,rule")?;
    }
    let snapshot = engine::replay(policy, &traffic, &columns.gauges.borrow(), |decision| {
        tally.add(decision);
        if arguments.decisions { write_decision(decision, &traffic, out) } else { Ok(()) }
    })?;
    if let Some(path) = &arguments.plot {
        std::fs::write(path, plot::draw(&tally.timeline))
            .map_err(|cause| format!("{}: cannot be written: {cause}", path.display()))?;
    }
    let unmatched = warnings::unmatched_hosts(&whole_policy, &snapshot);
    if arguments.decisions {
        unmatched.iter().for_each(|warning| eprintln!("{warning}"));
        return Ok(());
    }
    warnings.extend(unmatched);
    let client_fields = requests::client_fields(client_ip, &traffic);
    let report = tally.into_report(&snapshot, &traffic, client_fields, gaps, warnings);
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        for line in report.lines() {
            writeln!(out, "{}", printable(&line))?;
        }
    }
    Ok(())
}

/// With several logs, `line` is `N:LINE`, N counting the logs from 1.
fn write_decision(
    decision: &Decision,
    traffic: &Traffic,
    out: &mut impl Write,
) -> std::io::Result<()> {
    let Decision { log, line, outcome, wait, rule, .. } = decision;
    if traffic.logs > 1 {
        write!(out, "{}:", log + 1)?;
    }
    let rule = rule.as_deref().unwrap_or_default();
    let micros = wait.div_ceil(1_000);
    writeln!(
        out,
        "{line},{},{}.{:06},{rule}",
        outcome.as_str(),
        micros / 1_000_000,
        micros % 1_000_000
    )
}
