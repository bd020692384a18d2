use std::collections::VecDeque;
use std::convert::Infallible;

use http::{Request, Response};
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_sluice::{Clock, Key, Limit, Rate, RateLimitLayer};

use crate::harness::*;

fn waiting_bucket() -> App {
    App::new([per_ip(bucket(5).burst(1)).max_wait(ms(1000))])
}

#[test]
fn a_turn_beyond_max_wait_reserves_nothing() {
    let app = waiting_bucket();
    assert_eq!(app.volley(50), [0, 200, 400, 600, 800, 1000]);
    assert_eq!(app.volley(1), [200]);
}

#[test]
fn grpc_timeout_shortens_the_wait() {
    let app = waiting_bucket();
    let calls = ["1S", "199m", "200000u", "nonsense", "0n"]
        .map(|timeout| app.call(get("/").header("grpc-timeout", timeout)));
    assert_eq!(app.finish(calls), [Some(0), None, Some(200), Some(400), None]);
}

#[test]
fn a_dropped_turn_is_not_reused_while_a_later_one_is_reserved() {
    let app = waiting_bucket();
    let [first, second, third] = [(); 3].map(|()| app.call(get("/")));
    drop(second);
    assert_eq!(app.finish([first, third, app.call(get("/"))]), [Some(0), Some(400), Some(600)]);
}

#[test]
fn no_queue_is_left_in_whatever_order_waiters_leave() {
    let rate = Rate::per_second(1);
    for limit in [
        bucket(1),
        bucket(1).warm_up(ms(3000)),
        Limit::leaky_bucket(rate),
        Limit::fixed_window(rate),
        Limit::sliding_window(rate),
        Limit::sliding_log(rate),
    ] {
        for seed in 0..20 {
            let (limiter, _) = limiter(manual(limit.clone()));
            limiter.try_acquire_sync((), 1).unwrap();
            let before = now(limiter.usage(())).unwrap();
            let mut waiters: Vec<_> =
                (0..6).map(|_| now(limiter.reserve((), 1)).unwrap()).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut waiters);
            drop(waiters);
            assert_eq!(now(limiter.usage(())).unwrap(), before, "{limit:?}");
        }
    }
}

#[test]
fn leaving_and_coming_back_cannot_push_the_queue_away() {
    let (limiter, _) = limiter(manual(bucket(1)).max_queue(2));
    let (_first, mut last) =
        (limiter.try_acquire_sync((), 1), now(limiter.reserve((), 1)).unwrap());
    for _ in 0..100 {
        last = now(limiter.reserve((), 1)).unwrap_or(last);
    }
    assert_eq!(last.wait(), Some(ms(4000)));
}

#[test]
fn a_call_that_cannot_wait_does_not_overtake() {
    let (limiter, clock) = limiter(manual(bucket(10)));
    limiter.try_acquire_sync((), 10).unwrap();
    let _large = now(limiter.reserve((), 10)).unwrap();
    clock.advance(ms(500));
    assert_eq!(limiter.try_acquire_sync((), 1).unwrap_err().retry_after(), Some(ms(600)));
}

#[test]
fn past_the_layer_s_cap_waiters_get_503() {
    let app =
        App::with(policy([per_ip(bucket(1)).max_wait(ms(9000))]), |layer| layer.max_waiters(2));
    let calls = [(); 3].map(|()| app.call(get("/")));
    assert_eq!((app.status(get("/")), app.status(from("192.0.2.2"))), (503, 200));
    assert_eq!(app.finish(calls), [Some(0), Some(1000), Some(2000)]);
    assert_eq!(app.volley(1), [1000]);
}

#[test]
fn a_leaky_bucket_sends_no_clump_after_a_stall() {
    let app = App::new([per_ip(Limit::leaky_bucket(Rate::per_second(500))).max_queue(1000)]);
    let calls: Vec<_> = (0..101).map(|_| app.call(get("/"))).skip(1).collect();
    app.clock.advance(ms(1000));
    assert_eq!(app.finish(calls), (0..100).map(|turn| Some(turn * 2)).collect::<Vec<_>>());
}

