use std::collections::VecDeque;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Breaker, Gauge, Key, Limit, Rule};

use crate::harness::*;

fn shed(name: &str, gauge: &Gauge, from: u32, to: u32) -> Rule {
    Rule::new(name, Key::global(), Limit::shed(gauge, from, to))
}

/// A minute in steps of 10 ms. Workers do 2 jobs a step, and then 1; clients offer 10 on average; the
/// gauge is fed every 100 ms. Returns the greatest depth and the share of the workers' time used.
fn simulate(seed: u64, is_protected: bool) -> (usize, f64) {
    let (depth, mut random) = (Gauge::new("jobs"), fastrand::Rng::with_seed(seed));
    let app = App::new(is_protected.then(|| shed("jobs", &depth, 100, 500)));
    let (mut queue, mut accepted, mut done, mut deepest) = (VecDeque::new(), 0, Vec::new(), 0);
    for step in 0..6000 {
        if step % 10 == 0 {
            depth.set(queue.len() as f64);
        }
        for _ in 0..app.passing(random.usize(..=20), || get("/")) {
            queue.push_back(accepted);
            accepted += 1;
        }
        deepest = deepest.max(queue.len());
        done.extend(std::iter::from_fn(|| queue.pop_front()).take(if step < 3000 { 2 } else { 1 }));
        app.clock.advance(ms(10));
    }
    let busy = done.len() as f64 / 9000.0;
    assert!(done.into_iter().chain(queue).eq(0..accepted), "a job was lost");
    (deepest, busy)
}

#[test]
fn shedding_bounds_the_backlog_and_keeps_workers_busy() {
    for seed in 0..3 {
        let (deepest, busy) = simulate(seed, true);
        assert!(deepest <= 500 && busy >= 0.95, "depth {deepest}, busy {busy}");
    }
    assert!(simulate(0, false).0 > 45_000);
}

#[test]
fn the_share_falls_evenly_and_lesser_routes_go_first() {
    let load = Gauge::new("load");
    let app = App::new([
        shed("lesser", &load, 10, 20).route("/lesser"),
        shed("core", &load, 20, 60).route("/core"),
    ]);
    let pattern = |reading, path| {
        load.set(reading);
        (0..8).map(|_| if app.status(get(path)) == 200 { '+' } else { '-' }).collect::<String>()
    };
    assert_eq!(
        [pattern(10.0, "/lesser"), pattern(20.0, "/lesser"), pattern(20.0, "/core")],
        ["++++++++", "--------", "++++++++"]
    );
    assert_eq!(
        [pattern(40.0, "/core"), pattern(50.0, "/core"), pattern(60.0, "/core")],
        ["-+-+-+-+", "---+---+", "--------"]
    );
}

#[test]
fn producers_are_slowed_and_woken_in_order() {
    let depth = Gauge::new("depth");
    let (limiter, _) = limiter(manual(Limit::shed(&depth, 0, 10)));
    depth.set(10.0);
    let mut producers: Vec<_> = (0..4).map(|_| Box::pin(limiter.acquire((), 1))).collect();
    assert!(producers.iter_mut().all(|producer| poll(producer).is_none()));
    depth.set(5.0);
    assert_eq!(
        producers.iter_mut().map(|producer| poll(producer).is_some()).collect::<Vec<_>>(),
        [true, true, false, false]
    );
    depth.set(0.0);
    assert!(producers[2..].iter_mut().all(|producer| poll(producer).unwrap().is_ok()));
}

#[test]
fn bad_and_stale_readings_are_ignored_with_a_warning() {
    let log = logged(|| {
        let load = Gauge::new("load").stale_after(ms(5000));
        let app = App::new([shed("shed", &load, 0, 10).max_queue(1)]);
        [99.0, f64::NAN, -1.0].into_iter().for_each(|reading| load.set(reading));
        assert_eq!(app.volley(2), [5000]);
        assert_eq!(app.passing(5, || get("/")), 5);
    });
    assert_eq!(
        ["NaN or negative", "no longer fed"].map(|warning| log.matches(warning).count()),
        [1, 1]
    );
}

#[test]
fn a_reload_revives_no_stale_gauge_and_a_shadow_leaves_no_waiters() {
    let load = Gauge::new("load");
    let rules = || {
        [
            shed("real", &load, 0, 10).route("/real"),
            shed("trial", &load, 0, 10).max_queue(1).shadow(true),
        ]
    };
    let app = App::new(rules());
    load.set(99.0);
    assert_eq!((app.passing(5, || get("/")), app.layer.snapshot().rules[1].delayed), (5, 5));
    app.clock.advance(ms(30_000));
    app.layer.reload(policy(rules()).build().unwrap()).unwrap();
    assert_eq!(app.status(get("/real")), 200);
}

#[test]
fn a_route_that_hangs_takes_no_slots_from_others() {
    let app = App::new([Rule::new("slots", Key::route(), Limit::concurrency(2))
        .route("/hangs")
        .route("/works")]);
    let _hanging = [(); 50].map(|()| app.call(get("/hangs")));
    assert_eq!((app.status(get("/hangs")), app.passing(10, || get("/works"))), (429, 10));
}

