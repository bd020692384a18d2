//! Concurrency limits: one lease for each instance, through outages, losses and reloads.
#![expect(clippy::disallowed_methods, reason = "Redis runs in real time")]

use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::future::{join_all, try_join_all};
use futures_util::stream;
use http::Request;
use tokio::time::{sleep, timeout};
use tower_sluice::{Limit, Limiter, Permit, Plan, Policy, RateLimitLayer};

use crate::fleet::{Fleet, local};
use crate::support::example::{eventually, send, text};
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{fallbacks, layer, limiter, ms, passing, rule, store};

/// Each instance asks for so many slots at once.
async fn take(instances: &[Limiter], calls: usize) -> Vec<Permit> {
    let calls = instances.iter().flat_map(|it| (0..calls).map(|_| it.try_acquire("a", 1)));
    join_all(calls).await.into_iter().flatten().collect()
}

#[tokio::test]
async fn eight_instances_hold_eight_slots_in_an_outage_and_all_through_its_end() {
    let fleet = Fleet::of(8, &local(Limit::concurrency(8))).await;
    for is_cut in [true, false] {
        if is_cut {
            fleet.cut().await
        } else {
            fleet.server.run("CONFIG SET maxmemory 1")
        }
        let held = take(&fleet.instances, 8).await;
        assert_eq!(held.len(), 8);
        // By now the instances try to connect at different moments.
        sleep(ms(1000)).await;
        fleet.proxy.set_down(false);
        fleet.server.run::<()>("CONFIG SET maxmemory 0");
        let started = Instant::now();
        while started.elapsed() < ms(2500) {
            assert_eq!(take(&fleet.instances, 2).await.len(), 0);
            sleep(ms(5)).await;
        }
        assert_eq!(fleet.used("a").await, 8);
        drop(held);
        fleet.mend().await;
        eventually("one instance to get all", async || {
            take(&fleet.instances[..1], 9).await.len() == 8
        })
        .await;
        fleet.mend().await;
    }
}

