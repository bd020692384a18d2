//! How long a response asks its client to wait, in any of the headers that servers use for that.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};

use crate::clock::Clock;
use crate::http::refusal::RETRY_AFTER_MS;

/// A reset time from here up is a Unix time, in September 2001 or later, and not a wait of 31 years.
const FIRST_UNIX_SECONDS: f64 = 1e9;
const FIRST_UNIX_MILLISECONDS: f64 = 1e12;

pub(super) fn asked_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    // By the server's own clock where it tells it, since ours may differ.
    let now = || {
        let date = text(DATE.as_str()).and_then(|text| httpdate::parse_http_date(text).ok());
        date.unwrap_or_else(|| SystemTime::UNIX_EPOCH + Duration::from_nanos(Clock::tokio().now()))
    };
    let until_date = |text| {
        Some(httpdate::parse_http_date(text).ok()?.duration_since(now()).unwrap_or_default())
    };
    let retry_after = text(RETRY_AFTER.as_str());
    let stated = (text(RETRY_AFTER_MS.as_str()).and_then(number).map(|ms| seconds(ms / 1000.0)))
        .or_else(|| retry_after.and_then(number).map(seconds))
        .or_else(|| until_date(retry_after?));
    if stated.is_some() {
        return stated;
    }

    let pairs = [
        ("ratelimit-remaining", "ratelimit-reset"),
        ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ];
    let separate =
        pairs.map(|(remaining, reset)| Quota { remaining: text(remaining), reset: text(reset) });
    let lines = headers.get_all("ratelimit").iter().filter_map(|line| line.to_str().ok());
    let until_reset = |reset| {
        let unix_time = match number(reset) {
            Some(time @ FIRST_UNIX_MILLISECONDS..) => seconds(time / 1000.0),
            Some(time @ FIRST_UNIX_SECONDS..) => seconds(time),
            Some(time) => return Some(seconds(time)),
            None => return until_date(reset),
        };
        Some(unix_time.saturating_sub(now().duration_since(SystemTime::UNIX_EPOCH).ok()?))
    };
    // These headers come with every response. A quota with something left is not what has refused.
    let is_spent = |quota: &Quota<'_>| match quota.remaining.and_then(number) {
        Some(remaining) => remaining < 1.0,
        None => status == StatusCode::TOO_MANY_REQUESTS,
    };
    let spent = lines.flat_map(quotas_in).chain(separate).filter(is_spent);
    spent.filter_map(|quota| until_reset(quota.reset?)).max()
}

struct Quota<'a> {
    remaining: Option<&'a str>,
    reset: Option<&'a str>,
}

/// Reads `"a";r=0;t=7, "b";r=5;t=60`, and `limit=10, remaining=0, reset=7` as in draft 7.
fn quotas_in(line: &str) -> impl Iterator<Item = Quota<'_>> {
    let quota = |text, separator, names: [&str; 2]| {
        let [remaining, reset] = names.map(|name| {
            str::split(text, separator).find_map(|part| part.trim().strip_prefix(name))
        });
        Quota { remaining, reset }
    };
    let items = line.split(',').map(move |item| quota(item, ';', ["r=", "t="]));
    items.chain([quota(line, ',', ["remaining=", "reset="])])
}

/// Digits, perhaps with a fraction.
fn number(text: &str) -> Option<f64> {
    text.parse()
        .ok()
        .filter(|_| text.bytes().all(|byte| byte.is_ascii_digit() || b"+.".contains(&byte)))
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
