//! The Redis store against one call per decision of a plain Lua bucket.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{IntoConnectionInfo, Script};
use tokio::runtime::Runtime;
use tower_sluice::{Key, Limit, Limiter, OnStoreError, Rate, RedisStore, Rule};

use crate::measure::{compare, time_each};
use crate::server::Server;

const RATE: u64 = 100_000_000;

/// The usual way: a key each for the tokens, the time and the last verdict.
const PLAIN_BUCKET: &str = "
local rate, burst = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local tokens = tonumber(redis.call('GET', KEYS[1])) or burst
local last = tonumber(redis.call('GET', KEYS[2])) or now
tokens = math.min(burst, tokens + math.max(0, now - last) * rate)
local passed = tokens >= 1 and 1 or 0
redis.call('SET', KEYS[1], tokens - passed, 'EX', 60)
redis.call('SET', KEYS[2], now, 'EX', 60)
redis.call('SET', KEYS[3], passed, 'EX', 60)
return passed";

struct Bench {
    runtime: Runtime,
    server: Server,
    connection: MultiplexedConnection,
}

impl Bench {
    fn new() -> Self {
        // The other core is Redis's.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let server = Server::start();
        let info = server
            .url()
            .into_connection_info()
            .unwrap()
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let connection = runtime
            .block_on(redis::Client::open(info).unwrap().get_multiplexed_async_connection())
            .unwrap();
        Self { runtime, server, connection }
    }

    fn run<F: Future<Output = bool> + Send + 'static>(
        &self,
        tasks: usize,
        each: usize,
        keys: u32,
        passes: impl Fn(u32) -> F + Clone + Send + 'static,
    ) -> f64 {
        let task = |_| {
            let passes = passes.clone();
            self.runtime.spawn(async move {
                for _ in 0..each {
                    assert!(passes(fastrand::u32(..keys)).await);
                }
            })
        };
        time_each(tasks * each, || {
            drop(
                self.runtime
                    .block_on(futures_util::future::try_join_all((0..tasks).map(task)))
                    .unwrap(),
            )
        })
    }

    /// `calls` are each task's in a round, ours and theirs, chosen so that both take about as long.
    fn compare(
        &self,
        name: &str,
        rounds: usize,
        (tasks, keys): (usize, u32),
        calls: (usize, usize),
        prefetch: Option<u64>,
    ) -> f64 {
        // Slow enough that keys stay in Redis between their calls, and with `deny` no fallback can count as a pass.
        let limit = Limit::token_bucket(Rate::per_second(1)).burst(RATE);
        let rule = Rule::new(format!("bench-{tasks}-{keys}"), Key::manual(), limit)
            .on_store_error(OnStoreError::Deny);
        let store = RedisStore::new(&self.server.url()).unwrap().deadline(Duration::from_secs(5));
        let limiter = Limiter::builder(prefetch.into_iter().fold(rule, Rule::prefetch))
            .store(store)
            .build()
            .unwrap();
        let ours = move |key| limiter.try_acquire(key, 1).map(|decision| decision.is_ok());
        let (script, connection) = (Arc::new(Script::new(PLAIN_BUCKET)), self.connection.clone());
        let theirs = move |key: u32| {
            let (script, mut connection) = (Arc::clone(&script), connection.clone());
            let names = ["tokens", "time", "passed"].map(|part| format!("plain:{key}:{part}"));
            async move {
                script
                    .key(&names[..])
                    .arg(1)
                    .arg(RATE)
                    .invoke_async::<bool>(&mut connection)
                    .await
                    .unwrap()
            }
        };
        compare(
            name,
            rounds,
            || self.run(tasks, calls.0, keys, ours.clone()),
            || self.run(tasks, calls.1, keys, theirs.clone()),
        )
    }
}

pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    let (bench, rounds) = (Bench::new(), if is_quick { 7 } else { 15 });
    vec![
        ("redis_hot", bench.compare("512 tasks, one key", rounds, (512, 1), (400, 20), None)),
        (
            "redis_spread",
            bench.compare("512 tasks, 10,000 keys", rounds, (512, 10_000), (60, 20), None),
        ),
    ]
}

pub fn details() {
    let bench = Bench::new();
    bench.compare("one task", 31, (1, 1), (1000, 1000), None);
    bench.compare("one task, prefetch = 100", 15, (1, 1), (50_000, 1000), Some(100));
}
