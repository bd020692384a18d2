//! For clients: backing off as the server asks, in a `tower::retry` policy or through a shared limiter.

mod asked_wait;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Request, Response, StatusCode};
use tokio::time::{Instant, Sleep};
use tower::retry::budget::{Budget, TpsBudget};

use self::asked_wait::asked_wait;
use crate::config::AsKey;
use crate::error::Error;
use crate::limiter::handle::Limiter;
use crate::time::nanos;

/// Retries HTTP requests after the time that the server asks for, or else with exponential back-off,
/// both with jitter. The time comes from `retry-after-ms` or `Retry-After`, or else from the reset
/// time of a spent quota in `RateLimit`, `RateLimit-Reset` or `X-RateLimit-Reset`.
///
/// Give it to `tower::retry::RetryLayer`; the request's body must be `Clone`.
///
/// Any request is repeated after a 429. An idempotent one is also repeated after a 502, 503 or 504,
/// or an error. When it gives up, the caller gets the last response or error.
///
/// ```
/// use tower::{ServiceBuilder, retry::RetryLayer};
/// use tower_sluice::RetryPolicy;
///
/// let client = ServiceBuilder::new().layer(RetryLayer::new(RetryPolicy::new().max_attempts(5)));
/// ```
///
/// # With reqwest
///
/// It works on the types of the `http` crate. A `reqwest::Client` has types of its own, so directly
/// round one it fails to compile ("the trait `Policy<…>` is not implemented"). Convert on the way:
///
/// ```no_run
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use tower::{ServiceBuilder, ServiceExt};
/// use tower_sluice::RetryPolicy;
///
/// let http = reqwest::Client::new();
/// let client = ServiceBuilder::new().retry(RetryPolicy::new()).service_fn(move |request: http::Request<String>| {
///     let http = http.clone();
///     async move { http.execute(request.try_into()?).await.map(http::Response::from) }
/// });
/// let request = http::Request::get("http://localhost:3000/").body(String::new())?;
/// let text = reqwest::Response::from(client.oneshot(request).await?).text().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct RetryPolicy {
    max_attempts: u32,
    max_time: Duration,
    backoff: Duration,
    budget: Arc<dyn Budget + Send + Sync>,
    // tower clones the policy for each request, so these are one request's.
    attempts: u32,
    started: Option<Instant>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        let (max_time, backoff) = (Duration::from_secs(30), Duration::from_millis(100));
        let budget = Arc::new(TpsBudget::default());
        Self { max_attempts: 4, max_time, backoff, budget, attempts: 0, started: None }
    }
}

impl RetryPolicy {
    /// A policy with the default bounds.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tries for one request, the first included. Default: 4.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// No try starts later than this after the first. If the server asks for a longer
    /// wait, it gives up at once. Default: 30 s.
    pub fn max_time(mut self, time: Duration) -> Self {
        self.max_time = time;
        self
    }

    /// The first wait where the server names none. It doubles with each try. Default: 100 ms.
    pub fn backoff(mut self, time: Duration) -> Self {
        self.backoff = time;
        self
    }

    /// Bounds the retries of all requests together. Default: tower's, 20% of requests plus 10 a second.
    pub fn budget(mut self, budget: impl Budget + Send + Sync + 'static) -> Self {
        self.budget = Arc::new(budget);
        self
    }

    /// Clients refused together are told the same time, so each adds a share of its own back-off.
    fn wait(&self, asked: Option<Duration>, left: Duration) -> Option<Duration> {
        let backoff = self.backoff.saturating_mul(2u32.saturating_pow(self.attempts - 1));
        let (least, spread) = asked.map_or((backoff / 2, backoff / 2), |asked| (asked, backoff));
        let spread = spread.min(left.checked_sub(least)?);
        Some(least.saturating_add(spread / 1024 * fastrand::u32(..1024)))
    }
}

impl<RequestBody: Clone, B, E> tower::retry::Policy<Request<RequestBody>, Response<B>, E>
    for RetryPolicy
{
    type Future = Sleep;

    fn retry(
        &mut self,
        request: &mut Request<RequestBody>,
        result: &mut Result<Response<B>, E>,
    ) -> Option<Sleep> {
        if self.attempts == 0 {
            self.budget.deposit();
        }
        self.attempts = self.attempts.saturating_add(1);
        let may_repeat = match result.as_ref().map(|response| response.status().as_u16()) {
            Ok(429) => true,
            Ok(502..=504) | Err(_) => request.method().is_idempotent(),
            Ok(_) => false,
        };
        if !may_repeat || self.attempts >= self.max_attempts {
            return None;
        }
        let left =
            self.max_time.checked_sub(self.started.get_or_insert_with(Instant::now).elapsed())?;
        let response = result.as_ref().ok();
        let asked = response.and_then(|response| asked_wait(response.status(), response.headers()));
        let wait = self.wait(asked, left)?;
        self.budget.withdraw().then(|| tokio::time::sleep(wait))
    }

    fn clone_request(&mut self, request: &Request<RequestBody>) -> Option<Request<RequestBody>> {
        // For a first try, tower calls this on the service's own policy and only then clones that.
        // So the time of the service's previous request is still here.
        if self.attempts == 0 {
            self.started = Some(Instant::now());
        }
        Some(request.clone())
    }
}

impl Limiter {
    /// Makes all who share this limiter pause as an upstream asks. If a response is a 429 or a 503 with
    /// a retry time, it blocks the key for that time, but no longer than `longest`. That is no
    /// [ban](Self::block): it does not apply under an unlimited plan, and is listed as a lock-out. It reads the same headers as [`RetryPolicy`].
    ///
    /// Returns whether it did, which is when the request is worth sending again.
    pub fn pause_as_asked<K: AsKey>(
        &self,
        key: K,
        status: StatusCode,
        headers: &HeaderMap,
        longest: Duration,
    ) -> impl Future<Output = Result<bool, Error>> + Send + use<K> {
        let asked =
            if let 429 | 503 = status.as_u16() { asked_wait(status, headers) } else { None };
        let pause = asked.map(|time| {
            let rule = self.rule()?;
            let (id, label) = (rule.key_id(&key), rule.label(|writer| key.write_key(writer)));
            Ok::<_, Error>((rule, id, label, nanos(time.min(longest))))
        });
        async move {
            let Some((rule, key, label, time)) = pause.transpose()? else { return Ok(false) };
            rule.pause(key, label, time)
                .await
                .map(|()| true)
                .map_err(|error| error.in_rule(&rule.name))
        }
    }
}

impl std::fmt::Debug for RetryPolicy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RetryPolicy")
            .field("max_attempts", &self.max_attempts)
            .field("max_time", &self.max_time)
            .finish_non_exhaustive()
    }
}
