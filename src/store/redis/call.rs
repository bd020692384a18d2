//! One operation on its way to Redis, and what comes back.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::rule::RedisRule;
use super::wire::{Code, Record, Verdict, micros};
use crate::algorithm::checked::CheckedLimit;
use crate::algorithm::interface::Level;
use crate::error::Error;
use crate::reason::Reason;
use crate::store::check::{Check, Decision, Ending, Receipt, Source, Status, Until};
use crate::time::{Nanos, UNKNOWN_WAIT};

/// One request at one of a rule's Redis keys.
pub(super) struct Target {
    pub rule: Arc<RedisRule>,
    pub check: Check,
    pub shard: u8,
    /// Its number as a waiter or a lease's holder, if it can be either.
    pub id: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Take,
    Peek,
    GiveBack(Receipt),
    Settle(Receipt, u64),
    Reset,
    Renew,
}

pub(super) type Statuses = Arc<[Status]>;

pub(super) struct Call {
    pub operation: Operation,
    pub row: SmallVec<[Target; 1]>,
    pub reply: Option<oneshot::Sender<Reply>>,
    /// Filled in here, and the whole call goes back, so that nothing large is copied.
    pub answers: SmallVec<[Decision; 1]>,
    pub made_at: Nanos,
    pub redirects: u8,
    /// Its slot is being moved, and the new owner wants to be told that we know.
    pub is_asking: bool,
}

pub(crate) enum Reply {
    /// For each gate up to the first that holds the request.
    Answers(Granted),
    /// For every gate, after a look or a refusal.
    Statuses(Statuses),
    Unreachable(Error),
}

/// Goes back by itself if the request has gone before it arrives.
pub(crate) struct Granted(Box<Call>);

impl Granted {
    /// Hands over the answers, first gate first.
    #[inline]
    pub(crate) fn accept(mut self, mut accept: impl FnMut(Decision)) {
        self.0.answers.reverse();
        while let Some(answer) = self.0.answers.pop() {
            accept(answer);
        }
    }
}

impl Drop for Granted {
    fn drop(&mut self) {
        for (target, answer) in self.0.row.iter().zip(&self.0.answers).rev() {
            if let Decision::Pass(receipt, _) | Decision::Wait(receipt, ..) = answer {
                target.rule.end(&target.check, *receipt, Ending::Refund);
            }
        }
    }
}

impl Target {
    pub(super) fn algorithm(&self) -> CheckedLimit {
        self.rule.numbers_of_shard(self.check.plan, self.shard)
    }

    fn status(&self, record: &Record) -> Status {
        let wait =
            if self.rule.is_leased() && record.wait > 0 { UNKNOWN_WAIT } else { record.wait };
        Status {
            refusal: (record.verdict == Verdict::Refused).then_some(Reason::OverLimit),
            wait,
            level: record.level,
        }
    }

    /// `behind` is how many equal requests passed after this one in the same update.
    fn answer(&self, record: &Record, behind: usize) -> Decision {
        let is_held = record.verdict == Verdict::Held;
        let ahead = if is_held { 0 } else { record.extra };
        let remaining = record
            .level
            .remaining
            .saturating_add(ahead)
            .saturating_add(self.check.cost.saturating_mul(behind as u64));
        let level = Level {
            remaining: remaining.saturating_mul(self.rule.settings.shards.into()),
            ..record.level
        };
        let source =
            Source::Redis { shard: self.shard.into(), previous_turn: record.extra - ahead };
        let receipt = Receipt { booking: record.booking, id: self.id, source };
        let local = &self.rule.local;
        if self.rule.is_leased() {
            let (grant, signal) = is_held.then(oneshot::channel).unzip();
            local.hold_lease(self, grant);
            return match signal {
                Some(signal) => Decision::Wait(
                    receipt,
                    Level::default(),
                    Until::Granted { signal, ask_again: None },
                ),
                None => Decision::Pass(receipt, level),
            };
        }
        if is_held {
            local.join_queue(self, record.wait);
            return Decision::Wait(receipt, level, Until::Turn(record.wait));
        }
        if ahead > 0 && behind == 0 {
            local.keep_ahead(self, ahead, record.level.remaining);
        }
        Decision::Pass(receipt, level)
    }
}

