//! A database of a user's own whose commits fail, or which panics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower_sluice::database::{BoxError, Database, Row};
use tower_sluice::{Limiter, OnStoreError, Reason, Store};

use crate::support::example::eventually;
use crate::{limiter, passing, quota, used};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// As on a full disk, where a small transaction still fits.
    CommitOfCountsFails,
    ReplyToCommitIsLost,
    /// The commit fails, and another instance stores the same bytes within one tick of a coarse clock.
    AnotherWritesTheSame,
    ReadPanics,
    CommitPanics,
}

/// It has one user, so it needs no locks.
#[derive(Clone, Default)]
struct Faulty {
    rows: Arc<Mutex<BTreeMap<Vec<u8>, Row>>>,
    fault: Arc<Mutex<Option<Fault>>>,
}

impl Faulty {
    fn has(&self, fault: Fault) -> bool {
        *self.fault.lock().unwrap() == Some(fault)
    }
}

impl Database for Faulty {
    type Transaction = (Vec<Row>, Vec<Vec<u8>>);

    async fn read(&self, keys: &[Vec<u8>]) -> Result<(Self::Transaction, i64, Vec<Row>), BoxError> {
        assert!(!self.has(Fault::ReadPanics), "the pool is closed");
        let rows = self.rows.lock().unwrap();
        let found = keys.iter().filter_map(|key| rows.get(key).cloned()).collect();
        if self.has(Fault::AnotherWritesTheSame) {
            return Ok((Default::default(), jiff::Timestamp::now().as_second() * 1_000_000, found));
        }
        // Never a whole millisecond, which the store would take for a coarse clock.
        Ok((Default::default(), jiff::Timestamp::now().as_microsecond() | 1, found))
    }

    async fn write(
        &self,
        transaction: &mut Self::Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        *transaction = (rows, deleted);
        Ok(())
    }

    async fn commit(&self, (written, deleted): Self::Transaction) -> Result<(), BoxError> {
        assert!(!self.has(Fault::CommitPanics), "the pool is closed");
        let has_counts = written.iter().any(|row| row.key.len() > 8);
        if has_counts && self.has(Fault::CommitOfCountsFails) {
            return Err("the disk is full".into());
        }
        let mut rows = self.rows.lock().unwrap();
        rows.extend(written.into_iter().map(|row| (row.key.clone(), row)));
        rows.retain(|key, _| !deleted.contains(key));
        if has_counts
            && (self.has(Fault::ReplyToCommitIsLost) || self.has(Fault::AnotherWritesTheSame))
        {
            Err("cut off".into())
        } else {
            Ok(())
        }
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        let rows = self.rows.lock().unwrap();
        let later = rows.values().filter(|row| *row.key > *after).take(limit as usize);
        Ok(later.map(|row| (row.key.clone(), row.expires_at)).collect())
    }
}

/// How many of 300 requests pass during the fault, with half of a quota of 1,000 left.
async fn passing_during(fault: Fault) -> (usize, Limiter) {
    let database = Faulty::default();
    let store = Store::from_database(database.clone()).deadline(Duration::from_secs(10));
    let limiter = limiter(quota(1000).on_store_error(OnStoreError::Local), store);
    limiter.try_acquire("a", 500).await.unwrap();
    *database.fault.lock().unwrap() = Some(fault);
    let mut passed = 0;
    for _ in 0..100 {
        passed += passing(&limiter, "a", 3).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    *database.fault.lock().unwrap() = None;
    eventually("the charges", async || limiter.flush().await.is_ok()).await;
    assert_eq!(limiter.snapshot().store.unwrap().given_up, 0);
    (passed, limiter)
}

#[tokio::test]
async fn a_failed_commit_or_a_panic_is_an_outage_that_loses_no_count() {
    for fault in [Fault::CommitOfCountsFails, Fault::ReadPanics, Fault::CommitPanics] {
        let (passed, limiter) = passing_during(fault).await;
        assert_eq!((passed, used(&limiter, "a").await), (100, 600));
    }
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_counts_once() {
    let (passed, limiter) = passing_during(Fault::ReplyToCommitIsLost).await;
    assert_eq!((passed, used(&limiter, "a").await), (300, 800));
}

#[tokio::test]
async fn another_instance_s_write_is_not_taken_for_a_failed_commit_s() {
    let database = Faulty::default();
    *database.fault.lock().unwrap() = Some(Fault::AnotherWritesTheSame);
    let limiter =
        limiter(quota(1), Store::from_database(database).deadline(Duration::from_secs(10)));
    assert_eq!(limiter.try_acquire("a", 1).await.unwrap_err().reason(), Reason::StoreDown);
}
