//! The batches that go to a server in one write, and what becomes of them.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::backend::{Connection, Outcome};
use super::batch::Batch;
use super::call::{Call, Calls, Operation, Reply};
use super::delivery::deliver;
use super::queue::Queue;
use crate::error::Error;
use crate::time::Nanos;

/// How often a call is sent again at once, or follows a redirection.
const MAX_RETRIES: u8 = 5;

/// With no batches it is a ping.
pub(super) struct Pipeline {
    batches: SmallVec<[Batch; 1]>,
    pub sent_at: Nanos,
    /// What it costs the server, in decisions.
    pub work: usize,
    /// False for a ping, a heartbeat or a query alone, which are left out of the timings.
    pub is_timed: bool,
}

/// The calls that are left to send after a pipeline's outcomes.
#[derive(Default)]
pub(super) struct Resend {
    pub now: Calls,
    pub later: Calls,
    /// Refunds and settlements that this server has refused, and repairs after a loss.
    pub on_next_connection: Calls,
}

impl Pipeline {
    /// Adds the calls to the `connection`'s next pipeline, which is still to be sent.
    pub(super) fn new(
        mut calls: Calls,
        work: usize,
        queue: &Queue,
        connection: &mut dyn Connection,
    ) -> Self {
        let queries: Calls = calls.extract_if(.., |call| call.is_query()).collect();
        let is_timed = calls.iter().any(|call| !matches!(call.operation, Operation::Heartbeat(_)));
        let (context, keeps_to_share) = (&queue.context, queue.may_lack_slots());
        let mut batches = SmallVec::new();
        let mut add = |calls| batches.push(Batch::new(calls, context, keeps_to_share, connection));
        if context.has_one_key_per_batch.load(Relaxed) {
            split_by_key(calls).into_iter().for_each(add);
        } else if !calls.is_empty() {
            add(calls);
        }
        batches.extend(queries.into_iter().map(|call| Batch::of_query(call, connection)));
        Self { batches, sent_at: context.now(), work, is_timed }
    }

    pub(super) fn is_ping(&self) -> bool {
        self.batches.is_empty()
    }

    /// Gives each batch its outcome. Returns the first failure among them.
    pub(super) fn finish(self, outcomes: Vec<Outcome>, resend: &mut Resend) -> Option<Error> {
        let (mut batches, mut failure) = (self.batches.into_iter(), None);
        for outcome in outcomes {
            if let Outcome::Refused(error) | Outcome::Unknown(error) = &outcome {
                failure.get_or_insert_with(|| error.clone());
            }
            let Some(batch) = batches.next() else { break };
            match outcome {
                Outcome::Ran(records) => deliver(batch, &records, &mut resend.now),
                Outcome::Answered(answer) => {
                    if let Some(caller) = batch.into_calls().find_map(|call| call.caller) {
                        _ = caller.send(Reply::Answer(answer));
                    }
                }
                Outcome::Unknown(error) => batch
                    .into_calls()
                    .for_each(|it| it.lose(&error, &mut resend.on_next_connection)),
                not_run => {
                    for call in batch.into_calls() {
                        failure = resend.add(call, &not_run).or(failure);
                    }
                }
            }
        }
        debug_assert!(batches.next().is_none(), "each batch has an outcome");
        failure
    }

    /// Lets its callers go on without the store. The outcomes are still read if they come.
    pub(super) fn time_out(&mut self, error: &Error) {
        let calls = self.batches.iter_mut().flat_map(|batch| batch.groups.iter_mut().flatten());
        calls.for_each(|call| call.time_out(Reply::Unreachable(error.clone())));
    }

    /// Its connection is lost. Adds the calls that put right what it may have done.
    pub(super) fn lose(self, error: &Error, calls: &mut Calls) {
        self.batches
            .into_iter()
            .flat_map(Batch::into_calls)
            .for_each(|call| call.lose(error, calls));
    }
}

impl Resend {
    /// For a call that the server has not run. Returns the error if it has failed for good.
    fn add(&mut self, mut call: Box<Call>, outcome: &Outcome) -> Option<Error> {
        call.targets.iter_mut().for_each(|target| target.end_flight());
        call.retries += 1;
        let error = match outcome {
            Outcome::Refused(error) | Outcome::Down(error) => error.clone(),
            Outcome::RetryLater => {
                call.retries = 0;
                self.later.push(call);
                return None;
            }
            _ if call.retries > MAX_RETRIES => {
                Error::new("the servers keep sending a call back, or disagree on who has its key")
            }
            Outcome::Moved { to, is_temporary } => {
                call.is_redirected = *is_temporary;
                to.push(call);
                return None;
            }
            _ => {
                self.now.push(call);
                return None;
            }
        };
        if call.kept_until.is_some() {
            call.retries = 0;
            self.on_next_connection.push(call);
        } else {
            call.fail(Reply::Unreachable(error.clone()));
        }
        Some(error)
    }
}

/// A batch of one key can follow that key to another server, where one of several cannot.
fn split_by_key(calls: Calls) -> Vec<Calls> {
    let mut indices = HashMap::default();
    let index_of = |call| {
        let next = indices.len();
        *indices.entry(Call::first_key_name(call)).or_insert(next)
    };
    let batch_of_call: Vec<usize> = calls.iter().map(Box::as_ref).map(index_of).collect();
    let mut batches: Vec<Calls> = indices.into_values().map(|_| Calls::new()).collect();
    for (call, batch) in calls.into_iter().zip(batch_of_call) {
        if call.targets.len() > 1 {
            call.fail(Reply::TooManyTargets);
        } else {
            batches[batch].push(call);
        }
    }
    batches.retain(|calls| !calls.is_empty());
    batches
}
