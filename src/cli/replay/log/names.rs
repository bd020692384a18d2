//! The names that logs give their fields. A new product needs only its names added here.
//!
//! Names are compared in their [`normalized`] form, and in each list the earlier name wins.

use crate::time::{MILLISECOND, Nanos, SECOND};

/// Names that always mean the time at which the request arrived.
pub(super) const START: &[&str] =
    &["StartUTC", "StartLocal", "EdgeStartTimestamp", "request_creation_time", "start_time"];

/// Names for the time at which the request arrived or, in a log with one of [`LOGGED_AT_END`], ended.
pub(super) const TIME: &[&str] = &[
    "time",
    "msec",
    "timestamp",
    "@timestamp",
    "ts",
    "time_iso8601",
    "time_local",
    "datetime",
    "event_time",
    "tsNs",
    "timestamp_ms",
    "date",
];

/// The names in [`TIME`] for a finer copy of the same moment, which a server writes beside a whole second.
pub(super) const FINER_TIME: &[&str] = &["msec", "timestamp_ms", "tsNs"];

/// When the response ended. It gives the duration where no field does.
pub(super) const END: &[&str] = &["EdgeEndTimestamp", "end_time"];

pub(super) const ADDRESS: &[&str] = &[
    "ip",
    "client_ip",
    "request.client_ip",
    "ClientHost",
    "remote_addr",
    "remote_ip",
    "request.remote_ip",
    "request.remote_addr",
    "c-ip",
    "source.ip",
    "src_ip",
    "ip_address",
    "client.address",
    "source.address",
    "remote_address",
    "ClientAddr",
    "downstream_remote_address",
    "httpRequest.remoteIp",
    "properties.clientIP",
    "second_address",
];

/// A whole request line, such as `GET /items HTTP/1.1`.
pub(super) const REQUEST_LINE: &str = "request";

pub(super) const METHOD: &[&str] = &[
    "method",
    "request_method",
    "http_method",
    "http.request.method",
    "ClientRequestMethod",
    "cs-method",
    "httpRequest.requestMethod",
    "properties.httpMethod",
    "verb",
    REQUEST_LINE,
];

/// nginx's `uri` is the path after rewriting, so the request line comes before it.
pub(super) const PATH: &[&str] = &[
    "path",
    "request_uri",
    "RequestPath",
    "ClientRequestURI",
    "ClientRequestPath",
    "url.original",
    "url.path",
    "cs-uri-stem",
    "cs-uri",
    "x-envoy-origin-path",
    "httpRequest.requestUrl",
    "properties.originalRequestUriWithArgs",
    "properties.requestUri",
    REQUEST_LINE,
    "uri",
    "url",
    "url.full",
    "request_url",
    "http.url",
    "http.path",
];

pub(super) const QUERY: &[&str] = &[
    "query",
    "query_string",
    "args",
    "url.query",
    "cs-uri-query",
    "request_query",
    "properties.requestQuery",
];

pub(super) const STATUS: &[&str] = &[
    "status",
    "status_code",
    "DownstreamStatus",
    "EdgeResponseStatus",
    "sc-status",
    "http.response.status_code",
    "http.status_code",
    "http_status",
    "response_status",
    "response_code",
    "httpRequest.status",
    "properties.httpStatus",
];

/// The text of another log's line, as Docker, journald, Loki and Elasticsearch keep it.
pub(super) const MESSAGE: &[&str] = &["log", "line", "message"];

/// What a log puts before a header's name: `http_user_agent`, `cs(User-Agent)` and so on.
pub(super) const HEADER_PREFIXES: &[&str] = &[
    "",
    "http_",
    "request.headers.",
    "request_",
    "cs",
    "headers.",
    "http.request.headers.",
    "httpRequest.",
    "properties.",
];

/// Other names for a header. CloudFront's `cs(Host)` is its own domain, so these come first.
pub(super) const HEADER_ALIASES: &[(&str, &[&str])] = &[
    (
        "host",
        &[
            "x-host-header",
            "ClientRequestHost",
            "url.domain",
            "authority",
            ":authority",
            "properties.originalHost",
            "vhost",
        ],
    ),
    ("user-agent", &["ClientRequestUserAgent", "user_agent.original"]),
    ("referer", &["ClientRequestReferer", "http.request.referrer", "referrer", "http_referrer"]),
    ("x-forwarded-for", &["forwarded_for", "xff"]),
];

