//! The first view. The page asks for a whole volley at once, and we send each request through the
//! limited router as that visitor, and stream back what became of it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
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

use super::rules::Rules;

/// A status, and the sentence that the page shows.
type Problem = (StatusCode, String);

pub fn routes(rules: Rules) -> Router {
    Router::new()
        .route("/demo/rules", get(list_rules))
        .route("/demo/fire", post(fire))
        .route("/demo/refused", get(most_rejected))
        .with_state(Arc::new(rules))
}

#[derive(Deserialize)]
struct Volley {
    rule: String,
    /// The numbers that the visitor has changed, by their settings' names.
    changes: BTreeMap<String, String>,
    method: String,
    path: String,
    requests: u32,
    gap_ms: u32,
}

async fn list_rules(State(rules): State<Arc<Rules>>) -> Result<Json<Vec<toml::Table>>, Problem> {
    // The cause could quote a secret from the file.
    let problem = "The policy file cannot be used. The server's log says why.";
    rules.public().map(Json).map_err(|_| (StatusCode::CONFLICT, problem.to_owned()))
}

async fn fire(
    State(rules): State<Arc<Rules>>,
    visitor: ConnectInfo<SocketAddr>,
    Json(volley): Json<Volley>,
) -> Result<Body, Problem> {
    let request = Request::builder().method(&*volley.method).uri(&volley.path).extension(visitor);
    let is_small = volley.requests <= 60 && volley.gap_ms <= 1000 && volley.path.len() <= 1000;
    let request = request.body(()).ok().filter(|_| is_small).ok_or((
        StatusCode::BAD_REQUEST,
        "Expected a path, at most 60 requests, and a gap of at most 1000 ms.".to_owned(),
    ))?;
    let limited = rules.service(&volley.rule, &volley.changes).map_err(|cause| {
        (StatusCode::BAD_REQUEST, format!("These numbers cannot be used: {cause}"))
    })?;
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

async fn most_rejected(State(rules): State<Arc<Rules>>) -> Json<Vec<Value>> {
    let rules: Vec<_> = rules.snapshots().into_iter().flat_map(|it| it.rules).collect();
    Json(
        rules
            .iter()
            .flat_map(|rule| {
                rule.most_rejected.iter().map(|top| json!([rule.name, top.key, top.rejected]))
            })
            .collect(),
    )
}
