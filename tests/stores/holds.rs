//! Charges whose true cost is not known yet.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, poll};
use http::{Request, Response};
use tokio::sync::watch;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Key, Limit, Limiter, Plan, Rate, Reason, Rule, Ticket};

use super::{App, Backend, DAY, counts, manual, policy, seconds};

fn for_everyone(limit: Limit) -> Rule {
    Rule::new("api", Key::global(), limit)
}

/// The limits that can have a count of 10,000 for weeks.
fn long_quotas() -> [Limit; 4] {
    let rate = Rate::new(10_000, 30 * DAY);
    [
        Limit::fixed_window(Rate::per_month(10_000)),
        Limit::token_bucket(rate),
        Limit::sliding_window(rate),
        Limit::sliding_log(rate),
    ]
}

impl App {
    /// Sends a request to a service that answers with `response`, and passes the ticket on in it.
    async fn send(&self, response: http::response::Builder) -> Response<()> {
        let (head, ()) = response.body(()).unwrap().into_parts();
        let service = service_fn(async |request: Request<()>| {
            let mut response = Response::from_parts(head.clone(), String::new());
            response.extensions_mut().extend(request.extensions().clone());
            Ok::<_, Infallible>(response)
        });
        self.layer.layer(service).oneshot(Request::new(())).await.unwrap().map(drop)
    }
}

fn status(status: u16) -> http::response::Builder {
    Response::builder().status(status)
}

#[tokio::test]
async fn overlapping_correct_logins_lock_nobody_out_and_failures_do() {
    let backend = Backend::start();
    let login = Rule::new("api", Key::header("user"), Limit::sliding_log(Rate::per_minute(5)))
        .count_statuses([401])
        .block_for([60, 600, 3600].map(seconds));
    let app = App::new(&backend, login);
    let (finish, finished) = watch::channel(false);
    let slow =
        app.layer.layer(service_fn(|_| {
            let mut finished = finished.clone();
            async move {
                finished.wait_for(|is_over| *is_over).await.map(|_| Response::new(String::new()))
            }
        }));
    let logins = join_all((0..8).map(|_| slow.clone().oneshot(Request::new(()))));
    let overlap = async {
        while app.layer.snapshot().rules[0].rejected < 3 {
            tokio::task::yield_now().await;
        }
        finish.send(true).unwrap();
    };
    let (answers, ()) = tokio::join!(logins, overlap);
    let retry_times =
        answers.iter().flatten().filter_map(|answer| answer.headers().get("retry-after"));
    assert_eq!(retry_times.collect::<Vec<_>>(), ["1"; 3]);
    assert_eq!(app.send(status(200)).await.status(), 200);

    for _ in 0..5 {
        assert_eq!(app.send(status(401)).await.status(), 401);
    }
    app.clock.advance(seconds(59));
    assert_eq!(app.send(status(200)).await.headers()["retry-after"], "60");
}

#[tokio::test]
async fn estimates_are_held_and_refuse_for_a_second_at_most() {
    let backend = Backend::start();
    for limit in long_quotas() {
        let app = App::new(&backend, manual(limit.clone()).settle(true).block_for([40 * DAY]));
        let estimate = || app.limiter.try_acquire((), 4096);
        let permits = [estimate().await.unwrap(), estimate().await.unwrap()];
        for _ in 0..2 {
            let refusal = estimate().await.unwrap_err();
            assert_eq!(
                (refusal.reason(), refusal.retry_after()),
                (Reason::OverLimit, Some(seconds(1)))
            );
            assert_eq!(counts(refusal.usage("api").unwrap()), [0, 8192, 1808], "{limit:?}");
        }
        assert!(permits[0].settle(15) && !permits[0].settle(0));
        assert_eq!(app.counts().await, [15, 4096, 5889], "{limit:?}");
        // An estimate that nobody settles becomes final.
        drop((permits, estimate().await.unwrap()));
        assert_eq!(app.counts().await, [8207, 0, 1793], "{limit:?}");
        assert_eq!(estimate().await.unwrap_err().retry_after(), Some(40 * DAY), "{limit:?}");
    }
}

#[tokio::test]
async fn a_refusal_that_final_charges_cause_has_its_true_time_beside_holds() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(Limit::token_bucket(Rate::per_hour(3600))).settle(true));
    drop(app.limiter.try_acquire((), 3000).await.unwrap());
    let _held = app.limiter.try_acquire((), 500).await.unwrap();
    assert_eq!(
        app.limiter.try_acquire((), 700).await.unwrap_err().retry_after(),
        Some(seconds(100))
    );
}

