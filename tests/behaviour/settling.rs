use std::convert::Infallible;

use futures_util::{FutureExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Key, Limit, Rate, Rule, Ticket};

use crate::harness::*;

fn ticket(app: &App) -> Ticket {
    app.answer(get("/")).extensions_mut().remove().unwrap()
}

#[test]
fn estimates_hold_until_they_are_settled() {
    let rate = Rate::per_minute(100);
    for limit in [
        Limit::token_bucket(rate),
        Limit::fixed_window(rate),
        Limit::sliding_window(rate),
        Limit::sliding_log(rate),
    ] {
        let app = App::new([per_ip(limit).cost(40).settle(true)]);
        let tickets = [ticket(&app), ticket(&app)];
        assert_eq!(app.passing(3, || get("/")), 0);
        assert_eq!(
            (tickets[1].usage("per-ip").map(|usage| usage.remaining()), tickets[1].client_ip()),
            (Some(20), "192.0.2.1".parse().ok())
        );
        assert!(tickets[0].settle("per-ip", 5));
        assert!(!tickets[0].settle("per-ip", 0) && !tickets[1].settle("other", 0));
        assert_eq!(ticket(&app).usage("per-ip").map(|usage| usage.remaining()), Some(15));
    }
}

#[test]
fn an_excess_becomes_debt() {
    let app = App::new([per_ip(bucket(10)).settle(true)]);
    ticket(&app).settle("per-ip", 29);
    assert_eq!(header(&app.answer(get("/")), "retry-after-ms"), "2000");
}

#[test]
fn a_late_surplus_adds_nothing() {
    for limit in [
        bucket(10),
        Limit::fixed_window(Rate::per_second(10)),
        Limit::sliding_log(Rate::per_second(10)),
    ] {
        let (limiter, clock) = limiter(manual(limit.clone()).settle(true));
        let permit = limiter.try_acquire_sync((), 10).unwrap();
        clock.advance(ms(1000));
        let is_window = !format!("{limit:?}").contains("TokenBucket");
        let _new_window = is_window.then(|| limiter.try_acquire_sync((), 6));
        assert!(permit.settle(0));
        assert_eq!(now(limiter.usage(())).unwrap().remaining(), if is_window { 4 } else { 10 });
    }
}

#[test]
fn only_listed_statuses_count_and_parallel_guesses_gain_nothing() {
    let app = App::new([per_ip(Limit::sliding_log(Rate::per_hour(3))).count_statuses([401])]);
    assert_eq!(app.passing(10, || get("/")), 10);
    assert_eq!(app.passing(10, || get("/").header("content-type", "application/grpc")), 10);
    let guesses = [(); 5].map(|()| app.call(get("/").header("x-status", 401)));
    assert_eq!(guesses.map(|guess| now(guess).status().as_u16()), [401, 401, 401, 429, 429]);
}

#[test]
fn dropped_requests_errors_and_grpc_keep_their_charge() {
    let app = App::new([per_ip(Limit::sliding_log(Rate::per_hour(3))).count_statuses([401])]);
    drop(app.call(get("/")));
    let failing = app.layer.layer(service_fn(async |_| Err::<Response<String>, _>("broken")));
    now(failing.oneshot(get("/").body(()).unwrap())).unwrap_err();
    let grpc = app.layer.layer(service_fn(async |_| {
        Response::builder().header("content-type", "application/grpc").body(String::new())
    }));
    now(grpc.oneshot(get("/").body(()).unwrap())).unwrap();
    assert_eq!(app.status(get("/")), 429);
}

#[test]
fn tickets_are_opt_in_and_reach_exempt_requests() {
    let has_ticket = |app: &App, path| app.answer(get(path)).extensions().get::<Ticket>().is_some();
    let app =
        App::of(policy([per_ip(bucket(9)).route("/llm").settle(true)]).exempt_ips(["192.0.2.1"]));
    assert_eq!((has_ticket(&app, "/llm"), has_ticket(&app, "/other")), (true, false));
    assert!(has_ticket(&App::with(policy([]), |layer| layer.tickets(true)), "/other"));
}

#[test]
fn a_slot_comes_back_however_the_response_ends() {
    let app =
        App::with(policy([Rule::new("slots", Key::global(), Limit::concurrency(1))]), |layer| {
            layer.tickets(true)
        });
    let is_free = || app.status(get("/")) == 200;

    let mut body = app.answer(get("/")).into_body();
    assert_eq!((is_free(), body.size_hint().exact()), (false, Some(5)));
    now(body.frame()).unwrap().unwrap();
    assert!(is_free() && body.is_end_stream());

    let _head = app.answer(get("/").method("HEAD"));
    let empty =
        app.layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new()))));
    let _empty = now(empty.oneshot(Request::new(()))).unwrap();
    assert!(is_free());

    let trailers = Frame::trailers([(http::header::ETAG, 1.into())].into_iter().collect());
    for last in [Err("broken"), Ok(trailers)] {
        let frames = std::sync::Mutex::new(Some([Ok(Frame::data(bytes::Bytes::from("a"))), last]));
        let streaming = service_fn(|_| async {
            Ok::<_, Infallible>(Response::new(StreamBody::new(stream::iter(
                frames.lock().unwrap().take().unwrap(),
            ))))
        });
        let mut body =
            now(app.layer.layer(streaming).oneshot(Request::new(()))).unwrap().into_body();
        assert!(now(body.frame()).unwrap().unwrap().is_data() && !is_free());
        assert!(now(body.frame()).unwrap().map_or(true, |frame| frame.is_trailers()) && is_free());
    }

    let panicking =
        app.layer.layer(service_fn(async |_| -> Result<Response<String>, Infallible> {
            panic!("a bug in the handler")
        }));
    assert!(
        now(std::panic::AssertUnwindSafe(panicking.oneshot(Request::new(()))).catch_unwind())
            .is_err()
    );
    assert!(is_free());
    assert_eq!(app.layer.snapshot().in_progress, 0);
}

#[test]
fn headers_tell_what_is_left_after_a_success_has_been_refunded() {
    let failures = per_ip(Limit::sliding_log(Rate::per_minute(3))).count_statuses([401]);
    let app = App::new([failures, Rule::new("all", Key::ip(), bucket(4))]);
    assert_eq!(app.passing(2, || get("/").header("x-status", "401")), 0);
    app.clock.advance(ms(1000));
    let successes = [(); 3].map(|()| header(&app.answer(get("/")), "ratelimit").to_owned());
    assert_eq!(successes, [r#""per-ip";r=1;t=59"#, r#""per-ip";r=1;t=59"#, r#""all";r=1;t=1"#]);
}

#[test]
fn a_late_refund_comes_on_top_of_the_burst() {
    let (limiter, clock) = limiter(manual(bucket(10)).settle(true));
    let first = limiter.try_acquire_sync((), 10).unwrap();
    clock.advance(ms(1000));
    assert!(limiter.try_acquire_sync((), 10).is_ok() && first.settle(0));
    assert_eq!((0..30).filter(|_| limiter.try_acquire_sync((), 1).is_ok()).count(), 10);
}
