//! `X-Forwarded-For` and `Forwarded` (RFC 7239).
//!
//! Proxies append on the right and a client may have written anything to the left, so both are read
//! from the right: no unmatched quote further left can change what the proxies' entries mean.

use std::net::IpAddr;

/// Each address on a line, last first. `None` is an entry that cannot be read.
pub(super) fn entries_from_right(
    line: &[u8],
    is_standard: bool,
) -> impl Iterator<Item = Option<IpAddr>> {
    let entries = split_from_right(line, b',', is_standard);
    entries.map(move |entry| parse_address(if is_standard { client_of(entry)? } else { entry }))
}

/// The pieces between separators, trimmed, leaving out empty ones. In a text that `has_quotes`, a
/// separator between quotes is none.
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

/// The value of `for`. Given twice, one of them was smuggled in, and neither is believed.
fn client_of(element: &[u8]) -> Option<&[u8]> {
    let pairs = split_from_right(element, b';', true).filter_map(|pair| pair.split_at_checked(4));
    let mut clients = pairs.filter(|(name, _)| name.eq_ignore_ascii_case(b"for="));
    let (_, client) = clients.next()?;
    clients.next().is_none().then_some(client)
}

/// An address with or without quotes, brackets and a port.
pub(crate) fn parse_address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    if let Ok(bare) = text.parse::<IpAddr>() {
        return Some(bare.to_canonical());
    }
    let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let host = match (bracketed, text.split_once(':')) {
        (Some((host, port)), _) if port.is_empty() || port.starts_with(':') => host,
        (None, Some((host, port))) if !port.contains(':') => host,
        _ => text,
    };
    host.parse().ok().map(|address: IpAddr| address.to_canonical())
}
