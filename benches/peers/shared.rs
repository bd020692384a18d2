//! The layer on Redis against the best plain way: one call of a GCRA script for each request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::ConnectInfo;
use http::Request;
use http::header::AUTHORIZATION;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{IntoConnectionInfo, Script};
use tokio::runtime::{Builder, Runtime};
use tower::ServiceExt;
use tower_sluice::RedisStore;

use crate::layers::{bare, ours};
use crate::load::Load;
use crate::measure::{geometric_mean, lowest};
use crate::proxy::Proxy;
use crate::server::Server;

const TASKS: [usize; 3] = [1, 16, 512];
/// Every limit is this large, so that all requests pass, and refills once a minute, so that keys
/// stay in Redis between their requests.
const SIZE: u64 = 100_000_000;

const PLAIN_GCRA: &str = "
local interval, burst = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local full_at = redis.call('MGET', unpack(KEYS))
for index = 1, #KEYS do
  full_at[index] = math.max(tonumber(full_at[index]) or now, now) + interval
  if full_at[index] - now > burst * interval then return 0 end
end
for index = 1, #KEYS do
  redis.call('SET', KEYS[index], full_at[index], 'PX', full_at[index] - now)
end
return 1";

/// A policy, as the keys that it counts by and the settings that its rules share.
#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    keys: &'static [&'static str],
    limit: &'static str,
}

const BUCKET: &str = "rate = '1/min'\nburst = 100_000_000";
const ONE_BUCKET: Case = Case { name: "one bucket", keys: &["ip"], limit: BUCKET };
const CASES: [Case; 3] = [
    ONE_BUCKET,
    Case { name: "three buckets", keys: &["ip", "bearer", "global"], limit: BUCKET },
    Case {
        name: "one fixed window",
        keys: &["ip"],
        limit: "algorithm = 'fixed-window'\nrate = '100000000/h'",
    },
];

struct Bench {
    runtime: Runtime,
    url: String,
    connection: MultiplexedConnection,
    rounds: usize,
}

impl Bench {
    fn new(url: String, rounds: usize) -> Self {
        // One worker, since the other core is Redis's.
        Self::on(Builder::new_multi_thread().worker_threads(1), url, rounds)
    }

    fn on(runtime: &mut Builder, url: String, rounds: usize) -> Self {
        let runtime = runtime.enable_all().build().unwrap();
        let tcp = TcpSettings::default().set_nodelay(true);
        let info = url.as_str().into_connection_info().unwrap().set_tcp_settings(tcp);
        let client = redis::Client::open(info).unwrap();
        let connection = runtime.block_on(client.get_multiplexed_async_connection()).unwrap();
        Self { runtime, url, connection, rounds }
    }

    fn compare(&self, case: Case, load: Load) -> f64 {
        // With `deny`, no fallback can count as a pass. The plain script writes no headers either.
        let rule = |key| {
            format!(
                "[[rule]]\nname = '{key}'\nkey = '{key}'\non_store_error = 'deny'\n{}\n",
                case.limit
            )
        };
        let policy =
            format!("headers = 'none'\n{}", case.keys.iter().map(rule).collect::<String>());
        let store = RedisStore::new(&self.url).unwrap().deadline(Duration::from_secs(5));
        let layer = ours(&policy).store(store).build().unwrap();
        let (script, connection) = (Arc::new(Script::new(PLAIN_GCRA)), self.connection.clone());
        let through_script =
            move |request| plain_call(Arc::clone(&script), connection.clone(), case, request);
        load.compare(&self.runtime, case.name, self.rounds, layer, through_script)
    }
}

async fn plain_call(
    script: Arc<Script>,
    mut connection: MultiplexedConnection,
    case: Case,
    request: Request<Body>,
) -> bool {
    let mut call = script.prepare_invoke();
    for key in case.keys {
        match *key {
            "ip" => {
                let ConnectInfo(peer) =
                    request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap();
                call.key(format!("plain:ip:{}", peer.ip()))
            }
            "bearer" => call
                .key(format!("plain:token:{}", request.headers()[AUTHORIZATION].to_str().unwrap())),
            _ => call.key("plain:global"),
        };
    }
    let passes: bool = call.arg(60_000).arg(SIZE).invoke_async(&mut connection).await.unwrap();
    passes && bare().oneshot(request).await.unwrap().status().is_success()
}

pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    let server = Server::start();
    let bench = Bench::new(server.url(), if is_quick { 5 } else { 15 });
    let cases = CASES.into_iter().flat_map(|case| TASKS.map(|tasks| (case, Load::of(tasks))));
    let ratios: Vec<_> = cases.map(|(case, load)| bench.compare(case, load)).collect();
    let hot_key = Case { name: "one bucket, one key", ..ONE_BUCKET };
    vec![
        ("redis_geomean", geometric_mean(&ratios)),
        ("redis_worst", lowest(&ratios)),
        ("redis_hot", bench.compare(hot_key, Load { clients: 1, ..Load::of(512) })),
    ]
}

pub fn details() {
    let server = Server::start();
    let prefetching = Case {
        name: "one key, prefetch = 100",
        limit: "rate = '1/min'\nburst = 100_000_000\nprefetch = 100",
        ..ONE_BUCKET
    };
    Bench::new(server.url(), 15).compare(prefetching, Load { clients: 1, ..Load::of(1) });

    let bench = Bench::on(&mut Builder::new_current_thread(), server.url(), 15);
    for tasks in TASKS {
        bench.compare(Case { name: "one bucket, current-thread", ..ONE_BUCKET }, Load::of(tasks));
    }

    let proxy = Proxy::to(server.port);
    proxy.set_round_trip(Duration::from_millis(1));
    let bench = Bench::new(proxy.url(), 9);
    for tasks in TASKS {
        let load = Load { requests: (200 * tasks).min(10_240), ..Load::of(tasks) };
        bench.compare(Case { name: "one bucket, 1 ms away", ..ONE_BUCKET }, load);
    }
}
