//! Servers that differ from a plain Redis, and a cluster's rarer answers.

use std::io::{BufReader, Write};
use std::net::TcpListener;

use futures_util::future::join_all;
use redis::Value;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tower_sluice::{Key, Limit, Rate, Reason, Rule};

use crate::deployments::{Cluster, id};
use crate::support::ports::wait_for;
use crate::support::redis::Server;
use crate::{daily, fallbacks, layer, limiter, ms, passing, rule, status, store};

#[tokio::test]
async fn a_server_whose_scripts_may_not_read_the_time_keeps_every_limit() {
    let server = Server::with("user default on nopass ~* +@all -time");
    store(&server.url()).ping().await.unwrap();
    let rate = Rate::per_hour(10);
    for limit in [
        Limit::token_bucket(rate),
        Limit::sliding_log(rate),
        Limit::fixed_window(Rate::per_month(10)),
    ] {
        let instance =
            |()| limiter(Rule::new("test", Key::manual(), limit.clone()), store(&server.url()));
        let instances = [(); 2].map(instance);
        let passed = join_all(instances.iter().map(|it| passing(it, "a", 10))).await;
        assert_eq!(passed.iter().sum::<usize>(), 10);
        assert!(instances.iter().all(|it| it.snapshot().store.unwrap().errors == 0));
    }
}

#[tokio::test]
async fn ping_fails_where_the_script_cannot_run_or_write() {
    for (config, cause) in [
        ("user default on nopass ~* +@all -eval", "eval"),
        ("user default on nopass ~other:* +@all", "key"),
        ("maxmemory 1", "maxmemory"),
    ] {
        let server = Server::with(config);
        let message = store(&server.url()).ping().await.unwrap_err().to_string();
        assert!(message.contains(cause), "{config}: {message}");
    }
}

/// Starts to move the slot of `key` from the node that has it. Returns that node, the next, and the slot.
fn begin_move<'a>(cluster: &'a Cluster, key: &str) -> (&'a Server, &'a Server, u16) {
    let index = cluster.0.iter().position(|node| node.keys().iter().any(|it| it == key)).unwrap();
    let (from, to) = (&cluster.0[index], &cluster.0[(index + 1) % 3]);
    let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {key}"));
    to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    (from, to, slot)
}

fn move_keys(from: &Server, to: &Server, slot: u16) {
    for key in from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100")) {
        from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
    }
}

