use std::sync::{Arc, Mutex};

use http::{Request, Response};
use tokio::time::Instant;
use tower::retry::Retry;
use tower::retry::budget::TpsBudget;
use tower::{ServiceExt, service_fn};
use tower_sluice::RetryPolicy;

use crate::harness::{bucket, limiter, manual, ms};

/// The milliseconds between tries, against a server that always answers the same.
async fn gaps(
    policy: RetryPolicy,
    method: &str,
    status: u16,
    headers: &'static [(&str, &str)],
) -> Vec<u128> {
    let tries = Arc::new(Mutex::new(Vec::new()));
    let server = service_fn(|_| async {
        tries.lock().unwrap().push(Instant::now());
        headers
            .iter()
            .fold(Response::builder().status(status), |response, (name, value)| {
                response.header(*name, *value)
            })
            .body(())
    });
    let response = Retry::new(policy, server)
        .oneshot(Request::builder().method(method).body(()).unwrap())
        .await
        .unwrap();
    assert_eq!(response.status(), status);
    let tries = tries.lock().unwrap();
    assert_eq!(tries.last().unwrap().elapsed(), ms(0), "it waited before giving up");
    tries.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect()
}

#[tokio::test(start_paused = true)]
async fn it_waits_as_the_server_asks_or_else_backs_off() {
    fastrand::seed(1);
    const DATE: (&str, &str) = ("date", "Wed, 21 Oct 2026 07:28:00 GMT");
    const DATED: &[(&str, &str)] = &[DATE, ("retry-after", "Wed, 21 Oct 2026 07:28:07 GMT")];
    for (headers, least) in [
        (&[("retry-after", "1"), ("retry-after-ms", "250")][..], 250),
        (&[("retry-after", "3")], 3000),
        (DATED, 7000),
        (&[("retry-after", "7.5")], 7500),
        (&[("retry-after-ms", "1250.5")], 1250),
        (&[("ratelimit", r#""day";r=40;t=900, "min";r=0;t=7"#)], 7000),
        (&[("ratelimit", "limit=10, remaining=0, reset=6")], 6000),
        (&[("ratelimit-reset", "5")], 5000),
        (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "4.5")], 4500),
        (&[DATE, ("x-ratelimit-reset", "1792567688")], 8000),
        (&[DATE, ("x-ratelimit-reset", "1792567688500")], 8500),
    ] {
        let gaps = gaps(RetryPolicy::new().max_attempts(2), "POST", 429, headers).await;
        assert!(matches!(gaps[..], [gap] if (least..=least + 100).contains(&gap)), "{gaps:?}");
    }
    let gaps = gaps(RetryPolicy::new(), "GET", 503, &[("retry-after", "soon")]).await;
    assert!(matches!(gaps[..], [50..=100, 100..=200, 200..=400]), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn it_keeps_to_its_bounds() {
    let new = RetryPolicy::new;
    assert_eq!(gaps(new(), "POST", 503, &[]).await.len(), 0);
    assert_eq!(gaps(new(), "GET", 500, &[]).await.len(), 0);
    assert_eq!(gaps(new(), "GET", 429, &[("retry-after", "99999999999999999999")]).await.len(), 0);
    assert_eq!(gaps(new().max_attempts(99), "GET", 429, &[("retry-after", "12")]).await.len(), 2);
    assert_eq!(
        gaps(new().budget(TpsBudget::new(ms(1000), 0, 0.0)), "GET", 429, &[]).await.len(),
        0
    );
}

#[cfg(all(feature = "axum", feature = "tonic"))]
#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_clients_all_finish() {
    use crate::harness::{bucket, per_ip, policy};
    let layer =
        tower_sluice::RateLimitLayer::new(policy([per_ip(bucket(100).burst(10))]).build().unwrap());
    let server =
        crate::servers::serve(axum::Router::new().fallback("ok").layer(layer.clone())).await;
    let client = async |_| {
        let http =
            hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
                .build_http();
        let request = Request::post(format!("http://{server}/")).body(String::new()).unwrap();
        Retry::new(RetryPolicy::new().max_attempts(10), http)
            .oneshot(request)
            .await
            .unwrap()
            .status()
    };
    assert!(
        futures_util::future::join_all((0..100).map(client))
            .await
            .iter()
            .all(|status| *status == 200)
    );
    let extra = layer.snapshot().rules[0].rejected;
    println!("{extra} extra requests");
    assert!(extra <= 400);
}

#[tokio::test]
async fn only_a_spent_quota_s_reset_time_pauses_a_limiter() {
    for (status, headers, pause) in [
        (429, &[("retry-after", "7.5")][..], Some(7500)),
        (429, &[("ratelimit", r#""api";r=0;t=7"#)], Some(7000)),
        (429, &[("x-ratelimit-reset", "9999999999999999999999")], Some(60_000)),
        (429, &[("x-ratelimit-remaining", "4999"), ("x-ratelimit-reset", "3600")], None),
        (503, &[("x-ratelimit-reset", "3600")], None),
        (
            429,
            &[("retry-after", "-1"), ("ratelimit", "t=;r=NaN"), ("x-ratelimit-reset", "inf")],
            None,
        ),
    ] {
        let (limiter, _) = limiter(manual(bucket(1)));
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        let status = status.try_into().unwrap();
        let has_paused = limiter.pause_as_asked((), status, &headers, ms(60_000)).await.unwrap();
        let wait = limiter.usage(()).await.unwrap().wait();
        assert_eq!(
            (has_paused, wait),
            (pause.is_some(), Some(ms(pause.unwrap_or(0)))),
            "{headers:?}"
        );
    }
}
