//! Bans by hand, listings and raised counts.

use std::convert::Infallible;

use futures_util::future::{join_all, try_join_all};
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Adaptive, Key, Limit, Limiter, Plan, PlanSource, Rate, Reason, Rule};

use super::{App, Backend, DAY, counts, manual, policy, seconds};

fn monthly(count: u64) -> Limit {
    Limit::fixed_window(Rate::per_month(count))
}

async fn refusal(limiter: &Limiter, key: &str) -> Option<(Reason, u64)> {
    let refusal = limiter.try_acquire(key, 1).await.err()?;
    Some((refusal.reason(), refusal.retry_after()?.as_secs()))
}

/// Each key, its seconds left, and whether it is banned.
async fn listed(limiter: &Limiter) -> Vec<(String, u64, bool)> {
    let list = limiter.blocked().await.unwrap();
    assert!(!list.is_cut_short);
    list.keys.into_iter().map(|it| (it.key, it.time_left.as_secs(), it.is_ban)).collect()
}

async fn status(app: &App, user: &str) -> u16 {
    let service = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let request = Request::get("/").header("user", user).header("plan", "staff").body(()).unwrap();
    app.layer.layer(service).oneshot(request).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn unblock_lifts_a_ban_and_keeps_the_month() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(monthly(100)));
    app.limiter.try_acquire((), 37).await.unwrap();
    app.limiter.block((), DAY).await.unwrap();
    assert_eq!(app.counts().await, [37, 0, 0]);
    assert_eq!(listed(&app.limiter).await, [("(all)".to_owned(), 86_400, true)]);
    assert!(app.limiter.unblock("(all)").await.unwrap());
    assert_eq!((app.counts().await, listed(&app.limiter).await), ([37, 0, 63], vec![]));
    assert!(!app.limiter.unblock(()).await.unwrap());
}

#[tokio::test]
async fn a_ban_holds_under_an_unlimited_plan() {
    let rule = Rule::new("api", Key::header("user"), monthly(100))
        .plan(PlanSource::header("plan"))
        .plans([("staff", Plan::unlimited())]);
    let backend = Backend::start();
    let app = App::new(&backend, rule);
    let staff = app.limiter.with_plan(Plan::unlimited());
    staff.block("ada", seconds(60)).await.unwrap();
    assert_eq!([status(&app, "ada").await, status(&app, "grace").await], [429, 200]);
    assert_eq!(refusal(&staff, "ada").await, Some((Reason::Blocked, 60)));
    assert_eq!(staff.try_acquire_sync("ada", 1).unwrap_err().reason(), Reason::Blocked);
    assert_eq!(staff.claim("ada", 1).acquire().await.unwrap_err().reason(), Reason::Blocked);
    let usage = staff.usage("ada").await.unwrap();
    assert_eq!((usage.limit(), usage.remaining(), usage.wait()), (None, 0, Some(seconds(60))));
    app.clock.advance(seconds(60));
    assert_eq!(status(&app, "ada").await, 200);
}

#[tokio::test]
async fn a_ban_outlasts_any_reload_and_stays_lifted_after_a_rollback() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(monthly(100)));
    app.limiter.try_acquire("a", 37).await.unwrap();
    app.limiter.block("a", DAY).await.unwrap();
    let rate = Rate::per_second(5);
    for rule in [
        manual(Limit::token_bucket(rate)),
        manual(Limit::token_bucket(rate)).local(true),
        manual(Limit::adaptive(Adaptive::new())),
        manual(Limit::concurrency(5)),
    ] {
        app.layer.reload(policy(Rule::new("other", Key::manual(), monthly(1)))).unwrap();
        app.layer.reload(policy(rule.clone())).unwrap();
        assert_eq!(refusal(&app.limiter, "a").await, Some((Reason::Blocked, 86_400)), "{rule:?}");
        assert_eq!(refusal(&app.limiter, "b").await, None);
    }
    assert!(app.limiter.unblock("a").await.unwrap());
    app.layer.reload(policy(manual(monthly(100)))).unwrap();
    assert_eq!(refusal(&app.limiter, "a").await, None);
}

#[tokio::test]
async fn a_lifting_reaches_every_key_of_the_ban_and_every_shard() {
    let (backend, sharded) =
        (Backend::start(), || manual(Limit::token_bucket(Rate::per_second(80))).shards(4));
    let app = App::new(&backend, sharded());
    app.limiter.block("2001:db8::1", DAY).await.unwrap();
    app.layer.reload(policy(manual(monthly(100)))).unwrap();
    assert!(app.limiter.unblock("2001:db8::/56").await.unwrap());
    app.layer.reload(policy(sharded())).unwrap();
    for _ in 0..8 {
        assert_eq!(refusal(&app.limiter, "2001:db8::1").await, None);
    }
}

#[tokio::test]
async fn a_waiter_does_not_pass_in_a_ban_s_last_second_under_another_algorithm() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(monthly(100)));
    app.limiter.block((), seconds(1)).await.unwrap();
    app.layer.reload(policy(manual(Limit::token_bucket(Rate::per_second(5))))).unwrap();
    assert_eq!(app.limiter.reserve((), 1).await.unwrap().wait(), Some(seconds(1)));
}

