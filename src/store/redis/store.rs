//! The public face of the Redis store: its settings.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::config::Config;
use super::router::Router;
use super::transport::url::{Topology, Url};
use crate::error::Error;
use crate::store::remote::settings::Settings;
use crate::store::remote::store::RemoteStore;
use crate::time::nanos;

/// Counts in Redis or Valkey, so that all instances share one limit. See the
/// [guide](crate::guide::redis).
///
/// It connects in the background, so an app starts while Redis is down. Clones share their connections,
/// and count as one instance.
///
/// ```no_run
/// # use tower_sluice::{Policy, RateLimitLayer, RedisStore};
/// # let policy = Policy::builder().build()?;
/// let store = RedisStore::new("redis://localhost")?;
/// let layer = RateLimitLayer::builder(policy).store(store).build()?;
/// # Ok::<(), tower_sluice::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    config: Box<Config>,
    remote: Arc<OnceLock<Arc<RemoteStore>>>,
}

impl RedisStore {
    /// A store for the servers at `url`. It does not connect yet.
    ///
    /// | Servers | URL |
    /// |---|---|
    /// | one | `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, or `unix:///PATH` |
    /// | Sentinel | `redis+sentinel://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DB]` |
    /// | Cluster | `redis+cluster://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT[/DB]` |
    ///
    /// `rediss` in place of `redis` means TLS. No error or log line shows the password.
    pub fn new(url: &str) -> Result<Self, Error> {
        Ok(Self { config: Box::new(Config::from_url(url)?), remote: Arc::default() })
    }

    /// What every key's name begins with. Default: `sluice:v1:`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        self.with(|config| config.settings.prefix = prefix.into())
    }

    /// How long Redis may stay silent, while it owes an answer, before `on_store_error` decides. It
    /// must be above one round trip. A call may also wait ten times as long in this process's own
    /// queue. From 1 ms to 1 h. Default: 100 ms.
    pub fn deadline(self, time: Duration) -> Self {
        self.with(|config| config.settings.deadline = nanos(time))
    }

    /// The least number of instances to assume. They count themselves by a heartbeat, and in an outage
    /// each allows its share of every limit. So this matters to an instance that starts while Redis is down.
    /// Default: 1.
    pub fn instances(self, instances: u32) -> Self {
        self.with(|config| config.settings.instances = instances.into())
    }

    /// How long a crashed instance keeps its concurrency slots and counts as an instance, from 100 ms to 1 h. Default: 10 s.
    pub fn lease(self, time: Duration) -> Self {
        self.with(|config| config.settings.lease = nanos(time))
    }

    /// The Sentinels' own user (`default` if they have only a password) and password. Those in the
    /// URL are the master's. Default: none.
    pub fn sentinel_login(self, user: &str, password: &str) -> Self {
        let login = redis::RedisConnectionInfo::default().set_username(user).set_password(password);
        self.with(|config| config.access.sentinel_login = login)
    }

    /// Fetches the user name (`default` if there is none) and password in place of those in the URL: for
    /// each new connection, and every minute for an open one to log in again. It is for passwords that expire,
    /// such as a cloud's access tokens.
    /// Its time counts towards the second that connecting may take, so cache what is slow to get.
    ///
    /// ```
    /// # use tower_sluice::RedisStore;
    /// let store = RedisStore::new("rediss://cache.example.com")?.credentials(|| async {
    ///     let token = tokio::fs::read_to_string("/run/secrets/redis-token").await?;
    ///     Ok::<_, std::io::Error>(("app".to_owned(), token))
    /// });
    /// # Ok::<(), tower_sluice::Error>(())
    /// ```
    pub fn credentials<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: fmt::Display,
    {
        let failed =
            |cause: &dyn fmt::Display| Error::new(format!("`credentials` failed: {cause}"));
        let fetch = Arc::new(fetch);
        self.with(|config| {
            config.access.credentials = Some(Arc::new(move || {
                // In a task of its own, so that a panic in it is only a failure to connect.
                let fetch = Arc::clone(&fetch);
                let task =
                    tokio::spawn(async move { fetch().await.map_err(|cause| failed(&cause)) });
                Box::pin(async move { task.await.map_err(|cause| failed(&cause))? })
            }));
        })
    }

    /// The certificates to trust, in PEM. Default: the system's.
    pub fn tls_root(self, pem: impl Into<Vec<u8>>) -> Self {
        self.with(|config| config.access.tls.root = Some(pem.into()))
    }

    /// A client certificate and its key, in PEM. Default: none.
    pub fn tls_identity(self, certificate: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.with(|config| config.access.tls.identity = Some((certificate.into(), key.into())))
    }

    /// Whether to connect whatever certificate the server shows. The traffic is still encrypted, but
    /// anyone on the way can pose as the server, and so learn the password and change the counts.
    /// Prefer [`tls_root`](Self::tls_root) wherever the certificate has the server's name. Default: `false`.
    pub fn tls_accept_any_certificate(self, accept: bool) -> Self {
        self.with(|config| config.access.tls.accepts_any_certificate = accept)
    }

    /// Connects, logs in and runs the script once, for an app that would rather not start with a wrong
    /// address, password or permission.
    pub async fn ping(&self) -> Result<(), Error> {
        self.check()?;
        // On a connection of its own, since the store's may be pausing after a failure.
        let mut config = Config::clone(&self.config);
        config.settings.deadline = nanos(config.settings.connect_timeout());
        let mut result = Ok(());
        for _ in 0..config.access.url.seeds.len() {
            result = Router::open(config.clone()).ping().await;
            if result.is_ok() || config.access.url.topology != Topology::Cluster {
                break;
            }
            config.access.url.seeds.rotate_left(1);
        }
        result
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        Self { config: self.config, remote: Arc::default() }
    }

    pub(crate) fn with_settings(self, change: impl FnOnce(&mut Settings)) -> Self {
        self.with(|config| change(&mut config.settings))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.config.check()
    }

    pub(crate) fn remote(&self) -> &Arc<RemoteStore> {
        self.remote.get_or_init(|| Router::open(Config::clone(&self.config)))
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Url { topology, seeds, .. }, prefix) =
            (&self.config.access.url, &self.config.settings.prefix);
        f.debug_struct("RedisStore")
            .field("topology", topology)
            .field("servers", seeds)
            .field("prefix", prefix)
            .finish_non_exhaustive()
    }
}
