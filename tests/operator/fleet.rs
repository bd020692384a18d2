//! Three instances and the command: ban, list, an outage, a reload, lift, and the count is as it was.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use serde_json::json;
use tokio::task::block_in_place;
use tower_sluice::{Key, Limit, Limiter, PolicyReader, Rate, RateLimitLayer, Reason, Rule, Store};

use crate::support::example::eventually;
use crate::support::postgres::Postgres;
use crate::support::redis;
use crate::{HOUR, POLICY, instance, keys, status, store};

async fn statuses(fleet: &[RateLimitLayer; 3], path: &str, token: &str) -> Vec<u16> {
    join_all(fleet.iter().map(|layer| status(layer, path, token))).await
}

/// `dump` gives all the bytes that the store holds.
async fn a_day_s_work(url: &str, mut set_down: impl FnMut(bool), dump: impl Fn() -> Vec<u8>) {
    let start = || instance(POLICY, Store::from_url(url).unwrap().deadline(Duration::from_secs(2)));
    let fleet = [(); 3].map(|()| start());
    let command = |arguments: &[&str]| block_in_place(|| keys(POLICY, url, arguments));
    let all_give = async |expected, path, token| {
        let is_done = async || statuses(&fleet, path, token).await == [expected; 3];
        eventually(&format!("{expected} for {token} at {path}"), is_done).await;
    };
    let reload = |policy: &str| {
        fleet
            .iter()
            .for_each(|layer| layer.reload(PolicyReader::new().parse(policy).unwrap()).unwrap());
    };
    for _ in 0..4 {
        assert_eq!(statuses(&fleet, "/api", "sk-leaked").await, [200; 3]);
    }
    assert_eq!(
        [status(&fleet[0], "/login/ada", "").await, status(&fleet[1], "/login/ada", "").await],
        [200, 429]
    );

    command(&["block", "monthly", "sk-leaked", "2h"]).succeeds();
    command(&["block", "guard", "sk-leaked", "2h"]).succeeds();
    fleet[0].limiter("monthly").unwrap().block("staff-leaked", HOUR).await.unwrap();
    assert_eq!(statuses(&fleet, "/api", "sk-leaked").await, [429; 3]);
    all_give(429, "/api", "staff-leaked").await;
    all_give(429, "/guarded", "sk-leaked").await;
    // An instance that has just started knows the bans at its first request.
    assert_eq!(status(&start(), "/api", "staff-leaked").await, 429);

    let list = command(&["blocked", "--json"]).json();
    let blocked = list["blocked"].as_array().unwrap();
    let rows: Vec<_> =
        blocked.iter().map(|it| json!([it["rule"], it["kind"], it["key"]])).collect();
    let expected = json!([
        ["monthly", "ban", "#c7bc1f20"],
        ["monthly", "ban", "#55574b7c"],
        ["login", "lock-out", "ada"],
        ["guard", "ban", "#c7bc1f20"],
    ]);
    assert_eq!((json!(rows), &list["cut_short"]), (expected, &json!([])));
    assert!((7100..=7200).contains(&blocked[0]["seconds_left"].as_u64().unwrap()), "{list}");
    assert_eq!(fleet[2].limiter("login").unwrap().blocked().await.unwrap().keys[0].key, "ada");
    assert!(!dump().windows(6).any(|bytes| bytes == b"leaked"), "a token is stored");

    block_in_place(|| set_down(true));
    assert_eq!(statuses(&fleet, "/api", "sk-other").await, [200; 3]);
    assert!(fleet.iter().all(|layer| layer.snapshot().store.unwrap().down));
    let monthly = fleet[1].limiter("monthly").unwrap();
    assert!(
        monthly.block("staff-late", HOUR).await.is_err()
            && monthly.unblock("sk-leaked").await.is_err()
    );
    assert_eq!(statuses(&fleet, "/api", "staff-late").await, [200, 429, 200]);
    for token in ["sk-leaked", "staff-leaked"] {
        assert_eq!(statuses(&fleet, "/api", token).await, [429; 3]);
    }
    command(&["unblock", "monthly", "sk-leaked"]).fails_with("error: ");
    block_in_place(|| set_down(false));
    all_give(429, "/api", "staff-late").await;

    let other_algorithm = POLICY.replace("'fixed-window'", "'sliding-window'");
    reload(&other_algorithm);
    assert_eq!(statuses(&fleet, "/api", "sk-leaked").await, [429; 3]);
    for (rule, key) in [
        ("monthly", "#c7bc1f20"),
        ("monthly", "#55574b7c"),
        ("guard", "#c7bc1f20"),
        ("login", "ada"),
    ] {
        block_in_place(|| keys(&other_algorithm, url, &["unblock", rule, key])).succeeds();
    }
    all_give(200, "/api", "staff-leaked").await;
    all_give(200, "/guarded", "sk-leaked").await;
    reload(POLICY);
    let usage = command(&["usage", "monthly", "sk-leaked", "--json"]).json();
    assert_eq!(
        [&usage["used"], &usage["remaining"], &usage["block"]],
        [&json!(12), &json!(88), &json!(null)]
    );
    assert_eq!(statuses(&fleet, "/api", "sk-leaked").await, [200; 3]);
    assert_eq!(command(&["blocked", "--json"]).json()["blocked"].as_array().unwrap().len(), 1);
}

