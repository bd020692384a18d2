//! One operation on its way to a shared store, and what becomes of it if no answer comes.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::command::Turn;
use super::key_name::KeyName;
use super::keyspace::Keyspace;
use super::local::slots::Report;
use super::outage::fallback;
use super::outage::owed::{Block, OwedCharge};
use super::pending::PendingWrite;
use super::query::{Answer, Query};
use super::refusals::Statuses;
use crate::error::Error;
use crate::store::check::{Check, Decision, Receipt};
use crate::time::Nanos;

/// The most rules in one call.
pub(crate) const MAX_TARGETS: usize = 7;

/// One request at one of a rule's keys.
pub(super) struct Target {
    pub keyspace: Arc<Keyspace>,
    pub check: Check,
    pub shard: u8,
    /// The lease that its hold is under, if the rule settles. A take gets it as it is sent.
    pub hold_lease: Option<u16>,
    /// Whether it is a take in flight that counts in its key's `may_join`, and in its `requested` slots.
    keeps_room: bool,
    requests_slots: bool,
}

pub(super) enum Operation {
    Take,
    Peek,
    /// With the turn that was reserved before the request's own.
    GiveBack(Receipt, Turn),
    /// With the true cost.
    Settle(Receipt, u64),
    Reset,
    Raise,
    Block(Nanos),
    Unblock,
    RenewHolds,
    /// The report is filled in as the call is sent, so one call serves all changes until then.
    ReportSlots(Box<Report>),
    OwedCharge(Box<OwedCharge>),
    OwedBlock(Block),
    /// A peek that follows what was owed. Its answer ends the key's outage.
    Refresh,
    /// With whether this instance stays, or leaves the fleet.
    Heartbeat(bool),
    /// It is a batch of its own, and its target only tells its server.
    Query(Arc<Query>),
}

pub(crate) struct Call {
    pub(super) operation: Operation,
    /// The rules that it passes, in order. Only a take or a peek has more than one.
    pub(super) targets: SmallVec<[Target; 1]>,
    pub(super) caller: Option<oneshot::Sender<Reply>>,
    /// Filled in here, and the whole call goes back, so that nothing large is copied.
    pub decisions: SmallVec<[Decision; 1]>,
    /// A refund or settlement has both. It stays queued through an outage, and is given up at that time.
    pub(super) write: Option<PendingWrite>,
    pub(super) kept_until: Option<Nanos>,
    /// How long the driver had listened for answers in all when this was queued. That clock stands
    /// still while nothing is in flight, or this process is paused.
    pub(super) queued_at: Nanos,
    /// How long it has waited for a server that asked to be tried later.
    pub(super) postponed_for: Nanos,
    /// How often a server has turned it down without running it.
    pub(super) retries: u8,
    pub(super) is_redirected: bool,
}

/// Calls are large and move from queue to queue, so each stays in its box.
pub(super) type Calls = Vec<Box<Call>>;

pub(crate) enum Reply {
    /// With a decision for each rule, up to the first that makes the request wait.
    Decisions(Box<Call>),
    /// After a peek or a refusal.
    Statuses(Statuses),
    /// After any other operation, with whether it found what it was meant for.
    Done(bool),
    Answer(Answer),
    /// The server takes one key at a time, and has not run the call.
    TooManyTargets,
    /// The server is answering, but our queue had no time or room for the call.
    Overloaded,
    Unreachable(Error),
}

impl Operation {
    /// Those that a report of slots lists.
    pub(super) fn waiters(&self) -> &[(u32, u64)] {
        if let Self::ReportSlots(report) = self { report.waiters() } else { &[] }
    }
}

impl Reply {
    /// An error if the call has not been answered by the `store`.
    pub(super) fn into_result(self, store: &str) -> Result<Self, Error> {
        match self {
            Self::Unreachable(error) => Err(error),
            Self::Overloaded => Err(Error::new(format!("too many calls are waiting for {store}"))),
            reply => Ok(reply),
        }
    }
}

impl Target {
    pub(super) fn new(keyspace: &Arc<Keyspace>, check: &Check, shard: u8) -> Self {
        let (hold_lease, keeps_room, requests_slots) = Default::default();
        let keyspace = Arc::clone(keyspace);
        Self { keyspace, check: *check, shard, hold_lease, keeps_room, requests_slots }
    }

    pub(super) fn key_name(&self) -> KeyName<'_> {
        self.keyspace.key_name(self.check.key, self.shard)
    }

    /// Keeps a place in the key's queue, and the right to prefetch, until the take is answered.
    pub(super) fn keep_room(&mut self) {
        self.keeps_room = true;
        self.keyspace.local.with(self.check.key, |key| key.may_join += 1);
    }

    /// For a take or a report of slots that may or may not have run. Another report puts the count right.
    fn report_again(&self, calls: &mut Calls) {
        let Self { keyspace, check, .. } = self;
        let needs_call = keyspace.local.with(check.key, |key| {
            key.slots.note_change(check, keyspace.pending());
            key.slots.begin_report()
        });
        calls.extend(needs_call.then(|| Call::report_of_slots(keyspace, check)));
    }

    /// The take has been answered or lost.
    #[inline]
    pub(super) fn end_flight(&mut self) {
        if self.keeps_room || self.requests_slots {
            self.keyspace.local.with(self.check.key, |key| {
                key.may_join -= usize::from(self.keeps_room);
                if self.requests_slots {
                    key.slots.end_take(self.check.cost);
                }
            });
            (self.keeps_room, self.requests_slots) = (false, false);
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.end_flight();
    }
}

