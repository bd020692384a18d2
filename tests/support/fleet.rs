//! A fleet under the default `on_store_error`, through one fault after another in a seeded order. After each
//! recovery, the store must have counted what the service has seen. The module that includes this one
//! gives it a `Server` and the `Link` to that.
#![expect(clippy::disallowed_methods, reason = "a server runs in real time")]

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::try_join_all;
use http::{Request, Response};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Policy, PolicyReader, RateLimitLayer, StoreSnapshot};

use super::{Link, Server, eventually};

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

const DEADLINE: u64 = 200;
const LEASE: u64 = 3000;
const SLOTS: u64 = 6;
const QUOTA: u64 = 60;

/// Each has a route and a user of its own. `slots` and `total` cover every request.
const QUOTAS: [(&str, &str); 5] = [
    ("window", "algorithm = 'fixed-window'\nrate = '60/h'"),
    ("log", "algorithm = 'sliding-log'\nrate = '60/h'"),
    ("held", "algorithm = 'sliding-window'\nrate = '60/h'\ncount_statuses = [200]"),
    ("long-bucket", "rate = '60/week'\nshards = 2"),
    ("long-window", "algorithm = 'fixed-window'\nrate = '60/week'\ncount_statuses = [200]"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Cut,
    /// Only one instance loses the store.
    OneIsCut,
    /// One instance's calls arrive, and their replies do not.
    OneWayPartition,
    Stall,
    /// The server answers, and refuses writes.
    Full,
    /// The server is killed, and keeps its data.
    Restart,
    Reloads,
    CutWithReloads,
    Join,
    /// An instance dies while it holds a slot.
    Death,
}

struct Instance {
    layer: RateLimitLayer,
    link: Link,
}

/// What the service behind all instances has seen of one user.
#[derive(Default)]
struct Seen {
    admitted: AtomicU64,
    /// Admitted, and answered with a status that `count_statuses` refunds.
    refunded: AtomicU64,
    running: AtomicU64,
    most_running: AtomicU64,
}

struct Running(Arc<Seen>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

/// Each `version` has other numbers, none of which the traffic reaches.
fn policy(version: u64) -> Policy {
    let rule = |name: &str, rest: &str| {
        format!("[[rule]]\nname = '{name}'\nkey = 'header:user'\n{rest}\n")
    };
    let plans =
        if version % 2 == 1 { "plans.pro = { concurrency = 9 }\nplan = 'header:plan'" } else { "" };
    let mut text = rule("slots", &format!("concurrency = {SLOTS}\nmax_wait = '1h'\n{plans}"));
    text += &rule("total", &format!("algorithm = 'fixed-window'\nrate = '{}/h'", 10_000 + version));
    text.extend(QUOTAS.map(|(name, limit)| rule(name, &format!("route = '/{name}'\n{limit}"))));
    PolicyReader::new().parse(&text).unwrap()
}

impl Instance {
    fn start(server: &Server) -> Self {
        let (store, link) = server.instance();
        let store = store.deadline(ms(DEADLINE)).lease(ms(LEASE));
        Self { layer: RateLimitLayer::builder(policy(0)).store(store).build().unwrap(), link }
    }

    fn store(&self) -> StoreSnapshot {
        self.layer.snapshot().store.unwrap()
    }

    async fn used(&self, rule: &str, user: &str) -> Option<u64> {
        let usage = self.layer.limiter(rule).unwrap().usage(user).await.ok()?;
        Some(usage.used() + usage.held())
    }

    /// Of the requests that would be charged, one in five is cancelled at a random moment.
    fn request(
        &self,
        route: &str,
        user: &str,
        seen: &Arc<Seen>,
        random: &mut Rng,
    ) -> impl Future<Output = ()> + use<> {
        let (after, work, is_refunded) =
            (ms(random.u64(..1200)), ms(random.u64(..10)), random.u8(..5) == 0);
        let cancel_after = (!is_refunded && random.u8(..5) == 0).then(|| ms(random.u64(..20)));
        let seen = Arc::clone(seen);
        let service = self.layer.layer(service_fn(move |_| {
            seen.admitted.fetch_add(1, SeqCst);
            seen.refunded.fetch_add(is_refunded.into(), SeqCst);
            seen.most_running.fetch_max(seen.running.fetch_add(1, SeqCst) + 1, SeqCst);
            let running = Running(Arc::clone(&seen));
            async move {
                sleep(work).await;
                drop(running);
                let response = Response::builder().status(if is_refunded { 404 } else { 200 });
                Ok::<_, Infallible>(response.body(String::new()).unwrap())
            }
        }));
        let request = Request::get(format!("/{route}")).header("user", user).body(()).unwrap();
        async move {
            sleep(after).await;
            let answer =
                timeout(cancel_after.unwrap_or(ms(60_000)), service.oneshot(request)).await;
            assert!(answer.is_ok() || cancel_after.is_some(), "a request is stuck");
        }
    }
}

struct World {
    server: Server,
    instances: Vec<Instance>,
    random: Rng,
    version: u64,
}

impl World {
    async fn has_counted_itself(&self) {
        let count = self.instances.len() as u64;
        let is_right = async || self.instances.iter().all(|it| it.store().instances == count);
        eventually("the instances to count themselves", is_right).await;
    }

    async fn reload_for_a_while(&mut self) {
        for _ in 0..30 {
            self.version += 1;
            let instance = &self.instances[self.random.usize(..self.instances.len())];
            instance.layer.reload(policy(self.version)).unwrap();
            sleep(ms(15)).await;
        }
    }

    async fn cause(&mut self, fault: Fault) {
        let (lasts, one) =
            (ms(self.random.u64(450..700)), self.random.usize(..self.instances.len()));
        match fault {
            Fault::None | Fault::Death => {}
            Fault::Cut | Fault::CutWithReloads | Fault::OneIsCut => {
                let cut =
                    if fault == Fault::OneIsCut { one..one + 1 } else { 0..self.instances.len() };
                self.instances[cut].iter().for_each(|it| it.link.set_down(true));
                if fault == Fault::CutWithReloads {
                    self.reload_for_a_while().await
                } else {
                    sleep(lasts).await
                }
                self.instances.iter().for_each(|it| it.link.set_down(false));
            }
            Fault::OneWayPartition => {
                self.instances[one].link.lose_replies();
                sleep(lasts).await;
                self.instances[one].link.cut();
            }
            Fault::Stall => {
                self.server.set_stalled(true);
                sleep(lasts).await;
                self.server.set_stalled(false);
            }
            Fault::Full => {
                block_in_place(|| self.server.set_full(true));
                sleep(lasts).await;
                block_in_place(|| self.server.set_full(false));
            }
            Fault::Restart => {
                block_in_place(|| self.server.set_down(true));
                sleep(lasts).await;
                block_in_place(|| self.server.set_down(false));
            }
            Fault::Reloads => self.reload_for_a_while().await,
            Fault::Join => self.instances.push(Instance::start(&self.server)),
        }
    }

    async fn round(&mut self, fault: Fault, context: &str) {
        let total_of = |world: &Self, read: fn(&RateLimitLayer) -> u64| {
            world.instances.iter().map(|it| read(&it.layer)).sum::<u64>()
        };
        let given_up = |layer: &RateLimitLayer| layer.snapshot().store.unwrap().given_up;
        let fallbacks = |layer: &RateLimitLayer| {
            layer.snapshot().rules.iter().map(|rule| rule.store_fallbacks).sum()
        };
        let users =
            QUOTAS.map(|(rule, _)| (rule, format!("{context} {rule}"), Arc::<Seen>::default()));
        if fault == Fault::Death {
            let dying = self.instances.swap_remove(self.random.usize(..self.instances.len()));
            let slots = dying.layer.limiter("slots").unwrap();
            std::mem::forget(slots.acquire(&users[0].1, 1).await.unwrap());
            // Its layer lives on with the permit, and never reaches the store again.
            dying.link.set_down(true);
            std::mem::forget(dying);
        }
        let before = (total_of(self, given_up), total_of(self, fallbacks));
        let instances = self.instances.len() as u64 + u64::from(fault == Fault::Death);
        let mut requests = Vec::new();
        for (rule, user, seen) in users.iter().cycle().take(users.len() * 130) {
            let instance = &self.instances[self.random.usize(..self.instances.len())];
            requests.push(tokio::spawn(instance.request(rule, user, seen, &mut self.random)));
        }
        sleep(ms(self.random.u64(100..400))).await;
        self.cause(fault).await;
        try_join_all(requests).await.unwrap();

        self.has_counted_itself().await;
        for instance in self.instances.iter().chain(&self.instances) {
            for (_, user, _) in &users {
                let has_recovered = async || {
                    instance.used("slots", user).await == Some(0) && instance.store().owed == 0
                };
                eventually(&format!("{user}: the slots, and what is owed"), has_recovered).await;
            }
        }
        let given_up = total_of(self, given_up) - before.0;
        let had_outage = total_of(self, fallbacks) > before.1;
        let is_healthy = matches!(fault, Fault::None | Fault::Reloads | Fault::Join | Fault::Death);
        let loses_calls = !is_healthy && !matches!(fault, Fault::Stall | Fault::Full);
        assert!(loses_calls || given_up == 0, "{context}: {given_up} given up");
        assert!(had_outage || is_healthy, "{context}: no outage");
        let mut differences = [0; 2];
        for (rule, user, seen) in &users {
            let [admitted, refunded, most_running] =
                [&seen.admitted, &seen.refunded, &seen.most_running].map(|it| it.load(SeqCst));
            let is_held =
                QUOTAS.iter().any(|(name, limit)| name == rule && limit.contains("statuses"));
            let charged = admitted - if is_held { refunded } else { 0 };
            for (index, (rule, expected)) in
                [(*rule, charged), ("total", admitted)].into_iter().enumerate()
            {
                let used = self.instances[0].used(rule, user).await.unwrap();
                differences[index] += used.abs_diff(expected);
                let context =
                    format!("{user}: {rule} has {used} of {expected}, with {given_up} given up");
                assert!(differences[index] <= given_up, "{context}");
            }
            // The bounds of docs/stores.md. What was given up may have passed without being counted.
            let shares = |limit: u64| instances * limit.div_ceil(instances);
            let more =
                if rule.starts_with("long") { (QUOTA / 10).max(instances) } else { shares(QUOTA) };
            let bound = |limit: u64, more: u64| if had_outage { limit + more } else { limit };
            assert!(charged <= bound(QUOTA, more + given_up), "{user}: {charged} passed");
            assert!(most_running <= bound(SLOTS, shares(SLOTS)), "{user}: {most_running} at once");
        }
    }

    /// The batches in a second, for each instance, while each holds or awaits a slot and does no more.
    async fn idle_load(&self) -> f64 {
        let reserve =
            |instance: &Instance| instance.layer.limiter("slots").unwrap().reserve("idle", SLOTS);
        let _turns = try_join_all(self.instances.iter().map(reserve)).await.unwrap();
        let (before, started) = (self.server.batches(), Instant::now());
        sleep(ms(1000)).await;
        let runs = self.server.batches() - before;
        runs as f64 / started.elapsed().as_secs_f64() / self.instances.len() as f64
    }
}

/// `SIMULATION_SEEDS` asks for more than one seed.
#[tokio::test(flavor = "multi_thread")]
async fn the_store_counts_what_was_admitted_after_every_recovery() {
    use Fault::*;
    for seed in 0..std::env::var("SIMULATION_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()) {
        let server = Server::start();
        let instances = (0..3).map(|_| Instance::start(&server)).collect();
        let mut world = World { server, instances, random: Rng::with_seed(seed), version: 0 };
        world.has_counted_itself().await;
        let mut faults = [
            None,
            Cut,
            OneIsCut,
            OneWayPartition,
            Stall,
            Full,
            Restart,
            Reloads,
            CutWithReloads,
            Join,
            Death,
        ];
        world.random.shuffle(&mut faults);
        for fault in faults {
            world.round(fault, &format!("seed {seed}, {fault:?}")).await;
        }
        // A poll every 20 ms, and the heartbeat.
        let load = world.idle_load().await;
        assert!((1.0..55.0).contains(&load), "seed {seed}: {load} batches a second");
    }
}
