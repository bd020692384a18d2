//! Reads a line by an nginx `log_format` string, from left to right with no backtracking.

use memchr::{memchr, memchr_iter, memchr2_iter, memrchr};

use super::record::Values;

#[derive(Clone)]
pub(super) struct Pattern {
    /// The text before the first variable.
    start: Vec<u8>,
    variables: Vec<Variable>,
}

#[derive(Clone)]
struct Variable {
    name: String,
    /// The text up to the next variable, without the quotes of either.
    after: Vec<u8>,
    is_quoted: bool,
    /// Whether the variable is `$time_local` in square brackets.
    is_bracketed_time: bool,
    is_before_quoted: bool,
    /// How many spaces the value itself holds.
    spaces: usize,
}

impl Pattern {
    pub(super) fn new(format: &str) -> Result<Self, String> {
        let mut pieces = format.split('$');
        let mut literals = vec![pieces.next().unwrap_or_default()];
        let mut names = Vec::new();
        for piece in pieces {
            let (name, literal) = split_name(piece).ok_or("has a $ with no name after it")?;
            names.push(name);
            literals.push(literal);
        }

        let mut variables: Vec<Variable> = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let (before, after) = (literals[index], literals[index + 1]);
            let next = names.get(index + 1);
            if let Some(next) = next
                && after.is_empty()
                && !next.ends_with("uri")
            {
                return Err(format!("has nothing between ${name} and ${next} to tell them apart"));
            }
            let is_quoted = before.ends_with('"') && after.starts_with('"');
            if is_quoted {
                (literals[index], literals[index + 1]) = (&before[..before.len() - 1], &after[1..]);
            }
            if let Some(previous) = variables.last_mut() {
                previous.after = literals[index].into();
                previous.is_before_quoted = is_quoted;
            }
            variables.push(Variable {
                name: (*name).to_owned(),
                after: literals[index + 1].into(),
                is_quoted,
                is_bracketed_time: *name == "time_local"
                    && before.ends_with('[')
                    && after.starts_with(']'),
                is_before_quoted: false,
                spaces: match *name {
                    "time_local" => 1,
                    "request" => 2,
                    _ => 0,
                },
            });
        }
        Ok(Self { start: literals[0].into(), variables })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        self.variables.iter().map(|variable| variable.name.clone())
    }

    pub(super) fn len(&self) -> usize {
        self.variables.len()
    }

    /// Adds a value for each variable, for as long as the line fits. If all of the pattern fits,
    /// returns what is left of the line.
    pub(super) fn read<'a>(&self, line: &'a [u8], values: &mut Values<'a>) -> Option<&'a [u8]> {
        let mut rest = strip_literal(line, &self.start)?;
        for (index, variable) in self.variables.iter().enumerate() {
            if variable.is_before_quoted && !variable.is_quoted && rest.starts_with(b"\"") {
                // Some layouts have no size between the status and the referrer.
                values.push(&[]);
                continue;
            }
            let (value, after) = match self.variables.get(index + 1) {
                _ if variable.is_quoted => split_quoted(rest)?,
                Some(next) if next.is_bracketed_time => variable.split_before_time(rest, next)?,
                next => variable.split_bare(rest, next.is_none()),
            };
            values.push(value);
            rest = strip_literal(after, &variable.after)?;
        }
        Some(rest)
    }
}

impl Variable {
    /// Splits `text` into this variable's unquoted value and what follows it.
    fn split_bare<'a>(&self, text: &'a [u8], is_last: bool) -> (&'a [u8], &'a [u8]) {
        let word_end = || memchr(b' ', text).unwrap_or(text.len());
        let end = match &self.after[..] {
            [] if is_last && (self.spaces > 0 || self.name.starts_with("http_")) => None,
            [] if is_last => Some(word_end()),
            [] if self.is_before_quoted => memchr(b'"', text),
            // The next variable is a path, as in `$host$request_uri`.
            [] => memchr(b'/', text),
            // As in `$remote_addr:$remote_port`, where an IPv6 address has colons of its own.
            b":" => memrchr(b':', &text[..word_end()]),
            [first, ..] => {
                let tab = if *first == b' ' { b'\t' } else { *first };
                let mut ends = memchr2_iter(*first, tab, text).filter(|at| self.ends_at(text, *at));
                ends.nth(if self.after == b" " && !self.is_before_quoted { self.spaces } else { 0 })
            }
        };
        let (value, rest) = text.split_at(end.unwrap_or(text.len()));
        (value.trim_ascii(), rest)
    }

    /// An IPv6 address may have brackets, and a client may put some in its user name. So the time's
    /// opening bracket is found backwards from the time's end.
    fn split_before_time<'a>(&self, text: &'a [u8], time: &Self) -> Option<(&'a [u8], &'a [u8])> {
        let (_, after_time) = time.split_bare(text, false);
        let bracket = memrchr(b'[', &text[..text.len() - after_time.len()])?;
        let (value, rest) = text.split_at((bracket + 1).checked_sub(self.after.len())?);
        Some((value.trim_ascii(), rest))
    }

    fn ends_at(&self, text: &[u8], at: usize) -> bool {
        let Some(next) = strip_literal(&text[at..], &self.after) else { return false };
        if self.is_before_quoted {
            return next.starts_with(b"\"") || (self.after == b" " && is_bare_dash(next));
        }
        match self.after[..] {
            [b'"', ..] => !is_escaped(text, at),
            // Spaces may pad a value, and a forwarded list has one after each comma.
            [b' '] => at > 0 && !matches!(text[at - 1], b',' | b' '),
            _ => true,
        }
    }
}

/// Strips `literal` from the start of `text`. A tab in `text` matches a space in `literal`.
fn strip_literal<'a>(text: &'a [u8], literal: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(literal.len())?;
    start
        .iter()
        .zip(literal)
        .all(|(found, expected)| found == expected || (*found, *expected) == (b'\t', b' '))
        .then_some(rest)
}

/// Splits what follows a `$`, as in `name rest` or `{name}rest`, into the variable's name and the rest.
fn split_name(piece: &str) -> Option<(&str, &str)> {
    let (name, rest) = match piece.strip_prefix('{') {
        Some(braced) => braced.split_once('}')?,
        None => {
            let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            piece.split_at(end.unwrap_or(piece.len()))
        }
    };
    (!name.is_empty()).then_some((name, rest))
}

/// Splits `text` into a quoted value and what follows it. A value with no closing quote runs to the line's end.
fn split_quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let text = text.trim_ascii_start();
    let Some(inside) = text.strip_prefix(b"\"") else {
        return matches!(text, [b'-'] | [b'-', b' ', ..]).then(|| text.split_at(1));
    };
    match memchr_iter(b'"', inside).find(|at| !is_escaped(inside, *at)) {
        Some(end) => Some((&inside[..end], &inside[end + 1..])),
        None => Some((inside, &[])),
    }
}

/// Whether `text` begins with the unquoted `-` that some servers write for a missing referrer. A dash with
/// two quoted values after it is some other field, since those two are then the referrer and the user agent.
fn is_bare_dash(text: &[u8]) -> bool {
    match text {
        b"-" | b"- -" | [b'-', b' ', b'-', b' ', b'0'..=b'9', ..] => true,
        [b'-', b' ', b'"', ..] => {
            split_quoted(&text[2..]).is_some_and(|(_, rest)| !rest.starts_with(b" \""))
        }
        _ => false,
    }
}

fn is_escaped(text: &[u8], at: usize) -> bool {
    text[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1
}
