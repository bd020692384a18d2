use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use super::key_writer::{AsKey, KeyWriter};
use super::request::{HeaderSetting, RequestHead};
use super::route::Route;
use crate::error::{Error, ensure, require};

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
    Host,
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

impl KeyKind {
    /// Whether labels show its text. Any other text could be a secret, and becomes a digest.
    pub(crate) fn is_shown(&self) -> bool {
        use KeyKind::{Custom, Host, Param, Route};
        matches!(self, Route | Host | Param(_) | Custom { is_readable: true, .. })
    }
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

impl Key {
    /// One count for all requests.
    pub fn global() -> Self {
        Self(KeyKind::Global)
    }

    /// The client's address, cut to the policy's `ipv4_prefix` or `ipv6_prefix`: by default /32 and /56.
    pub fn ip() -> Self {
        Self(KeyKind::Ip)
    }

    /// The rule's matching pattern, else the gRPC method, else axum's matched route. `/users/1` and
    /// `/users/2` share it.
    pub fn route() -> Self {
        Self(KeyKind::Route)
    }

    /// The host that the request is for, over HTTP/1.1 or HTTP/2: in lower case, and without its port
    /// or a trailing dot.
    pub fn host() -> Self {
        Self(KeyKind::Host)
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

    /// A request extension, such as the user from an auth layer. Events and listings show it as it is,
    /// so for a secret use [`from_fn`](Self::from_fn).
    pub fn extension<T: AsKey + Send + Sync + 'static>() -> Self {
        let write = |request: &RequestHead<'_>, writer: &mut KeyWriter| {
            request.extensions.get::<T>().map(|key| key.write_key(writer)).is_some()
        };
        let name = type_name::<T>().to_owned();
        Self(KeyKind::Custom { name, write: Arc::new(write), is_readable: true })
    }

    /// Whatever `key` finds. It may be called more than once for a request.
    ///
    /// The closure must return an owned value. To borrow from the request, such as a `&str`, use
    /// [`from_ref`](Self::from_ref); here the compiler would say "lifetime may not live long enough".
    pub fn from_fn<K: AsKey>(
        key: impl Fn(&RequestHead<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let write = move |request: &RequestHead<'_>, writer: &mut KeyWriter| {
            key(request).map(|key| key.write_key(writer)).is_some()
        };
        Self::closure(Arc::new(write))
    }

    /// [`from_fn`](Self::from_fn) for a value that is borrowed from the request.
    ///
    /// ```
    /// # use tower_sluice::Key;
    /// struct Claims { subject: String }
    ///
    /// let user = Key::from_ref(|head| Some(head.extensions.get::<Claims>()?.subject.as_str()));
    /// ```
    pub fn from_ref<K: AsKey + ?Sized>(
        key: impl for<'a> Fn(&RequestHead<'a>) -> Option<&'a K> + Send + Sync + 'static,
    ) -> Self {
        Self::closure(Arc::new(move |request, writer| {
            key(request).map(|key| key.write_key(writer)).is_some()
        }))
    }

    fn closure(write: Write) -> Self {
        Self(KeyKind::Custom { name: "closure".to_owned(), write, is_readable: false })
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
        let choices = |key: Self| if let KeyKind::First(keys) = key.0 { keys } else { vec![key] };
        Self(KeyKind::First([choices(self), choices(other)].concat()))
    }

    /// The alternatives of a fallback key, each with the number that is hashed before its value. An
    /// address is hashed with a tag of its own, so it has 0, which writes nothing, and is not counted.
    pub(crate) fn numbered(alternatives: &[Self]) -> impl Iterator<Item = (usize, &Self)> {
        let mut numbers = 0..;
        alternatives.iter().map(move |key| match key.0 {
            KeyKind::Ip => (0, key),
            _ => (numbers.next().unwrap_or_default(), key),
        })
    }

    /// Whether two of its keys can have one label, since a label leaves out the alternative's number.
    pub(crate) fn has_later_alternative(&self) -> bool {
        match &self.0 {
            KeyKind::First(keys) => Self::numbered(keys).any(|(number, _)| number > 0),
            KeyKind::All(keys) => keys.iter().any(Self::has_later_alternative),
            _ => false,
        }
    }

    /// The simple keys that it is made of.
    pub(crate) fn leaves(&self) -> Vec<&KeyKind> {
        let (KeyKind::All(keys) | KeyKind::First(keys)) = &self.0 else { return vec![&self.0] };
        keys.iter().flat_map(Self::leaves).collect()
    }

    /// A string that two keys share only if they find the same value in every request. `None` for a key
    /// whose value depends on its rule's routes.
    pub(crate) fn identity(&self) -> Option<String> {
        let list = |keys: &[Self]| keys.iter().map(Self::identity).collect::<Option<Vec<_>>>();
        Some(match &self.0 {
            KeyKind::Route | KeyKind::Param(_) => return None,
            KeyKind::Custom { write, .. } => Arc::as_ptr(write).addr().to_string(),
            KeyKind::All(parts) => format!("all({})", list(parts)?.join(",")),
            KeyKind::First(alternatives) => format!("first({})", list(alternatives)?.join(",")),
            // In quotes, so that no name can pass for a list.
            _ => format!("{self:?}"),
        })
    }

    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.0, KeyKind::Manual)
    }

    /// Whether any part or alternative is the client's address.
    pub(crate) fn has_address(&self) -> bool {
        self.leaves().iter().any(|leaf| matches!(leaf, KeyKind::Ip))
    }

    pub(crate) fn is_global(&self) -> bool {
        matches!(self.0, KeyKind::Global)
    }

    /// All closure keys are named "closure", so two with equal names may still find different values.
    pub(super) fn is_closure(&self) -> bool {
        matches!(&self.0, KeyKind::Custom { name, .. } if name == "closure")
    }

    pub(crate) fn is_same_for_everyone(&self) -> bool {
        self.leaves().iter().all(|leaf| matches!(leaf, KeyKind::Global | KeyKind::Route))
    }

    pub(crate) fn check(&self, setting: &'static str, routes: &[Route]) -> Result<(), Error> {
        for leaf in self.leaves() {
            if let KeyKind::Cookie(name) | KeyKind::Query(name) | KeyKind::Param(name) = leaf {
                require(!name.is_empty(), setting, self, "a name after the colon")?;
            }
            match leaf {
                KeyKind::Manual => {
                    let why = "is manual, which does not combine with other keys";
                    ensure(self.is_manual(), setting, why)?;
                }
                KeyKind::Header(header) => header.check(setting)?,
                KeyKind::Param(name) if !routes.is_empty() => {
                    let why = format!("is {self:?}, but no route of the rule has {{{name}}}");
                    ensure(routes.iter().any(|route| route.has_param(name)), setting, &why)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// In the words of the policy file.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |keys: &[Self]| keys.iter().map(Self::to_string).collect::<Vec<_>>();
        match &self.0 {
            KeyKind::Global => f.write_str("global"),
            KeyKind::Ip => f.write_str("ip"),
            KeyKind::Route => f.write_str("route"),
            KeyKind::Host => f.write_str("host"),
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
