//! An axum server behind a policy file, with `/metrics` and a live page at `/demo`.
//!
//! `cargo run --example server --all-features`

mod app;
mod backend;
mod demo;
mod metrics;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use futures_util::FutureExt;
use tower_sluice::{PolicyReader, RateLimitLayer, Store};
use tracing_subscriber::EnvFilter;

use crate::backend::Backend;

const BUNDLED_POLICY: &str = include_str!("policy.toml");

/// Answers 200 to any request that its policy admits.
#[derive(Parser)]
struct Arguments {
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// A policy, reloaded when it changes [default: a bundled one that shows each algorithm]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Where the counts live: memory, sqlite://PATH, postgres://HOST/DATABASE or redis://HOST
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// How many requests to /busy/{ms} are worked on at once. The rest queue for a worker
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    workers: u16,
    /// Serve without the layer, to measure what it costs
    #[arg(long)]
    no_layer: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .init();
    serve(Arguments::parse())
        .await
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn serve(arguments: Arguments) -> Result<(), Box<dyn std::error::Error>> {
    let reader = PolicyReader::new();
    let policy = arguments
        .policy
        .as_ref()
        .map_or_else(|| reader.parse(BUNDLED_POLICY), |path| reader.read(path))?;
    let store = arguments.store.as_deref().map(Store::from_url).transpose()?.unwrap_or_default();
    let layer =
        RateLimitLayer::builder(policy).store(store).metrics("server").most_rejected(5).build()?;
    let _follower =
        arguments.policy.as_ref().map(|path| reader.follow(path, &layer)).transpose()?;

    let backend = Backend::new(arguments.workers);
    let service = app::routes().merge(backend.routes());
    let limited = if arguments.no_layer { service } else { service.layer(layer.clone()) };
    // Routes that are added after the layer are outside it.
    let demo = demo::routes(&arguments, limited.clone(), layer.clone(), backend);
    let app = limited.merge(metrics::routes(layer.clone())?).merge(demo);

    let listener = tokio::net::TcpListener::bind(arguments.listen)
        .await
        .map_err(|cause| format!("cannot listen on {}: {cause}", arguments.listen))?;
    let stop = stop_signal()?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("Listening on {url}");
    if arguments.policy.is_none() {
        println!(
            "Try:    for i in $(seq 8); do curl -s -o /dev/null -w '%{{http_code}} ' {url}/try/token-bucket; done"
        );
        println!("Expect: five times 200, then 429. Or open {url}/demo");
    }
    // Without `close`, the graceful shutdown would sit out every waiter's delay.
    let closing = layer.clone();
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(stop.map(move |()| closing.close()))
        .await?;
    Ok(layer.flush().await?)
}

/// Ends at Ctrl-C or SIGTERM.
#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(tokio::signal::ctrl_c().map(drop))
}
