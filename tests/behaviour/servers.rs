//! axum, tonic and hyper over real sockets, with real clients. The clock is manual, so counts are exact.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::extract::WebSocketUpgrade;
use axum::extract::connect_info::MockConnectInfo;
use axum::routing::get as on_get;
use axum::{Extension, Router};
use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use http::{Request, Response, Version};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, Server, ServerTlsConfig};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_sluice::{Key, Limit, Rate, RateLimitLayer, Rule, Ticket};

use crate::harness::*;
use crate::support::example::{eventually, send, text};

pub async fn serve(router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async {
        axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).await
    });
    address
}

async fn fetch(
    server: SocketAddr,
    path: &str,
    version: Version,
) -> Response<hyper::body::Incoming> {
    send(
        Request::get(format!("http://{server}{path}"))
            .version(version)
            .body(String::new())
            .unwrap(),
    )
    .await
}

async fn status(server: SocketAddr, path: &str) -> u16 {
    text(fetch(server, path, Version::HTTP_11).await).await.status().as_u16()
}

#[tokio::test(flavor = "multi_thread")]
async fn routes_and_connections_share_one_limit() {
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let routes = Router::new()
            .route("/0", on_get("a"))
            .route("/1", on_get("b"))
            .route("/2", on_get("c"));
        let server = serve(routes.layer(RateLimitLayer::per_ip(Rate::per_day(5)))).await;
        let responses = join_all((0..50).map(async |number| {
            text(fetch(server, &format!("/{}", number % 3), version).await).await
        }))
        .await;
        let (passed, refused): (Vec<_>, Vec<_>) =
            responses.iter().partition(|response| response.status() == 200);
        assert_eq!(
            (passed.len(), passed[0].version(), header(passed[0], "content-length")),
            (5, version, "1")
        );
        assert!(
            refused
                .iter()
                .all(|response| response.status() == 429
                    && response.body().contains("quota-exceeded"))
        );
    }
}

#[tokio::test]
async fn a_client_that_disconnects_frees_its_turn() {
    let App { layer, clock } = App::new([per_ip(bucket(1)).max_queue(1)]);
    let server = serve(Router::new().fallback("ok").layer(layer.clone())).await;
    let waiting = async |count| {
        eventually("the queue", async || layer.snapshot().rules[0].waiting == count).await
    };
    assert_eq!(status(server, "/").await, 200);

    let mut socket = TcpStream::connect(server).await.unwrap();
    socket.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
    waiting(1).await;
    assert_eq!(status(server, "/").await, 429);
    drop(socket);
    waiting(0).await;

    let next = tokio::spawn(status(server, "/"));
    waiting(1).await;
    clock.advance(ms(1000));
    assert_eq!(next.await.unwrap(), 200);
}

#[tokio::test]
async fn layers_work_under_nest_and_on_single_routes() {
    let nested = Router::new()
        .route("/login", on_get("ok"))
        .layer(App::new([once(Key::ip()).route("/api/login")]).layer);
    let by_route = Router::new()
        .route("/users/{id}", on_get("ok"))
        .route("/posts/{id}", on_get("ok"))
        .layer(App::new([once(Key::route())]).layer);
    let by_param = on_get("ok").layer(App::new([once(Key::param("id"))]).layer);
    let server = serve(
        by_route
            .nest("/api", nested)
            .route("/teams/{id}", by_param)
            .layer(App::new([per_ip(bucket(99))]).layer),
    )
    .await;
    for (path, expected) in [
        ("/api/login", 200),
        ("/api/login", 429),
        ("/users/1", 200),
        ("/users/2", 429),
        ("/teams/1", 200),
        ("/teams/2", 200),
        ("/teams/%31", 429),
    ] {
        assert_eq!(status(server, path).await, expected, "{path}");
    }
    assert_eq!(
        fetch(server, "/posts/1", Version::HTTP_11)
            .await
            .headers()
            .get_all("ratelimit")
            .iter()
            .count(),
        2
    );
}

#[tokio::test]
async fn claiming_grpc_makes_no_new_route_keys() {
    let app = Router::new()
        .route("/files/{*rest}", axum::routing::any("ok"))
        .layer(App::new([once(Key::route())]).layer);
    for (path, is_refused) in [("/files/a", false), ("/files/b", true)] {
        let request = Request::post(path)
            .header("content-type", "application/grpc")
            .body(String::new())
            .unwrap();
        assert_eq!(
            app.clone().oneshot(request).await.unwrap().headers().contains_key("grpc-status"),
            is_refused
        );
    }
}

#[tokio::test]
async fn it_fits_mock_addresses_tower_http_and_a_whole_router() {
    let app = Router::new()
        .fallback("ok")
        .layer(RateLimitLayer::per_ip(Rate::per_day(1)))
        .layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
    for expected in [200, 429] {
        assert_eq!(
            app.clone().oneshot(Request::new(String::new())).await.unwrap().status(),
            expected
        );
    }

    let whole = ServiceBuilder::new()
        .map_response(|response: Response<_>| response.map(axum::body::Body::new))
        .layer(tower_http::cors::CorsLayer::permissive())
        .layer(tower_http::timeout::TimeoutLayer::with_status_code(
            http::StatusCode::REQUEST_TIMEOUT,
            ms(60_000),
        ))
        .layer(RateLimitLayer::per_ip(Rate::per_day(1)))
        .service(Router::new().fallback("ok"));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(
            listener,
            axum::ServiceExt::<axum::extract::Request>::into_make_service_with_connect_info::<
                SocketAddr,
            >(whole),
        )
        .into_future(),
    );
    assert_eq!([status(server, "/").await, status(server, "/").await], [200, 429]);
}

