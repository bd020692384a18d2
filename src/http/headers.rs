//! The fields of draft-ietf-httpapi-ratelimit-headers-10, and the older `X-RateLimit-*`.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::config::policy::Headers;
use crate::engine::quota::{Quota, QuotaReport};
use crate::time::{FOREVER, SECOND, scale_down};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Structured fields allow 15 digits.
const MAX_NUMBER: u64 = 999_999_999_999_999;

/// Adds the headers of that `kind` to a response's.
pub(super) fn write_quota(kind: Headers, report: &QuotaReport, headers: &mut HeaderMap) {
    let Quota { count, period, remaining } = report.quota;
    // The headers count in whole seconds, so 5 in 100 ms is told as 50 in 1 s.
    let window = period.div_ceil(SECOND);
    let count =
        if window * SECOND == period { count } else { scale_down(count, window * SECOND, period) };
    let reset = (period > 0 && report.reset != FOREVER).then(|| report.reset.div_ceil(SECOND));

    if matches!(kind, Headers::Ietf | Headers::Both) {
        let mut field = Field { bytes: [0; _], length: 0 };
        let name_length = field.text(b"\"").text(report.rule.as_bytes()).text(b"\"").length;
        field.text(b";q=").number(count);
        match period {
            0 => field.text(b";qu=\"concurrent-requests\""),
            _ => field.text(b";w=").number(window),
        };
        field.append_to(headers, POLICY);

        field.length = name_length;
        field.text(b";r=").number(remaining);
        if let Some(reset) = reset {
            field.text(b";t=").number(reset);
        }
        field.append_to(headers, STATE);
    }
    // These hold one number each, so those of an inner layer stay as they are.
    if matches!(kind, Headers::Legacy | Headers::Both) && !headers.contains_key(LIMIT) {
        for (name, number) in [(LIMIT, Some(count)), (REMAINING, Some(remaining)), (RESET, reset)] {
            if let Some(number) = number {
                append(headers, name, number.into());
            }
        }
    }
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
    fn append_to(&self, headers: &mut HeaderMap, name: HeaderName) {
        if let Ok(value) = HeaderValue::from_bytes(&self.bytes[..self.length]) {
            append(headers, name, value);
        }
    }
}
