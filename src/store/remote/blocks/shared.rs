//! A shared store's bans and labels, as the engine sees them.

use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, oneshot};

use super::client::Client;
use super::edit::Lift;
use super::labels::LabelScan;
use crate::config::{KeyId, RuleName};
use crate::error::Error;
use crate::store::blocks::registry::Registry;
use crate::store::remote::pending::PendingWrite;
use crate::sync::lock;

pub(crate) struct SharedBlocks {
    pub registry: Arc<Registry>,
    pub(super) client: Arc<Client>,
    /// What the task's next round is to do. A request is carried out even if its caller leaves.
    pub(super) requests: Mutex<Vec<Request>>,
    pub(super) has_work: Notify,
}

pub(super) struct Request {
    pub task: Task,
    /// With the keys of the bans that a lift has found.
    pub reply: oneshot::Sender<Result<Vec<KeyId>, Error>>,
}

impl Request {
    pub(super) fn lift(&self) -> Option<&Lift> {
        if let Task::Lift(lift) = &self.task { Some(lift) } else { None }
    }
}

pub(super) enum Task {
    Refresh,
    Lift(Lift),
    /// The bans themselves are among their rules' own, where they stay through an outage.
    WriteBans(PendingWrite),
}

impl SharedBlocks {
    pub(in crate::store::remote) fn new(client: Client) -> Arc<Self> {
        let registry = Registry::new(client.context().settings.clock.clone(), true);
        let (client, requests, has_work) = (Arc::new(client), Mutex::default(), Notify::new());
        Arc::new(Self { registry, client, requests, has_work })
    }

    /// Reads the bans that other instances have set or lifted.
    pub(crate) async fn refresh(&self) -> Result<(), Error> {
        self.ask(Task::Refresh).await.map(drop)
    }

    /// Writes this process's own bans. Those that the store has no room for are dropped.
    pub(crate) async fn write_bans(&self) -> Result<(), Error> {
        let (settings, pending) = (&self.client.context().settings, &self.client.context().pending);
        let written = self.ask(Task::WriteBans(pending.begin())).await.map(drop);
        written.map_err(|error| match settings.is_instance {
            true => Error::new(format!(
                "{error}. Only this instance has the ban, until it can write it"
            )),
            false => error,
        })
    }

    /// Returns all keys of the bans that it has found, which may be more than `keys`.
    pub(crate) async fn lift(&self, rule: RuleName, keys: &[KeyId]) -> Result<Vec<KeyId>, Error> {
        self.ask(Task::Lift(Lift { rule, keys: keys.to_vec() })).await
    }

    /// Has the task write the labels that are marked as unwritten.
    pub(crate) fn write_labels(&self) {
        self.has_work.notify_one();
    }

    pub(crate) fn scan_labels(&self, rule: &str) -> LabelScan<'_> {
        LabelScan::new(&self.client, rule)
    }

    async fn ask(&self, task: Task) -> Result<Vec<KeyId>, Error> {
        let (reply, answer) = oneshot::channel();
        lock(&self.requests).push(Request { task, reply });
        self.has_work.notify_one();
        answer.await.unwrap_or_else(|_| Err(Error::new("the task that keeps the bans has ended")))
    }
}
