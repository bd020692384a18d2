//! Finding the keys that a name stands for under a rule. The name is a program's value, or text that a person wrote.
//!
//! The rule's key tells most types. Where the program chooses the type, "42" is read both as text and as a number.

use std::net::IpAddr;

use super::checked_rule::CheckedRule;
use super::host::bare_host;
use super::key::{Key, KeyKind};
use super::key_label::{self, ALL, MISSING};
use super::key_parts::{ParsedKey, Part, Reading};
use crate::error::Error;

/// The most values that text is split into.
const MAX_VALUES: usize = 12;
/// The most keys that one name can stand for. Each value of unknown type may double them.
const MAX_READINGS: usize = 65;
const MAX_UNTYPED_VALUES: usize = 6;

/// The error says what was expected. It never quotes the name, which may be a token.
type Readings = Result<Vec<Reading>, String>;

struct Reader {
    ipv6_prefix: u8,
    /// Whether a person wrote the text, so that it is trimmed and may have a prefix such as `number:`. A
    /// program's text may come from a client, who must not be able to name another.
    is_written: bool,
}

impl CheckedRule {
    /// See [`Limiter::parse_key`](crate::Limiter::parse_key).
    pub(crate) fn parse_key(&self, text: &str) -> Result<ParsedKey, Error> {
        let (is_opaque, value) = (self.is_opaque(text.trim()), vec![Part::Text(text.into())]);
        let readings = if is_opaque { vec![value] } else { self.read(&value, true)? };
        Ok(ParsedKey { readings, text: text.to_owned(), is_opaque })
    }

    /// The keys that a program's `values` stand for.
    pub(crate) fn readings_of(&self, values: &[Part]) -> Result<Vec<Reading>, Error> {
        self.read(values, false)
    }

    /// See [`ParsedKey::is_opaque`].
    pub(crate) fn is_opaque(&self, text: &str) -> bool {
        let leaves = self.key.leaves();
        let has_text = !leaves.iter().all(|leaf| matches!(leaf, KeyKind::Ip | KeyKind::Global));
        let shows_text = self.show_key || leaves.iter().any(|leaf| leaf.is_shown());
        has_text && key_label::is_opaque(text, shows_text)
    }

    fn read(&self, values: &[Part], is_written: bool) -> Result<Vec<Reading>, Error> {
        let reader = Reader { ipv6_prefix: self.ipv6_prefix, is_written };
        let can_be_missing = !self.key.is_manual() && !self.key.is_global();
        let missing = (can_be_missing && reader.text_of(values) == Some(MISSING))
            .then(|| vec![vec![Part::Missing]]);
        let readings = match (reader.key(&self.key, values), missing) {
            (Ok(readings), _) if readings.len() > MAX_READINGS => {
                Err("text:, number: or ip: before its numbers and addresses".to_owned())
            }
            (readings, Some(missing)) => Ok([missing, readings.unwrap_or_default()].concat()),
            (readings, None) => readings,
        };
        let key = &self.key;
        let mistake = |expected| Error::new(format!("the key is {key}, so expected {expected}"));
        readings.map_err(|expected| mistake(expected).in_rule(&self.name))
    }
}

