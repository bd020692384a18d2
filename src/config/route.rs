//! Route patterns, and a tree that finds *all* that match: a router would stop at the best one.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use http::Method;
use percent_encoding::percent_decode_str;

use super::request::Found;
use crate::error::Error;
use crate::http::path;

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Route {
    method: Option<Method>,
    pattern: String,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug)]
enum Segment {
    Literal(Vec<u8>),
    Param {
        name: String,
        around: Around,
    },
    /// One segment or more.
    Rest {
        name: String,
    },
    /// The pattern `*`.
    Anything,
}

/// The text before and after a parameter, as in `/img-{id}.png`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Around(Vec<u8>, Vec<u8>);

impl Around {
    fn strip<'a>(&self, segment: &'a [u8]) -> Option<&'a [u8]> {
        segment.strip_prefix(&*self.0)?.strip_suffix(&*self.1)
    }
}

impl Route {
    pub(crate) fn parse(setting: &'static str, text: &str) -> Result<Self, Error> {
        let expected = |what: &str| Error::expected(setting, text, what);
        let form = r#"[METHOD ]PATTERN, such as "POST /users/{id}", "/files/{*rest}" or "*""#;
        let (method, pattern) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [pattern] => (None, pattern),
            [method, _] if ["any", "all"].contains(&&*method.to_ascii_lowercase()) => {
                return Err(expected("the pattern alone, which covers every method"));
            }
            [method, pattern]
                if method.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') =>
            {
                (Some(method.to_ascii_uppercase().parse().map_err(|_| expected(form))?), pattern)
            }
            _ => return Err(expected(form)),
        };
        let segments = match pattern.strip_prefix('/') {
            _ if pattern == "*" => vec![Segment::Anything],
            Some(_) if pattern.contains(['?', '#']) => {
                return Err(expected("a path with no query"));
            }
            Some(path) => path
                .split_terminator('/')
                .map(parse_segment)
                .collect::<Result<_, _>>()
                .map_err(expected)?,
            None => return Err(expected(form)),
        };
        if segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::Rest { .. })) {
            return Err(expected("{*rest} only at the end"));
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(expected("at most 64 segments"));
        }
        Ok(Self { method, pattern: pattern.to_owned(), segments })
    }

    pub(crate) fn pattern(&self) -> &str {
        &self.pattern
    }

    #[cfg(feature = "cli")]
    pub(crate) fn method(&self) -> Option<&Method> {
        self.method.as_ref()
    }

    /// Whether this route plainly takes every request that `other` does.
    #[cfg(feature = "cli")]
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let is_under = self
            .pattern
            .split_once("{*")
            .is_some_and(|(prefix, _)| other.pattern.starts_with(prefix));
        (self.method.is_none() || self.method == other.method)
            && (self.pattern == "*" || self.pattern == other.pattern || is_under)
    }

    pub(crate) fn has_param(&self, wanted: &str) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Param { name, .. } | Segment::Rest { name } if name == wanted))
    }

    /// A parameter's value. If readings of `path` disagree on it, the client could choose its bucket.
    pub(crate) fn param(&self, name: &str, path: &str) -> Found<Vec<u8>> {
        let mut values = Vec::new();
        path::for_each_reading(path, path::is_plain(path), |segments| {
            values.extend(self.param_in(name, segments))
        });
        values.dedup();
        Found::among(values.into_iter())
    }

    fn param_in(&self, wanted: &str, path: &[Cow<'_, [u8]>]) -> Option<Vec<u8>> {
        let mut value = None;
        for (index, segment) in self.segments.iter().enumerate() {
            let text = path.get(index)?;
            match segment {
                Segment::Literal(literal) if **literal == **text => {}
                Segment::Param { name, around } if name == wanted => {
                    value = Some(around.strip(text)?.to_vec())
                }
                Segment::Param { around, .. } => _ = around.strip(text)?,
                Segment::Rest { name } => {
                    return if name == wanted { Some(path[index..].join(&b'/')) } else { value };
                }
                Segment::Literal(_) | Segment::Anything => return None,
            }
        }
        value.filter(|_| path.len() == self.segments.len())
    }
}

