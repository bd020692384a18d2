//! The way to Redis: which server has a key, and what all calls have in common.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep};

use super::call::{Call, Operation, Reply};
use super::cluster::Cluster;
use super::config::{Config, Topology};
use super::lane::Lane;
use super::refusals::Refusals;
use super::wire::{SCRIPT, Script};
use crate::clock::Clock;
use crate::error::Error;
use crate::monitor::snapshot::StoreSnapshot;
use crate::monitor::timings::{Distribution, Histogram, Timings};
use crate::sync::lock;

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
pub(crate) struct Pending {
    reply: oneshot::Receiver<Reply>,
    /// The lane keeps the deadline of its next batch. A caller further back has one of its own, and so
    /// has one on another runtime than the lane's, which may stand still.
    pub(super) deadline: Option<Pin<Box<Sleep>>>,
}

impl Future for Pending {
    type Output = Reply;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reply> {
        match (Pin::new(&mut self.reply).poll(cx), &mut self.deadline) {
            (Poll::Ready(Ok(reply)), _) => return Poll::Ready(reply),
            (Poll::Ready(Err(_)), _) => {}
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(deadline)) => ready!(deadline.as_mut().poll(cx)),
        }
        let cause = "no answer in time: the queue to Redis is long, or its runtime is not running";
        Poll::Ready(Reply::Unreachable(Error::new(cause)))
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

    /// The call's row is not empty, and all its rules have this link.
    pub(super) fn ask(self: &Arc<Self>, mut call: Box<Call>) -> Pending {
        let (sender, reply) = oneshot::channel();
        if let Operation::Take = call.operation
            && let Some(statuses) = self.refusals.recall(&call.row, call.made_at)
        {
            let _ = sender.send(Reply::Statuses(statuses));
            return Pending { reply, deadline: None };
        }
        call.reply = Some(sender);
        let carrier = self.send(call);
        // In a cluster the call may be sent on to any lane.
        let needs_own_deadline =
            Handle::try_current().is_ok_and(|here| self.is_cluster() || carrier != Some(here.id()));
        let deadline = needs_own_deadline
            .then(|| Box::pin(sleep(Duration::from_nanos(self.config.deadline) + LANE_GOES_FIRST)));
        Pending { reply, deadline }
    }

    /// Returns what [`Lane::carry`] does.
    pub(super) fn send(self: &Arc<Self>, call: Box<Call>) -> Option<runtime::Id> {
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
        let down = match &self.servers {
            Servers::One(lane) => lane.is_down(),
            Servers::Cluster(cluster) => cluster.is_any_down(),
        };
        StoreSnapshot {
            down,
            errors: self.errors.load(Relaxed),
            round_trips: Timings(Distribution::of([&self.round_trips])),
        }
    }
}
