//! The rules that the first view shows, and the numbers that a visitor tries in their place.
//!
//! A visitor must not change the server's own policy. So other numbers get a layer of their own, in memory.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use axum::Router;
use toml::{Table, Value};
use tower_sluice::{PolicyReader, RateLimitLayer, Snapshot, Store};

use crate::{BUNDLED_POLICY, app};

/// The settings that a visitor may change.
const NUMBERS: [&str; 6] = ["rate", "burst", "warm_up", "concurrency", "max_wait", "max_queue"];

/// The other settings that the page needs. No more are sent, since a condition may hold a secret.
const LABELS: [&str; 3] = ["name", "route", "algorithm"];

/// The settings that a trial keeps besides those. Any other could make the page's caption wrong.
const PLAIN: [&str; 4] = ["key", "except", "aligned", "cells"];

type Failure = Box<dyn std::error::Error>;

pub struct Rules {
    /// `None` for the bundled policy.
    file: Option<PathBuf>,
    /// Whether the server's store was chosen. Without that, its layer refuses a period of over a day.
    has_store: bool,
    /// The text that was last read, and its rules. Every open page asks each second, and parsing is slow.
    parsed: Mutex<Option<(String, Vec<Table>)>>,
    limited: Router,
    layer: RateLimitLayer,
    /// The last rule that was tried, with its layer. It is kept so that its counts last from one volley to the next.
    trial: Mutex<Option<(Table, RateLimitLayer)>>,
}

impl Rules {
    pub fn new(
        file: Option<PathBuf>,
        has_store: bool,
        limited: Router,
        layer: RateLimitLayer,
    ) -> Self {
        Self { file, has_store, parsed: Mutex::default(), limited, layer, trial: Mutex::default() }
    }

    /// The rules as the page may see them, with `has_more` for one that is not plain.
    pub fn public(&self) -> Result<Vec<Table>, Failure> {
        let mut rules = self.read()?;
        for rule in &mut rules {
            let has_more = !rule.keys().all(|setting| is_plain(setting))
                || rule.get("key").and_then(Value::as_str) == Some("manual");
            rule.retain(|setting, _| NUMBERS.contains(&setting) || LABELS.contains(&setting));
            rule.insert("has_more".into(), has_more.into());
        }
        Ok(rules)
    }

    /// The rules that have a rate or a fixed number of slots, as the policy has them now.
    fn read(&self) -> Result<Vec<Table>, Failure> {
        let text = self.file.as_ref().map_or(Ok(BUNDLED_POLICY.into()), std::fs::read_to_string)?;
        let mut parsed = self.parsed.lock().expect("nothing panics under the lock");
        if let Some((_, rules)) = parsed.as_ref().filter(|(last, _)| *last == text) {
            return Ok(rules.clone());
        }
        // The layer keeps its old policy while the file has a mistake, so such a file is not shown.
        if let Some(file) = &self.file {
            let store = if self.has_store { Store::memory() } else { Store::default() };
            RateLimitLayer::builder(PolicyReader::new().read(file)?).store(store).build()?;
        }
        let rules = text.parse::<Table>()?.remove("rule");
        let mut rules: Vec<Table> = rules.map(Value::try_into).transpose()?.unwrap_or_default();
        rules.retain(|rule| {
            rule.contains_key("rate") || rule.get("concurrency").is_some_and(Value::is_integer)
        });
        Ok(parsed.insert((text, rules)).1.clone())
    }

    /// The server's own service, or if there are `changes`, one behind only the rule with this name.
    /// An empty value removes its setting.
    pub fn service(
        &self,
        name: &str,
        changes: &BTreeMap<String, String>,
    ) -> Result<Router, Failure> {
        if changes.is_empty() {
            return Ok(self.limited.clone());
        }
        let is_named = |rule: &Table| rule.get("name").and_then(Value::as_str) == Some(name);
        let mut rule = self
            .read()
            .unwrap_or_default()
            .into_iter()
            .find(is_named)
            .ok_or("the policy has no such rule")?;
        rule.retain(|setting, _| is_plain(setting));
        for setting in NUMBERS {
            match changes.get(setting).map(|text| (text, text.parse())) {
                Some((text, _)) if text.is_empty() => rule.remove(setting),
                Some((_, Ok(number))) => rule.insert(setting.into(), Value::Integer(number)),
                Some((text, Err(_))) => rule.insert(setting.into(), text.as_str().into()),
                None => None,
            };
        }
        let mut trial = self.trial.lock().expect("nothing panics under the lock");
        let layer = match &*trial {
            Some((last, layer)) if *last == rule => layer.clone(),
            _ => trial.insert((rule.clone(), layer_of(&rule)?)).1.clone(),
        };
        Ok(app::routes().layer(layer))
    }

    /// Those of the server's layer and of the last trial.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let trial = self.trial.lock().expect("nothing panics under the lock");
        let layers = [&self.layer].into_iter().chain(trial.as_ref().map(|(_, layer)| layer));
        layers.map(RateLimitLayer::snapshot).collect()
    }
}

fn is_plain(setting: &str) -> bool {
    [&NUMBERS[..], &LABELS, &PLAIN].iter().any(|list| list.contains(&setting))
}

fn layer_of(rule: &Table) -> Result<RateLimitLayer, Failure> {
    let text = Table::from_iter([("rule".to_owned(), vec![rule.clone()].into())]).to_string();
    // The message begins with a line of this text, which the visitor never sees.
    let without_place = |error: tower_sluice::Error| {
        let message = error.to_string();
        message.split_once(": ").map_or(&*message, |(_, rest)| rest).to_owned()
    };
    let policy = PolicyReader::new().parse(&text).map_err(without_place)?;
    Ok(RateLimitLayer::builder(policy).store(Store::memory()).most_rejected(5).build()?)
}
