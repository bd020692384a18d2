//! `sluice keys`: a layer's own calls on its keys, from a terminal.

mod connect;
mod report;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use self::report::Report;
use super::output::{Failure, printable};
use crate::config::toml::table::advice;
use crate::config::units::parse_duration;
use crate::config::{CheckedRule, MAX_PERIOD, Plan, Policy};
use crate::http::RateLimitLayer;
use crate::limiter::handle::Limiter;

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
    /// The key's named plan, for `usage`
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
    /// The key itself, or what a listing or an event shows
    #[arg(allow_hyphen_values = true)]
    key: String,
}

pub(super) fn run(arguments: &Arguments, out: &mut impl Write) -> Result<(), Failure> {
    let policy =
        connect::read_policy(arguments.policy.as_deref().ok_or("`--policy FILE` is missing")?)?;
    let rules = match &arguments.action {
        Action::Blocked { rule: None } => policy.0.rules.iter().map(|rule| &**rule).collect(),
        Action::Blocked { rule: Some(rule) }
        | Action::Usage(Target { rule, .. })
        | Action::Block { target: Target { rule, .. }, .. }
        | Action::Unblock(Target { rule, .. })
        | Action::Reset(Target { rule, .. }) => vec![find_rule(&policy, rule)?],
    };
    let url = arguments
        .store
        .as_deref()
        .ok_or("`--store URL` is missing, and SLUICE_STORE is not set")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let report = runtime.block_on(async {
        let layer = connect::open(&policy, url, arguments.prefix.as_deref()).await?;
        act(arguments, &layer, &rules).await
    })?;
    if arguments.json {
        return Ok(writeln!(out, "{}", report.json())?);
    }
    Ok(report.lines().iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?)
}

fn find_rule<'a>(policy: &'a Policy, name: &str) -> Result<&'a CheckedRule, Failure> {
    let rules = &policy.0.rules;
    let names: Vec<_> = rules.iter().map(|rule| rule.name.as_str()).collect();
    let unknown = || format!("the policy has no rule {name:?}{}", advice(name, &names));
    Ok(rules.iter().find(|rule| rule.name == *name).ok_or_else(unknown)?)
}

/// There is one of `rules`, unless all are to be listed.
async fn act(
    arguments: &Arguments,
    layer: &RateLimitLayer,
    rules: &[&CheckedRule],
) -> Result<Report, Failure> {
    let (Action::Usage(target)
    | Action::Block { target, .. }
    | Action::Unblock(target)
    | Action::Reset(target)) = &arguments.action
    else {
        return list(layer, rules).await;
    };
    let (rule, limiter) = (rules[0], layer.limiter(&target.rule)?);
    let text = unescaped(&limiter, &target.key).await;
    let name = rule.name.to_string();
    let local = "its counts and lock-outs are local, so only each instance has its own";
    let mistake = |problem: &str| Err(format!("rule {name:?}: {problem}").into());
    match &arguments.action {
        Action::Usage(_) | Action::Reset(_) if rule.local => mistake(local),
        Action::Usage(_) => {
            let key = limiter.parse_key(&text)?;
            let (usage, block) = (
                under_plan(&limiter, rule, arguments)?.usage(&key).await?,
                limiter.block_of(&key).await?,
            );
            let may_have_plan = arguments.plan.is_none()
                && (rule.plan_source.is_some() || !rule.plans.names.is_empty());
            Ok(Report::Usage { rule: name, usage, block, may_have_plan })
        }
        Action::Block { time, .. } => {
            let time = parse_duration(time).filter(|time| (1..=MAX_PERIOD).contains(time));
            let time = time
                .ok_or("expected a time with its unit, such as 30min or 7d, of at most 10 years")?;
            limiter.block(limiter.parse_key(&text)?, Duration::from_nanos(time)).await?;
            Ok(Report::Banned { rule: name, time })
        }
        Action::Unblock(_) if limiter.unblock(&text).await? => Ok(Report::Unblocked { rule: name }),
        Action::Unblock(_) if rule.local => mistake(&format!("the key has no ban, and {local}")),
        Action::Unblock(_) => mistake("the key is not blocked"),
        _ if limiter.reset(limiter.parse_key(&text)?).await? => Ok(Report::Reset { rule: name }),
        _ => mistake("the key has no count and no block"),
    }
}

async fn list(layer: &RateLimitLayer, rules: &[&CheckedRule]) -> Result<Report, Failure> {
    let mut lists = Vec::new();
    for rule in rules {
        let name = rule.name.to_string();
        if rule.local && rule.block_for.is_some() {
            eprintln!("warning: rule {name:?} is local, so its lock-outs are not listed here");
        }
        let list = layer.limiter(&name)?.blocked().await?;
        if rule.shadow && !list.keys.is_empty() {
            eprintln!("warning: rule {name:?} is a shadow rule, so its blocks refuse nobody");
        }
        lists.push((name, list));
    }
    Ok(Report::Blocked(lists))
}

/// A listing prints control characters as escapes. If `text` is such a line's key, this is the key itself.
async fn unescaped(limiter: &Limiter, text: &str) -> String {
    let list = if text.contains('\\') { limiter.blocked().await.ok() } else { None };
    let mut keys = list.into_iter().flat_map(|list| list.keys).map(|blocked| blocked.key);
    keys.find(|key| printable(key) == text).unwrap_or_else(|| text.to_owned())
}

fn under_plan(
    limiter: &Limiter,
    rule: &CheckedRule,
    arguments: &Arguments,
) -> Result<Limiter, Failure> {
    let Some(plan) = &arguments.plan else { return Ok(limiter.clone()) };
    let names: Vec<_> = rule.plans.names.iter().map(String::as_str).collect();
    if !names.contains(&plan.as_str()) {
        return Err(format!(
            "rule {:?} has no plan {plan:?}{}",
            rule.name.as_str(),
            advice(plan, &names)
        )
        .into());
    }
    Ok(limiter.with_plan(Plan::named(plan.clone())))
}
