use tower_sluice::{Key, Rule};

use crate::harness::*;

fn is_refused(app: &App, request: &str) -> bool {
    let (method, path) = request.split_once(' ').unwrap_or(("GET", request));
    app.status(get(path).method(method)) == 429
}

fn wall() -> Rule {
    per_ip(bucket(0))
}

#[test]
fn no_spelling_escapes_a_rule() {
    for (route, covered, free) in [
        (
            "post /api/login",
            &[
                "POST /api/login",
                "POST //api//login/",
                "POST /api/./x/../login?a",
                "POST /%61pi%2Flogin",
                "POST /../api/%2e/login",
                "POST /api//../login",
                "POST /api\\login",
                "POST /a%5Cb/..%2Fapi/login",
                "POST /a%2Fb\\..\\api/login",
                "POST /api/x/..;/login;x",
            ][..],
            &["/api/login", "POST /api", "POST /api/login/x", "POST /api/Login"][..],
        ),
        (
            "GET /users/{id}",
            &[
                "/users/1",
                "HEAD /users/1",
                "/users/a%2Fb",
                "/users/a%2Fb/",
                "/users/..",
                "/users/%2e",
            ],
            &["/users", "/users/1/2", "PUT /users/1"],
        ),
        ("/users/{id}/posts", &["/users//posts"], &["/users/posts"]),
        (
            "/files/{*rest}",
            &["/files/a", "/files/a/b", "/files/..", "/files//", "/x/../files/a"],
            &["/files", "/files/", "/filesx/a"],
        ),
        ("/img-{id}.png", &["/img-1.png"], &["/img-1.jpg"]),
        ("/", &["/", "//", "/a/.."], &["/a"]),
        ("OPTIONS *", &["OPTIONS *", "OPTIONS /", "OPTIONS /a/b"], &["/a"]),
    ] {
        let app = App::new([wall().route(route)]);
        covered
            .iter()
            .for_each(|request| assert!(is_refused(&app, request), "{route} misses {request}"));
        free.iter()
            .for_each(|request| assert!(!is_refused(&app, request), "{route} takes {request}"));
    }
}

#[test]
fn no_spelling_wins_an_exemption() {
    let exempt =
        App::of(policy([wall()]).exempt("/healthz").exempt("/static/{*rest}").exempt("OPTIONS *"));
    for app in [
        exempt,
        App::new([wall().except("/healthz").except("/static/{*rest}").except("OPTIONS *")]),
    ] {
        for request in
            ["/healthz", "/healthz?a", "/static/a/b%20c.png", "/static/.well/", "OPTIONS //x"]
        {
            assert!(!is_refused(&app, request), "{request}");
        }
        for request in [
            "/healthz/",
            "//healthz",
            "/%68ealthz",
            "/api/../healthz",
            "/static/../api",
            "/static/%2e%2e/api",
            "/static/..%2Fapi",
            "/static/..;/api",
            "/static/%252e%252e/api",
            "/static/..\\api",
        ] {
            assert!(is_refused(&app, request), "{request}");
        }
    }
}

#[test]
fn an_empty_parameter_wins_no_exemption() {
    let app = App::of(policy([wall()]).exempt("/a{x}"));
    assert_eq!(["/a", "/ab"].map(|path| is_refused(&app, path)), [true, false]);
}

#[test]
fn every_matching_rule_applies_once() {
    let rule = |name| Rule::new(name, Key::ip(), bucket(9));
    let app = App::new([
        rule("a").route("/users/{id}").route("/{*all}"),
        rule("b").route("/users/me"),
        rule("c").route("/{kind}/me"),
        rule("d").route("/other"),
    ]);
    app.status(get("//users/me"));
    assert_eq!(
        app.layer.snapshot().rules.iter().map(|rule| rule.passed).collect::<Vec<_>>(),
        [1, 1, 1, 0]
    );
}

