//! The fields of draft-ietf-httpapi-ratelimit-headers-10, and the older `X-RateLimit-*`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::config::Headers;
use crate::engine::Usage;
use crate::sync::lock;
use crate::time::{FOREVER, Nanos, SECOND, scale_down};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Structured fields allow 15 digits.
const MAX_NUMBER: u64 = 999_999_999_999_999;
/// How many values of `RateLimit-Policy` a process keeps for good. That is at most 600 kB.
const MAX_INTERNED: usize = 4096;

/// The most bytes in a header value, with the longest rule name and numbers.
const MAX_LENGTH: usize = 128;
const PRINTABLE: &str = "names and numbers are printable ASCII";

/// `00` to `99`.
const DIGIT_PAIRS: [[u8; 2]; 100] = {
    let (mut pairs, mut number) = ([[0; 2]; 100], 0);
    while number < 100 {
        pairs[number as usize] = [b'0' + number / 10, b'0' + number % 10];
        number += 1;
    }
    pairs
};

/// The app's own way to write headers. See [`Builder::usage_headers`](crate::Builder::usage_headers).
pub(crate) type UsageHook = Arc<dyn Fn(&[(&str, Usage)], &mut HeaderMap) + Send + Sync>;

/// The part of the quota headers that is the same for all requests under one rule and plan.
#[derive(Clone)]
pub(super) struct PlanHeaders {
    /// The value of `RateLimit-Policy`.
    policy: HeaderValue,
    /// The length of the rule's name in quotes, with which both `policy` and `RateLimit` begin.
    name_length: usize,
    /// The count, and the period in seconds, which is 0 for slots.
    rate: (u64, u64),
}

/// A plan's headers, which every response clones. A listed plan's headers are interned and never freed,
/// so that a clone touches no reference count, which all threads would write.
#[derive(Clone)]
pub(super) enum PlanHeadersRef {
    Interned(&'static PlanHeaders),
    Own(Box<PlanHeaders>),
}

impl PlanHeadersRef {
    pub(super) fn new(rule: &str, (count, period): (u64, Nanos), counts_bytes: bool) -> Self {
        let (rate, mut buffer) = (in_whole_seconds(count, period), [0; MAX_LENGTH]);
        let mut field = ReverseWriter::new(&mut buffer);
        if rate.1 > 0 {
            field = field.number(rate.1).text(b";w=");
        }
        if counts_bytes {
            field = field.text(b";qu=\"content-bytes\"");
        } else if rate.1 == 0 {
            field = field.text(b";qu=\"concurrent-requests\"");
        }
        let policy = field.number(rate.0).text(b"\";q=").text(rule.as_bytes()).text(b"\"").value();
        Self::Own(Box::new(PlanHeaders { policy, name_length: rule.len() + 2, rate }))
    }

    /// Interns the headers, unless the process has already interned [`MAX_INTERNED`] other values.
    pub(super) fn intern(self) -> Self {
        static INTERNED: Mutex<BTreeMap<&str, &PlanHeaders>> = Mutex::new(BTreeMap::new());
        let Self::Own(own) = &self else { return self };
        let (text, mut interned) = (own.policy.to_str().expect(PRINTABLE), lock(&INTERNED));
        if interned.len() < MAX_INTERNED && !interned.contains_key(text) {
            let text = text.to_owned().leak();
            let lasting = PlanHeaders { policy: HeaderValue::from_static(text), ..**own };
            interned.insert(text, Box::leak(Box::new(lasting)));
        }
        interned.get(text).copied().map_or(self, Self::Interned)
    }
}

/// What a response's quota headers will say.
pub(super) struct QuotaHeaders {
    pub kind: Headers,
    pub plan: PlanHeadersRef,
    pub remaining: u64,
    /// The time over which to spread what remains, or until a refused request would pass.
    /// `FOREVER` if it never would.
    pub reset: Nanos,
}

impl QuotaHeaders {
    #[inline]
    pub(super) fn append_to(&self, headers: &mut HeaderMap) {
        let Self { kind, remaining, reset, .. } = *self;
        let PlanHeaders { policy, name_length, rate: (limit, seconds) } = match &self.plan {
            PlanHeadersRef::Interned(plan) => *plan,
            PlanHeadersRef::Own(plan) => plan,
        };
        let reset = (*seconds > 0 && reset != FOREVER).then(|| reset.div_ceil(SECOND));
        if matches!(kind, Headers::Ietf | Headers::Both) {
            let mut buffer = [0; MAX_LENGTH];
            let mut state = ReverseWriter::new(&mut buffer);
            if let Some(reset) = reset {
                state = state.number(reset).text(b";t=");
            }
            state = state.number(remaining).text(b";r=").text(&policy.as_bytes()[..*name_length]);
            // `POLICY` is appended first, since the CPU stalls if `state` is read right after it is written.
            append(headers, POLICY, policy.clone());
            append(headers, STATE, state.value());
        }
        // The legacy headers hold one number each, so an inner layer's are left as they are.
        if matches!(kind, Headers::Legacy | Headers::Both) && !headers.contains_key(LIMIT) {
            append(headers, LIMIT, (*limit).into());
            // A burst can exceed the count, but clients compute limit minus remaining, so cap `remaining`.
            append(headers, REMAINING, remaining.min(*limit).into());
            reset.into_iter().for_each(|reset| append(headers, RESET, reset.into()));
        }
    }
}

/// The count and the period in whole seconds, as the headers need: 5 in 100 ms becomes 50 in 1 s.
fn in_whole_seconds(count: u64, period: Nanos) -> (u64, u64) {
    let seconds = period.div_ceil(SECOND);
    (if period == 0 { count } else { scale_down(count, seconds * SECOND, period) }, seconds)
}

#[inline]
fn append(headers: &mut HeaderMap, name: HeaderName, value: HeaderValue) {
    // This fails only if the map is full, as a proxied response's could be.
    let _ = headers.try_append(name, value);
}

/// A header's value, built on the stack from right to left, the order in which a number's digits are
/// computed. Each call prepends its part.
struct ReverseWriter<'a> {
    buffer: &'a mut [u8; MAX_LENGTH],
    start: usize,
}

impl<'a> ReverseWriter<'a> {
    #[inline]
    fn new(buffer: &'a mut [u8; MAX_LENGTH]) -> Self {
        Self { buffer, start: MAX_LENGTH }
    }

    #[inline]
    fn text(mut self, text: &[u8]) -> Self {
        self.start -= text.len();
        self.buffer[self.start..][..text.len()].copy_from_slice(text);
        self
    }

    #[inline]
    fn number(mut self, number: u64) -> Self {
        let mut rest = number.min(MAX_NUMBER);
        while rest >= 100 {
            (self, rest) = (self.text(&DIGIT_PAIRS[(rest % 100) as usize]), rest / 100);
        }
        self = self.text(&DIGIT_PAIRS[rest as usize]);
        self.start += usize::from(rest < 10);
        self
    }

    #[inline]
    fn value(self) -> HeaderValue {
        HeaderValue::from_bytes(&self.buffer[self.start..]).expect(PRINTABLE)
    }
}
