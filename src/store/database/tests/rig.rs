//! A database that tells a test's time, and fails when the test says so.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::database::{BoxError, Database, Row};
use crate::store::database::store::DatabaseStore;
use crate::store::remote::settings::Settings;
use crate::{Clock, ManualClock, Store};

/// Clones are the same switches.
#[derive(Clone, Default)]
pub(super) struct Link(Arc<Switches>);

#[derive(Default)]
struct Switches {
    is_down: AtomicBool,
    is_stalled: AtomicBool,
    loses_replies: AtomicBool,
    transactions: AtomicU64,
}

struct Rig<D> {
    database: D,
    clock: Option<Clock>,
    links: Vec<Link>,
}

impl Link {
    pub(super) fn set_down(&self, is_down: bool) {
        self.0.is_down.store(is_down, SeqCst);
    }

    pub(super) fn set_stalled(&self, is_stalled: bool) {
        self.0.is_stalled.store(is_stalled, SeqCst);
    }

    /// A commit takes effect, and fails only at the next `cut`.
    pub(super) fn lose_replies(&self) {
        self.0.loses_replies.store(true, SeqCst);
    }

    pub(super) fn cut(&self) {
        self.0.loses_replies.store(false, SeqCst);
    }

    pub(super) fn transactions(&self) -> u64 {
        self.0.transactions.load(SeqCst)
    }
}

/// Each of the `links` can cut it off. The deadline is one that a busy test machine does not miss.
pub(super) fn store<D: Database>(
    open: impl Fn(&Settings) -> D + Send + Sync + 'static,
    clock: Option<&ManualClock>,
    links: &[&Link],
) -> Store {
    let clock: Option<Clock> = clock.cloned().map(Into::into);
    let (own_clock, links) = (clock.clone(), Vec::from_iter(links.iter().copied().cloned()));
    let open = move |settings: &_| {
        Arc::new(Rig { database: open(settings), clock: clock.clone(), links: links.clone() })
    };
    Store::of_database(DatabaseStore::new("the database", String::new(), open))
        .with_settings(|settings| settings.clock = own_clock.unwrap_or_default())
        .deadline(Duration::from_secs(10))
}

impl<D> Rig<D> {
    /// Waits while any link has the switch on, and says whether one had.
    async fn wait_out(&self, switch: impl Fn(&Switches) -> &AtomicBool) -> bool {
        let is_on = || self.links.iter().any(|link| switch(&link.0).load(SeqCst));
        let was_on = is_on();
        while is_on() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        was_on
    }
}

impl<D: Database> Database for Rig<D> {
    type Transaction = D::Transaction;

    async fn read(&self, keys: &[Vec<u8>]) -> Result<(D::Transaction, i64, Vec<Row>), BoxError> {
        assert!(keys.is_sorted_by(|a, b| a < b) && keys.iter().all(|key| key.len() <= 40));
        self.wait_out(|switches| &switches.is_stalled).await;
        if self.links.iter().any(|link| link.0.is_down.load(SeqCst)) {
            return Err("the link is down".into());
        }
        self.links.iter().for_each(|link| _ = link.0.transactions.fetch_add(1, SeqCst));
        let (transaction, now, rows) = self.database.read(keys).await?;
        Ok((transaction, self.clock.as_ref().map_or(now, |it| (it.now() / 1_000) as i64), rows))
    }

    async fn write(
        &self,
        transaction: &mut D::Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        self.database.write(transaction, rows, deleted).await
    }

    async fn commit(&self, transaction: D::Transaction) -> Result<(), BoxError> {
        self.database.commit(transaction).await?;
        let is_lost = self.wait_out(|switches| &switches.loses_replies).await;
        if is_lost { Err("the reply is lost".into()) } else { Ok(()) }
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        self.database.list(after, limit).await
    }
}
