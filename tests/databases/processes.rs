//! Several processes on one database, and `kill -9` under load.

use std::io::{BufRead, BufReader};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use tower_sluice::{PolicyReader, RateLimitLayer, Reason};

use crate::support::example::eventually;
use crate::support::postgres::{PgBouncer, Postgres};
use crate::support::processes::{self, assert_three_admit_exactly_the_limit, work_if_asked};
use crate::{limiter, quota, sqlite_url, store, used};

const TASKS: u64 = 32;

/// Here and below, the three also find no table and make it together.
#[test]
fn three_processes_share_exact_limits_in_sqlite() {
    work_if_asked();
    assert_three_admit_exactly_the_limit(&sqlite_url(&tempfile::tempdir().unwrap()));
}

#[test]
fn three_processes_share_exact_limits_in_postgres() {
    work_if_asked();
    // The store must ask for its own isolation level.
    let server = Postgres::with("fsync = off\ndefault_transaction_isolation = serializable", &[]);
    assert_three_admit_exactly_the_limit(&server.url());
}

#[test]
fn three_processes_share_exact_limits_through_pgbouncer() {
    work_if_asked();
    let server = Postgres::start();
    let pooler = PgBouncer::before(&server);
    assert_three_admit_exactly_the_limit(&pooler.url());
    assert!(!server.log().contains("ERROR"), "{}", server.log());
}

#[test]
fn a_killed_app_has_counted_all_that_it_let_pass() {
    work_if_asked();
    let policy = "[[rule]]\nname = 'quota'\nkey = 'global'\nalgorithm = 'fixed-window'\nrate = '1000000/30d'";
    let (folder, server) = (tempfile::tempdir().unwrap(), Postgres::start());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for url in [sqlite_url(&folder), server.url()] {
        let mut counted = 0;
        for lifetime in [100, 700, 2_000] {
            let mut app = processes::start(&url, policy, TASKS as usize, 1_000_000);
            let lines = BufReader::new(app.stdout.take().unwrap()).lines().map(Result::unwrap);
            let mut passes = lines.filter(|line| line.starts_with("admitted"));
            assert_eq!(passes.by_ref().take(lifetime).count(), lifetime);
            app.kill().unwrap();
            app.wait().unwrap();
            let passed = counted + (lifetime + passes.count()) as u64;

            let next = RateLimitLayer::builder(PolicyReader::new().parse(policy).unwrap());
            let quota = next.store(store(&url)).build().unwrap().limiter("quota").unwrap();
            counted = runtime.block_on(quota.usage(())).unwrap().used();
            // Each task may have had one request committed and not yet let through.
            assert!((passed..=passed + TASKS).contains(&counted), "{url}: {passed}, {counted}");
        }
    }
}

#[tokio::test]
async fn a_killed_postgres_has_counted_all_that_passed() {
    let mut server = Postgres::with("", &[]);
    let limiter = limiter(quota(1_000_000), store(&server.url()));
    let passed = AtomicU64::new(0);
    for crashes in 1..=3 {
        let until_down = async |_| loop {
            match limiter.try_acquire("a", 1).await {
                Ok(_) => _ = passed.fetch_add(1, SeqCst),
                Err(refusal) => return assert_eq!(refusal.reason(), Reason::StoreDown),
            }
        };
        let enough = passed.load(SeqCst) + 500;
        let crash = async {
            eventually("load", async || passed.load(SeqCst) > enough).await;
            server.kill();
        };
        tokio::join!(join_all((0..TASKS).map(until_down)), crash);

        server.restart();
        eventually("PostgreSQL's return", async || limiter.usage("a").await.is_ok()).await;
        let (passed, counted) = (passed.load(SeqCst), used(&limiter, "a").await);
        assert!((passed..=passed + crashes * TASKS).contains(&counted), "{passed}, {counted}");
    }
}