/// Three instances ban at once, and a request is asleep on a fourth.
async fn no_ban_is_lost(url: &str) {
    let rule = Rule::new("race", Key::manual(), Limit::leaky_bucket(Rate::per_hour(1)));
    let [sleeper, banning @ ..] =
        [(); 4].map(|()| Limiter::builder(rule.clone()).store(store(url)).build().unwrap());
    let ban_each = async |(first, limiter): (u64, &Limiter)| {
        for key in (first..90).step_by(3) {
            limiter.block(key, HOUR).await?;
        }
        Ok::<_, tower_sluice::Error>(())
    };
    let granted = sleeper.acquire_within(0, 1, Duration::from_secs(60));
    let reserved = sleeper.reserve(1000, 1).await.unwrap();
    try_join_all((0..).zip(&banning).map(ban_each)).await.unwrap();
    banning[0].block(1000, HOUR).await.unwrap();
    assert_eq!(sleeper.blocked().await.unwrap().keys.len(), 91);
    assert_eq!(granted.await.unwrap_err().reason(), Reason::Blocked);

    // The turn was reserved before the ban. It waits for the ban's end, and goes on once that is lifted elsewhere.
    let waiter = tokio::spawn(reserved.into_future());
    eventually("the wait", async || sleeper.snapshot().rules[0].waiting == 1).await;
    assert!(banning[1].unblock(1000).await.unwrap());
    tokio::time::timeout(Duration::from_secs(30), waiter).await.unwrap().unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn in_redis() {
    let server = redis::Server::with("appendonly yes\nappendfsync always");
    let url = server.url();
    no_ban_is_lost(&url).await;
    let server = std::cell::RefCell::new(server);
    let dump = || {
        let names: Vec<String> = server.borrow().run("KEYS *");
        let value = |name: &String| server.borrow().run::<Option<Vec<u8>>>(&format!("GET {name}"));
        names.iter().filter_map(value).flatten().chain(names.concat().bytes()).collect()
    };
    let set_down =
        |is_down| if is_down { server.borrow_mut().kill() } else { server.borrow_mut().restart() };
    a_day_s_work(&url, set_down, dump).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn in_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("limits.db");
    let url = format!("sqlite://{}", path.display());
    no_ban_is_lost(&url).await;
    let other_process = rusqlite::Connection::open(&path).unwrap();
    let dump = || {
        let mut rows = other_process.prepare("SELECT key, value FROM sluice_limits").unwrap();
        let rows = rows.query_map([], |row| Ok([row.get::<_, Vec<u8>>(0)?, row.get(1)?].concat()));
        rows.unwrap().flat_map(Result::unwrap).collect()
    };
    let set_down = |is_down| {
        other_process.execute_batch(if is_down { "BEGIN IMMEDIATE" } else { "COMMIT" }).unwrap()
    };
    a_day_s_work(&url, set_down, dump).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn in_postgres() {
    let server = Postgres::start();
    let url = server.url();
    no_ban_is_lost(&url).await;
    let server = std::cell::RefCell::new(server);
    let dump = || {
        server.borrow().sql("SELECT encode(key || value, 'escape') FROM sluice_limits").into_bytes()
    };
    let set_down =
        |is_down| if is_down { server.borrow_mut().kill() } else { server.borrow_mut().restart() };
    a_day_s_work(&url, set_down, dump).await;
}
