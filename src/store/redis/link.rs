//! The way to Redis: which server has a key, and what all calls have in common.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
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
    Sent(oneshot::Receiver<Reply>, Duration),
}

impl Pending {
    /// The lane keeps the deadline, but on a runtime that may not be running. So the caller has its own.
    pub(crate) async fn reply(self) -> Reply {
        match self {
            Self::Remembered(outlooks) => Reply::Outlooks(outlooks),
            Self::Sent(reply, deadline) => {
                match tokio::time::timeout(deadline + LANE_GOES_FIRST, reply).await {
                    Ok(Ok(reply)) => reply,
                    _ => Reply::Unreachable(Error::new(
                        "the tokio runtime that carries calls to Redis is not running",
                    )),
                }
            }
        }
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
        link.send(operation, row, Some(sender), now);
        Pending::Sent(receiver, Duration::from_nanos(link.config.deadline))
    }

    pub(super) fn send(
        self: &Arc<Self>,
        operation: Operation,
        row: Row,
        reply: Option<oneshot::Sender<Reply>>,
        now: Nanos,
    ) {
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

    /// With no runtime at all, the task is dropped.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let runtime = {
            let mut last = lock(&self.runtime);
            *last = Handle::try_current().ok().or(last.take());
            last.clone()
        };
        if let Some(runtime) = runtime {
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
