//! One operation on its way to Redis.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::key_name::KeyName;
use super::keyspace::Keyspace;
use super::ledger::Debt;
use super::local::keys::PendingTake;
use super::local::leases::LeaseRef;
use super::refusals::Statuses;
use crate::config::KeyId;
use crate::error::Error;
use crate::store::check::{Check, Decision, Ending, Receipt, Source};
use crate::time::{HOUR, Nanos};

/// The most rules in one call.
pub(crate) const MAX_ROW: usize = 7;

/// One request at one of a rule's keys in Redis.
pub(super) struct Target {
    pub keyspace: Arc<Keyspace>,
    pub check: Check,
    pub shard: u8,
    /// Its number as a waiter or a lease's holder, if it can be either. A take gets it as it is
    /// sent, so the numbers rise in the order in which Redis sees the takes.
    pub id: u64,
    /// The lease that its hold is under, if the rule settles. A take gets this too as it is sent.
    pub hold_lease: u16,
    pub in_flight: Option<PendingTake>,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Take,
    Peek,
    GiveBack(Receipt),
    /// With the true cost.
    Settle(Receipt, u64),
    Reset,
    Block(Nanos),
    /// Of a request's slots, or of its place among those who wait for them.
    Renew,
    RenewHolds,
}

pub(crate) struct Call {
    pub(super) operation: Operation,
    /// The rules that it passes, in order. Only a take or a peek has more than one.
    pub(super) row: SmallVec<[Target; 1]>,
    pub(super) caller: Option<oneshot::Sender<Reply>>,
    /// Filled in here, and the whole call goes back, so that nothing large is copied.
    pub decisions: SmallVec<[Decision; 1]>,
    /// Present if it must land though nobody waits for it, with the time when it is given up.
    pub(super) debt: Option<(Debt, Nanos)>,
    /// How long the node had listened for replies in all when this was queued. That clock stands
    /// still while nothing is in flight, or this process is paused.
    pub(super) queued_at: Nanos,
    /// How often a server has turned it down without running it.
    pub(super) bounces: u8,
    /// Its slot is being moved, and the new owner wants to be told that we know.
    pub(super) is_asking: bool,
}

/// Calls are large and move from queue to queue, so each stays in its box.
pub(super) type Calls = Vec<Box<Call>>;

pub(crate) enum Reply {
    /// With a decision for each rule, up to the first that makes the request wait.
    Decisions(Box<Call>),
    /// After a look or a refusal.
    Statuses(Statuses),
    /// After a reset, with whether it found anything, or after a block.
    Done(bool),
    /// The server takes one key at a time, and has not run the call.
    RowTooLong,
    /// Redis is answering, but our queue had no time or room for the call.
    Overloaded,
    Unreachable(Error),
}

impl Target {
    pub(super) fn new(keyspace: &Arc<Keyspace>, check: &Check, shard: u8, id: u64) -> Self {
        Self {
            keyspace: Arc::clone(keyspace),
            check: *check,
            shard,
            id,
            hold_lease: 0,
            in_flight: None,
        }
    }

    /// For the call that ends what Redis has granted.
    pub(super) fn ending(keyspace: &Arc<Keyspace>, check: &Check, receipt: Receipt) -> Self {
        let (shard, hold_lease) = match receipt.source {
            Source::Redis { shard, hold_lease, .. } => (shard, hold_lease),
            _ => (0, 0),
        };
        Self { hold_lease, ..Self::new(keyspace, check, shard, receipt.id) }
    }

    /// Whether the request can remain at the key, as a waiter or a lease's holder.
    pub(super) fn can_stay(&self) -> bool {
        self.check.max_wait > 0 || self.keyspace.is_leased
    }

    pub(super) fn key_name(&self) -> KeyName<'_> {
        let shard = (self.keyspace.rule.shards > 1).then_some(self.shard);
        KeyName { digest: self.check.key, stem: &self.keyspace.stem, shard }
    }
}

impl Call {
    #[inline]
    pub(super) fn empty(operation: Operation) -> Box<Self> {
        let (row, decisions) = Default::default();
        Box::new(Self {
            operation,
            row,
            caller: None,
            decisions,
            debt: None,
            queued_at: 0,
            bounces: 0,
            is_asking: false,
        })
    }

    pub(super) fn new(operation: Operation, target: Target) -> Box<Self> {
        let context = &target.keyspace.context;
        let kept_for = match operation {
            Operation::Settle(_, actual) if actual > target.check.cost => Some(HOUR),
            // By then a lease has run out, and a refund could be one for tokens that have grown back.
            Operation::GiveBack(_) | Operation::Settle(..) => Some(context.config.lease),
            _ => None,
        };
        let mut call = Self::empty(operation);
        call.debt = kept_for.map(|time| (context.ledger.owe(), context.clock.now() + time));
        call.row.push(target);
        call
    }

    pub(super) fn renewal(keyspace: &Arc<Keyspace>, (id, check): LeaseRef) -> Box<Self> {
        Self::new(Operation::Renew, Target::new(keyspace, &check, 0, id))
    }

