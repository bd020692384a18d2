use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use crate::RequestHead;

use super::client_ip::Client;
use super::request::{Found, HeaderSetting, Subject};
use super::route::Route;
use super::{grpc, path};
use crate::error::ensure;
use crate::{AsKey, Error, KeyWriter};

/// Who is counted.
///
/// ```
/// # use tower_sluice::Key;
/// let user_and_route = Key::bearer().and(Key::route());
/// let api_key_else_address = Key::header("x-api-key").or(Key::ip());
/// ```
///
/// A client can make up tokens, headers, cookies and parameters, and so gets a fresh bucket whenever
/// it likes. Put a rule by [`ip`](Self::ip) first, or key by what your auth layer has verified.
#[derive(Clone)]
pub struct Key(pub(crate) KeyKind);

type Write = Arc<dyn Fn(&RequestHead<'_>, &mut KeyWriter) -> bool + Send + Sync>;

#[derive(Clone)]
pub(crate) enum KeyKind {
    Global,
    Ip,
    Route,
    Bearer,
    Header(HeaderSetting),
    Cookie(String),
    Query(String),
    Param(String),
    Custom { name: String, write: Write, is_readable: bool },
    Manual,
    All(Vec<Key>),
    First(Vec<Key>),
}

/// What a rule does with a request that lacks its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnMissingKey {
    /// All such requests share one bucket.
    Share,
    /// The rule does not apply.
    Skip,
    /// They get a 400.
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Missing {
    Absent,
    GivenTwice,
    PeerAddress,
}

impl Key {
    /// One count for all requests.
    pub fn global() -> Self {
        Self(KeyKind::Global)
    }

    /// The client's address; for IPv6 its network, a /56 by default.
    pub fn ip() -> Self {
        Self(KeyKind::Ip)
    }

    /// The rule's matching pattern, else the gRPC method, else axum's matched route. `/users/1` and
    /// `/users/2` share it.
    pub fn route() -> Self {
        Self(KeyKind::Route)
    }

    /// The token in `Authorization: Bearer`.
    pub fn bearer() -> Self {
        Self(KeyKind::Bearer)
    }

    /// A header's value.
    pub fn header(name: &str) -> Self {
        Self(KeyKind::Header(HeaderSetting::new(name)))
    }

    /// A cookie's value.
    pub fn cookie(name: &str) -> Self {
        Self(KeyKind::Cookie(name.to_owned()))
    }

    /// A query parameter's value.
    pub fn query(name: &str) -> Self {
        Self(KeyKind::Query(name.to_owned()))
    }

    /// A path parameter of the rule's route, or if it has none, of axum's matched route.
    pub fn param(name: &str) -> Self {
        Self(KeyKind::Param(name.to_owned()))
    }

    /// A request extension, such as the user from an auth layer. Events show it as it is, so for a
    /// secret use [`from_fn`](Self::from_fn).
    pub fn extension<T: AsKey + Send + Sync + 'static>() -> Self {
        let write = |request: &RequestHead<'_>, writer: &mut KeyWriter| {
            request.extensions.get::<T>().map(|key| key.write_key(writer)).is_some()
        };
        Self(KeyKind::Custom {
            name: type_name::<T>().to_owned(),
            write: Arc::new(write),
            is_readable: true,
        })
    }

    /// Whatever `key` finds. It may be called more than once for a request.
    pub fn from_fn<K: AsKey>(
        key: impl Fn(&RequestHead<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let write = move |request: &RequestHead<'_>, writer: &mut KeyWriter| {
            key(request).map(|key| key.write_key(writer)).is_some()
        };
        Self(KeyKind::Custom {
            name: "closure".to_owned(),
            write: Arc::new(write),
            is_readable: false,
        })
    }

    /// The rule matches no request. A handler gets its [`Limiter`](crate::Limiter) from
    /// [`RateLimitLayer::limiter`](crate::RateLimitLayer::limiter) and brings the key itself.
    pub fn manual() -> Self {
        Self(KeyKind::Manual)
    }

    /// Counts each combination of both. It is missing if either is.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let parts = |key: Self| if let KeyKind::All(parts) = key.0 { parts } else { vec![key] };
        Self(KeyKind::All([parts(self), parts(other)].concat()))
    }

    /// Falls back to `other` where this one is missing. The two never share a bucket.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        let alternatives =
            |key: Self| if let KeyKind::First(keys) = key.0 { keys } else { vec![key] };
        Self(KeyKind::First([alternatives(self), alternatives(other)].concat()))
    }

    /// The simple keys that it is made of.
    pub(crate) fn leaves(&self) -> Vec<&KeyKind> {
        match &self.0 {
            KeyKind::All(keys) | KeyKind::First(keys) => {
                keys.iter().flat_map(Self::leaves).collect()
            }
            leaf => vec![leaf],
        }
    }

    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.0, KeyKind::Manual)
    }

    pub(super) fn is_global(&self) -> bool {
        matches!(self.0, KeyKind::Global)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.leaves().iter().all(|leaf| matches!(leaf, KeyKind::Global | KeyKind::Route))
    }

    pub(super) fn check(&self, routes: &[Route]) -> Result<(), Error> {
        self.leaves().into_iter().try_for_each(|leaf| match leaf {
            KeyKind::Manual => {
                ensure(self.is_manual(), "key", "is manual, which does not combine with other keys")
            }
            KeyKind::Header(header) => header.check("key"),
            KeyKind::Cookie(name) | KeyKind::Query(name) | KeyKind::Param(name)
                if name.is_empty() =>
            {
                Err(Error::expected("key", self, "a name after the colon"))
            }
            KeyKind::Param(name)
                if !routes.is_empty() && !routes.iter().any(|route| route.has_param(name)) =>
            {
                Err(Error::about(
                    "key",
                    format!("`key` is {self:?}, but no route of the rule has {{{name}}}"),
                ))
            }
            _ => Ok(()),
        })
    }

    /// By value, so that the caller's writer can stay in registers.
    pub(super) fn written(
        &self,
        request: &Subject<'_>,
        mut writer: KeyWriter,
    ) -> Option<KeyWriter> {
        self.write(request, Found::None, &mut writer).ok().map(|()| writer)
    }

    /// Writes the request's key. `route` is the rule's route that matched.
    #[inline(always)]
    pub(super) fn write(
        &self,
        request: &Subject<'_>,
        route: Found<&Route>,
        writer: &mut KeyWriter,
    ) -> Result<(), Missing> {
        match &self.0 {
            KeyKind::Ip => match request.client() {
                Client::Known(address) | Client::Assumed(address) => address.write_key(writer),
                Client::Unknown => return Err(Missing::Absent),
                Client::NoPeer => return Err(Missing::PeerAddress),
            },
            KeyKind::Global | KeyKind::Manual => {}
            _ => return self.write_other(request, route, writer),
        }
        Ok(())
    }

    fn write_other(
        &self,
        request: &Subject<'_>,
        route: Found<&Route>,
        writer: &mut KeyWriter,
    ) -> Result<(), Missing> {
        writer.shows_text = matches!(
            self.0,
            KeyKind::Route | KeyKind::Param(_) | KeyKind::Custom { is_readable: true, .. }
        );
        match &self.0 {
            KeyKind::Ip | KeyKind::Global | KeyKind::Manual => self.write(request, route, writer),
            KeyKind::Route => match route {
                Found::None => write_text(Found::among(own_route(request).into_iter()), writer),
                _ => write_text(route.and_then(|route| Found::One(route.pattern())), writer),
            },
            KeyKind::Bearer => write_text(request.bearer(), writer),
            KeyKind::Header(header) => {
                write_text(Found::among(header.values(request.head)), writer)
            }
            KeyKind::Cookie(name) => write_text(request.cookie(name), writer),
            KeyKind::Query(name) => write_text(request.query(name), writer),
            KeyKind::Param(name) => {
                let of_router = matches!(route, Found::None)
                    .then(|| Route::parse("route", request.matched_route()?).ok())
                    .flatten();
                let route = of_router.as_ref().map_or(route, Found::One);
                write_text(route.and_then(|route| route.param(name, request.path())), writer)
            }
            KeyKind::Custom { write, .. } => {
                write(request.head, writer).then_some(()).ok_or(Missing::Absent)
            }
            KeyKind::All(parts) => {
                // The gravest reason wins, so that a key given twice is never skipped.
                let missing =
                    parts.iter().filter_map(|part| part.write(request, route, writer).err());
                missing.max_by_key(|missing| *missing as u8).map_or(Ok(()), Err)
            }
            KeyKind::First(alternatives) => write_first(alternatives, request, route, writer),
        }
    }
}

