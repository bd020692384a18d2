//! One connection, with any number of pipelines in flight and their replies in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, Pipeline, RedisConnectionInfo,
    RedisError, RedisResult, Value,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::unconstrained;

use crate::error::Error;
use crate::store::remote::backend::BoxFuture;

/// It must have fewer pipelines in flight than the `redis` crate's channel holds, which is 50, so that
/// sending never has to wait.
pub(crate) struct Socket {
    commands: MultiplexedConnection,
    /// Reads and writes the socket, and ends when that closes. Its owner polls it, and so knows of
    /// a close before it sends anything more.
    io: Option<BoxFuture<()>>,
    replies: VecDeque<BoxFuture<RedisResult<Vec<Value>>>>,
}

impl Socket {
    pub(super) async fn log_in(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: RedisConnectionInfo,
    ) -> Result<Self, Error> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let login = login.set_skip_set_lib_name();
        let (commands, io) = MultiplexedConnection::new_with_config(&login, stream, config)
            .await
            .map_err(explain)?;
        Ok(Self { commands, io: Some(Box::pin(io)), replies: VecDeque::new() })
    }

    /// It is written at the next [`poll_replies`](Self::poll_replies).
    pub(crate) fn send(&mut self, pipeline: Pipeline) {
        let mut commands = self.commands.clone();
        let mut replies: BoxFuture<_> = Box::pin(unconstrained(async move {
            commands.send_packed_commands(&pipeline, 0, pipeline.len()).await
        }));
        // The first poll puts it in the channel, which fixes its place in the order.
        if let Poll::Ready(result) = replies.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            replies = Box::pin(std::future::ready(result));
        }
        self.replies.push_back(replies);
    }

    /// The replies to the oldest pipeline. An error means that the connection is lost, which is
    /// reported with nothing in flight too.
    pub(crate) fn poll_replies(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Value>, Error>> {
        if self.io.as_mut().is_some_and(|io| io.as_mut().poll(cx).is_ready()) {
            self.io = None;
        }
        let Some(oldest) = self.replies.front_mut() else {
            return match self.io {
                Some(_) => Poll::Pending,
                None => Poll::Ready(Err(Error::new("Redis closed the connection"))),
            };
        };
        // Only the socket's future completes a reply, and that wakes the caller already.
        let replies = ready!(oldest.as_mut().poll(&mut Context::from_waker(Waker::noop())));
        self.replies.pop_front();
        Poll::Ready(replies.map_err(explain))
    }

    /// For a connection with nothing in flight.
    pub(crate) async fn query<T: FromRedisValue>(&mut self, command: Cmd) -> Result<T, Error> {
        redis::from_redis_value(self.exchange(command).await?.extract_error().map_err(explain)?)
            .map_err(|error| explain(error.into()))
    }

    /// Like [`query`](Self::query), but an error from the server is a value.
    pub(super) async fn exchange(&mut self, command: Cmd) -> Result<Value, Error> {
        let mut pipeline = Pipeline::new();
        pipeline.add_command(command);
        self.send(pipeline);
        Ok(poll_fn(|cx| self.poll_replies(cx)).await?.pop().unwrap_or(Value::Nil))
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let late = |_| Error::new(format!("Redis gave no answer within {limit:?}"));
    tokio::time::timeout(limit, step).await.map_err(late)?
}

pub(super) fn password_wanted() -> Error {
    Error::new("Redis wants a password, and the URL has none")
}

pub(crate) fn explain(error: RedisError) -> Error {
    match error.code() {
        Some("NOAUTH") => password_wanted(),
        Some("MOVED") => {
            Error::new("this server is part of a cluster: begin the URL with redis+cluster://")
        }
        code if code == Some("WRONGPASS") || error.kind() == ErrorKind::AuthenticationFailed => {
            Error::new("Redis refused the user name or password")
        }
        _ => Error::new(format!("Redis: {error}")),
    }
}
