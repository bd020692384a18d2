//! The fields of draft-ietf-httpapi-ratelimit-headers-10, and the older `X-RateLimit-*`.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::limiter::Quota;
use crate::time::{FOREVER, SECOND, scale_down};

/// Which quota headers responses carry. `Retry-After` is sent with any of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit-Policy` and `RateLimit`, always as in draft 10.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, the last in seconds from now.
    Legacy,
    /// Both kinds.
    Both,
    /// None, which spares a passing request its only allocations.
    None,
}

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Structured fields allow 15 digits.
const LARGEST_NUMBER: u64 = 999_999_999_999_999;

impl Headers {
    pub(crate) fn write(self, quota: &Quota, headers: &mut HeaderMap) {
        let has_period = quota.period > 0;
        let window = quota.period.div_ceil(SECOND);
        let count = if quota.period.is_multiple_of(SECOND) {
            quota.count
        } else {
            scale_down(quota.count, window * SECOND, quota.period)
        };
        let reset = (has_period && quota.reset != FOREVER).then(|| quota.reset.div_ceil(SECOND));
        if matches!(self, Self::Ietf | Self::Both) {
            let mut field = Field::new(quota.rule);
            field.number(";q=", Some(count)).number(";w=", has_period.then_some(window));
            field
                .text(if has_period { "" } else { ";qu=\"concurrent-requests\"" })
                .append_to(headers, POLICY);
            Field::new(quota.rule)
                .number(";r=", Some(quota.remaining))
                .number(";t=", reset)
                .append_to(headers, STATE);
        }
        // These hold one number each, so those of an inner layer stay as they are.
        if matches!(self, Self::Legacy | Self::Both) && !headers.contains_key(LIMIT) {
            for (name, number) in
                [(LIMIT, Some(count)), (REMAINING, Some(quota.remaining)), (RESET, reset)]
            {
                headers.extend(number.map(|number| (name, HeaderValue::from(number))));
            }
        }
    }
}

/// A value built on the stack, with room for the longest name and numbers.
struct Field {
    bytes: [u8; 128],
    length: usize,
}

impl Field {
    #[inline]
    fn new(rule: &str) -> Self {
        let mut field = Self { bytes: [0; 128], length: 0 };
        field.text("\"").text(rule).text("\"");
        field
    }

    #[inline]
    fn text(&mut self, text: &str) -> &mut Self {
        self.bytes[self.length..][..text.len()].copy_from_slice(text.as_bytes());
        self.length += text.len();
        self
    }

    #[inline]
    fn number(&mut self, name: &str, number: Option<u64>) -> &mut Self {
        match number {
            Some(number) => {
                self.text(name).text(itoa::Buffer::new().format(number.min(LARGEST_NUMBER)))
            }
            None => self,
        }
    }

    #[inline]
    fn append_to(&self, headers: &mut HeaderMap, name: HeaderName) {
        // It fails only if the map is full, as a proxied response's could be.
        if let Ok(value) = HeaderValue::from_bytes(&self.bytes[..self.length]) {
            let _ = headers.try_append(name, value);
        }
    }
}
