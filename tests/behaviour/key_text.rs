//! Keys from text, as an admin endpoint has them.

use tower_sluice::Key;

use crate::harness::*;

#[test]
fn text_names_the_key_that_a_request_was_counted_by() {
    let headers = || Key::header("a").or(Key::header("b")).or(Key::ip());
    for (key, request, text) in [
        (Key::ip(), get("/users/1"), " 192.0.2.1\n"),
        (Key::ip(), from("2001:db8:0:1::9").uri("/users/1"), "2001:db8::/56"),
        (Key::global(), get("/users/1"), ""),
        (Key::ip().and(Key::route()), get("/users/1"), "192.0.2.1 /users/{id}"),
        (Key::param("id"), get("/users/42"), "42"),
        (Key::host(), get("/users/1").header("host", "a.example"), "A.example:443"),
        (Key::bearer().or(Key::ip()), get("/users/1").header("authorization", "Bearer t"), "t"),
        (Key::bearer().or(Key::ip()), get("/users/1"), "192.0.2.1"),
        (headers(), get("/users/1").header("b", "x y"), "header:b=x y"),
        (headers(), get("/users/1").header("a", "192.0.2.1"), "header:a=192.0.2.1"),
        (Key::extension::<String>(), get("/users/1").extension("alice".to_owned()), "alice"),
        (Key::extension::<String>(), get("/users/1").extension("42".to_owned()), "text:42"),
        (Key::extension::<i32>(), get("/users/1").extension(-42), "number:-42"),
    ] {
        let app = App::new([once(key).route("/users/{id}")]);
        let limiter = app.layer.limiter("once").unwrap();
        let reset = || now(limiter.reset(limiter.parse_key(text).unwrap())).unwrap();
        app.status(request);
        assert_eq!([reset(), reset()], [true, false], "{text}");
    }
}

#[test]
fn text_that_cannot_be_such_a_key_is_an_error_that_does_not_quote_it() {
    for (key, text, expected) in [
        (Key::ip(), "secret", "an IP address"),
        (Key::ip(), "192.0.2.0/24", "an IP address"),
        (Key::global(), "secret", "no text"),
        (Key::bearer(), "", "some text"),
        (Key::bearer().and(Key::route()), "secret", "2 values"),
        (Key::ip().and(Key::route()), "192.0.2.1 GET /secret", "a pattern with no method"),
        (Key::header("a").or(Key::header("b")), "secret", "header:b=VALUE"),
        (Key::manual(), "number:secret", "a number"),
    ] {
        let error = App::new([once(key)])
            .layer
            .limiter("once")
            .unwrap()
            .parse_key(text)
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected) && !error.contains("secret"), "{error}");
    }
}