fn parse_segment(text: &str) -> Result<Segment, &'static str> {
    // Doubled braces stand for themselves.
    let text = text.replace("{{", "%7B").replace("}}", "%7D");
    let literal = |text: &str| match text.contains(['{', '}']) {
        true => Err("matching braces, and at most one {name} in a segment"),
        false => Ok(percent_decode_str(text).collect::<Vec<u8>>()),
    };
    let Some((before, (name, after))) =
        text.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return match text.as_str() {
            "" | "." | ".." => Err("no empty, `.` or `..` segment"),
            _ if text.starts_with([':', '*']) || text.ends_with('*') => {
                Err("{name} for one segment or {*name} for the rest, as in axum 0.8")
            }
            _ => literal(&text).map(Segment::Literal),
        };
    };
    match name.strip_prefix('*') {
        _ if name.trim_start_matches('*').is_empty() || name.contains('{') => {
            Err("a name between the braces")
        }
        Some(name) if before.is_empty() && after.is_empty() => {
            Ok(Segment::Rest { name: name.to_owned() })
        }
        Some(_) => Err("{*rest} as a whole segment"),
        None => Ok(Segment::Param {
            name: name.to_owned(),
            around: Around(literal(before)?, literal(after)?),
        }),
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.method {
            Some(method) => write!(f, "{method} {}", self.pattern),
            None => f.write_str(&self.pattern),
        }
    }
}

pub(crate) struct Routes<T> {
    root: Node<T>,
    is_empty: bool,
}

struct Node<T> {
    literals: HashMap<Vec<u8>, Node<T>>,
    params: Vec<(Around, Node<T>)>,
    ends: Vec<End<T>>,
}

struct End<T> {
    method: Option<Method>,
    takes: Takes,
    target: T,
}

#[derive(Clone, Copy)]
enum Takes {
    NoMore { trailing_slash: bool },
    Rest,
    Anything,
}

impl<T> Default for Node<T> {
    fn default() -> Self {
        Self { literals: HashMap::default(), params: Vec::new(), ends: Vec::new() }
    }
}

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self { root: Node::default(), is_empty: true }
    }
}

impl<T: Copy> Routes<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.is_empty
    }

    pub(crate) fn insert(&mut self, route: &Route, target: T) {
        let mut node = &mut self.root;
        let mut takes = Takes::NoMore { trailing_slash: route.pattern.ends_with('/') };
        for segment in &route.segments {
            match segment {
                Segment::Literal(text) => node = node.literals.entry(text.clone()).or_default(),
                Segment::Param { around, .. } => {
                    let index =
                        node.params.iter().position(|(known, _)| known == around).unwrap_or_else(
                            || {
                                node.params.push((around.clone(), Node::default()));
                                node.params.len() - 1
                            },
                        );
                    node = &mut node.params[index].1;
                }
                Segment::Rest { .. } => takes = Takes::Rest,
                Segment::Anything => takes = Takes::Anything,
            }
        }
        node.ends.push(End { method: route.method.clone(), takes, target });
        self.is_empty = false;
    }

    /// Calls `found` with each match, maybe more than once, and with whether the path is spelled
    /// exactly as the pattern has it.
    pub(crate) fn find(&self, method: &Method, path: &str, mut found: impl FnMut(T, bool)) {
        let is_plain = path::is_plain(path);
        path::for_each_reading(path, is_plain, |segments| {
            self.root.walk(segments, is_plain, &mut |end, is_plain| {
                if end.method.as_ref().is_none_or(|own| {
                    own == method || (own == Method::GET && method == Method::HEAD)
                }) {
                    let is_exact = match end.takes {
                        Takes::NoMore { trailing_slash } => {
                            is_plain && trailing_slash == path.ends_with('/')
                        }
                        Takes::Rest => is_plain,
                        Takes::Anything => true,
                    };
                    found(end.target, is_exact);
                }
            });
        });
    }
}

impl<T> Node<T> {
    fn walk(
        &self,
        segments: &[Cow<'_, [u8]>],
        is_plain: bool,
        found: &mut impl FnMut(&End<T>, bool),
    ) {
        let matches = |end: &&End<T>| match end.takes {
            Takes::NoMore { .. } => segments.is_empty(),
            Takes::Rest => !segments.is_empty(),
            Takes::Anything => true,
        };
        self.ends.iter().filter(matches).for_each(|end| found(end, is_plain));
        let Some((segment, rest)) = segments.split_first() else { return };
        if let Some(node) = self.literals.get(&**segment) {
            node.walk(rest, is_plain, found);
        }
        for (around, node) in &self.params {
            // Routers differ on whether a parameter may be empty.
            if let Some(value) = around.strip(segment) {
                node.walk(rest, is_plain && !value.is_empty(), found);
            }
        }
    }
}
