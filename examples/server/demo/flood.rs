//! The second view. A noisy tenant floods `/busy/{ms}` while a quiet one keeps its pace. Each request
//! is sent twice: through the layer to the server's backend, and straight to a copy of that backend.
//! So the page can compare the two, and the unprotected flood harms nobody else.
//!
//! A flood lasts as long as its WebSocket, which brings the visitor's settings and takes back reports.
//! Its work is bounded: one flood at a time, for [`MAX_DURATION`], at [`MAX_RATE`] for each tenant.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use axum::extract::{ConnectInfo, State, WebSocketUpgrade};
use axum::http::header::{HOST, ORIGIN};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until, timeout};
use tower_sluice::RateLimitLayer;

use super::traffic::{Tenant, Traffic};
use crate::backend::Backend;

const MAX_DURATION: Duration = Duration::from_secs(60);
/// Requests a second, however many workers there are.
const MAX_RATE: f64 = 1000.0;
const MAX_MESSAGE_BYTES: usize = 256;
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// How long to wait for a closing socket: this one, or that of a flood that was just stopped.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// Rates are multiples of the capacity at this much work, so slower work leaves them as they are.
const USUAL_WORK_MS: u32 = 100;
/// Under a quarter of the capacity even at the slowest work. That is within a fair share also while
/// the limit dips to measure the backend.
const QUIET_LOAD: f64 = 0.075;
/// The rule of the bundled policy whose limit the page draws.
const RULE: &str = "backend";

struct Demo {
    limited: Router,
    layer: RateLimitLayer,
    backend: Arc<Backend>,
    /// Held by the flood that is running.
    running: Mutex<()>,
}

#[derive(Deserialize)]
struct Settings {
    /// The noisy tenant's rate, as a multiple of the usual capacity.
    load: f64,
    work_ms: u32,
}

impl Settings {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match serde_json::from_str::<Self>(text) {
            Ok(new) if (0.1..=10.0).contains(&new.load) && (10..=300).contains(&new.work_ms) => {
                Ok(new)
            }
            _ => Err("expected a load from 0.1 to 10, and a work_ms from 10 to 300"),
        }
    }
}

pub fn routes(limited: Router, layer: RateLimitLayer, backend: Arc<Backend>) -> Router {
    let demo = Demo { limited, layer, backend, running: Mutex::new(()) };
    Router::new().route("/demo/flood", get(upgrade)).with_state(Arc::new(demo))
}

async fn upgrade(
    State(demo): State<Arc<Demo>>,
    visitor: ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    socket: WebSocketUpgrade,
) -> Response {
    if is_from_another_site(&headers) {
        return (StatusCode::FORBIDDEN, "only this server's own page may start a flood\n")
            .into_response();
    }
    let socket = socket.max_message_size(MAX_MESSAGE_BYTES).max_frame_size(MAX_MESSAGE_BYTES);
    socket.on_upgrade(async move |mut socket| {
        let (code, reason) = match demo.run_alone(&mut socket, visitor).await {
            Ok(()) => (close_code::NORMAL, ""),
            Err(reason) => (close_code::POLICY, reason),
        };
        let close = Message::Close(Some(CloseFrame { code, reason: reason.into() }));
        // Dropping a socket with unread messages resets it, and the browser would then lose the reason.
        let close_and_drain = async {
            _ = socket.send(close).await;
            while let Some(Ok(_)) = socket.recv().await {}
        };
        _ = timeout(CLOSING_TIME, close_and_drain).await;
    })
}

/// Browsers let any site open a WebSocket to any server, and leave this check to the server.
fn is_from_another_site(headers: &HeaderMap) -> bool {
    let Some(origin) = headers.get(ORIGIN) else { return false };
    let (_scheme, site) = origin.to_str().unwrap_or("").split_once("://").unwrap_or_default();
    headers.get(HOST).is_none_or(|host| host != site)
}

