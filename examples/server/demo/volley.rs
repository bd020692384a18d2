//! The first view. The page asks for a whole volley at once, and we send each request through the
//! limited router as that visitor, and stream back what became of it.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{ConnectInfo, State};
use axum::http::{Request, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use tower::ServiceExt;
use tower_sluice::RateLimitLayer;

pub fn routes(limited: Router, layer: RateLimitLayer) -> Router {
    Router::new()
        .route("/demo/fire", post(fire).with_state(limited))
        .route("/demo/refused", get(most_rejected).with_state(layer))
}

#[derive(Deserialize)]
struct Volley {
    path: String,
    requests: u32,
    gap_ms: u32,
}

async fn fire(
    State(limited): State<Router>,
    visitor: ConnectInfo<SocketAddr>,
    Json(volley): Json<Volley>,
) -> Result<Body, (StatusCode, &'static str)> {
    let request =
        Request::get(&volley.path).extension(visitor).body(()).ok().filter(|_| {
            volley.requests <= 60 && volley.gap_ms <= 1000 && volley.path.len() <= 1000
        });
    let request = request.ok_or((
        StatusCode::BAD_REQUEST,
        "expected a path, at most 60 requests, and a gap of at most 1000 ms",
    ))?;
    let started = Instant::now();
    let one = |number: u32| {
        let (limited, request) = (limited.clone(), request.clone());
        async move {
            tokio::time::sleep_until(
                started + Duration::from_millis((number * volley.gap_ms).into()),
            )
            .await;
            let sent = started.elapsed();
            let Ok(response) = limited.oneshot(request.map(|()| Body::empty())).await;
            let answered = started.elapsed();
            let (head, body) = response.into_parts();
            axum::body::to_bytes(body, 1 << 16).await?;
            let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
            let [sent, answered, ended] =
                [sent, answered, started.elapsed()].map(|time| time.as_secs_f64() * 1e3);
            let (status, quota, retry_ms) =
                (head.status.as_u16(), header("ratelimit"), header("retry-after-ms"));
            Ok::<_, axum::Error>(format!(
                "{}\n",
                json!({ "sent": sent, "answered": answered, "ended": ended, "status": status, "quota": quota, "retry_ms": retry_ms })
            ))
        }
    };
    Ok(Body::from_stream((0..volley.requests).map(one).collect::<FuturesUnordered<_>>().boxed()))
}

async fn most_rejected(State(layer): State<RateLimitLayer>) -> Json<Vec<Value>> {
    let rules = layer.snapshot().rules;
    Json(
        rules
            .iter()
            .flat_map(|rule| {
                rule.most_rejected.iter().map(|top| json!([rule.name, top.key, top.rejected]))
            })
            .collect(),
    )
}
