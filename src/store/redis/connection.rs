//! Running batches over one connection to Redis, and telling what each reply means.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use redis::{Cmd, Pipeline, ServerError, Value};
use smallvec::SmallVec;

use super::config::Config;
use super::query;
use super::reply::ReplyReader;
use super::script::{Part, Parts};
use super::transport::cluster::Redirection;
use super::transport::connection::{Socket, explain};
use super::transport::url::Address;
use super::wire::Arguments;
use crate::error::Error;
use crate::store::remote::backend::{BoxFuture, Connection, Outcome};
use crate::store::remote::command::BatchCommands;
use crate::store::remote::context::StoreContext;
use crate::store::remote::query::Query;
use crate::store::remote::queue::Queue;
use crate::time::Nanos;

/// What a connection needs of the cluster that its node is part of.
pub(super) trait Cluster: Send + Sync {
    /// The queue to follow a redirection to. `None` if its node is not known yet.
    fn follow(&self, redirection: &Redirection, from: &Address) -> Option<Arc<Queue>>;

    /// Finds out in the background who has which slots now.
    fn refresh(&self);
}

pub(super) struct RedisConnection {
    socket: Socket,
    superseded: BoxFuture<()>,
    address: Address,
    config: Arc<Config>,
    context: Arc<StoreContext>,
    cluster: Option<Weak<dyn Cluster>>,
    /// The pipeline that is being put together.
    next: (Pipeline, SentBatches),
    in_flight: VecDeque<Sent>,
    /// The scripts that the server is thought to have.
    loaded: Vec<Parts>,
    /// Set once the server has refused `TIME` to a script.
    sends_time: bool,
    /// How far the server's date is ahead of ours, once it has complained of that. It wraps if it is behind.
    date_offset: Nanos,
    /// Gives the user and password when it is time to log in again.
    next_login: Option<BoxFuture<(String, String)>>,
}

enum Sent {
    /// With none it is a `PING`.
    Batches(SentBatches),
    Login,
}

/// For each batch of a pipeline, whether `ASKING` precedes it, and the reader of its reply.
type SentBatches = SmallVec<[(bool, Reader); 1]>;

enum Reader {
    Batch(ReplyReader),
    Query(Arc<Query>),
}

impl RedisConnection {
    pub(super) fn new(
        socket: Socket,
        superseded: BoxFuture<()>,
        address: &Address,
        config: &Arc<Config>,
        context: &Arc<StoreContext>,
        cluster: Option<Weak<dyn Cluster>>,
    ) -> Self {
        Self {
            socket,
            superseded,
            address: address.clone(),
            config: Arc::clone(config),
            context: Arc::clone(context),
            cluster,
            next: (Pipeline::with_capacity(1), SentBatches::new()),
            in_flight: VecDeque::new(),
            loaded: Vec::new(),
            sends_time: false,
            date_offset: 0,
            next_login: next_login(config),
        }
    }

    /// Some servers close a connection when the token that it logged in with expires.
    fn log_in_when_due(&mut self, cx: &mut Context<'_>) {
        while let Some(Poll::Ready((user, password))) =
            self.next_login.as_mut().map(|login| login.as_mut().poll(cx))
        {
            let mut pipeline = Pipeline::new();
            pipeline.cmd("AUTH").arg(user).arg(password);
            self.socket.send(pipeline);
            self.in_flight.push_back(Sent::Login);
            self.next_login = next_login(&self.config);
        }
    }

    /// The server's date, as far as it is known here.
    fn date(&self) -> Nanos {
        self.config.settings.clock.calendar_now().wrapping_add(self.date_offset)
    }

    /// Returns the time to send, if the script is not to read the server's.
    fn choose_clock(&self, parts: &mut Parts) -> Option<Nanos> {
        #[cfg(test)]
        if self.config.has_test_clock {
            parts.add(Part::TestClock);
            return Some(self.config.settings.clock.now());
        }
        self.sends_time.then(|| {
            parts.add(Part::OwnClock);
            self.date()
        })
    }

    /// Whether the server has the script already. If not, `EVAL` both runs and loads it, on this node
    /// alone: `SCRIPT LOAD` would need them all.
    fn note_loaded(&mut self, parts: Parts) -> bool {
        let is_loaded = self.loaded.contains(&parts);
        if !is_loaded {
            self.loaded.push(parts);
        }
        is_loaded
    }

    fn push(&mut self, command: Cmd, is_redirected: bool, reader: Reader) {
        let (pipeline, batches) = &mut self.next;
        if is_redirected {
            pipeline.cmd("ASKING");
        }
        pipeline.add_command(command);
        batches.push((is_redirected, reader));
    }

    fn outcome(&mut self, reply: Option<Value>, reader: &Reader) -> Outcome {
        let outcome = match (reply, reader) {
            (Some(Value::ServerError(error)), _) => return self.outcome_of_error(error),
            (Some(Value::BulkString(bytes)), Reader::Batch(reader)) => {
                reader.read(&bytes).map(Outcome::Ran)
            }
            (Some(reply), Reader::Query(query)) => query::read(query, reply).map(Outcome::Answered),
            _ => None,
        };
        let foreign =
            || Outcome::Unknown(Error::new("Redis gave a reply that is not our script's"));
        outcome.unwrap_or_else(foreign)
    }

