//! What is stored in the table. This is format 1: later releases must keep reading these bytes under these keys.

use std::time::Duration;

use fastrand::Rng;

use super::sqlite::Backend;
use super::sqlite::common::{clock, limits, rule};
use crate::database::Row;
use crate::store::database::postgres::database::{self as postgres, lock_of};
use crate::store::database::sqlite::file as sqlite;
use crate::time::{DAY, HOUR, SECOND};
use crate::{Key, Limit, Limiter, ManualClock, Plan, Rate, Rule};

/// The test clock's start in microseconds, and how a value that is written then begins.
const NOW: u64 = 1_800_000_000_000_000;
const HEAD: &str = "018080e2c4f2a29903";
/// The digests of `("alice", 7, 192.0.2.1)` and of `()`.
const ALICE: &str = "bb137fd7fcdbdc5179bd7118997a2c15";
const GLOBAL: &str = "e3b0c44298fc1c149afbf4c8996fb924";
/// The digests of `sluice:v1:api:ALGORITHM:`.
const TOKEN_BUCKET: &str = "0d797a2280495515";
const LEAKY_BUCKET: &str = "2fa3b9a8f95e0fa6";
const FIXED_WINDOW: &str = "97674d2304493a8d";
const CONCURRENCY: &str = "43a40ccb2698b5a2";

fn shared(backend: &Backend, rule: Rule, clock: &ManualClock) -> Limiter {
    Limiter::builder(rule).clock(clock.clone()).store(backend.store(clock)).build().unwrap()
}

fn get(backend: &Backend, key: &str) -> Row {
    let key = hex::decode(key).unwrap();
    let select = "SELECT value, expires_at FROM sluice_limits WHERE key = ?";
    let found = backend.connect().query_row(select, [&key], |row| row.try_into());
    let (value, expires_at) = found.unwrap();
    Row { key, value, expires_at }
}

fn put(backend: &Backend, row: &Row) {
    let replace = "REPLACE INTO sluice_limits VALUES (?, ?, ?)";
    backend.connect().execute(replace, (&row.key, &row.value, row.expires_at)).unwrap();
}

fn value(numbers: &[u64]) -> Vec<u8> {
    let mut bytes = hex::decode(HEAD).unwrap();
    for number in numbers {
        let length = (number | 1).ilog2() / 7 + 1;
        let digit = |at| (number >> (7 * at)) as u8 & 0x7f | if at + 1 < length { 0x80 } else { 0 };
        bytes.extend((0..length).map(digit));
    }
    bytes
}

/// The numbers after the head, with 77 for the random one at `holder`.
fn numbers(row: &Row, holder: Option<usize>) -> Vec<u64> {
    let rest = row.value.strip_prefix(&*hex::decode(HEAD).unwrap()).unwrap();
    let number = |digits: &[u8]| digits.iter().rfold(0, |sum, it| sum << 7 | u64::from(it & 0x7f));
    let mut numbers: Vec<_> = rest.split_inclusive(|byte| *byte < 0x80).map(number).collect();
    holder.into_iter().for_each(|index| numbers[index] = 77);
    numbers
}

