//! Both databases under the tests that all stores share. A rig gives them a test's clock and its faults.
#![allow(clippy::duplicate_mod, reason = "each database includes the shared tests")]

mod format;
mod postgres;
mod rig;
mod sqlite;
mod table;

use std::time::Duration;

/// Polls `is_done` for up to 30 s.
async fn eventually(what: &str, mut is_done: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if is_done().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("gave up waiting for {what}");
}