#[test]
fn a_lasting_backlog_for_slots_stays_first_in_first_out() {
    let app = App::new([per_ip(Limit::concurrency(1)).max_wait(ms(300)).max_queue(2)]);
    let mut held = app.answer(get("/"));
    let mut waiters = VecDeque::from([app.call(get("/")), app.call(get("/"))]);
    // Under `fair_by`, the newest would go first after 300 ms, and would displace the oldest.
    for _ in 0..10 {
        app.clock.advance(ms(100));
        assert_eq!(app.status(get("/")), 429);
        drop(held);
        assert!(poll(&mut waiters[1]).is_none());
        held = poll(&mut waiters.pop_front().unwrap()).unwrap();
        assert_eq!(held.status(), 200);
        waiters.push_back(app.call(get("/")));
    }
}

#[test]
fn a_wait_for_a_slot_ends_at_max_wait() {
    let app = App::new([per_ip(Limit::concurrency(1)).max_wait(ms(300))]);
    let (held, mut waiter) = (app.answer(get("/")), app.call(get("/")));
    app.clock.advance(ms(299));
    assert!(poll(&mut waiter).is_none());
    app.clock.advance(ms(1));
    assert_eq!(header(&poll(&mut waiter).unwrap(), "retry-after"), "1");
    drop(held);
    assert_eq!(app.status(get("/")), 200);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_holds_none_of_the_inner_service_s_readiness() {
    async fn check<S>(inner: S)
    where
        S: Service<Request<()>, Response = Response<String>, Error: std::fmt::Debug> + Clone,
    {
        let rules = [per_ip(bucket(1)).max_wait(ms(1500)), once(Key::global()).route("/never")];
        let service = RateLimitLayer::builder(policy(rules).build().unwrap())
            .clock(Clock::tokio())
            .build()
            .unwrap()
            .layer(inner);
        let (mut first, started) = (service.clone(), tokio::time::Instant::now());
        let request = |address| from(address).body(()).unwrap();
        first.ready().await.unwrap().call(request("192.0.2.1")).await.unwrap();
        let delayed = first.ready().await.unwrap().call(request("192.0.2.1"));
        assert_eq!(
            first.ready().await.unwrap().call(request("192.0.2.1")).await.unwrap().status(),
            429
        );
        assert_eq!(service.oneshot(request("192.0.2.2")).await.unwrap().status(), 200);
        assert_eq!(started.elapsed(), ms(0));
        assert_eq!(delayed.await.unwrap().status(), 200);
        assert_eq!(started.elapsed(), ms(1000));
    }
    let hello = async |_: Request<()>| Ok::<_, Infallible>(Response::new(String::new()));
    check(ServiceBuilder::new().concurrency_limit(1).service_fn(hello)).await;
    check(ServiceBuilder::new().buffer(1).service_fn(hello)).await;
}

#[test]
fn closing_answers_waiters_at_once_and_lets_the_rest_go_on() {
    for limit in [bucket(1), Limit::concurrency(1)] {
        let app = App::new([per_ip(limit).max_wait(ms(60_000))]);
        let running = app.answer(get("/"));
        let mut waiter = app.call(get("/"));
        assert!(poll(&mut waiter).is_none());
        app.layer.close();
        for answer in [now(waiter), app.answer(get("/"))] {
            let refusal = answer.extensions().get::<tower_sluice::Refusal>().unwrap();
            assert_eq!(
                (answer.status().as_u16(), refusal.reason()),
                (503, tower_sluice::Reason::Closed)
            );
        }
        drop(running);
        app.clock.advance(ms(1000));
        assert_eq!(app.status(get("/")), 200);
        now(app.layer.flush()).unwrap();
    }
}

#[test]
fn a_paced_waiter_s_lateness_is_judged_against_the_interval() {
    for (late, status) in [(11, 200), (3000, 200), (3001, 429)] {
        let slow = Limit::leaky_bucket(tower_sluice::Rate::per_minute(1));
        let app = App::new([per_ip(slow).max_wait(ms(90_000))]);
        let (_first, mut waiter) = (app.answer(get("/")), app.call(get("/")));
        assert!(poll(&mut waiter).is_none());
        app.clock.advance(ms(60_000 + late));
        assert_eq!(now(waiter).status(), status, "{late}");
    }
}
