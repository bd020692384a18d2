//! What we need of gRPC's wire format, which is all in headers.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::algorithm::Completion;
use crate::config::whole_number;
use crate::time::{HOUR, MILLISECOND, MINUTE, Nanos, SECOND};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// The content type, if it is one of gRPC's or gRPC-Web's.
pub(super) fn content_type(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.get(CONTENT_TYPE).filter(|value| is_grpc_type(value))
}

/// This runs for every response. The content type is usually among the first headers, so a linear
/// search is quicker than hashing the name.
#[inline]
pub(super) fn is_grpc_response(headers: &HeaderMap) -> bool {
    let content_type = headers.iter().find(|(name, _)| **name == CONTENT_TYPE);
    content_type.is_some_and(|(_, value)| is_grpc_type(value))
}

#[inline]
fn is_grpc_type(value: &HeaderValue) -> bool {
    let (start, rest) = value.as_bytes().split_at_checked(16).unwrap_or_default();
    matches!(rest, [] | [b'+' | b'-' | b';', ..]) && start.eq_ignore_ascii_case(b"application/grpc")
}

/// `grpc-timeout`: up to 8 digits and a unit.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Nanos> {
    let (unit, digits) = headers.get(TIMEOUT)?.as_bytes().split_last()?;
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

/// Whether a call has failed before its first message, and so has its status in the headers.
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
