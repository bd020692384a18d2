//! A request as the settings of a rule see it.

use std::fmt;
use std::sync::Arc;

use http::header::HOST;
use http::{Extensions, HeaderMap, HeaderName, Method, Request, Uri};

use crate::error::Error;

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
    fn from(request: &'a Request<B>) -> Self {
        let (headers, extensions) = (request.headers(), request.extensions());
        Self { method: request.method(), uri: request.uri(), headers, extensions }
    }
}

impl<'a> RequestHead<'a> {
    /// The URI's authority, unless the `Host` header says the same.
    #[inline(never)]
    fn authority_besides_host(&self) -> Option<&'a [u8]> {
        let authority = self.uri.authority()?;
        let is_repeated = self.headers.get(HOST).is_some_and(|host| host == authority.as_str());
        if is_repeated { None } else { Some(authority.as_str().as_bytes()) }
    }
}

/// The result of looking for a value that should appear once in a request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Found<T> {
    None,
    One(T),
    /// The value appears more than once, and we cannot know which one the app uses.
    Several,
}

impl<T> Found<T> {
    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Found<U> {
        match self {
            Self::None => Found::None,
            Self::One(value) => Found::One(convert(value)),
            Self::Several => Found::Several,
        }
    }
}

impl<T: AsRef<[u8]>> Found<T> {
    /// An empty value counts as none.
    #[inline]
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
        let Err(name) = &self.0 else { return Ok(()) };
        let expected = "a header's name, such as x-api-key";
        Err(Error::about(setting, format!("`{setting}` has {name:?}, expected {expected}")))
    }

    /// The header's values, trimmed. HTTP/2 sends the host as the URI's authority, which counts as `Host`.
    #[inline]
    pub(crate) fn values<'a>(
        &self,
        head: &RequestHead<'a>,
    ) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        let name = self.0.as_ref().expect("a policy with a bad header name is never built");
        let lines = head.headers.get_all(name).into_iter();
        let authority = if name == HOST { head.authority_besides_host() } else { None };
        lines.map(|value| value.as_bytes().trim_ascii()).chain(authority)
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

/// A user's closure over the request's head.
pub(crate) struct Callback<T>(pub Arc<dyn Fn(&RequestHead<'_>) -> T + Send + Sync>);

impl<T> Clone for Callback<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> fmt::Debug for Callback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<closure>")
    }
}
