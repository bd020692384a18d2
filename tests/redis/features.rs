use std::time::Duration;

use futures_util::future::join_all;
use tower_sluice::{Limit, Limiter, Plan, Policy, Rate, RateLimitLayer, Reason, Rule};

use crate::support::example::{eventually, program};
use crate::support::redis::Server;
use crate::{daily, limiter, passing, remaining, round_trips, rule, store};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn calls_travel_together_and_refusals_are_remembered() {
    let server = Server::start();
    let limiter = limiter(rule(daily(300)), store(&server.url()));
    // On the connection's own thread, so that all the calls are made before any can leave.
    let caller = limiter.clone();
    assert_eq!(tokio::spawn(async move { passing(&caller, "a", 500).await }).await.unwrap(), 300);
    assert!(round_trips(limiter.snapshot()) < 10);
    for _ in 0..200 {
        assert!(
            limiter.try_acquire("a", 1).await.unwrap_err().retry_after().unwrap()
                > Duration::from_secs(280)
        );
    }
    assert!(round_trips(limiter.snapshot()) < 30);
    limiter.reset("a").await.unwrap();
    assert_eq!(passing(&limiter, "a", 500).await, 300);
    assert_eq!(limiter.try_acquire_sync("a", 1).unwrap_err().reason(), Reason::NeedsAsync);
}

#[tokio::test]
async fn a_queue_is_bounded_and_unwinds() {
    let server = Server::start();
    let limiter =
        limiter(rule(Limit::leaky_bucket(Rate::per_hour(1))).max_queue(5), store(&server.url()));
    let mut reservations: Vec<_> =
        join_all((0..14).map(|_| limiter.reserve("a", 1))).await.into_iter().flatten().collect();
    assert_eq!(
        reservations
            .iter()
            .map(|turn| turn.wait().unwrap().as_secs().div_ceil(3600))
            .collect::<Vec<_>>(),
        [0, 1, 2, 3, 4, 5]
    );
    let hours = async || limiter.usage("a").await.unwrap().wait().unwrap().as_secs().div_ceil(3600);
    drop(reservations.pop());
    assert_eq!(hours().await, 5);
    drop(reservations.split_off(3));
    assert_eq!(hours().await, 3);
    drop(reservations.remove(1));
    assert_eq!(hours().await, 3);
}

#[tokio::test]
async fn a_call_dropped_in_flight_is_given_back() {
    let server = Server::start();
    let limiter = limiter(rule(daily(5)), store(&server.url()));
    passing(&limiter, "a", 1).await;
    server.signal("STOP");
    assert!(
        tokio::time::timeout(Duration::from_millis(50), limiter.try_acquire("a", 3)).await.is_err()
    );
    server.signal("CONT");
    eventually("the refund", async || remaining(&limiter, "a").await == 4).await;
}

