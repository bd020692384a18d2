//! The Lua against its Rust twins.

use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tower::{Layer, ServiceExt, service_fn};

use super::server::Server;
use super::{clock, limits, rule, shared, store};
use crate::{Key, Limit, Limiter, Permit, Plan, Policy, Rate, RateLimitLayer, Refusal, Rule};

fn assert_alike([memory, redis]: [Option<Duration>; 2], context: &str) {
    let is_alike = memory.zip(redis).map_or(memory == redis, |(memory, redis)| {
        memory.abs_diff(redis) <= Duration::from_micros(5)
    });
    assert!(is_alike, "{context}: {memory:?} in memory, {redis:?} in Redis");
}

async fn compare(server: &Server, seed: u64, limit: Limit, longest_pause: u64, plan: Option<Plan>) {
    let (random, clock) = (&mut Rng::with_seed(seed), clock());
    server.run::<()>("FLUSHALL");
    let has_rate = limit.checked().unwrap().has_rate();
    let rule = rule(limit.clone()).settle(has_rate);
    let both = [
        Limiter::builder(rule.clone()).clock(clock.clone()).build().unwrap(),
        shared(server, rule, &clock),
    ];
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
        let [memory, redis] = both.each_ref().map(|limiter| limiter.with_plan(plan.clone()));
        let cost = random.u64(1..=3);
        // Redis forgets a recovered key's numbers, so a plan begins with a take and nothing left to settle.
        let is_new_plan = charge % 20 == 0 && has_rate;
        permits.retain(|_| !is_new_plan);
        match if is_new_plan { 9 } else { random.u8(..10) } {
            0..2 if has_rate => {
                let pair = [
                    memory.reserve((), cost).await.unwrap(),
                    redis.reserve((), cost).await.unwrap(),
                ];
                assert_alike(pair.each_ref().map(|turn| turn.wait()), context);
                // Only the newest turn goes back in both.
                let is_kept = random.bool();
                // Redis then no longer knows the cost of the turn before, which bounds a surplus.
                permits.retain(|_| is_kept || pair[0].wait() == Some(Duration::ZERO));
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
                memory.reset(()).await.and(redis.reset(()).await).unwrap();
                permits.retain(|_| !has_rate);
            }
            _ => {
                // Several at once, so that they merge.
                let calls = random.usize(1..4);
                let fire = |limiter: &Limiter| {
                    join_all((0..calls).map(|_| limiter.try_acquire((), cost)).collect::<Vec<_>>())
                };
                for pair in fire(&memory).await.into_iter().zip(fire(&redis).await) {
                    assert_alike(
                        [&pair.0, &pair.1]
                            .map(|result| result.as_ref().err().and_then(Refusal::retry_after)),
                        context,
                    );
                    permits.extend(pair.0.ok().zip(pair.1.ok()).map(<[_; 2]>::from));
                }
            }
        }
        assert_eq!(
            memory.usage(()).await.unwrap().remaining(),
            redis.usage(()).await.unwrap().remaining(),
            "{context}"
        );
    }
    std::mem::forget(reserved);
}

#[tokio::test]
async fn memory_and_redis_decide_alike() {
    let server = Server::start();
    for seed in 0..6 {
        let rate = |count| Rate::new(count, Duration::from_secs(1 + seed % 2));
        for limit in limits(rate(5 + seed)) {
            compare(&server, seed, limit, 1_500_000, None).await;
        }
        for limit in [Limit::token_bucket(rate(4)), Limit::sliding_log(rate(4))] {
            compare(&server, seed, limit, 900_000, Some(Plan::rate(rate(8)))).await;
        }
        compare(&server, seed, Limit::fixed_window(Rate::per_month(7)), 3_000_000_000_000, None)
            .await;
    }
}

#[tokio::test]
async fn memory_and_redis_decide_alike_over_several_rules() {
    let server = Server::start();
    for seed in 0..40 {
        server.run::<()>("FLUSHALL");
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
        let both =
            [layer(), layer().store(store(&server, &clock))].map(|layer| layer.build().unwrap());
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
                let [memory, redis] = &join_all(usage).await[..] else { unreachable!() };
                let remaining = [memory, redis].map(|usage| usage.as_ref().unwrap().remaining());
                assert_eq!(remaining[0], remaining[1], "{context}, {name}");
            }
        }
    }
}

#[cfg(feature = "toml")]
#[tokio::test]
async fn the_traces_pass_through_the_lua() {
    let server = Server::start();
    for name in super::traces::NAMES {
        let (policy, clock) = (
            crate::PolicyReader::new().read(super::traces::path(name, "toml")).unwrap(),
            crate::ManualClock::new(),
        );
        let layer = RateLimitLayer::builder(policy)
            .clock(clock.clone())
            .store(store(&server, &clock))
            .build()
            .unwrap();
        super::traces::check(name, &layer.limiter(name).unwrap(), &clock).await;
        assert_eq!(layer.snapshot().rules[0].store_fallbacks, 0);
    }
}

#[tokio::test]
async fn a_step_back_of_the_server_s_clock_neither_locks_nor_refills() {
    let server = Server::start();
    for limit in limits(Rate::per_second(5)).into_iter().take(8) {
        server.run::<()>("FLUSHALL");
        let (ahead, behind) = (clock(), clock());
        ahead.advance(Duration::from_secs(600));
        let [before, after] =
            [&ahead, &behind].map(|clock| shared(&server, rule(limit.clone()), clock));
        while before.try_acquire((), 1).await.is_ok() {}
        let wait = before.usage(()).await.unwrap().wait().unwrap();
        assert_eq!(after.try_acquire((), 1).await.unwrap_err().retry_after(), Some(wait));
        behind.advance(wait);
        after.try_acquire((), 1).await.unwrap();
    }
}

