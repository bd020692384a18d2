//! The file's top level, and the line that an error is on.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::Path;

use toml::de::DeTable;

use super::file::check_size;
use super::names::Names;
use super::rule;
use super::table::{Fault, Item, Table};
use crate::config::policy::{Headers, Policy};
use crate::config::policy_builder::PolicyBuilder;
use crate::config::rule::Rule;
use crate::error::Error;

const WORDS: &[&str] = &["rule", "exempt", "exempt_ips", "headers", "client_ip"];
const CLIENT_IP_WORDS: &[&str] =
    &["trusted_proxies", "proxy_hops", "header", "ipv4_prefix", "ipv6_prefix"];
const HEADERS: &[(&str, Headers)] = &[
    ("ietf", Headers::Ietf),
    ("legacy", Headers::Legacy),
    ("both", Headers::Both),
    ("none", Headers::None),
];

/// A parsed policy file, before validation. It keeps the text and positions, which a [`Policy`] does not.
pub(crate) struct Draft<'a> {
    source: Source<'a>,
    document: DeTable<'a>,
    pub settings: PolicyBuilder,
    pub rules: Vec<Rule>,
    /// Each rule's index in the file. A duplicate name maps to the later rule, which is the one at fault.
    indices: HashMap<String, usize>,
}

struct Source<'a> {
    /// Where each line begins.
    line_starts: OnceCell<Vec<usize>>,
    text: &'a str,
    path: Option<&'a Path>,
}

impl Source<'_> {
    fn place(&self, offset: Option<usize>) -> String {
        let line_ends = self.text.match_indices('\n').map(|(at, _)| at + 1);
        let starts = self.line_starts.get_or_init(|| std::iter::once(0).chain(line_ends).collect());
        let line = offset.map(|offset| starts.partition_point(|start| *start <= offset));
        match (self.path.map(Path::display), line) {
            (Some(path), Some(line)) => format!("{path}:{line}"),
            (Some(path), None) => path.to_string(),
            (None, Some(line)) => format!("line {line}"),
            (None, None) => "policy".to_owned(),
        }
    }
}

pub(crate) fn read_draft<'a>(
    text: &'a str,
    path: Option<&'a Path>,
    names: &dyn Names,
) -> Result<Draft<'a>, Error> {
    check_size(text.len())?;
    let source =
        Source { text: text.trim_start_matches('\u{feff}'), path, line_starts: OnceCell::new() };
    let document = DeTable::parse(source.text).map_err(|cause| {
        Error::new(format!("not valid TOML: {}", cause.message()))
            .at(source.place(cause.span().map(|span| span.start)))
    })?;
    let document = document.into_inner();
    let placed = |Fault { error, offset }| error.at(source.place(offset));
    let settings = settings(Table(&document)).map_err(placed)?;
    let read_rule = |item: Item<'_>| {
        let name = item.value.get_ref().get("name").and_then(|name| name.get_ref().as_str());
        rule::read(item, names).map_err(|Fault { error, offset }| {
            let offset = offset.or(Some(item.value.span().start));
            placed(Fault {
                error: name.map(str::trim).into_iter().fold(error, Error::in_rule),
                offset,
            })
        })
    };
    let rules: Vec<_> =
        Table(&document).items("rule").into_iter().map(read_rule).collect::<Result<_, Error>>()?;
    let indices = rules.iter().map(|rule| rule.name.clone()).zip(0..).collect();
    Ok(Draft { source, document, settings, rules, indices })
}

fn settings(document: Table<'_>) -> Result<PolicyBuilder, Fault> {
    let top = document.allow_only(WORDS)?;
    let mut policy = Policy::builder();
    policy = top.apply(policy, "exempt", Item::texts, |policy, routes| {
        routes.into_iter().fold(policy, PolicyBuilder::exempt)
    })?;
    policy = top.apply(policy, "exempt_ips", Item::texts, PolicyBuilder::exempt_ips)?;
    policy = top.apply(policy, "headers", |item| item.choice(HEADERS), PolicyBuilder::headers)?;
    let Some(client_ip) = top.get("client_ip") else { return Ok(policy) };
    let client_ip = client_ip.table(CLIENT_IP_WORDS)?;
    policy =
        client_ip.apply(policy, "trusted_proxies", Item::texts, PolicyBuilder::trusted_proxies)?;
    policy = client_ip.apply(policy, "proxy_hops", Item::number, PolicyBuilder::proxy_hops)?;
    policy = client_ip.apply(policy, "header", Item::text, PolicyBuilder::client_ip_header)?;
    policy = client_ip.apply(policy, "ipv4_prefix", Item::number, PolicyBuilder::ipv4_prefix)?;
    client_ip.apply(policy, "ipv6_prefix", Item::number, PolicyBuilder::ipv6_prefix)
}

impl Draft<'_> {
    pub(crate) fn build(&self) -> Result<Policy, Error> {
        let policy = self.rules.iter().cloned().fold(self.settings.clone(), PolicyBuilder::rule);
        policy.build().map_err(|error| {
            let place = self.place(error.rule(), error.setting());
            error.at(place)
        })
    }

    /// The file and line of a setting, in a rule or at the top.
    pub(crate) fn place(&self, rule: Option<&str>, setting: Option<&str>) -> String {
        let item = rule.and_then(|rule| self.item_of(rule));
        let table = item.and_then(|item| item.value.get_ref().as_table()).unwrap_or(&self.document);
        let offset = setting.and_then(|setting| Table(table).offset_of(setting));
        self.source.place(offset.or(item.map(|item| item.value.span().start)))
    }

    /// A rule's setting as it was written: each text of its list, or the one text.
    #[cfg(feature = "cli")]
    pub(crate) fn written(&self, rule: &str, setting: &'static str) -> Vec<String> {
        let table = self.item_of(rule).and_then(|item| item.value.get_ref().as_table());
        let items = table.into_iter().flat_map(|table| Table(table).items(setting));
        let text = |item: Item<'_>| match item.value.get_ref().as_datetime() {
            Some(date) => Some(date.to_string()),
            None => item.text().ok().map(str::to_owned),
        };
        items.filter_map(text).collect()
    }

    fn item_of(&self, rule: &str) -> Option<Item<'_>> {
        let index = *self.indices.get(rule)?;
        let all = Table(&self.document).get("rule")?;
        Some(all.value.get_ref().get(index).map_or(all, |value| Item { value, ..all }))
    }
}
