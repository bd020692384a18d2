//! A released server and today's share one Redis, as they do during a rolling deploy.
//! `scripts/compat` builds the released one, and names it in `RELEASED_SERVER`.

#[path = "support"]
#[expect(dead_code, reason = "other tests use the rest")]
mod support {
    pub mod example;
    pub mod ports;
    pub mod redis;
}

use std::path::PathBuf;
use std::time::Duration;

use http::Request;
use support::example::{Example, eventually, send};
use support::redis::Server;
use tower_sluice::{PolicyReader, RateLimitLayer, RedisStore};

/// Each rule's name, its limit, and how many requests it passes at once.
const LIMITS: [(&str, &str, usize); 11] = [
    ("token-bucket", "rate = '6/d'", 6),
    ("pay-later", "rate = '6/d'\npay_later = true", 7),
    ("plan", "rate = '1/d'\nplan = 'header:x-plan'\nplans = { pro = { rate = '6/d' } }", 6),
    ("shards", "rate = '6/d'\nshards = 2", 6),
    ("warm-up", "rate = '6/d'\nwarm_up = '1d'", 1),
    ("leaky-bucket", "algorithm = 'leaky-bucket'\nrate = '6/d'", 1),
    ("fixed-window", "algorithm = 'fixed-window'\nrate = '6/d'", 6),
    ("aligned", "algorithm = 'fixed-window'\nrate = '6/year'\naligned = true", 6),
    ("month", "algorithm = 'fixed-window'\nrate = '6/month'", 6),
    ("sliding-window", "algorithm = 'sliding-window'\nrate = '6/d'", 6),
    ("sliding-log", "algorithm = 'sliding-log'\nrate = '6/d'", 6),
];

fn rule(name: &str, route: &str, limit: &str) -> String {
    format!(
        "[[rule]]\nname = '{name}'\nroute = '{route}'\nkey = ['ip', 'bearer']\non_store_error = 'deny'\n{limit}\n"
    )
}

struct Deployment {
    /// The released server, then today's.
    servers: [Example; 2],
    redis: Server,
    policy: tempfile::NamedTempFile,
}

impl Deployment {
    /// With `more` rules than those of [`LIMITS`].
    async fn start(more: &str) -> Self {
        let mut rules =
            LIMITS.map(|(name, limit, _)| rule(name, &format!("/{name}"), limit)).concat() + more;
        rules += &rule("slots", "/stream/{ms}", "concurrency = 4");
        rules += &rule("waiting", "/waiting", "rate = '1/h'\nmax_wait = '90min'");
        let (redis, policy) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&policy, rules).unwrap();

        let released = std::env::var("RELEASED_SERVER").expect("scripts/compat runs this test");
        let (url, path) = (redis.url(), policy.path().to_str().unwrap());
        let servers = [
            (PathBuf::from(released), "--redis"),
            (support::example::program("server"), "--store"),
        ]
        .map(|(program, flag)| {
            Example::run(&program, &["--listen", "127.0.0.1:0", flag, &url, "--policy", path])
        });
        for server in &servers {
            let connects = async || get(server, "/stream/0", "probe").await.status() == 200;
            eventually("a connection to Redis", connects).await;
        }
        Self { servers, redis, policy }
    }

    /// Both orders of the two servers, each with a client of its own.
    fn orders(&self) -> [([&Example; 2], &str); 2] {
        let [released, today] = &self.servers;
        [([released, today], "released-first"), ([today, released], "today-first")]
    }
}

async fn get(server: &Example, path: &str, token: &str) -> http::Response<hyper::body::Incoming> {
    let request = Request::get(format!("{}{path}", server.url))
        .header("authorization", format!("Bearer {token}"))
        .header("x-plan", "pro");
    send(request.body(String::new()).unwrap()).await
}

