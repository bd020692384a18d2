//! `examples/llm_gateway`, over real sockets.

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

use crate::harness::header;
use crate::support::example::{Example, eventually, send, text};

/// The example, and the folder of its SQLite file.
struct Gateway(Example, tempfile::TempDir);

impl Gateway {
    fn start() -> Self {
        Self::in_folder(tempfile::tempdir().unwrap())
    }

    fn in_folder(folder: tempfile::TempDir) -> Self {
        let url = format!("sqlite://{}/gateway.db", folder.path().display());
        Self(Example::start("llm_gateway", &["127.0.0.1:0", "--store", &url]), folder)
    }

    /// With `kill -9`.
    fn restart(self) -> Self {
        drop(self.0);
        Self::in_folder(self.1)
    }

    async fn call(&self, key: &str, method: &str, path: &str) -> Response<Incoming> {
        self.call_with(key, method, path, "").await
    }

    async fn call_with(
        &self,
        key: &str,
        method: &str,
        path: &str,
        body: &str,
    ) -> Response<Incoming> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.0.url));
        send(
            request
                .header("authorization", format!("Bearer {key}-key"))
                .body(body.to_owned())
                .unwrap(),
        )
        .await
    }

    async fn generate(&self, key: &str) -> Response<Incoming> {
        self.call(key, "POST", "/v1/generate").await
    }

    async fn usage(&self, key: &str) -> Value {
        json_of(self.call(key, "GET", "/v1/usage").await).await
    }
}

async fn json_of(response: Response<Incoming>) -> Value {
    serde_json::from_str(text(response).await.body()).unwrap()
}

#[tokio::test]
async fn it_settles_also_when_the_client_leaves() {
    let gateway = Gateway::start();
    let used = async |rule| gateway.usage("free").await[rule]["used"].as_u64().unwrap();
    text(gateway.generate("free").await).await;
    eventually("the settlement", async || {
        (used("tokens").await, used("monthly").await) == (50, 50)
    })
    .await;
    let mut reply = gateway.generate("free").await;
    reply.frame().await.unwrap().unwrap();
    drop(reply);
    eventually("the settlement", async || (51..100).contains(&used("tokens").await)).await;
}

#[tokio::test]
async fn passes_and_refusals_have_openai_s_headers_for_each_rule_s_plan() {
    let gateway = Gateway::start();
    let numbers = |response: &Response<Incoming>| {
        ["limit-requests", "limit-tokens", "remaining-tokens"]
            .map(|name| header(response, &format!("x-ratelimit-{name}")).to_owned())
    };
    let open = [gateway.generate("free").await, gateway.generate("free").await];
    assert_eq!(numbers(&open[0]), ["20", "1000", "600"]);
    assert_eq!(header(&open[0], "x-ratelimit-reset-requests"), "3.000s");
    let refused = gateway.generate("free").await;
    assert_eq!(
        (refused.status().as_u16(), numbers(&refused)),
        (429, ["20", "1000", "200"].map(String::from))
    );
    assert_eq!(json_of(refused).await["error"]["code"], "rate_limit_exceeded");

    assert_eq!(numbers(&gateway.generate("pro").await), ["600", "90000", "89600"]);
    assert_eq!(numbers(&gateway.generate("raised").await), ["50", "1000", "600"]);
    assert_eq!(numbers(&gateway.generate("staff").await), ["", "", ""]);
    assert_eq!(gateway.usage("staff").await["tokens"], "unlimited");
}

#[tokio::test]
async fn the_month_ends_on_the_customer_s_billing_day() {
    let gateway = Gateway::start();
    let _open = gateway.generate("pro").await;
    let left = gateway.usage("pro").await["monthly"]["reset_seconds"].as_i64().unwrap();
    // A minute more, since the test and the server read the clock at different times.
    let end = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(left + 60);
    let in_japan = jiff::tz::Offset::constant(9).to_datetime(end);
    assert_eq!((in_japan.day(), in_japan.hour()), (17, 0));
}

