//! Who is calling, and on which plan.

use axum::extract::Request;
use axum::http::StatusCode;
use tower_sluice::{Anchor, Plan, Rate};

#[derive(Clone)]
pub struct Customer {
    pub name: &'static str,
    pub plan: Plan,
}

pub fn exists(name: &str) -> bool {
    let keys = ["free-key", "pro-key", "raised-key", "trial-key", "staff-key"];
    keys.into_iter().filter_map(customer_with).any(|customer| customer.name == name)
}

/// Stands in for a database.
fn customer_with(api_key: &str) -> Option<Customer> {
    let billed_on = |date: &str| date.parse::<Anchor>().ok();
    let (name, plan) = match api_key {
        "free-key" => ("ada", Plan::named("free").anchor(billed_on("2026-01-31")?)),
        "pro-key" => {
            ("grace", Plan::named("pro").anchor(billed_on("2026-03-17T00:00[Asia/Tokyo]")?))
        }
        // Support has raised this customer's request rate, and nothing else.
        "raised-key" => {
            let raised = Plan::rate(Rate::per_second(50));
            ("alan", Plan::named("free").for_rule("requests", raised))
        }
        // A month with room for little more than one estimate.
        "trial-key" => {
            let trial = Plan::rate(Rate::per_month(600));
            ("edsger", Plan::named("free").for_rule("monthly", trial))
        }
        "staff-key" => ("staff", Plan::unlimited()),
        _ => return None,
    };
    Some(Customer { name, plan })
}

/// Runs before the limits, so that they count verified customers rather than whatever a client sends.
pub async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let credentials = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let api_key = credentials.and_then(|text| text.strip_prefix("Bearer "));
    let customer = api_key.and_then(customer_with).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(customer);
    Ok(request)
}
