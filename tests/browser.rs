//! The demo page in headless Chromium, driven over its DevTools socket. Run it with `scripts/test browser`.
//!
//! With `SCREENSHOTS=FOLDER` it keeps pictures of both views there: wide and on a phone, light and dark.

#[path = "support/example.rs"]
mod example;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::Engine;
use example::{Example, eventually};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

const DESKTOP_WIDTH: u32 = 1000;
const PHONE_WIDTH: u32 = 320;

/// The tests depend on timing, and two browsers at once would crowd a small machine.
static ONE_BROWSER: Mutex<()> = Mutex::const_new(());

struct Page {
    socket: WebSocketStream<MaybeTlsStream<tokio::net::TcpStream>>,
    requested: Vec<String>,
    exceptions: Vec<Value>,
    browser: std::process::Child,
    _profile: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Page {
    async fn open(url: &str) -> Self {
        let turn = ONE_BROWSER.lock().await;
        let profile = tempfile::tempdir().unwrap();
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        let browser = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()))
            .args([
                "--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--hide-scrollbars",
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
        let mut page = Self {
            socket,
            requested: Vec::new(),
            exceptions: Vec::new(),
            browser,
            _profile: profile,
            _turn: turn,
        };
        page.call("Network.enable", json!({})).await;
        page.call("Runtime.enable", json!({})).await;
        page.resize(DESKTOP_WIDTH).await;
        page.call("Page.navigate", json!({ "url": url })).await;
        eventually("the page", async || {
            page.run("Boolean(element('about')?.textContent)").await == true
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
            if message["method"] == "Runtime.exceptionThrown" {
                self.exceptions.push(message["params"].clone());
            }
            if message["id"] == 1 {
                return message["result"].clone();
            }
        }
    }

    /// The script may use `element(id)`, and may give a promise.
    async fn run(&mut self, script: &str) -> Value {
        let script = format!("{{ const element = id => document.getElementById(id); {script} }}");
        let params = json!({ "expression": script, "returnByValue": true, "awaitPromise": true, "userGesture": true });
        let result = self.call("Runtime.evaluate", params).await;
        assert!(result["exceptionDetails"].is_null(), "{script}: {result}");
        result["result"]["value"].clone()
    }

    async fn text(&mut self, selector: &str) -> String {
        let script = format!("document.querySelector({}).innerText", json!(selector));
        self.run(&script).await.as_str().unwrap().to_owned()
    }

    async fn wait_for_text(&mut self, selector: &str, part: &str) {
        eventually(part, async || self.text(selector).await.contains(part)).await;
    }

    async fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            "ArrowRight" => (39, ""),
            _ => panic!("no code for {key}"),
        };
        for (kind, text) in [("keyDown", text), ("keyUp", "")] {
            let event =
                json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text });
            self.call("Input.dispatchKeyEvent", event).await;
        }
    }

    async fn double_click(&mut self, id: &str) {
        let script =
            format!("const box = element('{id}').getBoundingClientRect(); [box.x + 9, box.y + 9]");
        let point = self.run(&script).await;
        for count in [1, 2] {
            for kind in ["mousePressed", "mouseReleased"] {
                let event = json!({ "type": kind, "x": point[0], "y": point[1], "button": "left", "clickCount": count });
                self.call("Input.dispatchMouseEvent", event).await;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn choose(&mut self, rule: &str) {
        self.run(&format!("element('rule').value = '{rule}'; element('rule').onchange()")).await;
    }

    /// Replaces the text in one of the rule's fields.
    async fn enter(&mut self, field: &str, text: &str) {
        self.run(&format!(
            "const input = document.querySelector('[name={field}]'); input.focus(); input.select()"
        ))
        .await;
        self.call("Input.insertText", json!({ "text": text })).await;
    }

    async fn resize(&mut self, width: u32) {
        let screen =
            json!({ "width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
        self.run("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            .await;
    }

    /// Checks that the view fits a desktop and a phone, and keeps its pictures if they are asked for.
    async fn check_layout(&mut self, view: &str) {
        for (screen, width) in [("phone", PHONE_WIDTH), ("desktop", DESKTOP_WIDTH)] {
            self.resize(width).await;
            assert_eq!(self.run("document.documentElement.scrollWidth").await, width, "{view}");
            let Some(folder) = std::env::var_os("SCREENSHOTS") else { continue };
            for scheme in ["dark", "light"] {
                let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
                self.call("Emulation.setEmulatedMedia", json!({ "features": features })).await;
                let path = Path::new(&folder).join(format!("{view}-{screen}-{scheme}.png"));
                std::fs::write(path, self.picture(width).await).unwrap();
            }
        }
    }

    async fn picture(&mut self, width: u32) -> Vec<u8> {
        let height = self.run("document.body.offsetHeight").await;
        let clip = json!({ "x": 0, "y": 0, "width": width, "height": height, "scale": 1 });
        let params = json!({ "clip": clip, "captureBeyondViewport": true });
        let picture = self.call("Page.captureScreenshot", params).await;
        base64::prelude::BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap()
    }

    fn assert_is_self_contained(&self, server: &Example) {
        let is_own = |url: &String| url.starts_with(&server.url) || url.starts_with("data:");
        assert!(
            self.requested.len() > 5 && self.requested.iter().all(is_own),
            "{:?}",
            self.requested
        );
        assert!(self.exceptions.is_empty(), "{:?}", self.exceptions);
    }

    async fn fire(&mut self, rule: &str, name: &str, button: &str) -> [u64; 3] {
        self.choose(rule).await;
        self.run(&format!("element('name').value = {}", json!(name))).await;
        self.click_and_count(button).await
    }

    async fn click_and_count(&mut self, button: &str) -> [u64; 3] {
        self.run(&format!("element('{button}').click()")).await;
        self.outcomes().await
    }

    /// Waits for the volley's end, and tells how many passed, waited and were refused.
    async fn outcomes(&mut self) -> [u64; 3] {
        eventually("the volley", async || {
            self.run("element('limits-view').dataset.state").await == "done"
        })
        .await;
        serde_json::from_value(
            self.run("['pass', 'delay', 'reject'].map(id => Number(element(id).textContent))")
                .await,
        )
        .unwrap()
    }

    /// The figure that the second view shows for a tenant, under that heading.
    async fn figure(&mut self, side: &str, tenant: &str, heading: &str) -> Option<u32> {
        let headings = self.text(&format!("#{side} thead tr")).await;
        let row = self.text(&format!("#{side} [data-tenant={tenant}]")).await;
        let column = headings.split('\t').position(|text| text == heading).unwrap();
        first_number(row.split('\t').nth(column).unwrap())
    }

    /// Waits until the second view shows a limit a little above the 8 workers, and this much work.
    async fn wait_for_level(&mut self, work_ms: u32) {
        eventually("the limit to find its level", async || {
            let summary = self.text("#protected [data-summary]").await;
            let (limit, learnt) = summary.split_once('.').unwrap();
            first_number(limit).is_some_and(|limit| (9..=14).contains(&limit))
                && first_number(learnt).is_some_and(|ms| ms.abs_diff(work_ms) < work_ms / 4)
        })
        .await;
    }
}

/// Each request of a flood is a task of the server.
async fn wait_for_no_traffic(server: &Example) {
    eventually("the flood to end", async || server.metric("tokio_tasks").await < 20.0).await;
}

fn first_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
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
    assert_eq!(page.run("document.querySelectorAll('#timeline .request').length").await, 20);
    page.check_layout("limits").await;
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
    page.assert_is_self_contained(&server);
}

#[tokio::test]
async fn a_flood_spares_the_quiet_tenant_only_behind_the_layer() {
    let server = Example::server(&[]);
    let mut page = Page::open(&format!("{}/demo", server.url)).await;

    // By keyboard alone: to the second view's link, and from there to its button.
    for key in ["Tab", "Tab", "Enter"] {
        page.press(key).await;
    }
    page.wait_for_text("main", "Start the flood").await;
    page.check_layout("overload-unstarted").await;
    let started = tokio::time::Instant::now();
    for key in ["Tab", "Enter"] {
        page.press(key).await;
    }
    page.wait_for_text("#flood-status", "8 workers can serve 80 requests a second").await;
    assert!(page.text("#flood-status").await.contains("you send 240"));

    // The second round makes the work slower while the flood runs.
    for (work_ms, keys) in [(100, &[][..]), (200, &["Tab", "Tab", "ArrowRight"])] {
        for key in keys {
            page.press(key).await;
        }
        page.wait_for_level(work_ms).await;
        tokio::time::sleep(Duration::from_secs(10)).await;
        // The noisy tenant gets the capacity, less the quiet tenant's 6 requests a second.
        let noisy_share = 100 * (8000 / work_ms - 6) / 240;
        let expected = [
            ("protected", "quiet", "Served", 100..=100),
            ("protected", "quiet", "Latency", work_ms..=work_ms * 2),
            ("protected", "noisy", "Served", noisy_share * 4 / 5..=noisy_share * 6 / 5),
            ("protected", "noisy", "Gave up", 0..=0),
            ("unprotected", "quiet", "Gave up", 90..=100),
            ("unprotected", "noisy", "Refused", 0..=0),
        ];
        // The tables cover only 3 s, so we may have to wait out a dip of the limit.
        eventually("the tables to show the expected figures", async || {
            for (side, tenant, heading, range) in &expected {
                let figure = page.figure(side, tenant, heading).await;
                if !figure.is_some_and(|figure| range.contains(&figure)) {
                    return false;
                }
            }
            true
        })
        .await;
    }
    let points = page.run("document.querySelector('#protected svg .limit').points.length").await;
    assert!(points.as_u64().unwrap() > 50, "{points}");

    // The server ends the flood, though the visitor stays.
    assert!(server.metric("tokio_tasks").await > 100.0);
    tokio::time::sleep_until(started + Duration::from_secs(58)).await;
    assert_eq!(page.text("#flood").await, "Stop");
    page.run("document.activeElement.blur()").await;
    page.check_layout("overload").await;
    page.wait_for_text("#flood-status", "The minute is up").await;
    wait_for_no_traffic(&server).await;
    page.assert_is_self_contained(&server);
}

#[tokio::test]
async fn a_flood_can_be_left_and_copes_with_no_limit_or_no_server() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(policy.path(), "# no limits").unwrap();
    let server = Example::server(&["--policy", policy.path().to_str().unwrap()]);
    let mut page = Page::open(&format!("{}/demo#overload", server.url)).await;
    page.run("element('flood').click()").await;
    page.wait_for_text("#protected", "no limit to draw").await;

    // A flood that has just been stopped does not stand in the way of the next.
    page.run("element('flood').click(); element('flood').click()").await;
    page.wait_for_text("#flood-status", "8 workers").await;

    // Going to the other view ends the flood.
    eventually("a long queue", async || server.metric("tokio_tasks").await > 100.0).await;
    page.run("location.hash = '#limits'").await;
    wait_for_no_traffic(&server).await;

    page.run("location.hash = '#overload'; element('flood').click()").await;
    page.wait_for_text("#flood-status", "8 workers").await;
    drop(server);
    page.wait_for_text("main", "The server is out of reach").await;
    assert_eq!(page.text("#flood").await, "Start the flood");
}

#[tokio::test]
async fn a_rule_s_numbers_can_be_changed_and_nonsense_gets_a_message() {
    let server = Example::server(&[]);
    let mut page = Page::open(&format!("{}/demo", server.url)).await;
    page.choose("token-bucket").await;
    assert!(page.text("#about").await.contains("2/s, with a burst of 5"));
    page.enter("rate", "1/h").await;
    page.enter("burst", "12").await;
    assert!(page.text("#about").await.contains("1/h, with a burst of 12"));
    assert_eq!(page.click_and_count("burst").await, [12, 0, 8]);
    assert_eq!(page.click_and_count("burst").await, [0, 0, 20]);
    // The server's own policy has not changed.
    assert!(server.get("/try/token-bucket/alice").await.status().is_success());

    for (field, nonsense) in
        [("burst", "-3"), ("burst", "0"), ("burst", "<b>many"), ("rate", "fast")]
    {
        page.enter("burst", "12").await;
        page.enter(field, nonsense).await;
        assert_eq!(page.click_and_count("burst").await, [0, 0, 0]);
        let message = page.text("#volley-problem").await;
        assert!(message.contains(&format!("`{field}`")) && !message.contains("line"), "{message}");
    }
    page.check_layout("limits-mistake").await;
    page.enter("rate", "2/h").await;
    assert_eq!(page.click_and_count("burst").await, [12, 0, 8]);
    assert_eq!(page.run("element('volley-problem').hidden").await, true);
    page.assert_is_self_contained(&server);
}

#[tokio::test]
async fn captions_follow_the_policy_file() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    let write = |rate: &str| {
        let rule = format!(
            "[[rule]]\nname = 'login'\nroute = 'POST /login'\nkey = 'ip'\nrate = '{rate}'\nunless = 'header:x-own=hunter'"
        );
        std::fs::write(policy.path(), rule).unwrap();
    };
    write("3/h");
    let server = Example::server(&["--policy", policy.path().to_str().unwrap()]);
    let mut page = Page::open(&format!("{}/demo", server.url)).await;
    assert!(page.text("#about").await.contains("3/h"));
    assert_eq!(page.click_and_count("burst").await, [3, 0, 17]);
    assert!(!server.get("/demo/rules").await.body().contains("hunter"));
    assert!(page.text("#about").await.contains("more settings"));
    // The layer refuses this for lack of a store.
    write("3/week");
    page.wait_for_text("main", "The policy file cannot be used").await;
    assert!(page.text("#about").await.contains("3/h"));
    write("7/h");
    page.wait_for_text("#about", "7/h").await;
    assert_eq!(page.run("document.querySelector('[name=rate]').value").await, "7/h");
    assert!(!page.text("main").await.contains("cannot be used"));
}

#[tokio::test]
async fn the_bare_address_and_a_trailing_slash_lead_to_the_demo() {
    let server = Example::server(&[]);
    for path in ["/", "/demo/"] {
        let mut page = Page::open(&format!("{}{path}", server.url)).await;
        assert_eq!(page.run("location.pathname").await, "/demo");
    }
    assert_eq!(server.get("/").await.body(), "ok\n");
}

#[tokio::test]
async fn a_double_click_is_one_run_and_a_second_flood_is_told_of_the_first() {
    let server = Example::server(&[]);
    let mut page = Page::open(&format!("{}/demo", server.url)).await;
    page.choose("fixed-window").await;
    page.double_click("burst").await;
    assert_eq!(page.outcomes().await, [8, 0, 12]);

    page.run("location.hash = '#overload'").await;
    page.wait_for_text("main", "Start the flood").await;
    page.double_click("flood").await;
    page.wait_for_text("#flood-status", "8 workers").await;
    assert_eq!(page.text("#flood").await, "Stop");

    page.run("void (window.second = open(location.href))").await;
    let is_loaded = "Boolean(second.document.getElementById('about')?.textContent)";
    eventually("the second tab", async || page.run(is_loaded).await == true).await;
    page.run("second.document.getElementById('flood').click()").await;
    let problems =
        "[...second.document.querySelectorAll('[role=alert]')].map(it => it.textContent).join('')";
    eventually("its message", async || page.run(problems).await != "").await;
    let message = page.run(problems).await;
    assert!(
        message.as_str().unwrap().starts_with("The flood cannot run: another flood"),
        "{message}"
    );
}

#[tokio::test]
async fn a_stopped_server_gets_a_plain_message_that_clears() {
    let server = Example::server(&[]);
    let address = server.url.replace("http://", "");
    let mut page = Page::open(&format!("{}/demo", server.url)).await;
    drop(server);
    assert_eq!(page.click_and_count("burst").await, [0, 0, 0]);
    let text = page.text("main").await;
    assert!(text.contains("The server is out of reach") && !text.contains("fetch"), "{text}");

    let _server = Example::start("server", &["--listen", &address]);
    let is_clear = "[...document.querySelectorAll('[role=alert]')].every(it => it.hidden)";
    eventually("the message to clear", async || page.run(is_clear).await == true).await;
    assert_eq!(page.click_and_count("burst").await, [5, 10, 5]);
}
