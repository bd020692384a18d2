use http::request::Builder as Head;
use tower_sluice::{Alternative, Key, OnMissingKey};

use crate::harness::*;

fn with(name: &str, value: &str) -> Head {
    get("/").header(name, value)
}

fn share_a_bucket(key: Key, first: Head, second: Head) -> bool {
    let app = App::new([once(key).on_missing_key(OnMissingKey::Reject)]);
    assert_eq!(app.status(first), 200);
    let status = app.status(second);
    assert_ne!(status, 400);
    status == 429
}

#[test]
fn each_kind_of_key_tells_clients_apart_but_not_spellings() {
    type Make = fn(&str) -> Head;
    let kinds: [(Key, Make, [&str; 3]); 7] = [
        (
            Key::bearer(),
            |value| with("authorization", value),
            ["Bearer a", "bEARER   a", "Bearer b"],
        ),
        (Key::header("X-Key"), |value| with("x-key", value), ["a", " a ", "b"]),
        (
            Key::cookie("id"),
            |value| with("cookie", value),
            ["x=1; id=a", "id=\"%61\";y", "xid=a; id=b"],
        ),
        (Key::query("id"), get, ["/?id=a+b", "/?x&%69d=a%20b", "/?id=a%2Bb"]),
        // axum reads every invalid byte as the same replacement character.
        (Key::query("id"), get, ["/?id=a%FF", "/?id=a%FE", "/?id=a"]),
        (Key::extension::<String>(), |value| get("/").extension(value.to_owned()), ["a", "a", "b"]),
        (Key::from_fn(|request| Some(request.uri.path().len())), get, ["/a", "/b", "/cc"]),
    ];
    for (key, request, [first, respelled, other]) in kinds {
        assert!(share_a_bucket(key.clone(), request(first), request(respelled)), "{key}");
        assert!(!share_a_bucket(key.clone(), request(first), request(other)), "{key}");
    }
}

#[test]
fn parts_cannot_run_into_each_other() {
    let (a, b) = (Key::header("a"), Key::header("b"));
    assert!(!share_a_bucket(
        a.clone().and(b.clone()),
        with("a", "xy").header("b", "z"),
        with("a", "x").header("b", "yz")
    ));
    assert!(!share_a_bucket(a.clone().or(b), with("a", "x"), with("b", "x")));
    assert!(!share_a_bucket(a.or(Key::ip()), get("/"), with("a", "192.0.2.1")));
}

#[test]
fn a_missing_key_shares_skips_or_is_refused() {
    let log = logged(|| {
        assert_eq!(
            App::new([once(Key::bearer())]).passing(3, || with("authorization", "Basic a")),
            1
        )
    });
    assert_eq!(log.matches("on_missing_key").count(), 1);
    assert_eq!(
        App::new([once(Key::bearer()).on_missing_key(OnMissingKey::Skip)]).passing(3, || get("/")),
        3
    );
    assert_eq!(
        App::new([once(Key::bearer()).on_missing_key(OnMissingKey::Reject)]).status(get("/")),
        400
    );
}

#[test]
fn a_key_given_twice_is_never_skipped() {
    for key in [
        Key::header("k"),
        Key::query("k"),
        Key::cookie("k"),
        Key::header("absent").and(Key::header("k")),
        Key::header("k").or(Key::query("n")),
    ] {
        let app = App::new([once(key).on_missing_key(OnMissingKey::Skip)]);
        let twice = |n: u8| {
            get(&format!("/?k={n}&k=x&n={n}"))
                .header("k", u16::from(n))
                .header("k", "x")
                .header("cookie", format!("k={n}; k=x"))
        };
        assert_eq!([app.status(twice(1)), app.status(twice(2))], [200, 429]);
    }
}

#[test]
fn a_condition_chooses_the_requests() {
    let app = App::new([once(Key::ip()).when(|request| request.headers.contains_key("x-bot"))]);
    assert_eq!((app.passing(3, || get("/")), app.passing(3, || with("x-bot", "1"))), (3, 1));
}

#[test]
fn any_rule_s_key_can_be_looked_up_and_reset() {
    let app = App::new([once(Key::bearer().or(Key::ip()).or(Key::header("k")).and(Key::route()))
        .route("/")
        .on_missing_key(OnMissingKey::Reject)]);
    let limiter = app.layer.limiter("once").unwrap();
    let no_peer = || Head::new().header("k", "b");
    assert_eq!(
        [with("authorization", "Bearer a"), get("/"), no_peer()].map(|request| app.status(request)),
        [200; 3]
    );
    assert_eq!(now(limiter.usage(("a", "/"))).unwrap().remaining(), 0);
    assert_eq!(
        now(limiter.usage((std::net::Ipv4Addr::new(192, 0, 2, 1), "/")))
            .unwrap()
            .wait()
            .unwrap()
            .as_secs(),
        3600
    );
    assert_eq!(now(limiter.usage(("b", "/"))).unwrap().remaining(), 1);
    now(limiter.reset((Alternative::new(1, "b"), "/"))).unwrap();
    assert_eq!(app.passing(3, no_peer), 1);
}