#[tokio::test]
async fn an_empty_slow_bucket_recovers_at_the_rate_of_a_new_policy() {
    let (server, clock) = (Server::start(), clock());
    shared(&server, rule(Limit::token_bucket(Rate::per_minute(10))), &clock)
        .try_acquire((), 10)
        .await
        .unwrap();
    clock.advance(Duration::from_millis(600));
    let deployed = shared(&server, rule(Limit::token_bucket(Rate::per_second(100))), &clock);
    clock.advance(Duration::from_millis(20));
    assert_eq!(deployed.usage(()).await.unwrap().remaining(), 3);
}

#[tokio::test]
async fn a_surplus_lets_nobody_join_a_reserved_turn_over_the_burst() {
    let (server, clock) = (Server::start(), clock());
    let rule = rule(Limit::token_bucket(Rate::per_second(10))).settle(true);
    for limiter in [
        Limiter::builder(rule.clone()).clock(clock.clone()).build().unwrap(),
        shared(&server, rule, &clock),
    ] {
        let (first, _second) =
            (limiter.acquire((), 10).await.unwrap(), limiter.reserve((), 6).await.unwrap());
        first.settle(0);
        assert_eq!(
            limiter.reserve((), 10).await.unwrap().wait(),
            Some(Duration::from_millis(1200))
        );
    }
}

#[tokio::test]
async fn a_window_s_waiter_is_not_overtaken_when_another_of_its_turn_leaves() {
    let (server, clock) = (Server::start(), clock());
    let limiter = shared(&server, rule(Limit::fixed_window(Rate::per_second(10))), &clock);
    limiter.acquire((), 8).await.unwrap();
    let (first, second) =
        (limiter.reserve((), 5).await.unwrap(), limiter.reserve((), 1).await.unwrap());
    drop(first);
    assert!(limiter.try_acquire((), 1).await.is_err());
    drop(second);
    limiter.try_acquire((), 1).await.unwrap();
}

#[tokio::test]
async fn a_batch_over_many_keys_decides_as_memory_does() {
    let (server, clock, random) = (Server::start(), clock(), &mut Rng::with_seed(1));
    let rule = rule(Limit::token_bucket(Rate::per_second(3)).burst(4));
    let memory = Limiter::builder(rule.clone()).clock(clock.clone()).build().unwrap();
    let redis = shared(&server, rule, &clock);
    for round in 0..30 {
        let checks: Vec<_> =
            (0..600).map(|_| (random.u16(..400), 1 + random.u64(..9) / 8)).collect();
        // Redis is frozen while the calls are made. Otherwise a remembered refusal could answer a
        // call ahead of an earlier one that is still on its way.
        server.signal("STOP");
        let mut calls: Vec<_> =
            checks.iter().map(|(key, cost)| Box::pin(redis.try_acquire(*key, *cost))).collect();
        assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
        server.signal("CONT");
        for ((key, cost), call) in checks.into_iter().zip(calls) {
            let answers = [memory.try_acquire(key, cost).await, call.await];
            let waits = answers.map(|answer| answer.err()?.retry_after());
            assert_alike(waits, &format!("round {round}"));
        }
        // Past the time for which refusals are remembered.
        clock.advance(Duration::from_micros(random.u64(100_000..1_200_000)));
    }
}

#[tokio::test]
async fn a_remembered_refusal_ends_when_a_smaller_request_passes() {
    let (server, clock) = (Server::start(), clock());
    let limiter = shared(&server, rule(Limit::token_bucket(Rate::per_second(1)).burst(3)), &clock);
    limiter.try_acquire((), 2).await.unwrap();
    let wait = async || limiter.try_acquire((), 2).await.unwrap_err().retry_after();
    assert_eq!(wait().await, Some(Duration::from_secs(1)));
    limiter.try_acquire((), 1).await.unwrap();
    assert_eq!(wait().await, Some(Duration::from_secs(2)));
}

#[tokio::test]
async fn a_reloaded_window_counts_its_charges_under_the_new_period() {
    let (server, clock) = (Server::start(), clock());
    let sliding = [Rate::per_day(1000), Rate::per_second(10)].map(Limit::sliding_window);
    let fixed = [Rate::new(2, Duration::from_secs(3)), Rate::per_hour(2)].map(Limit::fixed_window);
    let policy = |limit: &Limit| Policy::builder().rule(rule(limit.clone())).build().unwrap();
    for ([before, after], spent, idle, passes) in [(sliding, 12, 3, true), (fixed, 2, 5, false)] {
        let layer = RateLimitLayer::builder(policy(&before)).clock(clock.clone());
        let layer = layer.store(store(&server, &clock)).build().unwrap();
        let limiter = layer.limiter("api").unwrap();
        limiter.try_acquire((), spent).await.unwrap();
        clock.advance(Duration::from_millis(1));
        layer.reload(policy(&after)).unwrap();
        clock.advance(Duration::from_secs(idle));
        assert_eq!(limiter.try_acquire((), 1).await.is_ok(), passes, "{after:?}");
    }
}
