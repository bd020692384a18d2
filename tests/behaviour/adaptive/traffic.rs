//! The limit under the defaults before healthy, overloaded and streaming services, on virtual time.

use std::time::Duration;

use axum::body::Body;
use http::Request;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Adaptive, Key, Limit, Limiter, RateLimitLayer, Rule};

use super::backend::{Backend, Preamble, Work};
use super::workloads::*;

const SEEDS: [u64; 3] = [1, 2, 3];

#[track_caller]
fn assert_harmless(workloads: &[(&str, Workload)], seeds: &[u64], run: impl Fn(&Traffic) -> Tally) {
    for (name, workload) in workloads {
        for &seed in seeds {
            let tally = run(&Traffic::new(*workload, seed));
            assert!(tally.refused <= 0.01, "{name}, seed {seed}: {tally:?}");
        }
    }
}

#[track_caller]
fn assert_served_promptly(workload: Workload, least_share: f64) {
    for seed in SEEDS {
        let tally = Traffic::new(workload, seed).run(Some(adaptive()));
        assert!(tally.prompt >= least_share, "seed {seed}: {tally:?}");
    }
}

#[test]
fn healthy_services_are_left_alone() {
    assert_harmless(&HEALTHY, &SEEDS, |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn healthy_services_are_left_alone_with_fair_shares_and_a_wait() {
    assert_harmless(&HEALTHY, &[4], |traffic| traffic.run(Some(fair())));
}

/// Calls the backend as a client would, through `for_calls` or holding a permit.
fn run_outbound(traffic: &Traffic, holds_permits: bool) -> Tally {
    on_virtual_time(async |clock| {
        let rule = Rule::new("upstream", Key::manual(), Limit::adaptive(Adaptive::new()));
        let limiter = Limiter::builder(rule.max_wait(Duration::ZERO)).clock(clock).build().unwrap();
        let (backend, prompt) = (Backend::new(traffic.workers), traffic.prompt);
        let upstream = service_fn(move |request| backend.clone().serve(request));
        let layered = RateLimitLayer::for_calls(limiter.clone(), |_: &Request<Body>| (), |_| 1)
            .layer(upstream.clone());
        let client = |_, visit: Visit| {
            let request = Request::builder().extension(visit.work).body(Body::empty()).unwrap();
            let (limiter, upstream, layered) = (limiter.clone(), upstream.clone(), layered.clone());
            async move {
                let mut is_refused = false;
                let call = async {
                    let response = match holds_permits.then(|| limiter.try_acquire_sync((), 1)) {
                        Some(Ok(_permit)) => upstream.oneshot(request).await.ok(),
                        Some(Err(_)) => None,
                        None => layered.oneshot(request).await.ok(),
                    };
                    is_refused = response.is_none();
                    response
                };
                let fate = fate_of(visit, prompt, call).await;
                if is_refused { Fate::Refused } else { fate }
            }
        };
        traffic.send(client).await
    })
}

#[test]
fn outbound_calls_are_left_alone_and_protected_alike() {
    for holds_permits in [false, true] {
        assert_harmless(&HEALTHY, &[5], |traffic| run_outbound(traffic, holds_permits));
        let tally = run_outbound(&Traffic::new(OVERLOADED[0].2, 1), holds_permits);
        assert!(tally.prompt >= 0.43, "half is the most: {tally:?}");
    }
}

#[test]
fn overloaded_services_serve_nearly_as_many_promptly_as_under_the_best_fixed_limit() {
    for (name, best, workload) in OVERLOADED {
        let mut shares = SEEDS.map(|seed| {
            let traffic = Traffic::new(workload, seed);
            traffic.run(Some(adaptive())).prompt / traffic.run(Some(fixed(best))).prompt
        });
        shares.sort_by(f64::total_cmp);
        assert!(shares[1] >= 0.8 && shares[0] >= 0.75, "{name}: {shares:?}");
    }
}

#[test]
fn quiet_tenants_of_an_llm_are_served_beside_a_noisy_one() {
    let from_20 = Rule::new("backend", Key::global(), Limit::adaptive(Adaptive::new().initial(20)))
        .fair_by(Key::extension::<u64>())
        .max_wait(Duration::from_millis(500));
    for (seed, rule) in [(1, fair()), (2, fair()), (3, fair()), (4, from_20)] {
        let tally = Traffic::new(|t| llm_at_twice(t, Preamble::None), seed).run(Some(rule));
        assert!(tally.quiet_prompt >= 0.9, "seed {seed}: {tally:?}");
    }
}

#[test]
fn an_upstream_that_says_529_is_spared_as_one_that_says_503() {
    let workloads: [Workload; 2] = [
        |t| {
            t.steady(0.0..20.0, 600.0, |r, _| visit(Work::PoolOr(about(r, 0.1), 503)))
                .counted_from(5.0)
        },
        |t| {
            t.steady(0.0..20.0, 600.0, |r, _| visit(Work::PoolOr(about(r, 0.1), 529)))
                .counted_from(5.0)
        },
    ];
    for tally in workloads.map(|workload| Traffic::new(workload, 1).run(Some(adaptive()))) {
        assert!(tally.failed <= 0.035 && tally.prompt >= 0.28, "a third is the most: {tally:?}");
    }
}

#[test]
fn a_service_that_becomes_slow_but_roomy_during_an_overload_is_soon_left_alone() {
    let workloads: [(&str, Workload); 2] = [
        ("2 s", |t| {
            t.steady(0.0..10.0, 400.0, |r, _| query(r))
                .steady(10.0..75.0, 250.0, |r, _| wait(r, 2.0))
                .counted_from(70.0)
        }),
        ("0.5 s more", |t| {
            t.steady(0.0..10.0, 400.0, |r, _| query(r))
                .steady(10.0..75.0, 250.0, |r, _| visit(Work::Wait(0.5 + about(r, 0.1))))
                .counted_from(70.0)
        }),
    ];
    assert_harmless(&workloads, &SEEDS, |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn a_burst_that_takes_half_a_second_to_arrive_is_left_alone() {
    let workload: Workload = |t| {
        let query = |r: &mut fastrand::Rng, _| visit(Work::Pool(about(r, 0.025)));
        t.steady(0.0..20.0, 25.0, query).steady(15.0..15.5, 1400.0, query);
    };
    assert_harmless(&[("timers", workload)], &SEEDS, |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn clients_that_leave_get_nobody_else_refused() {
    fn beside(traffic: &mut Traffic, rate: f64, patience: f64, work: Work) {
        let leaver = Visit { patience, is_counted: false, ..visit(work) };
        traffic
            .steady(0.0..90.0, 20.0, |r, _| wait(r, 0.05))
            .steady(30.0..90.0, rate, |_, _| leaver);
    }
    let workloads: [(&str, Workload); 4] = [
        ("from the start", |t| {
            let leaver = Visit { patience: 1.0, is_counted: false, ..visit(Work::Wait(10.0)) };
            t.steady(0.0..60.0, 20.0, |r, _| wait(r, 0.05)).steady(0.0..60.0, 60.0, |_, _| leaver);
        }),
        ("half of all", |t| beside(t, 20.0, 1.0, Work::Wait(10.0))),
        ("nine in ten", |t| beside(t, 180.0, 0.3, Work::Wait(10.0))),
        ("gRPC watches", |t| beside(t, 60.0, 5.0, Work::Messages { count: 1000, each: 0.01 })),
    ];
    assert_harmless(&workloads, &SEEDS, |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn a_service_that_becomes_too_slow_for_some_clients_is_left_alone_within_a_minute() {
    fn slows(traffic: &mut Traffic, from: f64, patience: f64) {
        let call =
            |r: &mut _, at| Visit { patience, ..wait(r, if at < 30.0 { from } else { 2.0 }) };
        traffic.steady(0.0..150.0, 30.0, call).counted_from(90.0);
    }
    let workloads: [(&str, Workload); 2] =
        [("a quarter leave", |t| slows(t, 0.5, 2.5)), ("half leave", |t| slows(t, 0.1, 1.8))];
    assert_harmless(&workloads, &[1, 2, 3, 4, 5, 6], |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn an_overload_is_found_though_its_clients_leave_early() {
    let workload: Workload = |t| {
        let query = |r: &mut fastrand::Rng, _| Visit { patience: 0.5, ..query(r) };
        t.steady(0.0..10.0, 180.0, query).steady(10.0..30.0, 600.0, query).counted_from(10.0);
    };
    // The pool can serve a third at most.
    assert_served_promptly(workload, 0.29);
}

#[test]
fn an_overload_is_found_beside_quick_routes_when_the_work_outlives_its_clients() {
    let workload: Workload = |t| {
        let query = |r: &mut fastrand::Rng, _| Visit {
            patience: 0.5,
            ..visit(Work::Detached(about(r, 0.1)))
        };
        t.steady(0.0..50.0, 150.0, |r, _| Visit { is_counted: false, ..wait(r, 0.002) });
        t.steady(0.0..10.0, 120.0, query).steady(10.0..50.0, 400.0, query).counted_from(10.0);
    };
    // The pool can serve half at most.
    assert_served_promptly(workload, 0.4);
}

#[test]
fn a_flood_that_the_handler_turns_away_costs_the_others_only_one_experiment() {
    let workload: Workload = |t| {
        let flooder = Visit { is_counted: false, ..visit(Work::Fail(0.001, 429)) };
        t.steady(10.0..50.0, 1000.0, |_, _| flooder);
        t.steady(0.0..50.0, 20.0, |r, _| wait(r, 0.1)).counted_from(20.0);
    };
    assert_harmless(&[("429s", workload)], &SEEDS, |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn the_limit_ends_within_a_few_latencies_of_an_outage() {
    fn outage(traffic: &mut Traffic, end: f64, failure: Work) {
        let call =
            |r: &mut _, at| if (30.0..end).contains(&at) { visit(failure) } else { wait(r, 1.0) };
        traffic.steady(0.0..120.0, 30.0, call).counted_from(end + 12.0);
    }
    let workloads: [(&str, Workload); 5] = [
        ("503s among calls of 5 s", |t| {
            let call = |r: &mut _, at| {
                if (60.0..66.0).contains(&at) { visit(Work::Fail(0.1, 503)) } else { wait(r, 5.0) }
            };
            t.steady(0.0..150.0, 20.0, call).counted_from(100.0);
        }),
        ("503s", |t| outage(t, 60.0, Work::Fail(0.05, 503))),
        ("a moment of 503s", |t| outage(t, 34.0, Work::Fail(0.05, 503))),
        ("timeouts", |t| outage(t, 60.0, Work::Fail(3.0, 504))),
        ("pages, after a pause", |t| {
            t.steady(0.0..10.0, 100.0, |_, _| visit(Work::Fail(0.05, 503)));
            t.bursts(600.0..660.0, 10.0, 30, |r| wait(r, 0.1)).counted_from(600.0);
        }),
    ];
    assert_harmless(&workloads, &SEEDS, |traffic| traffic.run(Some(adaptive())));
}

#[test]
fn calls_that_never_end_cannot_shut_the_service() {
    let workload: Workload = |t| {
        // They take every slot that the overload has left, and no call ends until the limit has risen.
        t.steady(0.0..10.0, 400.0, |r, _| query(r))
            .steady(10.0..11.0, 200.0, |_, _| listener(600.0));
        t.steady(11.0..30.0, 50.0, |r, _| query(r)).counted_from(15.0);
    };
    assert_harmless(&[("silent streams", workload)], &SEEDS, |traffic| {
        traffic.run(Some(adaptive()))
    });
}

#[test]
fn the_demos_quiet_tenant_is_served_when_the_work_becomes_slower() {
    let workload: Workload = |t| {
        let work = |at| visit(Work::Pool(if at < 20.0 { 0.1 } else { 0.3 }));
        (t.workers, t.prompt) = (8, 2.0);
        t.steady(0.0..40.0, 240.0, |_, at| Visit { tenant: 0, ..work(at) }).steady(
            0.0..40.0,
            6.0,
            |_, at| work(at),
        );
        t.visits.iter_mut().for_each(|visit| visit.tenant = visit.tenant.min(1));
        t.counted_from(20.0);
    };
    for seed in SEEDS {
        let tally = Traffic::new(workload, seed).run(Some(fair()));
        assert!(tally.quiet_prompt >= 0.95 && tally.prompt >= 0.09, "seed {seed}: {tally:?}");
    }
}
