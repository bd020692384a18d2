//! Rules for each virtual host, and conditions.

use tower_sluice::Key;

use crate::harness::*;

fn to(host: &str) -> http::request::Builder {
    get("/").header("host", host)
}

#[test]
fn a_host_is_the_same_whatever_its_case_port_or_trailing_dot() {
    let app = App::new([once(Key::host())]);
    assert_eq!(
        [to("a.example"), to("b.example"), to("[::1]:80"), to("[::2]")]
            .map(|request| app.status(request)),
        [200; 4]
    );
    let respelt = [
        to("A.Example:8080"),
        to("a.example."),
        to("a.example.:1"),
        get("https://user@A.example/"),
        to("[::1]"),
    ];
    assert_eq!(respelt.map(|request| app.status(request)), [429; 5]);
}

#[test]
fn a_rule_covers_its_hosts_and_the_names_below_a_star() {
    for (request, is_covered) in [
        ((|| to("API.example.com.:443")) as fn() -> _, true),
        (|| get("https://api.example.com/"), true),
        (|| to("a.b.tenants.example"), true),
        // A client that names two hosts is under the rules of both.
        (|| get("https://other.example/").header("host", "api.example.com"), true),
        (|| get("https://api.example.com/").header("host", "other.example"), true),
        (|| to("tenants.example"), false),
        (|| to("othertenants.example"), false),
        (|| to("api.example.com.other"), false),
        (|| get("/"), false),
    ] {
        let app = App::new([once(Key::ip()).host("Api.Example.com").host("*.tenants.example.")]);
        assert_eq!(app.passing(2, request) == 1, is_covered, "{:?}", request());
    }
}

#[cfg(feature = "toml")]
#[test]
fn all_of_when_must_hold_and_any_of_unless_lets_off() {
    let has = |name: &'static str| {
        move |head: &tower_sluice::RequestHead<'_>| head.headers.contains_key(name)
    };
    let in_code = || {
        policy([once(Key::ip()).when(has("a")).when(has("b")).unless(has("c")).unless(has("d"))])
            .build()
    };
    let text = "[[rule]]\nname = 'x'\nkey = 'ip'\nrate = '1/h'\nwhen = ['header:a', 'custom:b']\nunless = ['header:c', 'header:d=1']";
    let in_a_file = || tower_sluice::PolicyReader::new().when("b", has("b")).parse(text);
    for (names, applies) in
        [("ab", true), ("a", false), ("b", false), ("abc", false), ("abd", false)]
    {
        for policy in [in_code(), in_a_file()] {
            let app = App::new([]);
            app.layer.reload(policy.unwrap()).unwrap();
            let request = || {
                names.chars().fold(get("/"), |request, name| request.header(name.to_string(), "1"))
            };
            assert_eq!(app.passing(2, request) == 1, applies, "{names}");
        }
    }
}

#[test]
fn when_guards_an_unless_that_was_added_before_it() {
    let rule = once(Key::ip())
        .unless(|head| head.headers["tier"] == "gold")
        .when(|head| head.headers.contains_key("tier"));
    let app = App::new([rule]);
    assert_eq!(app.passing(2, || get("/")), 2);
    assert_eq!(app.passing(2, || get("/").header("tier", "free")), 1);
}
