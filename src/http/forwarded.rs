//! `X-Forwarded-For` and `Forwarded` (RFC 7239).
//!
//! Proxies append on the right and a client may have written anything to the left, so both are read
//! from the right: no unmatched quote further left can change what the proxies' entries mean.

use std::net::IpAddr;

/// How a header writes its entries.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    /// Addresses, with or without a port.
    List,
    /// RFC 7239.
    Forwarded,
    /// CloudFront always adds a port, and puts no brackets round an IPv6 address.
    AlwaysWithPort,
}

impl Syntax {
    pub(super) fn of_header(name: &str) -> Self {
        match name {
            "forwarded" => Self::Forwarded,
            "cloudfront-viewer-address" => Self::AlwaysWithPort,
            _ => Self::List,
        }
    }

    /// Each address on a line, last first. `None` is an entry that cannot be read.
    pub(super) fn entries_from_right(self, line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
        split_from_right(line, b',', self == Self::Forwarded).map(move |entry| match self {
            Self::List => parse_address(entry),
            Self::Forwarded => parse_address(client_of(entry)?),
            Self::AlwaysWithPort => {
                before_port(str::from_utf8(entry).ok()?).or_else(|| parse_address(entry))
            }
        })
    }
}

/// The pieces between separators, last first, trimmed and without empty ones. With `has_quotes`, a
/// separator inside quotes does not split.
fn split_from_right(text: &[u8], separator: u8, has_quotes: bool) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let pieces = std::iter::from_fn(move || {
        let text = rest?;
        let cut = if has_quotes {
            rfind_unquoted(text, separator)
        } else {
            text.iter().rposition(|byte| *byte == separator)
        };
        rest = cut.map(|at| &text[..at]);
        Some(text[cut.map_or(0, |at| at + 1)..].trim_ascii())
    });
    pieces.filter(|piece| !piece.is_empty())
}

fn rfind_unquoted(text: &[u8], separator: u8) -> Option<usize> {
    let backslashes_before = |at| text[..at].iter().rev().take_while(|byte| **byte == b'\\');
    let mut in_quotes = false;
    (0..text.len()).rfind(|&at| {
        in_quotes ^= text[at] == b'"' && backslashes_before(at).count() % 2 == 0;
        text[at] == separator && !in_quotes
    })
}

/// The value of `for`. `None` if it is given twice, since one of the two was then smuggled in.
fn client_of(element: &[u8]) -> Option<&[u8]> {
    let pairs = split_from_right(element, b';', true).filter_map(|pair| pair.split_at_checked(4));
    let mut clients = pairs.filter(|(name, _)| name.eq_ignore_ascii_case(b"for="));
    let (_, client) = clients.next()?;
    clients.next().is_none().then_some(client)
}

/// An address with or without quotes, brackets, a zone and a port.
pub(crate) fn parse_address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    if let Ok(bare) = text.parse::<IpAddr>() {
        return Some(bare.to_canonical());
    }
    let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
    without_port(text).or_else(|| before_port(text))
}

/// The port is digits, or in `Forwarded` a made-up name that begins with an underscore.
fn before_port(text: &str) -> Option<IpAddr> {
    let (host, port) = text.rsplit_once(':')?;
    let is_port = port.starts_with('_') || port.bytes().all(|byte| byte.is_ascii_digit());
    if is_port { without_port(host) } else { None }
}

fn without_port(text: &str) -> Option<IpAddr> {
    let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let address = match text.split_once('%') {
        Some((address, _zone)) => IpAddr::V6(address.parse().ok()?),
        None => text.parse().ok()?,
    };
    Some(address.to_canonical())
}
