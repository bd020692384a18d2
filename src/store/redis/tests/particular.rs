//! What only Redis has, and only a simulated clock or a hidden setting can show.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::common::fairness;
use super::{clock, rule, shared, store};
use crate::store::tests::ports::wait_for;
use crate::store::tests::redis::Server;
use crate::{Limit, Limiter, Rate};

#[tokio::test]
async fn instances_whose_clocks_differ_do_not_speed_a_key_up_where_redis_tells_no_time() {
    let server = Server::with("user default on nopass ~* +@all -time");
    let instance = |ahead: u64| {
        let clock = clock();
        clock.advance(Duration::from_secs(ahead));
        let store = store(&server, &clock).with(|config| config.has_test_clock = false);
        let rule = rule(Limit::token_bucket(Rate::per_minute(1)).burst(10)).settle(true);
        Limiter::builder(rule).store(store).build().unwrap()
    };
    let (instances, mut passed) = ([instance(0), instance(30)], 0);
    for instance in instances.iter().cycle().take(40) {
        passed += usize::from(instance.try_acquire((), 1).await.is_ok());
    }
    assert_eq!(passed, 10);
}

#[tokio::test]
async fn an_open_connection_logs_in_again() {
    let server = Server::with("user first on >token ~* +@all\nuser second on >token ~* +@all");
    let fetches = Arc::new(AtomicU32::new(0));
    let store = store(&server, &clock()).credentials(move || {
        let user = if fetches.fetch_add(1, Relaxed) == 0 { "first" } else { "second" };
        std::future::ready(Ok::<_, String>((user.to_owned(), "token".to_owned())))
    });
    let store = store.with(|config| config.login_interval = Duration::from_millis(5));
    let rule = rule(Limit::token_bucket(Rate::per_day(1000)));
    let limiter = Limiter::builder(rule).store(store).build().unwrap();
    for left in (700..1000).rev() {
        let permit = limiter.try_acquire((), 1).await.unwrap();
        assert_eq!(permit.usage(&limiter).unwrap().remaining(), left);
    }
    wait_for("the login", || server.run::<String>("CLIENT LIST").contains("user=second"));
    // As a server does when a token expires.
    assert_eq!(server.run::<u32>("CLIENT KILL USER first"), 0);
    assert_eq!(limiter.snapshot().store.unwrap().errors, 0);
}

#[tokio::test]
async fn windows_follow_the_server_s_date_however_wrong_ours_is() {
    let server = Server::start();
    for (key, our_date) in [0, 1_700_000_000, 1_810_000_000, 4_000_000_000].into_iter().enumerate()
    {
        // The server's date is 15 January 2027, at 08:00.
        let clock = clock();
        clock.set_date(std::time::UNIX_EPOCH + Duration::from_secs(our_date));
        let limiter = shared(&server, rule(Limit::fixed_window(Rate::per_month(1))), &clock);
        limiter.try_acquire(key, 1).await.unwrap();
        let retry_after = limiter.try_acquire(key, 1).await.unwrap_err().retry_after();
        assert_eq!(retry_after, Some(Duration::from_secs(16 * 86_400 + 16 * 3600)));
        assert_eq!(limiter.snapshot().store.unwrap().errors, 0);
    }
}

#[tokio::test]
async fn a_fair_bucket_s_keys_are_in_its_cluster_slot_and_expire() {
    let server = Server::start();
    fairness::compare(|clock| store(&server, clock).into()).await;
    let bucket = "sluice:v1:api:token-bucket:e3b0c44298fc1c149afbf4c8996fb924";
    let mut names: Vec<String> = server.keys();
    names.sort();
    assert_eq!(
        (names.len(), &*names[0], &names[5]),
        (6, bucket, &format!("sluice:v1:{{{bucket}}}:strangers"))
    );
    assert!(names.iter().all(|name| server.run::<i64>(&format!("TTL {name}")) > 0));
}
