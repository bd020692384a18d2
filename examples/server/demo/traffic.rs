//! Sends tenants' requests to one service, and counts what becomes of them.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::Request;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tower::ServiceExt;

/// A client hangs up after this long. That also bounds the requests in flight, given their rate.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Tenant {
    Quiet,
    Noisy,
}

enum Outcome {
    Served(Duration),
    Refused,
    TimedOut,
}

#[derive(Default, Serialize)]
pub struct Outcomes {
    quiet: Counts,
    noisy: Counts,
}

#[derive(Default, Serialize)]
struct Counts {
    served: u32,
    refused: u32,
    timed_out: u32,
    /// The sum over the served requests, with any wait in the limiter.
    latency_ms: f64,
}

/// Dropping it cancels the requests that are still in flight.
pub struct Traffic {
    service: Router,
    visitor: ConnectInfo<SocketAddr>,
    requests: JoinSet<(Tenant, Outcome)>,
}

impl Traffic {
    pub fn new(service: Router, visitor: ConnectInfo<SocketAddr>) -> Self {
        Self { service, visitor, requests: JoinSet::new() }
    }

    /// Starts a request, and does not wait for it: a slow service must not slow its own arrivals.
    pub fn send(&mut self, tenant: Tenant, work_ms: u32) {
        let name = match tenant {
            Tenant::Quiet => "quiet",
            Tenant::Noisy => "noisy",
        };
        let request = Request::get(format!("/busy/{work_ms}"))
            .header("x-tenant", name)
            .extension(self.visitor)
            .body(Body::empty())
            .expect("the path and the header are valid");
        let response = self.service.clone().oneshot(request);
        let sent = Instant::now();
        self.requests.spawn(async move {
            let Ok(Ok(response)) = timeout(CLIENT_TIMEOUT, response).await else {
                return (tenant, Outcome::TimedOut);
            };
            if !response.status().is_success() {
                return (tenant, Outcome::Refused);
            }
            // The limiter learns from responses that are read to their end, as a server reads them.
            _ = axum::body::to_bytes(response.into_body(), 1 << 10).await;
            (tenant, Outcome::Served(sent.elapsed()))
        });
    }

    /// Counts the requests that have ended since the last call.
    pub fn take_outcomes(&mut self) -> Outcomes {
        let mut outcomes = Outcomes::default();
        while let Some(Ok((tenant, outcome))) = self.requests.try_join_next() {
            let counts = match tenant {
                Tenant::Quiet => &mut outcomes.quiet,
                Tenant::Noisy => &mut outcomes.noisy,
            };
            match outcome {
                Outcome::Served(latency) => {
                    counts.served += 1;
                    counts.latency_ms += latency.as_secs_f64() * 1e3;
                }
                Outcome::Refused => counts.refused += 1,
                Outcome::TimedOut => counts.timed_out += 1,
            }
        }
        outcomes
    }
}
