//! `flush` and `close`, as a process that is about to exit uses them.

use std::process::Command;

use futures_util::future::try_join_all;
use tokio::runtime::Runtime;
use tower_sluice::{Limit, Reason, RedisStore};

use crate::support::example::{Example, eventually};
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{daily, limiter, ms, remaining, rule, store};

#[test]
fn what_was_flushed_survives_the_runtime_and_the_connection() {
    let server = Server::start();
    let rules = [
        rule(daily(1000)).settle(true),
        rule(Limit::concurrency(200)),
        rule(daily(1000)).prefetch(50),
    ];
    for (rule, left) in rules.into_iter().zip([500, 200, 500]) {
        server.run::<()>("FLUSHALL");
        let proxy = Proxy::to(server.port);
        proxy.set_round_trip(ms(20));
        let [exiting, staying] =
            [proxy.url(), server.url()].map(|url| limiter(rule.clone(), store(&url)));
        Runtime::new().unwrap().block_on(async {
            exiting.try_acquire("a", 100).await.unwrap().settle(500);
            exiting.flush().await.unwrap();
            drop(proxy);
        });
        assert_eq!(Runtime::new().unwrap().block_on(remaining(&staying, "a")), left);
    }
}

#[tokio::test]
async fn flush_says_what_has_not_landed() {
    let mut server = Server::start();
    let store = RedisStore::new(&server.url()).unwrap().deadline(ms(250));
    let limiter = limiter(rule(Limit::concurrency(1)), store);
    let permit = limiter.try_acquire("a", 1).await.unwrap();
    server.kill();
    drop(permit);
    let message = limiter.flush().await.unwrap_err().to_string();
    assert!(message.contains("1 still waiting, 0 given up"), "{message}");
}

#[tokio::test]
async fn the_server_example_shuts_down_in_order() {
    let (server, policy) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    let rule = "[[rule]]\nname = 'one'\nkey = 'global'\nconcurrency = 1\nmax_wait = '1h'";
    std::fs::write(&policy, rule).unwrap();
    for signal in ["TERM", "INT"] {
        let mut app = Example::server(&[
            "--store",
            &server.url(),
            "--policy",
            policy.path().to_str().unwrap(),
        ]);
        let has =
            async |series: &str| eventually(series, async || app.metric(series).await == 1.0).await;
        let waiter = async {
            has("sluice_in_progress").await;
            app.get("/").await
        };
        let stop = async {
            has("sluice_waiting").await;
            let kill = format!("kill -{signal} {}", app.process.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        };
        let (running, waiter, ()) = tokio::join!(app.get("/sleep/1500"), waiter, stop);
        assert_eq!((running.status().as_u16(), waiter.status().as_u16()), (200, 503));
        assert!(app.process.wait().unwrap().success(), "{}", app.log());
        assert_eq!(server.keys().len(), 0);
    }
}

#[tokio::test]
async fn closing_turns_waiters_away_and_leaves_nothing_of_them_in_redis() {
    let server = Server::start();
    for (limit, wait_after) in [(Limit::concurrency(1), 0), (daily(1), 24)] {
        let [closing, staying] =
            [(); 2].map(|()| limiter(rule(limit.clone()), store(&server.url())));
        let running = closing.acquire("a", 1).await.unwrap();
        let turns = try_join_all((0..20).map(|_| closing.reserve("a", 1))).await.unwrap();
        closing.close();
        for turn in turns {
            assert_eq!(turn.await.unwrap_err().reason(), Reason::Closed);
        }
        assert_eq!(remaining(&staying, "a").await, 0);
        drop(running);
        closing.flush().await.unwrap();
        let wait = staying.usage("a").await.unwrap().wait().unwrap();
        assert_eq!(wait.as_secs().div_ceil(3600), wait_after);
    }
}
