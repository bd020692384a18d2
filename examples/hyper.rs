//! Plain hyper: the server hands the layer the peer's address itself.
//!
//! `cargo run --example hyper`

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tower::ServiceBuilder;
use tower_sluice::{Rate, RateLimitLayer};

async fn hello(_: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    Ok(Response::new("hello\n".into()))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    // Made once, so that all connections share its counts.
    let layer = RateLimitLayer::per_ip(Rate::per_minute(3));

    let listener =
        tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into()))
            .await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!(
        "Listening on {url}\nTry:    for i in 1 2 3 4; do curl {url}; done\nExpect: hello three times, then a 429"
    );
    loop {
        let (stream, peer) = listener.accept().await?;
        let with_peer = move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer);
            request
        };
        let service =
            ServiceBuilder::new().map_request(with_peer).layer(layer.clone()).service_fn(hello);
        tokio::spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)),
        );
    }
}