impl Call {
    #[inline]
    pub(super) fn empty(operation: Operation) -> Box<Self> {
        Box::new(Self {
            operation,
            targets: SmallVec::new(),
            caller: None,
            decisions: SmallVec::new(),
            write: None,
            kept_until: None,
            queued_at: 0,
            postponed_for: 0,
            retries: 0,
            is_redirected: false,
        })
    }

    pub(super) fn new(operation: Operation, target: Target) -> Box<Self> {
        let mut call = Self::empty(operation);
        call.targets.push(target);
        call
    }

    pub(super) fn report_of_slots(keyspace: &Arc<Keyspace>, check: &Check) -> Box<Self> {
        Self::new(Operation::ReportSlots(Box::default()), Target::new(keyspace, check, 0))
    }

    pub(super) fn is_query(&self) -> bool {
        matches!(self.operation, Operation::Query(_))
    }

    pub(super) fn first_key_name(&self) -> KeyName<'_> {
        self.targets[0].key_name()
    }

    /// Whether the server may treat both as one request made twice.
    pub(super) fn merges_with(&self, other: &Self) -> bool {
        let same = |(a, b): (&Target, &Target)| {
            (&a.check, a.shard) == (&b.check, b.shard) && Arc::ptr_eq(&a.keyspace, &b.keyspace)
        };
        matches!(
            (&self.operation, &other.operation),
            (Operation::Take, Operation::Take) | (Operation::Peek, Operation::Peek)
        ) && self.targets.len() == other.targets.len()
            && self.targets.iter().zip(&other.targets).all(same)
    }

    /// Equal for calls that the server would refuse alike.
    pub(super) fn hash_of_targets(&self) -> u64 {
        let mut hasher = self.targets[0].keyspace.context.hasher.build_hasher();
        for Target { keyspace, check, shard, .. } in &self.targets {
            let plan = check.plan.numbers;
            (&keyspace.stem, keyspace.since, check.key, shard, check.cost, check.max_wait, plan)
                .hash(&mut hasher);
        }
        hasher.finish()
    }

    pub(super) fn is_wanted(&self, now: Nanos) -> bool {
        self.caller.as_ref().is_none_or(|caller| !caller.is_closed())
            && self.kept_until.is_none_or(|time| now < time)
    }

    /// Is called as the call is sent, in the order in which the server will run the calls.
    pub(super) fn begin_flight(&mut self, hold_lease: u16, keeps_to_share: bool) {
        for target in &mut self.targets {
            let Target { keyspace, check, .. } = target;
            match &mut self.operation {
                Operation::Take if keyspace.has_slots => {
                    target.requests_slots = true;
                    let lapses_at = keyspace.context.now() + keyspace.lease;
                    keyspace.local.with(check.key, |key| key.slots.begin_take(check, lapses_at));
                }
                Operation::Take if keyspace.rule.has_holds => target.hold_lease = Some(hold_lease),
                Operation::ReportSlots(report) => {
                    let now = keyspace.context.now();
                    let max_held = |waiter: &Check| keyspace.max_held(waiter, keeps_to_share);
                    keyspace.local.with(check.key, |key| {
                        key.slots.fill(report, max_held, now, keyspace.lease)
                    });
                }
                _ => {}
            }
        }
    }

    /// Tells whoever waits for the call that no answer will come in time. One may still come later.
    pub(super) fn time_out(&mut self, reply: Reply) {
        let Target { keyspace, check, .. } = &self.targets[0];
        match &mut self.operation {
            Operation::ReportSlots(report) => {
                keyspace.local.with(check.key, |key| key.slots.note_missed(report, check));
                if let Reply::Unreachable(_) = reply {
                    fallback::serve_waiters(keyspace, check);
                }
                keyspace.context.needs_upkeep.notify_one();
            }
            Operation::Heartbeat(_) => keyspace.context.fleet.note_missed_heartbeat(),
            _ => {}
        }
        if let Some(caller) = self.caller.take() {
            _ = caller.send(reply);
        }
    }

    /// For a call that has not run, and is not sent again. What it carried goes back to its key.
    pub(super) fn fail(mut self: Box<Self>, reply: Reply) {
        if let (Operation::ReportSlots(report), [Target { keyspace, check, .. }]) =
            (&mut self.operation, &self.targets[..])
        {
            keyspace.local.with(check.key, |key| key.slots.take_back_change(report));
        }
        self.time_out(reply);
        let Target { keyspace, check, .. } = &self.targets[0];
        match self.operation {
            Operation::OwedCharge(charge) => {
                keyspace.with_owed(check, |key| key.put_back(*charge, keyspace.rule.limit.refills));
            }
            Operation::Refresh => keyspace.with_owed(check, |key| key.end_refresh(false)),
            _ => {}
        }
    }

    /// For a call that was sent and may or may not have run. Adds the calls that put it right. A charge
    /// or a refund is never sent twice, so it is given up.
    pub(super) fn lose(mut self: Box<Self>, error: &Error, calls: &mut Calls) {
        let reply = Reply::Unreachable(error.clone());
        if let Operation::Refresh = self.operation {
            return self.fail(reply);
        }
        if let Operation::Take | Operation::ReportSlots(_) = self.operation {
            let slots = self.targets.iter().filter(|target| target.keyspace.has_slots);
            slots.for_each(|target| target.report_again(calls));
        }
        let rate = self.targets.iter().find(|target| !target.keyspace.has_slots);
        if let (Operation::Take, Some(rate)) = (&self.operation, rate) {
            rate.keyspace.pending().give_up_take();
            if self.targets.iter().all(|it| fallback::had_room(&it.keyspace, &it.check)) {
                for Target { keyspace, check, shard, .. } in &self.targets {
                    fallback::undo_lost_take(keyspace, check, *shard);
                }
            }
        }
        self.time_out(reply);
    }
}