#[tokio::test]
async fn golden_keys_and_values() {
    const MONTH_LEFT: u64 = 16 * DAY + 16 * HOUR;
    let (rate, alice) = (Rate::per_second(4), ("alice", 7, std::net::Ipv4Addr::new(192, 0, 2, 1)));
    let (bucket, window) = (|| Limit::token_bucket(rate), || Limit::fixed_window(rate));
    let warm_up = bucket().warm_up(Duration::from_secs(2));
    let month = Limit::fixed_window(Rate::per_month(4));
    let [half, cell] = [SECOND / 2, SECOND / 10];
    #[rustfmt::skip]
    let cases = [
        // The rule, what stands before and after the digest, the numbers, how long they matter, and what is left.
        (rule(bucket().burst(9)), [TOKEN_BUCKET, ""], &[4, SECOND, 9, 0, half][..], half, 7),
        (rule(bucket().pay_later(true)), [TOKEN_BUCKET, ""], &[4, SECOND, 4, 1, half], half, 3),
        (rule(bucket().burst(9)).shards(2), [TOKEN_BUCKET, "7300"], &[4, 2 * SECOND, 5, 0, SECOND], SECOND, 7),
        (rule(Limit::leaky_bucket(rate)), [LEAKY_BUCKET, ""], &[4, SECOND, 0, 1, half], half, 0),
        (rule(warm_up), ["5300d1771d290a10", ""], &[4, SECOND, 2 * SECOND, 1_250_000_000, half], 1_750_000_000, 0),
        (rule(window()), [FIXED_WINDOW, ""], &[4, SECOND, 0, 0, 1, SECOND, 2], SECOND, 2),
        (rule(window().aligned(true)), [FIXED_WINDOW, ""], &[4, SECOND, 1, 0, 1, SECOND, 2], SECOND, 2),
        (rule(month), [FIXED_WINDOW, ""], &[4, 31 * DAY, 2, 1, 1, MONTH_LEFT, 2], MONTH_LEFT, 2),
        (rule(Limit::sliding_window(rate)), ["d1f9a594fd57fa91", ""], &[4, SECOND, 3, 10, 1, 11 * cell, 2], 11 * cell, 2),
        (rule(Limit::sliding_log(rate)), ["4cadb14b855319ff", ""], &[4, SECOND, 4, 0, 1, SECOND, 2], SECOND, 2),
        (rule(Limit::concurrency(4)), [CONCURRENCY, ""], &[4, 1, 77, 0, 2, 10 * SECOND, 1], 10 * SECOND, 2),
    ];
    for (rule, [stem, shard], golden, matters_for, remaining) in cases {
        let (backend, clock, key) = (Backend::start(), clock(), format!("{stem}{ALICE}{shard}"));
        let limiter = shared(&backend, rule, &clock);
        let _permit = limiter.try_acquire(alice, 2).await.unwrap();
        let row = get(&backend, &key);
        assert_eq!(numbers(&row, (stem == CONCURRENCY).then_some(2)), golden, "{key}");
        assert_eq!(row.expires_at as u64, NOW + (matters_for + 10 * SECOND) / 1_000, "{key}");
        put(&backend, &Row { value: value(golden), ..row });
        assert_eq!(limiter.usage(alice).await.unwrap().remaining(), remaining, "{key}");
        assert_eq!(get(&backend, &hex::encode("format")).value, [1]);
    }
}

#[tokio::test]
async fn golden_anchor_block_and_holds() {
    /// Until midnight in Japan on 17 January 2027.
    const LEFT: u64 = 31 * HOUR;
    let (backend, clock, seconds) = (Backend::start(), clock(), Duration::from_secs);
    let rule = rule(Limit::fixed_window(Rate::per_month(2))).settle(true);
    let limiter = shared(&backend, rule.block_for([seconds(60), seconds(600)]), &clock);
    let plan = Plan::default().anchor("2026-03-17T00:00:00+09:00".parse().unwrap());
    let limiter = limiter.with_plan(plan);
    drop(limiter.try_acquire((), 1).await.unwrap());
    let _held = limiter.try_acquire((), 1).await.unwrap();
    assert!(limiter.try_acquire((), 2).await.is_err());

    let (ends, entry) = (NOW * 1_000 + LEFT, (NOW + 10_000_000) % (1 << 32));
    let golden = [
        &[2, 31 * DAY, 2, 1, 1, LEFT, 2][..],
        &[1, 2],
        &[2, DAY + 60 * SECOND, 1, DAY],
        &[4, 1, 77, entry, ends, ends + 1, 1, 10 * SECOND],
    ];
    let row = get(&backend, &format!("{FIXED_WINDOW}{GLOBAL}"));
    assert_eq!(numbers(&row, Some(15)), golden.concat());
    put(&backend, &Row { value: value(&golden.concat()), ..row });
    let usage = limiter.usage(()).await.unwrap();
    assert_eq!((usage.used(), usage.held(), usage.reset_after()), (1, 1, seconds(31 * 3600)));
}

#[tokio::test]
async fn golden_turns_and_heartbeat() {
    let (backend, clock) = (Backend::start(), clock());
    let leaky = || rule(Limit::leaky_bucket(Rate::per_second(1)));
    let instances = [(); 2].map(|()| shared(&backend, leaky(), &clock));
    instances[0].acquire((), 1).await.unwrap();
    let abandoned = instances[0].reserve((), 2).await.unwrap();
    let _last = instances[1].reserve((), 1).await.unwrap();
    drop(abandoned);
    instances[0].flush().await.unwrap();
    let golden =
        [&[1, SECOND, 0, 1, 4 * SECOND][..], &[3, 3 * SECOND, 1, 1, SECOND, 2, 0, 0, 0, 2]];
    assert_eq!(numbers(&get(&backend, &format!("{LEAKY_BUCKET}{GLOBAL}")), None), golden.concat());

    let heartbeats = numbers(&get(&backend, "c849f3f0fe65934f"), Some(2));
    assert_eq!(heartbeats[..7], [u32::MAX.into(), 2, 77, 0, 1, 8_900_000_000, 1]);
    assert_eq!(heartbeats.len(), 2 + 2 * 5);
}