#[tokio::test]
async fn support_can_block_and_reset() {
    let gateway = Gateway::start();
    let admin = async |path| gateway.call("admin", "POST", &format!("/admin/{path}")).await;
    assert_eq!(gateway.call("free", "POST", "/admin/reset/requests/ada").await.status(), 401);
    assert_eq!(admin("block/requests/free-key/600").await.status(), 404);
    assert_eq!(admin("block/requests/ada/600").await.status(), 204);
    let refused = gateway.generate("free").await;
    assert!((590..=600).contains(&header(&refused, "retry-after").parse().unwrap()));
    assert_eq!(json_of(refused).await["error"]["code"], "account_suspended");
    assert_eq!(gateway.generate("pro").await.status(), 200);

    assert_eq!(json_of(admin("reset/requests/alan").await).await, json!({ "found": false }));
    assert_eq!(json_of(admin("reset/requests/ada").await).await, json!({ "found": true }));
    assert_eq!(gateway.generate("free").await.status(), 200);
    assert_eq!(
        [admin("reset/nothing/ada").await.status(), admin("reset/model/ada").await.status()],
        [404, 400]
    );
}

#[tokio::test]
async fn support_lists_and_lifts_a_ban_on_an_unlimited_key_and_the_month_is_kept() {
    let gateway = Gateway::start();
    let admin = async |method, path| gateway.call("admin", method, &format!("/admin/{path}")).await;
    text(gateway.generate("free").await).await;
    let used = async || gateway.usage("free").await["monthly"]["used"].clone();
    eventually("the settlement", async || used().await == 50).await;
    for path in ["block/monthly/staff/600", "block/monthly/ada/60"] {
        assert_eq!(admin("POST", path).await.status(), 204);
    }
    assert_eq!(gateway.generate("staff").await.status(), 429);
    let list = json_of(admin("GET", "blocked").await).await;
    let rows = list["blocked"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["rule"], it["key"], it["kind"]]));
    assert_eq!(
        Value::from_iter(rows),
        json!([["monthly", "staff", "ban"], ["monthly", "ada", "ban"]])
    );
    for path in ["unblock/monthly/staff", "unblock/monthly/ada"] {
        assert_eq!(json_of(admin("POST", path).await).await, json!({ "found": true }));
    }
    assert_eq!(json_of(admin("GET", "blocked").await).await["blocked"], json!([]));
    assert_eq!((gateway.generate("staff").await.status().as_u16(), used().await), (200, json!(50)));
}

#[tokio::test]
async fn each_model_in_the_body_has_its_own_limit() {
    let gateway = Gateway::start();
    let ask = async |key, body: &str| gateway.call_with(key, "POST", "/v1/generate", body).await;
    let large = r#"{"model": "large", "prompt": "hello"}"#;
    for _ in 0..3 {
        assert_eq!(ask("pro", large).await.status(), 200);
    }
    assert_eq!(json_of(ask("pro", large).await).await["error"]["type"], "model");
    for (key, body, expected) in [
        ("pro", r#"{"model": "small"}"#, 200),
        ("free", large, 200),
        ("pro", r#"{"model": "Large"}"#, 404),
        ("pro", r#"{"model": "small", "model": "large"}"#, 400),
        ("unknown", "{", 401),
    ] {
        assert_eq!(ask(key, body).await.status(), expected, "{body}");
    }
}

#[tokio::test]
async fn the_month_and_a_ban_outlast_a_crash() {
    let gateway = Gateway::start();
    text(gateway.generate("free").await).await;
    let used = async |gateway: &Gateway| gateway.usage("free").await["monthly"]["used"].clone();
    eventually("the settlement", async || used(&gateway).await == 50).await;
    assert_eq!(gateway.call("admin", "POST", "/admin/block/requests/ada/600").await.status(), 204);

    let gateway = gateway.restart();
    let refused = gateway.generate("free").await;
    assert_eq!(json_of(refused).await["error"]["code"], "account_suspended");
    assert_eq!(gateway.call("admin", "POST", "/admin/reset/requests/ada").await.status(), 200);
    assert_eq!(used(&gateway).await, 50);
}
