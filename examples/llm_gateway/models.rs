//! Which model a request asks for. That is in its body, where a layer cannot see it.

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use serde::Deserialize;

/// Each model, and the requests a minute that one customer may send to it. The first is the default.
pub const MODELS: [(&str, u64); 2] = [("small", 600), ("large", 3)];
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Model(pub &'static str);

#[derive(Default, Deserialize)]
struct Prompt {
    model: Option<String>,
}

/// Runs before the limits. It accepts only known models, since each new name would get a fresh bucket.
pub async fn read_model(request: Request) -> Result<Request, (StatusCode, &'static str)> {
    let (mut head, body) = request.into_parts();
    let too_large = |_| (StatusCode::PAYLOAD_TOO_LARGE, "the body is over 1 MiB");
    let body = to_bytes(body, MAX_BODY_BYTES).await.map_err(too_large)?;
    let prompt =
        if body.is_empty() { Ok(Prompt::default()) } else { serde_json::from_slice(&body) };
    let asked = prompt.map_err(|_| (StatusCode::BAD_REQUEST, "expected a JSON object"))?.model;
    let known = MODELS.iter().find(|(name, _)| asked.as_ref().is_none_or(|asked| asked == name));
    let (name, _) = known.ok_or((StatusCode::NOT_FOUND, "expected the model small or large"))?;
    head.extensions.insert(Model(name));
    Ok(Request::from_parts(head, Body::from(body)))
}
