//! Reading values out of a request's head, in time linear in its size.

use std::borrow::Cow;
use std::cell::OnceCell;

use http::header::{AUTHORIZATION, COOKIE, HeaderValue};
use percent_encoding::percent_decode;

use super::client_ip::{Client, ClientResolver};
use crate::config::host::{Host, Hosts, hosts_of};
use crate::config::{Found, RequestHead};

/// A request as rules see it.
pub(super) struct RequestView<'a> {
    pub head: RequestHead<'a>,
    clients: &'a ClientResolver,
    client: OnceCell<Client>,
    hosts: OnceCell<Hosts>,
}

impl<'a> RequestView<'a> {
    pub(super) fn new(head: RequestHead<'a>, clients: &'a ClientResolver) -> Self {
        Self { head, clients, client: OnceCell::new(), hosts: OnceCell::new() }
    }

    /// Is found once, and only if some rule needs it.
    #[inline]
    pub(super) fn client(&self) -> Client {
        *self.client.get_or_init(|| self.clients.find(&self.head))
    }

    /// The client, for a rule that counts by its address.
    #[inline]
    pub(super) fn client_to_count(&self) -> Client {
        let client = self.client();
        self.clients.inspect(&self.head, client);
        client
    }

    pub(super) fn hosts(&self) -> &[Host] {
        self.hosts.get_or_init(|| hosts_of(&self.head))
    }

    /// The whole path, which `nest` cuts short in the request's own URI.
    pub(super) fn path(&self) -> &'a str {
        #[cfg(feature = "axum")]
        if let Some(original) = self.head.extensions.get::<axum::extract::OriginalUri>() {
            return original.path();
        }
        self.head.uri.path()
    }

    /// The pattern of the axum route that the request is on its way to.
    pub(super) fn matched_route(&self) -> Option<&'a str> {
        #[cfg(feature = "axum")]
        return self.head.extensions.get().map(axum::extract::MatchedPath::as_str);
        #[cfg(not(feature = "axum"))]
        None
    }

    pub(super) fn bearer(&self) -> Found<&'a [u8]> {
        let lines = self.head.headers.get_all(AUTHORIZATION).iter();
        let credentials = match Found::among(lines.map(|line| line.as_bytes().trim_ascii())) {
            Found::One(credentials) => credentials,
            other => return other,
        };
        let (scheme, rest) = credentials.split_at_checked(6).unwrap_or_default();
        if !matches!(rest, [b' ' | b'\t', ..]) || !scheme.eq_ignore_ascii_case(b"bearer") {
            return Found::None;
        }
        Found::One(rest.trim_ascii())
    }

    /// Decoded as servers do, so that a second spelling of a value is not a second key.
    pub(super) fn cookie(&self, name: &str) -> Found<Cow<'a, [u8]>> {
        let lines = self.head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes);
        let pairs = lines.flat_map(|line| line.split(|byte| *byte == b';')).map(name_and_value);
        let unquoted = |value: &'a [u8]| {
            value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value)
        };
        let named = pairs.filter(|(key, _)| percent_decode(key.trim_ascii()).eq(name.bytes()));
        Found::among(named.map(|(_, value)| percent_decode(unquoted(value.trim_ascii())).into()))
    }

    pub(super) fn query(&self, name: &str) -> Found<Cow<'a, [u8]>> {
        let query = self.head.uri.query().unwrap_or("").as_bytes();
        let pairs = query.split(|byte| *byte == b'&').map(name_and_value);
        let named = pairs.filter(|(key, _)| *form_decoded(key) == *name.as_bytes());
        Found::among(named.map(|(_, value)| form_decoded(value)))
    }
}

fn name_and_value(pair: &[u8]) -> (&[u8], &[u8]) {
    let mut halves = pair.splitn(2, |byte| *byte == b'=');
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
}

fn form_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced = text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte });
    percent_decode(&spaced.collect::<Vec<_>>()).collect()
}
