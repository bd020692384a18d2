//! The list of stores, as users choose from it.

use std::sync::Arc;
use std::time::Duration;

use super::blocks::registry::Registry;
use super::database::interface::Database;
use super::database::store::DatabaseStore;
use super::memory::store::MemoryStore;
#[cfg(feature = "redis")]
use super::redis::store::RedisStore;
use super::remote::RemoteRule;
use super::remote::settings::Settings;
use super::remote::store::RemoteStore;
use super::rule_store::RuleStore;
use super::shedder::Shedder;
use crate::algorithm::{FromLimit, Shedding};
use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::error::Error;
use crate::monitor::snapshot::StoreSnapshot;
use crate::time::nanos;

/// Where the counts live: in memory, SQLite, PostgreSQL, Redis or a database of your own. See the
/// [guide](crate::guide::stores).
///
/// ```no_run
/// # use tower_sluice::{Policy, RateLimitLayer, Store};
/// # async fn start(policy: Policy) -> Result<(), tower_sluice::Error> {
/// let store = Store::from_url("sqlite://limits.db")?;
/// store.ping().await?;
/// let layer = RateLimitLayer::builder(policy).store(store).build()?;
/// # Ok(()) }
/// ```
///
/// `Store::default()` is no choice: it counts in memory, and refuses a rule whose period is over a day.
/// Clones of a shared store use one connection, and count as one instance. Memory ignores the settings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Store(Kind);

#[derive(Clone, Debug, Default)]
enum Kind {
    #[default]
    Unchosen,
    Memory,
    Database(Box<DatabaseStore>),
    #[cfg(feature = "redis")]
    Redis(RedisStore),
}

impl Store {
    /// Counts in this process, so a restart forgets them. Each layer or limiter has its own.
    pub fn memory() -> Self {
        Self(Kind::Memory)
    }

