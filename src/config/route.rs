//! Route patterns, in axum's syntax.

use std::fmt;

use http::Method;
use percent_encoding::percent_decode_str;

use crate::error::Error;

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub method: Option<Method>,
    pub pattern: String,
    pub segments: Box<[Segment]>,
}

#[derive(Clone, Debug)]
pub(crate) enum Segment {
    Literal(Vec<u8>),
    Param(String, Affixes),
    /// All that is left of the path, after the text that may stand before it, as in `/v{*rest}`.
    Rest(String, Affixes),
    /// The pattern `*`.
    Anything,
}

/// The text before and after a parameter, as in `/img-{id}.png`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Affixes(Vec<u8>, Vec<u8>);

impl Affixes {
    pub(crate) fn before(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn strip<'a>(&self, segment: &'a [u8]) -> Option<&'a [u8]> {
        segment.strip_prefix(&*self.0)?.strip_suffix(&*self.1)
    }
}

impl Route {
    pub(crate) fn parse(setting: &'static str, text: &str) -> Result<Self, Error> {
        let expected = |what: &str| Error::expected(setting, text, what);
        let form = r#"[METHOD ]PATTERN, such as "POST /users/{id}", "/files/{*rest}" or "*""#;
        let is_method = |word: &str| word.chars().all(|c| c.is_ascii_alphabetic() || c == '-');
        let (method, pattern) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [pattern] => (None, pattern),
            [method, _] if ["any", "all"].contains(&&*method.to_ascii_lowercase()) => {
                return Err(expected("the pattern alone, which covers every method"));
            }
            [method, pattern] if is_method(method) => {
                (Some(method.to_ascii_uppercase().parse().map_err(|_| expected(form))?), pattern)
            }
            _ => return Err(expected(form)),
        };
        let segments = match pattern.strip_prefix('/') {
            _ if pattern == "*" => Ok(vec![Segment::Anything]),
            Some(path) if path.contains(['?', '#']) => Err("a path with no query"),
            Some(path) => path.split_terminator('/').map(parse_written_segment).collect(),
            None => Err(form),
        };
        let segments = segments.map_err(expected)?;
        if segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::Rest(..))) {
            return Err(expected("{*rest} only at the end"));
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(expected("at most 64 segments"));
        }
        Ok(Self { method, pattern: pattern.to_owned(), segments: segments.into() })
    }

    /// Parses a pattern that axum's router has accepted, without the checks for likely mistakes.
    pub(crate) fn of_router(pattern: &str) -> Option<Self> {
        let segments = pattern.strip_prefix('/')?.split_terminator('/').map(parse_segment);
        let segments = segments.collect::<Result<_, _>>().ok()?;
        Some(Self { method: None, pattern: pattern.to_owned(), segments })
    }

    pub(crate) fn has_param(&self, wanted: &str) -> bool {
        self.segments.iter().any(|segment| match segment {
            Segment::Param(name, _) | Segment::Rest(name, _) => name == wanted,
            Segment::Literal(_) | Segment::Anything => false,
        })
    }

    /// A parameter's value, if the pattern matches these segments.
    pub(crate) fn param(&self, wanted: &str, path: &[&[u8]]) -> Option<Vec<u8>> {
        let mut value = None;
        for (index, segment) in self.segments.iter().enumerate() {
            let text = path.get(index)?;
            match segment {
                Segment::Literal(literal) if **literal == **text => {}
                Segment::Param(name, affixes) if name == wanted => {
                    value = Some(affixes.strip(text)?)
                }
                Segment::Param(_, affixes) => _ = affixes.strip(text)?,
                Segment::Rest(name, affixes) => {
                    let all = path[index..].join(&b'/');
                    let rest = affixes.strip(&all)?;
                    return if name == wanted { Some(rest) } else { value }.map(<[u8]>::to_vec);
                }
                Segment::Literal(_) | Segment::Anything => return None,
            }
        }
        if path.len() == self.segments.len() { value.map(<[u8]>::to_vec) } else { None }
    }
}

/// Refuses the literals that axum can be made to accept, but that are nearly always a mistake.
fn parse_written_segment(text: &str) -> Result<Segment, &'static str> {
    let segment = parse_segment(text)?;
    let is_old_syntax = text.starts_with([':', '*']) || text.ends_with('*');
    if matches!(text, "" | "." | "..") {
        Err("no empty, `.` or `..` segment")
    } else if is_old_syntax && matches!(segment, Segment::Literal(_)) {
        Err("{name} for one segment or {*name} for the rest, as in axum 0.8; \
             a real colon is %3A, and a real star %2A")
    } else {
        Ok(segment)
    }
}

fn parse_segment(text: &str) -> Result<Segment, &'static str> {
    // Doubled braces stand for themselves.
    let text = text.replace("{{", "%7B").replace("}}", "%7D");
    let literal = |text: &str| match text.contains(['{', '}']) {
        true => Err("matching braces, and at most one {name} in a segment"),
        false => Ok(percent_decode_str(text).collect::<Vec<u8>>()),
    };
    let (before, rest) = text.split_once('{').unwrap_or_default();
    let Some((name, after)) = rest.split_once('}') else {
        return literal(&text).map(Segment::Literal);
    };
    if name.trim_start_matches('*').is_empty() || name.contains('{') {
        return Err("a name between the braces");
    }
    let affixes = Affixes(literal(before)?, literal(after)?);
    match name.strip_prefix('*') {
        Some(name) if after.is_empty() => Ok(Segment::Rest(name.to_owned(), affixes)),
        Some(_) => Err("{*rest} only at the end"),
        None => Ok(Segment::Param(name.to_owned(), affixes)),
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
