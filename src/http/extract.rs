//! Reading a [`Key`] out of a request.

use std::borrow::Cow;

use http::Method;

use super::client_ip::Client;
use super::path::{self, Reading};
use super::request::RequestView;
use super::rpc::{self, Protocol};
use crate::config::{AsKey, CheckedRule, Found, Key, KeyKind, KeyWriter, Route};

/// Why a request has no key, from the least to the most serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Missing {
    Absent,
    GivenTwice,
    PeerAddress,
}

/// Reads keys out of one request, for one rule.
pub(super) struct KeyReader<'a> {
    pub request: &'a RequestView<'a>,
    /// The rule's route that matched.
    route: Found<&'a Route>,
}

impl<'a> KeyReader<'a> {
    /// `route` is an index into the rule's routes.
    #[inline]
    pub(super) fn new(request: &'a RequestView, rule: &'a CheckedRule, route: Found<u32>) -> Self {
        Self { request, route: route.map(|index| &rule.routes[index as usize]) }
    }

    pub(super) fn write(&self, key: &Key, writer: &mut KeyWriter) -> Result<(), Missing> {
        let request = self.request;
        writer.shows_text = key.0.is_shown();
        match &key.0 {
            KeyKind::Global | KeyKind::Manual => Ok(()),
            KeyKind::Ip => write_address(request.client_to_count(), writer),
            KeyKind::Host => write_text(Found::among(request.hosts().iter()), writer),
            KeyKind::Bearer => write_text(request.bearer(), writer),
            KeyKind::Header(header) => {
                write_text(Found::among(header.values(&request.head)), writer)
            }
            KeyKind::Cookie(name) => write_text(request.cookie(name), writer),
            KeyKind::Query(name) => write_text(request.query(name), writer),
            KeyKind::Route => write_text(self.route_name(), writer),
            KeyKind::Param(name) => write_text(self.param(name), writer),
            KeyKind::Custom { write, .. } if write(&request.head, writer) => Ok(()),
            KeyKind::Custom { .. } => Err(Missing::Absent),
            KeyKind::All(parts) => self.write_all(parts, writer),
            KeyKind::First(alternatives) => self.write_first(alternatives, writer),
        }
    }

    /// Writes the key for a request that lacks `key`. All such requests share one, unless only the
    /// route or its parameter is unknown. That is no fault of the client's, so the key's other parts
    /// are then still written, to tell clients apart. Returns true in that case.
    #[cold]
    pub(super) fn write_missing(&self, key: &Key, writer: &mut KeyWriter) -> bool {
        if let KeyKind::All(parts) = &key.0 {
            let mut attempt = writer.fork();
            let write_part = |part: &Key| match (self.write(part, &mut attempt), &part.0) {
                (Err(Missing::Absent), KeyKind::Route | KeyKind::Param(_)) => {
                    attempt.missing();
                    true
                }
                (result, _) => result.is_ok(),
            };
            if parts.iter().all(write_part) {
                *writer = attempt;
                return true;
            }
        }
        writer.missing();
        false
    }

    /// The most serious reason wins, so that a key given twice is never skipped.
    #[inline(never)]
    fn write_all(&self, parts: &[Key], writer: &mut KeyWriter) -> Result<(), Missing> {
        parts.iter().filter_map(|part| self.write(part, writer).err()).max().map_or(Ok(()), Err)
    }

    #[inline(never)]
    fn write_first(&self, alternatives: &[Key], writer: &mut KeyWriter) -> Result<(), Missing> {
        let mut most_serious = Missing::Absent;
        for (number, key) in Key::numbered(alternatives) {
            let mut attempt = writer.fork();
            attempt.alternative(number);
            match self.write(key, &mut attempt) {
                Ok(()) => {
                    *writer = attempt;
                    return Ok(());
                }
                Err(Missing::GivenTwice) => return Err(Missing::GivenTwice),
                Err(missing) => most_serious = most_serious.max(missing),
            }
        }
        Err(most_serious)
    }

    /// The rule's pattern, or else the gRPC method, or else the router's pattern.
    fn route_name(&self) -> Found<&str> {
        let Self { request, route } = *self;
        if !matches!(route, Found::None) {
            return route.map(|route| &*route.pattern);
        }
        // Any client can claim to speak gRPC, so that is believed only where no router knows better. A claim
        // of Connect never is: it costs only a header or a query, and a plain handler still serves the request.
        let matched = request.matched_route();
        let is_service = |name: &str| name.contains(|c: char| c == '.' || c.is_ascii_uppercase());
        let before_wildcard = matched.and_then(|pattern| Some(pattern.split_once("/{*")?.0));
        let is_grpc_method = request.head.method == Method::POST
            && (matched.is_none() || before_wildcard.is_some_and(is_service))
            && matches!(Protocol::of(&request.head), Some(Protocol::Grpc(_)))
            && rpc::is_method_path(request.path());
        if is_grpc_method { Found::One(request.path()) } else { Found::among(matched.into_iter()) }
    }

    /// A parameter of the rule's route, or else of the router's. If the path's readings disagree on its
    /// value, the client could choose its bucket, and so it counts as given twice.
    #[inline(never)]
    fn param(&self, name: &str) -> Found<Vec<u8>> {
        let Self { request, route } = *self;
        let of_router = || Route::of_router(request.matched_route()?);
        let route = match route {
            Found::One(route) => Some(Cow::Borrowed(route)),
            Found::None => of_router().map(Cow::Owned),
            Found::Several => return Found::Several,
        };
        let Some(route) = route else { return Found::None };
        let (mut first, mut is_in_doubt) = (None, false);
        path::for_each_reading(request.path(), |segments, reading| {
            is_in_doubt |= reading == Reading::Prefix;
            if !is_in_doubt && let Some(value) = route.param(name, segments) {
                match &first {
                    Some(first) => is_in_doubt = *first != value,
                    None => first = Some(value),
                }
            }
        });
        if is_in_doubt { Found::Several } else { Found::among(first.into_iter()) }
    }
}

fn write_address(client: Client, writer: &mut KeyWriter) -> Result<(), Missing> {
    match client {
        Client::Known(address) | Client::LastProxy(address) => writer.address(address),
        Client::Unknown => return Err(Missing::Absent),
        Client::NoPeer => return Err(Missing::PeerAddress),
    }
    Ok(())
}

fn write_text(found: Found<impl AsRef<[u8]>>, writer: &mut KeyWriter) -> Result<(), Missing> {
    match found {
        Found::One(text) => text.as_ref().write_key(writer),
        Found::None => return Err(Missing::Absent),
        Found::Several => return Err(Missing::GivenTwice),
    }
    Ok(())
}
