//! The ways that a path can be read.
//!
//! Routers and the servers behind a proxy disagree on whether `%2F` separates, `..` climbs and `//`
//! collapses. So a rule applies if *any* reading matches it, and an exemption only to a path that is
//! plain, which all of them read alike.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// Decoded segments.
pub(super) type Segments<'a> = SmallVec<[Cow<'a, [u8]>; 12]>;

#[derive(Clone, Copy)]
struct Reading {
    hidden_slashes_separate: bool,
    dots_climb: bool,
    slashes_collapse: bool,
}

/// Calls `visit` with each reading, the most normal first. Empty segments at the end are left out.
pub(super) fn for_each_reading(
    path: &str,
    is_plain: bool,
    mut visit: impl FnMut(&[Cow<'_, [u8]>]),
) {
    for choices in if is_plain { 7..8 } else { 0..8 } {
        let reading = Reading {
            hidden_slashes_separate: choices & 1 == 0,
            dots_climb: choices & 2 == 0,
            slashes_collapse: choices & 4 == 0,
        };
        let mut segments = reading.segments(path);
        // To a router, `/files//` has something after `/files/`.
        if !is_plain && segments.last().is_some_and(|last| last.is_empty()) {
            visit(&segments);
        }
        while segments.last().is_some_and(|last| last.is_empty()) {
            segments.pop();
        }
        visit(&segments);
    }
}

impl Reading {
    fn segments(self, path: &str) -> Segments<'_> {
        let mut segments = Segments::new();
        for raw in path.strip_prefix('/').unwrap_or(path).as_bytes().split(|byte| *byte == b'/') {
            let decoded: Cow<'_, [u8]> =
                if raw.contains(&b'%') { percent_decode(raw).into() } else { raw.into() };
            if self.hidden_slashes_separate && decoded.iter().any(is_slash) {
                decoded
                    .split(is_slash)
                    .for_each(|piece| self.push(&mut segments, piece.to_vec().into()));
            } else {
                self.push(&mut segments, decoded);
            }
        }
        segments
    }

    fn push<'a>(self, segments: &mut Segments<'a>, segment: Cow<'a, [u8]>) {
        match &*segment {
            b"" if self.slashes_collapse => {}
            b"." if self.dots_climb => {}
            b".." if self.dots_climb => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
}

fn is_slash(byte: &u8) -> bool {
    matches!(byte, b'/' | b'\\')
}

/// No empty or dot segment, no backslash, and no escape of a character that needs none or separates.
pub(super) fn is_plain(path: &str) -> bool {
    let bytes = path.as_bytes();
    bytes.iter().enumerate().all(|(at, byte)| match (byte, &bytes[at + 1..]) {
        (
            b'/',
            [b'/', ..]
            | [b'.']
            | [b'.', b'.']
            | [b'.', b'/' | b';', ..]
            | [b'.', b'.', b'/' | b';', ..],
        )
        | (b'\\', _) => false,
        (b'%', _) => percent_decode(&bytes[at..])
            .next()
            .is_some_and(|meant| !meant.is_ascii_alphanumeric() && !b"-._~/\\%".contains(&meant)),
        _ => true,
    })
}

/// Whether it has the form `/package.Service/Method`.
pub(super) fn is_grpc_method(path: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte))
    };
    path.strip_prefix('/')
        .and_then(|path| path.split_once('/'))
        .is_some_and(|(service, method)| is_name(service) && is_name(method))
}
