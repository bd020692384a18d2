//! Naming a key for a ban: it reaches that client, or is an error.

use std::net::Ipv4Addr;
use std::sync::mpsc;
use std::time::Duration;

use http::request::Builder as Head;
use tower_sluice::{Alternative, Key, Limiter, Rule};

use crate::harness::*;

const HOUR: Duration = Duration::from_secs(3600);

fn rule(key: Key) -> Rule {
    Rule::new("api", key, bucket(1)).route("/{*rest}")
}

fn limiter_of(app: &App) -> Limiter {
    app.layer.limiter("api").unwrap()
}

/// A kind of key, a request that has it, and the text that names it.
type Client = (Key, fn() -> Head, &'static str);

fn clients() -> Vec<Client> {
    let user = || Key::header("user");
    let pair = || Key::from_fn(|_| Some(("Ada \"A\" Lovelace", 7_u8)));
    let v6 = || from("2001:db8:0:1::9").uri("/a");
    vec![
        (Key::ip(), || get("/a"), "192.0.2.1"),
        (Key::ip(), v6, "2001:db8::/56"),
        (Key::ip(), v6, "2001:db8::1"),
        (Key::global(), || get("/a"), "(all)"),
        (Key::extension::<u64>(), || get("/a").extension(42_u64), "42"),
        (Key::extension::<i8>(), || get("/a").extension(-4_i8), "-4"),
        (Key::extension::<String>(), || get("/a").extension("42".to_owned()), "42"),
        (
            Key::extension::<String>(),
            || get("/a").extension("ip:192.0.2.1".to_owned()),
            "ip:192.0.2.1",
        ),
        (Key::extension::<String>(), || get("/a").extension(" a b ".to_owned()), " a b "),
        (Key::from_fn(|_| Some(Ipv4Addr::LOCALHOST)), || get("/a"), "127.0.0.1"),
        (
            Key::from_fn(|_| Some(("alice", 7_u8, Ipv4Addr::LOCALHOST))),
            || get("/a"),
            "alice 7 127.0.0.1",
        ),
        (pair(), || get("/a"), r#""Ada ""A"" Lovelace" 7"#),
        (pair().and(Key::ip()), || get("/a"), r#""Ada ""A"" Lovelace" 7 192.0.2.1"#),
        (Key::param("rest").and(Key::ip()), || get("/a%20b"), "\"a b\" 192.0.2.1"),
        (Key::ip().and(user()), || get("/a").header("user", "a b"), "192.0.2.1 a b"),
        (Key::ip().and(Key::route()), || get("/a"), "192.0.2.1 /{*rest}"),
        (Key::host(), || get("/a").header("host", "a.example"), "A.example:443"),
        (Key::ip(), || get("/a"), "192.0.2.1:4711"),
        (
            Key::extension::<u128>(),
            || get("/a").extension(u128::MAX - 5),
            "340282366920938463463374607431768211450",
        ),
        (
            Key::bearer(),
            || get("/a").header("authorization", "Bearer t"),
            "Authorization: bearer t",
        ),
        (Key::bearer().or(Key::ip()), || get("/a").header("authorization", "Bearer t"), "t"),
        (user(), || get("/a").header("user", "007"), "007"),
    ]
}

/// Those that only a person's text names, since a client could choose the same text.
fn written_clients() -> Vec<Client> {
    let (user, ada) = (|| Key::header("user"), || get("/a").header("user", "Ada L"));
    vec![
        (Key::bearer().or(Key::ip()), || get("/a"), "192.0.2.1"),
        (user(), || get("/a"), "(missing)"),
        (user(), ada, "\"Ada L\""),
        (user(), ada, "header:user=Ada L"),
        (user(), ada, "User: Ada L"),
        (user(), ada, "key=\"Ada L\""),
        (Key::bearer().or(Key::ip()), || get("/a"), "key=\"192.0.2.1\""),
        (Key::bearer().or(Key::ip()), || from("2001:db8::1").uri("/a"), "[2001:db8::1],"),
    ]
}

#[test]
fn a_person_s_text_bans_its_client_and_a_program_s_never_bans_another() {
    for (key, request, text) in written_clients() {
        let app = App::new([rule(key.clone())]);
        let limiter = limiter_of(&app);
        let is_label = text.starts_with(['(', '1']);
        assert_eq!(now(limiter.block(text, HOUR)).is_err(), is_label, "{key}: {text}");
        assert_eq!(app.status(request()), 200, "{key}: {text}");
        app.clock.advance(ms(1000));
        now(limiter.block(limiter.parse_key(text).unwrap(), HOUR)).unwrap();
        assert_eq!(app.status(request()), 429, "{key}: {text}");
        assert!(
            now(limiter.unblock(text)).unwrap() && app.status(request()) == 200,
            "{key}: {text}"
        );
    }
}

#[test]
fn a_lock_out_is_lifted_by_its_label_and_by_a_log_s_form_of_it() {
    for (show_key, label) in [(true, "test"), (false, "key=\"#9f86d081\"")] {
        let key = Key::header("a").or(Key::header("b"));
        let app = App::new([rule(key).block_for([HOUR]).show_key(show_key)]);
        let limiter = limiter_of(&app);
        assert_eq!(app.passing(2, || get("/a").header("b", "test")), 1);
        let lifted = if show_key {
            now(limiter.unblock(label))
        } else {
            now(limiter.unblock(limiter.parse_key(label).unwrap()))
        };
        assert!(lifted.unwrap() && now(limiter.blocked()).unwrap().keys.is_empty(), "{label}");
    }
}

#[test]
fn text_bans_its_client_as_it_is_and_through_parse_key() {
    for (key, request, text) in clients() {
        for is_parsed in [false, true] {
            let app = App::new([rule(key.clone())]);
            let limiter = limiter_of(&app);
            match is_parsed {
                true => now(limiter.block(limiter.parse_key(text).unwrap(), HOUR)).unwrap(),
                false => now(limiter.block(text, HOUR)).unwrap(),
            }
            assert_eq!(app.status(request()), 429, "{key}: {text}");
            let listed = now(limiter.blocked()).unwrap().keys;
            assert!(
                listed.len() == 1 && now(limiter.unblock(&listed[0].key)).unwrap(),
                "{listed:?}"
            );
            assert_eq!(app.status(request()), 200, "{key}: {text}");
            assert_eq!(now(limiter.usage(text)).unwrap().used(), 1, "{key}: {text}");
            assert!(now(limiter.reset(text)).unwrap(), "{key}: {text}");
            now(limiter.raise_used(text, 1)).unwrap();
            assert_eq!(app.status(request()), 429, "{key}: {text}");
        }
    }
}

#[test]
fn what_an_event_shows_reaches_its_client_or_is_an_error() {
    let odd: [Client; 3] = [
        (Key::param("rest"), || get("/%ff"), ""),
        (Key::param("rest"), || get(&format!("/{}", "%c3%a9".repeat(80))), ""),
        (Key::header("a").or(Key::header("b")), || get("/a").header("b", "x"), ""),
    ];
    for (key, request, _) in clients().into_iter().chain(written_clients()).chain(odd) {
        for most_rejected in [0, 3] {
            let (sender, events) = mpsc::channel();
            let app = App::with(policy([rule(key.clone())]), |builder| {
                builder
                    .most_rejected(most_rejected)
                    .on_event(move |it| sender.send(it.key().to_owned()).unwrap())
            });
            assert_eq!(app.passing(2, request), 1);
            let (shown, limiter) = (events.recv().unwrap(), limiter_of(&app));
            app.clock.advance(ms(1000));
            let is_banned = || {
                now(limiter.usage(limiter.parse_key(&shown).unwrap())).is_ok()
                    && app.status(request()) == 429
            };
            if now(limiter.block(&shown, HOUR)).is_ok() {
                assert!(is_banned(), "{key}: {shown}");
                continue;
            }
            // The error came with a ban of the text itself, which must not stand in for the client.
            match now(limiter.block(limiter.parse_key(&shown).unwrap(), HOUR)) {
                Ok(()) => assert!(is_banned(), "{key}: {shown}"),
                Err(error) => assert!(most_rejected == 0, "{key}: {shown}: {error}"),
            }
        }
    }
}

#[test]
fn values_are_converted_to_the_rule_s_kind_of_key() {
    let app = App::new([rule(Key::ip().and(Key::header("a").or(Key::header("b"))))]);
    now(limiter_of(&app).block(("192.0.2.1", Alternative::new(1, 42)), HOUR)).unwrap();
    let statuses = ["a", "b"].map(|name| app.status(get("/a").header(name, "42")));
    assert_eq!(statuses, [200, 429]);
}

#[test]
fn a_name_that_cannot_be_the_rule_s_key_is_an_error_that_does_not_quote_it() {
    for (key, text, expected) in [
        (Key::ip(), "secret", "an IP address"),
        (Key::ip(), "#2bb80d53", "an IP address"),
        (Key::ip(), "2001:db8::/48", "no wider than /56"),
        (Key::global(), "secret", "takes the key ()"),
        (Key::bearer().and(Key::ip()), "secret", "2 values"),
        (Key::bearer(), "#2bb80d53", "parse_key"),
        (Key::ip().and(Key::route()), "192.0.2.1 /secret/1", "the rule has: /{*rest}"),
    ] {
        let limiter = limiter_of(&App::new([rule(key)]));
        for error in [
            now(limiter.block(text, HOUR)).unwrap_err(),
            now(limiter.usage(text)).unwrap_err(),
            now(limiter.reset(text)).unwrap_err(),
            now(limiter.raise_used(text, 1)).unwrap_err(),
        ] {
            let error = error.to_string();
            assert!(error.contains(expected) && !error.contains("secret"), "{error}");
        }
    }
    let limiter = limiter_of(&App::new([rule(Key::ip())]));
    assert!(now(limiter.block(42, HOUR)).is_err() && now(limiter.unblock("secret")).is_err());
    for (key, text) in
        [(Key::host(), "https://a.example"), (Key::bearer().or(Key::ip()), "192.0.2.0/24")]
    {
        assert!(limiter_of(&App::new([rule(key)])).parse_key(text).is_err(), "{text}");
    }
    let exempt = ["192.0.2.0/24", "2001:db8::/64", "2001:db9::/48"];
    let exempting = limiter_of(&App::of(policy([rule(Key::ip())]).exempt_ips(exempt)));
    for (text, is_exempt) in [
        ("192.0.2.1", true),
        ("::ffff:192.0.2.1", true),
        ("2001:db8::/56", false),
        ("2001:db9::1", true),
    ] {
        let error = now(exempting.block(text, HOUR)).err();
        assert_eq!(
            error.is_some_and(|it| it.to_string().contains("exempt_ips")),
            is_exempt,
            "{text}"
        );
    }
    let shadow = limiter_of(&App::new([rule(Key::ip()).shadow(true)]));
    assert!(now(shadow.block("192.0.2.1", HOUR)).unwrap_err().to_string().contains("shadow"));
}

#[test]
fn a_client_s_choice_of_name_neither_reaches_another_nor_escapes_a_ban() {
    let (limiter, _clock) = limiter(manual(bucket(1)).block_for([HOUR]));
    let passes = |name: &str| limiter.try_acquire_sync(name, 1).is_ok();
    assert!(passes("test") && !passes("test"));
    for name in ["#9f86d081", "text:test", " test"] {
        _ = now(limiter.reset(name));
        assert!(!passes("test"), "{name}");
    }
    now(limiter.reset("test")).unwrap();
    for name in ["#9f86d081", "text:test", " test"] {
        _ = now(limiter.block(name, HOUR));
        assert!(!passes(name), "{name}");
    }
    now(limiter.block("007", HOUR)).unwrap();
    let pair = || Key::from_fn(|_| Some(""));
    now(limiter_of(&App::new([rule(pair().and(pair()))])).block(("1 2 3 4 5 6", "7"), HOUR))
        .unwrap();
    assert!(passes("test") && limiter.try_acquire_sync(7, 1).is_ok());
}

#[test]
fn two_tokens_with_one_digest_are_not_lifted_together() {
    let (limiter, _clock) = limiter(manual(bucket(1)));
    // Both SHA-256 digests begin with 76bed803.
    for token in ["token-6170", "token-44637"] {
        now(limiter.block(token, HOUR)).unwrap();
    }
    let error = now(limiter.unblock("#76bed803")).unwrap_err().to_string();
    assert!(error.contains("several keys"), "{error}");
    assert!(
        now(limiter.unblock("token-6170")).unwrap() && now(limiter.unblock("#76bed803")).unwrap()
    );
}

#[test]
fn a_ban_is_lifted_by_its_label_after_the_rule_s_key_has_changed() {
    let app = App::new([rule(Key::ip())]);
    let limiter = limiter_of(&app);
    now(limiter.block("2001:db8::1", HOUR)).unwrap();
    let log = logged(|| {
        app.layer.reload(policy([rule(Key::ip())]).ipv6_prefix(64).build().unwrap()).unwrap()
    });
    assert!(log.contains("its bans may no longer refuse anyone"), "{log}");
    assert!(now(limiter.unblock("2001:db8::/56")).unwrap());
    assert_eq!(now(limiter.blocked()).unwrap().keys, []);
}

#[test]
fn show_key_shows_text_in_events_and_listings_but_never_a_bearer_token() {
    for (show_key, expected) in [(false, "#9f86d081"), (true, "test")] {
        let (sender, events) = mpsc::channel();
        let app = App::with(policy([rule(Key::header("user")).show_key(show_key)]), |builder| {
            builder.on_event(move |event| sender.send(event.key().to_owned()).unwrap())
        });
        now(limiter_of(&app).block("test", HOUR)).unwrap();
        assert_eq!(app.status(get("/a").header("user", "test")), 429);
        assert_eq!(events.recv().unwrap(), expected);
        assert_eq!(now(limiter_of(&app).blocked()).unwrap().keys[0].key, expected);
    }
    let error = policy([rule(Key::bearer().or(Key::ip())).show_key(true)]).build().unwrap_err();
    assert!(error.to_string().contains("would show a bearer token"), "{error}");
}
