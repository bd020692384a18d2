//! Requests a minute, tokens a minute and open streams for each API key, by plan. A reply is charged
//! an estimate on the way in and settles its true length, also when the client leaves half-way.
//!
//! `cargo run --example llm_gateway --features axum`

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use tower_sluice::{
    AsKey, Key, KeyWriter, Limit, Limiter, Plan, PlanSource, Policy, Rate, RateLimitLayer, Rule,
    Ticket,
};

const ESTIMATE: u64 = 400;
const REPLY_TOKENS: u64 = 50;

#[derive(Clone)]
struct Customer(u32);

impl AsKey for Customer {
    fn write_key(&self, key: &mut KeyWriter) {
        self.0.write_key(key);
    }
}

/// Runs before the limits, so that they count verified customers rather than whatever a client sends.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let (customer, plan) =
        match request.headers().get("authorization").map(|value| value.as_bytes()) {
            Some(b"Bearer free-key") => (Customer(1), "free"),
            Some(b"Bearer pro-key") => (Customer(2), "pro"),
            _ => return Err(StatusCode::UNAUTHORIZED),
        };
    request.extensions_mut().insert(customer);
    request.extensions_mut().insert(Plan::named(plan));
    Ok(request)
}

/// Lives in the response's body, so it is dropped however the stream ends.
struct Generation {
    ticket: Ticket,
    tokens: u64,
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.ticket.settle("tokens", self.tokens);
    }
}

async fn generate(Extension(ticket): Extension<Ticket>) -> Body {
    Body::from_stream(futures_util::stream::unfold(
        Generation { ticket, tokens: 0 },
        async |mut generation| {
            if generation.tokens == REPLY_TOKENS {
                return None;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
            generation.tokens += 1;
            Some((
                Ok::<_, Infallible>(if generation.tokens < REPLY_TOKENS {
                    "word "
                } else {
                    "end.\n"
                }),
                generation,
            ))
        },
    ))
}

async fn usage(
    State(tokens): State<Limiter>,
    Extension(customer): Extension<Customer>,
    Extension(plan): Extension<Plan>,
) -> Result<String, StatusCode> {
    let usage = tokens
        .with_plan(plan)
        .usage(customer)
        .await
        .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(format!("{} of {} tokens left\n", usage.remaining(), usage.capacity()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let per_customer = |name, limit, pro| {
        Rule::new(name, Key::extension::<Customer>(), limit)
            .route("POST /v1/generate")
            .plan(PlanSource::extension())
            .plans([("pro", pro)])
    };
    let policy = Policy::builder()
        .rule(per_customer(
            "requests",
            Limit::token_bucket(Rate::per_minute(20)),
            Plan::rate(Rate::per_minute(600)),
        ))
        .rule(per_customer("streams", Limit::concurrency(2), Plan::concurrency(20)))
        .rule(
            per_customer(
                "tokens",
                Limit::sliding_window(Rate::per_minute(1_000)),
                Plan::rate(Rate::per_minute(90_000)),
            )
            .cost(ESTIMATE)
            .settle(true),
        )
        .build()?;
    let layer = RateLimitLayer::new(policy);
    let app = Router::new()
        .route("/v1/generate", post(generate))
        .route("/v1/usage", get(usage).with_state(layer.limiter("tokens")?))
        .layer(layer)
        .layer(middleware::map_request(authenticate))
        // Outermost, so that guessing keys is limited too.
        .layer(RateLimitLayer::per_ip(Rate::per_second(100)));

    let listener =
        tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into()))
            .await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("Listening on {url}");
    println!(
        "Try:    curl -N -X POST -H 'Authorization: Bearer free-key' {url}/v1/generate; curl -H 'Authorization: Bearer free-key' {url}/v1/usage"
    );
    println!(
        "Expect: {REPLY_TOKENS} words, then 950 of 1000 tokens left, though {ESTIMATE} were held meanwhile"
    );
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
