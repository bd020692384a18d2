//! What is particular to SQLite: one lock for the file, and calls that block.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use rusqlite::Connection;
use tempfile::TempDir;

use crate::support::example::eventually;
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

#[tokio::test]
async fn the_log_stays_short_under_several_busy_instances() {
    let folder = tempfile::tempdir().unwrap();
    let log = || folder.path().join("limits.db-wal").metadata().unwrap().len();
    let hammer = async |seed| {
        let limiter = limiter(quota(1000), store(&sqlite_url(&folder)));
        let (random, mut longest) = (&mut fastrand::Rng::with_seed(seed), 0);
        for _ in 0..200 {
            let calls = (0..256).map(|_| limiter.try_acquire(random.u16(..10_000), 1));
            try_join_all(calls).await.unwrap();
            longest = longest.max(log());
        }
        longest
    };
    // Each batch adds about 200 kB to the log.
    let longest = join_all((0..3).map(hammer)).await;
    assert!(longest.iter().all(|bytes| *bytes < 32 << 20), "{longest:?}");
}

#[tokio::test]
async fn after_the_file_is_deleted_all_count_in_the_new_one() {
    let folder = tempfile::tempdir().unwrap();
    let old = limiter(quota(5), store(&sqlite_url(&folder)).lease(Duration::from_secs(3600)));
    assert_eq!(passing(&old, "a", 1).await, 1);
    for name in ["limits.db-shm", "limits.db-wal", "limits.db"] {
        std::fs::remove_file(folder.path().join(name)).unwrap();
    }
    let new = limiter(quota(5), store(&sqlite_url(&folder)));
    assert_eq!(passing(&new, "a", 2).await, 2);
    assert_eq!(passing(&old, "a", 9).await, 3);
    assert_eq!(used(&new, "a").await, 5);
}

#[tokio::test]
async fn a_ping_really_writes() {
    let folder = tempfile::tempdir().unwrap();
    store(&sqlite_url(&folder)).ping().await.unwrap();
    let other_process = Connection::open(folder.path().join("limits.db")).unwrap();
    let version =
        || other_process.pragma_query_value(None, "data_version", |row| row.get::<_, i64>(0));
    let before = version().unwrap();
    store(&sqlite_url(&folder)).ping().await.unwrap();
    assert_ne!(version().unwrap(), before);
}

#[tokio::test]
async fn a_claim_that_names_one_count_twice_cannot_pass_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let store = store(&sqlite_url(&folder));
    let [one, other] = [(); 2].map(|()| limiter(quota(10), store.clone()));
    assert!(one.claim("a", 8).and(other.claim("a", 8)).try_acquire().await.is_err());
    one.flush().await.unwrap();
    assert!(one.claim("a", 5).and(other.claim("a", 5)).try_acquire().await.is_ok());
    assert_eq!(used(&one, "a").await, 10);
}

#[tokio::test]
async fn a_backup_that_is_moved_over_the_open_file_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let [path, backup] = ["limits.db", "backup.db"].map(|name| folder.path().join(name));
    let limiter = limiter(quota(9), store(&sqlite_url(&folder)).lease(Duration::from_secs(3600)));
    assert_eq!(passing(&limiter, "a", 2).await, 2);
    Connection::open(&path).unwrap().execute("VACUUM INTO ?", [backup.to_str()]).unwrap();
    assert_eq!(passing(&limiter, "a", 3).await, 3);
    let bytes = std::fs::read(&backup).unwrap();
    std::fs::rename(backup, &path).unwrap();

    let message = limiter.usage("a").await.unwrap_err().to_string();
    assert!(message.contains("replaced while open"), "{message}");
    let message = store(&sqlite_url(&folder)).ping().await.unwrap_err().to_string();
    assert!(message.contains("replaced while open"), "{message}");
    assert_eq!(std::fs::read(&path).unwrap(), bytes);
    for name in ["limits.db-shm", "limits.db-wal"] {
        std::fs::remove_file(folder.path().join(name)).unwrap();
    }
    eventually("the backup", async || limiter.usage("a").await.is_ok()).await;
    assert_eq!(used(&limiter, "a").await, 2);
}

#[tokio::test]
async fn a_log_that_is_deleted_while_open_is_an_outage() {
    let folder = tempfile::tempdir().unwrap();
    let limiter = limiter(quota(9), store(&sqlite_url(&folder)));
    assert_eq!(passing(&limiter, "a", 2).await, 2);
    std::fs::remove_file(folder.path().join("limits.db-wal")).unwrap();
    let message = limiter.usage("a").await.unwrap_err().to_string();
    assert!(message.contains("-wal file was deleted while open"), "{message}");
}

/// Whether a copy of the file, without its log, has that count.
async fn file_alone_has(folder: &TempDir, count: u64) -> bool {
    let other = tempfile::tempdir().unwrap();
    std::fs::copy(folder.path().join("limits.db"), other.path().join("limits.db")).unwrap();
    // A copy that is made during a checkpoint may be torn.
    let usage = limiter(quota(9), store(&sqlite_url(&other))).usage("a").await;
    usage.is_ok_and(|usage| usage.used() == count)
}

/// Makes one read of that length after another, until the result is dropped.
fn keep_reading(folder: &TempDir, length: Duration) -> Sender<()> {
    const BEGIN_READ: &str = "BEGIN; SELECT 1 FROM sluice_limits LIMIT 1";
    let app = Connection::open(folder.path().join("limits.db")).unwrap();
    app.execute_batch(BEGIN_READ).unwrap();
    let (reading, stop) = channel();
    std::thread::spawn(move || {
        while stop.recv_timeout(length) == Err(RecvTimeoutError::Timeout) {
            app.execute_batch(&format!("COMMIT; {BEGIN_READ}")).unwrap();
        }
    });
    reading
}

#[tokio::test]
async fn counts_soon_reach_the_file_itself_beside_short_reads() {
    let folder = tempfile::tempdir().unwrap();
    let running = limiter(quota(9), store(&sqlite_url(&folder)));
    assert_eq!(passing(&running, "a", 1).await, 1);
    let _reading = keep_reading(&folder, Duration::from_millis(20));
    assert_eq!(passing(&running, "a", 3).await, 3);
    eventually("a checkpoint", async || file_alone_has(&folder, 4).await).await;
}

#[tokio::test]
async fn counts_reach_the_file_itself_after_a_long_read() {
    let folder = tempfile::tempdir().unwrap();
    let running = limiter(quota(9), store(&sqlite_url(&folder)));
    assert_eq!(passing(&running, "a", 1).await, 1);
    let reading = keep_reading(&folder, Duration::from_secs(3600));
    assert_eq!(passing(&running, "a", 3).await, 3);
    // The checkpoint that is due meanwhile can copy nothing.
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(!file_alone_has(&folder, 4).await);
    drop(reading);
    eventually("a checkpoint", async || file_alone_has(&folder, 4).await).await;
}
