use http::Response;
use http_body::Body;
use serde_json::{Value, json};
use tower_sluice::{Gauge, Headers, Key, Limit, Rate, Refusal, Rule};

use crate::harness::*;
use crate::support::example::text;

fn fields<B>(response: &Response<B>) -> [&str; 3] {
    ["ratelimit-policy", "ratelimit", "retry-after"].map(|name| header(response, name))
}

fn problem(answer: Answer) -> Value {
    assert_eq!(header(&answer, "content-type"), "application/problem+json");
    serde_json::from_str(now(text(answer)).body()).unwrap()
}

#[test]
fn a_short_wait_is_rounded_up() {
    let app = App::new([per_ip(bucket(5))]);
    app.volley(5);
    let refusal = app.answer(get("/"));
    assert_eq!(fields(&refusal), [r#""per-ip";q=5;w=1"#, r#""per-ip";r=0;t=1"#, "1"]);
    assert_eq!(header(&refusal, "retry-after-ms"), "200");
    let problem = problem(refusal);
    assert_eq!(problem["type"], "https://iana.org/assignments/http-problem-types#quota-exceeded");
    assert_eq!(
        (&problem["status"], &problem["violated-policies"]),
        (&json!(429), &json!(["per-ip"]))
    );
    app.clock.advance(ms(800));
    assert_eq!(header(&app.answer(get("/")), "ratelimit"), r#""per-ip";r=3;t=1"#);
}

#[test]
fn the_retry_time_satisfies_every_rule() {
    let minute = Rule::new("minute", Key::ip(), Limit::fixed_window(Rate::per_minute(1)));
    let app = App::new([
        per_ip(Limit::token_bucket(Rate::new(1, ms(50_000)))),
        Rule::new("roomy", Key::ip(), bucket(9)),
        minute,
    ]);
    app.volley(1);
    app.clock.advance(ms(45_000));
    let refusal = app.answer(get("/"));
    assert_eq!(fields(&refusal), [r#""minute";q=1;w=60"#, r#""minute";r=0;t=15"#, "15"]);
    assert_eq!(problem(refusal)["violated-policies"], json!(["per-ip", "minute"]));
    app.clock.advance(ms(15_000));
    assert_eq!(app.status(get("/")), 200);
}

#[test]
fn a_pass_describes_each_kind_of_limit() {
    for (limit, policy, state) in [
        (Limit::token_bucket(Rate::per_minute(30)), "q=30;w=60", "r=29;t=58"),
        (Limit::token_bucket(Rate::new(5, ms(100))), "q=50;w=1", "r=4;t=1"),
        (Limit::token_bucket("0.2/s".parse().unwrap()), "q=1;w=5", "r=0;t=5"),
        (Limit::leaky_bucket(Rate::per_second(5)), "q=5;w=1", "r=0;t=1"),
        (Limit::sliding_log(Rate::new(30, ms(1500))), "q=40;w=2", "r=29;t=2"),
        (Limit::concurrency(4), r#"q=4;qu="concurrent-requests""#, "r=3"),
    ] {
        let answer = App::new([per_ip(limit), Rule::new("roomy", Key::global(), bucket(1000))])
            .answer(get("/"));
        assert_eq!(
            fields(&answer),
            [&format!(r#""per-ip";{policy}"#), &format!(r#""per-ip";{state}"#), ""]
        );
    }
}

#[test]
fn a_cost_by_content_length_is_announced_in_bytes() {
    let app = App::new([per_ip(bucket(1000)).cost(tower_sluice::Cost::content_length())]);
    for (status, state) in [(200, "r=400;t=1"), (429, "r=400;t=1")] {
        let answer = app.answer(get("/").header("content-length", "600"));
        assert_eq!(answer.status(), status);
        assert_eq!(
            header(&answer, "ratelimit-policy"),
            r#""per-ip";q=1000;qu="content-bytes";w=1"#
        );
        assert_eq!(header(&answer, "ratelimit"), format!(r#""per-ip";{state}"#));
    }
}

#[test]
fn the_longest_name_and_numbers_fit() {
    let limit = Limit::fixed_window(Rate::new(1 << 53, ms(300_000_000_000)));
    let rule =
        Rule::new("n".repeat(64), Key::ip(), limit).cost(tower_sluice::Cost::content_length());
    let answer = App::new([rule]).answer(get("/"));
    assert!(header(&answer, "ratelimit").ends_with(";r=999999999999999;t=300000000"));
}

#[test]
fn what_never_fits_gets_no_retry_time() {
    let refusal = App::new([per_ip(bucket(10)).cost(11).max_wait(ms(5000))]).answer(get("/"));
    assert_eq!(
        (refusal.status().as_u16(), fields(&refusal)),
        (429, [r#""per-ip";q=10;w=1"#, r#""per-ip";r=10"#, ""])
    );
}

#[test]
fn the_policy_chooses_the_headers() {
    for (headers, ietf, legacy) in [
        (Headers::Ietf, true, false),
        (Headers::Legacy, false, true),
        (Headers::Both, true, true),
        (Headers::None, false, false),
    ] {
        let answer = App::of(policy([per_ip(bucket(5))]).headers(headers)).answer(get("/"));
        assert_eq!(answer.headers().contains_key("ratelimit"), ietf);
        assert_eq!(
            ["limit", "remaining", "reset"]
                .map(|name| header(&answer, &format!("x-ratelimit-{name}")).to_owned())
                .concat(),
            if legacy { "541" } else { "" }
        );
    }
}

#[test]
fn overload_is_503_and_grpc_gets_its_own_statuses() {
    let load = Gauge::new("load");
    let app =
        App::new([once(Key::ip()), Rule::new("shed", Key::global(), Limit::shed(&load, 0, 1))]);
    let grpc = |content_type| {
        let answer = app.answer(get("/a.B/C").header("content-type", content_type));
        assert!(
            answer.status() == 200
                && answer.body().is_end_stream()
                && header(&answer, "content-type") == content_type
        );
        ["grpc-status", "grpc-retry-pushback-ms", "grpc-message"]
            .map(|name| header(&answer, name).to_owned())
    };
    load.set(1.0);
    assert_eq!(
        problem(app.answer(get("/")))["type"],
        "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity"
    );
    assert_eq!(grpc("application/grpc-web+proto")[..2], ["14", "1000"]);
    load.set(0.0);
    assert_eq!(app.status(get("/")), 200);
    assert_eq!(grpc("application/grpc"), ["8", "3600000", "rule%20once:%20over%20the%20limit"]);
}

#[test]
fn a_replaced_answer_also_serves_manual_rules() {
    let rewrite = |refusal: &Refusal, usual: Response<_>| {
        usual.map(|_| format!("slow down, says {}", refusal.rule()).into())
    };
    let app = App::with(policy([once(Key::ip()), manual(bucket(0))]), |layer| {
        layer.refusal_response(rewrite)
    });
    app.volley(1);
    let refusal = now(text(app.answer(get("/"))));
    assert_eq!(
        (refusal.body().as_str(), header(&refusal, "retry-after")),
        ("slow down, says once", "3600")
    );
    let manual: Response<bytes::Bytes> =
        app.layer.limiter("manual").unwrap().try_acquire_sync("alice", 1).unwrap_err().into();
    assert_eq!(
        (manual.status().as_u16(), &manual.body()[..]),
        (429, &b"slow down, says manual"[..])
    );
}

#[test]
fn legacy_headers_never_have_more_remaining_than_their_limit() {
    let app =
        App::of(policy([per_ip(bucket(100).burst(200))]).headers(tower_sluice::Headers::Legacy));
    let numbers = |answer: Answer| {
        ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|name| header(&answer, name).to_owned())
    };
    assert_eq!(numbers(app.answer(get("/"))), ["100", "100"]);
    app.passing(148, || get("/"));
    assert_eq!(numbers(app.answer(get("/"))), ["100", "50"]);
}

#[test]
fn headers_are_right_for_numbers_of_every_length_and_past_the_interned_policies() {
    let app = App::new([per_ip(bucket(1))]);
    let powers = (4..13).map(|power| 10_u64.pow(power));
    let counts = (1..=4200).chain(powers.flat_map(|power| [power, power + 1]));
    for (index, count) in counts.enumerate() {
        let name = format!("r{index}");
        let rule = Rule::new(&name, Key::ip(), Limit::fixed_window(Rate::per_hour(count)));
        app.layer.reload(policy([rule]).build().unwrap()).unwrap();
        let answer = app.answer(get("/"));
        assert_eq!(header(&answer, "ratelimit-policy"), format!("\"{name}\";q={count};w=3600"));
        assert_eq!(header(&answer, "ratelimit"), format!("\"{name}\";r={};t=3600", count - 1));
    }
}

#[test]
fn a_refusal_names_its_rule_whatever_the_length() {
    for name in [1, 24, 25, 32, 33, 64].map(|length| "n".repeat(length)) {
        let app = App::new([tower_sluice::Rule::new(&name, tower_sluice::Key::ip(), bucket(0))]);
        let answer = app.answer(get("/"));
        assert_eq!(answer.extensions().get::<tower_sluice::Refusal>().unwrap().rule(), name);
        assert_eq!(header(&answer, "ratelimit"), format!("\"{name}\";r=0"));
    }
    // At 128 bytes, clippy would warn of every function in a user's crate that returns one.
    assert!(size_of::<tower_sluice::Refusal>() < 128);
}
