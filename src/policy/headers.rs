//! The fields of draft-ietf-httpapi-ratelimit-headers-10, and the older `X-RateLimit-*`.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::limiter::Quota;
use crate::time::{FOREVER, Nanos, SECOND, scale_down};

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
    /// `known_policy` spares formatting and allocating the field that does not change.
    pub(crate) fn write(
        self,
        quota: &Quota,
        known_policy: Option<&'static str>,
        headers: &mut HeaderMap,
    ) {
        let reset =
            (quota.period > 0 && quota.reset != FOREVER).then(|| quota.reset.div_ceil(SECOND));
        if matches!(self, Self::Ietf | Self::Both) {
            let policy = known_policy
                .map(HeaderValue::from_static)
                .or_else(|| policy_field(quota.rule, (quota.count, quota.period)).value());
            let state = Field::new(quota.rule)
                .number(";r=", Some(quota.remaining))
                .number(";t=", reset)
                .value();
            // Appending fails only if the map is full, as a proxied response's could be.
            let _ = policy.map(|value| headers.try_append(POLICY, value));
            let _ = state.map(|value| headers.try_append(STATE, value));
        }
        // These hold one number each, so those of an inner layer stay as they are.
        if matches!(self, Self::Legacy | Self::Both) && !headers.contains_key(LIMIT) {
            for (name, number) in [
                (LIMIT, Some(count_in_whole_seconds(quota.count, quota.period))),
                (REMAINING, Some(quota.remaining)),
                (RESET, reset),
            ] {
                headers.extend(number.map(|number| (name, HeaderValue::from(number))));
            }
        }
    }
}

fn count_in_whole_seconds(count: u64, period: Nanos) -> u64 {
    if period == 0 { count } else { scale_down(count, period.next_multiple_of(SECOND), period) }
}

pub(super) fn policy_field(rule: &str, (count, period): (u64, Nanos)) -> Field {
    let mut field = Field::new(rule);
    field.number(";q=", Some(count_in_whole_seconds(count, period)));
    match period {
        0 => field.text(";qu=\"concurrent-requests\""),
        _ => field.number(";w=", Some(period.div_ceil(SECOND))),
    };
    field
}

/// A value built on the stack, with room for the longest name and numbers.
pub(super) struct Field {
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

    pub(super) fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }

    #[inline]
    fn value(&self) -> Option<HeaderValue> {
        HeaderValue::from_bytes(&self.bytes[..self.length]).ok()
    }
}
