//! What is stored in Redis: names, bytes and lifetimes.

use std::time::Duration;

use fastrand::Rng;

use super::server::Server;
use super::{clock, limits, rule, shared};
use crate::store::redis::transport::cluster::slot_of;
use crate::{Limit, Limiter, Rate, RedisStore};

#[tokio::test]
async fn a_key_written_in_place_outlives_its_recovery() {
    let server = Server::start();
    let limit = Limit::token_bucket(Rate::per_second(1)).burst(100);
    let store = RedisStore::new(&server.url()).unwrap().deadline(Duration::from_secs(10));
    let limiter = Limiter::builder(rule(limit)).store(store).build().unwrap();
    for _ in 0..60 {
        limiter.try_acquire((), 1).await.unwrap();
        let life: u64 = server.run(&format!("PTTL {}", server.run::<Vec<String>>("KEYS *")[0]));
        let whole_tokens_missing = 99 - limiter.usage(()).await.unwrap().remaining().min(99);
        assert!((whole_tokens_missing * 1000..72_000).contains(&life), "{life}");
    }
    assert!(server.run::<String>("INFO commandstats").contains("cmdstat_setrange"));
}

fn value(numbers: &[f64]) -> Vec<u8> {
    b"sl1".iter().copied().chain(numbers.iter().flat_map(|number| number.to_le_bytes())).collect()
}

/// Format 1. Later releases must keep reading these bytes under these names.
#[tokio::test]
async fn golden_keys_and_values() {
    const NOW: f64 = 1.8e15;
    const DIGEST: &str = "bb137fd7fcdbdc5179bd7118997a2c15";
    let (server, clock, rate) = (Server::start(), clock(), Rate::per_second(4));
    let key = ("alice", 7, std::net::Ipv4Addr::new(192, 0, 2, 1));
    for (rule, name, state, remaining) in [
        (
            rule(Limit::token_bucket(rate).burst(9)),
            "token-bucket:{}",
            &[4.0, 1e6, 9.0, NOW + 1e6, NOW, 2.0][..],
            7,
        ),
        (
            rule(Limit::token_bucket(rate).burst(9)).shards(2),
            "token-bucket:{}:00",
            &[4.0, 2e6, 5.0, NOW + 2e6, NOW, 2.0],
            7,
        ),
        (rule(Limit::leaky_bucket(rate)), "leaky-bucket:{}", &[4.0, 1e6, 0.0, 0.0, NOW, 2.0], 0),
        (
            rule(Limit::token_bucket(rate).warm_up(Duration::from_secs(2))),
            "warm-up:{}",
            &[4.0, 1e6, 2e6, 0.0, 1.25e6, 5e5],
            0,
        ),
        (
            rule(Limit::fixed_window(rate)),
            "fixed-window:{}",
            &[4.0, 1e6, -1.0, 0.0, 2.0, 1.0, NOW + 1e6, 2.0],
            2,
        ),
        (
            rule(Limit::fixed_window(rate).aligned(true)),
            "fixed-window:{}",
            &[4.0, 1e6, -2.0, 0.0, 2.0, 1.0, NOW + 1e6, 2.0],
            2,
        ),
        (
            rule(Limit::fixed_window(Rate::per_month(4))),
            "fixed-window:{}",
            &[4.0, 2.6784e12, -3.0, 0.0, 2.0, 1.0, 1.801_44e15, 2.0],
            2,
        ),
        (
            rule(Limit::sliding_window(rate)),
            "sliding-window:{}",
            &[4.0, 1e6, 10.0, 0.0, 2.0, 1.0, NOW + 1.1e6, 2.0],
            2,
        ),
        (
            rule(Limit::sliding_log(rate)),
            "sliding-log:{}",
            &[4.0, 1e6, 0.0, 0.0, 2.0, 1.0, NOW + 1e6, 2.0],
            2,
        ),
        (
            rule(Limit::concurrency(4)),
            "concurrency:{}",
            &[4.0, 1e7, 0.0, 0.0, 0.0, 1.0, 77.0, 2.0, NOW + 1e7, 1.0],
            2,
        ),
    ] {
        server.run::<()>("FLUSHALL");
        let (name, golden) = (
            format!("sluice:v1:api:{}", name.replace("{}", DIGEST)),
            value(&[&[NOW, 0.0, 0.0, 0.0], state].concat()),
        );
        let limiter = shared(&server, rule, &clock);
        std::mem::forget(limiter.try_acquire(key, 2).await.unwrap());
        assert_eq!(server.run::<Vec<String>>("KEYS *"), [name.as_str()]);
        let mut written: Vec<u8> = server.run(&format!("GET {name}"));
        if name.contains("concurrency") {
            written[83..91].copy_from_slice(&77_f64.to_le_bytes());
        }
        // A writer is free to leave `kept_until` at 0, or to promise any time until the key's expiry.
        let kept_until = f64::from_le_bytes(written[59..67].try_into().unwrap());
        let life: f64 = server.run(&format!("PTTL {name}"));
        assert!((NOW..NOW + life * 1e3).contains(&kept_until), "{name}");
        written[59..67].copy_from_slice(&golden[59..67]);
        assert_eq!(written, golden, "{name}");
        redis::cmd("SET")
            .arg(&name)
            .arg([&golden[..], b"a later release's field"].concat())
            .exec(&mut server.connect())
            .unwrap();
        assert_eq!(limiter.usage(key).await.unwrap().remaining(), remaining, "{name}");
    }
}

