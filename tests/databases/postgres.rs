//! What is particular to PostgreSQL: locks, TLS and the table that a migration makes.

use std::time::Duration;

use tower_sluice::Store;

use crate::support::postgres::Postgres;
use crate::{assert_new_keys_are_shared_exactly, limiter, passing, quota, store, used};

#[tokio::test]
async fn instances_never_deadlock_on_keys_that_have_no_row() {
    let server = Postgres::with("fsync = off\ndeadlock_timeout = 10ms", &[]);
    assert_new_keys_are_shared_exactly(|| store(&server.url())).await;
    assert!(!server.log().contains("ERROR"), "{}", server.log());
}

#[tokio::test]
async fn the_manual_s_migration_is_all_that_a_user_with_few_rights_needs() {
    let server = Postgres::start();
    let manual = include_str!("../../docs/stores.md");
    let migration = manual.split("```sql\n-- PostgreSQL").nth(1).unwrap().split("```").next();
    server.sql(&format!("CREATE USER app PASSWORD 'p@ss?/'; {}", migration.unwrap()));
    let url = format!("postgresql://app:p%40ss%3F%2F@127.0.0.1:{}/postgres", server.port);
    assert_eq!(passing(&limiter(quota(3), store(&url)), "a", 5).await, 3);
    assert_eq!(used(&limiter(quota(3), store(&server.url())), "a").await, 3);
}

#[tokio::test]
async fn a_connection_that_the_server_has_closed_fails_no_call() {
    let server = Postgres::start();
    let limiter = limiter(quota(9), store(&server.url()).lease(Duration::from_secs(3600)));
    for calls in 1..=3 {
        assert_eq!(passing(&limiter, "a", 1).await, 1);
        assert_eq!(used(&limiter, "a").await, calls);
        let ended = server.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'tower-sluice'",
        );
        assert_eq!(ended, "t");
    }
}

#[tokio::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let folder = tempfile::tempdir().unwrap();
    let certificate = |name: &str| {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let (path, pem) = (folder.path().join(name), made.cert.pem());
        std::fs::write(&path, pem.clone() + &made.signing_key.serialize_pem()).unwrap();
        (path.display().to_string(), pem, made.signing_key.serialize_pem())
    };
    let ((own, server_pem, server_key), (client, client_pem, _)) =
        (certificate("localhost"), certificate("client"));
    let access = "hostssl postgres postgres 127.0.0.1/32 trust\n\
                  hostssl template1 postgres 127.0.0.1/32 trust clientcert=verify-ca\n";
    let files = [
        ("server.crt", &*server_pem),
        ("server.key", &server_key),
        ("clients.crt", &client_pem),
        ("pg_hba.conf", access),
    ];
    let server = Postgres::with("fsync = off\nssl = on\nssl_ca_file = 'clients.crt'", &files);
    for (host, rest, problem) in [
        ("127.0.0.1", "postgres".to_owned(), None),
        ("127.0.0.1", "postgres?sslmode=require".to_owned(), None),
        ("127.0.0.1", "postgres?sslmode=disable".to_owned(), Some("no encryption")),
        ("127.0.0.1", format!("postgres?sslmode=verify-ca&sslrootcert={own}"), None),
        ("localhost", format!("postgres?sslmode=verify-full&sslrootcert={own}"), None),
        (
            "127.0.0.1",
            format!("postgres?sslmode=verify-full&sslrootcert={own}"),
            Some("not valid for name"),
        ),
        (
            "localhost",
            format!("postgres?sslmode=require&sslrootcert={client}"),
            Some("invalid peer certificate"),
        ),
        ("localhost", "postgres?sslmode=verify-full".to_owned(), Some("invalid peer certificate")),
        ("localhost", "template1".to_owned(), Some("requires a valid client certificate")),
        ("localhost", format!("template1?sslcert={client}&sslkey={client}"), None),
    ] {
        let url = format!("postgres://postgres@{host}:{}/{rest}", server.port);
        match (store(&url).ping().await, problem) {
            (Ok(()), None) => {}
            (Err(error), Some(problem)) if error.to_string().contains(problem) => {}
            (result, _) => panic!("{url}: {result:?}"),
        }
    }

    let without_tls = Postgres::start();
    let insisting = Store::from_url(&format!("{}?sslmode=require", without_tls.url())).unwrap();
    let message = insisting.ping().await.unwrap_err().to_string();
    assert!(message.contains("server does not support TLS"), "{message}");
}
