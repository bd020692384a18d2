//! Several limiters at once.

use tower_sluice::{Key, Limit, Limiter, ManualClock, Rate, Reason, Rule};

use crate::harness::*;

fn requests_and_tokens() -> (Limiter, Limiter, ManualClock) {
    let (requests, clock) = limiter(Rule::new("requests", Key::manual(), bucket(2)));
    let tokens = Rule::new("tokens", Key::manual(), bucket(100)).settle(true);
    (requests, Limiter::builder(tokens).clock(clock.clone()).build().unwrap(), clock)
}

fn used(limiter: &Limiter) -> u64 {
    now(limiter.usage("a")).unwrap().used()
}

#[test]
fn all_is_taken_or_nothing_and_the_retry_time_satisfies_all() {
    let (requests, tokens, _clock) = requests_and_tokens();
    let claim = |cost| now(requests.claim("a", 1).and(tokens.claim("a", cost)).try_acquire());
    assert!(claim(90).unwrap().settle(80));
    let refusal = claim(50).unwrap_err();
    assert_eq!((refusal.rule(), refusal.retry_after()), ("tokens", Some(ms(300))));
    assert_eq!(claim(101).unwrap_err().reason(), Reason::NeverFits);
    assert_eq!((used(&requests), used(&tokens)), (1, 80));
    claim(20).unwrap();
    let refusal = claim(90).unwrap_err();
    assert_eq!((refusal.rule(), refusal.retry_after()), ("requests", Some(ms(900))));
    assert_eq!(refusal.violated_rules().collect::<Vec<_>>(), ["requests", "tokens"]);
}

#[test]
fn it_waits_for_each_and_a_drop_gives_all_back() {
    let (requests, tokens, clock) = requests_and_tokens();
    let claim = || Box::pin(requests.claim("a", 1).and(tokens.claim("a", 100)).acquire());
    now(claim()).unwrap();
    assert!(poll(&mut claim()).is_none());
    assert_eq!((used(&requests), used(&tokens)), (1, 100));
    let mut waiter = claim();
    assert!(poll(&mut waiter).is_none());
    clock.advance(ms(1000));
    now(waiter).unwrap();
}

#[test]
fn a_key_named_twice_costs_the_sum_and_each_limiter_keeps_its_own_clock() {
    let (hourly, _clock) = limiter(manual(Limit::token_bucket(Rate::per_hour(3))));
    let on_the_system_clock = Limiter::new(bucket(1000)).unwrap();
    let claim =
        || on_the_system_clock.claim("a", 1).and(hourly.claim("a", 1)).and(hourly.claim("a", 1));
    assert!(now(claim().try_acquire()).is_ok());
    assert_eq!(now(claim().try_acquire()).unwrap_err().retry_after(), Some(ms(1_200_000)));
}
