//! One connection, and running batches over it.
//!
//! The `redis` crate's managed, Sentinel and cluster clients each wait or retry in ways that would
//! break our deadline or send a call twice, so we use its plain connection and find servers ourselves.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{ErrorKind, RedisError, ServerError, Value};
use tokio::task::JoinHandle;

use super::batch::Batch;
use super::call::Outbox;
use super::config::{Address, Config, Topology};
use super::link::{Link, Servers};
use crate::error::Error;
use crate::time::{Nanos, SECOND};

/// For each step of connecting. It may outlast the call that began it, and then serves the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Connection {
    open: Option<MultiplexedConnection>,
    opening: Option<JoinHandle<Result<MultiplexedConnection, Error>>>,
    last_used: Nanos,
}

impl Connection {
    pub(super) fn close(&mut self) {
        self.open = None;
    }

    /// Runs the batches, and leaves in `batches` those that got no answer.
    pub(super) async fn run(
        &mut self,
        link: &Arc<Link>,
        address: &Address,
        batches: &mut Vec<Batch>,
        out: &mut Outbox,
    ) -> Result<(), Error> {
        let mut needs_source = false;
        for _ in 0..3 {
            let mut pipeline = redis::Pipeline::with_capacity(batches.len());
            for batch in batches.iter() {
                if batch.is_asking() {
                    pipeline.cmd("ASKING");
                }
                pipeline.add_command(batch.command(link, std::mem::take(&mut needs_source)));
            }
            let replies = self.exchange(link, address, &pipeline).await?;
            let mut replies = replies.into_iter().filter(|reply| *reply != Value::Okay);
            let mut failure = None;
            for batch in std::mem::take(batches) {
                match (replies.next(), &link.servers) {
                    (Some(Value::BulkString(reply)), _) => batch.deliver(link, &reply, out),
                    (Some(Value::ServerError(error)), Servers::Cluster(cluster))
                        if matches!(error.code(), "MOVED" | "ASK") =>
                    {
                        cluster.redirect(link, address, &error, batch)
                    }
                    (Some(Value::ServerError(error)), _) => {
                        failure = failure.or_else(|| server_failure(error));
                        batches.push(batch);
                    }
                    _ => {
                        failure = Some(Error::new("Redis gave a reply that is not our script's"));
                        batches.push(batch);
                    }
                }
            }
            match failure {
                Some(error) => return Err(error),
                None if batches.is_empty() => return Ok(()),
                None => needs_source = true,
            }
        }
        Err(Error::new("Redis does not keep our script"))
    }

    async fn exchange(
        &mut self,
        link: &Arc<Link>,
        address: &Address,
        pipeline: &redis::Pipeline,
    ) -> Result<Vec<Value>, Error> {
        let now = link.clock.now();
        let was_idle = self.open.is_some()
            && now.saturating_sub(std::mem::replace(&mut self.last_used, now)) > SECOND / 2;
        let count = pipeline.len();
        match self.opened(link, address).await?.send_packed_commands(pipeline, 0, count).await {
            // Servers close idle connections, and that is no outage.
            Err(error) if was_idle && error.is_unrecoverable_error() => {
                self.close();
                self.opened(link, address).await?.send_packed_commands(pipeline, 0, count).await
            }
            replies => replies,
        }
        .map_err(explain)
    }

    async fn opened(
        &mut self,
        link: &Arc<Link>,
        address: &Address,
    ) -> Result<&mut MultiplexedConnection, Error> {
        loop {
            if let Some(open) = self.open.take() {
                return Ok(self.open.insert(open));
            }
            let is_old_news = self.opening.as_ref().is_some_and(JoinHandle::is_finished);
            let opening = self.opening.get_or_insert_with(|| {
                let (link, address) = (Arc::clone(link), address.clone());
                tokio::spawn(async move { connect(&link.config, &address).await })
            });
            let opened = opening.await.unwrap_or_else(|cause| {
                Err(Error::new(format!("connecting to Redis failed: {cause}")))
            });
            self.opening = None;
            match opened {
                Ok(open) => (self.open, self.last_used) = (Some(open), link.clock.now()),
                Err(_) if is_old_news => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// `None` if the server only lacks the script, and so has run nothing.
fn server_failure(error: ServerError) -> Option<Error> {
    match error.code() {
        "NOSCRIPT" => None,
        "MOVED" | "CROSSSLOT" => Some(Error::new(
            "this server is part of a cluster: begin the URL with redis+cluster://",
        )),
        _ => Some(explain(error.into())),
    }
}

fn password_wanted() -> Error {
    Error::new("Redis wants a password, and the URL has none")
}

pub(super) fn explain(error: RedisError) -> Error {
    match error.code() {
        Some("NOAUTH") => password_wanted(),
        code if code == Some("WRONGPASS") || error.kind() == ErrorKind::AuthenticationFailed => {
            Error::new("Redis refused the user name or password")
        }
        _ => Error::new(format!("Redis: {error}")),
    }
}

/// With Sentinel, connects to whichever server is the master now.
pub(super) async fn connect(
    config: &Config,
    address: &Address,
) -> Result<MultiplexedConnection, Error> {
    let Topology::Sentinel { master } = &config.topology else {
        return dial(config, address, &config.login).await;
    };
    let mut failure = Error::new("no Sentinel is named");
    for sentinel in &config.seeds {
        let ask = redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(master).clone();
        match query::<Option<(String, u16)>>(config, sentinel, &config.sentinel_login, &ask).await {
            Ok(Some((host, port))) => {
                return dial(config, &Address::Tcp(host, port), &config.login).await;
            }
            Ok(None) => {
                failure = Error::new(format!(
                    "the Sentinel at {sentinel} knows no master named {master:?}"
                ))
            }
            Err(error) if error == password_wanted() => {
                failure = Error::new(format!(
                    "the Sentinel at {sentinel} wants a password: set `sentinel_login`"
                ))
            }
            Err(error) => failure = Error::new(format!("the Sentinel at {sentinel}: {error}")),
        }
    }
    Err(failure)
}

/// One question, over a connection of its own.
pub(super) async fn query<T: redis::FromRedisValue>(
    config: &Config,
    address: &Address,
    login: &redis::RedisConnectionInfo,
    command: &redis::Cmd,
) -> Result<T, Error> {
    let mut connection = dial(config, address, login).await?;
    in_time(command.query_async(&mut connection)).await
}

async fn dial(
    config: &Config,
    address: &Address,
    login: &redis::RedisConnectionInfo,
) -> Result<MultiplexedConnection, Error> {
    // rustls panics if an app's dependencies bring two providers and it has chosen neither.
    if config.is_tls && rustls::crypto::CryptoProvider::get_default().is_none() {
        #[allow(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and builds wherever there is a C compiler"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
    let settings =
        redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    in_time(config.client(address, login)?.get_multiplexed_async_connection_with_config(&settings))
        .await
}

pub(super) async fn in_time<T>(
    step: impl Future<Output = redis::RedisResult<T>>,
) -> Result<T, Error> {
    let result = tokio::time::timeout(CONNECT_TIMEOUT, step).await;
    result
        .map_err(|_| Error::new(format!("Redis gave no answer within {CONNECT_TIMEOUT:?}")))?
        .map_err(explain)
}