#[tokio::test]
async fn golden_tenants() {
    let (backend, clock) = (Backend::start(), clock());
    let rule = Rule::new("api", Key::global(), Limit::token_bucket(Rate::per_second(100)));
    let limiter = shared(&backend, rule.fair_by(Key::manual()), &clock);
    limiter.try_acquire(("alice", 7, std::net::Ipv4Addr::new(192, 0, 2, 1)), 2).await.unwrap();
    let [own, new] = [&ALICE[16..], ""]
        .map(|tenant| get(&backend, &format!("{TOKEN_BUCKET}{GLOBAL}74{tenant}")));
    assert_eq!(numbers(&own, None), [2_f64.to_bits(), 98_f64.to_bits(), 20_000_000]);
    assert_eq!(numbers(&new, None), [2_f64.to_bits(), 0, 20_000_000]);
    assert_eq!(own.expires_at as u64, NOW + 42_000_000);
}

#[test]
fn golden_locks_and_tables() {
    let key = hex::decode(format!("{TOKEN_BUCKET}{ALICE}")).unwrap();
    assert_eq!([lock_of(b"format"), lock_of(&key)], [1015, 54]);
    let manual = include_str!("../../../../docs/stores.md");
    assert!(manual.contains(sqlite::CREATE_TABLE) && manual.contains(postgres::CREATE_TABLE));
}

#[tokio::test]
async fn a_value_from_a_newer_release_is_never_overwritten() {
    let (backend, clock) = (Backend::start(), clock());
    let limiter = shared(&backend, rule(Limit::token_bucket(Rate::per_day(5))), &clock);
    limiter.try_acquire((), 1).await.unwrap();
    let key = format!("{TOKEN_BUCKET}{GLOBAL}");
    let newer = Row { value: vec![2, 0, 0], ..get(&backend, &key) };
    put(&backend, &newer);
    let message = limiter.reset(()).await.unwrap_err().to_string();
    assert!(message.contains("format 2, from a newer release"), "{message}");
    assert_eq!(limiter.try_acquire((), 1).await.unwrap_err().reason(), crate::Reason::StoreDown);
    assert_eq!(get(&backend, &key), newer);
}

/// Their values are pinned by Redis's tests.
#[tokio::test]
async fn golden_keys_of_the_bans() {
    // The digest of `sluice:v1:{blocks}:bans`.
    const BANS: &str = "b49de90514ab1f28";
    let (backend, clock) = (Backend::start(), clock());
    let limiter = shared(&backend, rule(Limit::concurrency(1)), &clock);
    limiter.block((), Duration::from_secs(600)).await.unwrap();
    assert_eq!(get(&backend, BANS).value.len(), 513);
    assert!(hex::encode(get(&backend, &format!("{BANS}7324")).value).ends_with(GLOBAL));
}

#[tokio::test]
async fn fuzzed_values_never_break_the_store() {
    let (clock, random) = (&clock(), &mut Rng::with_seed(1));
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    let month = Limit::fixed_window(Rate::per_month(5));
    for limit in limits(Rate::per_second(5)).into_iter().chain([month]) {
        let backend = Backend::start();
        let settles = limit.checked().unwrap().has_rate();
        let limiter = shared(&backend, rule(limit.clone()).settle(settles), clock);
        let _first = limiter.reserve((), 2).await.unwrap();
        // Another instance abandons a turn that is not the newest.
        let other = shared(&backend, rule(limit.clone()), clock);
        let turns = (other.reserve((), 4).await, limiter.reserve((), 1).await);
        drop(turns.0);
        other.flush().await.unwrap();
        limiter.block((), Duration::from_millis(1)).await.unwrap();
        let select = "SELECT hex(key) FROM sluice_limits WHERE length(key) = 24";
        let key: String = backend.connect().query_row(select, [], |row| row.get(0)).unwrap();
        let sound = get(&backend, &key);
        for _ in 0..rounds {
            let mut damaged = numbers(&sound, None);
            for _ in 0..random.u8(1..4) {
                let odd =
                    [0, 1, 2, 3, 4, 1 << 32, 1 << 62, u64::MAX, random.u64(..) >> random.u8(..64)];
                let index = random.usize(..damaged.len());
                damaged[index] = random.choice(odd).unwrap();
            }
            let mut value = value(&damaged);
            value.truncate(random.usize(..value.len() * 8));
            let permit = limiter.try_acquire((), 1).await;
            put(&backend, &Row { value, ..sound.clone() });
            permit.iter().for_each(|permit| _ = permit.settle(random.u64(..3)));
            drop((permit, limiter.reserve((), 1).await));
            assert!(
                limiter.usage(()).await.is_ok() && limiter.snapshot().store.unwrap().errors == 0,
                "{limit:?} {damaged:?}"
            );
            put(&backend, &sound);
        }
    }
}