/// Names for a duration. Each also matches with one of [`UNITS`] after it, such as `latency_ms` or `Duration (s)`.
pub(super) const DURATION: &[&str] = &[
    "duration",
    "request_time",
    "time-taken",
    "event.duration",
    "request_duration",
    "response_time",
    "latency",
    "elapsed",
    "httpRequest.latency",
    "properties.timeTaken",
];

pub(super) const UNITS: &[(&str, Nanos)] = &[
    ("s", SECOND),
    ("sec", SECOND),
    ("seconds", SECOND),
    ("ms", MILLISECOND),
    ("millis", MILLISECOND),
    ("us", 1_000),
    ("ns", 1),
];

/// The units of durations whose names state none. A row has the duration's name, a field that
/// identifies the product, and the unit. The first row that fits is taken.
pub(super) const IMPLIED_UNITS: &[(&str, Option<&str>, Nanos)] = &[
    // Traefik
    ("Duration", Some("StartUTC"), 1),
    ("Duration", Some("StartLocal"), 1),
    ("Duration", Some("DownstreamStatus"), 1),
    ("Duration", Some("ClientHost"), 1),
    // Envoy
    ("duration", Some("response_flags"), MILLISECOND),
    ("duration", Some("downstream_remote_address"), MILLISECOND),
    // Azure Application Gateway v2. Version 1 has no `transactionId`, and counts milliseconds.
    ("properties.timeTaken", Some("properties.transactionId"), SECOND),
    // Caddy
    ("duration", Some("request.proto"), SECOND),
    // IIS
    ("time-taken", Some("s-ip"), MILLISECOND),
    ("time-taken", Some("sc-win32-status"), MILLISECOND),
    ("time-taken", Some("s-sitename"), MILLISECOND),
    // CloudFront
    ("time-taken", Some("x-edge-location"), SECOND),
    ("time-taken", Some("x-edge-result-type"), SECOND),
    // nginx
    ("request_time", None, SECOND),
    // Elastic Common Schema
    ("event.duration", None, 1),
];

/// A log with one of these has the time of the response's end: nginx, W3C and Caddy.
pub(super) const LOGGED_AT_END: &[&str] = &["request_time", "time-taken", "request.proto"];

/// Caddy names the source of each line in this field.
pub(super) const LOGGER: &str = "logger";
/// Caddy's loggers whose lines repeat a request of the access log, or have one that no site served.
pub(super) const OTHER_LOGGERS: &[&str] = &["http.log.error", "http.handlers", "admin", "tls"];

/// Makes `client_ip`, `ClientIP`, `Client IP` and Kibana's `client.ip.keyword` the same name.
pub(super) fn normalized(name: &str) -> String {
    let name = name.strip_suffix(".keyword").unwrap_or(name);
    let letters = name.chars().filter(|c| !matches!(c, '_' | '-' | '.' | ' ' | '(' | ')'));
    letters.flat_map(char::to_lowercase).collect()
}

/// The names under which a log may have a header or a `custom:` value.
pub(super) fn of_column(column: &str) -> Vec<String> {
    let mut names = Vec::new();
    if let Some((_, aliases)) = HEADER_ALIASES.iter().find(|(header, _)| *header == column) {
        names.extend(aliases.iter().map(|alias| (*alias).to_owned()));
    }
    names.extend(HEADER_PREFIXES.iter().map(|prefix| format!("{prefix}{column}")));
    names
}

/// Every name of a duration, with the unit that the name states.
pub(super) fn of_duration() -> Vec<(String, Option<Nanos>)> {
    let mut names = Vec::new();
    for stem in DURATION {
        names.push(((*stem).to_owned(), None));
        names.extend(UNITS.iter().map(|(suffix, unit)| (format!("{stem}_{suffix}"), Some(*unit))));
    }
    names
}

/// Every name in this file, apart from those of headers.
pub(super) fn all() -> Vec<String> {
    let lists = [START, TIME, END, ADDRESS, METHOD, PATH, QUERY, STATUS, MESSAGE, LOGGED_AT_END];
    let mut names = lists.concat();
    names.push(LOGGER);
    names.extend(IMPLIED_UNITS.iter().filter_map(|(_, marker, _)| *marker));
    let durations = of_duration().into_iter().map(|(name, _)| name);
    names.into_iter().map(str::to_owned).chain(durations).collect()
}
