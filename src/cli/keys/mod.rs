//! `sluice keys`: lists, inspects, blocks and resets keys in a shared store, through a layer's own methods.

mod actions;
mod connect;
mod report;

use std::io::Write;
use std::path::PathBuf;

use self::actions::Subject;
use super::output::{Failure, printable};
use crate::config::toml::table::advice;
use crate::config::{CheckedRule, Policy};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The policy that the app runs, in TOML
    #[arg(long, value_name = "FILE", global = true)]
    policy: Option<PathBuf>,
    /// The app's store. The variable keeps a password out of the process list
    #[arg(long, value_name = "URL", global = true, env = "SLUICE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The store's prefix, if the app sets one
    #[arg(long, global = true)]
    prefix: Option<String>,
    /// The key's named plan, for its numbers
    #[arg(long, value_name = "NAME", global = true)]
    plan: Option<String>,
    /// Prints JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Lists the bans and lock-outs of one rule, or of all
    Blocked { rule: Option<String> },
    /// Tells what a key has used, and whether it is blocked
    Usage(Target),
    /// Bans a key on every instance
    Block {
        #[command(flatten)]
        target: Target,
        /// How long, such as 30min or 7d
        time: String,
    },
    /// Lifts a key's ban or lock-out, and keeps its count
    Unblock(Target),
    /// Forgets a key's count, and lifts its block
    Reset(Target),
}

#[derive(clap::Args)]
struct Target {
    /// The rule's name
    rule: String,
    /// The key itself, or what a listing or an event shows. Put it in quotes if it has a space or a `#`
    #[arg(allow_hyphen_values = true)]
    key: String,
}

impl Action {
    fn target(&self) -> Option<&Target> {
        match self {
            Self::Blocked { .. } => None,
            Self::Usage(target)
            | Self::Block { target, .. }
            | Self::Unblock(target)
            | Self::Reset(target) => Some(target),
        }
    }
}

pub(super) fn run(arguments: &Arguments, out: &mut impl Write) -> Result<(), Failure> {
    let path = arguments.policy.as_deref().ok_or("`--policy FILE` is missing")?;
    let url = arguments
        .store
        .as_deref()
        .ok_or("`--store URL` is missing, and SLUICE_STORE is not set")?;
    let (policy, mut warnings) = (connect::read_policy(path)?, Vec::new());
    let rules = match (&arguments.action, arguments.action.target()) {
        (Action::Blocked { rule: Some(rule) }, _) | (_, Some(Target { rule, .. })) => {
            vec![find_rule(&policy, rule)?]
        }
        _ => policy.0.rules.iter().map(|rule| &**rule).collect(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let report = runtime.block_on(async {
        let layer = connect::open(&policy, url, arguments.prefix.as_deref(), &mut warnings).await?;
        let Some(Target { key, .. }) = arguments.action.target() else {
            return actions::list(&layer, &rules, &mut warnings).await;
        };
        let subject =
            Subject::new(&layer, rules[0], key, arguments.plan.as_deref(), &mut warnings).await?;
        match &arguments.action {
            Action::Block { time, .. } => subject.block(time).await,
            Action::Unblock(_) => subject.unblock().await,
            Action::Reset(_) => subject.reset().await,
            Action::Usage(_) | Action::Blocked { .. } => subject.usage().await,
        }
    });
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    if arguments.json {
        return Ok(writeln!(out, "{}", report?.json(&warnings))?);
    }
    Ok(report?.lines().iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?)
}

/// The error does not quote the `name`, which may be a token in the wrong place.
fn find_rule<'a>(policy: &'a Policy, name: &str) -> Result<&'a CheckedRule, Failure> {
    let rules = &policy.0.rules;
    let names: Vec<_> = rules.iter().map(|rule| rule.name.as_str()).collect();
    let unknown = || format!("the policy has no such rule{}", advice(name, &names));
    Ok(rules.iter().find(|rule| rule.name == *name).ok_or_else(unknown)?)
}
