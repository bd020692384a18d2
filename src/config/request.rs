//! Reading values out of a request's head, in time linear in its size.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::net::IpAddr;

use http::header::{AUTHORIZATION, COOKIE};
use http::{Extensions, HeaderMap, HeaderName, Method, Request, Uri};
use percent_encoding::percent_decode;

use crate::error::Error;
use crate::http::client_ip::{Client, ClientIp};

/// A request without its body, as closures for keys, costs, plans and conditions see it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RequestHead<'a> {
    /// The method.
    pub method: &'a Method,
    /// The URI, which axum's `nest` has cut short.
    pub uri: &'a Uri,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// The extensions, with what outer layers have put there.
    pub extensions: &'a Extensions,
}

impl<'a, B> From<&'a Request<B>> for RequestHead<'a> {
    #[inline]
    fn from(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }
}

/// A request as rules see it.
pub(crate) struct RequestView<'a> {
    pub head: &'a RequestHead<'a>,
    client_ip: &'a ClientIp,
    /// Kept, since walking a forwarding header is too slow to do for each rule.
    forwarded: OnceCell<Client>,
}

impl<'a> RequestView<'a> {
    #[inline]
    pub(crate) fn new(head: &'a RequestHead<'a>, policy: &'a crate::Policy) -> Self {
        Self { head, client_ip: &policy.0.client_ip, forwarded: OnceCell::new() }
    }

    #[inline(always)]
    pub(crate) fn client(&self) -> Client {
        self.client_ip.find(self.head, &self.forwarded)
    }

    pub(crate) fn client_ip(&self) -> Option<IpAddr> {
        self.client().ip()
    }

    /// The whole path, which `nest` cuts short in the request's own URI.
    pub(crate) fn path(&self) -> &'a str {
        #[cfg(feature = "axum")]
        if let Some(original) = self.head.extensions.get::<axum::extract::OriginalUri>() {
            return original.path();
        }
        self.head.uri.path()
    }

    /// The pattern of the axum route that the request is on its way to.
    pub(crate) fn matched_route(&self) -> Option<&'a str> {
        #[cfg(feature = "axum")]
        return self
            .head
            .extensions
            .get::<axum::extract::MatchedPath>()
            .map(axum::extract::MatchedPath::as_str);
        #[cfg(not(feature = "axum"))]
        None
    }

    pub(crate) fn bearer(&self) -> Found<&'a [u8]> {
        let credentials = match Found::among(
            self.head
                .headers
                .get_all(AUTHORIZATION)
                .iter()
                .map(|value| value.as_bytes().trim_ascii()),
        ) {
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
    pub(crate) fn cookie(&self, name: &str) -> Found<Cow<'a, [u8]>> {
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

    pub(crate) fn query(&self, name: &str) -> Found<Cow<'a, [u8]>> {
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

/// The search for a value that should be there once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Found<T> {
    None,
    One(T),
    /// We cannot know which of them the app believes.
    Several,
}

impl<T> Found<T> {
    pub(crate) fn and_then<U>(self, next: impl FnOnce(T) -> Found<U>) -> Found<U> {
        match self {
            Self::None => Found::None,
            Self::One(value) => next(value),
            Self::Several => Found::Several,
        }
    }
}

impl<T: AsRef<[u8]>> Found<T> {
    pub(crate) fn among(mut values: impl Iterator<Item = T>) -> Self {
        match (values.next(), values.next()) {
            (Some(_), Some(_)) => Self::Several,
            (Some(value), None) if !value.as_ref().is_empty() => Self::One(value),
            _ => Self::None,
        }
    }
}

/// A header's name as a user wrote it. A bad one is kept for `build` to report.
#[derive(Clone, Debug)]
pub(crate) struct HeaderSetting(Result<HeaderName, String>);

impl HeaderSetting {
    pub(crate) fn new(name: &str) -> Self {
        Self(name.trim().parse().map_err(|_| name.to_owned()))
    }

    pub(crate) fn check(&self, setting: &'static str) -> Result<(), Error> {
        self.0.as_ref().map(drop).map_err(|name| {
            Error::about(
                setting,
                format!("`{setting}` has {name:?}, expected a header's name, such as x-api-key"),
            )
        })
    }

    /// Its lines, trimmed.
    pub(crate) fn values<'a>(
        &'a self,
        request: &'a RequestHead<'a>,
    ) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        self.0
            .iter()
            .flat_map(|name| request.headers.get_all(name))
            .map(|value| value.as_bytes().trim_ascii())
    }

    pub(crate) fn as_str(&self) -> &str {
        self.0.as_ref().map_or_else(String::as_str, HeaderName::as_str)
    }
}

impl fmt::Display for HeaderSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
