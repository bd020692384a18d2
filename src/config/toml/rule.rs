//! One `[[rule]]`.

use std::sync::Arc;
use std::time::Duration;

use super::names::{Condition, Named, Names};
use super::table::{Fault, Item, Table, advice};
use crate::algorithm::Anchor;
use crate::config::adaptive::Adaptive;
use crate::config::breaker::Breaker;
use crate::config::cost::{Cost, PlanSource};
use crate::config::key::{Key, OnMissingKey};
use crate::config::limit::Limit;
use crate::config::plan::Plan;
use crate::config::rate::Rate;
use crate::config::request::{Callback, HeaderSetting};
use crate::config::rule::{OnStoreError, Rule};
use crate::error::Error;

const WORDS: &[&str] = &[
    "name",
    "key",
    "route",
    "except",
    "host",
    "when",
    "unless",
    "algorithm",
    "rate",
    "concurrency",
    "shed",
    "breaker",
    "burst",
    "initial",
    "pay_later",
    "warm_up",
    "aligned",
    "anchor",
    "cells",
    "cost",
    "default_cost",
    "max_cost",
    "max_wait",
    "max_queue",
    "fair_by",
    "settle",
    "count_statuses",
    "plan",
    "plans",
    "on_missing_key",
    "block_for",
    "block_memory",
    "max_keys",
    "shadow",
    "show_key",
    "local",
    "prefetch",
    "shards",
    "on_store_error",
];
const BREAKER_WORDS: &[&str] =
    &["failure_share", "min_calls", "window", "open_for", "probes", "slow_call"];
const KEYS: &[&str] = &[
    "global",
    "ip",
    "route",
    "host",
    "bearer",
    "manual",
    "header:NAME",
    "cookie:NAME",
    "query:NAME",
    "param:NAME",
    "custom:NAME",
];

type WithRate = fn(Rate) -> Limit;
const ALGORITHMS: &[(&str, WithRate)] = &[
    ("token-bucket", Limit::token_bucket),
    ("leaky-bucket", Limit::leaky_bucket),
    ("fixed-window", Limit::fixed_window),
    ("sliding-window", Limit::sliding_window),
    ("sliding-log", Limit::sliding_log),
];
const ON_MISSING_KEY: &[(&str, OnMissingKey)] = &[
    ("share", OnMissingKey::Share),
    ("skip", OnMissingKey::Skip),
    ("reject", OnMissingKey::Reject),
];
const ON_STORE_ERROR: &[(&str, OnStoreError)] =
    &[("local", OnStoreError::Local), ("allow", OnStoreError::Allow), ("deny", OnStoreError::Deny)];

pub(super) fn read(item: Item<'_>, names: &dyn Names) -> Result<Rule, Fault> {
    let table = item.table(WORDS)?;
    let mut rule = Rule::new(
        table.require("name")?.text()?,
        key(table.require("key")?, names)?,
        limit(table, names)?,
    );
    for route in table.at_least_one("route")? {
        rule = rule.route(route.text()?);
    }
    for route in table.items("except") {
        rule = rule.except(route.text()?);
    }
    for host in table.at_least_one("host")? {
        rule = rule.host(host.text()?);
    }
    for item in table.items("when").into_iter().chain(table.items("unless")) {
        rule.conditions.push((Callback(condition(item, names)?), item.word == "when"));
    }
    rule = table.apply(rule, "cost", |item| cost(item, names), Rule::cost)?;
    rule = table.apply(rule, "default_cost", Item::number, Rule::default_cost)?;
    rule = table.apply(rule, "max_cost", Item::number, Rule::max_cost)?;
    rule = table.apply(rule, "max_wait", Item::duration, Rule::max_wait)?;
    rule = table.apply(rule, "max_queue", Item::number, Rule::max_queue)?;
    rule = table.apply(rule, "fair_by", |item| key(item, names), Rule::fair_by)?;
    rule = table.apply(rule, "settle", Item::flag, Rule::settle)?;
    rule = table.apply(rule, "count_statuses", statuses, Rule::count_statuses)?;
    rule = table.apply(rule, "plan", |item| plan_source(item, names), Rule::plan)?;
    rule = table.apply(rule, "plans", plans, Rule::plans)?;
    let action = |item: Item<'_>| item.choice(ON_MISSING_KEY);
    rule = table.apply(rule, "on_missing_key", action, Rule::on_missing_key)?;
    rule = table.apply(rule, "block_for", durations, Rule::block_for)?;
    rule = table.apply(rule, "block_memory", Item::duration, Rule::block_memory)?;
    rule = table.apply(rule, "max_keys", Item::number, Rule::max_keys)?;
    rule = table.apply(rule, "shadow", Item::flag, Rule::shadow)?;
    rule = table.apply(rule, "show_key", Item::flag, Rule::show_key)?;
    rule = table.apply(rule, "local", Item::flag, Rule::local)?;
    rule = table.apply(rule, "prefetch", Item::number, Rule::prefetch)?;
    rule = table.apply(rule, "shards", Item::number, Rule::shards)?;
    table.apply(rule, "on_store_error", |item| item.choice(ON_STORE_ERROR), Rule::on_store_error)
}

