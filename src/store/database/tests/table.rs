//! The table's size: under keys that come and go, and on a full disk.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use rusqlite::Connection;

use super::eventually;
use super::sqlite::Backend;
use super::sqlite::common::{clock, rule};
use crate::database::{BoxError, Database, Row};
use crate::store::database::sqlite::Sqlite;
use crate::{Key, Limit, Limiter, OnStoreError, Rate, Reason, Rule, Store};

fn rows(backend: &Backend) -> u32 {
    backend.connect().query_row("SELECT count(*) FROM sluice_limits", [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn it_stays_flat_under_keys_that_come_and_go_and_then_empties() {
    let (backend, clock) = (Backend::start(), clock());
    let build = |rule| Limiter::builder(rule).clock(clock.clone()).store(backend.store(&clock));
    let brief = build(rule(Limit::token_bucket(Rate::per_second(1)))).build().unwrap();
    let lasting = build(rule(Limit::fixed_window(Rate::per_day(1)))).build().unwrap();
    try_join_all((0..100).map(|key| lasting.try_acquire(key, 1))).await.unwrap();
    // A row lives for 11 s, so 2,200 of these are alive at a time.
    for second in 0..150 {
        try_join_all((0..200).map(|key| brief.try_acquire((second, key), 1))).await.unwrap();
        clock.advance(Duration::from_secs(1));
        assert!(rows(&backend) < 2 * 2_300, "{} after {second} s", rows(&backend));
    }
    // With no more keys, the heartbeats alone would do the rest.
    for _ in 0..60 {
        brief.usage(()).await.unwrap();
        clock.advance(Duration::from_secs(1));
    }
    // Beside the 100, there is the format's row and perhaps the heartbeat's.
    assert!((101..=102).contains(&rows(&backend)), "{}", rows(&backend));
    let again = join_all((0..100).map(|key| lasting.try_acquire(key, 1))).await;
    assert!(again.into_iter().all(|answer| answer.unwrap_err().reason() == Reason::OverLimit));
}

#[tokio::test]
async fn it_stays_flat_under_processes_that_live_for_two_batches() {
    let (backend, clock) = (Backend::start(), clock());
    for second in 0..200 {
        let store = backend.store(&clock);
        let build = |limit| Limiter::builder(rule(limit)).clock(clock.clone()).store(store.clone());
        let lasting = build(Limit::fixed_window(Rate::per_day(1))).build().unwrap();
        try_join_all((0..10).map(|key| lasting.try_acquire((second, key), 1))).await.unwrap();
        let brief = build(Limit::token_bucket(Rate::per_second(1))).build().unwrap();
        try_join_all((0..50).map(|key| brief.try_acquire((second, key), 1))).await.unwrap();
        clock.advance(Duration::from_secs(1));
    }
    // Of the 12,000 rows, 2,550 are alive.
    assert!(rows(&backend) < 4_000, "{}", rows(&backend));
}

#[tokio::test]
async fn it_stays_flat_beside_a_stream_of_new_rules() {
    let (backend, clock) = (Backend::start(), clock());
    let store = backend.store(&clock);
    let build = |name: String| {
        let rule = Rule::new(name, Key::manual(), Limit::token_bucket(Rate::per_second(1)));
        Limiter::builder(rule).clock(clock.clone()).store(store.clone()).build().unwrap()
    };
    let busy = build("busy".to_owned());
    for step in 0..400 {
        try_join_all((0..200).map(|key| busy.try_acquire((step, key), 1))).await.unwrap();
        build(format!("new-{step}")).try_acquire("a", 1).await.unwrap();
        clock.advance(Duration::from_millis(200));
    }
    // Of the 80,400 rows, about 11,000 are alive.
    assert!(rows(&backend) < 2 * 11_000, "{}", rows(&backend));
}

/// SQLite fails at its limit of pages as it does on a full disk.
struct OnSmallDisk {
    file: Sqlite,
    pages: Arc<AtomicU32>,
}

impl Database for OnSmallDisk {
    type Transaction = <Sqlite as Database>::Transaction;

    async fn read(&self, keys: &[Vec<u8>]) -> Result<(Self::Transaction, i64, Vec<Row>), BoxError> {
        let pages = self.pages.load(SeqCst);
        let limit = move |it: &Connection| it.pragma_update(None, "max_page_count", pages);
        let (connection, ()) = self.file.with_connection(limit).await?;
        *self.file.idle.lock().unwrap() = Some(connection);
        self.file.read(keys).await
    }

    async fn write(
        &self,
        transaction: &mut Self::Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        self.file.write(transaction, rows, deleted).await
    }

    async fn commit(&self, transaction: Self::Transaction) -> Result<(), BoxError> {
        self.file.commit(transaction).await
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        self.file.list(after, limit).await
    }
}

/// Old rows can still be changed, so the store keeps coming back up and going down again.
#[tokio::test]
async fn a_full_file_is_an_outage_whose_requests_are_charged_afterwards() {
    let (folder, pages) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU32::new(4)));
    let file = Sqlite::new(folder.path().join("limits.db"));
    let store = Store::from_database(OnSmallDisk { file, pages: Arc::clone(&pages) });
    let rule = rule(Limit::token_bucket(Rate::per_day(1000))).on_store_error(OnStoreError::Local);
    let limiter = Limiter::builder(rule).store(store.deadline(Duration::from_secs(10)));
    let limiter = limiter.build().unwrap();
    for key in 0..200 {
        limiter.try_acquire(key, 1).await.unwrap();
    }
    let message = limiter.block("new", Duration::from_secs(1)).await.unwrap_err().to_string();
    assert!(message.contains("database or disk is full"), "{message}");

    pages.store(1000, SeqCst);
    eventually("the charges", async || limiter.flush().await.is_ok()).await;
    for key in 0..200 {
        assert_eq!(limiter.usage(key).await.unwrap().used(), 1, "{key}");
    }
}