#[test]
fn a_key_s_shards_lie_in_different_slots() {
    // CRC is linear, so what holds for one digest holds for all.
    let slot = |shard: u8| {
        slot_of(format!("sluice:v1:api:token-bucket:{:032x}:{shard:02x}", 0).as_bytes())
    };
    assert_eq!((0..64).map(slot).collect::<std::collections::BTreeSet<_>>().len(), 64);
}

#[tokio::test]
async fn fuzzed_values_never_break_the_script() {
    let (server, clock, random) = (Server::start(), clock(), &mut Rng::with_seed(1));
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    let mut connection = server.connect();
    for limit in limits(Rate::per_second(5)) {
        server.run::<()>("FLUSHALL");
        let limiter = shared(
            &server,
            rule(limit.clone()).settle(limit.checked().unwrap().has_rate()),
            &clock,
        );
        let _first = limiter.reserve((), 2).await.unwrap();
        clock.advance(Duration::from_millis(300));
        let _second = limiter.reserve((), 1).await.unwrap();
        let name = server.run::<Vec<String>>("KEYS *").remove(0);
        let sound: Vec<u8> = server.run(&format!("GET {name}"));
        for _ in 0..rounds {
            let mut damaged = sound.clone();
            for _ in 0..random.u8(1..4) {
                let odd = [
                    0.0,
                    -1.0,
                    -3.0,
                    0.5,
                    1e-300,
                    3.0,
                    1e15,
                    1e29,
                    -1e300,
                    f64::NAN,
                    f64::INFINITY,
                    f64::from_bits(random.u64(..)),
                ];
                damaged[3 + 8 * random.usize(..sound.len() / 8)..][..8]
                    .copy_from_slice(&random.choice(odd).unwrap().to_le_bytes());
            }
            damaged.truncate(random.usize(..sound.len() * 8));
            let permit = limiter.try_acquire((), 1).await;
            redis::cmd("SET").arg(&name).arg(&damaged).exec(&mut connection).unwrap();
            permit.iter().for_each(|permit| _ = permit.settle(random.u64(..3)));
            drop((permit, limiter.reserve((), 1).await));
            assert!(
                limiter.usage(()).await.is_ok() && limiter.snapshot().store.unwrap().errors == 0,
                "{limit:?} {damaged:?}"
            );
            redis::cmd("DEL").arg(&name).exec(&mut connection).unwrap();
        }
    }
}

/// The trailer of format 1, with an anchor on the 17th at midnight in Japan, and a first strike.
#[tokio::test]
async fn golden_trailer() {
    const NOW: f64 = 1.8e15;
    const MONTH_ENDS: f64 = 1_800_111_600e6;
    let (server, clock, seconds) = (Server::start(), clock(), Duration::from_secs);
    let month = Limit::fixed_window(Rate::per_month(1))
        .anchor("2026-03-17T00:00:00+09:00".parse().unwrap());
    let limiter = shared(&server, rule(month).block_for([seconds(60), seconds(600)]), &clock);
    assert!(limiter.try_acquire((), 1).await.is_ok() && limiter.try_acquire((), 1).await.is_err());

    let stored: Vec<u8> = server.run(&format!("GET {}", server.run::<Vec<String>>("KEYS *")[0]));
    let head = value(&[
        NOW,
        0.0,
        0.0,
        0.0,
        1.0,
        31.0 * 86_400e6,
        -3.0,
        MONTH_ENDS + 10e6,
        1.0,
        1.0,
        MONTH_ENDS,
        1.0,
    ]);
    let trailer = value(&[-9.0 * 3600.0 * 32.0 + 16.0, NOW + 60e6, 1.0, 86_400e6]);
    assert_eq!(stored, [&head[..], b"ex1", &trailer[3..]].concat());
}
