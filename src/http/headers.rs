//! The fields of draft-ietf-httpapi-ratelimit-headers-10, and the older `X-RateLimit-*`.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use crate::config::Headers;
use crate::engine::{QuotaReport, Usage};
use crate::time::{FOREVER, Nanos, SECOND, scale_down};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

const EMPTY: HeaderValue = HeaderValue::from_static("");

/// Structured fields allow 15 digits.
const MAX_NUMBER: u64 = 999_999_999_999_999;

type WriteUsage = dyn Fn(&[(&str, Usage)], &mut HeaderMap) + Send + Sync;

/// The app's own way to write headers. See [`Builder::usage_headers`](crate::Builder::usage_headers).
#[derive(Clone)]
pub(crate) struct UsageHook(pub Arc<WriteUsage>);

impl UsageHook {
    pub(super) fn run<'a>(
        &self,
        usages: impl Iterator<Item = (&'a str, Usage)>,
        headers: &mut HeaderMap,
    ) {
        let usages: SmallVec<[_; 4]> = usages.collect();
        if !usages.is_empty() {
            self.0(&usages, headers);
        }
    }
}

/// What a response's quota headers will say.
pub(super) struct QuotaHeaders {
    kind: Headers,
    /// It begins with the rule's name in quotes, and so does `RateLimit`.
    policy: HeaderValue,
    name_length: usize,
    count: u64,
    period: Nanos,
    remaining: u64,
    reset: Nanos,
}

impl QuotaHeaders {
    /// `policy` is the report's [`policy_field`], which the caller may have at hand.
    #[inline]
    pub(super) fn new(kind: Headers, report: &QuotaReport<'_>, policy: HeaderValue) -> Self {
        let name_length = report.rule.len() + 2;
        let QuotaReport { count, period, remaining, reset, .. } = *report;
        Self { kind, policy, name_length, count, period, remaining, reset }
    }

    /// Is called once. It takes no ownership, which would cost a copy.
    #[inline]
    pub(super) fn append_to(&mut self, headers: &mut HeaderMap) {
        let Self { count, period, remaining, .. } = *self;
        let reset = (period > 0 && self.reset != FOREVER).then(|| self.reset.div_ceil(SECOND));
        if matches!(self.kind, Headers::Ietf | Headers::Both) {
            let mut state = Field::new();
            state.text(&self.policy.as_bytes()[..self.name_length]).text(b";r=").number(remaining);
            if let Some(reset) = reset {
                state.text(b";t=").number(reset);
            }
            append(headers, POLICY, std::mem::replace(&mut self.policy, EMPTY));
            append(headers, STATE, state.value());
        }
        // These hold one number each, so those of an inner layer stay as they are.
        if matches!(self.kind, Headers::Legacy | Headers::Both) && !headers.contains_key(LIMIT) {
            // A burst can be above the count, and clients subtract one of these from the other.
            let (limit, _) = in_whole_seconds(count, period);
            append(headers, LIMIT, limit.into());
            append(headers, REMAINING, remaining.min(limit).into());
            if let Some(reset) = reset {
                append(headers, RESET, reset.into());
            }
        }
    }
}

/// The value of `RateLimit-Policy`. It is the same for all requests under one rule and plan.
pub(super) fn policy_field(rule: &[u8], count: u64, period: Nanos) -> HeaderValue {
    let (count, seconds) = in_whole_seconds(count, period);
    let mut field = Field::new();
    field.text(b"\"").text(rule).text(b"\";q=").number(count);
    match seconds {
        0 => field.text(b";qu=\"concurrent-requests\"").value(),
        _ => field.text(b";w=").number(seconds).value(),
    }
}

/// The count and the period as headers can tell them: 5 in 100 ms becomes 50 in 1 s.
fn in_whole_seconds(count: u64, period: Nanos) -> (u64, u64) {
    let seconds = period.div_ceil(SECOND);
    (if period == 0 { count } else { scale_down(count, seconds * SECOND, period) }, seconds)
}

#[inline]
fn append(headers: &mut HeaderMap, name: HeaderName, value: HeaderValue) {
    // This fails only if the map is full, as a proxied response's could be.
    let _ = headers.try_append(name, value);
}

/// A value built on the stack, with room for the longest name and numbers.
struct Field {
    bytes: [u8; 128],
    length: usize,
}

impl Field {
    #[inline]
    fn new() -> Self {
        Self { bytes: [0; 128], length: 0 }
    }

    #[inline]
    fn text(&mut self, text: &[u8]) -> &mut Self {
        self.bytes[self.length..][..text.len()].copy_from_slice(text);
        self.length += text.len();
        self
    }

    #[inline]
    fn number(&mut self, number: u64) -> &mut Self {
        self.text(itoa::Buffer::new().format(number.min(MAX_NUMBER)).as_bytes())
    }

    #[inline]
    fn value(&self) -> HeaderValue {
        let value = HeaderValue::from_bytes(&self.bytes[..self.length]);
        value.expect("names and numbers are printable ASCII")
    }
}
