//! The way to Redis: which server has a key, and what all calls have in common.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

use super::call::{Call, Operation, Outlooks, Reply, Row};
use super::cluster::Cluster;
use super::config::{Config, Topology};
use super::lane::Lane;
use super::refusals::Refusals;
use super::wire::{SCRIPT, Script};
use crate::monitor::{Distribution, Histogram};
use crate::sync::lock;
use crate::time::Nanos;
use crate::{Clock, Error, StoreSnapshot, Timings};

pub(super) struct Link {
    pub config: Config,
    /// Always the system's: Redis runs in real time.
    pub clock: Clock,
    pub hasher: RandomState,
    pub refusals: Refusals,
    pub round_trips: Histogram,
    pub errors: AtomicU64,
    pub servers: Servers,
    next_id: AtomicU64,
    /// For permits that are dropped outside any runtime.
    runtime: Mutex<Option<Handle>>,
}

pub(super) enum Servers {
    One(Arc<Lane>),
    Cluster(Cluster),
}

/// A reply on its way.
pub(crate) enum Pending {
    Remembered(Outlooks),
    /// The lane keeps the deadline. If it runs on another runtime, which may stand still, the caller
    /// has one of its own.
    Sent(oneshot::Receiver<Reply>, Option<Duration>),
}

impl Pending {
    pub(crate) async fn reply(self) -> Reply {
        let reply = match self {
            Self::Remembered(outlooks) => return Reply::Outlooks(outlooks),
            Self::Sent(reply, None) => reply.await.ok(),
            Self::Sent(reply, Some(deadline)) => {
                Box::pin(tokio::time::timeout(deadline, reply)).await.ok().and_then(Result::ok)
            }
        };
        reply.unwrap_or_else(|| {
            Reply::Unreachable(Error::new(
                "the tokio runtime that carries calls to Redis is not running",
            ))
        })
    }
}

const LANE_GOES_FIRST: Duration = Duration::from_millis(5);

impl Link {
    pub(super) fn new(config: Config) -> Self {
        let hasher = RandomState::new();
        let clock = Clock::default();
        #[cfg(test)]
        let clock = config.test_clock.clone().map_or(clock, Clock::from);
        Self {
            servers: match config.topology {
                Topology::Cluster => Servers::Cluster(Cluster::new(&config.seeds)),
                _ => Servers::One(Lane::new(config.seeds[0].clone())),
            },
            config,
            clock,
            // Holders must differ between instances, and stay exact in a double.
            next_id: ((hasher.hash_one(0) >> 12) + 1).into(),
            hasher,
            refusals: Refusals::default(),
            round_trips: Histogram::default(),
            errors: 0.into(),
            runtime: Mutex::default(),
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.servers, Servers::Cluster(_))
    }

    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(super) fn script(&self) -> &'static Script {
        #[cfg(test)]
        if self.config.test_clock.is_some() {
            return &super::tests::SCRIPT;
        }
        &SCRIPT
    }

    /// `row` is not empty, and all its rules share one link.
    pub(super) fn ask(operation: Operation, row: Row) -> Pending {
        let link = Arc::clone(&row[0].rule.link);
        let now = link.clock.now();
        if let Operation::Take = operation
            && let Some(outlooks) = link.refusals.recall(&row, now)
        {
            return Pending::Remembered(outlooks);
        }
        let (sender, receiver) = oneshot::channel();
        let carrier = link.send(operation, row, Some(sender), now);
        // In a cluster the call may be sent on to any lane.
        let is_carried_here =
            !link.is_cluster() && carrier == Handle::try_current().ok().map(|here| here.id());
        let deadline = Duration::from_nanos(link.config.deadline) + LANE_GOES_FIRST;
        Pending::Sent(receiver, (!is_carried_here).then_some(deadline))
    }

    /// Returns the runtime that carries it.
    pub(super) fn send(
        self: &Arc<Self>,
        operation: Operation,
        row: Row,
        reply: Option<oneshot::Sender<Reply>>,
        now: Nanos,
    ) -> Option<runtime::Id> {
        let call = Box::new(Call {
            operation,
            row,
            reply,
            answers: Default::default(),
            made_at: now,
            redirects: 0,
            is_asking: false,
        });
        match &self.servers {
            Servers::One(lane) => lane.carry(self, call),
            Servers::Cluster(cluster) => cluster.lane_for(&call).carry(self, call),
        }
    }

    /// The caller's, or else the last one seen.
    pub(super) fn runtime(&self) -> Option<Handle> {
        let mut last = lock(&self.runtime);
        *last = Handle::try_current().ok().or(last.take());
        last.clone()
    }

    /// With no runtime at all, the task is dropped.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = self.runtime() {
            runtime.spawn(task);
        }
    }

    pub(super) fn snapshot(&self) -> StoreSnapshot {
        let is_down = match &self.servers {
            Servers::One(lane) => lane.is_down(),
            Servers::Cluster(cluster) => cluster.is_any_down(),
        };
        StoreSnapshot {
            is_down,
            errors: self.errors.load(Relaxed),
            round_trips: Timings(Distribution::of([&self.round_trips])),
        }
    }
}
