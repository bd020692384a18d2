//! Connect and gRPC-Web over real sockets, with the Connect project's own client and server.

use std::net::SocketAddr;

use buffa_types::google::protobuf::__buffa::view::StringValueView;
use buffa_types::google::protobuf::StringValue;
use connectrpc::client::{
    CallOptions, ClientConfig, HttpClient, call_server_stream, call_unary, call_unary_get,
};
use connectrpc::{ConnectError, ErrorCode, IdempotencyLevel, Protocol, Spec, StreamType};
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower_sluice::{Breaker, Key, Limit, Rate, Rule};

use crate::harness::*;
use crate::servers::serve;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Unary,
    Get,
    Stream,
}

const KINDS: [Kind; 3] = [Kind::Unary, Kind::Get, Kind::Stream];

fn client(server: SocketAddr) -> ClientConfig {
    ClientConfig::new(format!("http://{server}").parse().unwrap())
}

/// Calls a method of `test.Echo`, and reads its answer to the end.
async fn call(client: &ClientConfig, kind: Kind) -> Result<(), ConnectError> {
    let method = if matches!(kind, Kind::Stream) { "/test.Echo/Stream" } else { "/test.Echo/Say" };
    type Reply = StringValueView<'static>;
    let (http, text, options) =
        (HttpClient::plaintext(), StringValue::default(), CallOptions::default());
    let unary = Spec::client(method, StreamType::Unary);
    match kind {
        Kind::Unary => {
            call_unary::<_, _, Reply>(&http, client, unary, text, options).await.map(drop)
        }
        Kind::Get => {
            let spec = unary.with_idempotency_level(IdempotencyLevel::NoSideEffects);
            call_unary_get::<_, _, Reply>(&http, client, spec, text, options).await.map(drop)
        }
        Kind::Stream => {
            let spec = Spec::client(method, StreamType::ServerStream);
            let mut stream =
                call_server_stream::<_, _, Reply>(&http, client, spec, text, options).await?;
            while stream.message().await?.is_some() {}
            Ok(())
        }
    }
}

fn echo() -> axum::Router {
    let say = connectrpc::handler_fn(async |_, text: StringValue| connectrpc::Response::ok(text));
    let stream = connectrpc::streaming_handler_fn(async |_, text: StringValue| {
        connectrpc::Response::stream_ok(futures_util::stream::iter([Ok(text)]))
    });
    let router = connectrpc::Router::new()
        .route_idempotent::<_, StringValue, StringValue>("test.Echo", "Say", say)
        .route_server_stream::<_, StringValue, StringValue>("test.Echo", "Stream", stream);
    axum::Router::new().fallback_service(router.into_axum_service())
}

#[tokio::test]
async fn a_connect_client_reads_the_code_the_rule_and_the_retry_time() {
    for kind in KINDS {
        for is_json in [false, true] {
            let server = serve(echo().layer(App::new([per_ip(bucket(1))]).layer)).await;
            let client = if is_json { client(server).json() } else { client(server) };
            call(&client, kind).await.unwrap();
            let error = call(&client, kind).await.unwrap_err();
            assert_eq!(
                (error.code, error.message.as_deref()),
                (ErrorCode::ResourceExhausted, Some("rule per-ip: over the limit")),
                "{kind:?}"
            );
            assert_eq!(error.response_headers()["retry-after-ms"], "1000", "{kind:?}");
        }
    }
}

#[tokio::test]
async fn every_other_refusal_has_its_connect_code() {
    let needs_token = once(Key::bearer()).on_missing_key(tower_sluice::OnMissingKey::Reject);
    let closed = App::new([per_ip(bucket(1)).max_queue(9)]);
    assert_eq!(closed.status(from("127.0.0.1")), 200);
    closed.layer.close();
    for (app, code) in
        [(App::new([needs_token]), ErrorCode::InvalidArgument), (closed, ErrorCode::Unavailable)]
    {
        let client = client(serve(echo().layer(app.layer)).await);
        for kind in KINDS {
            assert_eq!(call(&client, kind).await.unwrap_err().code, code, "{kind:?}");
        }
    }
}