impl Reader {
    /// The text, if that is all the `values`.
    fn text_of<'a>(&self, values: &'a [Part]) -> Option<&'a str> {
        let [Part::Text(bytes) | Part::ShownText(bytes)] = values else { return None };
        str::from_utf8(bytes).ok().map(|text| if self.is_written { text.trim() } else { text })
    }

    fn key(&self, key: &Key, values: &[Part]) -> Readings {
        let text = self.text_of(values);
        match (&key.0, values) {
            (KeyKind::All(keys), _) => self.combined(keys, values),
            (KeyKind::First(alternatives), _) => self.alternative(alternatives, values),
            (KeyKind::Global, _) if values.is_empty() || matches!(text, Some("" | ALL)) => {
                Ok(vec![Vec::new()])
            }
            (KeyKind::Global, _) => Err("no text: all clients share it".to_owned()),
            _ if self.is_written && text == Some("") => Err("some text".to_owned()),
            (KeyKind::Custom { .. } | KeyKind::Manual, _) => self.of_unknown_type(&key.0, values),
            (KeyKind::Ip, [address @ Part::Address(_)]) => Ok(vec![vec![address.clone()]]),
            (KeyKind::Ip, _) => Ok(vec![vec![self.address(text.unwrap_or_default())?]]),
            (KeyKind::Route | KeyKind::Param(_), _) if text == Some(MISSING) => {
                Ok(vec![vec![Part::Missing], vec![Part::ShownText(MISSING.into())]])
            }
            (kind, [value]) => self.of_text(kind, value, text),
            _ => Err("one value".to_owned()),
        }
    }

    /// For a key that is always text, such as a header. `text` is the `value`, trimmed if a person wrote it.
    fn of_text(&self, kind: &KeyKind, value: &Part, text: Option<&str>) -> Readings {
        let exact = match value {
            Part::Text(bytes) | Part::ShownText(bytes) => bytes.clone(),
            Part::Number(number) => number.to_string().into(),
            Part::Address(address) => address.to_string().into(),
            Part::Alternative(_) | Part::Missing => return Err("some text".to_owned()),
        };
        let trimmed = text.map_or_else(|| exact.clone(), Vec::from);
        let spellings = match kind {
            KeyKind::Route if !matches!(trimmed.first(), Some(b'/' | b'*')) => {
                return Err("a pattern with no method, such as /users/{id}".to_owned());
            }
            KeyKind::Host => vec![bare_host(&trimmed).to_vec()],
            _ if trimmed == exact => vec![exact],
            _ => vec![trimmed, exact],
        };
        Ok(spellings.into_iter().map(|bytes| vec![text_part(kind, bytes)]).collect())
    }

    /// An address, or an IPv6 network as labels show it.
    fn address(&self, text: &str) -> Result<Part, String> {
        match (text.parse::<IpAddr>(), text.parse::<ipnet::Ipv6Net>()) {
            (Ok(address), _) => Ok(Part::Address(address)),
            (_, Ok(network)) if network.prefix_len() >= self.ipv6_prefix => {
                Ok(Part::Address(network.addr().into()))
            }
            (_, Ok(_)) => Err(format!("a network no wider than /{}", self.ipv6_prefix)),
            _ => Err("an IP address".to_owned()),
        }
    }

    /// The program chooses the type of a custom or manual key. So text may also be a number, an address, or a
    /// tuple with spaces between its values.
    fn of_unknown_type(&self, kind: &KeyKind, values: &[Part]) -> Readings {
        let tuple = |values: &[Part]| {
            let each = values.iter().map(|value| self.types_of(kind, value));
            let each: Vec<_> = each.collect::<Result<_, _>>()?;
            let most = if each.len() > MAX_UNTYPED_VALUES { 1 } else { usize::MAX };
            let extend =
                |all: Vec<_>, types: Vec<_>| product(&all, &types[..types.len().min(most)]);
            Ok::<_, String>(each.into_iter().fold(vec![Vec::new()], extend))
        };
        let Some(text) = self.text_of(values) else { return tuple(values) };
        let words = text_parts(key_label::values(text, MAX_UNTYPED_VALUES));
        let mut readings = match (tuple(values), words.len() > 1) {
            (Ok(whole), true) => [whole, tuple(&words).unwrap_or_default()].concat(),
            (Err(_), true) => tuple(&words)?,
            (whole, false) => whole?,
        };
        readings.extend((text == ALL).then(Vec::new));
        if self.is_written {
            // The program's own text may have spaces round it, or begin with `ip:`.
            let exact = self.of_text(kind, &values[0], None)?;
            let trimmed = vec![text_part(kind, text.into())];
            readings.extend(exact.into_iter().chain([trimmed]));
        }
        Ok(distinct(readings))
    }

    /// Each type that one value can have, as a reading of its own.
    fn types_of(&self, kind: &KeyKind, value: &Part) -> Readings {
        let (Part::Text(bytes) | Part::ShownText(bytes)) = value else {
            return Ok(vec![vec![value.clone()]]);
        };
        let Some(text) = self.text_of(std::slice::from_ref(value)) else {
            return Ok(vec![vec![text_part(kind, bytes.clone())]]);
        };
        let number = |digits: &str| digits.parse().map(Part::Number).map_err(|_| "a number");
        let parts = match text.split_once(':').filter(|_| self.is_written) {
            Some(("text", text)) => vec![text_part(kind, text.into())],
            Some(("number", digits)) => vec![number(digits)?],
            Some(("ip", text)) => vec![self.address(text)?],
            _ => {
                // "007" is text, and must not name the number 7.
                let is_usual =
                    |part: &Part| matches!(part, Part::Number(it) if it.to_string() == text);
                let typed = number(text).ok().filter(is_usual).or_else(|| self.address(text).ok());
                std::iter::once(text_part(kind, text.into())).chain(typed).collect()
            }
        };
        Ok(parts.into_iter().map(|part| vec![part]).collect())
    }

    /// Text is split at its spaces. If that gives too many values, the last key gets the rest of it.
    fn combined(&self, keys: &[Key], values: &[Part]) -> Readings {
        let keys: Vec<_> = keys.iter().filter(|key| !key.is_global()).collect();
        let Some(text) = self.text_of(values).filter(|_| keys.len() > 1) else {
            return self.in_turn(&keys, values);
        };
        let words = text_parts(key_label::values(text, MAX_VALUES));
        let pieces = text_parts(text.splitn(keys.len(), ' ').map(str::to_owned));
        if pieces.len() < keys.len() {
            return Err(format!("{} values with a space between them", keys.len()));
        }
        self.in_turn(&keys, &words).or_else(|_| self.in_turn(&keys, &pieces))
    }

    /// Every way to give each of the `keys` some of the `values`, since a custom key may take several.
    fn in_turn(&self, keys: &[&Key], values: &[Part]) -> Readings {
        match keys {
            [] => self.key(&Key::global(), values),
            _ if values.len() < keys.len() => Err(format!("{} values", keys.len())),
            [only] => self.key(only, values),
            [first, rest @ ..] => any_of((1..=values.len() - rest.len()).map(|count| {
                Ok(product(
                    &self.key(first, &values[..count])?,
                    &self.in_turn(rest, &values[count..])?,
                ))
            })),
        }
    }

    /// A program's value is an address or the first alternative, unless it is an `Alternative`. A person
    /// writes `header:b=VALUE`, which is needed only if several alternatives could have the value.
    fn alternative(&self, alternatives: &[Key], values: &[Part]) -> Readings {
        let numbered = |(number, key): (usize, &Key), values: &[Part]| {
            let tag = Vec::from_iter((number > 0).then_some(Part::Alternative(number)));
            Ok(product(&[tag], &self.key(key, values)?))
        };
        let Some(text) = self.text_of(values).filter(|_| self.is_written) else {
            let (wanted, values) = match values {
                [Part::Alternative(number), rest @ ..] => (*number, rest),
                _ => (0, values),
            };
            let is_address = matches!(values, [Part::Address(_)]);
            let mut keys: Vec<_> =
                Key::numbered(alternatives).filter(|it| it.0 == wanted).collect();
            // Text could be either, but an address is an address.
            if is_address && keys.iter().any(|(_, key)| matches!(key.0, KeyKind::Ip)) {
                keys.retain(|(_, key)| matches!(key.0, KeyKind::Ip));
            }
            return any_of(keys.into_iter().map(|key| numbered(key, values)));
        };
        let named = |key: &Key| text.strip_prefix(&format!("{key}="));
        let has_name = alternatives.iter().any(|key| named(key).is_some());
        let (mut fitting, mut expected) = (Vec::new(), Vec::new());
        for (number, key) in Key::numbered(alternatives) {
            let value = if has_name { named(key) } else { Some(text) };
            match value.map(|value| numbered((number, key), &[Part::Text(value.into())])) {
                Some(Ok(readings)) if matches!(key.0, KeyKind::Ip) => return Ok(readings),
                Some(Ok(readings)) => fitting.push((key, readings)),
                Some(Err(what)) => expected.push(what),
                None => {}
            }
        }
        match fitting.pop() {
            Some((_, readings)) if fitting.is_empty() => Ok(readings),
            Some((key, _)) => Err(format!("the alternative before the value, as in {key}=VALUE")),
            None => Err(expected.join(", or ")),
        }
    }
}

