//! The Redis store.
//!
//! A [`RedisRule`] turns requests into [`call`]s. The [`link`] finds the [`lane`] of the server that has
//! the key, and the lane sends whatever is waiting as one [`batch`], which the Lua in `script/` runs
//! atomically on the server's clock.

#![allow(clippy::vec_box, reason = "a call is large, and moves from queue to queue")]

mod batch;
pub(crate) mod call;
mod cluster;
mod config;
mod connection;
mod key_name;
mod lane;
pub(crate) mod link;
mod local;
mod refusals;
pub(crate) mod rule;
#[cfg(test)]
mod tests;
mod wire;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::config::Config;
use self::link::Link;
use crate::error::Error;
use crate::monitor::snapshot::StoreSnapshot;
use crate::time::nanos;

/// The most gates in one call.
pub(crate) const MAX_ROW: usize = 7;

/// Counts in Redis or Valkey, so that all instances share one limit. See the
/// [guide](crate::guide::redis).
///
/// It connects on first use, so an app starts while Redis is down. Clones share their connections.
///
/// ```
/// # use tower_sluice::{Policy, RateLimitLayer, RedisStore};
/// # let policy = Policy::builder().build()?;
/// let store = RedisStore::new("redis://localhost")?.instances(4);
/// let layer = RateLimitLayer::builder(policy).store(store).build()?;
/// # Ok::<(), tower_sluice::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    config: Box<Config>,
    link: Arc<OnceLock<Arc<Link>>>,
}

impl RedisStore {
    /// A store for the servers at `url`. It does not connect yet.
    ///
    /// | Servers | URL |
    /// |---|---|
    /// | one | `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, or `unix:///PATH` |
    /// | Sentinel | `redis+sentinel://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DB]` |
    /// | Cluster | `redis+cluster://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT` |
    ///
    /// `rediss` in place of `redis` means TLS. No error or log line shows the password.
    pub fn new(url: &str) -> Result<Self, Error> {
        Ok(Self { config: Box::new(Config::from_url(url)?), link: Arc::default() })
    }

    /// What every key's name begins with. Default: `sluice:v1:`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        self.with(|config| config.prefix = prefix.into())
    }

    /// How long a call may take before `on_store_error` decides. A call may wait for one other round
    /// trip, so allow at least three. From 1 ms to 1 h. Default: 100 ms.
    pub fn deadline(self, time: Duration) -> Self {
        self.with(|config| config.deadline = nanos(time))
    }

    /// How many instances share the limits. During an outage each allows 1 / `instances` of
    /// every limit. Default: 1.
    pub fn instances(self, instances: u32) -> Self {
        self.with(|config| config.instances = instances.into())
    }

    /// How long a crashed instance keeps its concurrency slots, from 100 ms to 1 h. Default: 10 s.
    pub fn lease(self, time: Duration) -> Self {
        self.with(|config| config.lease = nanos(time))
    }

    /// The Sentinels' own user (`default` if they have only a password) and password. Those in the
    /// URL are the master's. Default: none.
    pub fn sentinel_login(self, user: &str, password: &str) -> Self {
        self.with(|config| {
            config.sentinel_login =
                config.sentinel_login.clone().set_username(user).set_password(password)
        })
    }

    /// The certificates to trust, in PEM. Default: the system's.
    pub fn tls_root(self, pem: impl Into<Vec<u8>>) -> Self {
        self.with(|config| config.certificates.root_cert = Some(pem.into()))
    }

    /// A client certificate and its key, in PEM. Default: none.
    pub fn tls_identity(self, certificate: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        let identity =
            redis::ClientTlsConfig { client_cert: certificate.into(), client_key: key.into() };
        self.with(|config| config.certificates.client_tls = Some(identity))
    }

    /// Connects and logs in once, for an app that would rather not start with a wrong address or password.
    pub async fn ping(&self) -> Result<(), Error> {
        self.check()?;
        let mut result = Ok(());
        for seed in &self.config.seeds {
            result = async {
                connection::in_time(
                    redis::cmd("PING")
                        .exec_async(&mut connection::connect(&self.config, seed).await?),
                )
                .await
            }
            .await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        Self { config: self.config, link: Arc::default() }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        self.config.check()
    }

    fn link(&self) -> &Arc<Link> {
        self.link.get_or_init(|| Arc::new(Link::new((*self.config).clone())))
    }

    pub(super) fn snapshot(&self) -> StoreSnapshot {
        self.link().snapshot()
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Config { topology, seeds, prefix, .. } = &*self.config;
        f.debug_struct("RedisStore")
            .field("topology", topology)
            .field("servers", seeds)
            .field("prefix", prefix)
            .finish_non_exhaustive()
    }
}
