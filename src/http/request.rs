//! Reading values out of a request's head, in time linear in its size.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};

use http::header::{AUTHORIZATION, COOKIE, HeaderValue};
use percent_encoding::percent_decode;

use super::client_ip::{Client, ClientResolver};
use crate::config::host::{Host, Hosts, hosts_of};
use crate::config::{Found, RequestHead};

/// A request as rules see it.
pub(super) struct RequestView<'a> {
    pub head: RequestHead<'a>,
    clients: &'a ClientResolver,
    client: Cell<Option<Client>>,
    hosts: OnceCell<Hosts>,
}

impl<'a> RequestView<'a> {
    pub(super) fn new(head: RequestHead<'a>, clients: &'a ClientResolver) -> Self {
        Self { head, clients, client: Cell::new(None), hosts: OnceCell::new() }
    }

    /// The client is looked for once, and only if some rule needs it.
    #[inline(always)]
    pub(super) fn client(&self) -> Client {
        let client = match self.client.get() {
            Some(known) => known,
            None => self.clients.find(&self.head),
        };
        self.client.set(Some(client));
        client
    }

    /// The client, for a rule that counts by its address.
    #[inline]
    pub(super) fn client_to_count(&self) -> Client {
        let client = self.client();
        self.clients.warn_if_misconfigured(&self.head, client);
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
        let is_bearer = scheme == b"Bearer" || scheme.eq_ignore_ascii_case(b"bearer");
        match rest {
            [b' ' | b'\t', token @ ..] if is_bearer => Found::One(token.trim_ascii_start()),
            _ => Found::None,
        }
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
        let named = form_urlencoded::parse(query).filter(|(key, _)| key == name);
        Found::among(named.map(|(_, value)| match value {
            Cow::Borrowed(text) => Cow::Borrowed(text.as_bytes()),
            Cow::Owned(text) => Cow::Owned(text.into_bytes()),
        }))
    }
}

fn name_and_value(pair: &[u8]) -> (&[u8], &[u8]) {
    let mut halves = pair.splitn(2, |byte| *byte == b'=');
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
}
