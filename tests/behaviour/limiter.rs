use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{
    Breaker, CallError, Clock, Key, Limit, Limiter, Rate, RateLimitLayer, Reason, Rule,
};

use crate::harness::*;

fn on_tokio(rule: Rule) -> Limiter {
    Limiter::builder(rule).clock(Clock::tokio()).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn try_wait_and_reserve() {
    let (limiter, started) = (on_tokio(manual(bucket(10))), Instant::now());
    limiter.try_acquire("a", 10).await.unwrap();
    assert_eq!(limiter.try_acquire("a", 2).await.unwrap_err().retry_after(), Some(ms(200)));
    assert_eq!(
        limiter.acquire_within("a", 2, ms(199)).await.unwrap_err().reason(),
        Reason::OverLimit
    );
    assert!(tokio::time::timeout(ms(100), limiter.acquire("a", 10)).await.is_err());
    tokio::spawn(limiter.acquire(String::from("a"), 3)).await.unwrap().unwrap();
    assert_eq!(started.elapsed(), ms(300));
    let reservation = limiter.reserve(b"a", 5).await.unwrap();
    assert_eq!(reservation.wait(), Some(ms(500)));
    reservation.await.unwrap();
    assert_eq!(started.elapsed(), ms(800));
}

#[tokio::test(start_paused = true)]
async fn the_layer_wraps_any_service() {
    let limiter = on_tokio(manual(bucket(10)).max_wait(ms(500)));
    let service = RateLimitLayer::for_calls(limiter, |job: &(u8, u64)| job.0, |job| job.1)
        .layer(service_fn(async |job: (u8, u64)| Ok::<_, String>(job.1)));
    let started = Instant::now();
    for job in [(1, 10), (2, 10), (1, 5)] {
        assert_eq!(service.clone().oneshot(job).await.unwrap(), job.1);
    }
    assert!(
        matches!(service.oneshot((1, 6)).await, Err(CallError::Refused(refusal)) if refusal.retry_after() == Some(ms(600)))
    );
    assert_eq!(started.elapsed(), ms(500));
}

#[test]
fn a_breaker_around_a_client_counts_its_errors() {
    let (limiter, _) = limiter(manual(Limit::breaker(Breaker::new().min_calls(2))));
    let client = RateLimitLayer::for_calls(limiter, |_| (), |_| 1)
        .layer(service_fn(async |()| Err::<(), _>("down")));
    let errors = [(); 3].map(|()| now(client.clone().oneshot(())).unwrap_err().to_string());
    assert_eq!(errors, ["down", "down", "rule manual: the breaker is open"]);
}

#[cfg(feature = "stream")]
#[tokio::test(start_paused = true)]
async fn a_paced_stream_keeps_every_item_in_order() {
    use futures_util::StreamExt;
    let started = Instant::now();
    let paced = on_tokio(manual(bucket(2))).pace(
        futures_util::stream::iter([2, 1, 9, 2]),
        |_| (),
        |cost| *cost,
    );
    let items: Vec<_> = paced
        .map(|(cost, permit)| (cost, permit.is_ok(), started.elapsed().as_millis()))
        .collect()
        .await;
    assert_eq!(items, [(2, true, 0), (1, true, 500), (9, false, 500), (2, true, 1500)]);
}

#[test]
fn a_permit_of_a_plain_limiter_settles() {
    let limiter = Limiter::new(Limit::token_bucket(Rate::per_day(1000))).unwrap();
    let permits =
        [limiter.try_acquire_sync((), 400).unwrap(), now(limiter.acquire((), 400)).unwrap()];
    assert!(permits.iter().all(|permit| permit.settle(50) && !permit.settle(0)));
    assert_eq!(permits[0].usage(&limiter).unwrap().used(), 50);
    assert_eq!(now(limiter.usage(())).unwrap().used(), 100);

    let slots = Limiter::new(Limit::concurrency(1)).unwrap();
    let permit = slots.try_acquire_sync((), 1).unwrap();
    assert!(!permit.settle(0) && slots.try_acquire_sync((), 1).is_err());
}

#[test]
fn settling_a_claim_leaves_alone_the_rates_that_have_no_settle() {
    let daily = || manual(Limit::fixed_window(Rate::per_day(1000)));
    let [(requests, _), (tokens, _)] = [daily(), daily().settle(true)].map(limiter);
    let permit = now(requests.claim((), 1).and(tokens.claim((), 400)).acquire()).unwrap();
    assert!(permit.settle(137));
    assert_eq!([requests, tokens].map(|limiter| now(limiter.usage(())).unwrap().used()), [1, 137]);
}

#[test]
fn the_true_cost_of_an_unlimited_rate_goes_to_no_other_in_its_claim() {
    let daily = || manual(Limit::fixed_window(Rate::per_day(1000)));
    let [(requests, _), (tokens, _)] = [daily(), daily().settle(true)].map(limiter);
    let tokens = tokens.with_plan(tower_sluice::Plan::unlimited());
    let permit = now(requests.claim((), 1).and(tokens.claim((), 400)).acquire()).unwrap();
    assert!(!permit.settle(5000));
    assert_eq!(now(requests.usage(())).unwrap().used(), 1);
    assert!(permit.settle_for(&requests, 2));
}

#[test]
fn a_key_cannot_evict_the_count_of_a_global_rule() {
    let global = |name| Rule::new(name, Key::global(), Limit::token_bucket(Rate::per_day(100)));
    let app = App::new([global("all"), global("fair").fair_by(Key::header("tenant"))]);
    assert_eq!(app.passing(3, || get("/")), 3);
    let [all, fair] = ["all", "fair"].map(|rule| app.layer.limiter(rule).unwrap());
    let log = logged(|| {
        for refusal in [
            all.try_acquire_sync("x", 1).unwrap_err(),
            now(all.acquire("x", 1)).unwrap_err(),
            now(all.claim("x", 1).acquire()).unwrap_err(),
        ] {
            assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::NeedlessKey, None));
        }
    });
    assert_eq!(log.lines().filter(|line| line.contains("ERROR")).count(), 1, "{log}");
    assert!(now(all.usage("x")).unwrap_err().to_string().contains("takes the key ()"));
    // Under `fair_by` the key is the tenant, which can take tokens but has no block or count of its own.
    assert!(fair.try_acquire_sync("tenant-7", 1).is_ok() && all.try_acquire_sync((), 1).is_ok());
    for limiter in [&all, &fair] {
        assert!(
            now(limiter.block("tenant-7", ms(1000))).is_err()
                && now(limiter.reset("tenant-7")).is_err()
        );
        assert_eq!(now(limiter.usage(())).unwrap().used(), 4);
    }
    assert_eq!(app.status(get("/")), 200);
}

