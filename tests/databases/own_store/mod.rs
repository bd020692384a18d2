//! The store that docs/own-store.md shows, on an sqlx pool.

mod manual;

use futures_util::future::try_join_all;
use sqlx::PgPool;
use tower_sluice::Store;

use self::manual::Limits;
use crate::support::example::eventually;
use crate::support::postgres::Postgres;
use crate::{assert_new_keys_are_shared_exactly, limiter, passing, quota, used};

const CODE: &str = include_str!("manual.rs");

/// With the table that the code's comment asks for.
fn server() -> Postgres {
    let server = Postgres::start();
    server.sql(CODE.lines().find_map(|line| line.strip_prefix("/// ")).unwrap());
    server
}

fn store(server: &Postgres) -> Store {
    let pool = PgPool::connect_lazy(&server.url()).unwrap();
    Store::from_database(Limits(pool)).deadline(std::time::Duration::from_secs(10))
}

#[test]
fn it_is_the_manual_s_code() {
    assert!(include_str!("../../../docs/own-store.md").contains(CODE));
}

#[tokio::test]
async fn instances_share_keys_that_have_no_row() {
    let server = server();
    assert_new_keys_are_shared_exactly(|| store(&server)).await;
    assert!(!server.log().contains("ERROR"), "{}", server.log());
}

#[tokio::test]
async fn the_rows_that_only_lock_a_key_do_not_stay() {
    let server = server();
    let limiter = limiter(quota(1), store(&server));
    try_join_all((0..500).map(|key| limiter.usage(key))).await.unwrap();
    assert_eq!(server.sql("SELECT count(*) FROM limits WHERE expires_at = 0"), "0");
}

#[tokio::test]
async fn its_counts_outlast_a_crash_of_the_server() {
    let mut server = server();
    let limiter = limiter(quota(5), store(&server));
    assert_eq!(passing(&limiter, "a", 3).await, 3);
    server.kill();
    server.restart();
    eventually("PostgreSQL's return", async || limiter.usage("a").await.is_ok()).await;
    assert_eq!((used(&limiter, "a").await, passing(&limiter, "a", 5).await), (3, 2));
}
