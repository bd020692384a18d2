use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::draft::read_draft;
use super::file::text_of;
use super::names::{Condition, Named, Names};
use crate::config::cost::{Cost, PlanSource};
use crate::config::gauge::Gauge;
use crate::config::key::{Key, KeyKind};
use crate::config::policy::Policy;
use crate::config::request::RequestHead;
use crate::error::Error;

/// Reads policies from TOML, and holds what a file can only name: closures, extensions and gauges.
/// See the [guide](crate::guide::policy_files) for the words.
///
/// ```
/// # use tower_sluice::{Key, PolicyReader};
/// let reader = PolicyReader::new().key("user", Key::extension::<String>());
/// let policy = reader.parse(r#"
///     [[rule]]
///     name = "per-user"
///     key = "custom:user | ip"
///     rate = "100/min"
/// "#)?;
/// # Ok::<(), tower_sluice::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct PolicyReader {
    keys: BTreeMap<String, Key>,
    costs: BTreeMap<String, Cost>,
    plans: BTreeMap<String, PlanSource>,
    conditions: BTreeMap<String, Condition>,
    gauges: BTreeMap<String, Gauge>,
}

impl PolicyReader {
    /// A reader that knows no custom names.
    pub fn new() -> Self {
        Self::default()
    }

    /// What `key = "custom:NAME"` means.
    pub fn key(mut self, name: &str, mut key: Key) -> Self {
        // A reload must be able to tell two closures apart.
        if let KeyKind::Custom { name: own, .. } = &mut key.0 {
            name.clone_into(own);
        }
        self.keys.insert(name.to_owned(), key);
        self
    }

    /// What `cost = "custom:NAME"` means.
    pub fn cost(mut self, name: &str, cost: Cost) -> Self {
        self.costs.insert(name.to_owned(), cost);
        self
    }

    /// What `plan = "custom:NAME"` means.
    pub fn plan(mut self, name: &str, source: PlanSource) -> Self {
        self.plans.insert(name.to_owned(), source);
        self
    }

    /// What `"custom:NAME"` means in `when` and `unless`.
    pub fn when(
        mut self,
        name: &str,
        condition: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.conditions.insert(name.to_owned(), Arc::new(condition));
        self
    }

    /// Makes a gauge known to `shed`, by its own name.
    pub fn gauge(mut self, gauge: &Gauge) -> Self {
        self.gauges.insert(gauge.name().to_owned(), gauge.clone());
        self
    }

    /// Reads a policy of at most 4 MiB from text.
    pub fn parse(&self, text: &str) -> Result<Policy, Error> {
        read_draft(text, None, self)?.build()
    }

    /// Reads a policy of at most 4 MiB from a file. An empty file is an error, since a failed write
    /// leaves one.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Policy, Error> {
        self.parse_file(&text_of(path.as_ref())?, path.as_ref())
    }

    pub(crate) fn parse_file(&self, text: &str, path: &Path) -> Result<Policy, Error> {
        read_draft(text, Some(path), self)?.build()
    }
}

fn look_up<'a, T: Clone>(known: &'a BTreeMap<String, T>, name: &str) -> Named<'a, T> {
    known.get(name).cloned().ok_or_else(|| known.keys().map(String::as_str).collect())
}

impl Names for PolicyReader {
    fn key(&self, name: &str) -> Named<'_, Key> {
        look_up(&self.keys, name)
    }

    fn cost(&self, name: &str) -> Named<'_, Cost> {
        look_up(&self.costs, name)
    }

    fn plan(&self, name: &str) -> Named<'_, PlanSource> {
        look_up(&self.plans, name)
    }

    fn condition(&self, name: &str) -> Named<'_, Condition> {
        look_up(&self.conditions, name)
    }

    fn gauge(&self, name: &str) -> Named<'_, Gauge> {
        look_up(&self.gauges, name)
    }
}

impl fmt::Debug for PolicyReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyReader")
            .field("keys", &self.keys)
            .field("gauges", &self.gauges)
            .finish_non_exhaustive()
    }
}