#[test]
fn the_route_key_is_the_pattern_and_a_parameter_its_value() {
    let app = App::new([once(Key::route()).route("/users/{id}").route("/posts/{id}")]);
    assert_eq!(
        ["/users/1", "/users/2", "/posts/1"].map(|path| is_refused(&app, path)),
        [false, true, false]
    );
    let app = App::new([once(Key::param("id")).route("/users/{id}")]);
    assert_eq!(
        ["/users/1", "/users/2", "//users/%31/"].map(|path| is_refused(&app, path)),
        [false, false, true]
    );
}

#[test]
fn no_spelling_chooses_the_bucket() {
    let app = App::new([once(Key::param("t")).route("/t/{t}/{*rest}").route("/u/{t}")]);
    let paths = [
        "/t/me/x",
        "/t/me/../a/x",
        "/t/me/..%2Fb%2Fx",
        "/t/me/../../u/c",
        "/t/me/../victim/x",
        "/t/victim/x",
    ];
    assert_eq!(paths.map(|path| is_refused(&app, path)), [false, false, true, true, true, false]);
    let app = App::new([once(Key::route()).route("/a").route("/f/{*rest}")]);
    assert_eq!(["/f/../a", "/a"].map(|path| is_refused(&app, path)), [false, false]);
}

#[test]
fn huge_paths_and_headers_take_linear_work() {
    let rule = once(Key::param("rest").and(Key::cookie("a")).or(Key::ip())).route("/{a}/{*rest}");
    let app = App::of(policy([rule]).proxy_hops(9).client_ip_header("forwarded"));
    for piece in ["/", "/..", "/a", "%2F", "%", "\\\"", "\\", ",", ";", "\","] {
        let (path, line) =
            (format!("/a/{}", piece.replace('"', "").repeat(20_000)), piece.repeat(200_000));
        assert!(matches!(
            app.status(get(&path).header("forwarded", &line).header("cookie", &line)),
            200 | 429
        ));
    }
}

#[test]
fn an_empty_parameter_before_a_trailing_slash_escapes_no_rule() {
    for (pattern, path) in [("/a/{x}/", "/a//"), ("/{x}/{y}/", "///"), ("/a/{x}/b/", "/a//b/")] {
        let app = App::new([per_ip(bucket(0)).route(pattern)]);
        assert_eq!(app.status(get(path)), 429, "{path} escapes {pattern}");
    }
}

#[test]
fn a_path_too_odd_to_read_meets_every_rule_that_it_could() {
    let (backslashes, climbs) = ("a\\".repeat(30_000), "..\\".repeat(100));
    let routes = ["/u/{id}/{*rest}", "/u/1/exact", "/u/2/{*rest}", "/login"];
    for (path, covering) in [
        (format!("/u/1/%41;./{backslashes}"), [true, true, false, false]),
        (format!("/u/1/{}exact", "./".repeat(100)), [true, true, false, false]),
        (format!("/u/1/{}{climbs}../../login", &backslashes[..200]), [true; 4]),
        (format!("/u/1/{}%2e%2E/%2e%2e/login", "/".repeat(100)), [true; 4]),
        // Length alone is not odd.
        (format!("/u/1/{}", "a%20b/".repeat(1000)), [true, false, false, false]),
        (format!("/u/1/a%2F{}", "b".repeat(30_000)), [true, false, false, false]),
    ] {
        let refused = routes.map(|route| is_refused(&App::new([wall().route(route)]), &path));
        assert_eq!(refused, covering, "{}", &path[..40]);
    }
    let exempt = App::of(policy([wall()]).exempt("/u/{*rest}"));
    assert!(is_refused(&exempt, &format!("/u/{backslashes}")));
    let by_param = App::new([once(Key::param("id")).route(routes[0])]);
    assert_eq!(
        ["1", "2"].map(|id| is_refused(&by_param, &format!("/u/{id}/{backslashes}"))),
        [false, true]
    );
}
