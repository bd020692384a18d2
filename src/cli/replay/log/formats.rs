//! The built-in layouts of text logs, written as nginx would write them, and the `--format` flag.

use std::str::FromStr;

use super::pattern::Pattern;

/// How the common format and all its relatives begin. `$clients` is the address and the user's
/// names, with or without a virtual host before them.
pub(super) const COMMON: &str = r#"$clients[$time_local] "$request""#;

/// What follows in the combined format. The common format ends before the referrer.
pub(super) const COMBINED: &str = r#" $status $bytes "$http_referer" "$http_user_agent""#;

/// [`COMBINED`] for layouts that have other fields between the referrer and the user agent.
pub(super) const COMBINED_WITH_GAP: &str =
    r#" $status $bytes "$http_referer" $gap "$http_user_agent""#;

/// What nginx's `main`, ingress-nginx and Traefik add to the combined format.
pub(super) const EXTENSIONS: [&str; 3] = [
    r#" "$http_x_forwarded_for""#,
    r#" $request_length $request_time [$proxy_upstream_name] ["#,
    r#" $request_count "$router" "$server_url" ${duration_ms}ms"#,
];

/// The formats that `--format` knows by name. Istio's lines also fit Envoy's format, so Istio comes first.
const NAMED: [(&str, &str); 4] = [
    (
        "alb",
        concat!(
            "$type $end_time $elb $remote_addr:$remote_port $target $receiving $waiting $sending ",
            r#"$status $target_status $received $sent "$request_method $url $protocol" "#,
            r#""$http_user_agent" $cipher $tls $target_group "$http_x_amzn_trace_id" "$domain" "#,
            r#""$certificate" $priority $request_creation_time"#,
        ),
    ),
    (
        "istio",
        concat!(
            r#"[$start_time] "$request" $status $flags $details $termination "$failure" $received $sent "#,
            r#"$duration_ms $upstream_ms "$http_x_forwarded_for" "$http_user_agent" "$http_x_request_id" "#,
            r#""$host" "$upstream" $cluster $upstream_local $downstream_local $downstream_remote_address"#,
        ),
    ),
    (
        "envoy",
        concat!(
            r#"[$start_time] "$request" $status $flags $received $sent $duration_ms $upstream_ms "#,
            r#""$http_x_forwarded_for" "$http_user_agent" "$http_x_request_id" "$host""#,
        ),
    ),
    (
        "haproxy",
        concat!(
            "$remote_addr:$remote_port [$start_time] $frontend $backend ",
            "$receiving/$queued/$connecting/$waiting/$duration_ms $status $bytes ",
            r#"$request_cookie $response_cookie $state $connections $queues "$request""#,
        ),
    ),
];

/// The value of `--format`.
#[derive(Clone)]
pub(crate) struct Format {
    pub(super) pattern: Pattern,
    /// The format's name, if it is built in.
    pub(super) name: Option<&'static str>,
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((name, format)) = NAMED.iter().find(|(name, _)| name.eq_ignore_ascii_case(text))
        {
            return Ok(Self { pattern: Pattern::new(format)?, name: Some(name) });
        }
        if !text.contains('$') {
            return Err("expected alb, envoy, haproxy, istio, or an nginx log_format string in \
                        single quotes, such as '$remote_addr [$time_local] \"$request\"'. Common and \
                        combined logs, JSON lines, W3C logs and CSV need no --format"
                .to_owned());
        }
        // In nginx.conf a format is several strings in single quotes, which nginx joins.
        let format = if text.trim_start().starts_with('\'') || text.contains("log_format ") {
            text.split('\'').skip(1).step_by(2).collect()
        } else {
            text.to_owned()
        };
        let pattern = Pattern::new(&format.replace("\\t", "\t").replace("$is_args$args", ""))?;
        Ok(Self { pattern, name: None })
    }
}

/// The name of the format that fits a line, to suggest it.
pub(super) fn name_for(line: &[u8]) -> Option<&'static str> {
    let fits = |format: &str| {
        let mut values = Default::default();
        Pattern::new(format).is_ok_and(|pattern| pattern.read(line, &mut values).is_some())
    };
    NAMED.iter().find(|(_, format)| fits(format)).map(|(name, _)| *name)
}
