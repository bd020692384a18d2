//! Settings that never take effect, or that make clients count as one, are pointed out once.

use http::request::Builder as Head;
use tower_sluice::{Key, PlanSource};

use crate::harness::*;

fn warnings(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains("WARN")).collect()
}

#[test]
fn a_layer_warns_once_of_settings_that_never_take_effect() {
    let rule = || once(Key::ip());
    let proxies = || policy([rule()]).trusted_proxies(["10.0.0.0/9", "10.128.0.0/9", "fd00::/8"]);
    let cases = [
        (proxies().exempt_ips(["10.1.2.3"]), Some(r#"exempt = ["/healthz"]"#)),
        (proxies().exempt_ips(["10.0.0.0/8"]), Some("within `trusted_proxies`")),
        (proxies().exempt_ips(["fd00::1"]), Some("within `trusted_proxies`")),
        (proxies().exempt_ips(["11.0.0.1", "9.0.0.1", "8.0.0.0/6"]), None),
        (policy([rule().route("/users/<id>")]), Some("Write {id}")),
        (policy([rule().except("/users/<int:id>/a")]), Some("Write {id}")),
        (policy([rule()]).exempt("/docs/[...page]"), Some("Write {*page}")),
        (policy([rule().route("GET /a")]).exempt("/a"), Some("never applies")),
        (policy([rule().route("/a")]).exempt("GET /a"), None),
        (policy([rule().plan(PlanSource::header("x-plan"))]), Some("List them in `plans`")),
        (policy([rule().max_wait(ms(5)).max_queue(0)]), Some("no request waits")),
        (policy([rule()]).ipv4_prefix(8), Some("Use 24 to 32")),
        (policy([rule()]).ipv6_prefix(16), Some("Use 48 to 64")),
    ];
    for (policy, fix) in cases {
        let log = logged(|| App::of(policy.clone()).layer.reload(policy.build().unwrap()).unwrap());
        assert_eq!(warnings(&log).len(), usize::from(fix.is_some()), "{log}");
        assert!(log.contains(fix.unwrap_or("")), "{log}");
    }
}

#[test]
fn a_layer_warns_once_when_a_proxy_s_clients_count_as_the_proxy() {
    let by_address = || policy([per_ip(bucket(100))]);
    let trusting = || by_address().trusted_proxies(["10.0.0.1"]);
    let list = "x-forwarded-for";
    let settling = policy([once(Key::global()).settle(true)]);
    let cases = [
        (by_address(), "10.0.0.1", (list, "192.0.2.1"), Some("set `trusted_proxies`")),
        (trusting(), "10.0.0.2", (list, "192.0.2.1"), Some("from 10.0.0.2")),
        (trusting(), "10.0.0.1", ("x-real-ip", "192.0.2.1"), Some("`client_ip.header`")),
        (trusting(), "10.0.0.1", (list, "unknown"), Some("`client_ip.header`")),
        (trusting(), "10.0.0.1", (list, "192.0.2.1"), None),
        (trusting(), "10.0.0.1", ("user-agent", "health-check"), None),
        (trusting(), "198.51.100.1", (list, "192.0.2.1"), None),
        // As an inner layer is, whose ticket asks for the address.
        (settling, "10.0.0.1", (list, "192.0.2.1"), None),
    ];
    for (policy, peer, (name, value), fix) in cases {
        let request = || -> Head { from(peer).header(name, value) };
        let log = logged(|| _ = App::of(policy).passing(3, request));
        assert_eq!(warnings(&log).len(), usize::from(fix.is_some()), "{peer} {name}: {log}");
        assert!(log.contains(fix.unwrap_or("")), "{log}");
    }
}

#[test]
fn an_unknown_route_is_pointed_out_and_merges_no_clients() {
    let app = App::new([once(Key::ip().and(Key::route()))]);
    let clients = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.1"];
    let log = logged(|| assert_eq!(clients.map(|ip| app.status(from(ip))), [200, 200, 200, 429]));
    assert!(
        matches!(warnings(&log)[..], [line] if line.contains("list the rule's routes")),
        "{log}"
    );

    // A part that the client leaves out must not let it choose among fresh buckets by the other.
    let app = App::new([once(Key::header("x-a").and(Key::bearer()))]);
    assert_eq!(["1", "2"].map(|value| app.status(get("/").header("x-a", value))), [200, 429]);
}

#[test]
fn a_limiter_whose_rule_is_gone_says_so_and_is_counted() {
    let app = App::new([manual(bucket(0))]);
    let limiter = app.layer.limiter("manual").unwrap();
    app.layer.reload(policy([]).build().unwrap()).unwrap();
    let log = logged(|| {
        assert!(limiter.try_acquire_sync((), 1).is_ok() && now(limiter.acquire((), 1)).is_ok());
    });
    assert!(matches!(warnings(&log)[..], [line] if line.contains("passes everything")), "{log}");
    assert_eq!(app.layer.snapshot().calls_without_rule, 2);
}

#[test]
fn a_permit_for_slots_that_is_dropped_at_once_is_pointed_out() {
    use tower_sluice::Limit;
    for (limit, work, expected) in
        [(Limit::concurrency(2), 0, 1), (Limit::concurrency(2), 5, 0), (bucket(100), 0, 0)]
    {
        let (limiter, clock) = limiter(manual(limit));
        let log = logged(|| {
            for _ in 0..30 {
                let _permit = now(limiter.acquire((), 1)).unwrap();
                clock.advance(ms(work));
            }
        });
        assert_eq!(warnings(&log).len(), expected, "{log}");
        assert_eq!(log.contains("let _permit ="), expected == 1);
    }
}

#[test]
fn a_block_that_the_limit_outlasts_is_pointed_out() {
    use tower_sluice::{Limit, Rate};
    for (limit, minutes, fix) in [
        (Limit::sliding_log(Rate::per_day(5)), [1, 1], Some("window outlasts it")),
        (Limit::token_bucket(Rate::per_day(5)), [1, 10], Some("wait for one token outlasts it")),
        (Limit::sliding_log(Rate::per_hour(5)), [1, 120], None),
        (Limit::sliding_log(Rate::per_minute(5)), [1, 1], None),
        (Limit::concurrency(5), [1, 1], None),
    ] {
        let log =
            logged(|| drop(App::new([per_ip(limit).block_for(minutes.map(|n| ms(n * 60_000)))])));
        assert_eq!(warnings(&log).len(), usize::from(fix.is_some()), "{log}");
        assert!(log.contains(fix.unwrap_or("")), "{log}");
    }
}
