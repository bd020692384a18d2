//! The bounds on the traffic that `/demo/flood` makes. tests/browser.rs waits out its bound in time.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use crate::support::example::{Example, eventually};

struct Flood(WebSocketStream<MaybeTlsStream<TcpStream>>);

fn address(server: &Example) -> String {
    format!("{}/demo/flood", server.url.replace("http", "ws"))
}

impl Flood {
    async fn start(server: &Example) -> Self {
        Self(connect_async(address(server)).await.unwrap().0)
    }

    async fn report(&mut self) -> Value {
        serde_json::from_str(self.0.next().await.unwrap().unwrap().to_text().unwrap()).unwrap()
    }

    /// Reads on until the server closes the socket, and gives its code and reason.
    async fn end(&mut self) -> (CloseCode, String) {
        loop {
            if let Message::Close(Some(frame)) = self.0.next().await.unwrap().unwrap() {
                return (frame.code, frame.reason.to_string());
            }
        }
    }
}

#[tokio::test]
async fn one_flood_runs_at_a_time_and_ends_when_its_visitor_leaves() {
    let server = Example::server(&[]);
    let mut first = Flood::start(&server).await;
    while first.report().await["unprotected"]["in_flight"].as_u64().unwrap() < 50 {}
    let (code, reason) = Flood::start(&server).await.end().await;
    assert!(code == CloseCode::Policy && reason.contains("another flood"), "{reason}");

    assert!(server.metric("tokio_tasks").await > 50.0);
    drop(first);
    eventually("the requests to end", async || server.metric("tokio_tasks").await < 10.0).await;
    let requests = server.metric("sluice_requests_total").await;
    sleep(Duration::from_millis(500)).await;
    assert_eq!(server.metric("sluice_requests_total").await, requests);
    assert_eq!(Flood::start(&server).await.report().await["workers"], 8);
}

#[tokio::test]
async fn many_workers_do_not_raise_the_rate_without_bound() {
    let server = Example::server(&["--workers", "60000"]);
    let mut flood = Flood::start(&server).await;
    let mut report = flood.report().await;
    while report["seconds"].as_f64().unwrap() < 1.0 {
        report = flood.report().await;
    }
    assert_eq!(report["quiet_rate"], 1000.0);
    // At 1000 a second, about 100 requests of 100 ms are in flight. Without the bound it would be 7500.
    assert!(report["unprotected"]["in_flight"].as_u64().unwrap() < 1000, "{report}");
}

#[tokio::test]
async fn settings_out_of_bounds_end_the_flood() {
    let server = Example::server(&[]);
    for settings in [
        r#"{"load": 11, "work_ms": 100}"#,
        r#"{"load": 0, "work_ms": 100}"#,
        r#"{"load": 3, "work_ms": 60000}"#,
        "faster",
    ] {
        let mut flood = Flood::start(&server).await;
        flood.0.send(settings.into()).await.unwrap();
        let (code, reason) = flood.end().await;
        assert!(code == CloseCode::Policy && reason.starts_with("expected a load"), "{reason}");
    }
}

#[tokio::test]
async fn another_site_s_page_cannot_start_a_flood() {
    let server = Example::server(&[]);
    for origin in ["https://example.com", "null"] {
        let mut request = address(&server).into_client_request().unwrap();
        request.headers_mut().insert("origin", origin.parse().unwrap());
        let result = connect_async(request).await;
        assert!(matches!(result, Err(Error::Http(response)) if response.status() == 403));
    }
}
