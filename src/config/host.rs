//! Virtual hosts: the ones that a request names, and the patterns that a rule covers.

use http::header::HOST;
use smallvec::SmallVec;

use super::request::RequestHead;
use crate::error::Error;

/// `api.example.com` or `*.example.com`, in lower case.
#[derive(Clone, Debug)]
pub(crate) struct HostPattern(pub String);

impl HostPattern {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let pattern = text.trim().trim_end_matches('.').to_ascii_lowercase();
        let name = pattern.strip_prefix("*.").unwrap_or(&pattern);
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let address = pattern.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if name.split('.').all(is_label)
            || address.is_some_and(|text| text.parse::<std::net::Ipv6Addr>().is_ok())
        {
            return Ok(Self(pattern));
        }
        let expected = match name {
            _ if name.contains([':', '/']) => "a name alone, with no scheme, port or path",
            _ if name.contains('*') => r#"a star only as the first label, as in "*.example.com""#,
            _ if !name.is_ascii() => "the name as clients send it, in its xn-- form",
            _ => r#"a name such as "api.example.com" or "*.example.com", or a list of them"#,
        };
        Err(Error::expected("host", text, expected))
    }

    pub(crate) fn matches(&self, host: &[u8]) -> bool {
        match self.0.as_bytes() {
            [b'*', suffix @ ..] => host.ends_with(suffix),
            name => host == name,
        }
    }
}

/// A host name in lower case, with no port or trailing dot.
pub(crate) type Host = SmallVec<[u8; 48]>;

/// A request's hosts: one, unless the client has named several. We cannot know which of those the app uses.
pub(crate) type Hosts = SmallVec<[Host; 1]>;

/// The hosts in a request's authority and `Host` header.
pub(crate) fn hosts_of(request: &RequestHead<'_>) -> Hosts {
    let authority = request.uri.authority().map(|authority| authority.as_str().as_bytes());
    let lines = request.headers.get_all(HOST).iter().map(|line| line.as_bytes());
    let mut hosts = Hosts::new();
    for host in authority.into_iter().chain(lines).map(bare_host) {
        if hosts.last() != Some(&host) {
            hosts.push(host);
        }
    }
    hosts
}

pub(super) fn bare_host(authority: &[u8]) -> Host {
    let host = authority.rsplit(|byte| *byte == b'@').next().unwrap_or_default().trim_ascii();
    // The colons of an IPv6 address stand before its closing bracket.
    let after_address = host.iter().position(|byte| *byte == b']').unwrap_or(0);
    let port = host.iter().skip(after_address).position(|byte| *byte == b':');
    let host = &host[..port.map_or(host.len(), |at| after_address + at)];
    host.strip_suffix(b".").unwrap_or(host).iter().map(u8::to_ascii_lowercase).collect()
}