#[tokio::test]
async fn a_hyper_proxy_s_refusal_has_its_body() {
    let upstream = serve(Router::new().fallback("from upstream")).await;
    let proxy =
        App::new([once(Key::global())]).layer.layer(tower::service_fn(move |_| async move {
            Ok::<_, Infallible>(fetch(upstream, "/", Version::HTTP_11).await)
        }));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = hyper_util::service::TowerToHyperService::new(proxy.clone());
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(hyper_util::rt::TokioIo::new(stream), service),
            );
        }
    });
    for expected in ["from upstream", "quota-exceeded"] {
        assert!(text(fetch(server, "/", Version::HTTP_11).await).await.body().contains(expected));
    }
}

#[tokio::test]
async fn a_slot_is_held_through_a_stream_and_a_websocket() {
    let App { layer, .. } =
        App::with(policy([per_ip(Limit::concurrency(1))]), |layer| layer.tickets(true));
    let endless = async || {
        axum::body::Body::from_stream(futures_util::stream::pending::<Result<String, Infallible>>())
    };
    let echo = async |upgrade: WebSocketUpgrade, Extension(ticket): Extension<Ticket>| {
        let slots = ticket.keep_slots();
        upgrade.on_upgrade(async move |mut socket| {
            while let Some(Ok(message)) = socket.recv().await {
                socket.send(message).await.unwrap();
            }
            drop(slots);
        })
    };
    let server = serve(
        Router::new()
            .route("/stream", on_get(endless))
            .route("/socket", on_get(echo))
            .fallback("ok")
            .layer(layer),
    )
    .await;
    let comes_back =
        async || eventually("the slot", async || status(server, "/").await == 200).await;

    for version in [Version::HTTP_11, Version::HTTP_2] {
        let stream = fetch(server, "/stream", version).await;
        assert_eq!(status(server, "/").await, 429);
        drop(stream);
        comes_back().await;
    }
    let (mut socket, _) =
        tokio_tungstenite::connect_async(format!("ws://{server}/socket")).await.unwrap();
    socket.send("ping".into()).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap().to_text().unwrap(), "ping");
    assert_eq!(status(server, "/").await, 429);
    drop(socket);
    comes_back().await;
}

#[tokio::test]
async fn tonic_clients_see_resource_exhausted_with_the_pushback() {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    for is_tls in [false, true] {
        let (_reporter, health) = tonic_health::server::health_reporter();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let mut server = Server::builder();
        let mut channel = Channel::from_shared(format!(
            "{}://{}",
            if is_tls { "https" } else { "http" },
            incoming.local_addr().unwrap()
        ))
        .unwrap();
        if is_tls {
            server = server
                .tls_config(
                    ServerTlsConfig::new()
                        .identity(Identity::from_pem(cert.pem(), signing_key.serialize_pem())),
                )
                .unwrap();
            channel = channel
                .tls_config(
                    ClientTlsConfig::new()
                        .ca_certificate(Certificate::from_pem(cert.pem()))
                        .domain_name("localhost"),
                )
                .unwrap();
        }
        let per_method =
            App::new([Rule::new("method", Key::ip().and(Key::route()), bucket(2))]).layer;
        let streams = App::new([Rule::new("streams", Key::ip(), Limit::concurrency(1))
            .route("/grpc.health.v1.Health/Watch")])
        .layer;
        tokio::spawn(
            server
                .layer(per_method)
                .add_service(streams.layer(health))
                .serve_with_incoming(incoming),
        );

        let (mut client, ask) =
            (HealthClient::new(channel.connect().await.unwrap()), HealthCheckRequest::default);
        client.check(ask()).await.unwrap();
        client.check(ask()).await.unwrap();
        let refusal = client.check(ask()).await.unwrap_err();
        assert_eq!(
            (refusal.code(), refusal.message()),
            (tonic::Code::ResourceExhausted, "rule method: over the limit")
        );
        assert_eq!(refusal.metadata().get("grpc-retry-pushback-ms").unwrap(), "500");

        let mut stream = client.watch(ask()).await.unwrap().into_inner();
        assert!(stream.message().await.unwrap().is_some());
        assert_eq!(
            client.watch(ask()).await.unwrap_err().message(),
            "rule streams: over the limit"
        );
    }
}

#[test]
fn an_upgrade_that_frees_its_slot_is_logged_once_with_the_fix() {
    let chat = async |upgrade: WebSocketUpgrade, ticket: Option<Extension<Ticket>>| {
        let slots = ticket.map(|ticket| ticket.keep_slots());
        upgrade.on_upgrade(async move |mut socket| drop((socket.recv().await, slots)))
    };
    for (keeps_slots, connections, errors) in [(false, 5, 1), (true, 2, 0)] {
        let rules =
            crate::harness::policy([Rule::new("sockets", Key::global(), Limit::concurrency(2))]);
        let layer =
            RateLimitLayer::builder(rules.build().unwrap()).tickets(keeps_slots).build().unwrap();
        let app = Router::new().route("/", axum::routing::get(chat)).layer(layer);
        let connect = async {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("ws://{}/", listener.local_addr().unwrap());
            tokio::spawn(axum::serve(listener, app).into_future());
            let mut sockets = Vec::new();
            for _ in 0..5 {
                sockets.extend(tokio_tungstenite::connect_async(&url).await);
            }
            assert_eq!(sockets.len(), connections);
        };
        // On this thread, whose log is read.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let log = crate::harness::logged(|| runtime.block_on(connect));
        assert_eq!(
            log.lines()
                .filter(|line| line.contains("ERROR") && line.contains("keep_slots"))
                .count(),
            errors,
            "{log}"
        );
    }
}
