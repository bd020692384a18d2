//! Faults under load. In each, every call ends, the outage mode applies, and the shared limit returns unaided.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Builder;
use tokio::task::{JoinSet, block_in_place, unconstrained};
use tower_sluice::{Limit, OnStoreError, Rate, Reason, RedisStore};

use crate::deployments::{Cluster, Watched, id};
use crate::support::example::{Example, eventually, send};
use crate::support::ports::free_port;
use crate::support::redis::Server;
use crate::{daily, limiter, passing, rule, store};

const DEADLINE: Duration = Duration::from_millis(250);

/// Eight callers over 64 keys, under a limit that they never reach.
struct Load {
    url: String,
    callers: JoinSet<()>,
    passed: Arc<AtomicU64>,
    denied: Arc<AtomicU64>,
}

impl Load {
    async fn start(url: &str) -> Self {
        let limiter = limiter(
            rule(Limit::token_bucket(Rate::per_second(1)).burst(1 << 40)),
            RedisStore::new(url).unwrap().deadline(DEADLINE),
        );
        let mut load = Self {
            url: url.to_owned(),
            callers: JoinSet::new(),
            passed: Arc::default(),
            denied: Arc::default(),
        };
        for caller in 0..8 {
            let (limiter, passed, denied) =
                (limiter.clone(), Arc::clone(&load.passed), Arc::clone(&load.denied));
            load.callers.spawn(async move {
                for key in (0..8).cycle().take(50_000) {
                    // Far above the deadline, so that only a call which ignores it fails on a busy machine.
                    match tokio::time::timeout(4 * DEADLINE, limiter.try_acquire((caller, key), 1))
                        .await
                        .expect("a call outlasted its deadline")
                    {
                        Ok(_) => passed.fetch_add(1, Relaxed),
                        Err(refusal) if refusal.reason() == Reason::StoreDown => {
                            denied.fetch_add(1, Relaxed)
                        }
                        Err(refusal) => panic!("an outage was taken for: {refusal}"),
                    };
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            });
        }
        load.recovers().await;
        load
    }

    async fn sees(counter: &AtomicU64, more: u64) {
        let before = counter.load(Relaxed);
        eventually("more calls", async || counter.load(Relaxed) >= before + more).await;
    }

    async fn is_denied(&self) {
        Self::sees(&self.denied, 100).await;
    }

    async fn recovers(&mut self) {
        let is_healthy = async || {
            let denied = self.denied.load(Relaxed);
            Self::sees(&self.passed, 200).await;
            self.denied.load(Relaxed) == denied
        };
        eventually("a stretch with no denial", is_healthy).await;
        assert!(self.callers.try_join_next().is_none());
        let key = format!("{:?}", self.passed);
        let [first, second] = [(); 2].map(|()| limiter(rule(daily(5)), store(&self.url)));
        eventually("fresh instances to connect", async || {
            first.usage(&key).await.is_ok() && second.usage(&key).await.is_ok()
        })
        .await;
        assert_eq!((passing(&first, &key, 3).await, passing(&second, &key, 9).await), (3, 2));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_frozen_full_and_flushed() {
    let mut server = Server::start();
    let mut load = Load::start(&server.url()).await;

    server.kill();
    load.is_denied().await;
    block_in_place(|| server.restart());
    load.recovers().await;

    server.signal("STOP");
    load.is_denied().await;
    server.signal("CONT");
    load.recovers().await;

    for [fault, cure] in [
        ["CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"],
        [&format!("REPLICAOF 127.0.0.1 {}", free_port()), "REPLICAOF NO ONE"],
    ] {
        server.run::<()>(fault);
        load.is_denied().await;
        server.run::<()>(cure);
        load.recovers().await;
    }

    let patient = limiter(rule(daily(9)), store(&server.url()));
    passing(&patient, "a", 4).await;
    server.run::<()>("SCRIPT FLUSH");
    assert_eq!(passing(&patient, "a", 9).await, 5);
    load.recovers().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn busy_with_another_script_and_unable_to_save() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::with(&format!("lua-time-limit 10\ndir {}", folder.path().display()));
    let mut load = Load::start(&server.url()).await;

    let mut connection = server.connect();
    let endless = redis::cmd("EVAL").arg("while true do end").arg(0).get_packed_command();
    connection.send_packed_command(&endless).unwrap();
    load.is_denied().await;
    server.run::<()>("SCRIPT KILL");
    load.recovers().await;

    // A folder where the dump belongs makes saving fail, and Redis answers writes with MISCONF.
    std::fs::create_dir(folder.path().join("dump.rdb")).unwrap();
    redis::cmd("CONFIG").arg(&["SET", "save", "3600 1"]).exec(&mut server.connect()).unwrap();
    server.run::<()>("BGSAVE");
    load.is_denied().await;
    server.run::<()>("CONFIG SET stop-writes-on-bgsave-error no");
    load.recovers().await;
}

#[tokio::test]
async fn calls_do_not_pile_up_without_bound_while_redis_hangs() {
    let server = Server::start();
    let limiter = limiter(rule(daily(1)), store(&server.url()).deadline(Duration::from_secs(600)));
    limiter.usage(()).await.unwrap();
    server.signal("STOP");
    let calls: Vec<_> = (0..70_000).map(|key| Box::pin(limiter.try_acquire(key, 1))).collect();
    let mut waiting = Vec::new();
    for mut call in calls {
        match unconstrained(&mut call).now_or_never() {
            Some(answer) => assert_eq!(answer.unwrap_err().reason(), Reason::StoreDown),
            None => waiting.push(call),
        }
    }
    // The queue holds 65,536, and up to 2,304 more have been sent.
    assert!((65_536..=67_840).contains(&waiting.len()), "{}", waiting.len());
    let store = limiter.snapshot().store.unwrap();
    assert_eq!(store.overloaded, 70_000 - waiting.len() as u64);
    assert!(store.backlog > 60_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_failover() {
    let Watched { master, replica, sentinel } = block_in_place(Watched::start);
    let mut load = Load::start(&format!(
        "redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main",
        free_port(),
        sentinel.port
    ))
    .await;
    // Frozen, so that no closed connection tells us to look again.
    master.signal("STOP");
    load.is_denied().await;
    load.recovers().await;
    assert!(replica.run::<String>("INFO replication").contains("role:master"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_master_is_lost() {
    let mut cluster = block_in_place(Cluster::start);
    block_in_place(|| cluster.add_replica_of(0));
    let mut load = Load::start(&cluster.url()).await;
    cluster.0[0].kill();
    load.is_denied().await;
    let denied = load.denied.load(Relaxed);
    Load::sees(&load.passed, 50).await;
    assert!(
        load.denied.load(Relaxed) > denied,
        "the other nodes' keys were to pass during the outage"
    );
    load.recovers().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_moves() {
    let cluster = block_in_place(Cluster::start);
    let limiter = limiter(rule(daily(10)), store(&cluster.url()));
    assert_eq!(passing(&limiter, "a", 2).await, 2);
    let (index, key) = cluster
        .0
        .iter()
        .enumerate()
        .find_map(|(index, node)| Some((index, node.keys().pop()?)))
        .unwrap();
    let (from, to) = (&cluster.0[index], &cluster.0[(index + 1) % 3]);
    let mut load = Load::start(&cluster.url()).await;

    let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {key}"));
    to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    assert_eq!(passing(&limiter, "a", 2).await, 2);
    for key in from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100")) {
        from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
    }
    to.run::<()>("SCRIPT FLUSH");
    assert_eq!(passing(&limiter, "a", 2).await, 2);
    [to, from].iter().for_each(|node| node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to))));
    assert_eq!(
        (passing(&limiter, "a", 9).await, limiter.snapshot().rules[0].store_fallbacks),
        (4, 0)
    );
    load.recovers().await;
}

#[tokio::test]
async fn each_outage_mode_applies_from_the_start_until_redis_comes() {
    let mut server = Server::start();
    server.kill();
    let instance =
        |limit, mode| limiter(rule(limit).on_store_error(mode), store(&server.url()).instances(6));
    let logins = Limit::sliding_log(Rate::new(5, Duration::from_secs(900)));
    let local = instance(logins.clone(), OnStoreError::Local);
    assert_eq!(passing(&local, "a", 9).await, 1);
    assert_eq!(passing(&instance(Limit::concurrency(4), OnStoreError::Local), "a", 9).await, 1);
    assert_eq!(passing(&instance(logins.clone(), OnStoreError::Allow), "a", 9).await, 9);
    assert_eq!(passing(&instance(logins, OnStoreError::Deny), "a", 9).await, 0);
    let large = instance(Limit::token_bucket(Rate::per_hour(60)), OnStoreError::Local);
    large.try_acquire("a", 50).await.unwrap();
    assert!(
        large.try_acquire("a", 1).await.unwrap_err().retry_after().unwrap()
            > Duration::from_secs(4 * 3600)
    );

    server.restart();
    eventually("Redis to be used", async || local.usage("a").await.is_ok()).await;
    assert_eq!(passing(&local, "b", 9).await, 5);
}

#[tokio::test]
async fn a_connection_closed_while_idle_is_no_outage() {
    let server = Server::start();
    let limiter = limiter(rule(daily(5)), store(&server.url()));
    passing(&limiter, "a", 1).await;
    server.run::<()>("CLIENT KILL TYPE normal");
    tokio::time::sleep(Duration::from_millis(600)).await;
    assert_eq!(passing(&limiter, "a", 9).await, 4);
}

#[test]
fn a_runtime_that_stands_still_or_has_gone_holds_nobody_up() {
    let server = Server::start();
    let limiter = limiter(rule(Limit::concurrency(3)), store(&server.url()));
    let mut short_lived = [Builder::new_current_thread(), Builder::new_multi_thread()];
    let idle = Builder::new_current_thread().enable_all().build().unwrap();
    let _held = idle.block_on(limiter.try_acquire((), 1)).unwrap();
    for kinds in [[0, 0, 1], [1, 1, 0]] {
        let other = crate::limiter(rule(Limit::concurrency(3)), store(&server.url()));
        for (kind, limiter) in kinds.into_iter().flat_map(|kind| [(kind, &limiter), (kind, &other)])
        {
            let runtime = short_lived[kind].enable_all().build().unwrap();
            drop(runtime.block_on(limiter.try_acquire((), 2)).unwrap());
            runtime.block_on(limiter.flush()).unwrap();
        }
    }
}

#[tokio::test]
async fn a_killed_instance_s_slots_expire_while_traffic_goes_on() {
    let server = Server::start();
    let [mut doomed, survivor] = [(); 2].map(|()| Example::server(&["--store", &server.url()]));
    eventually("Redis to be used", async || {
        doomed.get("/").await.status() == 200 && !server.keys().is_empty()
    })
    .await;
    let stream = |app: &Example, ms: u32| {
        send(http::Request::get(format!("{}/stream/{ms}", app.url)).body(String::new()).unwrap())
    };
    let _held = futures_util::future::join_all((0..3).map(|_| stream(&doomed, 600_000))).await;
    doomed.process.kill().unwrap();
    let has_left = async |slots: &str| {
        survivor.get("/stream/0").await.headers()["ratelimit"]
            == format!("\"concurrency\";r={slots}")
    };
    eventually("the shared count", async || has_left("0").await).await;
    eventually("the leases to run out", async || {
        !has_left("0").await && survivor.metric("sluice_store_down").await == 0.0
    })
    .await;
}
