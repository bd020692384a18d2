//! `X-Forwarded-For` and `Forwarded` (RFC 7239).
//!
//! Proxies append on the right and a client may have written anything to the left, so both are read
//! from the right: no unmatched quote further left can change what the proxies' entries mean.

use std::net::IpAddr;
use std::ops::ControlFlow;

/// Calls `visit` with each address on a line, last first, until it breaks. `None` is an entry that
/// cannot be read.
pub(super) fn visit_from_right<B>(
    line: &[u8],
    is_standard: bool,
    visit: impl FnMut(Option<IpAddr>) -> ControlFlow<B>,
) -> ControlFlow<B> {
    if is_standard {
        split_from_right(line, b',')
            .map(|element| parse_address(client_of(element)?))
            .try_for_each(visit)
    } else {
        let entries = line.rsplit(|byte| *byte == b',').map(<[u8]>::trim_ascii);
        entries.filter(|entry| !entry.is_empty()).map(parse_address).try_for_each(visit)
    }
}

/// The pieces between separators that are outside quotes, trimmed, leaving out empty ones.
fn split_from_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let pieces = std::iter::from_fn(move || {
        let text = rest?;
        let is_escaped =
            |at: usize| text[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
        let mut in_quotes = false;
        let cut = (0..text.len()).rev().find(|at| {
            in_quotes ^= text[*at] == b'"' && !is_escaped(*at);
            text[*at] == separator && !in_quotes
        });
        rest = cut.map(|at| &text[..at]);
        Some(text[cut.map_or(0, |at| at + 1)..].trim_ascii())
    });
    pieces.filter(|piece| !piece.is_empty())
}

/// The value of `for`. Given twice, one of them was smuggled in, and neither is believed.
fn client_of(element: &[u8]) -> Option<&[u8]> {
    let pairs = split_from_right(element, b';').filter_map(|pair| pair.split_at_checked(4));
    let mut values =
        pairs.filter(|(name, _)| name.eq_ignore_ascii_case(b"for=")).map(|(_, value)| value);
    values.next().filter(|_| values.next().is_none())
}

/// An address with or without quotes, brackets and a port.
pub(crate) fn parse_address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    if let Ok(bare) = text.parse::<IpAddr>() {
        return Some(bare.to_canonical());
    }
    let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
    let host = match (text.strip_prefix('['), text.split_once(':')) {
        (Some(bracketed), _) => {
            bracketed
                .split_once(']')
                .filter(|(_, port)| port.is_empty() || port.starts_with(':'))?
                .0
        }
        (None, Some((host, port))) if !port.contains(':') => host,
        _ => text,
    };
    host.parse().ok().map(|address: IpAddr| address.to_canonical())
}
