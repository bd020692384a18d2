//! Policy files: TOML, read into the same builder that code uses.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read as _;
use std::path::Path;
use std::sync::Arc;

use super::draft::read_draft;
use crate::config::cost::{Cost, PlanSource};
use crate::config::gauge::Gauge;
use crate::config::key::{Key, KeyKind};
use crate::config::policy::Policy;
use crate::config::request::RequestHead;
use crate::error::Error;

const MAX_FILE: usize = 4 << 20;

pub(crate) type Condition = Arc<dyn Fn(&RequestHead<'_>) -> bool + Send + Sync>;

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

    /// What `when = "custom:NAME"` means.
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

    /// Reads a policy of at most 4 MiB from a file.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Policy, Error> {
        read_draft(&text_of(path.as_ref())?, Some(path.as_ref()), self)?.build()
    }
}

/// What `custom:NAME` and gauges' names stand for. A miss gives the names that are known.
pub(crate) trait Names {
    fn key(&self, name: &str) -> Named<'_, Key>;
    fn cost(&self, name: &str) -> Named<'_, Cost>;
    fn plan(&self, name: &str) -> Named<'_, PlanSource>;
    fn condition(&self, name: &str) -> Named<'_, Condition>;
    fn gauge(&self, name: &str) -> Named<'_, Gauge>;
}

pub(crate) type Named<'a, T> = Result<T, Vec<&'a str>>;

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

pub(crate) fn text_of(path: &Path) -> Result<String, Error> {
    let in_file = |error: Error| error.at(path.display().to_string());
    let mut bytes = Vec::new();
    let reading = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
    reading.map_err(|cause| in_file(Error::new(format!("cannot be read: {cause}"))))?;
    check_size(bytes.len()).map_err(in_file)?;
    String::from_utf8(bytes).map_err(|_| {
        in_file(Error::new("is not UTF-8, as TOML must be: save it with that encoding"))
    })
}

pub(super) fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_FILE {
        Err(Error::new("the policy is larger than 4 MiB, the most that is read"))
    } else {
        Ok(())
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
