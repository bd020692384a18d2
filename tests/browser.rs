//! The demo page in headless Chromium, driven over its DevTools socket. Run it with `scripts/test browser`.

#[path = "support/example.rs"]
#[expect(dead_code, reason = "other tests use the rest")]
mod example;

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use base64::Engine;
use example::{Example, eventually};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

struct Page {
    socket: WebSocketStream<MaybeTlsStream<tokio::net::TcpStream>>,
    requested: Vec<String>,
    browser: std::process::Child,
    _profile: tempfile::TempDir,
}

impl Page {
    async fn open(url: &str) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        let browser = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()))
            .args([
                "--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-sync",
                "--remote-debugging-port=0",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ])
            .args(is_root.then_some("--no-sandbox"))
            .args([format!("--user-data-dir={}", profile.path().display()), "about:blank".into()])
            .stderr(Stdio::null())
            .spawn()
            .expect("this test needs Chromium: scripts/test browser installs it");
        let mut address = None;
        eventually("Chromium", async || {
            let Some(port) = std::fs::read_to_string(profile.path().join("DevToolsActivePort"))
                .ok()
                .and_then(|text| Some(text.split_once('\n')?.0.to_owned()))
            else {
                return false;
            };
            let list = example::send(
                http::Request::get(format!("http://127.0.0.1:{port}/json"))
                    .body(String::new())
                    .unwrap(),
            )
            .await;
            let targets: Vec<Value> =
                serde_json::from_str(example::text(list).await.body()).unwrap();
            address = targets
                .iter()
                .find(|target| target["type"] == "page")
                .map(|page| page["webSocketDebuggerUrl"].as_str().unwrap().to_owned());
            address.is_some()
        })
        .await;
        let (socket, _) = tokio_tungstenite::connect_async(address.unwrap()).await.unwrap();
        let mut page = Self { socket, requested: Vec::new(), browser, _profile: profile };
        page.call("Network.enable", json!({})).await;
        page.call(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": 960, "height": 680, "deviceScaleFactor": 1, "mobile": false }),
        )
        .await;
        page.call("Page.navigate", json!({ "url": url })).await;
        eventually("the page", async || {
            page.run("document.querySelectorAll('option').length").await == 8
        })
        .await;
        page
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.socket
            .send(json!({ "id": 1, "method": method, "params": params }).to_string().into())
            .await
            .unwrap();
        loop {
            let message: Value =
                serde_json::from_str(self.socket.next().await.unwrap().unwrap().to_text().unwrap())
                    .unwrap();
            self.requested.extend(message["params"]["request"]["url"].as_str().map(str::to_owned));
            if message["id"] == 1 {
                return message["result"].clone();
            }
        }
    }

    async fn run(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true })).await
            ["result"]["value"]
            .clone()
    }

    /// How many passed, waited and were refused.
    async fn fire(&mut self, algorithm: &str, name: &str, button: &str) -> [u64; 3] {
        self.run(&format!("element('algorithm').value = '{algorithm}'; choose(); element('name').value = {}; element('{button}').click()", json!(name))).await;
        eventually("the volley", async || self.run("document.body.dataset.state").await == "done")
            .await;
        serde_json::from_value(
            self.run("['pass', 'delay', 'reject'].map(id => Number(element(id).textContent))")
                .await,
        )
        .unwrap()
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // TERM, so that it takes its own children down.
        let _ = Command::new("sh").args(["-c", &format!("kill {}", self.browser.id())]).status();
        let _ = self.browser.wait();
    }
}

#[tokio::test]
async fn the_demo_shows_the_limiter_at_work() {
    let server = Example::server(&[]);
    let mut page = Page::open(&format!("{}/demo", server.url)).await;

    // More waiters than a browser has connections.
    assert_eq!(page.fire("waiting-bucket", "alice", "burst").await, [5, 10, 5]);
    assert_eq!(page.run("document.querySelectorAll('#timeline g').length").await, 20);
    if let Ok(path) = std::env::var("SCREENSHOT") {
        let picture = page.call("Page.captureScreenshot", json!({})).await;
        std::fs::write(
            path,
            base64::prelude::BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap(),
        )
        .unwrap();
    }
    for (algorithm, expected) in [
        ("token-bucket", [5, 0, 15]),
        ("leaky-bucket", [1, 10, 9]),
        ("fixed-window", [8, 0, 12]),
        ("sliding-window", [8, 0, 12]),
        ("concurrency", [4, 8, 8]),
    ] {
        assert_eq!(page.fire(algorithm, "alice", "burst").await, expected, "{algorithm}");
    }
    assert!(matches!(page.fire("warm-up", "alice", "burst").await, [1, 5..19, _]));
    assert!(matches!(page.fire("sliding-log", "alice", "steady").await, [16, 0, 14]));

    let markup = "<img src=x onerror=document.title=1>";
    page.fire("token-bucket", markup, "burst").await;
    assert!(page.run("element('refused').textContent").await.as_str().unwrap().contains(markup));
    assert_eq!(
        page.run("[document.images.length, document.title]").await,
        json!([0, "tower-sluice demo"])
    );
    assert!(
        page.requested.len() > 10
            && page
                .requested
                .iter()
                .all(|url| url.starts_with(&server.url) || url.starts_with("data:")),
        "{:?}",
        page.requested
    );
}