fn only_rule_key(cluster: &Cluster) -> String {
    cluster.0.iter().flat_map(Server::keys).find(|key| !key.contains('{')).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fair_bucket_is_asked_again_while_its_slot_moves() {
    let cluster = block_in_place(Cluster::start);
    let policy = "[[rule]]\nname = 'all'\nkey = 'global'\nfair_by = 'header:user'\nrate = '50/h'";
    let layer = layer(policy, store(&cluster.url()));
    let request = async |user: String| status(&layer, &user, || async {}).await;
    assert_eq!(request("first".into()).await, 200);
    let (from, to, slot) = begin_move(&cluster, &only_rule_key(&cluster));
    let finish_move = async {
        sleep(ms(200)).await;
        move_keys(from, to, slot);
        sleep(ms(200)).await;
        [to, from].iter().for_each(|it| it.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to))));
    };
    let requests = join_all((0..200).map(|number| request(format!("new-{}", number % 4))));
    let (statuses, ()) = tokio::join!(requests, finish_move);
    let passed = statuses.iter().filter(|status| **status == 200).count();
    assert!((30..50).contains(&passed) && !statuses.contains(&503), "{passed}");
    assert_eq!((fallbacks(layer.snapshot()), layer.snapshot().store.unwrap().errors), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_asking_fails_only_its_own_batch() {
    let user = "user app on >secret ~* +@all -asking";
    let cluster = block_in_place(|| Cluster::with([(); 3].map(|()| user.to_owned()), [0; 3]));
    let limiter =
        limiter(rule(daily(1000)), store(&cluster.url().replace("://", "://app:secret@")));
    limiter.try_acquire(0, 1).await.unwrap();
    let (from, to, slot) = begin_move(&cluster, &only_rule_key(&cluster));
    move_keys(from, to, slot);
    // Each key has its own cost, so a reply that went to another batch would show.
    let take = async |key: u64| {
        let permit = limiter.try_acquire(key, key.max(1)).await.map_err(|it| it.reason())?;
        Ok(permit.usage(&limiter).unwrap().used())
    };
    for round in 1..=5 {
        let keys = (1..100).flat_map(|key| [0, key]);
        for (key, used) in keys.clone().zip(join_all(keys.map(take)).await) {
            assert_eq!(used, if key == 0 { Err(Reason::StoreDown) } else { Ok(key * round) });
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_with_no_host_name_are_reached_by_their_addresses() {
    let cluster = block_in_place(Cluster::start);
    // Before Redis 7, a cluster announces only addresses.
    let setting: Vec<String> = cluster.0[0].run("CONFIG GET cluster-preferred-endpoint-type");
    for node in cluster.0.iter().filter(|_| !setting.is_empty()) {
        node.run::<()>("CONFIG SET cluster-preferred-endpoint-type hostname");
    }
    let limiter = limiter(rule(daily(1)), store(&cluster.url()));
    let answers = join_all((0..80).map(|key| limiter.try_acquire(key / 2, 1))).await;
    assert_eq!((answers.iter().flatten().count(), fallbacks(limiter.snapshot())), (40, 0));
    assert!(cluster.0.iter().all(|node| !node.keys().is_empty()));
}

fn cluster_of_one(config: &str) -> Server {
    let server = Server::with(&format!("cluster-enabled yes\n{config}"));
    let slots: Vec<u32> = (0..16_384).collect();
    redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(&mut server.connect()).unwrap();
    wait_for("the node", || server.run::<String>("CLUSTER INFO").contains("cluster_state:ok"));
    server
}

#[tokio::test]
async fn a_cluster_s_database_is_used_where_the_server_has_those() {
    let has_databases =
        !Server::start().run::<Vec<String>>("CONFIG GET cluster-databases").is_empty();
    let server = cluster_of_one(if has_databases { "cluster-databases 4" } else { "" });
    let store = store(&format!("redis+cluster://127.0.0.1:{}/3", server.port));
    if has_databases {
        assert_eq!(passing(&limiter(rule(daily(3)), store), "a", 5).await, 3);
        assert!(server.run::<String>("INFO keyspace").contains("db3:"));
    } else {
        let message = store.ping().await.unwrap_err().to_string();
        assert!(message.contains("database"), "{message}");
    }
}

/// Passes each command on to `server`, and words its `CROSSSLOT` as some proxies do.
fn rewording_proxy(server: &Server) -> String {
    let (listener, mut upstream) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.connect());
    let url = format!("redis://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let (mut parser, mut input) =
            (redis::Parser::new(), BufReader::new(client.try_clone().unwrap()));
        while let Ok(command) = parser.parse_value(&mut input) {
            let words: Vec<Vec<u8>> = redis::from_redis_value(command).unwrap();
            let reply = match redis::Cmd::new().arg(words).query::<Value>(&mut upstream) {
                Ok(Value::BulkString(bytes)) => {
                    [format!("${}\r\n", bytes.len()).as_bytes(), &bytes].concat()
                }
                Ok(_) => b"+OK".to_vec(),
                Err(error) if error.code() == Some("CROSSSLOT") => {
                    b"-ERR 'EVAL' command keys must in same slot".to_vec()
                }
                Err(error) => format!("-{}", error.code().unwrap_or("ERR")).into_bytes(),
            };
            _ = client.write_all(&[&reply[..], b"\r\n"].concat());
        }
    });
    url
}

/// A cluster of one node refuses scripts across slots, as such an endpoint does.
#[tokio::test]
async fn one_endpoint_with_shards_behind_it_works_under_load_however_it_words_that() {
    let server = cluster_of_one("");
    let policy = "[[rule]]\nname = 'user'\nkey = 'header:user'\nrate = '2/d'\n\
                  [[rule]]\nname = 'all'\nkey = 'global'\nrate = '1000/d'";
    for (url, prefix) in [(server.url(), "direct:"), (rewording_proxy(&server), "proxied:")] {
        let layer = layer(policy, store(&url).prefix(prefix));
        let users: Vec<_> = (0..500).map(|number| (number % 100).to_string()).collect();
        let statuses = join_all(users.iter().map(|user| status(&layer, user, || async {}))).await;
        let passed = statuses.iter().filter(|status| **status == 200).count();
        assert_eq!((passed, fallbacks(layer.snapshot())), (200, 0), "{prefix}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_refuses_writes_limits_no_slots_on_the_others() {
    let cluster = block_in_place(Cluster::start);
    let rule = Rule::new("test", Key::manual(), Limit::concurrency(20));
    let limiter = limiter(rule, store(&cluster.url()).instances(4));
    let passes = async || {
        join_all(
            (0..12).map(|key| key.to_string()).map(async |key| passing(&limiter, &key, 20).await),
        )
        .await
    };
    passes().await;
    limiter.flush().await.unwrap();
    cluster.0[0].run::<()>("CONFIG SET maxmemory 1");
    passes().await;
    let passed = passes().await;
    assert!(passed.contains(&5) && passed.contains(&20), "{passed:?}");
}
