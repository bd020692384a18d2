//! The adaptive limit over loopback, in real time. Each server has one worker thread, and so have its clients.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use axum::serve::ListenerExt;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::time::timeout;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tower::service_fn;
use tower_sluice::{Clock, RateLimitLayer, Rule};

use crate::backend::{Backend, Preamble, Work};
use crate::workloads::*;

/// The LLM runs this many times as fast as on virtual time, so that a minute holds many answers.
const LLM_SPEED: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Axum,
    /// The handler spins for its work's time, and never awaits.
    Spinning,
    Tonic,
}

/// The fixed limits are those of [`OVERLOADED`]. The spinning handler never has a second call in flight.
#[rustfmt::skip]
const CASES: [(&str, Kind, u64, Workload); 7] = [
    ("a pool at 0.5×, beside 200 event streams", Kind::Axum, 330, |t| _ = t.steady(0.0..1.0, 200.0, |_, _| listener(0.0)).steady(1.0..11.0, 100.0, |r, _| query(r))),
    ("a pool at 2×, beside 200 event streams", Kind::Axum, 330, |t| _ = t.steady(0.0..1.0, 200.0, |_, _| listener(0.0)).steady(1.0..31.0, 400.0, |r, _| query(r))),
    ("tonic streams at 2×, with a deadline of 3 s", Kind::Tonic, 64, grpc_at_twice),
    ("an LLM at 2×", Kind::Axum, 44, |t| llm(t, Preamble::None)),
    ("the same with a preamble", Kind::Axum, 44, |t| llm(t, Preamble::Sent)),
    ("the same with a preamble, and `keep_slots`", Kind::Axum, 44, |t| llm(t, Preamble::SentAndKept)),
    ("5 ms of CPU at 2×", Kind::Spinning, 4, |t| { let spin = |_: &mut _, _| Visit { patience: 2.0, ..visit(Work::Wait(0.005)) }; t.steady(0.0..4.0, 100.0, spin).steady(4.0..24.0, 400.0, spin).counted_from(4.0) }),
];

fn llm(traffic: &mut Traffic, preamble: Preamble) {
    (traffic.workers, traffic.prompt) = (32, 3.0 / LLM_SPEED);
    traffic.steady(0.0..60.0, 14.0 * LLM_SPEED, |random, _| chat(random, LLM_SPEED, preamble));
}

pub fn run() {
    println!(
        "{:<48}{:>6}{:>16}{:>10}",
        "Served promptly, in percent:", "none", "fixed (slots)", "adaptive"
    );
    for (name, kind, slots, workload) in CASES {
        let traffic = &Arc::new(Traffic::new(workload, 1));
        let prompt = |rule| 100.0 * measure(traffic, kind, rule).prompt;
        let rules = [None, Some(fixed(slots)), Some(adaptive())];
        // The others mostly sleep, so their three runs can share the machine.
        let [none, fixed, adaptive] = match kind {
            Kind::Spinning => rules.map(prompt),
            _ => std::thread::scope(|scope| {
                rules.map(|rule| scope.spawn(move || prompt(rule))).map(|run| run.join().unwrap())
            }),
        };
        println!("  {name:<46}{none:>6.1}{fixed:>10.1} ({slots:>3}){adaptive:>10.1}");
    }
}

fn measure(traffic: &Arc<Traffic>, kind: Kind, rule: Option<Rule>) -> Tally {
    let server = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = server.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, layer) = (listener.local_addr().unwrap(), layer(rule, Clock::default()));
    let handler = Handler { backend: Backend::new(traffic.workers), traffic: Arc::clone(traffic) };
    let clients = Builder::new_current_thread().enable_all().build().unwrap();
    let tally = if kind == Kind::Tonic {
        server.spawn(handler.serve_grpc(listener, layer));
        clients.block_on(send_grpc(traffic, address))
    } else {
        server.spawn(handler.serve_http(listener, layer, kind));
        clients.block_on(send_http(traffic, address))
    };
    server.shutdown_timeout(Duration::from_secs(1));
    tally
}

/// A request carries only its number, by which its work is found.
#[derive(Clone)]
struct Handler {
    backend: Backend,
    traffic: Arc<Traffic>,
}

impl Handler {
    fn work(&self, number: &str) -> Work {
        self.traffic.visits[number.parse::<usize>().unwrap()].work
    }

    async fn serve_http(self, listener: TcpListener, layer: RateLimitLayer, kind: Kind) {
        let service = service_fn(move |request| self.clone().answer(request, kind));
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        axum::serve(listener, Router::new().fallback_service(service).layer(layer)).await.unwrap();
    }

    async fn answer(self, mut request: Request, kind: Kind) -> Result<Response, Infallible> {
        let work = self.work(&request.uri().path()[1..]);
        if let (Kind::Spinning, Work::Wait(time)) = (kind, work) {
            // By the clock, so that the capacity is the same on any machine.
            let start = Instant::now();
            while start.elapsed().as_secs_f64() < time {}
            return Ok(Response::default());
        }
        request.extensions_mut().insert(work);
        self.backend.serve(request).await
    }

    async fn serve_grpc(self, listener: TcpListener, layer: RateLimitLayer) {
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let server = Server::builder().layer(layer).add_service(HealthServer::new(self));
        server.serve_with_incoming(incoming).await.unwrap();
    }
}

/// gRPC's health service has a server stream, and needs no `protoc`.
#[tonic::async_trait]
impl Health for Handler {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        _: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        Err(Status::unimplemented("the benchmark only streams"))
    }

    async fn watch(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        let Work::Messages { count, each } = self.work(&request.get_ref().service) else {
            return Err(Status::invalid_argument("the work is no stream"));
        };
        let message = move |backend: Backend| async move {
            backend.use_worker(each).await;
            Ok(HealthCheckResponse::default())
        };
        Ok(tonic::Response::new(
            stream::repeat(self.backend.clone()).take(count).then(message).boxed(),
        ))
    }
}

async fn send_http(traffic: &Traffic, address: SocketAddr) -> Tally {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build::<_, Body>(connector);
    let fetch = |number, visit| {
        let response = client.get(format!("http://{address}/{number}").parse().unwrap());
        fate_of(visit, traffic.prompt, async { response.await.ok() })
    };
    traffic.send(fetch).await
}

/// A stream is prompt if it ends by its deadline.
async fn send_grpc(traffic: &Traffic, address: SocketAddr) -> Tally {
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect().await;
    let client = HealthClient::new(channel.unwrap());
    let fetch = |number: usize, visit: Visit| {
        let (mut client, deadline) = (client.clone(), Duration::from_secs_f64(visit.patience));
        let mut request = tonic::Request::new(HealthCheckRequest { service: number.to_string() });
        request.set_timeout(deadline);
        let messages =
            async move { client.watch(request).await?.into_inner().try_collect::<Vec<_>>().await };
        async move {
            match timeout(deadline, messages).await {
                Ok(Ok(_)) => Fate::Prompt,
                Ok(Err(status))
                    if matches!(status.code(), Code::Unavailable | Code::ResourceExhausted) =>
                {
                    Fate::Refused
                }
                Ok(Err(_)) => Fate::Failed,
                Err(_) => Fate::Late,
            }
        }
    };
    traffic.send(fetch).await
}