#[tokio::test]
async fn slots_are_stated_again_after_redis_has_lost_them() {
    let mut server = Server::start();
    let instance = |_| limiter(rule(Limit::concurrency(4)), store(&server.url()).lease(ms(1500)));
    let instances = [(); 2].map(instance);
    let held = take(&instances, 2).await;
    for restarts in [true, false] {
        if restarts {
            server.restart()
        } else {
            server.run("FLUSHALL")
        }
        let is_whole = async || instances[0].usage("a").await.is_ok_and(|usage| usage.used() == 4);
        timeout(ms(1500), eventually("a renewal", is_whole)).await.unwrap();
        assert_eq!(take(&instances, 2).await.len(), 0);
    }
    drop(held);
    eventually("the key to go", async || server.keys().is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_slots_are_exact_and_their_value_stays_small() {
    let fleet = Fleet::of(8, &local(Limit::concurrency(10_000))).await;
    let mut held = take(&fleet.instances, 1500).await;
    for round in 0..5 {
        assert_eq!(held.len(), 10_000);
        fastrand::Rng::with_seed(round).shuffle(&mut held);
        // Releases and refused takes are on their way together.
        let (more, ()) = tokio::join!(take(&fleet.instances, 100), async { held.truncate(9000) });
        held.extend(more);
        fleet.mend().await;
        assert_eq!(fleet.used("a").await, held.len() as u64);
        held.extend(take(&fleet.instances, 200).await);
    }
    let bytes: u64 = fleet.server.run(&format!("STRLEN {}", fleet.server.keys()[0]));
    assert!(bytes <= 83 + 8 * 32, "{bytes}");
    assert_eq!(fleet.instances.iter().map(|it| fallbacks(it.snapshot())).sum::<u64>(), 0);
}

#[tokio::test]
async fn slots_of_more_keys_than_max_keys_are_each_counted_in_an_outage() {
    let fleet = Fleet::of(1, &local(Limit::concurrency(5)).max_keys(1)).await;
    let take = async |key| fleet.instances[0].try_acquire(key, 1).await.unwrap();
    let (other, first) = (take("a").await, take("b").await);
    drop(other);
    let second = take("b").await;
    drop(first);
    fleet.cut().await;
    assert_eq!(passing(&fleet.instances[0], "b", 9).await, 4);
    drop(second);
    assert_eq!(passing(&fleet.instances[0], "b", 9).await, 5);
}

#[tokio::test]
async fn waiters_are_served_in_order_across_the_start_and_the_end_of_an_outage() {
    let fleet = Fleet::of(1, &local(Limit::concurrency(1))).await;
    let reserve = |count| try_join_all((0..count).map(|_| fleet.instances[0].reserve("a", 1)));
    let held = fleet.instances[0].acquire("a", 1).await.unwrap();
    let mut turns = reserve(20).await.unwrap();
    fleet.cut().await;
    turns.extend(reserve(20).await.unwrap());
    drop(held);
    for (number, turn) in turns.into_iter().enumerate() {
        let _held = timeout(ms(20_000), turn).await.expect("a waiter is stuck").unwrap();
        assert_eq!(passing(&fleet.instances[0], "a", 1).await, 0);
        if number == 25 {
            fleet.mend().await;
            assert_eq!(fleet.used("a").await, 1);
        }
    }
}

#[tokio::test]
async fn a_last_release_that_is_lost_as_an_outage_begins_is_sent_after_it() {
    let long_lease =
        |store: tower_sluice::RedisStore| store.deadline(ms(10_000)).lease(ms(3_600_000));
    let fleet = Fleet::with(1, &local(Limit::concurrency(1)), long_lease).await;
    let held = fleet.instances[0].acquire("a", 1).await.unwrap();
    fleet.proxy.forget();
    drop(held);
    sleep(ms(100)).await;
    fleet.cut().await;
    sleep(ms(100)).await;
    fleet.mend().await;
    assert_eq!(fleet.used("a").await, 0);
}

#[tokio::test]
async fn a_waiter_that_has_got_its_slot_does_not_keep_a_request_from_the_free_ones() {
    let rule = local(Limit::concurrency(10)).block_for([ms(3_600_000)]);
    let fleet = Fleet::of(2, &rule).await;
    let [one, other] = &fleet.instances[..] else { unreachable!() };
    for key in 0..10 {
        let held = other.acquire(key, 10).await.unwrap();
        let _waiter = one.reserve(key, 1).await.unwrap();
        drop(held);
        other.flush().await.unwrap();
        one.try_acquire(key, 1).await.unwrap();
    }
}

#[tokio::test]
async fn reloads_add_no_polling() {
    let server = Server::start();
    let policy = |plan: u64| {
        let rule = rule(Limit::concurrency(1)).plans([("pro", Plan::concurrency(plan))]);
        Policy::builder().rule(rule).build().unwrap()
    };
    let layer = RateLimitLayer::builder(policy(2)).store(store(&server.url())).build().unwrap();
    let mut turns = Vec::new();
    for reload in 0..130 {
        turns.push(layer.limiter("test").unwrap().reserve("a", 1).await.unwrap());
        layer.reload(policy(3 + reload)).unwrap();
    }
    let (before, started) = (server.calls_of("evalsha"), Instant::now());
    sleep(ms(1000)).await;
    let (runs, rounds) =
        (server.calls_of("evalsha") - before, started.elapsed().as_millis() as u64 / 20);
    assert!((1..=rounds + 5).contains(&runs), "{runs} runs in {rounds} rounds");
}

/// The first instance is far from Redis, so its release takes much longer than the client's next request.
#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_calls_two_instances_in_turn_is_never_refused() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    proxy.set_round_trip(ms(40));
    let chunks = || Body::from_stream(stream::iter(["a", "b"].map(Ok::<_, std::io::Error>)));
    let mut urls = Vec::new();
    for redis in [proxy.url(), server.url()] {
        let app = Router::new()
            .route("/whole", get("ab"))
            .route("/empty", get(""))
            .route("/chunked", get(move || async move { chunks() }))
            .route("/measured", get(move || async move { ([("content-length", "2")], chunks()) }))
            .layer(layer("[[rule]]\nname = 'one'\nkey = 'global'\nconcurrency = 1", store(&redis)));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        urls.push(format!("http://{}", listener.local_addr().unwrap()));
        tokio::spawn(axum::serve(listener, app).into_future());
    }
    for (method, path, body, length) in [
        ("GET", "/whole", "ab", Some("2")),
        ("HEAD", "/whole", "", Some("2")),
        ("GET", "/empty", "", Some("0")),
        ("GET", "/chunked", "ab", None),
        ("HEAD", "/chunked", "", None),
        ("GET", "/measured", "ab", Some("2")),
    ] {
        for url in urls.iter().cycle().take(6) {
            let request = Request::builder().method(method).uri(format!("{url}{path}"));
            let response = text(send(request.body(String::new()).unwrap()).await).await;
            let told = response.headers().get("content-length").map(|it| it.to_str().unwrap());
            let answer = (response.status().as_u16(), response.body().as_str(), told);
            assert_eq!(answer, (200, body, length), "{method} {path}");
        }
    }
}
