//! The fields of draft-ietf-httpapi-ratelimit-headers-10, and the older `X-RateLimit-*`.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::algorithm::Algorithm;
use crate::engine::quota::Quota;
use crate::intern;
use crate::intern::Interned;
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
    /// None, which spares each response their allocations.
    None,
}

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Structured fields allow 15 digits.
const MAX_NUMBER: u64 = 999_999_999_999_999;

/// A rule's fields for a key that had used nothing, as most have not. Cloning them allocates nothing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UsualFields {
    policy: HeaderValue,
    state: HeaderValue,
    remaining_and_reset: (u64, Option<Nanos>),
}

impl UsualFields {
    pub(crate) fn of(rule: &'static str, algorithm: &Algorithm, cost: u64) -> &'static Self {
        static KNOWN: Interned<UsualFields> = Interned::new();
        let quota = Quota::after_first(rule, algorithm, cost);
        let lasting = |field: Field| HeaderValue::from_static(intern::text(field.as_str()));
        KNOWN.get(Self {
            policy: lasting(policy_field(&quota)),
            state: lasting(state_field(&quota)),
            remaining_and_reset: (quota.remaining, quota.reset),
        })
    }
}

impl Headers {
    /// `usual` are those of the quota's rule, unless a plan gave the numbers.
    pub(crate) fn write(self, quota: &Quota, usual: Option<&UsualFields>, headers: &mut HeaderMap) {
        if matches!(self, Self::Ietf | Self::Both) {
            append(headers, POLICY, usual.map(|usual| &usual.policy), || policy_field(quota));
            let usual =
                usual.filter(|usual| usual.remaining_and_reset == (quota.remaining, quota.reset));
            append(headers, STATE, usual.map(|usual| &usual.state), || state_field(quota));
        }
        // These hold one number each, so those of an inner layer stay as they are.
        if matches!(self, Self::Legacy | Self::Both) && !headers.contains_key(LIMIT) {
            for (name, number) in [
                (LIMIT, Some(count_in_whole_seconds(quota.count, quota.period))),
                (REMAINING, Some(quota.remaining)),
                (RESET, reset_seconds(quota)),
            ] {
                headers.extend(number.map(|number| (name, HeaderValue::from(number))));
            }
        }
    }
}

fn count_in_whole_seconds(count: u64, period: Nanos) -> u64 {
    if period == 0 { count } else { scale_down(count, period.next_multiple_of(SECOND), period) }
}

#[inline(always)]
fn append(
    headers: &mut HeaderMap,
    name: HeaderName,
    known: Option<&HeaderValue>,
    field: impl FnOnce() -> Field,
) {
    // Appending fails only if the map is full, as a proxied response's could be.
    let _ = match known {
        Some(value) => Some(headers.try_append(name, value.clone())),
        None => field().value().map(|value| headers.try_append(name, value)),
    };
}

fn reset_seconds(quota: &Quota) -> Option<u64> {
    (quota.period > 0 && quota.reset != Some(FOREVER)).then(|| quota.reset().div_ceil(SECOND))
}

fn state_field(quota: &Quota) -> Field {
    let mut field = Field::new(quota.rule);
    field.number(";r=", Some(quota.remaining)).number(";t=", reset_seconds(quota));
    field
}

fn policy_field(&Quota { rule, count, period, .. }: &Quota) -> Field {
    let mut field = Field::new(rule);
    field.number(";q=", Some(count_in_whole_seconds(count, period)));
    match period {
        0 => field.text(";qu=\"concurrent-requests\""),
        _ => field.number(";w=", Some(period.div_ceil(SECOND))),
    };
    field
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
                self.text(name).text(itoa::Buffer::new().format(number.min(MAX_NUMBER)))
            }
            None => self,
        }
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }

    #[inline]
    fn value(&self) -> Option<HeaderValue> {
        HeaderValue::from_bytes(&self.bytes[..self.length]).ok()
    }
}
