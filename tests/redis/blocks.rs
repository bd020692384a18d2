//! Blocks, usage and claims across instances.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;
use tower_sluice::{Key, Limit, OnStoreError, Rate, RateLimitLayer, Reason, Rule};

use crate::deployments::Cluster;
use crate::support::example::eventually;
use crate::support::redis::Server;
use crate::{daily, limiter, ms, passing, remaining, round_trips, rule, status, store};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_block_on_one_instance_refuses_on_another_with_the_true_time() {
    let long_log = Limit::sliding_log(Rate::per_day(500));
    for rule in [
        rule(daily(500)),
        rule(daily(500)).shards(4),
        rule(long_log),
        rule(Limit::concurrency(500)),
    ] {
        let server = Server::start();
        let [one, other] = [(); 2].map(|()| limiter(rule.clone(), store(&server.url())));
        for _ in 0..100 {
            one.try_acquire("a", 1).await.unwrap();
        }
        let started = Instant::now();
        one.block("a", HOUR).await.and(one.block("a", ms(5)).await).unwrap();
        for _ in 0..4 {
            let refusal = other.try_acquire("a", 1).await.unwrap_err();
            assert_eq!(refusal.reason(), Reason::Blocked, "{rule:?}");
            assert!((HOUR - started.elapsed()..=HOUR).contains(&refusal.retry_after().unwrap()));
        }
        assert_eq!(
            (remaining(&other, "a").await, other.try_acquire("b", 1).await.is_ok()),
            (0, true)
        );
        assert!(other.reset("a").await.unwrap());
        assert!(other.try_acquire("a", 1).await.is_ok(), "{rule:?}");
        eventually("the lifting", async || one.try_acquire("a", 1).await.is_ok()).await;
    }
}

#[tokio::test]
async fn lock_outs_grow_across_instances() {
    let server = Server::start();
    let rule = rule(Limit::sliding_log(Rate::new(1, ms(300)))).block_for([ms(400), HOUR]);
    let [one, other] = [(); 2].map(|()| limiter(rule.clone(), store(&server.url())));
    for (limiter, expected) in [(one, ms(400)), (other, HOUR)] {
        let answers = join_all((0..3).map(|_| limiter.try_acquire("a", 1))).await;
        let refusals: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
        assert_eq!(
            refusals.iter().map(|refusal| refusal.reason()).collect::<Vec<_>>(),
            [Reason::OverLimit, Reason::Blocked]
        );
        assert_eq!(refusals[0].retry_after(), Some(expected));
        tokio::time::sleep(ms(450)).await;
    }
}

#[tokio::test]
async fn sleepers_wait_out_a_block_and_leave_at_the_rule_s_pace() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::token_bucket(Rate::per_second(5))), store(&server.url()));
    limiter.acquire((), 5).await.unwrap();
    let sleepers = join_all((0..4).map(|_| limiter.reserve((), 1))).await;
    let started = Instant::now();
    limiter.block((), ms(2000)).await.unwrap();
    let left_at = async |sleeper: Result<tower_sluice::Reservation, _>| {
        sleeper.unwrap().await.unwrap();
        started.elapsed()
    };
    let mut times = join_all(sleepers.into_iter().map(left_at)).await;
    times.sort();
    assert!((0..4).all(|turn| times[turn] >= ms(2000 + 200 * turn as u64)), "{times:?}");
}

#[tokio::test]
async fn a_slot_waiter_gets_its_slot_only_after_the_block() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::concurrency(1)), store(&server.url()));
    let (held, waiter) =
        (limiter.acquire((), 1).await.unwrap(), limiter.reserve((), 1).await.unwrap());
    let started = Instant::now();
    limiter.block((), ms(500)).await.unwrap();
    drop(held);
    waiter.await.unwrap();
    assert!(started.elapsed() >= ms(500));
}

#[tokio::test]
async fn a_block_that_an_instance_knows_of_holds_through_an_outage() {
    let server = Server::start();
    let rule = rule(daily(9)).on_store_error(OnStoreError::Local);
    let [one, other] =
        [(); 2].map(|()| limiter(rule.clone(), store(&server.url()).deadline(ms(1000))));
    one.block("a", HOUR).await.unwrap();
    assert!(other.try_acquire("a", 1).await.is_err());
    drop(server);
    // Past the time for which a refusal is remembered.
    tokio::time::sleep(ms(150)).await;
    assert!(one.block("b", HOUR).await.is_err());
    for (limiter, key) in [(&one, "a"), (&other, "a"), (&one, "b")] {
        assert_eq!(limiter.try_acquire(key, 1).await.unwrap_err().reason(), Reason::Blocked);
    }
}

