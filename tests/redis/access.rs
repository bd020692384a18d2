use tower_sluice::{Limit, Rate, RedisStore};

use crate::deployments::Cluster;
use crate::support::example::Example;
use crate::support::ports::free_port;
use crate::support::redis::Server;
use crate::{daily, limiter, passing, remaining, rule, store};

#[test]
fn a_malformed_url_is_an_error_that_hides_the_password() {
    for url in [
        "hunter2",
        "http://:hunter2@a",
        "redis://:hunter2@a:port",
        "redis://:hunter2@",
        "redis://user:12/hunter2@a",
        "redis://:hunter2#@a",
        "redis+sentinel://:hunter2@a",
        "redis+cluster://:hunter2@a/db",
        "redis://:hunter2@a,b",
    ] {
        let message = RedisStore::new(url).unwrap_err().to_string();
        assert!(
            message.starts_with("the Redis URL") && !message.contains("hunter2"),
            "{url}: {message}"
        );
    }
    assert!(!format!("{:?}", store("redis+cluster://user:hunter2@a:1,b:2")).contains("hunter2"));
}

/// Takes, releases and resets as this user, on each kind of deployment. Returns the plain server.
async fn work_as(acl: &str) -> Server {
    let user = format!("user {}\n", acl.replace("PASSWORD", "p@ss"));
    let server = Server::with(&user);
    let sentinel = Server::with(&format!("sentinel monitor main 127.0.0.1 {} 1", server.port));
    let cluster = Cluster::with([(); 3].map(|()| user.clone()), [0; 3]);
    for url in [
        format!("{}/2", server.url()),
        format!("redis+sentinel://127.0.0.1:{}/main", sentinel.port),
        cluster.url(),
    ] {
        let store = store(&url.replace("://", "://sluice:p%40ss@"));
        store.ping().await.unwrap();
        // A log of this length is read in parts.
        for limit in [daily(70), Limit::sliding_log(Rate::per_day(70)), Limit::concurrency(70)] {
            let (limiter, mut permits) = (limiter(rule(limit), store.clone()), Vec::new());
            for _ in 0..75 {
                permits.extend(limiter.try_acquire("a", 1).await);
            }
            assert_eq!(permits.len(), 70, "{url}");
            drop(permits);
            limiter.reset("a").await.unwrap();
            assert_eq!(remaining(&limiter, "a").await, 70, "{url}");
        }
    }
    server
}

#[tokio::test]
async fn the_documented_acl_is_enough() {
    let guide = include_str!("../../docs/redis.md");
    let acl = guide.lines().find_map(|line| line.strip_prefix("ACL SETUSER ")).unwrap();
    assert_eq!(work_as(acl).await.run::<Vec<redis::Value>>("ACL LOG"), []);
}

#[tokio::test]
async fn the_acl_of_the_first_release_is_enough() {
    let acl = "sluice on >PASSWORD ~sluice:* +eval +evalsha +time +mget +setex +setrange +del \
               +ping +select +asking +cluster|slots";
    // It lacks GETRANGE and ROLE, so Redis has refused those.
    assert_ne!(work_as(acl).await.run::<Vec<redis::Value>>("ACL LOG"), []);
}

#[tokio::test]
async fn a_refused_password_is_logged_as_that() {
    let server = Server::with("requirepass right");
    let url = format!("redis://:hunter2@127.0.0.1:{}", server.port);
    assert_eq!(
        store(&url).ping().await.unwrap_err().to_string(),
        "Redis refused the user name or password"
    );
    assert!(
        limiter(rule(daily(1)), store(&server.url()))
            .usage(())
            .await
            .unwrap_err()
            .to_string()
            .contains("wants a password")
    );
    let app = Example::server(&["--store", &url]);
    for _ in 0..10 {
        assert_eq!(app.get("/").await.status(), 200);
    }
    assert!(
        app.log().matches("refused the user name or password").count() == 1
            && !app.log().contains("hunter2"),
        "{}",
        app.log()
    );
    assert_eq!(
        (app.metric("sluice_store_down").await, app.metric("sluice_store_fallbacks_total").await),
        (1.0, 10.0)
    );
}

#[tokio::test]
async fn tls_checks_both_sides() {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let pem = folder.path().join("both.pem");
    std::fs::write(&pem, cert.pem() + &signing_key.serialize_pem()).unwrap();
    let _server = Server::with(&format!(
        "tls-port {port}\ntls-cert-file {0}\ntls-key-file {0}\ntls-ca-cert-file {0}",
        pem.display()
    ));
    let with_identity = store(&format!("rediss://127.0.0.1:{port}"))
        .tls_identity(cert.pem(), signing_key.serialize_pem());
    assert_eq!(
        passing(&limiter(rule(daily(3)), with_identity.clone().tls_root(cert.pem())), "a", 5).await,
        3
    );
    assert!(with_identity.ping().await.unwrap_err().to_string().contains("certificate"));
}

#[tokio::test]
async fn a_sentinel_has_a_login_of_its_own() {
    let master = Server::with("requirepass of-master");
    let sentinel = Server::with(&format!(
        "sentinel monitor main 127.0.0.1 {} 1\nuser default off\n\
         user sluice on >of-sentinel +sentinel|get-master-addr-by-name",
        master.port
    ));
    let anonymous = store(&format!("redis+sentinel://:of-master@127.0.0.1:{}/main", sentinel.port));
    let logged_in = anonymous.clone().sentinel_login("sluice", "of-sentinel");
    assert_eq!(passing(&limiter(rule(daily(3)), logged_in), "a", 5).await, 3);
    let message = anonymous.ping().await.unwrap_err().to_string();
    assert!(message.contains("Sentinel") && message.contains("sentinel_login"), "{message}");
}

#[tokio::test]
async fn a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("redis.sock");
    let server = Server::with(&format!("unixsocket {}", socket.display()));
    server.run::<()>("PING");
    let store = store(&format!("unix://{}", socket.display()));
    assert_eq!(passing(&limiter(rule(daily(3)), store), "a", 5).await, 3);
}
