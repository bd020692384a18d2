//! Finding the client's address.

use http::request::Builder as Head;
use tower_sluice::{Key, OnMissingKey, PolicyBuilder, Ticket};

use crate::harness::*;

fn client(policy: PolicyBuilder, request: Head) -> String {
    let answer = App::with(policy, |layer| layer.tickets(true)).answer(request);
    answer
        .extensions()
        .get::<Ticket>()
        .unwrap()
        .client_ip()
        .map(|address| address.to_string())
        .unwrap_or_default()
}

fn via(peer: &str, header: &str, lines: &[&str]) -> Head {
    lines.iter().fold(from(peer), |request, line| request.header(header, *line))
}

fn behind_proxies() -> PolicyBuilder {
    policy([]).trusted_proxies(["10.0.0.0/8"])
}

#[test]
fn x_forwarded_for_is_walked_from_the_right() {
    for (peer, lines, expected) in [
        ("10.0.0.1", &["1.1.1.1, 203.0.113.9"][..], "203.0.113.9"),
        ("10.0.0.1", &["\"junk, 203.0.113.9"], "203.0.113.9"),
        ("10.0.0.1", &["1.1.1.1", "203.0.113.9:443 ,, 10.0.0.7", "10.0.0.8"], "203.0.113.9"),
        ("::ffff:10.0.0.1", &["[2001:db8::1]:443, ::ffff:10.0.0.2"], "2001:db8::1"),
        ("10.0.0.1", &["203.0.113.9, unknown, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", &[], "10.0.0.1"),
        ("198.51.100.1", &["203.0.113.9"], "198.51.100.1"),
    ] {
        assert_eq!(
            client(behind_proxies(), via(peer, "x-forwarded-for", lines)),
            expected,
            "{lines:?}"
        );
    }
}

#[test]
fn forwarded_is_parsed_from_the_right() {
    for (line, expected) in [
        (r#"for="1.1.1.1, for=203.0.113.9;proto=https"#, "203.0.113.9"),
        (r#"by=x;For="[2001:db8::1]:80";host="a,b;for=\"1.1.1.1""#, "2001:db8::1"),
        ("for=1.1.1.1, for=_hidden", "10.0.0.1"),
        ("for=203.0.113.9;host=a;for=1.1.1.1", "10.0.0.1"),
    ] {
        assert_eq!(
            client(
                behind_proxies().client_ip_header("Forwarded"),
                via("10.0.0.1", "forwarded", &[line]).header("x-forwarded-for", "9.9.9.9")
            ),
            expected,
            "{line}"
        );
    }
}

#[test]
fn proxy_hops_needs_no_peer() {
    let hops = || policy([]).proxy_hops(2);
    assert_eq!(
        client(hops(), Head::new().header("x-forwarded-for", "1.1.1.1, 203.0.113.9, 10.0.0.1")),
        "203.0.113.9"
    );
    assert_eq!(client(hops(), via("10.0.0.1", "x-forwarded-for", &["1.1.1.1"])), "10.0.0.1");
    assert_eq!(App::of(hops().rule(once(Key::ip()))).passing(3, Head::new), 1);
}

#[test]
fn forwarding_headers_are_ignored_by_default_with_one_warning() {
    let log = logged(|| {
        let app = App::new([once(Key::ip())]);
        assert_eq!(
            ["1.1.1.1", "2.2.2.2"]
                .map(|forged| app.status(get("/").header("x-forwarded-for", forged))),
            [200, 429]
        );
    });
    assert_eq!(log.matches("trusted_proxies").count(), 1);
}

#[test]
fn an_address_reached_by_falling_back_is_never_exempt() {
    let passing = |lines: &[&str]| {
        App::of(
            behind_proxies()
                .rule(once(Key::ip()))
                .exempt_ips(["10.0.0.0/8", "::ffff:203.0.113.0/120"]),
        )
        .passing(3, || via("10.0.0.1", "x-forwarded-for", lines))
    };
    assert_eq!(
        [
            passing(&["203.0.113.9"]),
            passing(&["junk"]),
            passing(&[]),
            passing(&["203.0.113.9, 8.8.8.8"])
        ],
        [3, 1, 1, 1]
    );
}

#[test]
fn ipv6_is_counted_per_network_and_mapped_ipv4_as_ipv4() {
    let app = App::new([once(Key::ip())]);
    assert_eq!(
        (0..100).filter(|host| app.status(from(&format!("2001:db8:0:1::{host:x}"))) == 200).count(),
        1
    );
    assert_eq!(
        ["2001:db8:0:ff::1", "2001:db8:0:100::1", "1.2.3.4", "::ffff:1.2.3.4", "::ffff:1.2.3.5"]
            .map(|address| app.status(from(address))),
        [429, 200, 200, 429, 200]
    );
    let app = App::of(policy([once(Key::ip())]).ipv6_prefix(128));
    assert_eq!(["::1", "::2"].map(|address| app.status(from(address))), [200, 200]);
}

#[test]
fn an_ipv4_network_can_be_one_client() {
    let app = App::of(policy([once(Key::ip())]).ipv4_prefix(24).exempt_ips(["192.0.2.9"]));
    let addresses = [
        "192.0.2.1",
        "192.0.2.255",
        "::ffff:192.0.2.7",
        "64:ff9b::192.0.2.8",
        "192.0.2.9",
        "192.0.3.1",
    ];
    assert_eq!(addresses.map(|address| app.status(from(address))), [200, 429, 429, 429, 200, 200]);

    let limiter = app.layer.limiter("once").unwrap();
    for (name, member) in [("10.0.0.0/24", "10.0.0.5"), ("10.0.1.77", "10.0.1.5")] {
        now(limiter.block(limiter.parse_key(name).unwrap(), ms(1000))).unwrap();
        assert_eq!(app.status(from(member)), 429);
    }
    let blocked = now(limiter.blocked()).unwrap();
    let mut labels: Vec<_> = blocked.keys.into_iter().map(|blocked| blocked.key).collect();
    labels.sort();
    assert_eq!(labels, ["10.0.0.0/24", "10.0.1.0/24"]);
    assert!(
        limiter.parse_key("10.0.0.0/16").unwrap_err().to_string().contains("no wider than /24")
    );
}

#[test]
fn a_missing_peer_is_a_500_that_names_the_fix() {
    let log = logged(|| {
        let app = App::new([once(Key::bearer().or(Key::ip()))]);
        assert_eq!(app.status(Head::new()), 500);
        assert!(
            now(crate::support::example::text(app.answer(Head::new())))
                .body()
                .contains("into_make_service_with_connect_info")
        );
    });
    assert_eq!(log.matches("into_make_service_with_connect_info").count(), 1);
    assert_eq!(
        App::new([once(Key::ip()).on_missing_key(OnMissingKey::Skip)]).passing(2, Head::new),
        2
    );
}

#[test]
fn addresses_are_read_as_proxies_and_cdns_write_them() {
    let (v4, v6) = ("203.0.113.7", "2001:db8:a:100:1:2:3:4");
    for (header, value, client) in [
        // An Application Load Balancer that keeps the client's port, and Azure's Application Gateway.
        ("x-forwarded-for", "203.0.113.7:8080", v4),
        ("x-forwarded-for", "[2001:db8:a:100:1:2:3:4]:8080", v6),
        ("x-forwarded-for", "2001:db8:a:100:1:2:3:4:50001", v6),
        ("x-forwarded-for", "::ffff:203.0.113.7", v4),
        ("x-forwarded-for", "::ffff:203.0.113.7:8080", v4),
        ("x-forwarded-for", "fe80::1%eth0", "fe80::1"),
        ("x-forwarded-for", "[fe80::1%12]:8080", "fe80::1"),
        ("forwarded", r#"for="203.0.113.7:_hidden";proto=https"#, v4),
        ("cf-connecting-ip", v6, v6),
        ("cloudfront-viewer-address", "203.0.113.7:46532", v4),
        ("cloudfront-viewer-address", "2001:db8:a:100:1:2:3:4:50001", v6),
        ("cloudfront-viewer-address", "2001:db8::4:443", "2001:db8::4"),
    ] {
        let policy = policy([]).proxy_hops(1).client_ip_header(header);
        let answer =
            App::with(policy, |layer| layer.tickets(true)).answer(get("/").header(header, value));
        let found = answer.extensions().get::<tower_sluice::Ticket>().unwrap().client_ip();
        assert_eq!(found, client.parse().ok(), "{value}");
    }
}

#[test]
fn clients_behind_a_translator_count_by_their_ipv4_address() {
    let app = App::new([once(Key::ip())]);
    let clients = [
        "64:ff9b::192.0.2.1",
        "64:ff9b::192.0.2.2",
        "192.0.2.1",
        "64:ff9b:1::192.0.2.8",
        "64:ff9b:1::192.0.2.9",
    ];
    assert_eq!(clients.map(|client| app.status(from(client))), [200, 200, 429, 200, 200]);
}
