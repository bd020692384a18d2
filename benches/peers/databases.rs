//! The layer on SQLite and PostgreSQL against the best plain way: one prepared upsert for each request, with
//! the same durability.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::ConnectInfo;
use futures_util::future::join_all;
use http::Request;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tower_sluice::{Key, Limit, Limiter, OnStoreError, Rate, RateLimitLayer, Rule, Store};

use crate::layers::{bare, ours};
use crate::load::Load;
use crate::postgres::Postgres;

/// With `deny`, no fallback can count as a pass. The peer writes no headers either.
const POLICY: &str = "headers = 'none'
[[rule]]
name = 'monthly'
key = 'ip'
algorithm = 'fixed-window'
rate = '100000000/month'
on_store_error = 'deny'";

const PLAIN_TABLE: &str = "CREATE TABLE plain (key text PRIMARY KEY, period bigint, used bigint)";
const PLAIN_UPSERT: &str = "
INSERT INTO plain VALUES ($1, $2, 1) ON CONFLICT (key) DO UPDATE
SET used = CASE WHEN plain.period = excluded.period THEN plain.used + 1 ELSE 1 END, period = excluded.period
RETURNING used";
const POOL: usize = 10;

/// One worker, since the other core is the database's.
fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

fn store(url: &str) -> Store {
    Store::from_url(url).unwrap().deadline(Duration::from_secs(10))
}

fn layer(url: &str) -> RateLimitLayer {
    ours(POLICY).store(store(url)).build().unwrap()
}

fn key_of(request: &Request<Body>) -> String {
    request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().ip().to_string()
}

async fn serve(request: Request<Body>, used: i64) -> bool {
    used <= 100_000_000 && bare().oneshot(request).await.unwrap().status().is_success()
}

fn on_postgres(rounds: usize) -> [f64; 3] {
    let (server, runtime) = (Postgres::with("", &[]), runtime());
    server.sql(PLAIN_TABLE);
    let connect = async |_| {
        let (client, socket) =
            tokio_postgres::connect(&server.url(), tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(socket);
        (client.prepare(PLAIN_UPSERT).await.unwrap(), client)
    };
    let connections = runtime.block_on(join_all((0..POOL).map(connect)));
    let pool = Arc::new((Semaphore::new(POOL), Mutex::new(connections)));
    let peer = move |request| {
        let pool = Arc::clone(&pool);
        async move {
            let permit = pool.0.acquire().await.unwrap();
            let (upsert, client) = pool.1.lock().unwrap().pop().unwrap();
            let used =
                client.query_one(&upsert, &[&key_of(&request), &1_i64]).await.unwrap().get(0);
            pool.1.lock().unwrap().push((upsert, client));
            drop(permit);
            serve(request, used).await
        }
    };
    let hot_key = Load { clients: 1, requests: 5_120, ..Load::of(512) };
    [("PostgreSQL", Load::of(1)), ("PostgreSQL", Load::of(512)), ("PostgreSQL, one key", hot_key)]
        .map(|(name, load)| {
            load.compare(&runtime, name, rounds, layer(&server.url()), peer.clone())
        })
}

/// The peer blocks the runtime's thread, which is the fastest way.
fn on_sqlite(rounds: usize) -> [f64; 2] {
    let (folder, runtime) = (tempfile::tempdir().unwrap(), runtime());
    let connection = rusqlite::Connection::open(folder.path().join("plain.db")).unwrap();
    let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL";
    connection.execute_batch(&format!("{settings}; {PLAIN_TABLE} WITHOUT ROWID")).unwrap();
    let connection = Arc::new(Mutex::new(connection));
    let peer = move |request| {
        let connection = connection.lock().unwrap();
        let mut upsert = connection.prepare_cached(PLAIN_UPSERT).unwrap();
        let used = upsert.query_row((key_of(&request), 1), |row| row.get(0)).unwrap();
        serve(request, used)
    };
    let url = sqlite_url(folder.path());
    [1, 512]
        .map(|tasks| Load::of(tasks).compare(&runtime, "SQLite", rounds, layer(&url), peer.clone()))
}

fn sqlite_url(folder: &Path) -> String {
    format!("sqlite://{}", folder.join("limits.db").display())
}

pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    let rounds = if is_quick { 5 } else { 15 };
    let names = ["postgres_alone", "postgres_busy", "postgres_hot", "sqlite_alone", "sqlite_busy"];
    names.into_iter().zip(on_postgres(rounds).into_iter().chain(on_sqlite(rounds))).collect()
}

/// A million keys under a monthly quota, each with one request.
pub fn bytes_on_disk() {
    const KEYS: u32 = 1_000_000;
    let fill = |url: &str| {
        let rule =
            Rule::new("monthly", Key::manual(), Limit::fixed_window(Rate::per_month(10_000)));
        let limiter = Limiter::builder(rule.on_store_error(OnStoreError::Deny)).store(store(url));
        let (limiter, runtime) = (limiter.build().unwrap(), runtime());
        for first in (0..KEYS).step_by(1000) {
            let calls = join_all((first..first + 1000).map(|key| limiter.try_acquire(key, 1)));
            assert!(runtime.block_on(calls).iter().all(Result::is_ok));
        }
        limiter
    };
    let folder = tempfile::tempdir().unwrap();
    let _open = fill(&sqlite_url(folder.path()));
    let files = std::fs::read_dir(folder.path()).unwrap().flatten();
    let bytes: u64 = files.map(|file| file.metadata().unwrap().len()).sum();
    println!("SQLite, with its log: {} bytes a key", bytes / u64::from(KEYS));

    let server = Postgres::start();
    fill(&server.url());
    let bytes = server.sql(&format!("SELECT pg_total_relation_size('sluice_limits') / {KEYS}"));
    println!("PostgreSQL, with the index: {bytes} bytes a key");
}
