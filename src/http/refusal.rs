//! The one place where a [`Refusal`] becomes an HTTP, gRPC or Connect response.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use smallvec::SmallVec;

use super::headers::{PlanHeadersRef, QuotaHeaders, UsageHook};
use super::rpc::{self, Protocol};
use crate::config::{Headers, RequestHead};
use crate::engine::{Refusal, Usage};
use crate::reason::Reason;
use crate::time::{FOREVER, MILLISECOND, Nanos, SECOND, nanos};

pub(crate) const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const PUSHBACK: &str = "grpc-retry-pushback-ms";

pub(crate) type Rewrite = Arc<dyn Fn(&Refusal, Response<Bytes>) -> Response<Bytes> + Send + Sync>;

/// How one layer answers a refusal.
#[derive(Clone, Default)]
pub(crate) struct RefusalStyle {
    pub headers: Headers,
    pub usage_hook: Option<UsageHook>,
    pub rewrite: Option<Rewrite>,
}

/// Returns a layer's current style. A refusal by one of that layer's limiters carries it.
pub(crate) struct StyleSource(pub Box<dyn Fn() -> RefusalStyle + Send + Sync>);

impl RefusalStyle {
    /// Answers in the protocol of the `request`.
    pub(crate) fn answer(&self, refusal: Refusal, request: &RequestHead<'_>) -> Response<Bytes> {
        let response = match Protocol::of(request) {
            Some(Protocol::Grpc(content_type)) => grpc_response(&refusal, content_type),
            Some(Protocol::ConnectStream(content_type)) => connect_stream(&refusal, content_type),
            Some(Protocol::ConnectUnary) => connect_response(&refusal),
            None => return self.answer_http(refusal),
        };
        self.finish(response, refusal)
    }

    fn answer_http(&self, refusal: Refusal) -> Response<Bytes> {
        let response = http_response(&refusal);
        let Some(rewrite) = &self.rewrite else { return self.finish(response, refusal) };
        let mut response = rewrite(&refusal, self.finish(response, refusal.clone()));
        response.extensions_mut().insert(refusal);
        response
    }

    /// Adds the quota headers, and the refusal as an extension. The extension tells outer breakers, and
    /// users' logging, that this crate made the response.
    fn finish(&self, mut response: Response<Bytes>, refusal: Refusal) -> Response<Bytes> {
        if let Some((rule, usage)) = refusal.slowest_rule() {
            let plan = PlanHeadersRef::new(rule, usage.rate, usage.counts_bytes);
            let remaining = usage.remaining();
            let reset = refusal.retry_after().map_or(FOREVER, |wait| nanos(wait).max(1));
            QuotaHeaders { kind: self.headers, plan, remaining, reset }
                .append_to(response.headers_mut());
        }
        self.run_usage_hook(refusal.usages(), response.headers_mut());
        response.extensions_mut().insert(refusal);
        response
    }

    pub(super) fn run_usage_hook<'a>(
        &self,
        usages: impl Iterator<Item = (&'a str, Usage)>,
        headers: &mut HeaderMap,
    ) {
        let Some(hook) = &self.usage_hook else { return };
        let usages: SmallVec<[_; 4]> = usages.collect();
        if !usages.is_empty() {
            hook(&usages, headers);
        }
    }
}

/// The HTTP status, gRPC's code, and Connect's name for that code.
fn statuses(reason: Reason) -> (StatusCode, u16, &'static str) {
    const UNAVAILABLE: (StatusCode, u16, &str) =
        (StatusCode::SERVICE_UNAVAILABLE, 14, "unavailable");
    match reason {
        Reason::OverLimit | Reason::NeverFits | Reason::Blocked => {
            (StatusCode::TOO_MANY_REQUESTS, 8, "resource_exhausted")
        }
        Reason::Shed | Reason::Overloaded | Reason::BreakerOpen | Reason::StoreDown => UNAVAILABLE,
        Reason::TooManyWaiters | Reason::TooManyKeys | Reason::Closed => UNAVAILABLE,
        Reason::MissingKey => (StatusCode::BAD_REQUEST, 3, "invalid_argument"),
        Reason::MissingPeerAddress | Reason::NeedsAsync | Reason::NeedlessKey => {
            (StatusCode::INTERNAL_SERVER_ERROR, 13, "internal")
        }
    }
}

/// The retry time in `unit`s, rounded up and never 0.
fn retry_in(refusal: &Refusal, unit: Nanos) -> Option<u64> {
    refusal.retry_after().map(|wait| nanos(wait).div_ceil(unit).max(1))
}

