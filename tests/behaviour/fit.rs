//! The crates that apps already have: their exporter, their configuration and their HTTP client.

use axum::Router;
use figment::providers::Format;
use serde::Deserialize;
use serde_json::json;
use tower::{ServiceBuilder, ServiceExt};
use tower_sluice::{Key, Limit, Policy, Rate, RateLimitLayer, RetryPolicy};

use crate::harness::*;

#[tokio::test]
async fn axum_prometheus_exports_our_series_beside_its_own() {
    let (exporter, page) = axum_prometheus::PrometheusMetricLayer::pair();
    let layer = App::with(policy([once(Key::ip())]), |layer| layer.metrics("fit")).layer;
    let app = Router::new().fallback("ok").layer(layer.clone()).layer(exporter);
    for _ in 0..3 {
        app.clone().oneshot(get("/").body(String::new()).unwrap()).await.unwrap();
    }
    layer.publish_metrics();
    let page = page.render();
    for line in [
        r#"sluice_requests_total{rule="once",outcome="reject",layer="fit"} 2"#,
        r#"sluice_response_seconds_count{layer="fit"} 1"#,
        "# HELP sluice_keys Keys held in memory.",
        "axum_http_requests_total",
    ] {
        assert!(page.contains(line), "{line} is not in {page}");
    }
}

#[derive(Deserialize)]
struct Settings {
    outbound: Rate,
    limits: Policy,
}

#[test]
fn a_policy_and_a_rate_are_read_from_any_serde_source() {
    let yaml = "outbound: 5 per minute\nlimits:\n  exempt: /healthz\n  headers: ~\n  rule:\n    - name: a\n      key: [ip, host]\n      \
                rate: 2/h\n      burst:\n      plan: 'header:plan'\n      plans: { Pro: { rate: 3/h } }\n";
    let rule = json!({ "name": "a", "key": ["ip", "host"], "rate": "2/h", "burst": null, "plan": "header:plan", "plans": { "Pro": { "rate": "3/h" } } });
    let json = json!({ "outbound": "5/min", "limits": { "exempt": ["/healthz"], "rule": [rule] } })
        .to_string();
    let from_yaml = config::Config::builder()
        .add_source(config::File::from_str(yaml, config::FileFormat::Yaml));
    let sources: [Settings; 3] = [
        serde_json::from_str(&json).unwrap(),
        figment::Figment::from(figment::providers::Json::string(&json)).extract().unwrap(),
        from_yaml.build().unwrap().try_deserialize().unwrap(),
    ];
    for Settings { outbound, limits } in sources {
        assert_eq!(outbound, Rate::per_minute(5));
        let app = App::new([]);
        app.layer.reload(limits).unwrap();
        let to = |host, path| get(path).header("host", host);
        let requests: [&dyn Fn() -> _; 3] =
            [&|| to("a", "/"), &|| to("b", "/").header("plan", "Pro"), &|| to("a", "/healthz")];
        assert_eq!(requests.map(|request| app.passing(9, request)), [2, 3, 9]);
    }
}

#[test]
fn mistakes_in_a_serde_source_get_the_file_s_messages() {
    let rule = |word: &str, value| json!({ "rule": [{ "name": "a", "key": "ip", "rate": "5/s", word: value }] });
    for (policy, expected) in [
        (
            rule("brust", json!(5)),
            r#"policy: rule "a": unknown word "brust"; did you mean "burst"?"#,
        ),
        (rule("burst", json!(0)), r#"policy: rule "a": `burst` is 0, expected 1 to"#),
        (
            rule("max_wait", json!("1\nburst = 7")),
            r#"policy: rule "a": `max_wait` is "1\nburst = 7""#,
        ),
        (json!(["a"]), "policy: expected a table"),
        (json!(null), "policy: expected a table"),
    ] {
        let error = Policy::deserialize(policy).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    for rate in ["5/fortnight", "5/0s"] {
        assert!(Rate::deserialize(json!(rate)).unwrap_err().to_string().contains("a period"));
    }
}

#[test]
fn a_key_can_be_borrowed_from_the_request() {
    let app = App::new([once(Key::from_ref(|head| head.uri.path().split('/').nth(1)))]);
    assert_eq!(["/a/1", "/b/1", "/a/2"].map(|path| app.status(get(path))), [200, 200, 429]);
}

#[tokio::test]
async fn the_retry_policy_works_round_reqwest() {
    let paced = per_ip(Limit::leaky_bucket(Rate::per_second(2)));
    let layer = RateLimitLayer::new(policy([paced]).build().unwrap());
    let app = Router::new().fallback("ok").layer(layer.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let app = app.into_make_service_with_connect_info::<std::net::SocketAddr>();
    tokio::spawn(async { axum::serve(listener, app).await });

    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let client = ServiceBuilder::new().retry(RetryPolicy::new()).service_fn(
        move |request: http::Request<String>| {
            let http = http.clone();
            async move { http.execute(request.try_into()?).await.map(http::Response::from) }
        },
    );
    let call = async || {
        let response =
            client.clone().oneshot(http::Request::get(&url).body(String::new()).unwrap()).await;
        reqwest::Response::from(response.unwrap()).text().await.unwrap()
    };
    assert_eq!(tokio::join!(call(), call()), ("ok".to_owned(), "ok".to_owned()));
    assert!(layer.snapshot().rules[0].rejected > 0);
}

#[test]
fn numbers_and_flags_can_come_from_environment_variables() {
    let yaml = "outbound: 5/s\nlimits:\n  rule: { name: '404', key: ip, rate: 1/h, burst: 2 }";
    let variables = [("APP_LIMITS__RULE__BURST", "7"), ("APP_LIMITS__RULE__SHADOW", "false")];
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let environment = config::Environment::with_prefix("APP").prefix_separator("_").separator("__");
    let sources = config::Config::builder()
        .add_source(config::File::from_str(yaml, config::FileFormat::Yaml))
        .add_source(environment.source(Some(variables.into_iter().collect())));
    let settings: Settings = sources.build().unwrap().try_deserialize().unwrap();
    let app = App::new([]);
    app.layer.reload(settings.limits).unwrap();
    assert_eq!((app.passing(9, || get("/")), &*app.layer.snapshot().rules[0].name), (7, "404"));
}

#[test]
fn a_host_that_looks_like_a_number_stays_text() {
    let yaml = "outbound: 5/s\nlimits:\n  rule: { name: a, key: ip, rate: 1/h, host: '10.1' }";
    let sources = config::Config::builder()
        .add_source(config::File::from_str(yaml, config::FileFormat::Yaml));
    let settings: Settings = sources.build().unwrap().try_deserialize().unwrap();
    let app = App::new([]);
    app.layer.reload(settings.limits).unwrap();
    assert_eq!(
        ["http://10.1/", "http://a.example/"].map(|uri| app.passing(2, || get(uri))),
        [1, 2]
    );
}