#[tokio::test]
async fn a_caller_that_may_wait_does_not_sleep_for_weeks_on_an_estimate() {
    let backend = Backend::start();
    for limit in long_quotas() {
        let app = App::new(&backend, manual(limit.clone()).settle(true));
        let first = app.limiter.acquire((), 8000).await.unwrap();
        let second = app.limiter.reserve((), 8000).await.unwrap();
        assert_eq!(second.wait(), None, "{limit:?}");
        let mut second = second.into_future();
        assert!(poll!(&mut second).is_pending());
        assert_eq!(app.counts().await, [0, 8000, 2000], "{limit:?}");
        first.settle(15);
        app.clock.advance(seconds(1));
        assert!(second.await.unwrap().settle(15));
        assert_eq!(app.counts().await, [30, 0, 9970], "{limit:?}");
    }
}

#[tokio::test]
async fn an_error_that_nobody_settles_is_refunded_and_any_other_ending_is_final() {
    let backend = Backend::start();
    let month =
        || for_everyone(Limit::fixed_window(Rate::per_month(100_000))).cost(4000).settle(true);
    let grpc = || status(200).header("content-type", "application/grpc");
    for (rule, response, used) in [
        (month(), status(415), 0),
        (month(), status(500), 0),
        (month(), grpc().header("grpc-status", "3"), 0),
        (month(), status(200), 4000),
        (month(), status(302), 4000),
        (month(), grpc(), 4000),
        (month().count_statuses([401]), status(401), 4000),
    ] {
        let app = App::new(&backend, rule);
        let answer = app.send(response).await;
        assert_eq!(app.counts().await, [0, used, 100_000 - used], "{answer:?}");
        drop(answer);
        assert_eq!(app.counts().await, [used, 0, 100_000 - used]);
    }

    let app = App::new(&backend, month());
    let failed = app.send(status(502)).await;
    let ticket = failed.extensions().get::<Ticket>().unwrap();
    assert!(ticket.settle("api", 70) && !ticket.settle("api", 0));
    assert_eq!([app.counts().await, counts(ticket.usage("api").unwrap())], [[70, 0, 99_930]; 2]);

    let hanging = service_fn(|_| std::future::pending::<Result<Response<String>, Infallible>>());
    let mut call = Box::pin(app.layer.layer(hanging).oneshot(Request::new(())));
    while app.layer.snapshot().in_progress == 0 {
        assert!((&mut call).now_or_never().is_none());
        tokio::task::yield_now().await;
    }
    drop(call);
    assert_eq!(app.counts().await, [4070, 0, 95_930]);
}

#[tokio::test]
async fn a_hold_is_refunded_in_full_after_its_key_has_changed_its_numbers() {
    let backend = Backend::start();
    let (hourly, daily) = (Rate::per_hour(100), Rate::per_day(1000));
    let billed = Plan::default().anchor("2027-01-15T12:34:56Z".parse().unwrap());
    for algorithm in
        [Limit::fixed_window, Limit::sliding_window, Limit::sliding_log, Limit::token_bucket]
    {
        let app = App::new(&backend, manual(algorithm(hourly)).settle(true));
        let held = app.limiter.try_acquire((), 60).await.unwrap();
        app.layer.reload(policy(manual(algorithm(daily)).settle(true))).unwrap();
        app.limiter.try_acquire((), 1).await.unwrap();
        app.limiter.with_plan(billed.clone()).try_acquire((), 1).await.unwrap();
        assert_eq!(app.counts().await, [2, 60, 938], "{:?}", algorithm(daily));
        held.settle(5);
        assert_eq!(app.counts().await, [7, 0, 993], "{:?}", algorithm(daily));
    }
}

#[tokio::test]
async fn a_hold_that_a_reset_has_erased_takes_nothing_from_later_requests() {
    let backend = Backend::start();
    for limit in long_quotas() {
        let app = App::new(&backend, manual(limit.clone()).settle(true));
        let erased = app.limiter.try_acquire((), 4000).await.unwrap();
        assert!(app.limiter.reset(()).await.unwrap());
        let later = app.limiter.try_acquire((), 3000).await.unwrap();
        later.settle(2000);
        erased.settle(0);
        assert_eq!(app.counts().await, [2000, 0, 8000], "{limit:?}");
    }
}

#[tokio::test]
async fn any_permit_settles_and_each_rule_of_a_claim_gets_its_own_cost() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(Limit::fixed_window(Rate::per_day(1000))));
    let permit = app.limiter.try_acquire((), 400).await.unwrap();
    assert_eq!(app.counts().await, [400, 0, 600]);
    assert!(permit.settle(137) && !permit.settle(0));
    assert_eq!(
        [app.counts().await, counts(permit.usage(&app.limiter).unwrap())],
        [[137, 0, 863]; 2]
    );

    let daily = || Limiter::new(Limit::fixed_window(Rate::per_day(1000))).unwrap();
    let (tokens, money, other) = (&app.limiter, daily(), daily());
    let permit = tokens.claim((), 500).and(money.claim((), 90)).acquire().await.unwrap();
    assert!(!permit.settle(137) && !permit.settle_for(&other, 1) && permit.usage(&other).is_none());
    assert!(permit.settle_for(tokens, 100) && permit.settle_for(&money, 4));
    for (limiter, used) in [(tokens, 237), (&money, 4)] {
        assert_eq!(limiter.usage(()).await.unwrap().used(), used);
        assert_eq!(permit.usage(limiter).unwrap().used(), used);
    }
}

