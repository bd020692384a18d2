//! A database that cannot be used names the cause, is left as it was, and refuses nobody with a 429.

use std::convert::Infallible;

use http::{Request, Response};
use rusqlite::Connection;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Key, Limit, OnStoreError, Policy, Rate, RateLimitLayer, Rule, Store};

use crate::support::example::{Example, eventually};
use crate::support::ports::free_port;
use crate::support::postgres::Postgres;
use crate::{limiter, passing, quota, sqlite_url, store, used};

const PASSWORD: &str = "hunter2";

async fn assert_unusable(url: &str, cause: &str) {
    let message = store(url).ping().await.unwrap_err().to_string();
    assert!(message.contains(cause) && !message.contains(PASSWORD), "{message}");
    for (choice, status) in [(OnStoreError::Local, 200), (OnStoreError::Deny, 503)] {
        let rule = Rule::new("month", Key::global(), Limit::fixed_window(Rate::per_month(1000)));
        let policy = Policy::builder().rule(rule.on_store_error(choice)).build().unwrap();
        let layer = RateLimitLayer::builder(policy).store(store(url)).build().unwrap();
        let service = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
        let response = layer.layer(service).oneshot(Request::new(())).await.unwrap();
        assert_eq!(response.status(), status, "{cause}");
    }
}

#[test]
fn a_malformed_url_names_its_fault_and_not_its_password() {
    for (url, problem) in [
        ("", "of no known kind"),
        ("limits.db", "expected memory, sqlite://PATH"),
        ("mysql://app:hunter2@db/shop", "of no known kind"),
        ("sqlite://", "names no file"),
        ("sqlite::memory:", "names no file"),
        ("sqlite://limits.db?mode=ro", "has options"),
        ("postgres://app:hunter2@/shop", "has no host"),
        ("postgres://app:hunter2@x@db/shop", "as %40"),
        ("postgres://db/shop?user=me@corp&password=hunter2", "as %40"),
        ("postgres://db?user=app&password=p@hunter2", "as %40"),
        ("postgres:/app:hunter2@db/shop?connect_timeout=3", "must begin with postgres://"),
        ("postgres://app:hunter2@db:port/shop", "`port`"),
        ("postgres://app:hunter2/shop", "`port`"),
        ("postgres://app:hunter2@db/shop?colour=red", "`colour`"),
        ("postgres://app:hunter2@db/shop?sslmode=always", "unknown `sslmode`"),
        ("postgres://app:hunter2@db/shop?sslrootcert=/no/such.pem", "/no/such.pem"),
        ("postgres://app:hunter2@db/shop?sslkey=key.pem", "both `sslcert` and `sslkey`"),
    ] {
        let message = Store::from_url(url).unwrap_err().to_string();
        assert!(message.contains(problem) && !message.contains(PASSWORD), "{url}: {message}");
    }
    let shown = format!("{:?}", Store::from_url("postgres://app:hunter2@db/shop").unwrap());
    assert!(shown.contains("db") && !shown.contains(PASSWORD), "{shown}");
}

#[tokio::test]
async fn postgres_names_a_wrong_address_password_or_permission() {
    let server = Postgres::start();
    let url = |port, rest| format!("postgres://app:{PASSWORD}@127.0.0.1:{port}/{rest}");
    assert_unusable(&url(free_port(), "postgres"), "Connection refused").await;
    server.sql("CREATE USER app PASSWORD 'other'; REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    let usual = url(server.port, "postgres");
    assert_unusable(&usual, "password authentication failed").await;

    let app = Example::server(&["--store", &usual]);
    assert_eq!(app.get("/").await.status(), 200);
    eventually("the log", async || app.log().contains("password authentication failed")).await;
    assert!(!app.log().contains(PASSWORD), "{}", app.log());
    drop(app);

    server.sql(&format!("ALTER USER app PASSWORD '{PASSWORD}'"));
    assert_unusable(&url(server.port, "shop"), "database \"shop\" does not exist").await;
    assert_unusable(&usual, "permission denied for schema public").await;
    store(&server.url()).ping().await.unwrap();
    for right in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
        server.sql(&format!(
            "GRANT ALL ON sluice_limits TO app; REVOKE {right} ON sluice_limits FROM app"
        ));
        assert_unusable(&usual, "permission denied for table sluice_limits").await;
    }
    let read_only = format!("{}?options=-cdefault_transaction_read_only%3Don", server.url());
    assert_unusable(&read_only, "read-only transaction").await;
}

#[tokio::test]
async fn a_full_postgres_is_an_outage_whose_requests_are_charged_afterwards() {
    let server = Postgres::start();
    let limiter = limiter(quota(1000).on_store_error(OnStoreError::Local), store(&server.url()));
    assert_eq!(passing(&limiter, "a", 3).await, 3);
    server.set_full(true);
    assert_eq!(passing(&limiter, "a", 4).await, 4);
    assert_unusable(&server.url(), "No space left on device").await;
    server.set_full(false);
    eventually("the charges", async || limiter.flush().await.is_ok()).await;
    assert_eq!(used(&limiter, "a").await, 7);
}

#[tokio::test]
async fn a_file_that_is_no_database_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) = (folder.path().join("limits.db"), "name,plan\nada,pro\n".repeat(50));
    std::fs::write(&path, &text).unwrap();
    assert_unusable(&sqlite_url(&folder), "limits.db: file is not a database").await;
    assert_eq!(std::fs::read_to_string(&path).unwrap(), text);

    let lost = format!("{}/no/such/limits.db", folder.path().display());
    assert_unusable(&format!("sqlite://{lost}"), &format!("unable to open database file: {lost}"))
        .await;
}

#[tokio::test]
async fn a_table_from_a_newer_release_is_left_as_it_is() {
    const CAUSE: &str = "format 2, from a newer release";
    let (folder, server) = (tempfile::tempdir().unwrap(), Postgres::start());
    for url in [sqlite_url(&folder), server.url()] {
        store(&url).ping().await.unwrap();
    }
    let file = Connection::open(folder.path().join("limits.db")).unwrap();
    file.execute_batch("UPDATE sluice_limits SET value = x'02'").unwrap();
    assert_unusable(&sqlite_url(&folder), CAUSE).await;
    let all = "SELECT group_concat(hex(value)) FROM sluice_limits";
    assert_eq!(file.query_row(all, [], |row| row.get(0)), Ok("02".to_owned()));

    server.sql(r"UPDATE sluice_limits SET value = '\x02'");
    assert_unusable(&server.url(), CAUSE).await;
    assert_eq!(server.sql("SELECT value FROM sluice_limits"), r"\x02");
}

#[tokio::test]
async fn another_table_of_that_name_is_left_as_it_is() {
    let (folder, server) = (tempfile::tempdir().unwrap(), Postgres::start());
    let other = "CREATE TABLE sluice_limits (name text); INSERT INTO sluice_limits VALUES ('ada')";
    let file = Connection::open(folder.path().join("limits.db")).unwrap();
    file.execute_batch(other).unwrap();
    assert_unusable(&sqlite_url(&folder), "no such column: value").await;
    assert_eq!(
        file.query_row("SELECT * FROM sluice_limits", [], |row| row.get(0)),
        Ok("ada".to_owned())
    );

    server.sql(other);
    assert_unusable(&server.url(), "column \"key\" does not exist").await;
    assert_eq!(server.sql("SELECT * FROM sluice_limits"), "ada");
}
