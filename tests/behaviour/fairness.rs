//! Tenants that share one limit, in seeded simulations of the real layer on virtual time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Key, Limit, Plan, PolicyReader, RateLimitLayer, Reason, Refusal, Rule};

use crate::adaptive::workloads::repeatable_clock;
use crate::harness::*;

const WORKERS: usize = 20;
/// The mean of an ordinary request, in seconds. So the backend completes 400 a second.
const WORK: f64 = 0.05;
const WARM_UP: Duration = Duration::from_secs(10);
const MEASURED: Duration = Duration::from_secs(30);

const FIXED: &str = "concurrency = 20\nmax_wait = '500ms'";
const ADAPTIVE: &str = "concurrency = 'adaptive'\nmax_wait = '500ms'";
const BUCKET: &str = "rate = '400/s'\nburst = 100";

#[derive(Clone, Copy)]
struct Tenant {
    /// The work that it offers, as a share of the backend's capacity.
    load: f64,
    slowness: f64,
    plan: &'static str,
    /// Whether each of its requests has a new key.
    is_flood: bool,
}

fn tenant(load: f64) -> Tenant {
    Tenant { load, slowness: 1.0, plan: "basic", is_flood: false }
}

#[derive(Clone, Copy, Debug, Default)]
struct Served {
    offered: f64,
    passed: f64,
    /// As a share of the backend's capacity.
    work: f64,
    /// In seconds. It includes the time that requests queue in the backend.
    slot_time: f64,
}

fn total(tenants: &[Served]) -> Served {
    let sum = |field: fn(&Served) -> f64| tenants.iter().map(field).sum();
    Served {
        offered: sum(|one| one.offered),
        passed: sum(|one| one.passed),
        work: sum(|one| one.work),
        slot_time: sum(|one| one.slot_time),
    }
}

/// Arrivals are Poisson and open-loop, and the work is lognormal.
async fn simulate(limit: &str, tenants: &[Tenant]) -> Vec<Served> {
    let priorities = if limit == BUCKET { "" } else { ", high.priority = 1, low.priority = -1" };
    let policy = format!(
        "[[rule]]\nname = 'backend'\nkey = 'global'\nfair_by = 'header:tenant'\nplan = 'header:plan'\n{limit}\n\
         plans = {{ basic.weight = 1, double.weight = 2, fourfold.weight = 4{priorities} }}"
    );
    let policy = PolicyReader::new().parse(&policy).unwrap();
    let layer = RateLimitLayer::builder(policy).clock(repeatable_clock().await).build().unwrap();
    let workers = Arc::new(Semaphore::new(WORKERS));
    let service = layer.layer(service_fn(move |request: Request<Duration>| {
        let workers = Arc::clone(&workers);
        async move {
            let (admitted, _worker) = (Instant::now(), workers.acquire().await);
            sleep(*request.body()).await;
            Response::builder().extension(admitted.elapsed()).body(String::new())
        }
    }));

    let (mut random, mut arrivals) = (fastrand::Rng::with_seed(1), Vec::new());
    for (number, tenant) in tenants.iter().enumerate() {
        let (gap, mut time) = (WORK * tenant.slowness / (tenant.load * WORKERS as f64), 0.0);
        // A flood begins once the other tenants are known.
        time += if tenant.is_flood { 5.0 } else { 0.0 };
        while time < (WARM_UP + MEASURED).as_secs_f64() {
            time -= gap * (1.0 - random.f64()).ln();
            let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
            let work = WORK * tenant.slowness * (0.5 * normal - 0.125).exp();
            arrivals.push((ms((time * 1000.0) as u64), number, ms((work * 1000.0).round() as u64)));
        }
    }
    arrivals.sort_by_key(|(time, ..)| *time);

    let (started, served) =
        (Instant::now(), Arc::new(Mutex::new(vec![Served::default(); tenants.len()])));
    for (serial, (time, number, work)) in arrivals.into_iter().enumerate() {
        sleep_until(started + time).await;
        let Tenant { plan, is_flood, .. } = tenants[number];
        let name = if is_flood { 1000 + serial } else { number };
        let request =
            Request::builder().header("tenant", name).header("plan", plan).body(work).unwrap();
        let (call, served) = (service.clone().oneshot(request), Arc::clone(&served));
        tokio::spawn(async move {
            let slot_time = call.await.unwrap().extensions_mut().remove::<Duration>();
            let passed = f64::from(slot_time.is_some());
            if (WARM_UP..WARM_UP + MEASURED).contains(&time) {
                let served = &mut served.lock().unwrap()[number];
                served.offered += 1.0;
                served.passed += passed;
                served.slot_time += slot_time.unwrap_or_default().as_secs_f64();
                served.work += passed * work.div_duration_f64(MEASURED) / WORKERS as f64;
            }
        });
    }
    sleep(ms(10_000)).await;
    let served = served.lock().unwrap().clone();
    println!("{limit:?}: {served:.3?}");
    served
}