/// Waiters reserve their turns behind a pause, as they do not behind a ban.
#[cfg(feature = "retry")]
async fn pause(app: &App, time: u64) {
    let headers = http::HeaderMap::from_iter([(http::header::RETRY_AFTER, time.into())]);
    let status = http::StatusCode::TOO_MANY_REQUESTS;
    assert!(app.limiter.pause_as_asked((), status, &headers, seconds(time)).await.unwrap());
}

#[cfg(feature = "retry")]
#[tokio::test]
async fn a_slower_rate_does_not_stretch_a_block_that_a_waiter_stands_behind() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(Limit::token_bucket(Rate::per_second(100)).burst(1)));
    pause(&app, 3600).await;
    let _first = app.limiter.reserve((), 1).await.unwrap();
    app.layer.reload(policy(manual(Limit::token_bucket(Rate::per_second(1))))).unwrap();
    assert_eq!(app.limiter.reserve((), 1).await.unwrap().wait(), Some(seconds(3601)));
}

#[cfg(feature = "retry")]
#[tokio::test]
async fn a_slower_rate_does_not_stretch_a_block_after_a_faster_one() {
    let backend = Backend::start();
    let per_second = |count| manual(Limit::token_bucket(Rate::per_second(count)).burst(1));
    let app = App::new(&backend, per_second(100));
    pause(&app, 3600).await;
    let _first = app.limiter.reserve((), 1).await.unwrap();
    for count in [200, 1] {
        app.layer.reload(policy(per_second(count))).unwrap();
        app.limiter.try_acquire((), 1).await.unwrap_err();
    }
    let wait = app.limiter.usage(()).await.unwrap().wait().unwrap();
    assert!((seconds(3600)..=seconds(3602)).contains(&wait), "{wait:?}");
}

#[tokio::test]
async fn waiters_of_two_plans_at_one_key_wait_no_longer_than_under_the_slower() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(Limit::leaky_bucket(Rate::per_minute(15))));
    let plans = [app.limiter.clone(), app.limiter.with_plan(Plan::rate(Rate::per_minute(60)))];
    plans[0].try_acquire((), 1).await.unwrap();
    let mut turns = Vec::new();
    for limiter in plans.iter().cycle().take(9) {
        turns.push(limiter.reserve((), 1).await.unwrap());
    }
    let waits: Vec<_> = turns.iter().map(|turn| turn.wait().unwrap().as_secs()).collect();
    assert!(waits.is_sorted() && waits[8] <= 9 * 4, "{waits:?}");
    drop(turns);
    let wait = plans[0].usage(()).await.unwrap().wait().unwrap();
    assert!(wait <= seconds(8), "{wait:?}");
}

#[cfg(feature = "retry")]
#[tokio::test]
async fn a_waiter_that_leaves_during_a_block_gives_back_what_it_drained() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(Limit::token_bucket(Rate::per_hour(10))));
    pause(&app, 5).await;
    drop(app.limiter.reserve((), 1).await.unwrap());
    app.layer.flush().await.unwrap();
    app.clock.advance(seconds(5));
    assert_eq!(app.counts().await, [0, 0, 10]);
}

#[tokio::test]
async fn many_holds_of_a_log_are_each_refunded_after_a_new_period() {
    let backend = Backend::start();
    let log = |rate| manual(Limit::sliding_log(rate)).settle(true);
    let (app, mut held) = (App::new(&backend, log(Rate::per_hour(1000))), Vec::new());
    for _ in 0..100 {
        app.clock.advance(Duration::from_millis(1));
        held.push(app.limiter.try_acquire((), 5).await.unwrap());
    }
    held.pop().unwrap().settle(0);
    app.layer.reload(policy(log(Rate::per_day(1000)))).unwrap();
    app.limiter.try_acquire((), 1).await.unwrap();
    assert_eq!(app.counts().await, [1, 495, 504]);
    assert!(held.iter().all(|permit| permit.settle(2)));
    assert_eq!(app.counts().await, [199, 0, 801]);
}

#[tokio::test]
async fn max_queue_bounds_those_who_wait_for_holds() {
    let backend = Backend::start();
    let app = App::new(
        &backend,
        manual(Limit::fixed_window(Rate::per_hour(10))).settle(true).max_queue(2),
    );
    let _held = app.limiter.acquire((), 10).await.unwrap();
    let _waiting =
        [app.limiter.reserve((), 1).await.unwrap(), app.limiter.reserve((), 1).await.unwrap()];
    let refusal = app.limiter.reserve((), 1).await.unwrap_err();
    assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::OverLimit, Some(seconds(1))));
    assert_eq!(counts(refusal.usage("api").unwrap()), [0, 10, 0]);
}