#[tokio::test]
async fn a_listing_has_bans_first_and_its_digests_lift_them() {
    let rule = manual(Limit::sliding_log(Rate::per_minute(1))).block_for([seconds(600), DAY]);
    let backend = Backend::start();
    let app = App::new(&backend, rule);
    let limiter = &app.limiter;
    for key in ["test", "test", "locked-out-and-banned", "locked-out-and-banned"] {
        refusal(limiter, key).await;
    }
    limiter.block("locked-out-and-banned", seconds(900)).await.unwrap();
    limiter.block(7, seconds(30)).await.unwrap();
    app.clock.advance(seconds(10));
    let list = listed(limiter).await;
    assert_eq!((list[0].0.len(), list[0].1, list[0].2), (9, 890, true));
    assert_eq!(list[1..], [("7".to_owned(), 20, true), ("#9f86d081".to_owned(), 590, false)]);

    let digest = limiter.parse_key("#9f86d081").unwrap();
    assert_eq!(limiter.usage(&digest).await.unwrap().used(), 1);
    for (key, ..) in list {
        assert!(limiter.unblock(key).await.unwrap());
    }
    assert_eq!(listed(limiter).await, []);
    let unknown = limiter.block(digest, DAY).await.unwrap_err().to_string();
    assert!(unknown.contains("give the key itself"), "{unknown}");
    // The count is kept, and the strikes are forgotten.
    assert_eq!(refusal(limiter, "test").await, Some((Reason::OverLimit, 600)));
}

#[tokio::test]
async fn a_lock_out_is_listed_under_a_rule_whose_own_limit_is_0() {
    let rule = manual(Limit::token_bucket(Rate::per_minute(0))).block_for([seconds(600)]);
    let backend = Backend::start();
    let app = App::new(&backend, rule.show_key(true));
    let paid = app.limiter.with_plan(Plan::rate(Rate::per_minute(1)));
    assert_eq!(
        [refusal(&paid, "a").await.is_some(), refusal(&paid, "a").await.is_some()],
        [false, true]
    );
    assert_eq!(listed(&app.limiter).await, [("a".to_owned(), 600, false)]);
}

#[tokio::test]
async fn past_the_bound_a_ban_is_an_error_and_a_listing_is_cut_short() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(monthly(1)).block_for([DAY * 40]));
    let limiter = &app.limiter;
    limiter.block(0, seconds(5)).await.unwrap();
    for first in (1..10_000).step_by(1111) {
        try_join_all((first..first + 1111).map(|key| limiter.block(key, DAY))).await.unwrap();
    }
    let full = limiter.block(10_000, DAY).await.unwrap_err().to_string();
    assert!(full.contains("has 10000 bans") && full.contains("\"api\""), "{full}");
    // Bans that come while an earlier one is being written.
    let one_after_another = async |first: u64| {
        for key in first..first + 10 {
            assert!(limiter.block(key, DAY).await.is_err(), "{key}");
        }
    };
    let later = async |number: u64| {
        tokio::time::sleep(std::time::Duration::from_millis(number)).await;
        one_after_another(30_000 + 10 * number).await;
    };
    join_all((0..8).map(later)).await;
    assert!(limiter.try_acquire(10_000, 1).await.is_ok());
    limiter.block(1, DAY * 2).await.unwrap();
    assert_eq!(listed(limiter).await.len(), 10_000);

    assert!(limiter.try_acquire(10_000, 1).await.is_err());
    let list = limiter.blocked().await.unwrap();
    assert!(list.is_cut_short && list.keys.len() == 10_000 && list.keys.iter().all(|it| it.is_ban));
    app.clock.advance(seconds(5));
    let results = join_all([20_000, 20_001].map(|key| limiter.block(key, DAY))).await;
    assert_eq!(results.iter().flatten().count(), 1);
}

#[tokio::test]
async fn raise_used_sets_a_floor_and_may_be_repeated() {
    let (backend, rate) = (Backend::start(), Rate::per_day(100));
    for limit in [
        monthly(100),
        Limit::token_bucket(rate),
        Limit::sliding_log(rate),
        Limit::sliding_window(rate),
    ] {
        let app = App::new(&backend, manual(limit.clone()).settle(true));
        app.limiter.try_acquire((), 5).await.unwrap().settle(5);
        let held = app.limiter.try_acquire((), 10).await.unwrap();
        try_join_all([40, 40, 3].map(|used| app.limiter.raise_used((), used))).await.unwrap();
        assert_eq!(app.counts().await, [40, 10, 50], "{limit:?}");
        held.settle(2);
        assert_eq!(app.counts().await, [42, 0, 58], "{limit:?}");
        app.limiter.raise_used((), 150).await.unwrap();
        assert_eq!(app.counts().await, [150, 0, 0], "{limit:?}");
        app.limiter.raise_used((), u64::MAX).await.unwrap();
        assert!(app.limiter.try_acquire((), 1).await.is_err(), "{limit:?}");
    }
    let slots = App::new(&backend, manual(Limit::concurrency(1)));
    let error = slots.limiter.raise_used((), 1).await.unwrap_err().to_string();
    assert!(error.contains("no count to raise"), "{error}");
}

#[tokio::test]
async fn raise_used_follows_the_customer_s_plan_and_billing_day() {
    let backend = Backend::start();
    let app = App::new(&backend, manual(monthly(100)));
    app.limiter.try_acquire((), 1).await.unwrap();
    let plan = Plan::rate(Rate::per_month(5000)).anchor("2026-01-20".parse().unwrap());
    let pro = app.limiter.with_plan(plan);
    pro.raise_used((), 4000).await.unwrap();
    let usage = pro.usage(()).await.unwrap();
    assert_eq!((counts(usage), usage.reset_after()), ([4000, 0, 1000], DAY * 8));
    app.clock.advance(DAY * 8);
    assert_eq!(counts(pro.usage(()).await.unwrap()), [0, 0, 5000]);
}
