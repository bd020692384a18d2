//! What is stored in Redis: names, bytes and lifetimes.

use std::time::Duration;

use fastrand::Rng;

use super::{clock, limits, rule, shared};
use crate::store::redis::transport::cluster::slot_of;
use crate::store::tests::redis::Server;
use crate::{Limit, Limiter, Plan, Rate, RedisStore};

#[tokio::test]
async fn a_key_written_in_place_outlives_its_recovery() {
    let server = Server::start();
    let limit = Limit::token_bucket(Rate::per_second(1)).burst(100);
    let store = RedisStore::new(&server.url()).unwrap().deadline(Duration::from_secs(10));
    let limiter = Limiter::builder(rule(limit)).store(store).build().unwrap();
    for _ in 0..60 {
        limiter.try_acquire((), 1).await.unwrap();
        let life: u64 = server.run(&format!("PTTL {}", server.keys()[0]));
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
        assert_eq!(server.keys(), [name.as_str()]);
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
        // Another instance abandons a turn that is not the newest.
        let other = shared(&server, rule(limit.clone()), &clock);
        let turns = (other.reserve((), 4).await, limiter.reserve((), 1).await);
        drop(turns.0);
        other.flush().await.unwrap();
        let name = server.keys().remove(0);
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
                damaged[3 + 8 * random.usize(..(sound.len() - 3) / 8)..][..8]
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

const NOW: f64 = 1.8e15;
/// Midnight in Japan on 17 January 2027.
const MONTH_ENDS: f64 = 1_800_111_600e6;

/// A month in which `used` of 2 is charged.
fn month(last_turn: f64, used: f64) -> Vec<u8> {
    let kept_until = MONTH_ENDS + 10e6;
    value(&[
        NOW,
        0.0,
        last_turn,
        0.0,
        2.0,
        31.0 * 86_400e6,
        -3.0,
        kept_until,
        used,
        1.0,
        MONTH_ENDS,
        used,
    ])
}

fn part(magic: &[u8], numbers: &[f64]) -> Vec<u8> {
    [magic, &value(numbers)[3..]].concat()
}

fn billed_in_japan() -> Plan {
    Plan::default().anchor("2026-03-17T00:00:00+09:00".parse().unwrap())
}

/// The trailer of format 1, with a plan's anchor and a first strike, and the list of holds after it.
#[tokio::test]
async fn golden_trailer_and_holds() {
    let (server, clock, seconds) = (Server::start(), clock(), Duration::from_secs);
    let rule = rule(Limit::fixed_window(Rate::per_month(2))).settle(true);
    let limiter = shared(&server, rule.block_for([seconds(60), seconds(600)]), &clock);
    let limiter = limiter.with_plan(billed_in_japan());
    drop(limiter.try_acquire((), 1).await.unwrap());
    let _held = limiter.try_acquire((), 1).await.unwrap();
    assert!(limiter.try_acquire((), 2).await.is_err());

    let mut stored: Vec<u8> = server.run(&format!("GET {}", server.keys()[0]));
    let holder = stored.len() - 48;
    stored[holder..][..8].copy_from_slice(&77_f64.to_le_bytes());
    let trailer = part(b"ex1", &[1.0, NOW + 60e6, 1.0, 86_400e6]);
    let holds =
        part(b"ho1", &[1.0, 77.0, NOW % 2_f64.powi(32), MONTH_ENDS, MONTH_ENDS, 1.0, NOW + 10e6]);
    assert_eq!(stored, [month(0.0, 2.0), trailer, holds].concat());
}

/// The anchor's field may hold its position, and a block may be repeated as a turn.
#[tokio::test]
async fn a_trailer_in_its_other_form_is_honoured() {
    let (server, clock) = (Server::start(), clock());
    let limiter = shared(&server, rule(Limit::fixed_window(Rate::per_month(2))), &clock);
    limiter.try_acquire((), 1).await.unwrap();
    let trailer = part(b"ex1", &[-9.0 * 3600.0 * 32.0 + 16.0, NOW + 60e6, 1.0, 86_400e6]);
    let name = server.keys().remove(0);
    let stored = [month(NOW + 60e6, 1.0), trailer].concat();
    redis::cmd("SET").arg(name).arg(stored).exec(&mut server.connect()).unwrap();

    for limiter in [limiter.with_plan(billed_in_japan()), limiter.clone()] {
        let usage = limiter.usage(()).await.unwrap();
        let (wait, reset) = (usage.wait().unwrap().as_secs(), usage.reset_after().as_secs());
        assert_eq!((usage.used(), wait, reset), (1, 60, 111_600));
    }
    assert!(limiter.reset(()).await.unwrap() && limiter.try_acquire((), 2).await.is_ok());
}

/// Weeks that turn on Thursday and years of 365 days were stored under the same numbers as today's.
#[tokio::test]
async fn an_open_window_keeps_its_count_and_its_end_wherever_that_lies() {
    let (server, clock) = (Server::start(), clock());
    for (rate, period) in [("2/week", 7.0 * 86_400e6), ("2/year", 365.0 * 86_400e6)] {
        server.run::<()>("FLUSHALL");
        let limit = Limit::fixed_window(rate.parse().unwrap()).aligned(true);
        let limiter = shared(&server, rule(limit), &clock);
        limiter.try_acquire((), 1).await.unwrap();
        let (name, ends) = (server.keys().remove(0), NOW - NOW % period + period);
        let stored = value(&[NOW, 0.0, 0.0, 0.0, 2.0, period, -2.0, 0.0, 1.0, 1.0, ends, 1.0]);
        redis::cmd("SET").arg(name).arg(stored).exec(&mut server.connect()).unwrap();
        limiter.try_acquire((), 1).await.unwrap();
        let retry_after = limiter.try_acquire((), 1).await.unwrap_err().retry_after();
        assert_eq!(retry_after, Some(Duration::from_micros((ends - NOW) as u64)), "{rate}");
    }
}

/// The list of abandoned turns follows the trailer, and the heartbeat is a slot's lease.
#[tokio::test]
async fn golden_abandoned_turns_and_heartbeat() {
    let (server, clock) = (Server::start(), clock());
    let instances =
        [(); 2].map(|()| shared(&server, rule(Limit::leaky_bucket(Rate::per_second(1))), &clock));
    instances[0].acquire((), 1).await.unwrap();
    let turns =
        (instances[0].reserve((), 2).await.unwrap(), instances[1].reserve((), 1).await.unwrap());
    drop(turns.0);
    instances[0].flush().await.unwrap();
    let stored: Vec<u8> = server.run(&format!("GET {}", server.keys()[0]));
    let abandoned = part(b"ab1", &[1.0, NOW + 1e6, 2.0, 0.0, 0.0, 0.0, 2.0]);
    assert_eq!(stored[83..], [part(b"ex1", &[0.0; 4]), abandoned].concat());

    let stored: Vec<u8> = server.run("GET sluice:v1:instances");
    assert_eq!((&stored[75..83], stored.len()), (&2_f64.to_le_bytes()[..], 83 + 2 * 32));
    assert_eq!(stored[91..115], value(&[1.0, NOW + 8.9e6, 1.0])[3..]);
}

/// The digest of the key `()`, which is 36 modulo 64.
const GLOBAL: u128 = 0xe3b0c44298fc1c149afbf4c8996fb924;
const PAGE: &str = "sluice:v1:{blocks}:bans:24";

/// The page for one ban of the key `()`, with the serial 77. It `ends` so many seconds from the test clock's start.
fn page(ends: u64, length: u64) -> Vec<u8> {
    let [ends, length] =
        [1_800_000_000 + ends, length].map(|seconds| (seconds * 1_000_000_000).to_be_bytes());
    let ban = [
        &b"\0\0\0\x03api\0\0\0\x05(all)"[..],
        &77_u64.to_be_bytes(),
        &ends,
        &length,
        &[0, 1],
        &GLOBAL.to_be_bytes(),
    ];
    [&[1][..], &ends, &[0; 9], &ban.concat()].concat()
}

#[tokio::test]
async fn golden_bans_and_labels() {
    let (server, clock) = (Server::start(), clock());
    let rule = rule(Limit::fixed_window(Rate::per_minute(1))).block_for([Duration::from_secs(90)]);
    let limiter = shared(&server, rule, &clock);
    assert!(limiter.try_acquire((), 1).await.is_ok() && limiter.try_acquire((), 1).await.is_err());
    limiter.block((), Duration::from_secs(600)).await.unwrap();
    // This round of the task follows the one that writes the label.
    limiter.blocked().await.unwrap();
    let get = |name: &str| server.run::<Vec<u8>>(&format!("GET {name}"));
    let mut stored = get(PAGE);
    let serial: Vec<_> = stored.splice(34..42, 77_u64.to_be_bytes()).collect();
    assert_eq!(stored, page(600, 600));
    assert!(limiter.unblock(()).await.unwrap());
    assert_eq!(get(PAGE), [&stored[..9], &1_u64.to_be_bytes(), &[1], &serial].concat());
    assert_eq!(get(&format!("sluice:v1:{{blocks}}:labels:api:{GLOBAL:x}")), b"\x01(all)");
    let head = get("sluice:v1:{blocks}:bans");
    let set = head[1..].chunks(8).enumerate().filter(|(_, number)| *number != [0; 8]);
    assert_eq!(
        (head[0], head.len(), Vec::from_iter(set.map(|(index, _)| index))),
        (1, 513, vec![36])
    );
}

#[tokio::test]
async fn a_stored_ban_is_read_and_no_step_back_of_the_date_or_damage_makes_it_longer() {
    let (server, clock) = (Server::start(), clock());
    let set = |name: &str, value: &[u8]| {
        redis::cmd("SET").arg(name).arg(value).exec(&mut server.connect())
    };
    let wait = async || {
        set("sluice:v1:{blocks}:bans", &[1; 513]).unwrap();
        let limiter = shared(&server, rule(Limit::fixed_window(Rate::per_minute(1))), &clock);
        limiter.usage(()).await.unwrap().wait().unwrap().as_secs()
    };
    for (value, expected) in [(page(100, 600), 100), (page(7800, 600), 600), (page(0, 600), 0)] {
        set(PAGE, &value).unwrap();
        assert_eq!(wait().await, expected);
    }
    for length in 0..page(100, 600).len() {
        set(PAGE, &page(100, 600)[..length]).unwrap();
        assert_eq!(wait().await, 0);
    }
}
