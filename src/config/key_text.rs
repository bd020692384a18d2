//! Parsing a rule's key from text, such as an admin endpoint receives.

use std::net::IpAddr;

use super::host::bare_host;
use super::key::{Key, KeyKind};
use super::key_writer::{AsKey, KeyWriter};
use crate::error::Error;

/// A rule's key, read from text by [`Limiter::parse_key`](crate::Limiter::parse_key).
#[derive(Clone)]
pub struct ParsedKey(Vec<Part>);

// `Debug` hides the parts, which may include a token.
opaque_debug!(ParsedKey);

#[derive(Clone)]
enum Part {
    Text(String),
    Number(i128),
    Address(IpAddr),
    Alternative(usize),
}

impl AsKey for ParsedKey {
    fn write_key(&self, key: &mut KeyWriter) {
        for part in &self.0 {
            match part {
                Part::Text(text) => text.write_key(key),
                Part::Number(number) => number.cast_unsigned().write_key(key),
                Part::Address(address) => address.write_key(key),
                Part::Alternative(number) => key.alternative(*number),
            }
        }
    }
}

impl ParsedKey {
    /// The error never quotes the text, which may be a token.
    pub(crate) fn new(key: &Key, text: &str) -> Result<Self, Error> {
        let mistake = |expected| Error::new(format!("the key is {key}, so expected {expected}"));
        parts(key, text.trim()).map(Self).map_err(mistake)
    }
}

/// The error says what was expected.
fn parts(key: &Key, text: &str) -> Result<Vec<Part>, String> {
    let part = match &key.0 {
        KeyKind::All(keys) => return combined(keys, text),
        KeyKind::First(alternatives) => return alternative(alternatives, text),
        KeyKind::Global if matches!(text, "" | "(all)") => return Ok(Vec::new()),
        KeyKind::Global => Err("no text: all clients share it"),
        _ if text.is_empty() => Err("some text"),
        KeyKind::Ip => address(text).map(Part::Address).ok_or("an IP address"),
        KeyKind::Route if !text.starts_with(['/', '*']) => {
            Err("a pattern with no method, such as /users/{id}")
        }
        KeyKind::Host => {
            Ok(Part::Text(String::from_utf8_lossy(&bare_host(text.as_bytes())).into_owned()))
        }
        KeyKind::Custom { .. } | KeyKind::Manual => of_unknown_type(text),
        _ => Ok(Part::Text(text.to_owned())),
    };
    Ok(vec![part?])
}

/// An address, or an IPv6 network as events show it.
fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| Some(text.parse::<ipnet::Ipv6Net>().ok()?.addr().into()))
}

/// The program chooses the type of a custom or manual key, and the number 42 is not the text "42".
fn of_unknown_type(text: &str) -> Result<Part, &'static str> {
    match text.split_once(':') {
        Some(("text", text)) => Ok(Part::Text(text.to_owned())),
        Some(("number", digits)) => digits.parse().map(Part::Number).map_err(|_| "a number"),
        Some(("ip", text)) => address(text).map(Part::Address).ok_or("an IP address"),
        _ if text.parse::<i128>().is_ok() || address(text).is_some() => Err(
            "text:, number: or ip: before a number or an address, for the type that the program gives it",
        ),
        _ => Ok(Part::Text(text.to_owned())),
    }
}

fn combined(keys: &[Key], text: &str) -> Result<Vec<Part>, String> {
    let keys: Vec<_> = keys.iter().filter(|key| !key.is_global()).collect();
    let values: Vec<_> = text.splitn(keys.len(), ' ').collect();
    if values.len() < keys.len() {
        return Err(format!("{} values with a space between them", keys.len()));
    }
    let each = keys.iter().zip(values).map(|(key, value)| parts(key, value.trim()));
    Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
}

/// `header:b=VALUE` names an alternative. That is needed only if several could have the value.
fn alternative(alternatives: &[Key], text: &str) -> Result<Vec<Part>, String> {
    let named = |key: &Key| text.strip_prefix(&format!("{key}="));
    let has_name = alternatives.iter().any(|key| named(key).is_some());
    let (mut fitting, mut expected) = (Vec::new(), Vec::new());
    for (number, key) in Key::numbered(alternatives) {
        let value = if has_name { named(key) } else { Some(text) };
        match value.map(|value| parts(key, value)) {
            Some(Ok(parts)) if matches!(key.0, KeyKind::Ip) => return Ok(parts),
            Some(Ok(parts)) => {
                fitting.push((key, [vec![Part::Alternative(number)], parts].concat()))
            }
            Some(Err(what)) => expected.push(what),
            None => {}
        }
    }
    match fitting.pop() {
        Some((_, parts)) if fitting.is_empty() => Ok(parts),
        Some((key, _)) => Err(format!("the alternative before the value, as in {key}=VALUE")),
        None => Err(expected.join(", or ")),
    }
}