/// The clock is stopped, so a call that waited would end with the client's own `deadline_exceeded`.
#[tokio::test]
async fn a_connect_call_is_refused_at_once_if_its_turn_is_past_its_timeout() {
    for kind in KINDS {
        let rule = per_ip(Limit::token_bucket(Rate::per_minute(1))).max_wait(ms(120_000));
        let client = client(serve(echo().layer(App::new([rule]).layer)).await)
            .with_default_timeout(ms(20_000));
        call(&client, kind).await.unwrap();
        assert_eq!(call(&client, kind).await.unwrap_err().code, ErrorCode::ResourceExhausted);
    }
}

#[tokio::test]
async fn a_listed_method_has_one_count_in_every_protocol() {
    let rule = Rule::new("method", Key::route(), bucket(3))
        .route("/test.Echo/Say")
        .route("/test.Echo/Stream");
    let connect = client(serve(echo().layer(App::new([rule]).layer)).await);
    let web = connect.clone().with_protocol(Protocol::GrpcWeb);
    for is_ok in [true, false] {
        for (client, kind) in [(&connect, Kind::Unary), (&connect, Kind::Get), (&web, Kind::Unary)]
        {
            let code = call(client, kind).await.err().map(|error| error.code);
            assert_eq!(code, (!is_ok).then_some(ErrorCode::ResourceExhausted), "{kind:?}");
        }
    }
    call(&connect, Kind::Stream).await.unwrap();
}

#[test]
fn claiming_connect_makes_no_new_route_keys() {
    let app = App::new([once(Key::route())]);
    let post = |path| get(path).method("POST").header("connect-protocol-version", "1");
    let requests = [get("/a/b"), get("/a/c?connect=v1"), post("/a/d")];
    assert_eq!(requests.map(|request| app.status(request)), [200, 429, 429]);
}

#[tokio::test]
async fn a_stream_that_an_inner_layer_refuses_costs_no_estimate() {
    let outer =
        App::new([Rule::new("tokens", Key::global(), bucket(100)).cost(10).settle(true)]).layer;
    let inner = App::new([per_ip(bucket(0))]).layer;
    let client = client(serve(echo().layer(inner).layer(outer.clone())).await);
    call(&client, Kind::Stream).await.unwrap_err();
    assert_eq!(outer.limiter("tokens").unwrap().usage(()).await.unwrap().remaining(), 100);
}

/// gRPC-Web moves the trailers into the body, so only a layer inside it sees a stream fail.
#[tokio::test]
async fn a_breaker_opens_only_inside_the_grpc_web_layer() {
    let failing = tower::service_fn(async |_| {
        let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 13.into())]);
        let frames = [Frame::data(bytes::Bytes::from_static(&[0; 5])), Frame::trailers(status)];
        let frames = futures_util::stream::iter(frames.map(Ok::<_, tonic::Status>));
        let body = tonic::body::Body::new(StreamBody::new(frames));
        let response = Response::builder().header("content-type", "application/grpc").body(body);
        Ok::<_, std::convert::Infallible>(response.unwrap())
    });
    for (is_inside, expected) in [(true, ErrorCode::Unavailable), (false, ErrorCode::Internal)] {
        let breaker = Rule::new("breaker", Key::global(), Limit::breaker(Breaker::default()));
        let [inner, outer] =
            [is_inside, !is_inside].map(|has_it| App::new(has_it.then(|| breaker.clone())).layer);
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let client = client(incoming.local_addr().unwrap()).with_protocol(Protocol::GrpcWeb);
        let server = Server::builder()
            .accept_http1(true)
            .layer(outer)
            .layer(tonic_web::GrpcWebLayer::new())
            .layer(inner);
        tokio::spawn(server.serve_with_incoming(failing, incoming));
        for _ in 0..30 {
            call(&client, Kind::Stream).await.unwrap_err();
        }
        let error = call(&client, Kind::Stream).await.unwrap_err();
        assert_eq!(error.code, expected, "{error}");
    }
}