/// Nine tenants at half their share beside `other`.
async fn quiet_ones_are_served_beside(other: Tenant) {
    for limit in [FIXED, ADAPTIVE, BUCKET] {
        let served = simulate(limit, &[&[tenant(0.05); 9][..], &[other]].concat()).await;
        let quiet = total(&served[..9]);
        assert!(quiet.passed >= 0.995 * quiet.offered, "{limit}: {quiet:?}");
        assert!(total(&served).work >= 0.95, "{limit}: {served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_noisy_tenant_takes_only_what_the_quiet_ones_leave() {
    quiet_ones_are_served_beside(tenant(2.0)).await;
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_new_keys_starves_no_known_tenant() {
    quiet_ones_are_served_beside(Tenant { is_flood: true, ..tenant(2.0) }).await;
}

#[tokio::test(start_paused = true)]
async fn weights_hold_within_five_percent() {
    for limit in [FIXED, ADAPTIVE, BUCKET] {
        let served = simulate(
            limit,
            &["basic", "double", "fourfold"].map(|plan| Tenant { plan, ..tenant(1.0) }),
        )
        .await;
        for (one, weight) in served.iter().zip([1.0, 2.0, 4.0]) {
            let of_its_share = one.work / total(&served).work / (weight / 7.0);
            assert!((0.95..=1.05).contains(&of_its_share), "{limit}: {served:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_top_priority_is_served_in_full_while_it_fits() {
    for limit in [FIXED, ADAPTIVE] {
        let tenants = [("high", 0.6), ("basic", 0.6), ("low", 1.0)]
            .map(|(plan, load)| Tenant { plan, ..tenant(load) });
        let served = simulate(limit, &tenants).await;
        assert_eq!(served[0].passed, served[0].offered, "{limit}");
        assert!(served[1].work > 0.3 && served[2].work < 0.02, "{limit}: {served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_with_slow_requests_get_the_same_slot_time() {
    let tenants = [1.0, 1.0, 10.0, 10.0].map(|slowness| Tenant { slowness, ..tenant(0.75) });
    // With no `initial`, the backlog of this mix's cold start would outlast the warm-up.
    for limit in [FIXED, "concurrency = { initial = 20 }\nmax_wait = '500ms'"] {
        let served = simulate(limit, &tenants).await;
        let slow_to_quick = total(&served[2..]).slot_time / total(&served[..2]).slot_time;
        assert!((0.9..=1.1).contains(&slow_to_quick), "{limit}: {served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_alone_gets_it_all() {
    for limit in [FIXED, BUCKET] {
        assert!(simulate(limit, &[tenant(1.5)]).await[0].work >= 0.97, "{limit}");
    }
}

fn by_tenant(limit: Limit) -> Rule {
    Rule::new("shared", Key::global(), limit).fair_by(Key::manual())
}

#[test]
fn a_full_queue_drops_from_the_longest_of_the_lowest_priority() {
    let (limiter, clock) = limiter(by_tenant(Limit::concurrency(1)).max_queue(3));
    let urgent = limiter.with_plan(Plan::default().priority(1));
    for tenant in ["a", "b"] {
        now(limiter.acquire(tenant, 1)).unwrap();
    }
    let held = now(limiter.acquire("a", 1)).unwrap();
    let mut waiters = Vec::new();
    for (limiter, tenant) in
        [(&limiter, "a"), (&limiter, "a"), (&limiter, "a"), (&limiter, "b"), (&urgent, "c")]
    {
        waiters.push(Box::pin(limiter.acquire(tenant, 1)));
        assert!(poll(waiters.last_mut().unwrap()).is_none());
    }
    assert!(
        now(limiter.acquire("a", 1)).is_err(),
        "the longest queue does not grow at another's cost"
    );
    assert!(waiters.drain(1..3).all(|displaced| now(displaced).is_err()));
    assert_eq!(limiter.snapshot().rules[0].queue_drops, 2);
    // Then the urgent one goes first, and after it the tenant that has had less slot time.
    clock.advance(ms(10));
    drop(held);
    assert!(poll(&mut waiters[0]).is_none());
    for _ in 0..3 {
        now(waiters.pop().unwrap()).unwrap();
    }
}

#[test]
fn a_heavy_tenant_s_retry_time_is_true_and_any_cost_that_fits_passes_in_the_end() {
    for cost in [1, 30, 100] {
        let (limiter, clock) = limiter(by_tenant(bucket(100)));
        for _ in 0..50 {
            let Err(refusal) = limiter.try_acquire_sync("a", cost) else { continue };
            clock.advance(refusal.retry_after().unwrap() - Duration::from_micros(5));
            assert!(limiter.try_acquire_sync("a", cost).is_err());
            clock.advance(Duration::from_micros(5));
            assert!(limiter.try_acquire_sync("a", cost).is_ok());
        }
    }
}

#[test]
fn the_key_with_the_most_waiters_gives_a_place_up() {
    let app =
        App::with(policy([per_ip(bucket(1)).max_wait(ms(9000))]), |layer| layer.max_waiters(4));
    let mut greedy = [(); 5].map(|()| app.call(get("/")));
    assert_eq!(greedy.iter_mut().filter_map(poll).count(), 1);
    assert_eq!(app.status(get("/")), 503);
    let mut other = [(); 4].map(|()| app.call(from("192.0.2.2")));
    let statuses = |calls: &mut [Call]| {
        Vec::from_iter(
            calls.iter_mut().map(|call| poll(call).map(|answer| answer.status().as_u16())),
        )
    };
    assert_eq!(statuses(&mut other), [Some(200), None, None, Some(503)]);
    let displaced = poll(&mut greedy[4]).unwrap();
    assert_eq!(displaced.extensions().get::<Refusal>().unwrap().reason(), Reason::TooManyWaiters);
    assert_eq!(statuses(&mut greedy[1..4]), [None, None, Some(503)]);
}

#[test]
fn settings_that_do_not_go_together_are_errors() {
    let fair = "fair_by = 'ip'\n";
    let plans = |plan: &str| format!("plan = 'header:plan'\nplans.a = {{ {plan} }}");
    for (settings, expected) in [
        (format!("{fair}concurrency = 4"), "needs `max_wait` or `max_queue`"),
        (format!("{fair}breaker = true"), "needs `concurrency`, or a plain token bucket"),
        (format!("{fair}rate = '5/s'\nalgorithm = 'sliding-log'"), "or a plain token bucket"),
        (format!("{fair}rate = '5/s'\npay_later = true"), "or a plain token bucket"),
        (format!("{fair}rate = '5/s'\nmax_wait = '1s'"), "does not go with `max_wait`"),
        (format!("{fair}rate = '5/s'\nsettle = true"), "does not go with `settle`"),
        (format!("{fair}rate = '5/s'\n{}", plans("priority = 1")), "takes only weights"),
        (format!("{fair}rate = '5/s'\n{}", plans("rate = '9/s'")), "and no numbers"),
        (format!("{fair}rate = '5/s'\n{}", plans("weight = 0")), "1 to 1000000"),
        (format!("{fair}{FIXED}\n{}", plans("priority = 200")), "-128 to 127"),
        (format!("{fair}{FIXED}\non_store_error = 'deny'"), "always kept in memory"),
        (format!("fair_by = 'global'\n{FIXED}"), "tells tenants apart"),
        (format!("{FIXED}\n{}", plans("weight = 2")), "`fair_by` is missing"),
    ] {
        let error = PolicyReader::new()
            .parse(&format!("[[rule]]\nname = 'a'\nkey = 'global'\n{settings}"))
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
