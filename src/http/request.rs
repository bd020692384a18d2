//! Reading values out of a request's head, in time linear in its size.

use std::borrow::Cow;
use std::cell::OnceCell;

use http::header::{AUTHORIZATION, COOKIE};
use percent_encoding::percent_decode;

use super::client_ip::{Client, ClientResolver};
use crate::config::request::{Found, RequestHead};

/// A request as rules see it.
pub(super) struct RequestView<'a> {
    pub head: RequestHead<'a>,
    clients: &'a ClientResolver,
    client: OnceCell<Client>,
}

impl<'a> RequestView<'a> {
    #[inline]
    pub(super) fn new(head: RequestHead<'a>, clients: &'a ClientResolver) -> Self {
        Self { head, clients, client: OnceCell::new() }
    }

    #[inline]
    pub(super) fn client(&self) -> Client {
        *self.client.get_or_init(|| self.clients.find(&self.head))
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
        return self
            .head
            .extensions
            .get::<axum::extract::MatchedPath>()
            .map(axum::extract::MatchedPath::as_str);
        #[cfg(not(feature = "axum"))]
        None
    }

    pub(super) fn bearer(&self) -> Found<&'a [u8]> {
        let lines = self.head.headers.get_all(AUTHORIZATION).iter();
        let credentials = match Found::among(lines.map(|line| line.as_bytes().trim_ascii())) {
            Found::One(credentials) => credentials,
            other => return other,
        };
        match credentials.split_at_checked(6) {
            Some((scheme, [b' ' | b'\t', token @ ..]))
                if scheme.eq_ignore_ascii_case(b"bearer") =>
            {
                Found::One(token.trim_ascii())
            }
            _ => Found::None,
        }
    }

    /// Decoded as servers do, so that a second spelling of a value is not a second key.
    pub(super) fn cookie(&self, name: &str) -> Found<Cow<'a, [u8]>> {
        let pairs = self
            .head
            .headers
            .get_all(COOKIE)
            .iter()
            .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        let unquoted = |value: &'a [u8]| {
            value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value)
        };
        let named = pairs
            .map(name_and_value)
            .filter(|(key, _)| percent_decode(key.trim_ascii()).eq(name.bytes()));
        Found::among(named.map(|(_, value)| percent_decode(unquoted(value.trim_ascii())).into()))
    }

    pub(super) fn query(&self, name: &str) -> Found<Cow<'a, [u8]>> {
        let pairs = self.head.uri.query().unwrap_or("").as_bytes().split(|byte| *byte == b'&');
        Found::among(
            pairs
                .map(name_and_value)
                .filter(|(key, _)| *form_decoded(key) == *name.as_bytes())
                .map(|(_, value)| form_decoded(value)),
        )
    }
}

fn name_and_value(pair: &[u8]) -> (&[u8], &[u8]) {
    pair.iter()
        .position(|byte| *byte == b'=')
        .map_or((pair, &[]), |at| (&pair[..at], &pair[at + 1..]))
}

fn form_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced: Vec<u8> =
        text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
    percent_decode(&spaced).collect()
}
