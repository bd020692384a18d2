//! Seeded fuzzing of our parsers, each against a property and not only for panics. `FUZZ_ROUNDS` runs it longer.

use fastrand::Rng;
use tower_sluice::{Key, Limit, Limiter, Rate, Ticket};

use crate::harness::*;

/// Texts of up to 12 pieces, with now and then any character at all.
fn texts<'a>(pieces: &'a [&str]) -> impl Iterator<Item = String> + 'a {
    let mut random = Rng::with_seed(1);
    let rounds: usize = std::env::var("FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    (0..20 * rounds).map(move |_| {
        let length = random.usize(..=12);
        (0..length)
            .map(|_| {
                if random.u8(..20) == 0 {
                    random.char('\0'..'\u{2ff}').to_string()
                } else {
                    (*random.choice(pieces).unwrap()).to_owned()
                }
            })
            .collect()
    })
}

const PATH_PIECES: &[&str] = &[
    "/", "/", "/", "a", "b", "/a", "/b", ".", "..", "%2F", "%2e", "%61", "%", "\\", ";", "?",
    "{x}", "{*x}", "{", "}", "*",
];

/// Every way to put up to six slashes and letters together, which chance is slow to find.
fn short_paths() -> impl Iterator<Item = String> {
    let spell = |length: u32, number: usize| {
        (0..length).map(|place| ['/', 'a', 'b'][number / 3_usize.pow(place) % 3]).collect()
    };
    (0..=6)
        .flat_map(move |length| (0..3_usize.pow(length)).map(move |number| spell(length, number)))
}

#[test]
fn nothing_a_client_writes_hides_the_proxy_s_entry() {
    let pieces = ["for=", "\"", "\\", ",", ";", " ", "[", "]", ":", "1.1.1.1", "::1", "80", "by="];
    for (header, entry) in
        [("x-forwarded-for", "203.0.113.9"), ("forwarded", "for=\"203.0.113.9:80\";proto=https")]
    {
        let app = App::with(
            policy([]).trusted_proxies(["192.0.2.1"]).client_ip_header(header),
            |layer| layer.tickets(true),
        );
        for text in
            texts(&pieces).filter(|text| http::HeaderValue::from_bytes(text.as_bytes()).is_ok())
        {
            let client = |line: &str| {
                app.answer(get("/").header(header, line.as_bytes()))
                    .extensions()
                    .get::<Ticket>()
                    .unwrap()
                    .client_ip()
            };
            assert!(client(&text).is_some());
            assert_eq!(client(&format!("{text}, {entry}")), "203.0.113.9".parse().ok(), "{text}");
        }
    }
}

#[test]
fn rules_take_whatever_axum_routes_and_exemptions_nothing_else() {
    use tower::ServiceExt;
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for pattern in [
        "/",
        "/a",
        "/a/",
        "/a/b",
        "/a/{x}",
        "/{x}/b",
        "/a/{x}/",
        "/a/{*x}",
        "/{*x}",
        "/a{x}",
        "/{x}/{y}",
        "/{x}/{y}/",
    ] {
        let router = axum::Router::new().route(pattern, axum::routing::any(""));
        let (covered, exempt) = (
            App::new([per_ip(bucket(0)).route(pattern)]),
            App::of(policy([per_ip(bucket(0))]).exempt(pattern)),
        );
        for path in texts(PATH_PIECES)
            .chain(short_paths())
            .map(|text| format!("/{text}"))
            .filter(|path| path.parse::<http::Uri>().is_ok())
        {
            let is_routed = runtime
                .block_on(router.clone().oneshot(get(&path).body(String::new()).unwrap()))
                .unwrap()
                .status()
                == 200;
            assert!(!is_routed || covered.status(get(&path)) == 429, "{path} escapes {pattern}");
            assert!(
                is_routed || exempt.status(get(&path)) == 429,
                "{path} is exempt under {pattern}"
            );
        }
    }
}

#[test]
fn any_route_is_an_error_or_works() {
    let built = texts(PATH_PIECES).filter_map(|text| {
        policy([once(Key::param("x").or(Key::route())).route(format!("/{text}"))]).build().ok()
    });
    let statuses: Vec<_> = built
        .map(|policy| {
            App { layer: tower_sluice::RateLimitLayer::new(policy), clock: Default::default() }
                .status(get("/a/b"))
        })
        .collect();
    assert!(statuses.len() > 10 && statuses.iter().all(|status| *status == 200));
}

