//! What the layer reads of gRPC, gRPC-Web and Connect. All of it is in a message's head or trailers.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use crate::algorithm::Completion;
use crate::config::{RequestHead, whole_number};
use crate::time::{HOUR, MILLISECOND, MINUTE, Nanos, SECOND};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const CONNECT_TIMEOUT: HeaderName = HeaderName::from_static("connect-timeout-ms");
const CONNECT_VERSION: HeaderName = HeaderName::from_static("connect-protocol-version");

/// The RPC protocol of a request. Where the answer must repeat the request's content type, it has that.
pub(super) enum Protocol<'a> {
    /// gRPC or gRPC-Web.
    Grpc(&'a HeaderValue),
    ConnectStream(&'a HeaderValue),
    ConnectUnary,
}

impl<'a> Protocol<'a> {
    /// `None` for plain HTTP.
    pub(super) fn of(request: &RequestHead<'a>) -> Option<Self> {
        let has_connect_query = || {
            let query = request.uri.query().unwrap_or_default();
            request.method == Method::GET && query.split('&').any(|pair| pair == "connect=v1")
        };
        match request.headers.get(CONTENT_TYPE) {
            Some(kind) if is_grpc_type(kind) => Some(Self::Grpc(kind)),
            Some(kind) if is_connect_stream_type(kind) => Some(Self::ConnectStream(kind)),
            // A unary call has an ordinary content type, such as `application/json`.
            _ if request.headers.contains_key(CONNECT_VERSION) || has_connect_query() => {
                Some(Self::ConnectUnary)
            }
            _ => None,
        }
    }
}

/// Whether a response is a stream of RPC messages, whose HTTP status is 200 even if the call fails.
///
/// This runs for every response. The content type is usually among the first headers, so a linear
/// search is quicker than hashing the name.
#[inline]
pub(super) fn is_stream(response: &HeaderMap) -> bool {
    let content_type = response.iter().find(|(name, _)| **name == CONTENT_TYPE);
    content_type.is_some_and(|(_, kind)| is_grpc_type(kind) || is_connect_stream_type(kind))
}

#[inline]
fn is_grpc_type(value: &HeaderValue) -> bool {
    let (start, rest) = value.as_bytes().split_at_checked(16).unwrap_or_default();
    matches!(rest, [] | [b'+' | b'-' | b';', ..]) && start.eq_ignore_ascii_case(b"application/grpc")
}

#[inline]
fn is_connect_stream_type(value: &HeaderValue) -> bool {
    let start = value.as_bytes().get(..20);
    start.is_some_and(|start| start.eq_ignore_ascii_case(b"application/connect+"))
}

/// How long the client will wait for its answer, if it says so.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Nanos> {
    let in_connect = || whole_number(headers.get(CONNECT_TIMEOUT)?.as_bytes());
    grpc_timeout(headers).or_else(|| Some(in_connect()?.saturating_mul(MILLISECOND)))
}

/// `grpc-timeout`: up to 8 digits and a unit.
fn grpc_timeout(headers: &HeaderMap) -> Option<Nanos> {
    let (unit, digits) = headers.get(GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let unit = match unit {
        _ if digits.len() > 8 => return None,
        b'H' => HOUR,
        b'M' => MINUTE,
        b'S' => SECOND,
        b'm' => MILLISECOND,
        b'u' => 1_000,
        b'n' => 1,
        _ => return None,
    };
    Some(whole_number(digits)?.saturating_mul(unit))
}

/// Whether a gRPC call has failed before its first message, and so has its status in the headers.
pub(super) fn is_error(headers: &HeaderMap) -> bool {
    headers.get(STATUS).is_some_and(|status| status != "0")
}

/// How the call ended, by `grpc-status`. `None` if these headers or trailers have no status.
pub(super) fn completion(headers: &HeaderMap) -> Option<Completion> {
    Some(match whole_number(headers.get(STATUS)?.as_bytes()) {
        Some(4) => Completion::TimedOut,
        Some(8) => Completion::Throttled,
        Some(14) => Completion::Unavailable,
        // Unknown, internal, and data loss.
        Some(2 | 13 | 15) => Completion::Failed,
        _ => Completion::Succeeded,
    })
}

/// Whether `path` has the form `/package.Service/Method`.
pub(super) fn is_method_path(path: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte))
    };
    let names = path.strip_prefix('/').and_then(|path| path.split_once('/'));
    names.is_some_and(|(service, method)| is_name(service) && is_name(method))
}
