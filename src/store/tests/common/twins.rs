//! Seeded runs in which memory and a shared store must decide alike.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tower::{Layer, ServiceExt, service_fn};

use super::{Backend, clock, limits, rule};
use crate::time::nanos;
use crate::{
    Anchor, Key, Limit, Limiter, ManualClock, Permit, Plan, Policy, Rate, RateLimitLayer, Refusal,
    Rule, Store,
};

pub(super) fn assert_alike([memory, shared]: [Option<Duration>; 2], context: &str) {
    let is_alike = memory.zip(shared).map_or(memory == shared, |(memory, shared)| {
        memory.abs_diff(shared) <= Duration::from_micros(5)
    });
    assert!(is_alike, "{context}: {memory:?} in memory, {shared:?} in the store");
}

pub(crate) async fn compare(
    store: impl Fn(&ManualClock, u64) -> Store,
    seed: u64,
    limit: Limit,
    longest_pause: u64,
    plan: Option<Plan>,
) {
    let (random, clock) = (&mut Rng::with_seed(seed), clock());
    let has_rate = limit.checked().unwrap().has_rate();
    // Leases are renewed on the real clock, so holds are compared only in runs that are shorter than one.
    let is_short = longest_pause < 10_000_000;
    let mut rule = rule(limit.clone()).settle(has_rate && is_short && seed % 3 != 2);
    // Seeds from 100 have blocks: pauses, and for odd ones by refusals too.
    let block_time = |random: &mut Rng| Duration::from_micros(random.u64(1..longest_pause));
    if seed >= 100 && seed % 2 == 1 {
        rule =
            rule.block_for([(); 3].map(|()| block_time(random))).block_memory(block_time(random));
    }
    let builder = || Limiter::builder(rule.clone()).clock(clock.clone());
    let shared = store(&clock, seed).lease(Duration::from_secs(3600));
    let both = [builder().store(Store::memory()), builder().store(shared)]
        .map(|builder| builder.build().unwrap());
    let (mut permits, mut reserved) = (Vec::<[Permit; 2]>::new(), Vec::new());
    for charge in 0..150 {
        let context = &format!("seed {seed}, charge {charge}, {limit:?}");
        // Slots are leased, and the lease's task runs on the real clock.
        clock.advance(Duration::from_micros(if has_rate && random.bool() {
            random.u64(..longest_pause)
        } else {
            0
        }));
        let plan = plan.clone().filter(|_| charge / 20 % 2 == 1).unwrap_or(Plan::named("own"));
        let [memory, shared] = both.each_ref().map(|limiter| limiter.with_plan(plan.clone()));
        let cost = random.u64(1..=3);
        // A shared store forgets a recovered key's numbers, so a plan begins with a take and nothing left to settle.
        let is_new_plan = charge % 20 == 0 && has_rate;
        permits.retain(|_| !is_new_plan);
        match if is_new_plan { 9 } else { random.u8(..10) } {
            0..2 if has_rate => {
                let pair = [
                    memory.reserve((), cost).await.unwrap(),
                    shared.reserve((), cost).await.unwrap(),
                ];
                assert_alike(pair.each_ref().map(|turn| turn.wait()), context);
                // Only the newest turn goes back in both.
                let is_kept = random.bool();
                reserved.extend(is_kept.then_some(pair));
            }
            2..5 if !permits.is_empty() => {
                let actual = random.u64(..5);
                permits
                    .swap_remove(random.usize(..permits.len()))
                    .iter()
                    .for_each(|permit| assert_eq!(permit.settle(actual), has_rate));
            }
            5 if random.u8(..8) == 0 => {
                assert_eq!(memory.reset(()).await, shared.reset(()).await, "{context}");
                permits.retain(|_| !has_rate);
            }
            6 if seed >= 100 && random.bool() => {
                let time = block_time(random);
                for rule in [&memory, &shared].map(|limiter| limiter.rule().unwrap()) {
                    rule.pause(rule.key_id(&()), String::new(), nanos(time)).await.unwrap();
                }
            }
            _ => {
                // Several at once, so that they merge.
                let calls = random.usize(1..4);
                let fire = |limiter: &Limiter| {
                    join_all((0..calls).map(|_| limiter.try_acquire((), cost)).collect::<Vec<_>>())
                };
                for pair in fire(&memory).await.into_iter().zip(fire(&shared).await) {
                    assert_alike(
                        [&pair.0, &pair.1]
                            .map(|result| result.as_ref().err().and_then(Refusal::retry_after)),
                        context,
                    );
                    let reasons =
                        [&pair.0, &pair.1].map(|result| result.as_ref().err().map(Refusal::reason));
                    assert_eq!(reasons[0], reasons[1], "{context}");
                    permits.extend(pair.0.ok().zip(pair.1.ok()).map(<[_; 2]>::from));
                }
            }
        }
        let usages = [memory.usage(()).await.unwrap(), shared.usage(()).await.unwrap()];
        let counts = usages.map(|usage| (usage.used(), usage.held(), usage.remaining()));
        assert_eq!(counts[0], counts[1], "{context}");
        assert_alike(usages.map(|usage| Some(usage.reset_after())), context);
    }
}

