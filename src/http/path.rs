//! The ways that a path can be read.
//!
//! Routers and the servers behind a proxy disagree on whether `%2F` separates segments, `..` removes
//! one and `//` collapses. Each way to normalize a path is a *reading*. A rule applies if *any* reading
//! matches it, and an exemption only to a *plain* path, which all servers read alike.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// A path that is not plain has up to 32 readings. Past this many separators we do not work them
/// out, since a client could make us spend milliseconds on each request.
const MAX_SEPARATORS: usize = 64;

// What a server may do to a path. Each reading is one combination of these.
const ESCAPED_SLASHES_SEPARATE: u8 = 1;
const BACKSLASHES_SEPARATE: u8 = 2;
const SEMICOLONS_END_SEGMENTS: u8 = 4;
const DOTS_CLIMB: u8 = 8;
const SLASHES_COLLAPSE: u8 = 16;
/// A plain slash separates in every reading.
const ALWAYS: u8 = 0;

/// Decoded segments.
type Segments<'a> = SmallVec<[&'a [u8]; 12]>;

/// How certain it is that a server reads the path as a given list of segments, most certain first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reading {
    /// The path is plain, so every server reads these segments.
    Plain,
    OneOfSeveral,
    /// The path exceeds [`MAX_SEPARATORS`]. Every reading begins with these segments, and may go on.
    Prefix,
}

/// Calls `visit` with each reading's segments. Empty segments at the end are left out.
#[inline]
pub(super) fn for_each_reading(path: &str, mut visit: impl FnMut(&[&[u8]], Reading)) {
    let path = path.strip_prefix('/').unwrap_or(path);
    let mut segments = Segments::new();
    if split_while_simple(path.as_bytes(), &mut segments) {
        visit(&segments, Reading::Plain);
    } else {
        for_each_unusual_reading(path, &segments, &mut visit);
    }
}

/// Collects segments up to the first that is empty or dots, or has an escape, backslash or
/// semicolon. True if there is no such segment.
#[inline]
fn split_while_simple<'a>(mut path: &'a [u8], segments: &mut Segments<'a>) -> bool {
    // A look-up table, so that an ordinary byte takes one test.
    const IS_SPECIAL: [bool; 256] = {
        let mut table = [false; 256];
        (table[b'/' as usize], table[b'%' as usize]) = (true, true);
        (table[b'\\' as usize], table[b';' as usize]) = (true, true);
        table
    };
    while !path.is_empty() {
        let end = path.iter().position(|byte| IS_SPECIAL[usize::from(*byte)]);
        let (segment, rest) = path.split_at(end.unwrap_or(path.len()));
        path = match rest {
            _ if matches!(segment, b"" | b"." | b"..") => return false,
            [b'/', rest @ ..] | rest @ [] => rest,
            _ => return false,
        };
        segments.push(segment);
    }
    true
}

/// `simple` are the leading segments that all readings agree on, unless a later `..` removes them.
#[cold]
fn for_each_unusual_reading(
    path: &str,
    simple: &[&[u8]],
    visit: &mut dyn FnMut(&[&[u8]], Reading),
) {
    let trimmed = path.strip_suffix('/').unwrap_or(path).as_bytes();
    if trimmed.split(|byte| *byte == b'/').all(is_plain_segment) {
        let decoded = Cow::from(percent_decode(trimmed));
        let segments: Segments<'_> = decoded.split(|byte| *byte == b'/').collect();
        return visit(&segments, Reading::Plain);
    }
    let Some(decoded) = DecodedPath::new(path.as_bytes()) else {
        let may_climb = ["..", "%2e", "%2E"].iter().any(|dots| path.contains(dots));
        return visit(if may_climb { &[] } else { simple }, Reading::Prefix);
    };
    let needs = decoded.separators.iter().map(|(_, needs)| needs);
    let relevant = needs.fold(DOTS_CLIMB | SLASHES_COLLAPSE, |all, needs| all | needs);
    for normalizations in (0..=relevant).filter(|normalizations| normalizations & !relevant == 0) {
        let mut segments = decoded.segments(normalizations);
        // To a router, `/files//` has something after `/files/`: an empty parameter, with or without
        // the pattern's own trailing slash after it.
        for _ in 0..2 {
            if segments.last().is_some_and(|last| last.is_empty()) {
                visit(&segments, Reading::OneOfSeveral);
                segments.pop();
            }
        }
        while segments.last().is_some_and(|last| last.is_empty()) {
            segments.pop();
        }
        visit(&segments, Reading::OneOfSeveral);
    }
}

/// A plain segment is not empty, `.` or `..`, has no backslash or semicolon, and escapes no separator
/// and no character that needs no escape. So `a%20b` is plain, and `%61` is not.
fn is_plain_segment(segment: &[u8]) -> bool {
    let needs_escape = |byte: u8| !byte.is_ascii_alphanumeric() && !b"-._~/\\%".contains(&byte);
    !matches!(segment, b"" | b"." | b"..")
        && segment.iter().enumerate().all(|(at, byte)| match byte {
            b'\\' | b';' => false,
            b'%' => percent_decode(&segment[at..]).next().is_some_and(needs_escape),
            _ => true,
        })
}

/// A path, decoded once for all its readings.
struct DecodedPath {
    bytes: Vec<u8>,
    /// The index of each possible separator in `bytes`, and the flag under which it separates.
    separators: Vec<(usize, u8)>,
}

impl DecodedPath {
    /// `None` past [`MAX_SEPARATORS`].
    fn new(mut path: &[u8]) -> Option<Self> {
        let (mut bytes, mut separators) = (Vec::with_capacity(path.len()), Vec::new());
        while let Some(&first) = path.first() {
            let byte = if first == b'%' { percent_decode(path).next()? } else { first };
            let is_escaped = byte != first || path.starts_with(b"%25");
            path = &path[if is_escaped { 3 } else { 1 }..];
            match (byte, is_escaped) {
                (b'/', false) => separators.push((bytes.len(), ALWAYS)),
                (b'/', true) => separators.push((bytes.len(), ESCAPED_SLASHES_SEPARATE)),
                (b'\\', _) => separators.push((bytes.len(), BACKSLASHES_SEPARATE)),
                (b';', false) => separators.push((bytes.len(), SEMICOLONS_END_SEGMENTS)),
                _ => {}
            }
            if separators.len() > MAX_SEPARATORS {
                return None;
            }
            bytes.push(byte);
        }
        separators.push((bytes.len(), ALWAYS));
        Some(Self { bytes, separators })
    }

    /// The segments under one reading. `normalizations` is a set of the flags above, such as [`DOTS_CLIMB`].
    fn segments(&self, normalizations: u8) -> Segments<'_> {
        let mut segments = Segments::new();
        let (mut start, mut is_after_semicolon) = (0, false);
        for &(at, needs) in &self.separators {
            if needs & !normalizations != 0 || (is_after_semicolon && needs != ALWAYS) {
                continue;
            }
            match &self.bytes[start..at] {
                _ if is_after_semicolon => {}
                b"" if normalizations & SLASHES_COLLAPSE != 0 => {}
                b"." if normalizations & DOTS_CLIMB != 0 => {}
                b".." if normalizations & DOTS_CLIMB != 0 => _ = segments.pop(),
                segment => segments.push(segment),
            }
            (start, is_after_semicolon) = (at + 1, needs == SEMICOLONS_END_SEGMENTS);
        }
        segments
    }
}