impl Call {
    /// Its row is filled in afterwards, where it will stay.
    #[inline]
    pub(super) fn new(operation: Operation, made_at: Nanos) -> Box<Self> {
        let (row, answers) = Default::default();
        Box::new(Self {
            operation,
            row,
            reply: None,
            answers,
            made_at,
            redirects: 0,
            is_asking: false,
        })
    }

    pub(super) fn code(&self) -> Code {
        match self.operation {
            Operation::Take => Code::Take,
            Operation::Peek => Code::Peek,
            Operation::GiveBack(_) => Code::GiveBack,
            Operation::Settle(..) => Code::Settle,
            Operation::Reset => Code::Reset,
            Operation::Renew => Code::Renew,
        }
    }

    /// Read as the batch leaves, when this process's waiters and prefetched tokens are known.
    pub(super) fn arguments(&self, target: &Target) -> [u64; 3] {
        let Target { rule, check, id, .. } = target;
        match self.operation {
            Operation::Take | Operation::Peek => {
                let (room, ahead) = rule.local.room_and_shortfall(target);
                [micros(check.max_wait), room, if rule.is_leased() { *id } else { ahead }]
            }
            Operation::GiveBack(Receipt {
                booking,
                source: Source::Redis { previous_turn, .. },
                ..
            }) if !rule.is_leased() => [booking.turn, booking.epoch, previous_turn],
            Operation::Settle(Receipt { booking, .. }, actual) => {
                [booking.turn, booking.epoch, actual]
            }
            Operation::GiveBack(_) | Operation::Reset | Operation::Renew => [0, 0, *id],
        }
    }

    /// Whether the script may treat both as one request made twice.
    pub(super) fn merges_with(&self, other: &Self) -> bool {
        let same = |(a, b): (&Target, &Target)| {
            Arc::ptr_eq(&a.rule, &b.rule)
                && !a.rule.is_leased()
                && (a.shard, &a.check) == (b.shard, &b.check)
        };
        matches!(
            (self.operation, other.operation),
            (Operation::Take, Operation::Take) | (Operation::Peek, Operation::Peek)
        ) && self.row.len() == other.row.len()
            && self.row.iter().zip(&other.row).all(same)
    }

    pub(super) fn statuses(&self, records: &[Record]) -> Statuses {
        self.row.iter().zip(records).map(|(target, record)| target.status(record)).collect()
    }

    pub(super) fn grant(mut self: Box<Self>, records: &[Record], behind: usize, out: &mut Outbox) {
        let Self { row, answers, reply, .. } = &mut *self;
        for (target, record) in row.iter().zip(records) {
            answers.push(target.answer(record, behind));
        }
        out.post(reply.take(), Reply::Answers(Granted(self)));
    }

    pub(super) fn fail(self, error: &Error) {
        if let Operation::Renew = self.operation {
            self.renewed(Verdict::Refused);
        }
        if let Some(caller) = self.reply {
            let _ = caller.send(Reply::Unreachable(error.clone()));
        }
    }

    pub(super) fn renewed(&self, verdict: Verdict) {
        self.row.iter().for_each(|target| target.rule.local.renewed(target, verdict));
    }
}

/// Replies that their callers have yet to be told.
#[derive(Default)]
pub(super) struct Outbox(Vec<(oneshot::Sender<Reply>, Reply)>);

impl Outbox {
    #[inline]
    pub(super) fn post(&mut self, caller: Option<oneshot::Sender<Reply>>, reply: Reply) {
        if let Some(caller) = caller {
            self.0.push((caller, reply));
        }
    }

    pub(super) fn send(&mut self) {
        self.0.drain(..).for_each(|(caller, reply)| drop(caller.send(reply)));
    }
}
