//! The synchronous keyed token bucket against governor's.

use std::hash::{BuildHasher, Hash};
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::sync::Barrier;
use std::time::Duration;

use futures_util::FutureExt;
use governor::{Quota, RateLimiter};
use tower_sluice::{AsKey, Breaker, Gauge, Key, Limit, Limiter, Rate, Rule, Store};

use crate::measure::{compare, geometric_mean, lowest, time_each};

const CALLS: usize = 200_000;

pub fn address(number: usize) -> IpAddr {
    Ipv4Addr::from_bits((number as u32).wrapping_mul(2_654_435_761)).into()
}

pub fn token(number: usize) -> String {
    format!("sk-{:029x}", (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Each thread's keys, laid out in the order it asks, as a server has them in its requests.
struct Load<K> {
    orders: Vec<Vec<K>>,
}

impl<K: Sync> Load<K> {
    fn new(threads: usize, keys: usize, key: fn(usize) -> K) -> Self {
        let order = |thread| {
            let mut numbers: Vec<_> = (0..keys.max(CALLS)).map(|number| number % keys).collect();
            fastrand::Rng::with_seed(thread as u64).shuffle(&mut numbers);
            numbers.into_iter().map(key).collect()
        };
        Self { orders: (0..threads).map(order).collect() }
    }

    fn run(
        &self,
        threads: usize,
        round: usize,
        should_pass: bool,
        passes: &(impl Fn(&K) -> bool + Sync),
    ) -> f64 {
        let start = Barrier::new(threads);
        let work = |order: &Vec<K>| {
            let keys = &order[round * CALLS % order.len()..][..CALLS];
            start.wait();
            time_each(CALLS, || {
                assert_eq!(
                    keys.iter().filter(|key| passes(key)).count(),
                    if should_pass { CALLS } else { 0 }
                )
            })
        };
        std::thread::scope(|scope| {
            // The first is this thread, or the two sides could land on cores of different speeds.
            let others: Vec<_> =
                self.orders[1..threads].iter().map(|order| scope.spawn(|| work(order))).collect();
            let own = work(&self.orders[0]);
            others.into_iter().map(|thread| thread.join().unwrap()).fold(own, f64::max)
        })
    }
}

fn cases<K, S>(kind: &str, key: fn(usize) -> K, rounds: usize) -> Vec<f64>
where
    K: AsKey + Hash + Eq + Clone + Send + Sync,
    S: BuildHasher + Clone + Default + Send + Sync,
{
    let mut ratios = Vec::new();
    for keys in [1, 10_000, 1_000_000] {
        let load = Load::new(2, keys, key);
        // Their rounds take five times as long.
        let rounds = if keys > CALLS { rounds.div_ceil(2) } else { rounds };
        for should_pass in [true, false] {
            let (rate, quota) = match should_pass {
                true => (
                    Rate::per_second(1_000_000_000),
                    Quota::per_second(NonZeroU32::new(1_000_000_000).unwrap()),
                ),
                false => (Rate::per_hour(1), Quota::per_hour(NonZeroU32::MIN)),
            };
            let ours = Limiter::new(Limit::token_bucket(rate)).unwrap();
            let theirs = RateLimiter::dashmap_with_hasher(quota, S::default());
            let (ours, theirs) = (
                |key: &K| ours.try_acquire_sync(key, 1).is_ok(),
                |key: &K| theirs.check_key(key).is_ok(),
            );
            (0..keys).map(key).for_each(|key| assert!(ours(&key) && theirs(&key)));
            let outcome = if should_pass { "pass" } else { "refuse" };
            for threads in [1, 2] {
                let (mut our_rounds, mut their_rounds) = (0.., 0..);
                ratios.push(compare(
                    &format!("{threads} threads, {keys} {kind}, {outcome}"),
                    rounds,
                    || load.run(threads, our_rounds.next().unwrap(), should_pass, &ours),
                    || load.run(threads, their_rounds.next().unwrap(), should_pass, &theirs),
                ));
            }
        }
    }
    ratios
}

/// The geometric mean and the worst of all 24 cases.
fn grid<S: BuildHasher + Clone + Default + Send + Sync>(rounds: usize) -> (f64, f64) {
    let ratios =
        [cases::<_, S>("addresses", address, rounds), cases::<_, S>("strings", token, rounds)]
            .concat();
    (geometric_mean(&ratios), lowest(&ratios))
}

/// `RateLimiter::keyed` is a DashMap with the standard hasher.
pub fn headline(is_quick: bool) -> Vec<(&'static str, f64)> {
    let (geomean, worst) = grid::<std::hash::RandomState>(if is_quick { 9 } else { 21 });
    vec![("decision_geomean", geomean), ("decision_worst", worst)]
}

pub fn against_fast_hasher() {
    let (geomean, worst) = grid::<foldhash::fast::RandomState>(9);
    println!("against governor with foldhash: geometric mean {geomean:.2}x, worst {worst:.2}x");
}

/// Each ratio is how many of a token bucket's decisions take as long as one of the other algorithm's.
pub fn other_algorithms() {
    let (fast, plenty) = (Rate::per_second(1_000_000_000), Rate::per_second(100_000));
    let load = &Load::new(1, 10_000, address);
    let side = |limit| {
        let limiter = Limiter::new(limit).unwrap();
        move || load.run(1, 0, true, &|key| limiter.try_acquire_sync(key, 1).is_ok())
    };
    for (name, limit) in [
        ("leaky bucket", Limit::leaky_bucket(fast)),
        ("warm-up", Limit::token_bucket(fast).warm_up(Duration::from_secs(1))),
        ("fixed window", Limit::fixed_window(plenty)),
        ("sliding window", Limit::sliding_window(plenty)),
        ("sliding log", Limit::sliding_log(plenty)),
        ("concurrency, with release", Limit::concurrency(4)),
        ("breaker, with release", Limit::breaker(Breaker::new())),
        ("shed", Limit::shed(&Gauge::new("load"), 1, 2)),
    ] {
        compare(
            &format!("token bucket against {name}"),
            15,
            side(Limit::token_bucket(fast)),
            side(limit),
        );
    }
}

/// Each ratio is how many decisions of a rule with bans take as long as one of a rule that never had any.
pub fn bans() {
    let load = &Load::new(1, 10_000, address);
    let side = |bans: usize, lasts: Duration| {
        let limiter = Limiter::new(Limit::token_bucket(Rate::per_second(1_000_000_000))).unwrap();
        for number in 0..bans {
            limiter.block(address(20_000 + number), lasts).now_or_never().unwrap().unwrap();
        }
        move || load.run(1, 0, true, &|key| limiter.try_acquire_sync(key, 1).is_ok())
    };
    let hour = Duration::from_secs(3600);
    for (name, bans, lasts) in [
        ("bans that have ended", 10_000, Duration::from_micros(1)),
        ("1 ban", 1, hour),
        ("10,000 bans", 10_000, hour),
    ] {
        compare(&format!("{name} against none"), 15, side(bans, lasts), side(0, hour));
    }
    let folder = tempfile::tempdir().unwrap();
    let store =
        Store::from_url(&format!("sqlite://{}/limits.db", folder.path().display())).unwrap();
    let rule =
        Rule::new("local", Key::manual(), Limit::token_bucket(Rate::per_second(1_000_000_000)));
    let local = Limiter::builder(rule.local(true)).store(store).build().unwrap();
    let under_shared_store = || load.run(1, 0, true, &|key| local.try_acquire_sync(key, 1).is_ok());
    compare("a local rule of a shared store against none", 15, under_shared_store, side(0, hour));
}
