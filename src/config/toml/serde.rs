//! Policies and rates from any serde source.
//!
//! The source is converted to TOML text for [`PolicyReader`], so it has the same settings and checks.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::reader::PolicyReader;
use crate::config::policy::Policy;
use crate::config::rate::Rate;

/// Any value. Unlike TOML's own it can be null, which counts as absent.
#[derive(Deserialize)]
#[serde(untagged)]
enum Node {
    List(Vec<Node>),
    Plain(Value),
    Table(BTreeMap<String, Node>),
    Null(()),
}

impl Node {
    fn into_toml(self) -> Option<Value> {
        let present = |(word, node): (String, Self)| Some((word, node.into_toml()?));
        match self {
            Self::List(items) => {
                Some(Value::Array(items.into_iter().filter_map(Self::into_toml).collect()))
            }
            Self::Plain(value) => Some(value),
            Self::Table(entries) => {
                Some(Value::Table(entries.into_iter().filter_map(present).collect()))
            }
            Self::Null(()) => None,
        }
    }
}

/// Turns text into the number or flag that it spells, since environment variables are always text. The
/// names of rules, gauges, hosts and headers stay text, since a name such as "404" is meant as text.
fn type_scalars(value: &mut Value) {
    match value {
        Value::String(text) => {
            let text = text.trim();
            let float = text.parse().ok().filter(|number: &f64| number.is_finite());
            let number = text.parse().map(Value::Integer).ok().or(float.map(Value::Float));
            if let Some(typed) = number.or(text.parse().map(Value::Boolean).ok()) {
                *value = typed;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(type_scalars),
        Value::Table(table) => {
            for (word, value) in table.iter_mut() {
                if value.is_table() || !["name", "gauge", "host", "header"].contains(&word.as_str())
                {
                    type_scalars(value);
                }
            }
        }
        _ => {}
    }
}

impl PolicyReader {
    /// Reads a policy from any serde source, such as YAML or JSON, with the words of a policy file.
    ///
    /// A [`Policy`] deserializes by itself if it names nothing custom. Otherwise keep that part of
    /// your configuration as a plain value, and give it to the reader:
    ///
    /// ```
    /// # use tower_sluice::{Key, PolicyReader};
    /// let limits = serde_json::json!({
    ///     "rule": [{ "name": "per-user", "key": "custom:user", "rate": "100/min" }]
    /// });
    /// let policy = PolicyReader::new().key("user", Key::extension::<String>()).deserialize(limits)?;
    /// # Ok::<(), serde_json::Error>(())
    /// ```
    pub fn deserialize<'de, D: Deserializer<'de>>(&self, source: D) -> Result<Policy, D::Error> {
        let mut policy = Node::deserialize(source)?.into_toml();
        policy.iter_mut().for_each(type_scalars);
        let Some(Value::Table(table)) = policy else {
            return Err(D::Error::custom(
                "policy: expected a table, with a list of rules under `rule`",
            ));
        };
        // Errors name no line, since whoever wrote the source has never seen the intermediate TOML.
        self.parse(&table.to_string())
            .map_err(|error| D::Error::custom(error.at("policy".to_owned())))
    }
}

/// As [`PolicyReader::deserialize`] with no custom names.
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        PolicyReader::new().deserialize(source)
    }
}

/// From text such as `"100/s"`.
impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let rate: Self = String::deserialize(source)?.parse().map_err(D::Error::custom)?;
        rate.checked().map(|_| rate).map_err(D::Error::custom)
    }
}
