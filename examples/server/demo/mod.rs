//! `/demo`. A browser opens only six connections to a server, and would show its own queue instead of
//! the limiter's. So the server makes the traffic of both views, and the page draws what became of it.

mod flood;
mod rules;
mod traffic;
mod volley;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::Redirect;
use axum::routing::get;
use tower_sluice::RateLimitLayer;

use self::rules::Rules;
use crate::Arguments;
use crate::backend::Backend;

const FILES: [(&str, &str, &str); 7] = [
    ("/demo", "text/html", include_str!("page/index.html")),
    ("/demo/style.css", "text/css", include_str!("page/style.css")),
    ("/demo/main.js", "text/javascript", include_str!("page/main.js")),
    ("/demo/draw.js", "text/javascript", include_str!("page/draw.js")),
    ("/demo/rules.js", "text/javascript", include_str!("page/rules.js")),
    ("/demo/volley.js", "text/javascript", include_str!("page/volley.js")),
    ("/demo/flood.js", "text/javascript", include_str!("page/flood.js")),
];

/// `limited` is the service behind `layer`, and `backend` is what serves its `/busy/{ms}`.
pub fn routes(
    arguments: &Arguments,
    limited: Router,
    layer: RateLimitLayer,
    backend: Arc<Backend>,
) -> Router {
    let mut routes = volley::routes(Rules::new(
        arguments.policy.clone(),
        arguments.store.is_some(),
        limited.clone(),
        layer.clone(),
    ))
    .merge(flood::routes(limited, layer, backend))
    .route("/demo/", get(Redirect::temporary("/demo")));
    for (path, media_type, text) in FILES {
        let headers = [(CONTENT_TYPE, format!("{media_type}; charset=utf-8"))];
        routes = routes.route(path, get((headers, text)));
    }
    routes
}