impl Demo {
    async fn run_alone(
        &self,
        socket: &mut WebSocket,
        visitor: ConnectInfo<SocketAddr>,
    ) -> Result<(), &'static str> {
        let Ok(_running) = timeout(CLOSING_TIME, self.running.lock()).await else {
            return Err("another flood is running, and it will end within a minute");
        };
        timeout(MAX_DURATION, self.flood(socket, visitor)).await.unwrap_or(Ok(()))
    }

    /// Runs until the visitor leaves or sends settings that are out of bounds.
    async fn flood(
        &self,
        socket: &mut WebSocket,
        visitor: ConnectInfo<SocketAddr>,
    ) -> Result<(), &'static str> {
        let copy = Backend::new(self.backend.workers());
        let mut protected = Traffic::new(self.limited.clone(), visitor);
        let mut unprotected = Traffic::new(copy.routes(), visitor);
        let mut settings = Settings { load: 3.0, work_ms: USUAL_WORK_MS };

        let started = Instant::now();
        let (mut next_quiet, mut next_noisy) = (started, started);
        let mut reports = interval_at(started + REPORT_INTERVAL, REPORT_INTERVAL);
        reports.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            let (quiet_rate, noisy_rate) = (self.rate(QUIET_LOAD), self.rate(settings.load));
            tokio::select! {
                () = sleep_until(next_quiet) => {
                    protected.send(Tenant::Quiet, settings.work_ms);
                    unprotected.send(Tenant::Quiet, settings.work_ms);
                    next_quiet = next_arrival(next_quiet, quiet_rate);
                }
                () = sleep_until(next_noisy) => {
                    protected.send(Tenant::Noisy, settings.work_ms);
                    unprotected.send(Tenant::Noisy, settings.work_ms);
                    next_noisy = next_arrival(next_noisy, noisy_rate);
                }
                _ = reports.tick() => {
                    let rules = self.layer.snapshot().rules;
                    let rule = rules.iter().find(|rule| rule.name == RULE);
                    let limit = rule.and_then(|rule| rule.adaptive_limit);
                    let unloaded_latency = rule.and_then(|rule| rule.unloaded_latency);
                    let report = json!({
                        "seconds": started.elapsed().as_secs_f64(),
                        "workers": self.backend.workers(),
                        "work_ms": settings.work_ms,
                        "quiet_rate": quiet_rate,
                        "noisy_rate": noisy_rate,
                        "is_watched": limit.is_some(),
                        "limit": limit.filter(|_| rule.is_some_and(|rule| rule.adaptive_enforced)),
                        "unloaded_ms": unloaded_latency.map(|latency| latency.as_millis()),
                        "protected": {
                            "in_flight": self.backend.in_flight(),
                            "outcomes": protected.take_outcomes(),
                        },
                        "unprotected": {
                            "in_flight": copy.in_flight(),
                            "outcomes": unprotected.take_outcomes(),
                        },
                    });
                    if socket.send(Message::text(report.to_string())).await.is_err() {
                        return Ok(());
                    }
                }
                message = socket.recv() => match message {
                    Some(Ok(Message::Text(text))) => settings = Settings::parse(&text)?,
                    Some(Ok(Message::Close(_)) | Err(_)) | None => return Ok(()),
                    Some(Ok(_)) => {}
                },
            }
        }
    }

    /// Requests a second, for a multiple of the usual capacity.
    fn rate(&self, load: f64) -> f64 {
        let capacity = f64::from(self.backend.workers()) * 1e3 / f64::from(USUAL_WORK_MS);
        (load * capacity).min(MAX_RATE)
    }
}

/// Gaps vary by half either way, so that arrivals do not fall in step with the workers. Arrivals that
/// a stall has made very late are left out, since catching up would exceed the rate.
fn next_arrival(last: Instant, rate: f64) -> Instant {
    let last = if last.elapsed() > REPORT_INTERVAL { Instant::now() } else { last };
    last + Duration::from_secs_f64((0.5 + fastrand::f64()) / rate)
}
