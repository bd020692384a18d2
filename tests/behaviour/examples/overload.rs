//! The server's `/busy/{ms}` under overload, over real sockets and on the real clock.

use std::time::Duration;

use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::support::example::{Example, program, send};

/// Not the default, so that the flag is tested too.
const WORKERS: u32 = 10;
const OVERLOAD: f64 = 3.0;
/// The quiet tenant's part of all requests, which is 15% of the capacity.
const QUIET_SHARE: f64 = 0.05;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// A time of steady overload. Only requests that are sent after it has settled are measured.
struct Phase {
    work: Duration,
    settling: Duration,
    measured: Duration,
}

impl Phase {
    fn new(work_ms: u64, settling_seconds: u64, measured_seconds: u64) -> Self {
        Self {
            work: Duration::from_millis(work_ms),
            settling: Duration::from_secs(settling_seconds),
            measured: Duration::from_secs(measured_seconds),
        }
    }

    fn capacity(&self) -> f64 {
        f64::from(WORKERS) / self.work.as_secs_f64()
    }
}

struct Answer {
    is_quiet: bool,
    /// `None` if the client gave up.
    status: Option<StatusCode>,
}

#[derive(Debug)]
struct Figures {
    /// Requests served, as a share of the capacity.
    goodput: f64,
    quiet_served: f64,
    timed_out: usize,
}

impl Figures {
    fn of(phase: &Phase, answers: &[Answer]) -> Self {
        let served: Vec<_> =
            answers.iter().filter(|answer| answer.status == Some(StatusCode::OK)).collect();
        let quiet_sent = answers.iter().filter(|answer| answer.is_quiet).count();
        let quiet_served = served.iter().filter(|answer| answer.is_quiet).count();
        Self {
            goodput: served.len() as f64 / phase.measured.as_secs_f64() / phase.capacity(),
            quiet_served: quiet_served as f64 / quiet_sent as f64,
            timed_out: answers.iter().filter(|answer| answer.status.is_none()).count(),
        }
    }
}

/// Gives the status once the whole response has come.
async fn exchange(client: Client<HttpConnector, String>, request: Request<String>) -> StatusCode {
    let (head, body) = client.request(request).await.unwrap().into_parts();
    body.collect().await.unwrap();
    head.status
}

/// Sends the phases with no pause between them. Arrivals are open-loop: they come at random times that
/// do not depend on any answer.
async fn overload<const N: usize>(server: &Example, phases: &[Phase; N]) -> [Figures; N] {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let mut random = fastrand::Rng::with_seed(1);
    let mut requests = JoinSet::new();
    let mut due = Instant::now();
    for (index, phase) in phases.iter().enumerate() {
        let url = format!("{}/busy/{}", server.url, phase.work.as_millis());
        let settled = due + phase.settling;
        while due < settled + phase.measured {
            sleep_until(due).await;
            let is_quiet = random.f64() < QUIET_SHARE;
            let tenant = if is_quiet { "quiet" } else { "noisy" };
            let request = Request::get(&url).header("x-tenant", tenant).body(String::new());
            let status = timeout(CLIENT_TIMEOUT, exchange(client.clone(), request.unwrap()));
            requests.spawn(async move {
                let answer = Answer { is_quiet, status: status.await.ok() };
                (due >= settled).then_some((index, answer))
            });
            let gap = -(1.0 - random.f64()).ln() / (OVERLOAD * phase.capacity());
            due += Duration::from_secs_f64(gap);
        }
    }

    let mut answers: [Vec<Answer>; N] = std::array::from_fn(|_| Vec::new());
    for (index, answer) in requests.join_all().await.into_iter().flatten() {
        assert!(answer.status.is_none_or(|status| status == 200 || status == 503));
        answers[index].push(answer);
    }
    std::array::from_fn(|index| Figures::of(&phases[index], &answers[index]))
}

#[tokio::test]
async fn three_times_the_capacity_keeps_its_goodput_as_the_work_gets_slower() {
    let server = Example::server(&["--workers", &WORKERS.to_string()]);
    // The limit dips for a second or more at times that go by the date: every 32 s under the first
    // phase's work. That phase is measured for as long, so that it has one dip whenever it begins.
    let phases = [Phase::new(100, 12, 32), Phase::new(200, 12, 24)];
    for (phase, figures) in phases.iter().zip(overload(&server, &phases).await) {
        let report = format!("{:?} of work: {figures:.3?}", phase.work);
        println!("{report}");
        assert!((0.9..1.05).contains(&figures.goodput), "{report}");
        assert!(figures.quiet_served >= 0.95 && figures.timed_out == 0, "{report}");
    }
    assert_eq!(server.metric("sluice_adaptive_enforced").await, 1.0);
    assert!(server.log().contains("enforcing the adaptive limit"), "{}", server.log());
}

#[tokio::test]
async fn idle_streams_on_a_fresh_server_shut_nobody_out() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    let rule = "[[rule]]\nname = 'backend'\nkey = 'global'\nconcurrency = 'adaptive'";
    std::fs::write(policy.path(), rule).unwrap();
    let server = Example::server(&["--policy", policy.path().to_str().unwrap()]);
    let mut streams = Vec::new();
    for _ in 0..25 {
        let request = Request::get(format!("{}/stream/3600000", server.url));
        streams.push(send(request.body(String::new()).unwrap()).await);
    }
    assert!(streams.iter().all(|stream| stream.status() == 200));
    for _ in 0..50 {
        assert_eq!(server.get("/sleep/5").await.status(), 200);
    }
    assert_eq!(server.metric("sluice_adaptive_enforced").await, 0.0);
}

#[tokio::test]
async fn the_same_load_collapses_the_backend_without_the_layer() {
    let server = Example::server(&["--workers", &WORKERS.to_string(), "--no-layer"]);
    let [figures] = overload(&server, &[Phase::new(100, 2, 2)]).await;
    println!("{figures:.3?}");
    assert!(figures.goodput < 0.2 && figures.quiet_served < 0.2, "{figures:.3?}");
}

#[test]
fn the_server_needs_a_worker() {
    let mut server = std::process::Command::new(program("server"));
    let output = server.args(["--listen", "127.0.0.1:0", "--workers", "0"]).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("--workers"));
}
