//! The script under Lua 5.4, which has integers beside its doubles.
#![cfg(unix)]

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::common::{fairness, twins};
use super::{clock, limits, rule, seeded_store, store_at};
use crate::{Limit, Limiter, OnStoreError, Rate, RedisStore};

/// Serves each connection by `server.lua`, with data of its own. It closes the first few at once.
fn start(connections_to_close: usize) -> String {
    let is_there = Command::new("lua5.4").arg("-v").output().is_ok();
    assert!(is_there, "this test needs lua5.4: scripts/test installs it");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten().skip(connections_to_close) {
            client.set_nodelay(true).unwrap();
            let [input, output] = [client.try_clone().unwrap(), client].map(OwnedFd::from);
            let mut lua = Command::new("lua5.4");
            lua.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/redis/tests/server.lua"));
            std::thread::spawn(move || lua.stdin(input).stdout(output).status());
        }
    });
    url
}

#[tokio::test]
async fn it_decides_as_memory_does() {
    let url = start(0);
    for seed in [0, 2, 101] {
        let rate = Rate::per_second(5 + seed % 100);
        let more =
            [Limit::sliding_log(Rate::per_second(70)), Limit::fixed_window(Rate::per_month(9))];
        for limit in limits(rate).into_iter().chain(more) {
            twins::compare(
                |clock, seed| seeded_store(&url, clock, seed),
                seed,
                limit,
                1_500_000,
                None,
            )
            .await;
        }
    }
    fairness::compare(|clock| store_at(&url, clock).into()).await;
}

#[tokio::test]
async fn it_reads_the_server_s_time_and_hands_slots_over() {
    let store = RedisStore::new(&start(0)).unwrap().deadline(Duration::from_secs(10));
    store.ping().await.unwrap();
    let limiter = Limiter::builder(rule(Limit::concurrency(2))).store(store).build().unwrap();
    for turn in try_join_all((0..20).map(|_| limiter.reserve((), 1))).await.unwrap() {
        turn.await.unwrap();
    }
    assert_eq!(limiter.snapshot().store.unwrap().errors, 0);
}

#[tokio::test]
async fn it_is_charged_for_an_outage() {
    for limit in limits(Rate::per_hour(9)) {
        let (clock, rule) = (clock(), rule(limit.clone()).on_store_error(OnStoreError::Local));
        let store = store_at(&start(2), &clock);
        let limiter = Limiter::builder(rule).clock(clock.clone()).store(store).build().unwrap();
        let _permit = limiter.try_acquire((), 1).await.unwrap();
        assert_eq!(limiter.snapshot().rules[0].store_fallbacks, 1);
        limiter.flush().await.unwrap();
        assert_eq!(limiter.usage(()).await.unwrap().used(), 1, "{limit:?}");
    }
}