#[tokio::test]
async fn slots_are_renewed_and_handed_over_in_order_across_instances() {
    let server = Server::start();
    let [first, second] = [(); 2].map(|()| {
        limiter(rule(Limit::concurrency(1)), store(&server.url()).lease(Duration::from_secs(1)))
    });
    let held = first.acquire("a", 1).await.unwrap();
    let (early, late) =
        (second.reserve("a", 1).await.unwrap(), first.reserve("a", 1).await.unwrap());
    let late = tokio::spawn(late.into_future());
    tokio::time::sleep(Duration::from_millis(2200)).await;
    assert_eq!((early.wait(), passing(&second, "a", 1).await), (None, 0));
    drop(held);
    let held = early.await.unwrap();
    assert!(!late.is_finished());
    drop(held);
    drop(late.await.unwrap().unwrap());
    eventually("the key to go", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn slots_stay_held_through_reloads_that_add_and_remove_their_plan() {
    let server = Server::start();
    let policy = |rule: Rule| Policy::builder().rule(rule).build().unwrap();
    let plain = || rule(Limit::concurrency(1));
    let planned = || plain().plans([("pro", Plan::concurrency(2))]);
    let layer = RateLimitLayer::builder(policy(plain()))
        .store(store(&server.url()).lease(Duration::from_secs(1)))
        .build()
        .unwrap();
    let free = layer.limiter("test").unwrap();
    let first = free.try_acquire("a", 1).await.unwrap();
    layer.reload(policy(planned())).unwrap();
    let second = free.with_plan(Plan::named("pro")).try_acquire("a", 1).await.unwrap();
    layer.reload(policy(plain())).unwrap();
    // A slot that was not renewed would lapse twice over in this time.
    tokio::time::sleep(Duration::from_millis(2200)).await;
    drop(first);
    assert_eq!(passing(&free, "a", 1).await, 0);
    drop(second);
    eventually("the slots to be free", async || passing(&free, "a", 1).await == 1).await;
}

#[tokio::test]
async fn prefetched_tokens_are_debited_first_and_go_back() {
    let server = Server::start();
    let (ahead, plain) = (
        limiter(rule(daily(100)).prefetch(20), store(&server.url())),
        limiter(rule(daily(100)), store(&server.url())),
    );
    for _ in 0..5 {
        ahead.try_acquire("a", 1).await.unwrap();
    }
    assert_eq!(round_trips(ahead.snapshot()), 1);
    assert_eq!(remaining(&plain, "a").await, 79);
    eventually("the refund", async || remaining(&plain, "a").await == 95).await;
}

#[tokio::test]
async fn shards_add_up_to_the_whole_limit() {
    let server = Server::start();
    let limiter = limiter(rule(daily(103)).shards(8), store(&server.url()));
    assert_eq!((passing(&limiter, "a", 40).await, remaining(&limiter, "a").await), (40, 63));
    assert_eq!((passing(&limiter, "a", 200).await, server.keys().len()), (63, 8));
    limiter.reset("a").await.unwrap();
    assert_eq!(remaining(&limiter, "a").await, 103);
}

#[tokio::test]
async fn every_key_expires_after_traffic_stops() {
    let server = Server::start();
    let rate = Rate::per_second(2);
    let bucket = || Limit::token_bucket(rate);
    for limit in [
        bucket(),
        bucket().warm_up(Duration::from_secs(1)),
        Limit::leaky_bucket(rate),
        Limit::fixed_window(rate),
        Limit::sliding_window(rate),
        Limit::sliding_log(rate),
        Limit::concurrency(2),
    ] {
        let limiter = limiter(rule(limit), store(&server.url()));
        let _permit = limiter.try_acquire("a", 1).await.unwrap();
        let keys: Vec<String> = server.keys();
        assert!(
            !keys.is_empty()
                && keys.iter().all(|key| server.run::<i64>(&format!("PTTL {key}")) != -1)
        );
    }
    eventually("all keys to expire", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_foreign_value_fails_nobody() {
    let server = Server::start();
    for limit in [daily(3), Limit::sliding_log(Rate::per_day(3)), Limit::concurrency(3)] {
        server.run::<()>("FLUSHALL");
        let instance = || limiter(rule(limit.clone()), store(&server.url()));
        let _held = instance().try_acquire("a", 1).await.unwrap();
        let key = server.keys().remove(0);
        for (index, vandalism) in [
            "SET {} junk",
            "HSET {} field value",
            "SETRANGE {} 100 x",
            "SET {} sl1~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~",
        ]
        .into_iter()
        .enumerate()
        {
            let limiter = instance();
            server.run::<()>(&format!("DEL {key}"));
            server.run::<()>(&vandalism.replace("{}", &key));
            let other = format!("other-{index}");
            assert_eq!(
                tokio::join!(passing(&limiter, "a", 5), passing(&limiter, &other, 5)),
                (3, 3),
                "{vandalism}"
            );
        }
    }
}

#[test]
fn settings_that_redis_cannot_honour_are_errors() {
    let error = |rule, store| Limiter::builder(rule).store(store).build().unwrap_err().to_string();
    let plain = || store("redis://127.0.0.1:1");
    assert!(error(rule(daily(5).initial(1)), plain()).contains("only in memory"));
    assert!(
        error(rule(Limit::sliding_log(Rate::per_day(10_001))), plain()).contains("at most 10000")
    );
    assert!(error(rule(daily(5)), plain().prefix("{a}")).contains("no braces"));
    assert!(error(rule(daily(5)), plain().instances(0)).contains("`instances` is 0"));
    let local =
        tower_sluice::Rule::new("a", tower_sluice::Key::manual(), daily(5).initial(1)).local(true);
    assert!(limiter(local, plain()).try_acquire_sync((), 1).is_ok());
}

#[test]
fn the_pipeline_example_runs_on_a_stream() {
    let server = Server::start();
    let output = std::process::Command::new(program("pipeline"))
        .args(["--seconds", "2", "--redis", &server.url()])
        .output()
        .unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let last: Vec<u32> =
        table.lines().last().unwrap().split_whitespace().flat_map(str::parse).collect();
    assert!(
        output.status.success() && matches!(last[..], [2, 1..200, 1..5000, ..]),
        "{table}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[tokio::test]
async fn a_crowd_of_waiters_that_leaves_at_once_leaves_no_queue() {
    let server = Server::start();
    let limiter = limiter(rule(daily(1)), store(&server.url()));
    limiter.acquire("a", 1).await.unwrap();
    drop(
        futures_util::future::try_join_all((0..600).map(|_| limiter.reserve("a", 1)))
            .await
            .unwrap(),
    );
    assert!(limiter.usage("a").await.unwrap().wait().unwrap() <= Duration::from_secs(86_400));
}

#[tokio::test]
async fn waiters_of_several_instances_that_all_leave_leave_no_queue() {
    let (server, random) = (Server::start(), &mut fastrand::Rng::with_seed(1));
    let rate = Rate::per_hour(10);
    let limits = [Limit::leaky_bucket(rate), Limit::fixed_window(rate), Limit::sliding_log(rate)];
    for (instances, limit) in
        [2, 8].into_iter().flat_map(|it| limits.clone().map(|limit| (it, limit)))
    {
        let instance = |_| limiter(rule(limit.clone()).max_queue(20), store(&server.url()));
        let (limiters, key) = (Vec::from_iter((0..instances).map(instance)), instances);
        limiters[0].acquire(key, 10).await.unwrap();
        let wait = async || limiters[0].usage(key).await.unwrap().wait().unwrap();
        let (before, mut turns) = (wait().await, Vec::new());
        for limiter in limiters.iter().cycle().take(20 * instances) {
            turns.push(limiter.reserve(key, random.u64(1..4)).await.unwrap());
        }
        assert!(wait().await > before * 5);
        random.shuffle(&mut turns);
        drop(turns);
        for limiter in &limiters {
            limiter.flush().await.unwrap();
        }
        assert!(wait().await <= before, "{instances} instances, {limit:?}");
    }
}

#[tokio::test]
async fn clients_that_keep_leaving_at_two_instances_book_a_bounded_queue() {
    let server = Server::start();
    let rule = rule(Limit::leaky_bucket(Rate::per_hour(1))).max_queue(5);
    let limiters = [(); 2].map(|()| limiter(rule.clone(), store(&server.url())));
    limiters[0].acquire("a", 1).await.unwrap();
    let mut previous = None;
    for limiter in limiters.iter().cycle().take(300) {
        drop(std::mem::replace(&mut previous, limiter.reserve("a", 1).await.ok()));
        let wait = limiter.usage("a").await.unwrap().wait().unwrap();
        assert!(wait.as_secs() <= 3600 * (3 + 2 * 5), "{wait:?}");
    }
}

#[tokio::test]
async fn a_request_s_plan_cannot_make_a_log_longer_than_the_cap() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::sliding_log(Rate::per_day(5))), store(&server.url()));
    for (asked, granted, ignored) in [(10_000, 10_000, 0), (10_001, 5, 1)] {
        let planned = limiter.with_plan(Plan::rate(Rate::per_day(asked)));
        assert_eq!(remaining(&planned, "a").await, granted);
        assert_eq!(limiter.snapshot().rules[0].plans_ignored, ignored);
    }
}

#[test]
fn a_manual_clock_is_an_error_for_a_shared_rule() {
    let server = Server::start();
    let policy = |local| {
        let rule = Rule::new("a", tower_sluice::Key::manual(), daily(5)).local(local);
        Policy::builder().rule(rule).build().unwrap()
    };
    let build = |local| {
        let builder = RateLimitLayer::builder(policy(local)).store(store(&server.url()));
        builder.clock(tower_sluice::ManualClock::new()).build()
    };
    for error in
        [build(false).unwrap_err(), build(true).unwrap().reload(policy(false)).unwrap_err()]
    {
        assert!(error.to_string().contains("`ManualClock` cannot move Redis's clock"), "{error}");
    }
}