fn http_response(refusal: &Refusal) -> Response<Bytes> {
    let (status, ..) = statuses(refusal.reason());
    let kind = match status.as_u16() {
        429 => "https://iana.org/assignments/http-problem-types#quota-exceeded",
        503 => "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity",
        _ => "about:blank",
    };
    // Neither a rule's name nor our own words need escaping in JSON.
    let (title, code) = (status.canonical_reason().unwrap_or_default(), status.as_str());
    let mut body = String::with_capacity(256);
    body.extend([r#"{"type":""#, kind, r#"","title":""#, title, r#"","status":"#, code]);
    body.extend([r#","detail":"rule "#, refusal.rule(), ": ", refusal.reason().text()]);
    body.push_str(r#"","violated-policies":["#);
    for (index, rule) in refusal.violated_rules().enumerate() {
        body.extend([if index == 0 { "\"" } else { ",\"" }, rule, "\""]);
    }
    body.push_str("]}");
    with_retry_time(
        refusal,
        status,
        HeaderValue::from_static("application/problem+json"),
        body.into(),
    )
}

/// A Connect client takes a 429 without this body for `unavailable`.
fn connect_response(refusal: &Refusal) -> Response<Bytes> {
    let (status, content_type) =
        (statuses(refusal.reason()).0, HeaderValue::from_static("application/json"));
    with_retry_time(refusal, status, content_type, connect_error(refusal).into())
}

/// A stream that has only its closing message: a flag, a length, and the error.
fn connect_stream(refusal: &Refusal, content_type: &HeaderValue) -> Response<Bytes> {
    const END_OF_STREAM: u8 = 0b10;
    let message = format!(r#"{{"error":{}}}"#, connect_error(refusal));
    let length = (message.len() as u32).to_be_bytes();
    let body = [&[END_OF_STREAM][..], &length, message.as_bytes()].concat();
    with_retry_time(refusal, StatusCode::OK, content_type.clone(), body.into())
}

fn connect_error(refusal: &Refusal) -> String {
    format!(r#"{{"code":"{}","message":"{refusal}"}}"#, statuses(refusal.reason()).2)
}

fn with_retry_time(
    refusal: &Refusal,
    status: StatusCode,
    content_type: HeaderValue,
    body: Bytes,
) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type);
    for (name, unit) in [(RETRY_AFTER, SECOND), (RETRY_AFTER_MS, MILLISECOND)] {
        headers.extend(retry_in(refusal, unit).map(|wait| (name, HeaderValue::from(wait))));
    }
    response
}

/// "Trailers-only": the status travels in the headers, and there is no body.
fn grpc_response(refusal: &Refusal, content_type: &HeaderValue) -> Response<Bytes> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type.clone());
    headers.insert(rpc::STATUS, statuses(refusal.reason()).1.into());
    if let Ok(message) = utf8_percent_encode(&refusal.to_string(), ESCAPED).to_string().try_into() {
        headers.insert("grpc-message", message);
    }
    headers.insert(PUSHBACK, pushback(refusal).into());
    response
}

/// The value of `grpc-retry-pushback-ms`. Clients read 32 bits, and a negative number as "do not retry".
fn pushback(refusal: &Refusal) -> i32 {
    retry_in(refusal, MILLISECOND).map_or(-1, |wait| wait.try_into().unwrap_or(i32::MAX))
}

/// The HTTP answer of the layer that the limiter belongs to.
impl<B: From<Bytes>> From<Refusal> for Response<B> {
    fn from(mut refusal: Refusal) -> Self {
        let style = refusal.take_style();
        let source = style.as_ref().and_then(|style| style.downcast_ref::<StyleSource>());
        let style = source.map(|source| source.0()).unwrap_or_default();
        style.answer_http(refusal).map(B::from)
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refusal {
    fn into_response(self) -> axum::response::Response {
        self.into()
    }
}

#[cfg(feature = "tonic")]
impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        let (_, code, _) = statuses(refusal.reason());
        let mut status = Self::new(i32::from(code).into(), refusal.to_string());
        status.metadata_mut().insert(PUSHBACK, pushback(&refusal).into());
        status.set_source(Arc::new(refusal));
        status
    }
}

/// Whether a response is a refusal by this crate, further in.
pub(crate) fn is_refusal(extensions: &http::Extensions) -> bool {
    #[cfg(feature = "tonic")]
    if let Some(source) = extensions.get::<tonic::Status>().and_then(std::error::Error::source)
        && source.is::<Refusal>()
    {
        return true;
    }
    extensions.get::<Refusal>().is_some()
}