#[tokio::test]
async fn memory_and_the_store_decide_alike() {
    let backend = Backend::start();
    let store = |clock: &ManualClock, seed| backend.seeded_store(clock, seed);
    for seed in (0..Backend::SEEDS).chain(100..100 + Backend::SEEDS) {
        let rate = |count| Rate::new(count, Duration::from_secs(1 + seed % 2));
        for limit in limits(rate(5 + seed % 100)) {
            compare(store, seed, limit, 1_500_000, None).await;
        }
        let warm_up = Limit::token_bucket(rate(4)).warm_up(Duration::from_secs(3));
        for limit in [Limit::token_bucket(rate(4)), Limit::sliding_log(rate(4)), warm_up] {
            compare(store, seed, limit, 900_000, Some(Plan::rate(rate(8)))).await;
        }
        let [own, other] = ["2026-01-31T23:00:01-08:00", "2028-05-09[Europe/Berlin]"]
            .map(|text| text.parse::<Anchor>().unwrap());
        for (rate, longest_pause) in
            [(Rate::per_month(7), 3_000_000_000_000), (Rate::per_day(7), 50_000_000_000)]
        {
            let window = || Limit::fixed_window(rate);
            let anchored = Some(Plan::default().anchor(other));
            compare(store, seed, window(), longest_pause, anchored.clone()).await;
            compare(store, seed, window().anchor(own), longest_pause, anchored).await;
        }
    }
}

#[tokio::test]
async fn memory_and_the_store_decide_alike_over_several_rules() {
    let backend = Backend::start();
    for seed in 0..Backend::SEEDS * 7 {
        let (random, clock) = (&mut Rng::with_seed(seed), clock());
        let (mut policy, mut names) = (Policy::builder(), Vec::new());
        for number in 0..random.u8(2..6) {
            let limit = limits(Rate::per_second(random.u64(3..12)))[random.usize(..9)].clone();
            let is_local = random.u8(..4) == 0;
            let name = format!("{}-{number}", if is_local { "local" } else { "shared" });
            let key = Key::header(["user", "team"][random.usize(..2)]);
            policy = policy.rule(Rule::new(&name, key, limit).local(is_local));
            names.push(name);
        }
        let layer =
            || RateLimitLayer::builder(policy.clone().build().unwrap()).clock(clock.clone());
        let shared = backend.seeded_store(&clock, seed);
        let both = [layer(), layer().store(shared)].map(|layer| layer.build().unwrap());
        for step in 0..80 {
            let context = &format!("seed {seed}, step {step}");
            clock.advance(Duration::from_micros(random.u64(..150_000)));
            let [user, team] = [3, 2].map(|keys| random.u8(..keys).to_string());
            let refusal = async |layer: &RateLimitLayer| {
                let service = service_fn(async |_| Ok::<_, ()>(http::Response::new(String::new())));
                let request = http::Request::get("/").header("user", &user).header("team", &team);
                let response = layer.layer(service).oneshot(request.body(()).unwrap()).await;
                response.unwrap().extensions_mut().remove::<Refusal>()
            };
            let refusals = [refusal(&both[0]).await, refusal(&both[1]).await];
            assert_eq!(refusals[0].is_some(), refusals[1].is_some(), "{context}");
            // Beside a local refusal, the shared rules' waits are estimates.
            if refusals[1].as_ref().is_some_and(|refusal| refusal.rule().starts_with("shared")) {
                assert_alike(refusals.map(|refusal| refusal?.retry_after()), context);
            }
            for (name, key) in names.iter().flat_map(|name| [(name, &user), (name, &team)]) {
                let usage = both.each_ref().map(|layer| layer.limiter(name).unwrap().usage(key));
                let [memory, shared] = &join_all(usage).await[..] else { unreachable!() };
                let remaining = [memory, shared].map(|usage| usage.as_ref().unwrap().remaining());
                assert_eq!(remaining[0], remaining[1], "{context}, {name}");
            }
        }
    }
}