fn write_first(
    alternatives: &[Key],
    request: &Subject<'_>,
    route: Found<&Route>,
    writer: &mut KeyWriter,
) -> Result<(), Missing> {
    let (mut number, mut gravest) = (0, Missing::Absent);
    for key in alternatives {
        let mut attempt = writer.clone();
        // An address has a tag of its own, so it needs no number.
        if !matches!(key.0, KeyKind::Ip) {
            attempt.alternative(number);
            number += 1;
        }
        match key.write(request, route, &mut attempt) {
            Ok(()) => {
                *writer = attempt;
                return Ok(());
            }
            Err(Missing::Absent) => {}
            Err(Missing::PeerAddress) => gravest = Missing::PeerAddress,
            Err(Missing::GivenTwice) => return Err(Missing::GivenTwice),
        }
    }
    Err(gravest)
}

fn write_text(found: Found<impl AsRef<[u8]>>, writer: &mut KeyWriter) -> Result<(), Missing> {
    match found {
        Found::One(text) => text.as_ref().write_key(writer),
        Found::None => return Err(Missing::Absent),
        Found::Several => return Err(Missing::GivenTwice),
    }
    Ok(())
}

/// Any client can claim to speak gRPC, so that is believed only where no router knows better.
fn own_route<'a>(request: &Subject<'a>) -> Option<&'a str> {
    let matched = request.matched_route();
    let is_service = |name: &str| name.contains(|c: char| c == '.' || c.is_ascii_uppercase());
    let is_method = request.head.method == http::Method::POST
        && matched.is_none_or(|pattern| {
            pattern.split_once("/{*").is_some_and(|(name, _)| is_service(name))
        })
        && grpc::is_grpc(request.head.headers)
        && path::is_grpc_method(request.path());
    if is_method { Some(request.path()) } else { matched }
}

/// In the words of the policy file.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |keys: &[Self]| keys.iter().map(Self::to_string).collect::<Vec<_>>();
        match &self.0 {
            KeyKind::Global => f.write_str("global"),
            KeyKind::Ip => f.write_str("ip"),
            KeyKind::Route => f.write_str("route"),
            KeyKind::Bearer => f.write_str("bearer"),
            KeyKind::Manual => f.write_str("manual"),
            KeyKind::Header(name) => write!(f, "header:{name}"),
            KeyKind::Cookie(name) => write!(f, "cookie:{name}"),
            KeyKind::Query(name) => write!(f, "query:{name}"),
            KeyKind::Param(name) => write!(f, "param:{name}"),
            KeyKind::Custom { name, .. } => write!(f, "custom:{name}"),
            KeyKind::All(parts) => write!(f, "[{}]", list(parts).join(", ")),
            KeyKind::First(alternatives) => f.write_str(&list(alternatives).join(" | ")),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.to_string())
    }
}
