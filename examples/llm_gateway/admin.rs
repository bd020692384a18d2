//! Endpoints for support: block a key under any rule, or reset it.

use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tower_sluice::{Error, Limiter, ParsedKey, RateLimitLayer};

type Failure = (StatusCode, String);

pub fn routes(layer: RateLimitLayer) -> Router {
    Router::new()
        .route("/block/{rule}/{key}/{seconds}", post(block))
        .route("/reset/{rule}/{key}", post(reset))
        .with_state(layer)
        .layer(middleware::map_request(authenticate))
}

async fn authenticate(request: Request) -> Result<Request, StatusCode> {
    let is_admin =
        request.headers().get("authorization").is_some_and(|key| key == "Bearer admin-key");
    if is_admin { Ok(request) } else { Err(StatusCode::UNAUTHORIZED) }
}

async fn block(
    State(layer): State<RateLimitLayer>,
    Path((rule, key, seconds)): Path<(String, String, u64)>,
) -> Result<StatusCode, Failure> {
    let (limiter, key) = find(&layer, &rule, &key)?;
    limiter.block(key, Duration::from_secs(seconds)).await.map_err(unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lifts a block too.
async fn reset(
    State(layer): State<RateLimitLayer>,
    Path((rule, key)): Path<(String, String)>,
) -> Result<Json<Value>, Failure> {
    let (limiter, key) = find(&layer, &rule, &key)?;
    Ok(Json(json!({ "found": limiter.reset(key).await.map_err(unavailable)? })))
}

fn find(layer: &RateLimitLayer, rule: &str, key: &str) -> Result<(Limiter, ParsedKey), Failure> {
    let limiter =
        layer.limiter(rule).map_err(|error| (StatusCode::NOT_FOUND, error.to_string()))?;
    let key =
        limiter.parse_key(key).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    Ok((limiter, key))
}

fn unavailable(error: Error) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}
