//! The service behind the limits.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::http::header::ACCEPT;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::any;
use futures_util::{StreamExt, stream};

pub fn routes() -> Router {
    Router::new()
        .route("/sleep/{ms}", any(sleep))
        .route("/stream/{ms}", any(slow_body))
        .route("/status/{code}", any(status))
        .fallback(anything_else)
}

/// A browser that opens the server's bare address is sent to the demo.
async fn anything_else(request: Request) -> Response {
    let accepted = || request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
    if request.uri().path() == "/" && accepted().is_some_and(|types| types.contains("text/html")) {
        return Redirect::temporary("/demo").into_response();
    }
    "ok\n".into_response()
}

async fn sleep(Path(ms): Path<u32>) -> &'static str {
    tokio::time::sleep(Duration::from_millis(ms.into())).await;
    "ok\n"
}

/// Ten dots, the first at once, and the line's end after `ms`.
async fn slow_body(Path(ms): Path<u32>) -> Body {
    let started = tokio::time::Instant::now();
    Body::from_stream(stream::iter(0..=10).then(move |tenth| async move {
        tokio::time::sleep_until(started + Duration::from_millis(ms.into()) * tenth / 10).await;
        Ok::<_, Infallible>(if tenth < 10 { "." } else { "\n" })
    }))
}

async fn status(Path(code): Path<u16>) -> Result<StatusCode, (StatusCode, &'static str)> {
    let status = StatusCode::from_u16(code).ok().filter(|status| !status.is_informational());
    status.ok_or((StatusCode::BAD_REQUEST, "expected a status from 200 to 999\n"))
}
