//! What is particular to SQLite: one lock for the file, and calls that block.

use std::time::Duration;

use futures_util::FutureExt;
use rusqlite::Connection;

use crate::{assert_new_keys_are_shared_exactly, limiter, passing, quota, sqlite_url, store, used};

#[tokio::test]
async fn instances_share_keys_that_have_no_row() {
    let folder = tempfile::tempdir().unwrap();
    assert_new_keys_are_shared_exactly(|| store(&sqlite_url(&folder))).await;
}

/// The runtime has one thread. If a call blocked it, nothing would free the lock.
#[tokio::test]
async fn a_locked_file_blocks_no_thread_of_the_runtime() {
    let folder = tempfile::tempdir().unwrap();
    let limiter = limiter(quota(3), store(&sqlite_url(&folder)));
    assert_eq!(passing(&limiter, "a", 1).await, 1);
    let other_process = Connection::open(folder.path().join("limits.db")).unwrap();
    other_process.execute_batch("BEGIN IMMEDIATE").unwrap();

    let mut calls = Box::pin(passing(&limiter, "a", 5));
    for _ in 0..20 {
        assert_eq!((&mut calls).now_or_never(), None);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    other_process.execute_batch("COMMIT").unwrap();
    assert_eq!(calls.await, 2);
}

#[tokio::test]
async fn it_shares_a_file_with_the_app_s_tables_and_takes_the_manual_s_migration() {
    let folder = tempfile::tempdir().unwrap();
    let app = Connection::open(folder.path().join("my app.db")).unwrap();
    let manual = include_str!("../../docs/stores.md");
    let migration = manual.split("```sql\n-- SQLite").nth(1).unwrap().split("```").next();
    app.execute_batch("CREATE TABLE users (name); INSERT INTO users VALUES ('ada')").unwrap();
    app.execute_batch(migration.unwrap()).unwrap();

    let [plain, for_sqlx] = ["//FOLDER/my app.db", "FOLDER/my%20app.db?mode=rwc"].map(|rest| {
        let url = format!("sqlite:{}", rest.replace("FOLDER", folder.path().to_str().unwrap()));
        limiter(quota(3), store(&url))
    });
    assert_eq!(passing(&plain, "a", 5).await, 3);
    assert_eq!(used(&for_sqlx, "a").await, 3);
    assert_eq!(app.query_row("SELECT name FROM users", [], |row| row.get(0)), Ok("ada".to_owned()));
}
