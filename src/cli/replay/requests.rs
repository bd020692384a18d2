//! Turns what was recorded into requests.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::traffic;
use super::traffic::{FORWARDED_LIST, Traffic};
use crate::cli::columns::CustomValues;
use crate::config::ClientIp;
use crate::config::policy::Policy;
use crate::time::Nanos;

/// What the app did, carried as the request's body.
pub(super) struct Recorded {
    pub status: StatusCode,
    pub duration: Nanos,
}

/// The most entries in the forwarding header that is made up for `proxy_hops`. With more hops no
/// header is made up, and the layer uses the peer's address.
const MAX_HOPS: usize = 16;

pub(super) struct Requests {
    columns: Vec<Use>,
    /// The header in which the policy expects forwarded addresses.
    forwarding_header: Option<HeaderName>,
    /// How many copies of the client's address to put in `forwarding_header`, if the log lacks that header.
    hops: Option<usize>,
}

/// The fields that clients' addresses were taken from, with the forwarding header if the policy trusts it.
pub(super) fn client_fields(settings: &ClientIp, traffic: &Traffic) -> Vec<String> {
    let mut fields = traffic.notes.client_fields.clone();
    let has_proxies = settings.hops.is_some() || !settings.trusted.is_empty();
    if has_proxies && traffic.has(settings.header.as_str()) {
        fields.push(format!("header:{}", settings.header.as_str()));
    }
    fields
}

enum Use {
    Header(HeaderName),
    Custom(Arc<str>),
    Nothing,
}

impl Requests {
    pub(super) fn new(policy: &Policy, traffic: &Traffic) -> Self {
        let use_of = |column: &Arc<str>| match column.strip_prefix("custom:") {
            Some(name) => Use::Custom(name.into()),
            None => column.parse().map_or(Use::Nothing, Use::Header),
        };
        let client_ip = &policy.0.client_ip;
        let header = client_ip.header.as_str();
        Self {
            columns: traffic.columns.iter().map(use_of).collect(),
            forwarding_header: header.parse().ok(),
            hops: client_ip.hops.filter(|hops| *hops <= MAX_HOPS && !traffic.has(header)),
        }
    }

    /// Reuses the allocations of a `spare` head.
    pub(super) fn build(
        &self,
        recorded: &traffic::Request<'_>,
        spare: Option<Parts>,
    ) -> Request<Recorded> {
        let status =
            recorded.status.and_then(|status| status.try_into().ok()).unwrap_or(StatusCode::OK);
        let body = Recorded { status, duration: recorded.duration.unwrap_or(0) };
        let mut request = match spare {
            Some(head) => Request::from_parts(head, body),
            None => Request::new(body),
        };
        request.headers_mut().clear();
        // Of a reused head's extensions only the peer's address may stay, and it is overwritten below.
        if request.extensions().len() > 1 {
            request.extensions_mut().clear();
        }
        *request.method_mut() = method(recorded.method);
        *request.uri_mut() =
            if recorded.path.is_empty() { Uri::default() } else { uri(recorded.path) };
        let peer = SocketAddr::new(recorded.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0);
        *request.extensions_mut().get_or_insert(peer) = peer;
        for (column, value) in &recorded.fields {
            match &self.columns[usize::from(*column)] {
                Use::Header(name) => {
                    _ = request.headers_mut().try_append(name, header_value(value))
                }
                Use::Custom(name) => {
                    let value = String::from_utf8_lossy(value).into_owned();
                    request
                        .extensions_mut()
                        .get_or_insert_default::<CustomValues>()
                        .0
                        .push((Arc::clone(name), value));
                }
                Use::Nothing => {}
            }
        }
        if let Some(header) = &self.forwarding_header
            && let Some(list) = self.forwarded_list(recorded)
            && !request.headers().contains_key(header)
        {
            let prefix = if header == "forwarded" { "for=" } else { "" };
            let entries: Vec<_> =
                list.split(',').map(|entry| format!("{prefix}{}", entry.trim())).collect();
            _ = request
                .headers_mut()
                .try_insert(header, header_value(entries.join(",").as_bytes()));
        }
        request
    }

    /// What proxies would have sent, for a log that has no field for their header.
    fn forwarded_list(&self, recorded: &traffic::Request<'_>) -> Option<String> {
        match recorded.fields.iter().find(|(column, _)| *column == FORWARDED_LIST) {
            Some((_, list)) => Some(String::from_utf8_lossy(list).into_owned()),
            None => {
                let (hops, address) = (self.hops?, recorded.address?);
                Some(vec![address.to_string(); hops].join(","))
            }
        }
    }
}

fn method(name: &[u8]) -> Method {
    let name =
        if name.iter().any(u8::is_ascii_lowercase) { &name.to_ascii_uppercase() } else { name };
    Method::from_bytes(name).unwrap_or_default()
}

/// A log may hold bytes that a request could not, so those are escaped.
fn uri(path: &[u8]) -> Uri {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    let escaped = || {
        format!("{}{}", if path.starts_with(b"/") { "" } else { "/" }, percent_encode(path, UNSAFE))
            .parse()
    };
    Uri::try_from(path)
        .ok()
        .filter(|uri| !uri.path().is_empty())
        .or_else(|| escaped().ok())
        .unwrap_or_default()
}

fn header_value(value: &[u8]) -> HeaderValue {
    let escaped = |_| HeaderValue::try_from(percent_encode(value, CONTROLS).to_string());
    HeaderValue::from_bytes(value).or_else(escaped).unwrap_or(HeaderValue::from_static(""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_head_keeps_nothing_of_its_last_request() {
        let last = Request::put("/a").header("x-a", "1").extension("a ticket");
        let (head, ()) =
            last.extension(SocketAddr::from(([192, 0, 2, 1], 1))).body(()).unwrap().into_parts();
        let requests = Requests { columns: Vec::new(), forwarding_header: None, hops: None };
        let next = requests.build(&traffic::Request::default(), Some(head));
        assert_eq!((next.method(), next.uri().path()), (&Method::GET, "/"));
        assert_eq!((next.headers().len(), next.extensions().len()), (0, 1));
        assert!(next.extensions().get::<SocketAddr>().unwrap().ip().is_unspecified());
    }
}
