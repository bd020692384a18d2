//! tonic, with a limit on one method. It serves gRPC's standard health service, which needs no `protoc`.
//!
//! `cargo run --example grpc --features tonic`

use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_sluice::{Key, Limit, Policy, Rate, RateLimitLayer, Rule};

type Failure = Box<dyn std::error::Error>;

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [verb, url] if verb == "call" => call(url).await,
        _ => serve(arguments.first().map_or("127.0.0.1:50051", String::as_str)).await,
    }
}

async fn serve(address: &str) -> Result<(), Failure> {
    let policy = Policy::builder()
        .rule(Rule::new("per-ip", Key::ip(), Limit::token_bucket(Rate::per_second(100))))
        .rule(
            Rule::new("check", Key::ip(), Limit::token_bucket(Rate::per_minute(3)))
                .route("/grpc.health.v1.Health/Check"),
        )
        .build()?;
    let (_reporter, health) = tonic_health::server::health_reporter();

    let incoming = TcpIncoming::bind(address.parse()?)?;
    let url = format!("http://{}", incoming.local_addr()?);
    println!("Listening on {url}\nTry:    cargo run --example grpc --features tonic -- call {url}");
    println!("Expect: three answers, then ResourceExhausted with the time to wait");
    Ok(Server::builder()
        .layer(RateLimitLayer::new(policy))
        .add_service(health)
        .serve_with_incoming(incoming)
        .await?)
}

async fn call(url: &str) -> Result<(), Failure> {
    let mut client = HealthClient::new(Channel::from_shared(url.to_owned())?.connect().await?);
    for _ in 0..4 {
        match client.check(HealthCheckRequest::default()).await {
            Ok(response) => println!("{:?}", response.get_ref().status()),
            Err(status) => {
                let pushback = status
                    .metadata()
                    .get("grpc-retry-pushback-ms")
                    .and_then(|value| value.to_str().ok());
                println!(
                    "{:?}: {}; retry in {} ms",
                    status.code(),
                    status.message(),
                    pushback.unwrap_or("?")
                );
            }
        }
    }
    Ok(())
}