fn text_part(kind: &KeyKind, bytes: Vec<u8>) -> Part {
    if kind.is_shown() { Part::ShownText(bytes) } else { Part::Text(bytes) }
}

fn text_parts(texts: impl IntoIterator<Item = String>) -> Vec<Part> {
    texts.into_iter().map(|text| Part::Text(text.into())).collect()
}

/// Each of `firsts`, followed by each of `seconds`. It stops just past the most that a name may have.
fn product(firsts: &[Reading], seconds: &[Reading]) -> Vec<Reading> {
    let pairs =
        firsts.iter().flat_map(|first| seconds.iter().map(move |second| [&first[..], second]));
    pairs.map(|pair| pair.concat()).take(MAX_READINGS + 1).collect()
}

/// The readings of all attempts that fit, or else what the first one expected.
fn any_of(attempts: impl Iterator<Item = Readings>) -> Readings {
    let (fitting, failed): (Vec<_>, Vec<_>) = attempts.partition(Result::is_ok);
    if fitting.is_empty() {
        return failed.into_iter().next().unwrap_or(Err("an alternative that it has".to_owned()));
    }
    Ok(distinct(fitting.into_iter().flatten().flatten().collect()))
}

fn distinct(readings: Vec<Reading>) -> Vec<Reading> {
    let is_first = |(index, reading): &(usize, &Reading)| !readings[..*index].contains(reading);
    readings.iter().enumerate().filter(is_first).map(|(_, reading)| reading.clone()).collect()
}
