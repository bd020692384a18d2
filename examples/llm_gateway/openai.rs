//! Headers and errors in the form that OpenAI's clients know.

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Response};
use serde_json::json;
use tower_sluice::{Reason, Refusal, Usage};

pub fn usage_headers(rules: &[(&str, Usage)], headers: &mut HeaderMap) {
    for (rule, usage) in rules.iter().filter(|(rule, _)| matches!(*rule, "requests" | "tokens")) {
        for (field, value) in [
            ("limit", usage.limit().unwrap_or(u64::MAX).to_string()),
            ("remaining", usage.remaining().to_string()),
            ("reset", format!("{:.3}s", usage.reset_after().as_secs_f64())),
        ] {
            let name = HeaderName::try_from(format!("x-ratelimit-{field}-{rule}"));
            headers.extend(name.ok().zip(HeaderValue::try_from(value).ok()));
        }
    }
}

/// Keeps the usual status and headers, such as `Retry-After`.
pub fn error_response(
    refusal: &Refusal,
    mut usual: Response<Bytes>,
    estimate: u64,
) -> Response<Bytes> {
    // Clients give up for good on `insufficient_quota`, so estimates that are only held must not cause it.
    let is_spent =
        |month: Usage| month.limit().is_some_and(|limit| month.used() + estimate > limit);
    let code = match refusal.reason() {
        Reason::Blocked => "account_suspended",
        _ if refusal.usage("monthly").is_some_and(is_spent) => "insufficient_quota",
        _ => "rate_limit_exceeded",
    };
    let error = json!({ "message": refusal.to_string(), "type": refusal.rule(), "param": null, "code": code });
    usual.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    usual.map(|_| json!({ "error": error }).to_string().into())
}
