//! What is particular to Redis: permissions, a loss of data, and what the bans cost it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use tower_sluice::Limiter;

use crate::support::example::eventually;
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{HOUR, POLICY, instance, keys, status, store};

/// The login rule of a new instance.
fn login_at(url: &str) -> Limiter {
    instance(POLICY, store(url)).limiter("login").unwrap()
}

#[tokio::test]
async fn without_scan_a_listing_names_it_and_all_else_goes_on() {
    let acl =
        "+eval +evalsha +time +mget +getrange +setex +setrange +del +ping +select +role +asking";
    let server = Server::with(&format!("user app on >pw ~sluice:* {acl}"));
    let url = format!("redis://app:pw@127.0.0.1:{}", server.port);
    let app = instance(POLICY, store(&url));
    keys(POLICY, &url, &["block", "monthly", "test", "1h"]).succeeds();
    keys(POLICY, &url, &["blocked"]).fails_with("+scan");
    let error = app.limiter("monthly").unwrap().blocked().await.unwrap_err().to_string();
    assert!(error.contains("+scan"), "{error}");
    assert_eq!(
        [status(&app, "/api", "test").await, status(&app, "/api", "other").await],
        [429, 200]
    );
    keys(POLICY, &url, &["unblock", "monthly", "#9f86d081"]).succeeds();
    assert!(!app.limiter("monthly").unwrap().unblock("never blocked").await.unwrap());
    let store = app.snapshot().store.unwrap();
    assert_eq!((store.errors, store.down), (0, false));
}

#[tokio::test]
async fn bans_are_written_back_after_a_loss_but_lifted_ones_are_not() {
    let mut server = Server::start();
    let url = server.url();
    let fleet = [(); 2].map(|()| instance(POLICY, store(&url)).limiter("monthly").unwrap());
    let count =
        || keys(POLICY, &url, &["blocked", "--json"]).json()["blocked"].as_array().unwrap().len();
    try_join_all(["a", "b", "c"].map(|key| fleet[0].block(key, HOUR))).await.unwrap();
    assert!(fleet[1].unblock("c").await.unwrap());
    assert_eq!(fleet[0].blocked().await.unwrap().keys.len(), 2);
    server.restart();
    eventually("the bans", async || count() == 2).await;

    // A process that knows none of them may write first.
    server.run::<()>("FLUSHALL");
    let newcomer = instance(POLICY, store(&url)).limiter("monthly").unwrap();
    newcomer.block("d", HOUR).await.unwrap();
    eventually("both lists", async || count() == 3).await;
    assert!(newcomer.try_acquire("c", 1).await.is_ok());
}

