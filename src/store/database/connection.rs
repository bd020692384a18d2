//! Running one batch after another on a database.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::decide::batch::Batch;
use super::interface::Database;
use super::sweep::Sweep;
use super::transaction;
use crate::error::Error;
use crate::store::remote::backend::{BoxFuture, Connection, Outcome, Server};
use crate::store::remote::command::BatchCommands;
use crate::store::remote::query::Query;
use crate::store::remote::settings::Settings;

/// A database keeps its own connections. So to connect is only to try it.
pub(super) struct DatabaseServer<D> {
    pub database: Arc<D>,
    pub settings: Settings,
}

/// It is given one pipeline at a time, of at most one batch and then any queries.
struct DatabaseConnection<D> {
    server: Arc<DatabaseServer<D>>,
    next: Option<Batch>,
    next_queries: Vec<Arc<Query>>,
    /// `None` while a transaction has it.
    sweep: Option<Sweep>,
    running: Option<BoxFuture<(Vec<Outcome>, Sweep)>>,
}

impl<D: Database> Server for DatabaseServer<D> {
    fn connect(self: Arc<Self>) -> BoxFuture<Result<Box<dyn Connection>, Error>> {
        Box::pin(async move {
            let sweep =
                Some(Sweep::new(transaction::probe(&*self.database, &self.settings).await?));
            let (next, next_queries, running) = Default::default();
            Ok(Box::new(DatabaseConnection { server: self, next, next_queries, sweep, running })
                as _)
        })
    }

    fn note_failure(&self) {}
}

impl<D: Database> Connection for DatabaseConnection<D> {
    fn add(&mut self, batch: &BatchCommands<'_>) {
        self.next = Some(Batch::new(batch));
    }

    fn add_query(&mut self, query: &Arc<Query>, _is_retry: bool, _is_redirected: bool) {
        self.next_queries.push(Arc::clone(query));
    }

    /// A pipeline with no batch needs no round trip, since connecting has just proved the database.
    fn send(&mut self) {
        let (server, batch) = (Arc::clone(&self.server), self.next.take());
        let queries = std::mem::take(&mut self.next_queries);
        let mut sweep = self.sweep.take().expect("one pipeline is in flight at a time");
        self.running = Some(Box::pin(async move {
            let (DatabaseServer { database, settings }, mut outcomes) = (&*server, Vec::new());
            if let Some(batch) = batch {
                outcomes.push(transaction::run(&**database, settings, &batch, &mut sweep).await);
            }
            for query in queries {
                outcomes.push(match outcomes.last() {
                    Some(Outcome::Down(error)) => Outcome::Down(error.clone()),
                    _ => transaction::run_query(&**database, settings, &query, &mut sweep).await,
                });
            }
            (outcomes, sweep)
        }));
    }

    fn poll_outcomes(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Outcome>, Error>> {
        let Some(running) = &mut self.running else { return Poll::Pending };
        let (outcomes, sweep) = ready!(running.as_mut().poll(cx));
        (self.running, self.sweep) = (None, Some(sweep));
        Poll::Ready(Ok(outcomes))
    }

    fn poll_superseded(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}
