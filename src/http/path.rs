//! The ways that a path can be read.
//!
//! Routers and the servers behind a proxy disagree on whether `%2F` separates, `..` climbs and `//`
//! collapses. So a rule applies if *any* reading matches it, and an exemption only to a path that is
//! plain, which all of them read alike.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// Decoded segments.
pub(crate) type Segments<'a> = SmallVec<[Cow<'a, [u8]>; 12]>;

/// The set of liberties that one reading takes.
#[derive(Clone, Copy)]
struct Reading(u8);

const ESCAPED_SLASHES_SEPARATE: u8 = 1;
const BACKSLASHES_SEPARATE: u8 = 2;
const DOTS_CLIMB: u8 = 4;
const SLASHES_COLLAPSE: u8 = 8;
const SEMICOLONS_END_SEGMENTS: u8 = 16;

/// Calls `visit` with each reading. Empty segments at the end are left out.
pub(crate) fn for_each_reading(
    path: &str,
    is_plain: bool,
    mut visit: impl FnMut(&[Cow<'_, [u8]>]),
) {
    if is_plain && !path.contains('%') {
        let mut segments = Segments::new();
        let path = path.strip_prefix('/').unwrap_or(path).trim_end_matches('/');
        for segment in path.as_bytes().split(|byte| *byte == b'/').filter(|_| !path.is_empty()) {
            segments.push(segment.into());
        }
        return visit(&segments);
    }
    let liberties_for = |byte| match byte {
        b'%' => ESCAPED_SLASHES_SEPARATE | BACKSLASHES_SEPARATE | DOTS_CLIMB,
        b'\\' => BACKSLASHES_SEPARATE,
        b'.' => DOTS_CLIMB,
        b';' => SEMICOLONS_END_SEGMENTS,
        _ => SLASHES_COLLAPSE,
    };
    let relevant =
        if is_plain { 0 } else { path.bytes().fold(0, |all, byte| all | liberties_for(byte)) };
    for reading in (0..=relevant).filter(|liberties| liberties & !relevant == 0).map(Reading) {
        let mut segments = reading.segments(path);
        // To a router, `/files//` has something after `/files/`: an empty parameter, with or without
        // the pattern's own trailing slash after it.
        for _ in 0..2 {
            if !is_plain && segments.last().is_some_and(|last| last.is_empty()) {
                visit(&segments);
                segments.pop();
            }
        }
        while segments.last().is_some_and(|last| last.is_empty()) {
            segments.pop();
        }
        visit(&segments);
    }
}

impl Reading {
    fn lets(self, liberty: u8) -> bool {
        self.0 & liberty != 0
    }

    fn segments(self, path: &str) -> Segments<'_> {
        let separates = |byte: &u8| {
            (*byte == b'/' && self.lets(ESCAPED_SLASHES_SEPARATE))
                || (*byte == b'\\' && self.lets(BACKSLASHES_SEPARATE))
        };
        let mut segments = Segments::new();
        for mut raw in path.strip_prefix('/').unwrap_or(path).as_bytes().split(|byte| *byte == b'/')
        {
            if self.lets(SEMICOLONS_END_SEGMENTS) {
                raw = raw.split(|byte| *byte == b';').next().unwrap_or(raw);
            }
            let decoded: Cow<'_, [u8]> =
                if raw.contains(&b'%') { percent_decode(raw).into() } else { raw.into() };
            if self.0 != 0 && decoded.iter().any(separates) {
                decoded
                    .split(separates)
                    .for_each(|piece| self.push(&mut segments, piece.to_vec().into()));
            } else {
                self.push(&mut segments, decoded);
            }
        }
        segments
    }

    fn push<'a>(self, segments: &mut Segments<'a>, segment: Cow<'a, [u8]>) {
        match &*segment {
            b"" if self.lets(SLASHES_COLLAPSE) => {}
            b"." if self.lets(DOTS_CLIMB) => {}
            b".." if self.lets(DOTS_CLIMB) => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
}

/// No empty or dot segment, no backslash or semicolon, and no escape of a character that needs none or separates.
pub(crate) fn is_plain(path: &str) -> bool {
    let bytes = path.as_bytes();
    // Without an early exit this is done many bytes at a time, and settles nearly every path.
    let is_suspect = |(before, byte): (&u8, &u8)| {
        matches!(byte, b'%' | b'\\' | b';') | ((*before == b'/') & matches!(byte, b'/' | b'.'))
    };
    let has_suspect =
        bytes.iter().zip(bytes.iter().skip(1)).fold(false, |found, pair| found | is_suspect(pair));
    !has_suspect
        || bytes.iter().enumerate().all(|(at, byte)| match (byte, &bytes[at + 1..]) {
            (
                b'/',
                [b'/', ..] | [b'.'] | [b'.', b'.'] | [b'.', b'/', ..] | [b'.', b'.', b'/', ..],
            )
            | (b'\\' | b';', _) => false,
            (b'%', _) => percent_decode(&bytes[at..]).next().is_some_and(|meant| {
                !meant.is_ascii_alphanumeric() && !b"-._~/\\%".contains(&meant)
            }),
            _ => true,
        })
}

/// Whether it has the form `/package.Service/Method`.
pub(crate) fn is_grpc_method(path: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte))
    };
    path.strip_prefix('/')
        .and_then(|path| path.split_once('/'))
        .is_some_and(|(service, method)| is_name(service) && is_name(method))
}
