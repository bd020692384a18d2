//! A key as the list of its values, for naming it in a ban or a look-up.

use std::net::IpAddr;

#[derive(Clone, PartialEq)]
pub(crate) enum Part {
    Text(Vec<u8>),
    /// Text that labels show as it is. It is hashed like any other.
    ShownText(Vec<u8>),
    Number(i128),
    Address(IpAddr),
    Alternative(usize),
    Missing,
}

/// One key that a name can stand for.
pub(crate) type Reading = Vec<Part>;

/// A rule's key, read from text by [`Limiter::parse_key`](crate::Limiter::parse_key).
#[derive(Clone)]
pub struct ParsedKey {
    /// Never empty. The most literal comes first, and is what a request with this key is counted by.
    pub(crate) readings: Vec<Reading>,
    pub(crate) text: String,
    /// Whether the text has a digest or is cut short, so that only a list of labels can tell its key.
    pub(crate) is_opaque: bool,
}

// `Debug` hides the fields, which may include a token.
opaque_debug!(ParsedKey);