    /// The store at `url`. It does not connect yet. No error or log line shows the password.
    ///
    /// | URL | Feature |
    /// |---|---|
    /// | `memory` | none |
    /// | `sqlite://PATH` | `sqlite` |
    /// | `postgres://USER:PASSWORD@HOST/DATABASE`, or `postgresql://…` | `postgres` |
    /// | `redis://HOST`, or any other URL of a `RedisStore` | `redis` |
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let url = url.trim();
        let scheme = url.split_once(':').map_or("", |(scheme, _)| scheme);
        let is_redis = ["redis", "valkey", "unix"].iter().any(|start| scheme.starts_with(start));
        let feature = match scheme {
            _ if url == "memory" => return Ok(Self::memory()),
            "sqlite" => "sqlite",
            "postgres" | "postgresql" => "postgres",
            _ if is_redis => "redis",
            // The URL is not quoted, since it may hold a password.
            _ => {
                let expected = "memory, sqlite://PATH, postgres://HOST/DATABASE or redis://HOST";
                return Err(Error::new(format!(
                    "the store's URL is of no known kind, expected {expected}"
                )));
            }
        };
        match feature {
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                super::database::sqlite::store(&url["sqlite:".len()..]).map(Self::of_database)
            }
            #[cfg(feature = "postgres")]
            "postgres" => super::database::postgres::store(url).map(Self::of_database),
            #[cfg(feature = "redis")]
            "redis" => RedisStore::new(url).map(Self::from),
            _ => {
                Err(Error::new(format!("the store's URL needs tower-sluice's feature `{feature}`")))
            }
        }
    }

    /// Counts in a [`Database`] of your own, such as MySQL or your app's pool.
    pub fn from_database<D: Database>(database: D) -> Self {
        let (database, place) = (Arc::new(database), std::any::type_name::<D>().to_owned());
        Self::of_database(DatabaseStore::new("the database", place, move |_| Arc::clone(&database)))
    }

    pub(super) fn of_database(store: DatabaseStore) -> Self {
        Self(Kind::Database(Box::new(store)))
    }

    /// Rules of the same name share their counts only under the same prefix, so give each app that shares
    /// a database its own. Default: `sluice:v1:`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        self.with_settings(|settings| settings.prefix = prefix.into())
    }

    /// How long the store may take over one batch of calls before `on_store_error` decides. A call may also
    /// wait ten times as long in this process's own queue. From 1 ms to 1 h. Default: 1 s, and 100 ms for Redis.
    pub fn deadline(self, time: Duration) -> Self {
        self.with_settings(|settings| settings.deadline = nanos(time))
    }

    /// The least number of instances to assume, which matters to one that starts during an outage. Default: 1.
    pub fn instances(self, instances: u32) -> Self {
        self.with_settings(|settings| settings.instances = instances.into())
    }

    /// How long a crashed instance keeps its slots and counts as an instance, from 100 ms to 1 h. Default: 10 s.
    pub fn lease(self, time: Duration) -> Self {
        self.with_settings(|settings| settings.lease = nanos(time))
    }

    /// Connects, reads and writes once, for an app that would rather not start with a wrong address, password
    /// or permission. The error names the cause.
    pub async fn ping(&self) -> Result<(), Error> {
        match &self.0 {
            Kind::Unchosen | Kind::Memory => Ok(()),
            Kind::Database(store) => store.ping().await,
            #[cfg(feature = "redis")]
            Kind::Redis(store) => store.ping().await,
        }
    }

    /// For a process that only looks after keys, and must not count as an instance.
    #[cfg(feature = "cli")]
    pub(crate) fn for_operator(self) -> Self {
        self.with_settings(|settings| settings.is_instance = false)
    }

    pub(super) fn with_settings(self, change: impl FnOnce(&mut Settings)) -> Self {
        match self.0 {
            Kind::Unchosen | Kind::Memory => self,
            Kind::Database(store) => Self::of_database(store.with_settings(change)),
            #[cfg(feature = "redis")]
            Kind::Redis(store) => store.with_settings(change).into(),
        }
    }

    /// `None` for memory.
    pub(crate) fn remote(&self) -> Option<&Arc<RemoteStore>> {
        match &self.0 {
            Kind::Unchosen | Kind::Memory => None,
            Kind::Database(store) => Some(store.remote()),
            #[cfg(feature = "redis")]
            Kind::Redis(store) => Some(store.remote()),
        }
    }

    /// `None` if the rule's counts stay in this process.
    fn remote_for(&self, rule: &CheckedRule) -> Option<&Arc<RemoteStore>> {
        self.remote().filter(|_| !rule.local)
    }

    /// Refuses settings that this store cannot honour.
    pub(crate) fn check(&self, rules: &[Arc<CheckedRule>], clock: &Clock) -> Result<(), Error> {
        match &self.0 {
            Kind::Unchosen | Kind::Memory => {}
            Kind::Database(store) => store.check()?,
            #[cfg(feature = "redis")]
            Kind::Redis(store) => store.check()?,
        }
        for rule in rules {
            let checked = match self.remote_for(rule) {
                Some(remote) => RemoteRule::check(remote, rule, clock),
                None if matches!(self.0, Kind::Unchosen) => check_may_be_forgotten(rule),
                None => Ok(()),
            };
            checked.map_err(|error| error.in_rule(&rule.name))?;
        }
        Ok(())
    }

    pub(crate) async fn flush(&self) -> Result<(), Error> {
        match self.remote() {
            Some(remote) => remote.flush().await,
            None => Ok(()),
        }
    }

    pub(crate) fn snapshot(&self) -> Option<StoreSnapshot> {
        self.remote().map(|remote| remote.snapshot())
    }

    /// Whether the rule's counts are kept outside this process.
    pub(crate) fn shares(&self, rule: &CheckedRule) -> bool {
        self.remote_for(rule).is_some()
    }

    /// One rule's counts. `previous` are those from before a reload, if they count the same things.
    pub(crate) fn open(
        &self,
        rule: &Arc<CheckedRule>,
        clock: &Clock,
        previous: Option<&RuleStore>,
    ) -> RuleStore {
        if let Some(gauge) = rule.limit_as_written.gauge() {
            let shedding = Shedding::from_limit(&rule.limit);
            let shedder = Shedder::new(shedding, gauge, rule.max_queue, clock.clone());
            if let Some(RuleStore::Shed(old)) = previous {
                shedder.continue_from(old);
            }
            return RuleStore::Shed(shedder);
        }
        if let Some(remote) = self.remote_for(rule) {
            return RuleStore::Remote(RemoteRule::new(remote, rule));
        }
        let previous =
            if let Some(RuleStore::Memory(memory)) = previous { Some(memory) } else { None };
        RuleStore::Memory(MemoryStore::following(previous, Arc::clone(rule), clock))
    }

    /// Where a layer or limiter finds its rules' bans. A shared store begins to read its own.
    pub(crate) fn open_blocks(&self, clock: &Clock) -> Arc<Registry> {
        match self.remote() {
            Some(remote) => Arc::clone(&remote.blocks().registry),
            None => Registry::new(clock.clone(), false),
        }
    }
}

fn check_may_be_forgotten(rule: &CheckedRule) -> Result<(), Error> {
    if !rule.needs_chosen_store() {
        return Ok(());
    }
    Err(Error::about(
        "rate",
        "its period is over a day and no store is chosen, so each restart would refill it. Give the builder \
         a store that lasts, such as `.store(Store::from_url(\"sqlite://limits.db\")?)`, or PostgreSQL or \
         Redis. To accept the loss, use `.store(Store::memory())`, or `local = true` on the rule",
    ))
}

#[cfg(feature = "redis")]
impl From<RedisStore> for Store {
    fn from(redis: RedisStore) -> Self {
        Self(Kind::Redis(redis))
    }
}