#[tokio::test]
async fn usage_headers_take_no_further_call() {
    let server = Server::start();
    let policy = "[[rule]]\nname = 'requests'\nkey = 'header:user'\nrate = '2/d'\n\
                  [[rule]]\nname = 'tokens'\nkey = 'header:user'\nalgorithm = 'sliding-window'\nrate = '90/d'\ncost = 20";
    let (sender, seen) = std::sync::mpsc::channel();
    let layer = RateLimitLayer::builder(tower_sluice::PolicyReader::new().parse(policy).unwrap())
        .store(store(&server.url()))
        .usage_headers(move |rules, _| {
            sender.send(Vec::from_iter(rules.iter().map(|(_, usage)| usage.used()))).unwrap()
        })
        .build()
        .unwrap();
    for (expected, used) in [(200, [1, 20]), (200, [2, 40]), (429, [2, 40])] {
        assert_eq!(status(&layer, "a", || async {}).await, expected);
        assert_eq!(seen.try_recv().unwrap(), used);
    }
    assert_eq!(round_trips(layer.snapshot()), 3);
}

#[tokio::test]
async fn a_claim_is_one_call_on_one_store_and_all_or_nothing_on_two() {
    let servers = [Server::start(), Server::start()];
    let named = |name, count, store| limiter(Rule::new(name, Key::manual(), daily(count)), store);
    let first = store(&servers[0].url());
    let requests = named("requests", 9, first.clone());
    for tokens in [first, store(&servers[1].url())].map(|store| named("tokens", 100, store)) {
        let (left, before) = (remaining(&requests, "a").await, round_trips(requests.snapshot()));
        let claim = || requests.claim("a", 1).and(tokens.claim("a", 60)).try_acquire();
        claim().await.unwrap();
        assert_eq!(round_trips(requests.snapshot()) - before, 1);
        assert_eq!(claim().await.unwrap_err().rule(), "tokens");
        assert_eq!(
            (remaining(&requests, "a").await, remaining(&tokens, "a").await),
            (left - 1, 40)
        );
    }
    assert_eq!(servers[1].keys().len(), 1);
}

#[tokio::test]
async fn bans_and_listings_work_on_a_cluster_and_without_the_server_s_time() {
    let (cluster, timeless) =
        (Cluster::start(), Server::with("user default on nopass ~* +@all -time"));
    for url in [cluster.url(), timeless.url()] {
        let rule = rule(daily(1)).block_for([HOUR * 48]).show_key(true);
        let [one, other] = [(); 2].map(|()| limiter(rule.clone(), store(&url)));
        for user in 0..20 {
            assert_eq!(passing(&one, &format!("locked-{user}"), 2).await, 1);
            one.block(format!("banned-{user}"), HOUR).await.unwrap();
        }
        eventually("the labels", async || other.blocked().await.unwrap().keys.len() == 40).await;
        for blocked in other.blocked().await.unwrap().keys {
            let time = if blocked.is_ban { HOUR } else { HOUR * 48 };
            assert!((time - ms(60_000)..=time).contains(&blocked.time_left), "{blocked:?}");
            assert!(other.unblock(blocked.key).await.unwrap());
        }
        assert_eq!(one.blocked().await.unwrap().keys, []);
        assert_eq!(one.snapshot().store.unwrap().errors, 0, "{url}");
    }
}

#[tokio::test]
async fn a_lifted_ban_does_not_come_back_in_an_outage() {
    let server = Server::start();
    let rule = rule(Limit::token_bucket(Rate::per_second(9))).on_store_error(OnStoreError::Local);
    let [one, other] = [(); 2].map(|()| limiter(rule.clone(), store(&server.url())));
    one.block("a", HOUR).await.unwrap();
    assert_eq!(other.blocked().await.unwrap().keys.len(), 1);
    // This is where the other instance meets the ban's copy in the key's state.
    assert_eq!(remaining(&other, "a").await, 0);
    assert!(one.unblock("a").await.unwrap());
    assert_eq!(other.blocked().await.unwrap().keys, []);
    drop(server);
    assert!(other.try_acquire("a", 1).await.is_ok());
}

#[tokio::test]
async fn an_outage_starts_from_a_raised_count_and_a_failed_reset_keeps_it() {
    let server = Server::start();
    let limiter = limiter(
        rule(daily(100)).shards(4).on_store_error(OnStoreError::Local),
        store(&server.url()),
    );
    limiter.raise_used("a", 100).await.unwrap();
    assert_eq!(limiter.usage("a").await.unwrap().used(), 100);
    drop(server);
    assert!(limiter.reset("a").await.is_err() && limiter.raise_used("a", 1).await.is_err());
    assert_eq!(passing(&limiter, "a", 5).await, 0);
}