    pub(super) fn renewal_of_holds(
        keyspace: &Arc<Keyspace>,
        key: KeyId,
        hold_lease: u16,
    ) -> Box<Self> {
        let check = Check::plain(&keyspace.rule, key, 0);
        Self::new(
            Operation::RenewHolds,
            Target { hold_lease, ..Target::new(keyspace, &check, 0, 0) },
        )
    }

    /// Ends a grant in this process, and returns the call that settles it in Redis.
    pub(super) fn settlement(
        keyspace: &Arc<Keyspace>,
        check: &Check,
        receipt: Receipt,
        actual: u64,
    ) -> Box<Self> {
        if !keyspace.end_hold(check, receipt, actual) {
            keyspace.fallback.follow_excess(check, actual.saturating_sub(check.cost));
        }
        Self::new(Operation::Settle(receipt, actual), Target::ending(keyspace, check, receipt))
    }

    /// Ends a grant in this process, and adds the calls that end it in Redis.
    pub(super) fn give_back(
        keyspace: &Arc<Keyspace>,
        check: &Check,
        receipt: Receipt,
        calls: &mut Calls,
    ) {
        let call = |(check, receipt): (Check, Receipt)| {
            Self::new(Operation::GiveBack(receipt), Target::ending(keyspace, &check, receipt))
        };
        keyspace.end_hold(check, receipt, 0);
        if keyspace.is_leased {
            let (was_held, next) = keyspace
                .local
                .with(check.key, |key| (key.leases.remove(receipt.id), key.leases.call_next()));
            if was_held {
                keyspace.fallback.end(check, Receipt::default(), Ending::Refund);
            }
            calls.push(call((*check, receipt)));
            calls.extend(next.map(|waiter| Self::renewal(keyspace, waiter)));
        } else {
            keyspace.refusals.forget(check.key, keyspace.context.clock.now());
            calls.extend(
                keyspace
                    .local
                    .with(check.key, |key| key.turns.leave(check, receipt))
                    .into_iter()
                    .map(call),
            );
        }
    }

    /// Gives back what was granted to a caller who has gone.
    pub(super) fn undo(&self, calls: &mut Calls) {
        for (target, decision) in self.row.iter().zip(&self.decisions).rev() {
            if let Decision::Pass(receipt, _) | Decision::Wait(receipt, ..) = decision
                && receipt.is_counted()
            {
                Self::give_back(&target.keyspace, &target.check, *receipt, calls);
            }
        }
    }

    pub(super) fn first_key_name(&self) -> KeyName<'_> {
        self.row[0].key_name()
    }

    /// Whether the script may treat both as one request made twice.
    pub(super) fn merges_with(&self, other: &Self) -> bool {
        let same = |(a, b): (&Target, &Target)| {
            (&a.check, a.shard) == (&b.check, b.shard)
                && Arc::ptr_eq(&a.keyspace, &b.keyspace)
                && !a.keyspace.is_leased
        };
        matches!(
            (self.operation, other.operation),
            (Operation::Take, Operation::Take) | (Operation::Peek, Operation::Peek)
        ) && self.row.len() == other.row.len()
            && self.row.iter().zip(&other.row).all(same)
    }

    /// Equal for calls that Redis would refuse alike.
    pub(super) fn row_hash(&self) -> u64 {
        let mut hasher = self.row[0].keyspace.context.hasher.build_hasher();
        for Target { keyspace, check, shard, .. } in &self.row {
            let plan = check.plan.numbers;
            (&keyspace.stem, keyspace.since, check.key, shard, check.cost, check.max_wait, plan)
                .hash(&mut hasher);
        }
        hasher.finish()
    }

    pub(super) fn is_wanted(&self, now: Nanos) -> bool {
        match (&self.caller, &self.debt) {
            (Some(caller), _) => !caller.is_closed(),
            (None, Some((_, given_up_at))) => now < *given_up_at,
            (None, None) => matches!(self.operation, Operation::Renew | Operation::RenewHolds),
        }
    }

    /// Tells whoever waits for it that no answer will come in time.
    pub(super) fn fail(&mut self, reply: Reply) {
        if let (Operation::Renew, [Target { keyspace, check, id, .. }]) =
            (self.operation, &self.row[..])
        {
            let (now, lease) = (keyspace.context.clock.now(), keyspace.context.config.lease);
            keyspace.local.with(check.key, |key| key.leases.not_renewed(*id, now, lease));
        }
        if let Some(caller) = self.caller.take() {
            _ = caller.send(reply);
        }
    }

    /// For a call that was sent and may or may not have run. Adds the calls that put it right. Only
    /// a release is safe to send twice.
    pub(super) fn lose(mut self: Box<Self>, error: &Error, calls: &mut Calls) {
        self.fail(Reply::Unreachable(error.clone()));
        match self.operation {
            Operation::Take => {
                for Target { keyspace, check, id, .. } in
                    self.row.iter().filter(|target| target.keyspace.is_leased)
                {
                    Self::give_back(
                        keyspace,
                        check,
                        Receipt { id: *id, ..Receipt::default() },
                        calls,
                    );
                }
            }
            Operation::GiveBack(_) if self.row[0].keyspace.is_leased => calls.push(self),
            _ => {}
        }
    }
}
