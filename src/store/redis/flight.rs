//! The batches that go to a server in one write, and what becomes of them.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use redis::{Pipeline, ServerError, Value};
use smallvec::SmallVec;

use super::batch::Batch;
use super::call::{Call, Calls, Reply};
use super::context::StoreContext;
use super::delivery::deliver;
use super::transport::cluster::Redirection;
use super::transport::connection::explain;
use super::transport::url::Address;
use crate::error::Error;
use crate::time::Nanos;

const MAX_BOUNCES: u8 = 4;

/// What a node needs of the cluster that it is part of.
pub(super) trait Router: Send + Sync {
    fn redirect(&self, redirection: &Redirection, call: Box<Call>);

    /// Finds out in the background who has which slots now.
    fn refresh(&self);
}

/// With no batches it is a `PING`.
pub(super) struct Flight {
    batches: SmallVec<[Batch; 1]>,
    pub sent_at: Nanos,
    /// What it costs Redis, in decisions.
    pub work: usize,
}

/// What is left to do after a flight's replies.
#[derive(Default)]
pub(super) struct Landing {
    /// To be sent next.
    pub follow_ups: Calls,
    /// Debts that the server refused, to be sent over the next connection.
    pub refused_debts: Calls,
    pub failure: Option<Error>,
}

impl Flight {
    pub(super) fn ping(context: &StoreContext) -> (Self, Pipeline) {
        let mut pipeline = Pipeline::with_capacity(1);
        pipeline.cmd("PING");
        (Self { batches: SmallVec::new(), sent_at: context.clock.now(), work: 0 }, pipeline)
    }

    /// `loaded` is as for [`Batch::new`].
    pub(super) fn new(
        calls: Calls,
        work: usize,
        context: &StoreContext,
        loaded: &mut u128,
    ) -> (Self, Pipeline) {
        let (mut batches, mut pipeline) = (SmallVec::new(), Pipeline::with_capacity(1));
        let mut add = |calls: Calls| {
            if calls.iter().any(|call| call.is_asking) {
                pipeline.cmd("ASKING");
            }
            let (batch, command) = Batch::new(calls, context, loaded);
            pipeline.add_command(command);
            batches.push(batch);
        };
        if context.has_one_key_per_script.load(Relaxed) {
            split_by_key(calls).into_iter().for_each(add);
        } else {
            add(calls);
        }
        (Self { batches, sent_at: context.clock.now(), work }, pipeline)
    }

    pub(super) fn is_ping(&self) -> bool {
        self.batches.is_empty()
    }

    /// `router` is present in a cluster, and `from` is the node that has replied.
    pub(super) fn land(
        self,
        replies: Vec<Value>,
        context: &StoreContext,
        from: &Address,
        router: Option<&Weak<dyn Router>>,
    ) -> Landing {
        let mut landing = Landing::default();
        let mut replies = replies.into_iter().filter(|reply| *reply != Value::Okay);
        for batch in self.batches {
            match replies.next() {
                Some(Value::BulkString(reply)) => deliver(batch, &reply, &mut landing.follow_ups),
                Some(Value::ServerError(error)) => {
                    let redirection =
                        Redirection::read(&error, from).zip(router.and_then(Weak::upgrade));
                    for mut call in batch.into_calls() {
                        call.row.iter_mut().for_each(|target| target.in_flight = None);
                        call.bounces = call.bounces.saturating_add(1);
                        match &redirection {
                            Some((redirection, router)) if call.bounces <= MAX_BOUNCES => {
                                router.redirect(redirection, call)
                            }
                            _ => landing.bounce(call, &error, context),
                        }
                    }
                }
                _ => {
                    let error = landing
                        .failure
                        .insert(Error::new("Redis gave a reply that is not our script's"));
                    batch
                        .into_calls()
                        .for_each(|call| call.lose(error, &mut landing.refused_debts));
                }
            }
        }
        if let Some(Value::ServerError(error)) = replies.next() {
            landing.failure = Some(explain(error.into()));
        }
        landing
    }

    /// Lets its callers go on without Redis. The replies are still read if they come.
    pub(super) fn time_out(&mut self, error: &Error) {
        let calls = self.batches.iter_mut().flat_map(|batch| batch.groups.iter_mut().flatten());
        calls.for_each(|call| call.fail(Reply::Unreachable(error.clone())));
    }

    /// Its connection is lost. Adds the calls that put right what it may have done.
    pub(super) fn lose(self, error: &Error, calls: &mut Calls) {
        self.batches
            .into_iter()
            .flat_map(Batch::into_calls)
            .for_each(|call| call.lose(error, calls));
    }
}

impl Landing {
    /// For a call that the server has not run.
    fn bounce(&mut self, mut call: Box<Call>, error: &ServerError, context: &StoreContext) {
        let is_across_slots = error.code() == "CROSSSLOT";
        if is_across_slots {
            context.has_one_key_per_script.store(true, Relaxed);
        }
        // The script's answer to window edges that do not include its own date, in microseconds.
        let date = error.details().filter(|_| error.code() == "WRONGDATE");
        let date = date.and_then(|text| text.split(' ').next()?.parse::<u64>().ok());
        if let Some(date) = date {
            context.set_server_date(date.saturating_mul(1_000));
        }
        if (is_across_slots || date.is_some() || error.code() == "NOSCRIPT")
            && call.bounces <= MAX_BOUNCES
        {
            return self.follow_ups.push(call);
        }
        let failure = self.failure.get_or_insert_with(|| match error.code() {
            "MOVED" | "ASK" if call.bounces > MAX_BOUNCES => {
                Error::new("the cluster's nodes disagree on who has a slot")
            }
            _ => explain(error.clone().into()),
        });
        if call.debt.is_some() {
            call.bounces = 0;
            self.refused_debts.push(call);
        } else {
            call.fail(Reply::Unreachable(failure.clone()));
        }
    }
}

/// A script of one key can follow a slot that is being moved, where one of several cannot.
fn split_by_key(calls: Calls) -> Vec<Calls> {
    let mut indices = HashMap::default();
    let index_of = |call| {
        let next = indices.len();
        *indices.entry(Call::first_key_name(call)).or_insert(next)
    };
    let batch_of_call: Vec<usize> = calls.iter().map(Box::as_ref).map(index_of).collect();
    let mut batches: Vec<Calls> = indices.into_values().map(|_| Calls::new()).collect();
    for (mut call, batch) in calls.into_iter().zip(batch_of_call) {
        if call.row.len() > 1 {
            call.fail(Reply::RowTooLong);
        } else {
            batches[batch].push(call);
        }
    }
    batches.retain(|calls| !calls.is_empty());
    batches
}