#[test]
fn a_rate_that_parses_reads_back_the_same_and_runs() {
    let pieces = [
        "1",
        "0",
        "7",
        "999999999",
        ".",
        "/",
        "/",
        "per",
        " ",
        "s",
        "ns",
        "m",
        "month",
        "year",
        "r",
        "_",
        ",",
    ];
    let rates: Vec<Rate> = texts(&pieces)
        .flat_map(|text| [format!("{text}/s"), format!("5/{text}"), text])
        .flat_map(|text| text.parse())
        .collect();
    assert!(rates.len() > 50);
    for rate in rates {
        assert_eq!(rate.to_string().parse(), Ok(rate));
        for limiter in
            [Limit::token_bucket(rate), Limit::leaky_bucket(rate), Limit::sliding_window(rate)]
                .map(|limit| Limiter::builder(manual(limit).max_keys(1)).build())
                .iter()
                .flatten()
        {
            assert_eq!(
                limiter.try_acquire_sync((), 1).is_ok(),
                now(limiter.usage(())).unwrap().limit() != Some(0),
                "{rate}"
            );
        }
    }
}

#[test]
fn no_grpc_timeout_lengthens_a_wait() {
    let app = App::new([once(Key::global()).max_wait(ms(1000))]);
    app.volley(1);
    for timeout in texts(&["9", "0", "99999999", "H", "S", "n", "+", "-", " "])
        .filter_map(|text| http::HeaderValue::from_bytes(text.as_bytes()).ok())
    {
        assert_eq!(app.status(get("/").header("grpc-timeout", timeout)), 429);
    }
}

#[cfg(feature = "cli")]
#[test]
fn damaged_log_lines_lose_no_sound_one() {
    let pieces = [
        "\"",
        ",",
        ";",
        " ",
        "[",
        "]",
        "\\",
        "-",
        "/",
        "9999999999",
        "0",
        ".",
        "::",
        "%",
        "+2500",
        "\t",
    ];
    let policy = "[[rule]]\nname = 'sound'\nroute = '/sound'\nkey = 'ip'\nrate = '0/s'\n[[rule]]\nname = 'all'\nkey = ['query:a', 'header:user-agent']\nrate = '9/s'\nmax_wait = '1s'";
    for (header, line) in [
        (
            "",
            r#"192.0.2.1 - - [17/May/2015:10:05:03 +0000] "GET /@?a=1 HTTP/1.1" 200 5 "-" "curl""#,
        ),
        (
            "time,ip,path,status,duration,user-agent\n",
            "2015-05-17 10:05:03,192.0.2.1,/@?a=1,200,0.5,curl",
        ),
        (
            "",
            r#"{"ts":1431857103.5,"request":{"client_ip":"192.0.2.1","uri":"/@?a=1","headers":{"User-Agent":["curl"]}}}"#,
        ),
        (
            "",
            r#"<190>May 17 10:05:03 web nginx: a:80 192.0.2.1 - - [17/May/2015:10:05:03 +0000] "GET /@?a=1 HTTP/1.1" 200 5 - "curl" "192.0.2.2""#,
        ),
        (
            "#Fields: date time c-ip cs-uri-stem cs-uri-query cs(User-Agent)\n",
            "2015-05-17 10:05:03 192.0.2.1 /@ a=1 curl",
        ),
    ] {
        let (mut log, mut random, mut sound) =
            (format!("{header}{}\n", line.replace('@', "other")), Rng::with_seed(2), 0);
        for text in texts(&pieces) {
            let mut damaged = line.to_owned();
            let at = random.usize(..line.len());
            damaged.replace_range(
                at..random.usize(at..=line.len().min(at + 4)),
                &text.replace('\n', ""),
            );
            // In CSV a quote may rightly join lines, so those that could be joined are kept out of reach.
            let gap = if header.is_empty() { 1 } else { 17 };
            log += &format!("{damaged}{}{}\n", "\n".repeat(gap), line.replace('@', "sound"));
            sound += 1;
        }
        assert_eq!(crate::command::summary(policy, log)["rules"][0]["rejected"], sound);
    }
}
