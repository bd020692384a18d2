//! The example server under rotating keys, disconnects, reloads and Redis restarts. Run it with
//! `scripts/test soak`.

#[path = "support"]
#[expect(dead_code, reason = "other tests use the rest")]
mod support {
    pub mod example;
    pub mod ports;
    pub mod redis;
}

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use support::example::{Example, eventually, send};
use support::redis::Server;
use tokio::time::{Instant, sleep, timeout};

/// `ceiling` stays the same through reloads and never leaves memory, so its bound is exact.
fn policy(rate: u64) -> String {
    let rule =
        |name, route, rest: &str| format!("[[rule]]\nname = '{name}'\nroute = '{route}'\n{rest}\n");
    [
        rule(
            "rotating",
            "*",
            &format!("key = 'query:k'\nrate = '{rate}/min'\nmax_keys = 5000\nlocal = true"),
        ),
        rule(
            "shared",
            "*",
            &format!(
                "key = 'query:k'\nalgorithm = 'sliding-window'\nrate = '{rate}/s'\nmax_keys = 5000"
            ),
        ),
        rule("slots", "/stream/{ms}", "key = 'global'\nconcurrency = 3\nmax_queue = 4"),
        rule(
            "paced",
            "/sleep/{ms}",
            &format!("key = 'global'\nrate = '{rate}/s'\nmax_wait = '1s'"),
        ),
        rule(
            "adaptive",
            "/busy/{ms}",
            "key = 'global'\nconcurrency = 'adaptive'\nfair_by = 'query:t'\nmax_wait = '200ms'",
        ),
        rule(
            "fair",
            "/fair",
            &format!("key = 'global'\nrate = '{rate}/s'\nburst = 10\nfair_by = 'query:t'"),
        ),
        rule(
            "blocking",
            "/block",
            "key = 'query:t'\nrate = '1/s'\nblock_for = ['1s', '2s']\nblock_memory = '3s'",
        ),
        rule(
            "blocking-here",
            "/block",
            "key = 'query:t'\nrate = '1/2s'\nblock_for = '3s'\nlocal = true\nmax_keys = 5000",
        ),
        rule("ceiling", "/status/{code}", "key = 'global'\nrate = '50/s'\nlocal = true"),
    ]
    .concat()
}

const PATHS: [&str; 11] = [
    "/",
    "/",
    "/",
    "/",
    "/status/201",
    "/status/201",
    "/sleep/5",
    "/stream/30",
    "/busy/30",
    "/fair",
    "/block",
];

async fn client(url: String, seed: u64, until: Instant, counts: Arc<[AtomicU64; 2]>) {
    let (client, mut random) = (
        Client::builder(TokioExecutor::new()).build_http::<String>(),
        fastrand::Rng::with_seed(seed),
    );
    while Instant::now() < until {
        let path = random.choice(PATHS).unwrap();
        // Mostly a few regular tenants, and now and then one of many others.
        let tenant = if random.u8(..4) == 0 { random.u16(..2000) } else { random.u16(..5) };
        let call = async {
            let response = client
                .get(format!("{url}{path}?t={tenant}&k={}", random.u64(..)).parse().unwrap())
                .await
                .unwrap();
            let is_shed = path == "/busy/30" && response.status() == 503;
            assert!(
                is_shed || matches!(response.status().as_u16(), 200 | 201 | 429),
                "{}",
                response.status()
            );
            counts[1].fetch_add((response.status() == 201).into(), Relaxed);
            response.collect().await.unwrap();
        };
        // Those who run out of patience disconnect.
        let _ =
            timeout(Duration::from_millis(if seed.is_multiple_of(2) { 20 } else { 5000 }), call)
                .await;
        counts[0].fetch_add(1, Relaxed);
        sleep(Duration::from_millis(1)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_stays_flat_the_limit_holds_and_nothing_leaks() {
    let seconds: u64 =
        std::env::var("SOAK_SECONDS").map_or(180, |seconds| seconds.parse().unwrap());
    let (mut redis, file) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, policy(100)).unwrap();
    let server =
        Example::server(&["--policy", file.path().to_str().unwrap(), "--store", &redis.url()]);
    let (started, counts) = (Instant::now(), Arc::<[AtomicU64; 2]>::default());
    let until = started + Duration::from_secs(seconds);
    let clients: Vec<_> = (0..24)
        .map(|seed| tokio::spawn(client(server.url.clone(), seed, until, Arc::clone(&counts))))
        .collect();

    let mut memory = Vec::new();
    for round in 0..seconds / 5 {
        std::fs::write(&file, policy(100 + round % 2 * 50)).unwrap();
        if round % 3 == 1 {
            redis.kill();
            sleep(Duration::from_secs(2)).await;
            redis.restart();
        }
        tokio::time::sleep_until(started + Duration::from_secs(5 * round + 5)).await;
        memory.push(server.metric("process_resident_memory_bytes").await / 1e6);
    }
    futures_util::future::try_join_all(clients).await.unwrap();

    let [sent, under_ceiling] = [0, 1].map(|index| counts[index].load(Relaxed));
    println!("{sent} requests, {under_ceiling} under the ceiling; memory in MB: {memory:.1?}");
    assert!((25 * seconds..=50 + 50 * (started.elapsed().as_secs() + 1)).contains(&under_ceiling));
    assert!(memory[memory.len() - 1] < memory[memory.len() / 2] * 1.1);
    assert!(
        server.metric("sluice_store_fallbacks_total").await > 0.0
            && server.metric("sluice_cancelled_total").await > 0.0
    );

    for rule in ["fair", "blocking", "blocking-here"] {
        let refused = format!(r#"sluice_requests_total{{rule="{rule}",outcome="reject""#);
        assert!(server.metric(&refused).await > 0.0, "{rule}");
    }
    assert!(server.metric("sluice_adaptive_limit").await >= 4.0);

    eventually("all to end", async || {
        server.metric("sluice_in_progress").await + server.metric("sluice_waiting").await == 0.0
    })
    .await;
    eventually("Redis to empty", async || redis.keys().is_empty()).await;
    // What may be left: the connection to Redis, this scrape's, and the last one's as it closes.
    eventually("tasks to end", async || server.metric("tokio_tasks").await <= 3.0).await;
    let stream =
        send(http::Request::get(format!("{}/stream/1", server.url)).body(String::new()).unwrap())
            .await;
    assert_eq!(stream.headers()["ratelimit"], "\"slots\";r=2");
}