/// The keys that a fresh process finds banned under the rule `login`, which shows them.
fn banned(url: &str) -> Vec<String> {
    let list = keys(POLICY, url, &["blocked", "login", "--json"]).json();
    let names =
        list["blocked"].as_array().unwrap().iter().map(|it| it["key"].as_str().unwrap().to_owned());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

#[tokio::test]
async fn a_restart_from_a_snapshot_loses_no_ban_and_revives_none() {
    let mut server = Server::start();
    let url = server.url();
    let login = login_at(&url);
    try_join_all(["kept", "lifted", "extended"].map(|key| login.block(key, HOUR))).await.unwrap();
    server.run::<()>("SAVE");
    try_join_all(["new", "extended"].map(|key| login.block(key, HOUR * 2))).await.unwrap();
    assert!(login.unblock("lifted").await.unwrap());
    server.restart();
    eventually("the list", async || banned(&url) == ["extended", "kept", "new"]).await;
    assert!(login.usage("extended").await.unwrap().wait() > Some(HOUR));
    eventually("the copy to be lifted", async || login.try_acquire("lifted", 1).await.is_ok())
        .await;
}

#[tokio::test]
async fn an_instance_that_is_behind_neither_drops_a_ban_nor_revives_one() {
    for loses_data in [false, true] {
        let server = Server::start();
        let (url, link) = (server.url(), Proxy::to(server.port));
        let [ahead, behind] = [&url, &link.url()].map(|url| login_at(url));
        try_join_all(["kept", "lifted"].map(|key| ahead.block(key, HOUR))).await.unwrap();
        assert_eq!(behind.blocked().await.unwrap().keys.len(), 2);
        link.set_down(true);
        // The extension is all that tells this ban from the one that the other instance knows.
        try_join_all(["new", "lifted"].map(|key| ahead.block(key, HOUR * 2))).await.unwrap();
        assert!(ahead.unblock("lifted").await.unwrap());
        if loses_data {
            server.run::<()>("FLUSHALL");
        }
        link.set_down(false);
        for limiter in [&behind, &ahead, &behind] {
            eventually("Redis", async || limiter.blocked().await.is_ok()).await;
        }
        assert_eq!(banned(&url), ["kept", "new"], "{loses_data}");
        assert_eq!(behind.blocked().await.unwrap().keys.len(), 2);
    }
}

#[tokio::test]
async fn an_instance_that_has_missed_more_liftings_than_are_kept_believes_the_store() {
    let server = Server::start();
    let link = Proxy::to(server.port);
    let [ahead, behind] = [server.url(), link.url()].map(|url| login_at(&url));
    ahead.block("a", HOUR).await.unwrap();
    assert_eq!(behind.blocked().await.unwrap().keys.len(), 1);
    link.set_down(true);
    for _ in 0..40 {
        ahead.block("a", HOUR).await.unwrap();
        assert!(ahead.unblock("a").await.unwrap());
    }
    drop(ahead);
    link.set_down(false);
    eventually("Redis", async || behind.blocked().await.is_ok()).await;
    assert_eq!(banned(&server.url()), [""; 0]);
}

#[tokio::test]
async fn a_shorter_ban_after_a_lifting_elsewhere_is_not_judged_by_a_reading_from_before() {
    let server = Server::start();
    let link = Proxy::to(server.port);
    let [near, far] = [server.url(), link.url()].map(|url| login_at(&url));
    near.block("a", HOUR * 24).await.unwrap();
    assert_eq!(far.blocked().await.unwrap().keys.len(), 1);
    link.set_round_trip(Duration::from_millis(400));
    let listing = tokio::spawn(far.blocked());
    // The listing's first read has been answered, and the answer is on its way.
    tokio::time::sleep(Duration::from_millis(250)).await;
    assert!(near.unblock("a").await.unwrap());
    far.block("a", HOUR).await.unwrap();
    listing.await.unwrap().unwrap();
    assert!((HOUR / 2..=HOUR).contains(&near.blocked().await.unwrap().keys[0].time_left));
}

#[tokio::test]
async fn a_ban_on_top_of_a_revived_one_stays() {
    let mut server = Server::start();
    let (url, link) = (server.url(), Proxy::to(server.port));
    let login = login_at(&link.url());
    login.block("a", HOUR).await.unwrap();
    server.run::<()>("SAVE");
    assert!(login.unblock("a").await.unwrap());
    link.set_down(true);
    server.restart();
    keys(POLICY, &url, &["block", "login", "a", "10min"]).succeeds();
    link.set_down(false);
    eventually("Redis", async || login.blocked().await.is_ok()).await;
    assert_eq!(banned(&url), ["a"]);
}

#[tokio::test]
async fn a_lifting_is_written_back_for_an_instance_that_has_missed_it() {
    let server = Server::start();
    let link = Proxy::to(server.port);
    let [ahead, behind] = [server.url(), link.url()].map(|url| login_at(&url));
    ahead.block("a", HOUR).await.unwrap();
    assert_eq!(behind.blocked().await.unwrap().keys.len(), 1);
    link.set_down(true);
    assert!(ahead.unblock("a").await.unwrap());
    server.run::<()>("FLUSHALL");
    ahead.blocked().await.unwrap();
    drop(ahead);
    link.set_down(false);
    eventually("Redis", async || behind.blocked().await.is_ok()).await;
    assert_eq!(banned(&server.url()), [""; 0]);
}

#[tokio::test]
async fn an_evicted_page_is_written_back_once_a_newcomer_misses_it() {
    let server = Server::start();
    let login = login_at(&server.url());
    login.block("a", HOUR).await.unwrap();
    let pages: Vec<String> = server.run("KEYS *:bans:*");
    server.run::<()>(&format!("DEL {}", pages[0]));
    eventually("the page", async || banned(&server.url()) == ["a"]).await;
}

#[tokio::test]
async fn a_label_lasts_as_long_as_its_lock_out_and_not_as_its_window() {
    let server = Server::start();
    let app = instance(&POLICY.replace("'1/min'", "'1/20h'"), store(&server.url()));
    assert_eq!(
        [status(&app, "/login/a", "").await, status(&app, "/login/a", "").await],
        [200, 429]
    );
    let labels = || server.run::<Vec<String>>("KEYS *:labels:*");
    eventually("the label", async || !labels().is_empty()).await;
    assert!((500..=603).contains(&server.run::<u64>(&format!("TTL {}", labels()[0]))));
}

#[tokio::test]
async fn a_list_from_a_newer_release_is_never_overwritten() {
    let server = Server::start();
    server.run::<()>("SET sluice:v1:{blocks}:bans \u{2}new");
    let app = instance(POLICY, store(&server.url()));
    let error = app.limiter("monthly").unwrap().block("a", HOUR).await.unwrap_err().to_string();
    assert!(error.contains("format 2, from a newer release"), "{error}");
    assert_eq!(server.run::<String>("GET sluice:v1:{blocks}:bans"), "\u{2}new");
    assert_eq!(status(&app, "/api", "b").await, 200);
}

#[tokio::test]
async fn ten_thousand_bans_add_no_round_trip_and_an_unchanged_list_is_not_read_again() {
    let server = Server::start();
    let app = instance(POLICY, store(&server.url()));
    let monthly = app.limiter("monthly").unwrap();
    try_join_all((0..10_000).map(|key| monthly.block(format!("sk-{key}"), HOUR))).await.unwrap();
    let other = instance(POLICY, store(&server.url()));
    // This waits for the first reading of the list.
    assert_eq!(other.limiter("monthly").unwrap().usage("sk-9999").await.unwrap().remaining(), 0);
    let all_round_trips = || other.snapshot().store.unwrap().round_trips.count();
    let at_the_start = all_round_trips();
    let round_trips = || all_round_trips() - at_the_start;
    assert_eq!((status(&other, "/api", "sk-77").await, round_trips()), (429, 0));
    assert_eq!((status(&other, "/api", "fine").await, round_trips()), (200, 1));

    let bytes_sent = || {
        let stats: String = server.run("INFO stats");
        let (_, rest) = stats.split_once("total_net_output_bytes:").unwrap();
        rest.lines().next().unwrap().parse::<u64>().unwrap()
    };
    let (bytes, reads) = (bytes_sent(), server.calls_of("mget"));
    tokio::time::sleep(Duration::from_millis(2500)).await;
    let (bytes, reads) = (bytes_sent() - bytes, server.calls_of("mget") - reads);
    // One page alone has about 9 kB, and the answers to INFO are counted too.
    assert!(reads >= 4 && bytes < 4000 + 600 * reads, "{bytes} bytes in {reads} reads");
}

#[tokio::test]
async fn more_lock_outs_than_a_listing_holds_are_cut_short() {
    let server = Server::start();
    let login =
        instance(POLICY, store(&server.url()).prefix("odd*[prefix]:")).limiter("login").unwrap();
    for _ in 0..2 {
        futures_util::future::join_all(
            (0..10_050).map(|user| login.try_acquire(user.to_string(), 1)),
        )
        .await;
    }
    let list = || keys(POLICY, &server.url(), &["blocked", "--prefix", "odd*[prefix]:"]).succeeds();
    eventually("the labels", async || list().contains("is cut short: more than 10,000")).await;
    assert_eq!(list().lines().count(), 10_002);
}
