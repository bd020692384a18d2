//! Keeping a job queue short. Clients and a bulk producer offer several times what the workers can
//! do, and half-way the workers slow down. Run it again with `--unprotected` to compare.
//!
//! `cargo run --example pipeline --features axum,redis`

mod queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use clap::Parser;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use queue::{Failure, Queue};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};
use tower_sluice::{Gauge, Key, Limit, Limiter, Policy, Rate, RateLimitLayer, Rule};

const WORKERS: usize = 4;
const BATCH: u64 = 20;

#[derive(Parser)]
struct Arguments {
    /// Keep the queue in a stream in this Redis
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Shed nothing
    #[arg(long)]
    unprotected: bool,
    /// How long to run
    #[arg(long, default_value_t = 12)]
    seconds: u64,
}

struct Pipeline {
    queue: Queue,
    depth: Gauge,
    started: Instant,
    slow_from: Instant,
    job_ms: AtomicU64,
    reports: AtomicU64,
    samples: AtomicU64,
}

impl Pipeline {
    fn now_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    async fn accept(State(this): State<Arc<Self>>) -> StatusCode {
        this.queue
            .push(this.now_ms())
            .await
            .map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::ACCEPTED)
    }

    /// Shedding needs a fresh reading, whether or not it has changed.
    async fn feed_gauge(self: Arc<Self>, is_protected: bool) -> Result<(), Failure> {
        loop {
            self.depth.set(if is_protected { self.queue.depth().await? as f64 } else { 0.0 });
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// A producer is slowed rather than refused, and takes a whole batch's tokens in one call.
    async fn produce(self: Arc<Self>) -> Result<(), Failure> {
        let (room, pace) = (
            Limiter::new(Limit::shed(&self.depth, 20, 60))?,
            Limiter::new(Limit::token_bucket(Rate::per_second(100)).burst(BATCH))?,
        );
        loop {
            pace.acquire((), BATCH).await?;
            room.acquire((), 1).await?;
            for _ in 0..BATCH {
                self.queue.push(self.now_ms()).await?;
            }
        }
    }

    /// Work that can wait is put off until the queue is nearly empty.
    async fn write_reports(self: Arc<Self>) -> Result<(), Failure> {
        let calm = Limiter::new(Limit::shed(&self.depth, 5, 10))?;
        loop {
            sleep(Duration::from_secs(1)).await;
            calm.acquire((), 1).await?;
            self.reports.fetch_add(1, Relaxed);
        }
    }

    /// `provider` paces all workers together. Work that is optional is done only if `sampler` has a token.
    async fn work(self: Arc<Self>, provider: Limiter, sampler: Limiter) -> Result<(), Failure> {
        loop {
            let Some(job) = self.queue.pop().await? else {
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            provider.acquire((), 1).await?;
            sleep(Duration::from_millis(if Instant::now() < self.slow_from { 40 } else { 80 }))
                .await;
            self.samples.fetch_add(sampler.try_acquire_sync((), 1).is_ok().into(), Relaxed);
            self.job_ms.store(self.now_ms() - job.accepted_ms, Relaxed);
            self.queue.finish(job).await?;
        }
    }
}

/// 400 requests a second, a quarter of them previews.
async fn offer(url: String) -> Result<(), Failure> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let mut ticks = interval(Duration::from_millis(10));
    loop {
        ticks.tick().await;
        for path in ["previews", "jobs", "jobs", "jobs"] {
            client.request(Request::post(format!("{url}/{path}")).body(String::new())?).await?;
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let Arguments { redis, unprotected, seconds } = Arguments::parse();
    let (queue, depth, started) =
        (Queue::open(redis.as_deref()).await?, Gauge::new("jobs"), Instant::now());
    // Lower thresholds turn the lesser route off first.
    let policy = Policy::builder()
        .rule(
            Rule::new("previews", Key::global(), Limit::shed(&depth, 20, 50))
                .route("POST /previews"),
        )
        .rule(Rule::new("jobs", Key::global(), Limit::shed(&depth, 50, 150)).route("POST /jobs"))
        .build()?;
    let layer = RateLimitLayer::new(policy);
    let slow_from = started + Duration::from_secs(seconds) / 2;
    let pipeline = Arc::new(Pipeline {
        queue,
        depth,
        started,
        slow_from,
        job_ms: 0.into(),
        reports: 0.into(),
        samples: 0.into(),
    });

    let app = axum::Router::new()
        .route("/{kind}", post(Pipeline::accept))
        .with_state(Arc::clone(&pipeline))
        .layer(layer.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let mut tasks = JoinSet::new();
    tasks.spawn(offer(format!("http://{}", listener.local_addr()?)));
    tasks.spawn(async { Ok(axum::serve(listener, app).await?) });
    tasks.spawn(Arc::clone(&pipeline).feed_gauge(!unprotected));
    tasks.spawn(Arc::clone(&pipeline).produce());
    tasks.spawn(Arc::clone(&pipeline).write_reports());
    let (provider, sampler) = (
        Limiter::new(Limit::leaky_bucket(Rate::per_second(100)))?,
        Limiter::new(Limit::token_bucket(Rate::per_second(2)))?,
    );
    for _ in 0..WORKERS {
        tasks.spawn(Arc::clone(&pipeline).work(provider.clone(), sampler.clone()));
    }

    println!(
        "Expect: {}",
        if unprotected {
            "depth and job time keep growing"
        } else {
            "depth stays under 150; with --unprotected it keeps growing"
        }
    );
    println!("second  depth  job time  jobs refused  previews refused  reports  samples");
    for second in 1..=seconds {
        tokio::select! {
            () = tokio::time::sleep_until(started + Duration::from_secs(second)) => {}
            Some(ended) = tasks.join_next() => ended??,
        }
        let snapshot = layer.snapshot();
        let [jobs, previews] =
            ["jobs", "previews"].map(|name| snapshot.rule(name).map_or(0, |rule| rule.rejected));
        let [job_ms, reports, samples] = [&pipeline.job_ms, &pipeline.reports, &pipeline.samples]
            .map(|figure| figure.load(Relaxed));
        println!(
            "{second:>6} {:>6} {job_ms:>6} ms {jobs:>13} {previews:>17} {reports:>8} {samples:>8}",
            pipeline.queue.depth().await?
        );
    }
    tasks.shutdown().await;
    pipeline.queue.remove().await
}