fn limit(table: Table<'_>, names: &dyn Names) -> Result<Limit, Fault> {
    let given =
        ["rate", "concurrency", "shed", "breaker"].into_iter().filter_map(|word| table.get(word));
    let mut given =
        given.filter(|item| !(item.word == "breaker" && item.flag().is_ok_and(|is_on| !is_on)));
    let item = given.next().ok_or_else(|| {
        Error::new("has no limit, expected `rate`, `concurrency`, `shed` or `breaker`")
    })?;
    if let Some(second) = given.next().or(table.get("algorithm").filter(|_| item.word != "rate")) {
        return Err(second.fault(Error::new(format!(
            "`{}` does not go with `{}`: a rule has one limit, so write two rules",
            second.word, item.word
        ))));
    }
    let mut limit = match item.word {
        "rate" => {
            let algorithm = table.get("algorithm").map(|item| item.choice(ALGORITHMS));
            algorithm.unwrap_or(Ok(Limit::token_bucket))?(rate(item)?)
        }
        "concurrency" => concurrency(item)?,
        "shed" => {
            let shed = item.table(&["gauge", "from", "to"])?;
            let gauge = shed.require("gauge")?;
            Limit::shed(
                &registered(gauge, gauge.text()?, |name| names.gauge(name))?,
                shed.require("from")?.decimal()?,
                shed.require("to")?.decimal()?,
            )
        }
        _ => Limit::breaker(breaker(item)?),
    };
    limit = table.apply(limit, "burst", Item::number, Limit::burst)?;
    limit = table.apply(limit, "initial", Item::number, Limit::initial)?;
    limit = table.apply(limit, "pay_later", Item::flag, Limit::pay_later)?;
    limit = table.apply(limit, "warm_up", Item::duration, Limit::warm_up)?;
    limit = table.apply(limit, "aligned", Item::flag, Limit::aligned)?;
    limit = table.apply(limit, "anchor", anchor, Limit::anchor)?;
    table.apply(limit, "cells", Item::number, Limit::cells)
}