fn breaker() -> App {
    App::new([per_ip(Limit::breaker(Breaker::new().probes(2).slow_call(ms(1000))))])
}

fn fail(app: &App, count: usize) -> usize {
    (0..count).filter(|_| app.status(get("/").header("x-status", 500)) == 500).count()
}

#[test]
fn a_breaker_opens_probes_and_closes() {
    let app = breaker();
    assert_eq!(fail(&app, 50), 20);
    assert_eq!(
        (header(&app.answer(get("/")), "retry-after"), app.status(from("192.0.2.2"))),
        ("10", 200)
    );
    assert_eq!(app.layer.snapshot().rules[0].open_breakers, 1);

    app.clock.advance(ms(10_000));
    assert_eq!(fail(&app, 5), 1);
    app.clock.advance(ms(10_000));
    let cancelled = [(); 2].map(|()| app.call(get("/")));
    assert_eq!(app.status(get("/")), 503);
    drop(cancelled);
    assert_eq!(app.volley(50).len(), 2);
    assert_eq!((app.volley(50).len(), app.layer.snapshot().rules[0].open_breakers), (50, 0));
}

#[test]
fn racing_threads_get_only_the_probes() {
    let (limiter, clock) = limiter(manual(Limit::breaker(Breaker::new().min_calls(1))));
    limiter.try_acquire_sync((), 1).unwrap().fail();
    clock.advance(ms(10_000));
    let permits = std::thread::scope(|scope| {
        [(); 8]
            .map(|()| {
                scope.spawn(|| {
                    (0..200).flat_map(|_| limiter.try_acquire_sync((), 1)).collect::<Vec<_>>()
                })
            })
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(permits.iter().flatten().count(), 3);
}

#[test]
fn a_long_healthy_past_does_not_hide_a_failure() {
    let app = breaker();
    app.volley(1000);
    assert!(fail(&app, 100) <= 20);
}

#[test]
fn slow_calls_and_grpc_trailers_are_failures() {
    let app = breaker();
    let slow = [(); 20].map(|()| app.call(get("/")));
    app.clock.advance(ms(1001));
    assert_eq!((app.finish(slow), app.status(get("/"))), (vec![Some(0); 20], 503));

    for (status, after) in [(14, 503), (5, 200)] {
        let app = breaker();
        let trailers = move || {
            Ok::<_, ()>(http_body::Frame::<bytes::Bytes>::trailers(
                [("grpc-status".parse().unwrap(), status.into())].into_iter().collect(),
            ))
        };
        let respond = move |_: Request<()>| async move {
            Response::builder()
                .header("content-type", "application/grpc")
                .body(http_body_util::StreamBody::new(futures_util::stream::iter([trailers()])))
        };
        for _ in 0..20 {
            now(crate::support::example::text(
                now(app.layer.layer(service_fn(respond)).oneshot(get("/").body(()).unwrap()))
                    .unwrap(),
            ));
        }
        assert_eq!(app.status(get("/")), after);
    }
}

#[test]
fn our_own_refusals_are_no_failures() {
    let (outer, load) = (breaker(), Gauge::new("load"));
    load.set(1.0);
    let service = outer.layer.layer(
        App::new([shed("inner", &load, 0, 1)])
            .layer
            .layer(service_fn(async |_| Response::builder().body(String::new()))),
    );
    (0..50).for_each(|_| {
        assert_eq!(now(service.clone().oneshot(get("/").body(()).unwrap())).unwrap().status(), 503)
    });
    assert_eq!((outer.status(get("/")), outer.layer.snapshot().failures), (200, 0));
}

#[test]
fn thresholds_may_be_fractions() {
    let cpu = Gauge::new("cpu");
    let (limiter, _) = limiter(manual(Limit::shed(&cpu, 0.5, 1)));
    cpu.set(0.875);
    assert_eq!((0..100).filter(|_| limiter.try_acquire_sync((), 1).is_ok()).count(), 25);
}

#[test]
fn a_waiter_keeps_its_place_for_as_long_as_the_gauge_is_fed() {
    let depth = Gauge::new("jobs").stale_after(ms(1000));
    let (limiter, clock) = limiter(manual(Limit::shed(&depth, 0, 100)));
    depth.set(100.0);
    let mut waiters = Vec::new();
    // At the end, the first has waited for longer than a reading stays fresh, and the second has not.
    for _ in 0..2 {
        waiters.push(Box::pin(limiter.acquire((), 1)));
        assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_none()));
        clock.advance(ms(600));
        depth.set(100.0);
    }
    assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_none()));
    depth.set(50.0);
    assert_eq!(
        waiters.iter_mut().map(|waiter| poll(waiter).is_some()).collect::<Vec<_>>(),
        [true, false]
    );
    clock.advance(ms(1000));
    assert!(poll(&mut waiters[1]).is_some(), "a gauge that is no longer fed holds nobody");
}
