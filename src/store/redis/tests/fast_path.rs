//! The fast path against the general script.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, ServiceExt, service_fn};

use super::{clock, limits, rule, store, store_at};
use crate::store::tests::redis::Server;
use crate::{Key, Limit, Limiter, OnStoreError, Policy, Rate, RateLimitLayer, Rule};

/// The keys under `prefix`, each with its value but for `kept_until`, which a writer is free to choose.
fn values(server: &Server, prefix: &str) -> BTreeMap<String, Vec<u8>> {
    let value = |name: &String| {
        let mut bytes: Vec<u8> = server.run(&format!("GET {name}"));
        bytes.drain(59..67);
        (name[prefix.len()..].to_owned(), bytes)
    };
    server.keys().iter().filter(|name| name.starts_with(prefix)).map(value).collect()
}

#[tokio::test]
async fn both_ways_answer_and_store_alike_in_batches_of_several_rules() {
    let server = Server::start();
    for seed in 0..40 {
        server.run::<()>("FLUSHALL");
        let (random, clock, mut policy) = (&mut Rng::with_seed(seed), clock(), Policy::builder());
        for number in 0..random.u8(1..6) {
            let rate = Rate::new(random.u64(3..40), Duration::from_millis(random.u64(500..3000)));
            let month = Limit::fixed_window(Rate::per_month(random.u64(50..400)));
            let [bucket, pay_later, _, leaky, fixed, aligned, _, log, _] = limits(rate);
            let limits = [bucket.clone(), bucket, pay_later, leaky, fixed, aligned, month, log];
            let key = Key::header(["user", "team"][random.usize(..2)]);
            let rule = Rule::new(format!("r{number}"), key, random.choice(limits).unwrap());
            let rule = rule.cost(random.u64(1..3)).on_store_error(OnStoreError::Deny);
            let blocks = random.u8(..5) == 0;
            policy =
                policy.rule(if blocks { rule.block_for([Duration::from_secs(1)]) } else { rule });
        }
        let both = [("fast:", false), ("slow:", true)].map(|(prefix, skips)| {
            let store = store(&server, &clock).prefix(prefix).with(|it| it.skips_fast_path = skips);
            let builder = RateLimitLayer::builder(policy.clone().build().unwrap());
            builder.clock(clock.clone()).store(store).build().unwrap()
        });
        for round in 0..12 {
            let clients =
                Vec::from_iter((0..random.u8(1..40)).map(|_| [9, 3].map(|it| random.u8(..it))));
            let call = |layer: &RateLimitLayer, [user, team]: [u8; 2]| {
                let service = service_fn(async |_| Ok::<_, ()>(http::Response::new(String::new())));
                let request = http::Request::get("/").header("user", u16::from(user));
                let request = request.header("team", u16::from(team)).body(()).unwrap();
                let response = layer.layer(service).oneshot(request).map(Result::unwrap);
                Box::pin(response.map(|it| (it.status(), it.headers().clone())))
            };
            // Redis is frozen while the calls are made, so that no remembered refusal overtakes any.
            server.signal("STOP");
            let mut calls = both
                .each_ref()
                .map(|layer| Vec::from_iter(clients.iter().map(|it| call(layer, *it))));
            assert!(calls.iter_mut().flatten().all(|call| call.now_or_never().is_none()));
            server.signal("CONT");
            let answers = join_all(calls.map(join_all)).await;
            assert_eq!(answers[0], answers[1], "seed {seed}, round {round}");
            assert_eq!(
                values(&server, "fast:"),
                values(&server, "slow:"),
                "seed {seed}, round {round}"
            );
            clock.advance(Duration::from_micros(random.u64(100_000..900_000)));
        }
    }
}

/// Only the fast path answers with a stored value.
#[tokio::test]
async fn plain_limits_pass_by_the_fast_path() {
    let (server, rate) = (Server::start(), Rate::per_hour(50));
    let [bucket, pay_later, _, _, fixed, aligned, ..] = limits(rate);
    for limit in [bucket, pay_later, fixed, aligned, Limit::fixed_window(Rate::per_month(50))] {
        let (listener, clock) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), clock());
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let limiter =
            Limiter::builder(rule(limit.clone())).store(store_at(&url, &clock)).build().unwrap();
        let (mut client, _) = listener.accept().await.unwrap();
        let mut redis = TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
        let ((mut calls, mut to_client), (mut from_redis, mut to_redis)) =
            (client.split(), redis.split());
        let mut replies = Vec::new();
        let record = async {
            loop {
                let known = replies.len();
                from_redis.read_buf(&mut replies).await.unwrap();
                to_client.write_all(&replies[known..]).await.unwrap();
            }
        };
        let take = async {
            // A heartbeat that shared a batch would come first, and leave the rest to the general script.
            limiter.reset(()).await.unwrap();
            for _ in 0..5 {
                limiter.try_acquire((), 1).await.unwrap();
            }
        };
        tokio::select! {
            () = take => {}
            () = record => {}
            _ = tokio::io::copy(&mut calls, &mut to_redis) => panic!("the connection has closed"),
        }
        assert!(replies.windows(3).filter(|bytes| bytes == b"sl1").count() >= 4, "{limit:?}");
    }
}
