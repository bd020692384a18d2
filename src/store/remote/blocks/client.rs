//! Sending queries through the store's own queue, so that they share its connection, deadline and outages.

use std::sync::{Arc, Weak};

use tokio::sync::oneshot;

use crate::config::{CheckedRule, KeyId};
use crate::error::Error;
use crate::store::check::Check;
use crate::store::remote::backend::Backend;
use crate::store::remote::call::{Call, Operation, Reply, Target};
use crate::store::remote::context::StoreContext;
use crate::store::remote::keyspace::Keyspace;
use crate::store::remote::query::{Answer, Name, Query, Write};
use crate::time::Nanos;

pub(in crate::store::remote) struct Client {
    backend: Weak<dyn Backend>,
    /// A call is routed by its keyspace's stem. This one's is what all names here begin with.
    keyspace: Arc<Keyspace>,
}

impl Client {
    /// Nothing is counted under `rule`, so any will do.
    pub(in crate::store::remote) fn new(
        context: &Arc<StoreContext>,
        backend: &Arc<dyn Backend>,
        rule: &Arc<CheckedRule>,
    ) -> Self {
        let stem = format!("{}{{blocks}}", context.settings.prefix);
        let keyspace = Arc::new(Keyspace::new(Arc::clone(context), rule, &stem, None));
        Self { backend: Arc::downgrade(backend), keyspace }
    }

    pub(super) fn context(&self) -> &StoreContext {
        &self.keyspace.context
    }

    pub(super) fn is_store_gone(&self) -> bool {
        self.backend.strong_count() == 0
    }

    pub(super) fn stem(&self, rest: &str) -> Arc<str> {
        format!("{}:{rest}", self.keyspace.stem).into()
    }

    /// See [`Query::Exchange`] and [`Answer::Values`].
    pub(super) async fn exchange(
        &self,
        reads: Vec<Name>,
        expected: Vec<u8>,
        writes: Vec<Write>,
    ) -> Result<(Nanos, Vec<Vec<u8>>), Error> {
        let count = reads.len();
        match self.ask(Query::Exchange { reads, expected, writes }).await? {
            Answer::Values { date, values } if values.len() == count => Ok((date, values)),
            _ => Err(self.wrong_answer()),
        }
    }

    /// See [`Query::Scan`] and [`Answer::Keys`].
    pub(super) async fn scan(
        &self,
        stem: &Arc<str>,
        cursor: Option<Vec<u8>>,
    ) -> Result<(Vec<KeyId>, Option<Vec<u8>>), Error> {
        match self.ask(Query::Scan { stem: Arc::clone(stem), cursor }).await? {
            Answer::Keys { digests, cursor } => Ok((digests, cursor)),
            Answer::Denied(error) => Err(error),
            Answer::Values { .. } => Err(self.wrong_answer()),
        }
    }

    async fn ask(&self, query: Query) -> Result<Answer, Error> {
        let target = Target::new(&self.keyspace, &Check::plain(&self.keyspace.rule, 0, 0), 0);
        let mut call = Call::new(Operation::Query(Arc::new(query)), target);
        let (caller, reply) = oneshot::channel();
        call.caller = Some(caller);
        let queue = self.backend.upgrade().map(|backend| backend.queue_for(&call.first_key_name()));
        queue.ok_or_else(|| Error::new("the store has been dropped"))?.push(call);
        match reply.await.unwrap_or(Reply::Overloaded).into_result(self.context().settings.name)? {
            Reply::Answer(answer) => Ok(answer),
            _ => Err(self.wrong_answer()),
        }
    }

    fn wrong_answer(&self) -> Error {
        Error::new(format!(
            "{} gave an answer that does not fit the query",
            self.context().settings.name
        ))
    }
}
