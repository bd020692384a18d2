//! A paid API. Each customer has requests a minute, tokens a minute, open streams, tokens a month from
//! their billing day, and a limit for each model that a request's body names. A reply holds an estimate on the way in and settles its true length,
//! also when the client leaves half-way.
//!
//! `cargo run --example llm_gateway --features axum,sqlite`. The counts are in the file `gateway.db`, so
//! they outlast a restart. `-- --store URL` puts them elsewhere.

mod admin;
mod customers;
mod models;
mod openai;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use clap::Parser;
use customers::Customer;
use models::{MODELS, Model};
use serde_json::{Map, Value, json};
use tower_sluice::{
    Error, Headers, Key, Limit, Plan, PlanSource, Policy, Rate, RateLimitLayer, Rule, Store, Ticket,
};

const ESTIMATE: u64 = 400;
const REPLY_TOKENS: u64 = 50;

#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "127.0.0.1:3000")]
    address: String,
    /// Where the counts live
    #[arg(long, value_name = "URL", default_value = "sqlite://gateway.db")]
    store: String,
}

fn policy() -> Result<Policy, Error> {
    let name = Key::from_fn(|head| Some(head.extensions.get::<Customer>()?.name));
    let plan = PlanSource::from_fn(|head| Some(head.extensions.get::<Customer>()?.plan.clone()));
    let rule = |rule, free, pro| {
        Rule::new(rule, name.clone(), free)
            .route("POST /v1/generate")
            .show_key(true)
            .plan(plan.clone())
            .plans([("free", Plan::default()), ("pro", pro)])
    };
    let requests = Limit::token_bucket(Rate::per_minute(20));
    let tokens = Limit::sliding_window(Rate::per_minute(1_000));
    let monthly = Limit::fixed_window(Rate::per_month(100_000));
    Policy::builder()
        .rule(rule("requests", requests, Plan::rate(Rate::per_minute(600))))
        .rule(rule("streams", Limit::concurrency(2), Plan::concurrency(20)))
        .rule(
            rule("tokens", tokens, Plan::rate(Rate::per_minute(90_000)))
                .cost(ESTIMATE)
                .settle(true),
        )
        .rule(
            rule("monthly", monthly, Plan::rate(Rate::per_month(50_000_000)))
                .cost(ESTIMATE)
                .settle(true),
        )
        .rule(per_model(name.clone()))
        .headers(Headers::None)
        .build()
}

/// A bucket for each customer and model, whose plan is the model's name.
fn per_model(customer: Key) -> Rule {
    let model = Key::from_fn(|head| Some(head.extensions.get::<Model>()?.0));
    let plans = MODELS.map(|(name, count)| (name, Plan::rate(Rate::per_minute(count))));
    Rule::new("model", customer.and(model), Limit::token_bucket(Rate::per_minute(MODELS[0].1)))
        .route("POST /v1/generate")
        .show_key(true)
        .plan(PlanSource::from_fn(|head| Some(Plan::named(head.extensions.get::<Model>()?.0))))
        .plans(plans)
}

/// Lives in the response's body, so it is dropped however the stream ends.
struct Generation {
    ticket: Ticket,
    tokens: u64,
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.ticket.settle("tokens", self.tokens);
        self.ticket.settle("monthly", self.tokens);
    }
}

async fn generate(Extension(ticket): Extension<Ticket>) -> Body {
    let next_word = async |mut generation: Generation| {
        if generation.tokens == REPLY_TOKENS {
            return None;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
        generation.tokens += 1;
        let word = if generation.tokens < REPLY_TOKENS { "word " } else { "end.\n" };
        Some((Ok::<_, Infallible>(word), generation))
    };
    Body::from_stream(futures_util::stream::unfold(Generation { ticket, tokens: 0 }, next_word))
}

async fn usage(
    State(layer): State<RateLimitLayer>,
    Extension(customer): Extension<Customer>,
) -> Result<Json<Map<String, Value>>, StatusCode> {
    let mut report = Map::new();
    for rule in ["requests", "tokens", "monthly"] {
        let limiter = layer.limiter(rule).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        let usage = limiter.with_plan(customer.plan.clone()).usage(customer.name).await;
        let usage = usage.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
        let numbers = usage.limit().map_or(json!("unlimited"), |limit| {
            json!({
                "limit": limit,
                "used": usage.used(),
                "held": usage.held(),
                "remaining": usage.remaining(),
                "reset_seconds": usage.reset_after().as_secs(),
            })
        });
        report.insert(rule.to_owned(), numbers);
    }
    Ok(Json(report))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Arguments::parse();
    let store = Store::from_url(&arguments.store)?.prefix("sluice:gateway:");
    store.ping().await?;
    let layer = RateLimitLayer::builder(policy()?)
        .store(store)
        .usage_headers(openai::usage_headers)
        .refusal_response(|refusal, usual| openai::error_response(refusal, usual, ESTIMATE))
        .build()?;
    let app = Router::new()
        .route("/v1/generate", post(generate))
        .route("/v1/usage", get(usage).with_state(layer.clone()))
        .layer(layer.clone())
        .layer(middleware::map_request(models::read_model))
        .layer(middleware::map_request(customers::authenticate))
        .nest("/admin", admin::routes(layer.clone()))
        // Outermost, so that guessing keys is limited too.
        .layer(RateLimitLayer::per_ip(Rate::per_second(100)));

    let listener = tokio::net::TcpListener::bind(arguments.address).await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("Listening on {url}");
    println!("Try:    curl -iN -X POST -H 'Authorization: Bearer free-key' {url}/v1/generate");
    println!("        curl -H 'Authorization: Bearer free-key' {url}/v1/usage");
    println!(
        "Expect: {REPLY_TOKENS} words, then {REPLY_TOKENS} tokens used, though {ESTIMATE} were held meanwhile"
    );
    println!("free-key is ada's. To ban her for 600 s, and to lift that and keep her count:");
    println!(
        "Ban:    curl -X POST -H 'Authorization: Bearer admin-key' {url}/admin/block/requests/ada/600"
    );
    println!("List:   curl -H 'Authorization: Bearer admin-key' {url}/admin/blocked");
    println!(
        "Unban:  curl -X POST -H 'Authorization: Bearer admin-key' {url}/admin/unblock/requests/ada"
    );
    println!(
        r#"Model:  curl -iN -H 'Authorization: Bearer pro-key' -d '{{"model":"large"}}' {url}/v1/generate"#
    );
    println!("Expect: a 429 for the fourth call in a minute, while the small model still answers");
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    // The last settlements may still be on their way.
    Ok(layer.flush().await?)
}
