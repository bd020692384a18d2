//! The login and gateway examples under overlapping requests: over real sockets, in memory and in Redis.

use futures_util::future::join_all;
use http::{Request, Response};
use serde_json::{Value, json};

use crate::support::example::{Example, eventually, send, text};
use crate::support::redis::Server;

/// The example in memory, and in `redis`.
fn in_both_stores(name: &str, redis: &Server) -> [Example; 2] {
    ["memory", &redis.url()].map(|url| Example::start(name, &["127.0.0.1:0", "--store", url]))
}

fn retry_after<B>(response: &Response<B>) -> Option<u64> {
    Some(response.headers().get("retry-after")?.to_str().unwrap().parse().unwrap())
}

fn has_keys(redis: &Server, rule: &str) -> bool {
    !redis.run::<Vec<String>>(&format!("KEYS sluice:*:{rule}:*")).is_empty()
}

#[tokio::test]
async fn login_locks_nobody_out_without_a_failure() {
    let redis = Server::start();
    for example in in_both_stores("login", &redis) {
        let login = async |password: &str| {
            let request = Request::post(format!("{}/login", example.url))
                .header("content-type", "application/x-www-form-urlencoded");
            send(request.body(format!("user=alice&password={password}")).unwrap()).await
        };
        // More than either rule allows, by name or by address.
        let overlapping = join_all((0..40).map(|_| login("wonderland"))).await;
        let retry_times: Vec<_> = overlapping.iter().filter_map(retry_after).collect();
        assert!(
            !retry_times.is_empty() && retry_times.iter().all(|time| *time == 1),
            "{retry_times:?}"
        );
        assert_eq!(login("wonderland").await.status(), 200);

        for _ in 0..3 {
            assert_eq!(login("guess").await.status(), 401);
        }
        assert_eq!(retry_after(&login("wonderland").await), Some(60));
    }
    assert!(has_keys(&redis, "per-user"));
}

#[tokio::test]
async fn the_gateway_says_out_of_quota_only_when_the_month_is_spent() {
    let redis = Server::start();
    for example in in_both_stores("llm_gateway", &redis) {
        let call = async |method: &str, path: &str| {
            let request =
                Request::builder().method(method).uri(format!("{}/v1/{path}", example.url));
            send(request.header("authorization", "Bearer trial-key").body(String::new()).unwrap())
                .await
        };
        let body =
            async |response| serde_json::from_str::<Value>(text(response).await.body()).unwrap();
        let month = async || {
            let usage = &body(call("GET", "usage").await).await["monthly"];
            json!([usage["used"], usage["held"], usage["remaining"]])
        };
        // The month has 600 tokens. A reply holds 400, and uses 50.
        for replies in 1..=5 {
            let streaming = call("POST", "generate").await;
            assert_eq!(streaming.status(), 200);
            if replies == 1 {
                let refused = call("POST", "generate").await;
                assert_eq!((retry_after(&refused), month().await), (Some(1), json!([0, 400, 200])));
                assert_eq!(body(refused).await["error"]["code"], "rate_limit_exceeded");
            }
            text(streaming).await;
            let settled = json!([50 * replies, 0, 600 - 50 * replies]);
            eventually("the settlement", async || month().await == settled).await;
        }
        assert_eq!(
            body(call("POST", "generate").await).await["error"]["code"],
            "insufficient_quota"
        );
    }
    assert!(has_keys(&redis, "monthly"));
}
