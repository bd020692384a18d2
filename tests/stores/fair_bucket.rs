//! A token bucket with `fair_by`, at a lone tenant's burst and under unequal costs.

use std::time::Duration;

use tower_sluice::{Key, Limit, Rate, Reason, Rule};

use super::{App, Backend, seconds};

fn shared(rate: Rate) -> Rule {
    Rule::new("api", Key::global(), Limit::token_bucket(rate)).fair_by(Key::manual())
}

#[tokio::test]
async fn a_lone_tenant_gets_each_burst_and_leaves_room_for_a_newcomer() {
    let backend = Backend::start();
    let app = App::new(&backend, shared(Rate::per_minute(100)));
    for round in 0..3 {
        let mut passed = 0;
        for _ in 0..200 {
            passed += u32::from(app.limiter.try_acquire("lone", 1).await.is_ok());
        }
        assert_eq!(passed, 96);
        assert!(app.limiter.try_acquire(("newcomer", round), 1).await.is_ok());
        app.clock.advance(seconds(60));
    }
}

#[tokio::test]
async fn tenants_get_equal_tokens_whatever_their_costs() {
    let backend = Backend::start();
    let app = App::new(&backend, shared(Rate::per_minute(6000)));
    let (costs, mut tokens) = ([10, 2000], [0_u64; 2]);
    // Each asks for more than the whole rate, for 20 minutes.
    for step in 0..12_000 {
        app.clock.advance(Duration::from_millis(100));
        for tenant in [0, 0, 1].into_iter().take(if step % 10 == 0 { 3 } else { 2 }) {
            if app.limiter.try_acquire(tenant, costs[tenant]).await.is_ok() {
                tokens[tenant] += costs[tenant];
            }
        }
    }
    let all = tokens[0] + tokens[1];
    assert!((35..=65).contains(&(100 * tokens[1] / all)) && all >= 120_000, "{tokens:?}");
}

#[tokio::test]
async fn a_caller_who_would_wait_is_refused() {
    let backend = Backend::start();
    let app = App::new(&backend, shared(Rate::per_minute(1)));
    app.limiter.acquire("lone", 1).await.unwrap();
    let refusal = app.limiter.reserve("lone", 1).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::OverLimit);
}