fn rate(item: Item<'_>) -> Result<Rate, Fault> {
    item.text()
        .map_err(|_| item.expected(r#"a count and a period in quotes, such as "100/s""#))?
        .parse()
        .map_err(|error| item.fault(error))
}

fn concurrency(item: Item<'_>) -> Result<Limit, Fault> {
    if let Ok(text) = item.text() {
        let form =
            r#"a number without quotes, "adaptive", or a table of `initial`, `min` and `max`"#;
        let is_adaptive = text.eq_ignore_ascii_case("adaptive");
        return is_adaptive
            .then(|| Limit::adaptive(Adaptive::new()))
            .ok_or_else(|| item.expected(form));
    }
    if !item.value.get_ref().is_table() {
        return item.number().map(Limit::concurrency);
    }
    let table = item.table(&["initial", "min", "max"])?;
    let bounds = table.apply(Adaptive::new(), "initial", Item::number, Adaptive::initial)?;
    let bounds = table.apply(bounds, "min", Item::number, Adaptive::min)?;
    table.apply(bounds, "max", Item::number, Adaptive::max).map(Limit::adaptive)
}

/// An anchor is a string, or one of TOML's own dates.
fn anchor(item: Item<'_>) -> Result<Anchor, Fault> {
    let text = match item.value.get_ref().as_datetime() {
        Some(date) => &date.to_string(),
        None => item.text().map_err(|_| item.expected(r#"a date, such as "2027-01-31""#))?,
    };
    text.parse().map_err(|error| item.fault(error))
}

fn durations(item: Item<'_>) -> Result<Vec<Duration>, Fault> {
    item.items().into_iter().map(Item::duration).collect()
}

fn breaker(item: Item<'_>) -> Result<Breaker, Fault> {
    let mut breaker = Breaker::new();
    if item.flag().is_ok() {
        return Ok(breaker);
    }
    let table = item.table(BREAKER_WORDS)?;
    breaker = table.apply(breaker, "failure_share", Item::decimal, Breaker::failure_share)?;
    breaker = table.apply(breaker, "min_calls", Item::number, Breaker::min_calls)?;
    breaker = table.apply(breaker, "window", Item::duration, Breaker::window)?;
    breaker = table.apply(breaker, "open_for", Item::duration, Breaker::open_for)?;
    breaker = table.apply(breaker, "probes", Item::number, Breaker::probes)?;
    table.apply(breaker, "slow_call", Item::duration, Breaker::slow_call)
}

/// Splits `Header: X-Key` into `header` and `X-Key`.
pub(crate) fn kind_and_name(text: &str) -> (String, Option<&str>) {
    let (kind, name) =
        text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
    (kind.trim().to_ascii_lowercase(), name)
}

fn registered<'a, T>(
    item: Item<'_>,
    name: &str,
    find: impl FnOnce(&str) -> Named<'a, T>,
) -> Result<T, Fault> {
    find(name).map_err(|known| {
        item.fault(Error::new(format!(
            "`{}` names {name:?}, which the program has not registered with its PolicyReader{}",
            item.word,
            advice(name, &known)
        )))
    })
}

fn key(item: Item<'_>, names: &dyn Names) -> Result<Key, Fault> {
    const MAX_PARTS: usize = 16;
    let simple = |text: &str| {
        let (kind, name) = kind_and_name(text);
        Ok(match (kind.as_str(), name) {
            ("global", None) => Key::global(),
            ("ip", None) => Key::ip(),
            ("route", None) => Key::route(),
            ("host", None) => Key::host(),
            ("bearer", None) => Key::bearer(),
            ("manual", None) => Key::manual(),
            ("header", Some(name)) => Key::header(name),
            ("cookie", Some(name)) => Key::cookie(name),
            ("query", Some(name)) => Key::query(name),
            ("param", Some(name)) => Key::param(name),
            ("custom", Some(name)) => registered(item, name, |name| names.key(name))?,
            _ => return Err(item.expected_one_of(&kind, KEYS)),
        })
    };
    let join = |keys: Vec<Key>, join: fn(Key, Key) -> Key| {
        (keys.len() <= MAX_PARTS)
            .then(|| keys.into_iter().reduce(join))
            .flatten()
            .ok_or_else(|| item.expected(format_args!("1 to {MAX_PARTS} keys")))
    };
    let with_fallbacks =
        |text: &str| join(text.split('|').map(simple).collect::<Result<_, _>>()?, Key::or);
    join(item.texts()?.into_iter().map(with_fallbacks).collect::<Result<_, _>>()?, Key::and)
}

fn cost(item: Item<'_>, names: &dyn Names) -> Result<Cost, Fault> {
    let Ok(text) = item.text() else { return item.number::<u64>().map(Cost::from) };
    let (kind, name) = kind_and_name(text);
    match (kind.as_str(), name) {
        ("content-length", None) => Ok(Cost::content_length()),
        ("header", Some(name)) => Ok(Cost::header(name)),
        ("custom", Some(name)) => registered(item, name, |name| names.cost(name)),
        _ => Err(item.expected_one_of(
            &kind,
            &["a number without quotes", "header:NAME", "content-length", "custom:NAME"],
        )),
    }
}

fn plan_source(item: Item<'_>, names: &dyn Names) -> Result<PlanSource, Fault> {
    let (kind, name) = kind_and_name(item.text()?);
    match (kind.as_str(), name) {
        ("header", Some(name)) => Ok(PlanSource::header(name)),
        ("custom", Some(name)) => registered(item, name, |name| names.plan(name)),
        _ => Err(item.expected_one_of(&kind, &["custom:NAME", "header:NAME"])),
    }
}

fn condition(item: Item<'_>, names: &dyn Names) -> Result<Condition, Fault> {
    let (kind, name) = kind_and_name(item.text()?);
    match (kind.as_str(), name) {
        ("custom", Some(name)) => registered(item, name, |name| names.condition(name)),
        ("header", Some(test)) => {
            let (name, wanted) = test
                .split_once('=')
                .map_or((test, None), |(name, value)| (name, Some(value.trim().to_owned())));
            let header = HeaderSetting::new(name);
            header.check(item.word).map_err(|error| item.fault(error))?;
            Ok(Arc::new(move |request| {
                header
                    .values(request)
                    .any(|value| wanted.as_ref().is_none_or(|wanted| wanted.as_bytes() == value))
            }))
        }
        _ => Err(item.expected_one_of(&kind, &["custom:NAME", "header:NAME", "header:NAME=VALUE"])),
    }
}

fn statuses(item: Item<'_>) -> Result<Vec<u16>, Fault> {
    let range = |item: Item<'_>| {
        let text = item.text().unwrap_or_default().to_ascii_lowercase();
        match (item.number::<u16>().ok().or(text.parse().ok()), text.as_bytes()) {
            (Some(status), _) => Ok(status..=status),
            (None, [class @ b'1'..=b'5', b'x', b'x']) => {
                Ok(u16::from(class - b'0') * 100..=u16::from(class - b'0') * 100 + 99)
            }
            _ => Err(item.expected(r#"a status such as 401, or a class such as "4xx""#)),
        }
    };
    let ranges = item.items().into_iter().map(range).collect::<Result<Vec<_>, _>>()?;
    Ok(ranges.into_iter().flatten().collect())
}

fn plans(item: Item<'_>) -> Result<Vec<(String, Plan)>, Fault> {
    let form = r#"a table, such as { pro = { rate = "100/s" } }"#;
    let named = item.value.get_ref().as_table().ok_or_else(|| item.expected(form))?.iter();
    named.map(|(name, value)| Ok((name.to_string(), plan(Item { value, ..item })?))).collect()
}

fn plan(item: Item<'_>) -> Result<Plan, Fault> {
    let form = r#""unlimited", or a table with either `rate` or `concurrency`"#;
    if let Ok(text) = item.text() {
        let is_unlimited = text.eq_ignore_ascii_case("unlimited");
        return is_unlimited.then(Plan::unlimited).ok_or_else(|| item.expected(form));
    }
    let table = item.table(&["rate", "burst", "concurrency", "anchor", "weight", "priority"])?;
    let plan = match (table.get("rate"), table.get("concurrency")) {
        (Some(item), None) => Plan::rate(rate(item)?),
        (None, Some(item)) => Plan::concurrency(item.number()?),
        (None, None) => Plan::default(),
        _ => return Err(item.expected(form)),
    };
    let plan = table.apply(plan, "anchor", anchor, Plan::anchor)?;
    let plan = table.apply(plan, "weight", Item::number, Plan::weight)?;
    let plan = table.apply(plan, "priority", priority, Plan::priority)?;
    table.apply(plan, "burst", Item::number, Plan::burst)
}

fn priority(item: Item<'_>) -> Result<i8, Fault> {
    let integer = item.value.get_ref().as_integer();
    let priority =
        integer.and_then(|number| i8::from_str_radix(number.as_str(), number.radix()).ok());
    priority.ok_or_else(|| item.expected("a whole number from -128 to 127, without quotes"))
}