#[test]
fn a_limiter_s_ipv4_prefix_can_be_set() {
    let limiter = Limiter::builder(manual(Limit::token_bucket(Rate::per_day(1))))
        .ipv4_prefix(24)
        .build()
        .unwrap();
    let passes =
        |address: [u8; 4]| limiter.try_acquire_sync(std::net::Ipv4Addr::from(address), 1).is_ok();
    assert_eq!([[10, 0, 0, 1], [10, 0, 1, 1], [10, 0, 1, 2]].map(passes), [true, true, false]);
}

#[test]
fn a_limiter_s_ipv6_prefix_can_be_set() {
    let build = |bits| {
        Limiter::builder(manual(Limit::token_bucket(Rate::per_day(1)))).ipv6_prefix(bits).build()
    };
    let limiter = build(64).unwrap();
    let passes =
        |text: &str| limiter.try_acquire_sync(text.parse::<std::net::IpAddr>().unwrap(), 1).is_ok();
    assert_eq!(
        ["2001:db8:0:1::1", "2001:db8:0:2::1", "2001:db8:0:2::2"].map(passes),
        [true, true, false]
    );
    assert!(
        build(129).unwrap_err().to_string().contains("`ipv6_prefix` is 129, expected 1 to 128")
    );
}

#[test]
fn usages_are_equal_if_they_tell_the_same() {
    let usage = |limit: Limit| now(limiter(manual(limit)).0.usage("a")).unwrap();
    assert_eq!(usage(bucket(1).burst(10)), usage(bucket(2).burst(10)));
    assert_ne!(usage(bucket(1).burst(10)), usage(bucket(1).burst(11)));
}

#[test]
fn a_permit_crosses_a_caught_panic() {
    let (limiter, _) = limiter(manual(bucket(10)));
    let permit = now(limiter.try_acquire("a", 1)).unwrap();
    let work = || {
        permit.settle(4);
        std::panic::resume_unwind(Box::new(()));
    };
    assert!(std::panic::catch_unwind(work).is_err());
    assert!(!std::panic::catch_unwind(move || permit.settle(9)).unwrap());
    assert_eq!(now(limiter.usage("a")).unwrap().used(), 4);
}
