//! Holds on the real clock: their leases, and what an outage makes of them.

use tower_sluice::{Key, Limit, Rate, Reason, Rule};

use crate::support::example::eventually;
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{limiter, ms, rule, store};

#[tokio::test]
async fn a_hold_lasts_while_its_instance_lives_and_is_final_a_lease_after_that() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let monthly = rule(Limit::fixed_window(Rate::per_month(10_000))).settle(true);
    let [dying, watching] =
        [proxy.url(), server.url()].map(|url| limiter(monthly.clone(), store(&url).lease(ms(900))));
    let counts = async || {
        let usage = watching.usage(()).await.unwrap();
        [usage.used(), usage.held()]
    };
    let _held = dying.try_acquire((), 4000).await.unwrap();
    tokio::time::sleep(ms(2000)).await;
    assert_eq!(counts().await, [0, 4000]);
    drop(proxy);
    eventually("the lease to lapse", async || counts().await == [4000, 0]).await;
}

#[tokio::test]
async fn a_key_s_value_does_not_grow_with_the_number_of_its_holds() {
    let server = Server::start();
    let limiter = limiter(rule(crate::daily(1_000_000)).settle(true), store(&server.url()));
    let held = futures_util::future::join_all((0..5000).map(|_| limiter.try_acquire((), 7))).await;
    let name = server.keys().remove(0);
    assert!(server.run::<u64>(&format!("STRLEN {name}")) < 400);
    held.iter().for_each(|permit| assert!(permit.as_ref().unwrap().settle(0)));
    let usage = limiter.usage(()).await.unwrap();
    assert_eq!([usage.used(), usage.held()], [0, 0]);
}

#[tokio::test]
async fn holds_from_before_an_outage_count_in_it_and_earn_no_strike() {
    let mut server = Server::start();
    let login = Rule::new("login", Key::manual(), Limit::sliding_log(Rate::per_minute(3)));
    let limiter = limiter(login.settle(true).block_for([ms(3_600_000)]), store(&server.url()));
    for _ in 0..3 {
        assert!(limiter.try_acquire((), 1).await.unwrap().settle(0));
    }
    let held = [(); 3].map(|()| limiter.try_acquire((), 1));
    let held = futures_util::future::try_join_all(held).await.unwrap();
    server.kill();
    for _ in 0..2 {
        let refusal = limiter.try_acquire((), 1).await.unwrap_err();
        assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::OverLimit, Some(ms(1000))));
    }
    assert!(held.iter().zip([0, 1, 1]).all(|(permit, cost)| permit.settle(cost)));
    assert!(limiter.try_acquire((), 1).await.is_ok());
    assert_eq!(limiter.try_acquire((), 1).await.unwrap_err().retry_after(), Some(ms(3_600_000)));
}

#[tokio::test]
async fn a_hold_is_refunded_after_a_writer_has_dropped_the_list() {
    let server = Server::start();
    let log = || rule(Limit::sliding_log(Rate::per_hour(10_000)));
    let [settling, plain] =
        [log().settle(true), log()].map(|rule| limiter(rule, store(&server.url())));
    let first = settling.try_acquire((), 4000).await.unwrap();
    plain.try_acquire((), 1).await.unwrap();
    let second = settling.try_acquire((), 100).await.unwrap();
    assert!(first.settle(0) && second.settle(0));
    assert_eq!(settling.usage(()).await.unwrap().remaining(), 9999);
}

#[tokio::test]
async fn a_log_s_holds_share_their_entries() {
    let server = Server::start();
    let limiter =
        limiter(rule(Limit::sliding_log(Rate::per_hour(1000))).settle(true), store(&server.url()));
    let mut held = Vec::new();
    for _ in 0..500 {
        held.push(limiter.try_acquire((), 1).await.unwrap());
    }
    let name = server.keys().remove(0);
    assert!(server.run::<u64>(&format!("STRLEN {name}")) < 500 * 16 + 3000);
}
