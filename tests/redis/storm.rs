//! Several instances under several rules, through one fault after another in a seeded order.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tower_sluice::RateLimitLayer;

use crate::support::example::eventually;
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{fallbacks, layer, ms, status, store};

const INSTANCES: usize = 3;
const USERS: usize = 6;
const DEADLINE: u64 = 400;
const QUOTA: usize = 30;
const SLOTS: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Burst,
    Latency,
    AppPause,
    ShortRedisPause,
    LongRedisPause,
    CutConnections,
    /// Redis keeps its data.
    Restart,
}

struct Instance {
    runtime: Runtime,
    layer: RateLimitLayer,
}

/// What the service behind all instances has seen of one user.
#[derive(Default)]
struct Seen {
    admitted: AtomicUsize,
    running: AtomicUsize,
    most_running: AtomicUsize,
}

struct Running(Arc<Seen>);

impl Running {
    fn start(seen: &Arc<Seen>) -> Self {
        seen.admitted.fetch_add(1, SeqCst);
        seen.most_running.fetch_max(seen.running.fetch_add(1, SeqCst) + 1, SeqCst);
        Self(Arc::clone(seen))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

fn policy(mode: &str) -> String {
    [
        ("slots", format!("concurrency = {SLOTS}\nmax_wait = '1h'")),
        ("bucket", format!("rate = '{}/week'", 2 * QUOTA)),
        ("window", format!("algorithm = 'sliding-window'\nrate = '{QUOTA}/week'")),
    ]
    .map(|(name, limit)| {
        format!(
            "[[rule]]\nname = '{name}'\nkey = 'header:user'\non_store_error = '{mode}'\n{limit}\n"
        )
    })
    .concat()
}

/// One request in five is cancelled at a random moment. No other may be stuck.
fn request(
    layer: &RateLimitLayer,
    user: String,
    seen: &Arc<Seen>,
    after: Duration,
    random: &mut Rng,
) -> impl Future<Output = ()> + use<> {
    let (layer, seen, work) = (layer.clone(), Arc::clone(seen), ms(random.u64(..15)));
    let cancel_after = (random.u8(..5) == 0).then(|| ms(random.u64(..30)));
    async move {
        sleep(after).await;
        let work = move || {
            let running = Running::start(&seen);
            async move {
                sleep(work).await;
                drop(running);
            }
        };
        let answer = timeout(cancel_after.unwrap_or(ms(60_000)), status(&layer, &user, work)).await;
        assert!(answer.is_ok() || cancel_after.is_some(), "a request is stuck");
    }
}

fn cause(fault: Fault, server: &mut Server, proxy: &Proxy, instance: &Instance) {
    match fault {
        Fault::Burst => {}
        Fault::Latency => proxy.set_round_trip(ms(40)),
        Fault::AppPause => {
            drop(instance.runtime.spawn(async { std::thread::sleep(ms(2 * DEADLINE)) }))
        }
        Fault::ShortRedisPause | Fault::LongRedisPause => {
            server.signal("STOP");
            std::thread::sleep(ms(if let Fault::ShortRedisPause = fault {
                DEADLINE / 4
            } else {
                DEADLINE * 2
            }));
            server.signal("CONT");
        }
        Fault::CutConnections => proxy.cut(),
        Fault::Restart => {
            server.kill();
            std::thread::sleep(ms(100));
            server.restart();
        }
    }
}

fn storm(mode: &str, seed: u64) {
    use Fault::*;
    let random = &mut Rng::with_seed(seed);
    let mut server = Server::with("appendonly yes\nappendfsync no");
    let proxy = Proxy::to(server.port);
    // Leases outlast the test, so a slot that is not released is seen to be lost.
    let store = || {
        store(&proxy.url()).deadline(ms(DEADLINE)).instances(INSTANCES as u32).lease(ms(3_600_000))
    };
    let instances = [(); INSTANCES].map(|()| Instance {
        runtime: Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap(),
        layer: layer(&policy(mode), store()),
    });
    let all_fallbacks =
        || instances.iter().map(|instance| fallbacks(instance.layer.snapshot())).sum::<u64>();
    let mut faults =
        [Burst, Latency, AppPause, ShortRedisPause, LongRedisPause, CutConnections, Restart];
    random.shuffle(&mut faults);

    for fault in faults {
        let (context, fallbacks_before) =
            (format!("seed {seed}, {mode}, {fault:?}"), all_fallbacks());
        let users: [_; USERS] =
            std::array::from_fn(|user| (format!("{fault:?}-{user}"), Arc::<Seen>::default()));
        let spread = if let Burst = fault { 1 } else { 700 };
        let mut requests = Vec::new();
        for _ in 0..USERS * QUOTA * 3 {
            let (instance, (user, seen)) =
                (&instances[random.usize(..INSTANCES)], &users[random.usize(..USERS)]);
            let after = ms(random.u64(..spread));
            requests.push(instance.runtime.spawn(request(
                &instance.layer,
                user.clone(),
                seen,
                after,
                random,
            )));
        }
        std::thread::sleep(ms(random.u64(20..150)));
        cause(fault, &mut server, &proxy, &instances[random.usize(..INSTANCES)]);
        instances[0].runtime.block_on(futures_util::future::try_join_all(requests)).unwrap();
        proxy.set_round_trip(Duration::ZERO);

        let is_outage = matches!(fault, LongRedisPause | CutConnections | Restart);
        assert!(is_outage || all_fallbacks() == fallbacks_before, "{context}");
        // In an outage each instance may add its share of the limit.
        let bound = |limit: usize| {
            if is_outage && mode == "local" {
                limit + INSTANCES * limit.div_ceil(INSTANCES)
            } else {
                limit
            }
        };
        for (user, seen) in &users {
            let (admitted, most_running) =
                (seen.admitted.load(SeqCst), seen.most_running.load(SeqCst));
            assert!(
                admitted <= bound(QUOTA) && (is_outage || admitted == QUOTA),
                "{context}: {admitted} admitted"
            );
            assert!(most_running <= bound(SLOTS), "{context}: {most_running} at once");
            for Instance { runtime, layer } in &instances {
                let slots = layer.limiter("slots").unwrap();
                let are_free = async || {
                    slots.usage(user).await.is_ok_and(|usage| usage.remaining() == SLOTS as u64)
                };
                runtime.block_on(eventually(&format!("{context}: the slots"), are_free));
                assert_eq!(
                    layer.snapshot().rules.iter().map(|rule| rule.waiting).sum::<usize>(),
                    0
                );
            }
        }
    }
}

/// `STORM_SEEDS` asks for more than one seed.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("STORM_SEEDS").map_or(1, |seeds| seeds.parse().unwrap())
}

#[test]
fn denying_never_passes_the_limit() {
    seeds().for_each(|seed| storm("deny", 2 * seed));
}

#[test]
fn falling_back_stays_within_its_bound() {
    seeds().for_each(|seed| storm("local", 2 * seed + 1));
}
