//! The job queue: a bounded channel, or a Redis stream. A job is the time it was accepted.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use tokio::sync::{Mutex, mpsc};

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Stands for the point where a broker falls over.
const CAPACITY: usize = 100_000;

#[derive(Clone)]
pub enum Queue {
    Channel(mpsc::Sender<u64>, Arc<Mutex<mpsc::Receiver<u64>>>),
    Stream(MultiplexedConnection, String),
}

/// A stream's entry stays until it is finished.
pub struct Job {
    pub accepted_ms: u64,
    entry: Option<String>,
}

type Entries = Option<Vec<(String, Vec<(String, (String, u64))>)>>;

impl Queue {
    pub async fn open(redis: Option<&str>) -> Result<Self, Failure> {
        let Some(url) = redis else {
            let (sender, receiver) = mpsc::channel(CAPACITY);
            return Ok(Self::Channel(sender, Arc::new(Mutex::new(receiver))));
        };
        let mut connection = redis::Client::open(url)?.get_multiplexed_async_connection().await?;
        let stream = format!("sluice-example:jobs:{:x}", fastrand::u64(..));
        redis::cmd("XGROUP")
            .arg(&["CREATE", &stream, "workers", "$", "MKSTREAM"])
            .exec_async(&mut connection)
            .await?;
        Ok(Self::Stream(connection, stream))
    }

    pub async fn push(&self, accepted_ms: u64) -> Result<(), Failure> {
        match self {
            Self::Channel(sender, _) => sender.try_send(accepted_ms)?,
            Self::Stream(connection, stream) => {
                redis::cmd("XADD")
                    .arg(&[stream, "*", "accepted"])
                    .arg(accepted_ms)
                    .exec_async(&mut connection.clone())
                    .await?
            }
        }
        Ok(())
    }

    pub async fn pop(&self) -> Result<Option<Job>, Failure> {
        Ok(match self {
            Self::Channel(_, receiver) => receiver
                .lock()
                .await
                .try_recv()
                .ok()
                .map(|accepted_ms| Job { accepted_ms, entry: None }),
            Self::Stream(connection, stream) => {
                let read = ["GROUP", "workers", "worker", "COUNT", "1", "STREAMS", stream, ">"];
                let streams: Entries = redis::cmd("XREADGROUP")
                    .arg(&read)
                    .query_async(&mut connection.clone())
                    .await?;
                let entry = streams.into_iter().flatten().flat_map(|(_, entries)| entries).next();
                entry.map(|(id, (_, accepted_ms))| Job { accepted_ms, entry: Some(id) })
            }
        })
    }

    pub async fn finish(&self, job: Job) -> Result<(), Failure> {
        if let (Self::Stream(connection, stream), Some(id)) = (self, &job.entry) {
            redis::pipe()
                .cmd("XACK")
                .arg(&[stream, "workers", id])
                .cmd("XDEL")
                .arg(&[stream, id])
                .exec_async(&mut connection.clone())
                .await?;
        }
        Ok(())
    }

    pub async fn depth(&self) -> Result<usize, Failure> {
        Ok(match self {
            Self::Channel(sender, _) => CAPACITY - sender.capacity(),
            Self::Stream(connection, stream) => {
                redis::cmd("XLEN").arg(stream).query_async(&mut connection.clone()).await?
            }
        })
    }

    pub async fn remove(&self) -> Result<(), Failure> {
        if let Self::Stream(connection, stream) = self {
            redis::cmd("DEL").arg(stream).exec_async(&mut connection.clone()).await?;
        }
        Ok(())
    }
}
