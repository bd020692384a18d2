//! Keys and routes over real sockets: on HTTP/1.1 and HTTP/2, wherever a layer can stand in an axum app.

use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::extract::RawPathParams;
use axum::routing::any;
use http::{Request, Response, Version};
use tower::{Layer, ServiceExt};
use tower_sluice::service::ResponseBody;
use tower_sluice::{Key, PolicyReader, RateLimitLayer};

use crate::harness::*;
use crate::support::example::send;

const PLACES: [&str; 7] =
    ["route", "router", "nest", "nest_service", "round nest_service", "fallback", "whole app"];

/// Serves `/api/users/{id}` and `/api/other`, with the layer in this place.
async fn serve(place: &str, layer: RateLimitLayer) -> SocketAddr {
    let api = || Router::new().route("/users/{id}", any("user")).route("/other", any("other"));
    let whole =
        || Router::new().route("/api/users/{id}", any("user")).route("/api/other", any("other"));
    let app = match place {
        "route" => Router::new()
            .route("/api/users/{id}", any("user").layer(layer.clone()))
            .route("/api/other", any("other").layer(layer)),
        "router" => whole().layer(layer),
        "nest" => Router::new().nest("/api", api().layer(layer)),
        "nest_service" => Router::new().nest_service("/api", api().layer(layer)),
        "round nest_service" => Router::new().nest_service("/api", api()).layer(layer),
        "fallback" => Router::new().fallback(any("any").layer(layer)),
        _ => {
            let to_axum = |response: Response<ResponseBody<Body>>| response.map(Body::new);
            let app = ServiceExt::<Request<Body>>::map_response(layer.layer(whole()), to_axum);
            let app = axum::ServiceExt::<Request<Body>>::into_make_service_with_connect_info::<
                SocketAddr,
            >(app);
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(async { axum::serve(listener, app).await });
            return address;
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(async { axum::serve(listener, app).await });
    address
}

/// Sends each step's request, from the client with its number, under one request an hour. `settings`
/// may name the server's `AUTHORITY`.
async fn check(settings: &str, steps: &[(u8, &str, u16)]) {
    for (place, version) in PLACES
        .iter()
        .flat_map(|place| [Version::HTTP_11, Version::HTTP_2].map(|version| (place, version)))
    {
        let layer = RateLimitLayer::new(policy([]).build().unwrap());
        let server = serve(place, layer.clone()).await;
        let text = format!(
            "client_ip.trusted_proxies = '127.0.0.1'\n[[rule]]\nname = 'a'\nrate = '1/h'\n{}",
            settings.replace("AUTHORITY", &server.to_string())
        );
        layer.reload(PolicyReader::new().parse(&text).unwrap()).unwrap();
        for (client, path, status) in steps {
            let request = Request::get(format!("http://{server}{path}"))
                .version(version)
                .header("x-forwarded-for", format!("192.0.2.{client}"))
                .header("authorization", format!("Bearer {client}"))
                .header("cookie", "theme=dark")
                .header("cookie", format!("session={client}"));
            let response = send(request.body(String::new()).unwrap()).await;
            assert_eq!(
                response.status(),
                *status,
                "{settings}: {place}, {version:?}, {client} {path}"
            );
        }
    }
}

const USER_1: &str = "/api/users/1";
const USER_2: &str = "/api/users/2";

#[tokio::test]
async fn each_client_has_its_own_count() {
    for key in ["'ip'", "'bearer'", "'cookie:session'", "['ip', 'route']", "['bearer', 'param:id']"]
    {
        let steps = [(1, USER_1, 200), (2, USER_1, 200), (3, USER_1, 200), (1, USER_1, 429)];
        check(&format!("key = {key}"), &steps).await;
    }
}

#[tokio::test]
async fn a_rule_s_routes_and_parameters_see_the_whole_path() {
    let steps = [
        (1, USER_1, 200),
        (1, USER_2, 200),
        (2, USER_1, 429),
        (1, "/api/other", 200),
        (1, "/api/other", 200),
    ];
    check("key = 'param:id'\nroute = 'GET /api/users/{id}'", &steps).await;
    let steps = [(1, USER_1, 200), (1, USER_2, 429), (1, "/api/other", 200), (2, USER_1, 200)];
    check("key = ['ip', 'route']\nroute = ['/api/users/{id}', '/api/other']", &steps).await;
    let steps = [
        (1, "/api/other?q=1", 200),
        (1, "/api/other?q=1", 200),
        (1, "/api/users/1?q=1", 200),
        (1, "/api/users/1?q=2", 200),
        (2, "/api/users/2?q=1", 429),
    ];
    check("key = 'query:q'\nexcept = '/api/other'", &steps).await;
}

#[tokio::test]
async fn the_host_header_is_found_in_both_versions() {
    let steps = [(1, USER_1, 200), (2, USER_1, 429)];
    check("key = 'header:host'\non_missing_key = 'reject'", &steps).await;
    check("key = 'host'\nhost = '127.0.0.1'\non_missing_key = 'reject'", &steps).await;
    check("key = 'global'\nwhen = 'header:Host=AUTHORITY'", &steps).await;
    check("key = 'global'\nwhen = 'header:host=other'", &[(1, USER_1, 200), (2, USER_1, 200)])
        .await;
}

#[tokio::test]
async fn patterns_match_what_axum_matches() {
    let patterns = [
        "/",
        "/a",
        "/a/",
        "/{x}",
        "/{x}/",
        "/a/{x}/b",
        "/a{x}",
        "/a{x}/b",
        "/{*x}",
        "/a/{*x}",
        "/a{*x}",
        "/a/b{*x}",
        "/{y}/b{*x}",
        "/{{a}}/{x}",
        "/a:b/{x}",
        "/a%20b/{x}",
        "/a.b/{x}",
        "/a*b/{x}",
    ];
    let paths = [
        "/", "/a", "/a/", "/b", "/b/", "/ab", "/ac", "/ab/", "/ab/b", "/a/b", "/a/c", "/a/b/",
        "/a/b/b", "/a/b/c", "/a/bc", "/a/bc/d", "/a/c/b", "/{a}/1", "/a:b/1", "/a%20b/1", "/a.b/1",
        "/a*b/1",
    ];
    let value_of_x = async |params: RawPathParams| {
        params
            .iter()
            .find(|(name, _)| *name == "x")
            .map_or(String::new(), |(_, value)| value.to_owned())
    };
    for pattern in patterns {
        let router = Router::new().route(pattern, any(value_of_x));
        let mut matches = 0;
        for path in paths {
            let request = || get(path).body(Body::empty()).unwrap();
            let response = router.clone().oneshot(request()).await.unwrap();
            let is_match = response.status() == 200;
            let is_covered =
                App::new([once(Key::global()).route(pattern)]).passing(2, || get(path)) == 1;
            let is_exempt = App::of(policy([once(Key::global())]).exempt(pattern))
                .passing(2, || get(path))
                == 2;
            assert!(is_covered >= is_match && is_exempt <= is_match, "{pattern} {path}");
            let value = axum::body::to_bytes(response.into_body(), 99).await.unwrap();
            // Routers differ on trailing slashes and empty parameters, so those need not be exempt.
            let is_disputed = pattern.contains("x}") && (value.is_empty() || path.ends_with('/'));
            assert!(is_exempt == is_match || is_disputed, "{pattern} {path}");
            matches += usize::from(is_match);
            if value.is_empty() || is_disputed {
                continue;
            }
            // The parameter is the router's value, whether the rule or the router has the pattern.
            for rule in [once(Key::param("x")).route(pattern), once(Key::param("x"))] {
                let layer = App::new([rule]).layer;
                router.clone().layer(layer.clone()).oneshot(request()).await.unwrap();
                let usage = layer.limiter("once").unwrap().usage(&value).await.unwrap();
                assert_eq!(usage.remaining(), 0, "{pattern} {path}");
            }
        }
        assert!(matches > 0, "{pattern}");
    }
}

#[tokio::test]
async fn a_parameter_is_found_in_router_patterns_that_a_rule_could_not_have() {
    for (pattern, start) in [("/a//{x}", "/a//"), ("/:a/{x}", "/:a/"), ("/a*/{x}", "/a*/")] {
        let router = Router::new().without_v07_checks().route(pattern, any("ok"));
        let router = router.layer(App::new([once(Key::param("x"))]).layer);
        for (value, status) in [(1, 200), (2, 200), (1, 429)] {
            let request = get(&format!("{start}{value}")).body(Body::empty()).unwrap();
            assert_eq!(
                router.clone().oneshot(request).await.unwrap().status(),
                status,
                "{pattern}"
            );
        }
    }
}
