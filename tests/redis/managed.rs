//! The ways in which hosted Redis differs from a plain server, each set up on loopback.
#![expect(clippy::disallowed_methods, reason = "Redis runs in real time")]

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tower_sluice::RedisStore;

use crate::deployments::{Cluster, Watched};
use crate::support::example::eventually;
use crate::support::ports::free_port;
use crate::support::proxy::Proxy;
use crate::support::redis::Server;
use crate::{daily, fallbacks, limiter, ms, passing, rule, store};

/// A self-signed certificate for one name.
struct Certificate {
    pem: String,
    with_key: tempfile::NamedTempFile,
}

impl Certificate {
    fn new(name: &str) -> Self {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let with_key = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&with_key, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        Self { pem: made.cert.pem(), with_key }
    }

    /// A server's settings for TLS on `port`.
    fn config(&self, port: u16) -> String {
        let file = self.with_key.path().display();
        format!(
            "tls-port {port}\ntls-auth-clients no\ntls-cert-file {file}\ntls-key-file {file}\ntls-ca-cert-file {file}\n"
        )
    }
}

#[tokio::test]
async fn a_distant_server_that_closes_the_connection_fails_no_call() {
    let (certificate, port) = (Certificate::new("127.0.0.1"), free_port());
    let _server = Server::with(&format!("{}requirepass secret", certificate.config(port)));
    let proxy = Proxy::to(port);
    // Connecting takes three round trips, which is more than the deadline.
    proxy.set_round_trip(ms(120));
    let store = store(&format!("rediss://:secret@127.0.0.1:{}", proxy.port)).deadline(ms(300));
    let limiter = limiter(rule(daily(9)), store.tls_root(certificate.pem));
    limiter.try_acquire("a", 1).await.unwrap();
    proxy.cut();
    sleep(ms(100)).await;
    limiter.try_acquire("a", 1).await.unwrap();
    assert_eq!(proxy.connections(), 2);
}

#[tokio::test]
async fn a_connection_that_a_balancer_has_forgotten_is_replaced_while_idle() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let limiter = limiter(rule(daily(9)), store(&proxy.url()).deadline(ms(300)));
    limiter.try_acquire("a", 1).await.unwrap();
    proxy.forget();
    // The heartbeat finds it dead, with no request.
    let is_replaced = async || proxy.connections() == 2 && !limiter.snapshot().store.unwrap().down;
    eventually("a new connection", is_replaced).await;
    limiter.try_acquire("a", 1).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_planned_sentinel_failover_is_followed_while_the_old_master_lives() {
    let Watched { master, replica, sentinel } = block_in_place(Watched::start);
    let limiter = limiter(
        rule(daily(9)),
        store(&format!("redis+sentinel://127.0.0.1:{}/main", sentinel.port)),
    );
    limiter.try_acquire("before", 1).await.unwrap();
    sentinel.run::<()>("SENTINEL FAILOVER main");
    let named = || sentinel.run::<(String, u16)>("SENTINEL get-master-addr-by-name main").1;
    eventually("the Sentinel to name the replica", async || named() == replica.port).await;
    let (started, mut key) = (Instant::now(), 0);
    eventually("a write to the new master", async || {
        key += 1;
        _ = limiter.try_acquire(key, 1).await;
        replica.keys().len() > 1
    })
    .await;
    // The Sentinel demotes the old master only after 8 s or more.
    let role: String = master.run("INFO replication");
    assert!(role.contains("role:master"), "followed after {:?}", started.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_that_hang_or_name_no_master_are_passed_over() {
    let Watched { master: _master, replica, sentinel } = block_in_place(Watched::start);
    let naming = |port| Server::with(&format!("sentinel monitor main 127.0.0.1 {port} 2"));
    let (hung, stale, misled) = (naming(free_port()), naming(free_port()), naming(replica.port));
    hung.signal("STOP");
    let seeds = [&hung, &stale, &misled, &sentinel].map(|seed| format!("127.0.0.1:{}", seed.port));
    let limiter =
        limiter(rule(daily(3)), store(&format!("redis+sentinel://{}/main", seeds.join(","))));
    assert_eq!((passing(&limiter, "a", 5).await, fallbacks(limiter.snapshot())), (3, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_nodes_may_be_announced_by_address_with_certificates_for_the_url_s_name() {
    let certificate = Certificate::new("localhost");
    let ports = [(); 3].map(|()| free_port());
    let _cluster = block_in_place(|| {
        Cluster::with(ports.map(|port| certificate.config(port) + "tls-cluster yes"), ports)
    });
    let master_port = free_port();
    let _master = Server::with(&certificate.config(master_port));
    let sentinel_port = free_port();
    let _sentinel = Server::with(&format!(
        "{}tls-replication yes\nsentinel monitor main 127.0.0.1 {master_port} 1",
        certificate.config(sentinel_port)
    ));
    for url in [
        format!("rediss+cluster://localhost:{}", ports[0]),
        format!("rediss+sentinel://localhost:{sentinel_port}/main"),
    ] {
        let limiter = limiter(rule(daily(1)), store(&url).tls_root(certificate.pem.clone()));
        let answers = join_all((0..40).map(|key| limiter.try_acquire(key, 1))).await;
        assert_eq!(answers.iter().flatten().count(), 40, "{url}");
    }
}

#[tokio::test]
async fn a_certificate_with_no_fitting_name_needs_the_setting_and_no_provider_is_installed() {
    let (certificate, port) = (Certificate::new("elsewhere.example"), free_port());
    let _server = Server::with(&certificate.config(port));
    let url = format!("rediss://127.0.0.1:{port}");
    assert!(store(&url).tls_root(certificate.pem).ping().await.is_err());
    store(&url).tls_accept_any_certificate(true).ping().await.unwrap();
    let message = RedisStore::new(&format!("{url}#insecure")).unwrap_err().to_string();
    assert!(message.contains("tls_accept_any_certificate"), "{message}");
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[tokio::test]
async fn each_connection_gets_fresh_credentials() {
    let server = Server::with("user app on >token-1 ~* +@all");
    let current = Arc::new(AtomicU32::new(1));
    let token = Arc::clone(&current);
    let store = store(&server.url()).credentials(move || {
        std::future::ready(Ok::<_, String>((
            "app".to_owned(),
            format!("token-{}", token.load(Relaxed)),
        )))
    });
    let limiter = limiter(rule(daily(3)), store);
    assert_eq!(passing(&limiter, "a", 1).await, 1);
    server.run::<()>("ACL SETUSER app resetpass >token-2");
    current.store(2, Relaxed);
    assert_eq!(server.run::<u32>("CLIENT KILL USER app"), 1);
    eventually("a new connection", async || limiter.usage("a").await.is_ok()).await;
    assert_eq!(passing(&limiter, "a", 9).await, 2);
}

#[tokio::test]
async fn a_database_in_the_query_is_honoured() {
    let server = Server::start();
    passing(&limiter(rule(daily(3)), store(&format!("{}?db=5", server.url()))), "a", 1).await;
    let keyspace: String = server.run("INFO keyspace");
    assert!(keyspace.contains("db5:") && !keyspace.contains("db0:"), "{keyspace}");
    assert!(
        RedisStore::new("redis://host/4?db=5").unwrap_err().to_string().contains("two databases")
    );
}