fn retry_after<B>(response: &http::Response<B>) -> u64 {
    assert_eq!(response.status(), 429);
    response.headers()["retry-after"].to_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn both_count_against_one_limit_and_tell_one_retry_time() {
    let deployment = Deployment::start("").await;
    for (servers, token) in deployment.orders() {
        for (name, _, limit) in LIMITS {
            let (path, mut passed) = (format!("/{name}"), 0);
            for server in servers.iter().cycle().take(20) {
                passed += usize::from(get(server, &path, token).await.status() == 200);
            }
            assert_eq!(passed, limit, "{name}, {token}");
            let first = retry_after(&get(servers[0], &path, token).await);
            let second = retry_after(&get(servers[1], &path, token).await);
            assert!(first.abs_diff(second) <= 2, "{name}, {token}: {first} and {second}");
        }
    }
}

#[tokio::test]
async fn each_honours_the_slots_that_the_other_holds_and_frees() {
    let deployment = Deployment::start("").await;
    for (servers, token) in deployment.orders() {
        let mut held = Vec::new();
        for server in servers.iter().cycle().take(4) {
            held.push(get(server, "/stream/600000", token).await);
        }
        assert!(held.iter().all(|response| response.status() == 200));
        for server in servers {
            assert_eq!(get(server, "/stream/0", token).await.status(), 429);
        }
        drop(held.remove(0));
        let is_free = async || get(servers[1], "/stream/0", token).await.status() == 200;
        eventually("the slot to be free", is_free).await;
    }
}

#[tokio::test]
async fn neither_overtakes_a_turn_that_the_other_reserved() {
    let deployment = Deployment::start("").await;
    for ([first, second], token) in deployment.orders() {
        assert_eq!(get(first, "/waiting", token).await.status(), 200);
        let behind = async {
            let is_waiting = async || first.metric("sluice_waiting").await == 1.0;
            eventually("the turn to be reserved", is_waiting).await;
            get(second, "/waiting", token).await
        };
        tokio::select! {
            _ = get(first, "/waiting", token) => panic!("it was to wait for an hour"),
            refusal = behind => assert!((7100..=7200).contains(&retry_after(&refusal))),
        }
    }
}

#[tokio::test]
async fn both_honour_a_ban_in_the_trailer_and_its_lifting() {
    let deployment = Deployment::start("").await;
    let store = RedisStore::new(&deployment.redis.url()).unwrap().deadline(Duration::from_secs(10));
    let policy = PolicyReader::new().read(&deployment.policy).unwrap();
    let admin = RateLimitLayer::builder(policy).store(store).build().unwrap();
    for (name, ..) in LIMITS {
        let (limiter, path) = (admin.limiter(name).unwrap(), format!("/{name}"));
        let key = limiter.parse_key("127.0.0.1 banned").unwrap();
        limiter.block(&key, Duration::from_secs(600)).await.unwrap();
        for server in &deployment.servers {
            assert!(
                (590..=600).contains(&retry_after(&get(server, &path, "banned").await)),
                "{name}"
            );
        }
        assert!(limiter.reset(&key).await.unwrap());
        let passes = async || get(&deployment.servers[0], &path, "banned").await.status() == 200;
        eventually("the block to be lifted", passes).await;
    }
}

#[tokio::test]
async fn a_hold_counts_for_the_released_server_and_is_refunded_after_that_has_written() {
    let limit = "algorithm = 'fixed-window'\nrate = '2/d'\ncount_statuses = [401, 404]";
    let deployment = Deployment::start(&rule("held", "/{kind}/{number}", limit)).await;
    let [released, today] = &deployment.servers;
    let meanwhile = async {
        eventually("the hold", async || today.metric("sluice_in_progress").await == 1.0).await;
        assert_eq!(get(released, "/status/401", "a").await.status(), 401);
        assert_eq!(get(released, "/status/401", "a").await.status(), 429);
    };
    let (held, ()) = tokio::join!(get(today, "/sleep/2000", "a"), meanwhile);
    assert_eq!(held.status(), 200);
    assert_eq!(get(today, "/status/401", "a").await.status(), 401);
    assert_eq!(get(today, "/status/401", "a").await.status(), 429);
}

#[tokio::test]
async fn each_honours_the_lock_outs_and_strikes_in_the_other_s_trailer() {
    let limit = "algorithm = 'sliding-log'\nrate = '1/s'\nblock_for = ['2s', '1h']";
    let deployment = Deployment::start(&rule("login", "/login", limit)).await;
    for ([first, second], token) in deployment.orders() {
        let knock_until_refused = async |server| loop {
            let response = get(server, "/login", token).await;
            if response.status() == 429 {
                return retry_after(&response);
            }
        };
        assert_eq!(knock_until_refused(first).await, 2);
        let refusal = support::example::text(get(second, "/login", token).await).await;
        assert!(refusal.body().contains("blocked for a while"), "{refusal:?}");
        eventually("the lock-out's end", async || {
            get(second, "/login", token).await.status() == 200
        })
        .await;
        assert_eq!(knock_until_refused(second).await, 3600);
        assert!((3590..=3600).contains(&retry_after(&get(first, "/login", token).await)));
    }
}

#[tokio::test]
async fn both_keep_an_anchored_window_and_its_trailer() {
    let window = |rate, more| format!("algorithm = 'fixed-window'\nrate = '6/{rate}'\n{more}");
    let anchor = "anchor = '2026-03-17T09:30:00+09:00'";
    let plan = format!("plan = 'header:x-plan'\nplans.pro = {{ {anchor} }}");
    let limits = [
        window("month", anchor),
        window("month", &plan),
        window("d", anchor),
        window("week", &plan),
    ];
    let rules = limits
        .iter()
        .zip(0..)
        .map(|(limit, number)| rule(&format!("a{number}"), &format!("/a{number}"), limit));
    let deployment = Deployment::start(&rules.collect::<String>()).await;
    for (servers, token) in deployment.orders() {
        for path in (0..limits.len()).map(|number| format!("/a{number}")) {
            let mut passed = 0;
            for server in servers.iter().cycle().take(20) {
                passed += usize::from(get(server, &path, token).await.status() == 200);
            }
            assert_eq!(passed, 6, "{path}, {token}");
            for server in servers {
                let wait = retry_after(&get(server, &path, token).await).cast_signed();
                let second_of_day = (jiff::Timestamp::now().as_second() + wait) % 86_400;
                assert!(
                    second_of_day.abs_diff(1800) <= 2,
                    "{path}, {token}: ends at {second_of_day}"
                );
            }
        }
    }
}
