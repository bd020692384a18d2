//! Endpoints for support: list the blocked keys, and ban, release or reset one under any rule.
//! A key is a customer's name. Under the rule `model` it is the name and the model, as in `ada%20large`.

use std::num::NonZeroU64;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tower_sluice::{Error, Limiter, ParsedKey, RateLimitLayer};

use crate::customers;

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
    let (mut blocked, mut cut_short) = (Vec::new(), Vec::new());
    for rule in layer.snapshot().rules {
        let list = layer.limiter(&rule.name).map_err(failed)?.blocked().await.map_err(failed)?;
        cut_short.extend(list.is_cut_short.then(|| rule.name.clone()));
        blocked.extend(list.keys.iter().map(|it| {
            let (kind, left) = (if it.is_ban { "ban" } else { "lock-out" }, it.time_left.as_secs());
            json!({ "rule": rule.name, "key": it.key, "kind": kind, "seconds_left": left })
        }));
    }
    Ok(Json(json!({ "blocked": blocked, "cut_short": cut_short })))
}

async fn block(
    State(layer): State<RateLimitLayer>,
    Path((rule, key, seconds)): Path<(String, String, NonZeroU64)>,
) -> Result<StatusCode, Failure> {
    let (limiter, key) = find(&layer, &rule, &key)?;
    limiter.block(key, Duration::from_secs(seconds.get())).await.map_err(failed)?;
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
    // The rules count by name. An API key given here would ban nobody, and be stored and listed as a name.
    if !key.split(' ').next().is_some_and(customers::exists) {
        return Err((StatusCode::NOT_FOUND, "expected a customer's name, such as ada".to_owned()));
    }
    let key =
        limiter.parse_key(key).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    Ok((limiter, key))
}

fn failed(error: Error) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}
