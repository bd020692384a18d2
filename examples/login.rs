//! Only failed logins count, per address and per user name. Each lock-out is longer than the last, and
//! a success clears the user's record.
//!
//! `cargo run --example login --features axum`. With a store's feature, `-- --store URL` keeps the counts there.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Form, Router};
use clap::Parser;
use tower_sluice::{Key, Limit, Limiter, Policy, Rate, RateLimitLayer, Refusal, Rule, Store};

#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "127.0.0.1:3000")]
    address: String,
    /// Makes a minute this many milliseconds, to watch the lock-outs grow
    #[arg(default_value_t = 60_000)]
    minute: u64,
    /// Where the counts live
    #[arg(long, value_name = "URL", default_value = "memory")]
    store: String,
}

#[derive(serde::Deserialize)]
struct Login {
    user: String,
    password: String,
}

/// Takes as long as hashing a password does.
async fn is_password_right(user: &str, password: &str) -> bool {
    tokio::time::sleep(Duration::from_millis(50)).await;
    (user, password) == ("alice", "wonderland")
}

async fn login(
    State(per_user): State<Limiter>,
    Form(login): Form<Login>,
) -> Result<(StatusCode, &'static str), Refusal> {
    // Count the name as the account is looked up, or each spelling gets its own guesses.
    let user = login.user.trim().to_lowercase();
    // Held during the check, so that parallel guesses cannot outrun the limit. A permit that is
    // dropped unsettled counts as a failure.
    let attempt = per_user.try_acquire(&user, 1).await?;
    if !is_password_right(&user, &login.password).await {
        return Ok((StatusCode::UNAUTHORIZED, "wrong name or password\n"));
    }
    attempt.settle(0);
    if let Err(error) = per_user.reset(&user).await {
        eprintln!("the failed logins were not cleared: {error}");
    }
    Ok((StatusCode::OK, "welcome\n"))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Arguments::parse();
    let minute = Duration::from_millis(arguments.minute);
    let failures = |count| Limit::sliding_log(Rate::new(count, minute));
    let lock_outs = [minute, 10 * minute, 60 * minute];
    let policy = Policy::builder()
        .rule(
            Rule::new("per-address", Key::ip(), failures(20))
                .route("POST /login")
                .count_statuses([401])
                .block_for(lock_outs),
        )
        .rule(Rule::new("per-user", Key::manual(), failures(3)).settle(true).block_for(lock_outs))
        .build()?;
    let store = Store::from_url(&arguments.store)?.prefix("sluice:login:");
    let layer = RateLimitLayer::builder(policy).store(store).build()?;
    let app = Router::new()
        .route("/login", post(login))
        .with_state(layer.limiter("per-user")?)
        .layer(layer);

    let listener = tokio::net::TcpListener::bind(arguments.address).await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!(
        "Listening on {url}\nTry:    for i in 1 2 3 4; do curl -d 'user=alice&password=guess' {url}/login; done"
    );
    println!(
        "Expect: three times 401, then 429 for a minute. The next lock-out takes ten. The password is wonderland."
    );
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
