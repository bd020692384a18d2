//! Endpoints for support: list the blocked keys, and ban, release or reset one under any rule.

use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tower_sluice::{Error, Limiter, ParsedKey, RateLimitLayer};

type Failure = (StatusCode, String);

pub fn routes(layer: RateLimitLayer) -> Router {
    Router::new()
        .route("/blocked", get(blocked))
        .route("/block/{rule}/{key}/{seconds}", post(block))
        .route("/unblock/{rule}/{key}", post(unblock))
        .route("/reset/{rule}/{key}", post(reset))
        .with_state(layer)
        .layer(middleware::map_request(authenticate))
}

async fn authenticate(request: Request) -> Result<Request, StatusCode> {
    let is_admin =
        request.headers().get("authorization").is_some_and(|key| key == "Bearer admin-key");
    if is_admin { Ok(request) } else { Err(StatusCode::UNAUTHORIZED) }
}

async fn blocked(State(layer): State<RateLimitLayer>) -> Result<Json<Value>, Failure> {
    let (mut blocked, mut is_cut_short) = (Vec::new(), false);
    for rule in layer.snapshot().rules {
        let list = layer.limiter(&rule.name).map_err(failed)?.blocked().await.map_err(failed)?;
        is_cut_short |= list.is_cut_short;
        blocked.extend(list.keys.iter().map(|it| {
            json!({ "rule": rule.name, "key": it.key, "ban": it.is_ban, "seconds_left": it.time_left.as_secs() })
        }));
    }
    Ok(Json(json!({ "blocked": blocked, "cut_short": is_cut_short })))
}

async fn block(
    State(layer): State<RateLimitLayer>,
    Path((rule, key, seconds)): Path<(String, String, u64)>,
) -> Result<StatusCode, Failure> {
    let (limiter, key) = find(&layer, &rule, &key)?;
    limiter.block(key, Duration::from_secs(seconds)).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Keeps the count.
async fn unblock(
    State(layer): State<RateLimitLayer>,
    Path((rule, key)): Path<(String, String)>,
) -> Result<Json<Value>, Failure> {
    let (limiter, key) = find(&layer, &rule, &key)?;
    Ok(Json(json!({ "found": limiter.unblock(key).await.map_err(failed)? })))
}

/// Forgets the count, and lifts a block too.
async fn reset(
    State(layer): State<RateLimitLayer>,
    Path((rule, key)): Path<(String, String)>,
) -> Result<Json<Value>, Failure> {
    let (limiter, key) = find(&layer, &rule, &key)?;
    Ok(Json(json!({ "found": limiter.reset(key).await.map_err(failed)? })))
}

fn find(layer: &RateLimitLayer, rule: &str, key: &str) -> Result<(Limiter, ParsedKey), Failure> {
    let limiter =
        layer.limiter(rule).map_err(|error| (StatusCode::NOT_FOUND, error.to_string()))?;
    let key =
        limiter.parse_key(key).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    Ok((limiter, key))
}

fn failed(error: Error) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}
