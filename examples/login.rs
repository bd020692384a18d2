//! Only failed logins count, per address and per user name. Each lock-out is longer than the last, and
//! a success clears the user's record.
//!
//! `cargo run --example login --features axum`

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Form, Router};
use tower_sluice::{Key, Limit, Limiter, Policy, Rate, RateLimitLayer, Refusal, Rule};

#[derive(serde::Deserialize)]
struct Login {
    user: String,
    password: String,
}

async fn login(
    State(per_user): State<Limiter>,
    Form(login): Form<Login>,
) -> Result<(StatusCode, &'static str), Refusal> {
    // Count the name as the account is looked up, or each spelling gets its own guesses.
    let user = login.user.trim().to_lowercase();
    // Charged before the check, so that parallel guesses cannot outrun the limit.
    per_user.try_acquire(&user, 1).await?;
    if (user.as_str(), login.password.as_str()) != ("alice", "wonderland") {
        return Ok((StatusCode::UNAUTHORIZED, "wrong name or password\n"));
    }
    if let Err(error) = per_user.reset(&user).await {
        eprintln!("the failed logins were not cleared: {error}");
    }
    Ok((StatusCode::OK, "welcome\n"))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The second argument makes a minute that many milliseconds, to watch the lock-outs grow.
    let minute =
        Duration::from_millis(std::env::args().nth(2).map_or(Ok(60_000), |text| text.parse())?);
    let failures = |count| Limit::sliding_log(Rate::new(count, minute));
    let lock_outs = [minute, 10 * minute, 60 * minute];
    let policy = Policy::builder()
        .rule(
            Rule::new("per-address", Key::ip(), failures(20))
                .route("POST /login")
                .count_statuses([401])
                .block_for(lock_outs),
        )
        .rule(Rule::new("per-user", Key::manual(), failures(3)).block_for(lock_outs))
        .build()?;
    let layer = RateLimitLayer::new(policy);
    let app = Router::new()
        .route("/login", post(login))
        .with_state(layer.limiter("per-user")?)
        .layer(layer);

    let listener =
        tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into()))
            .await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!(
        "Listening on {url}\nTry:    for i in 1 2 3 4; do curl -d 'user=alice&password=guess' {url}/login; done"
    );
    println!(
        "Expect: three times 401, then 429 for a minute. The next lock-out takes ten. The password is wonderland."
    );
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
