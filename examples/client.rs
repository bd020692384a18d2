//! Workers that call one API together. They are paced for each host, and one 429 pauses them all.
//!
//! `cargo run --example client --features axum,retry`

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use reqwest::{Client, Response, Url};
use tokio::task::JoinSet;
use tower_sluice::{Key, Limit, Limiter, Policy, Rate, RateLimitLayer, Rule};

type Error = Box<dyn std::error::Error + Send + Sync>;

const WORKERS: u32 = 20;
const CALLS_PER_WORKER: u32 = 2;
const MAX_ATTEMPTS: u32 = 4;
/// An upstream that asks for more than this is asked again sooner.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Give the limiter a shared `Store`, and the pace and the pauses hold across processes too.
#[derive(Clone)]
struct PoliteClient {
    http: Client,
    per_host: Limiter,
    pauses: Arc<AtomicU32>,
}

impl PoliteClient {
    async fn get(&self, url: &Url) -> Result<Response, Error> {
        let host = url.authority();
        for _ in 0..MAX_ATTEMPTS {
            self.per_host.acquire(host, 1).await?;
            let response = self.http.get(url.clone()).send().await?;
            let (status, headers) = (response.status(), response.headers());
            if !self.per_host.pause_as_asked(host, status, headers, LONGEST_PAUSE).await? {
                return Ok(response.error_for_status()?);
            }
            self.pauses.fetch_add(1, Relaxed);
        }
        Err("the upstream keeps refusing".into())
    }
}

/// Stands in for someone else's API, whose limit is lower than our pace: 25 calls in 4 s.
async fn start_upstream() -> Result<Url, Error> {
    let quota = Limit::fixed_window(Rate::new(25, Duration::from_secs(4)));
    let policy = Policy::builder().rule(Rule::new("quota", Key::global(), quota)).build()?;
    let app = Router::new().fallback("hello").layer(RateLimitLayer::new(policy));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?).parse()?;
    tokio::spawn(async { axum::serve(listener, app).await });
    Ok(url)
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let url = start_upstream().await?;
    let client = PoliteClient {
        http: Client::builder().no_proxy().build()?,
        per_host: Limiter::new(Limit::leaky_bucket(Rate::per_second(10)))?,
        pauses: Arc::default(),
    };
    println!(
        "{WORKERS} workers call {url} at 10 a second. Expect one 429, not one for each worker."
    );
    let mut workers = JoinSet::new();
    for _ in 0..WORKERS {
        let (client, url) = (client.clone(), url.clone());
        workers.spawn(async move {
            for _ in 0..CALLS_PER_WORKER {
                client.get(&url).await?;
            }
            Ok::<_, Error>(())
        });
    }
    workers.join_all().await.into_iter().collect::<Result<(), _>>()?;
    println!("succeeded: {}, refused: {}", WORKERS * CALLS_PER_WORKER, client.pauses.load(Relaxed));
    Ok(())
}
