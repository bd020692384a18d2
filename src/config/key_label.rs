//! A key's label: how events and listings show it. `key_text` reads labels back.

use std::net::IpAddr;

use sha2::{Digest, Sha256};

use super::client_ip::Prefixes;
use super::key_parts::Part;

/// The label of a key with no values.
pub(super) const ALL: &str = "(all)";
pub(super) const MISSING: &str = "(missing)";

const MAX_SHOWN_BYTES: usize = 100;
const DIGEST_DIGITS: usize = 8;

/// `64:ff9b:1::/48` (RFC 8215). Each site chooses where the IPv4 address stands, so all bits count.
pub(super) const LOCAL_NAT64: u128 = 0x64_ff9b_0001;

/// Addresses must have been cut to their networks. If it `shows_all_text`, no text becomes a digest.
pub(super) fn label(parts: &[Part], prefixes: Prefixes, shows_all_text: bool) -> String {
    let word = |part: &Part| match part {
        Part::Text(text) if !shows_all_text => Some(digest(text)),
        Part::Text(text) | Part::ShownText(text) => Some(shortened(text)),
        Part::Number(number) => Some(number.to_string()),
        Part::Address(IpAddr::V6(network)) if network.to_bits() >> 80 != LOCAL_NAT64 => {
            Some(format!("{network}/{}", prefixes.ipv6))
        }
        Part::Address(IpAddr::V4(network)) if prefixes.ipv4 < 32 => {
            Some(format!("{network}/{}", prefixes.ipv4))
        }
        Part::Address(address) => Some(address.to_string()),
        Part::Missing => Some(MISSING.to_owned()),
        Part::Alternative(_) => None,
    };
    let mut words: Vec<_> = parts.iter().filter_map(word).collect();
    if words.len() > 1 {
        return words.into_iter().map(quoted).collect::<Vec<_>>().join(" ");
    }
    words.pop().filter(|word| !word.is_empty()).unwrap_or_else(|| ALL.to_owned())
}

fn digest(text: &[u8]) -> String {
    let start = *Sha256::digest(text).first_chunk().expect("a digest has 32 bytes");
    format!("#{:0DIGEST_DIGITS$x}", u32::from_be_bytes(start))
}

fn shortened(text: &[u8]) -> String {
    let start = String::from_utf8_lossy(&text[..text.len().min(MAX_SHOWN_BYTES)]);
    format!("{start}{}", if text.len() > MAX_SHOWN_BYTES { "…" } else { "" })
}

/// Quotes one of several values as CSV does, if it could otherwise be taken for more or fewer.
fn quoted(word: String) -> String {
    if word.is_empty() || word.contains([' ', '"']) {
        return format!("\"{}\"", word.replace('"', "\"\""));
    }
    word
}

/// The values in the label of a key with several. It stops after `most` of them, and is then empty.
pub(super) fn values(label: &str, most: usize) -> Vec<String> {
    let (mut values, mut is_in_quotes) = (Vec::new(), false);
    let is_gap = |c: char| {
        is_in_quotes ^= c == '"';
        c == ' ' && !is_in_quotes
    };
    for word in label.split(is_gap).filter(|word| !word.is_empty()) {
        if values.len() == most {
            return Vec::new();
        }
        let inside = word.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        values.push(inside.map_or_else(|| word.to_owned(), |text| text.replace("\"\"", "\"")));
    }
    values
}

/// Whether `text` looks like a label that has lost some of its key. Only a rule that `shows_text` cuts it
/// short, or replaces bytes that are not UTF-8.
pub(super) fn is_opaque(text: &str, shows_text: bool) -> bool {
    let is_hex = |digits: &str| {
        digits.len() == DIGEST_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    };
    let is_cut = || text.rfind('…').is_some_and(|position| position >= MAX_SHOWN_BYTES);
    text.split(' ').any(|word| word.strip_prefix('#').is_some_and(is_hex))
        || (shows_text && (is_cut() || text.contains(char::REPLACEMENT_CHARACTER)))
}