    fn outcome_of_error(&mut self, error: ServerError) -> Outcome {
        let details = error.details().unwrap_or_default();
        let cluster = self.cluster.as_ref().and_then(Weak::upgrade);
        if let Some((redirection, cluster)) = Redirection::read(&error, &self.address).zip(cluster)
        {
            return match cluster.follow(&redirection, &self.address) {
                Some(to) => Outcome::Moved { to, is_temporary: redirection.is_temporary },
                None => Outcome::RetryLater,
            };
        }
        match error.code() {
            "NOSCRIPT" => {}
            // The script's keys are on both sides of a slot that is being moved.
            "TRYAGAIN" => return Outcome::RetryLater,
            "NOTIME" => self.sends_time = true,
            // The script's answer to window edges that do not include its own date, in microseconds.
            "WRONGDATE" => {
                let date = details.split(' ').next().and_then(|text| text.parse::<u64>().ok());
                let (date, ours) = (date.unwrap_or(0), self.config.settings.clock.calendar_now());
                self.date_offset = date.saturating_mul(1_000).wrapping_sub(ours);
            }
            // Proxies word this in their own ways, under the code `ERR`.
            code if code == "CROSSSLOT"
                || ["same slot", "Cross-slot"].iter().any(|words| details.contains(words)) =>
            {
                self.context.has_one_key_per_batch.store(true, Relaxed);
            }
            _ => return Outcome::Refused(explain(error.into())),
        }
        Outcome::Retry
    }
}

fn next_login(config: &Config) -> Option<BoxFuture<(String, String)>> {
    let (credentials, interval) = (config.access.credentials.clone()?, config.login_interval);
    Some(Box::pin(async move {
        loop {
            tokio::time::sleep(interval).await;
            match tokio::time::timeout(interval, credentials()).await {
                Ok(Ok(login)) => return login,
                Ok(Err(error)) => tracing::warn!(%error, "cannot log in to Redis again"),
                Err(_) => tracing::warn!("cannot log in to Redis again: `credentials` hangs"),
            }
        }
    }))
}

impl Connection for RedisConnection {
    fn add(&mut self, batch: &BatchCommands<'_>) {
        let mut arguments = Arguments::of(batch, &|| self.date());
        let time = self.choose_clock(&mut arguments.parts);
        #[cfg(test)]
        if self.config.skips_fast_path {
            arguments.parts.remove(Part::FastPath);
        }
        let by_hash = self.note_loaded(arguments.parts) && !batch.is_retry;
        let command = arguments.into_command(batch, &self.config.settings.prefix, by_hash, time);
        self.push(command, batch.is_redirected, Reader::Batch(ReplyReader::new(batch)));
    }

    fn add_query(&mut self, query: &Arc<Query>, is_retry: bool, is_redirected: bool) {
        let mut parts = Parts::default();
        parts.add(Part::Query);
        let time = self.choose_clock(&mut parts);
        let (verb, script) = parts.script().call(self.note_loaded(parts) && !is_retry);
        let mut command = redis::cmd(verb);
        query::write(query, command.arg(script));
        command.arg(time.map(|time| time / 1_000));
        self.push(command, is_redirected, Reader::Query(Arc::clone(query)));
    }

    fn send(&mut self) {
        let empty = (Pipeline::with_capacity(1), SentBatches::new());
        let (mut pipeline, batches) = std::mem::replace(&mut self.next, empty);
        if batches.is_empty() {
            pipeline.cmd("PING");
        }
        self.socket.send(pipeline);
        self.in_flight.push_back(Sent::Batches(batches));
    }

    fn poll_outcomes(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Outcome>, Error>> {
        self.log_in_when_due(cx);
        loop {
            let mut replies = ready!(self.socket.poll_replies(cx))?.into_iter();
            let refusal = |reply| match reply {
                Some(Value::ServerError(error)) => Some(explain(error.into())),
                _ => None,
            };
            let Some(Sent::Batches(batches)) = self.in_flight.pop_front() else {
                if let Some(error) = refusal(replies.next()) {
                    tracing::warn!(%error, "cannot log in to Redis again");
                }
                continue;
            };
            if batches.is_empty() {
                return Poll::Ready(Ok(Vec::from_iter(
                    refusal(replies.next()).map(Outcome::Refused),
                )));
            }
            let outcome = |(is_asking, reader): (bool, Reader)| {
                let refused_asking = if is_asking { refusal(replies.next()) } else { None };
                // Without `ASKING` the node sends the batch back, and the refusal is the true cause.
                match (refused_asking, replies.next()) {
                    (Some(error), Some(Value::ServerError(_))) => Outcome::Refused(error),
                    (_, reply) => self.outcome(reply, &reader),
                }
            };
            return Poll::Ready(Ok(batches.into_iter().map(outcome).collect()));
        }
    }

    fn poll_superseded(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.superseded.as_mut().poll(cx)
    }
}
