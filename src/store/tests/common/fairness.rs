//! One token bucket that tenants share through a store.

use std::time::Duration;

use fastrand::Rng;

use super::twins::assert_alike;
use super::{Backend, clock, shared};
use crate::{Key, Limit, Limiter, ManualClock, OnStoreError, Plan, Rate, Rule, Store};

fn rule() -> Rule {
    let bucket = Limit::token_bucket(Rate::per_second(400)).burst(100);
    Rule::new("api", Key::global(), bucket)
        .fair_by(Key::manual())
        .on_store_error(OnStoreError::Deny)
}

/// Sends Poisson arrivals through three instances for 15 s. Each tenant has a rate and a weight.
/// Returns what each has offered and passed in the last 10 s.
async fn simulate(tenants: &[(f64, u32)]) -> Vec<[f64; 2]> {
    let (server, clock, mut random) = (Backend::start(), clock(), Rng::with_seed(1));
    let instances = [(); 3].map(|()| shared(&server, rule(), &clock));
    let all: f64 = tenants.iter().map(|(rate, _)| rate).sum();
    let (mut time, mut counts) = (0.0, vec![[0.0; 2]; tenants.len()]);
    while time < 15.0 {
        let gap = -(1.0 - random.f64()).ln() / all;
        time += gap;
        clock.advance(Duration::from_secs_f64(gap));
        let mut draw = random.f64() * all;
        let is_drawn = |(rate, _): &(f64, u32)| {
            draw -= rate;
            draw < 0.0
        };
        let tenant = tenants.iter().position(is_drawn).unwrap_or(0);
        let limiter =
            instances[random.usize(..3)].with_plan(Plan::default().weight(tenants[tenant].1));
        let passed = limiter.try_acquire(tenant, 1).await.is_ok();
        if time > 5.0 {
            counts[tenant] = [counts[tenant][0] + 1.0, counts[tenant][1] + f64::from(passed)];
        }
    }
    println!("{counts:?}");
    counts
}

#[tokio::test]
async fn a_noisy_tenant_takes_only_what_the_quiet_ones_leave() {
    let counts = simulate(&[&[(20.0, 1); 9][..], &[(800.0, 1)]].concat()).await;
    let [offered, passed] =
        [0, 1].map(|column| counts[..9].iter().map(|row| row[column]).sum::<f64>());
    assert!(passed >= 0.995 * offered && passed + counts[9][1] >= 0.95 * 4000.0, "{counts:?}");
}

#[tokio::test]
async fn weights_hold_within_five_percent() {
    let counts = simulate(&[(400.0, 1), (400.0, 2), (400.0, 4)]).await;
    for ([_, passed], weight) in counts.iter().zip([1.0, 2.0, 4.0]) {
        assert!((0.95..=1.05).contains(&(passed / (4000.0 * weight / 7.0))), "{counts:?}");
    }
}

pub(crate) async fn compare(store: impl Fn(&ManualClock) -> Store) {
    let (clock, mut random) = (clock(), Rng::with_seed(2));
    let builder = || Limiter::builder(rule()).clock(clock.clone());
    let both = [builder(), builder().store(store(&clock))].map(|it| it.build().unwrap());
    let mut refusals = 0;
    for step in 0..400 {
        clock.advance(Duration::from_micros(if step % 100 == 99 {
            9_000_000
        } else {
            random.u64(..20_000)
        }));
        let (tenant, cost) = (random.u32(1..5), random.u64(1..20));
        let [memory, shared] =
            both.each_ref().map(|limiter| limiter.with_plan(Plan::default().weight(tenant)));
        // Two at once, so that they merge.
        let fire = async |limiter: Limiter| {
            let (first, second) =
                tokio::join!(limiter.try_acquire(tenant, cost), limiter.try_acquire(tenant, cost));
            [first, second].map(|result| result.err()?.retry_after())
        };
        for waits in fire(memory).await.into_iter().zip(fire(shared).await) {
            assert_alike(waits.into(), &format!("step {step}"));
            refusals += usize::from(waits.0.is_some());
        }
    }
    assert!((200..700).contains(&refusals), "{refusals}");
}

#[tokio::test]
async fn memory_and_the_store_share_alike() {
    let backend = Backend::start();
    compare(|clock| backend.store(clock)).await;
}
