//! Many keys and many waiters: the slowest moments.

use std::num::NonZeroU32;
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use governor::{Quota, RateLimiter};
use tower_sluice::{Key, Limit, Limiter, Rate, Rule};

use crate::decisions::address;
use crate::measure::{compare, median, memory_of, time_each};

const MILLION: usize = 1_000_000;

pub fn slowest_call() {
    fn slowest(numbers: std::ops::Range<usize>, passes: impl Fn(usize) -> bool) -> f64 {
        numbers.map(|number| time_each(1, || assert!(passes(number)))).fold(0.0, f64::max) / 1e6
    }
    let run = |_| {
        let ours = Limiter::new(Limit::token_bucket(Rate::per_hour(10))).unwrap();
        let theirs = RateLimiter::keyed(Quota::per_hour(NonZeroU32::MIN));
        let take = |number| ours.try_acquire_sync(address(number), 1).is_ok();
        let times = [
            slowest(0..MILLION, take),
            slowest(MILLION..2 * MILLION, take),
            slowest(0..MILLION, |number| theirs.check_key(&address(number)).is_ok()),
        ];
        assert_eq!(ours.snapshot().rules[0].keys_forgotten, MILLION as u64);
        times
    };
    let runs: Vec<_> = (0..5).map(run).collect();
    for (index, name) in
        ["growing to a million keys", "evicting a million more", "governor, growing"]
            .into_iter()
            .enumerate()
    {
        println!("{name:<46} {:>9.2} ms", median(runs.iter().map(|run| run[index]).collect()));
    }
}

/// In a process of its own, which has no freed memory to reuse.
pub fn waiters_apart() {
    assert!(
        Command::new(std::env::current_exe().unwrap()).arg("--waiters").status().unwrap().success()
    );
    compare("a fair queue of 10,000 tenants, against 100", 9, fair_queue(10_000), fair_queue(100));
}

/// Every tenant has a waiter. Each step frees the slot, hands it to the next tenant, and queues again.
fn fair_queue(tenants: usize) -> impl FnMut() -> f64 {
    const STEPS: usize = 20_000;
    let rule = Rule::new("fair", Key::global(), Limit::concurrency(1)).fair_by(Key::manual());
    let limiter =
        Limiter::builder(rule.max_queue(tenants)).max_waiters(2 * tenants).build().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    (0..tenants).for_each(|tenant| drop(limiter.try_acquire_sync(tenant, 1).unwrap()));
    let mut held = limiter.try_acquire_sync(0, 1).ok();
    let turn = move |tenant: usize| limiter.acquire(tenant, 1).map(move |permit| (tenant, permit));
    let mut waiters: FuturesUnordered<_> = (0..tenants).map(&turn).collect();
    move || {
        let steps = tokio::task::unconstrained(async {
            assert!(waiters.next().now_or_never().is_none());
            for _ in 0..STEPS {
                held = None;
                let (tenant, permit) = waiters.next().await.unwrap();
                held = Some(permit.unwrap());
                waiters.push(turn(tenant));
            }
        });
        time_each(STEPS, || runtime.block_on(steps))
    }
}

pub fn waiters() {
    const WAITERS: usize = 10_000;
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let limiter = Limiter::new(Limit::token_bucket(Rate::per_second(5_000)).burst(1_000).initial(0)).unwrap();
        let mut tasks = Vec::with_capacity(WAITERS);
        let before = memory_of(std::process::id());
        for _ in 0..WAITERS {
            let reservation = limiter.reserve((), 1).await.unwrap();
            let turn = Instant::now() + reservation.wait().unwrap();
            tasks.push(tokio::spawn(async move { reservation.await.map(|_| turn.elapsed()).unwrap() }));
        }
        let bytes = memory_of(std::process::id()).saturating_sub(before) / WAITERS as u64;
        let mut lateness: Vec<Duration> = futures_util::future::try_join_all(tasks).await.unwrap();
        lateness.sort();
        println!("{WAITERS} waiters: {bytes} bytes each with its task; late by {:.2?} (median), {:.2?} (99th percentile)", lateness[WAITERS / 2], lateness[WAITERS * 99 / 100]);
    });
}
