//! Finding the keys that a name stands for under a rule. The name is a program's value, or text that a person wrote.
//!
//! The rule's key tells most types. Where the program chooses the type, "42" is read both as text and as a number,
//! since a wrong guess would ban nobody, in silence.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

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

struct Reader<'a> {
    rule: &'a CheckedRule,
    /// Whether a person wrote the text, so that it is trimmed and may have a prefix such as `number:`. A
    /// program's text may come from a client, who must not be able to name another.
    is_written: bool,
}

impl CheckedRule {
    /// See [`Limiter::parse_key`](crate::Limiter::parse_key).
    pub(crate) fn parse_key(&self, text: &str) -> Result<ParsedKey, Error> {
        // A log line has the key in quotes, after its name.
        let logged = text.trim().strip_prefix("key=\"").and_then(|rest| rest.strip_suffix('"'));
        let digest = Some(text.trim().trim_matches('"'))
            .filter(|it| !it.contains('"') && self.is_opaque(it));
        let text = logged.or(digest).unwrap_or(text);
        let (is_opaque, value) = (self.is_opaque(text.trim()), vec![Part::Text(text.into())]);
        let readings = if is_opaque { vec![value] } else { self.read(&value, true)? };
        Ok(ParsedKey { readings, text: text.to_owned(), is_opaque })
    }

    /// The keys that a program's `values` stand for.
    pub(crate) fn readings_of(&self, values: &[Part]) -> Result<Vec<Reading>, Error> {
        self.read(values, false)
    }

    /// Whether a program's `text` would name another client if a person had written it. It is then taken as it is.
    pub(crate) fn is_in_doubt(&self, text: &str) -> bool {
        let (reader, may_be_address) =
            (Reader { rule: self, is_written: true }, falls_back_to_address(&self.key));
        let is_special = |word| word == MISSING || (may_be_address && reader.address(word).is_ok());
        self.is_opaque(text)
            || text.split(' ').any(is_special)
            || (text == ALL && !self.key.is_global())
    }

    /// Whether the policy lets off every address of the client in the `reading`, whatever its bans.
    pub(crate) fn exempts(&self, reading: &Reading) -> bool {
        let is_exempt = |part: &Part| {
            let Part::Address(address) = part else { return false };
            let client = self.prefixes.network_of(address.to_canonical());
            self.exempt_ips.iter().any(|exempt| exempt.contains(&client))
        };
        self.key.has_address() && reading.iter().any(is_exempt)
    }

    /// See [`ParsedKey::is_opaque`].
    pub(crate) fn is_opaque(&self, text: &str) -> bool {
        let leaves = self.key.leaves();
        let has_text = !leaves.iter().all(|leaf| matches!(leaf, KeyKind::Ip | KeyKind::Global));
        let shows_text = self.show_key || leaves.iter().any(|leaf| leaf.is_shown());
        has_text && key_label::is_opaque(text, shows_text)
    }

    fn read(&self, values: &[Part], is_written: bool) -> Result<Vec<Reading>, Error> {
        let reader = Reader { rule: self, is_written };
        let can_be_missing = is_written && !self.key.is_manual() && !self.key.is_global();
        let missing = (can_be_missing && reader.text_of(values) == Some(MISSING))
            .then(|| vec![vec![Part::Missing]]);
        let readings = match (reader.key(&self.key, values), missing) {
            // A client's text must not make a ban fail, so the readings with the values as they are come first.
            (Ok(mut readings), _) if !is_written => {
                readings.sort_by_key(|reading| reading.len() != values.len());
                readings.truncate(MAX_READINGS);
                Ok(readings)
            }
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

impl Reader<'_> {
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
            (KeyKind::Ip, _) => {
                let text = text.unwrap_or_default();
                // A log often has the port too, or the address in a list.
                let text = text.trim_matches(['"', ',']);
                let text =
                    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
                let peer = text.parse::<SocketAddr>().map(|peer| Part::Address(peer.ip()));
                Ok(vec![vec![peer.or_else(|_| self.address(text))?]])
            }
            (KeyKind::Route | KeyKind::Param(_), _) if self.is_written && text == Some(MISSING) => {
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
        let spellings = match (kind, text) {
            (KeyKind::Route, _) => vec![self.route(trimmed)?],
            (KeyKind::Host, Some(text)) if self.is_written && text.contains(['/', '*']) => {
                return Err("one host's name, such as api.example.com".to_owned());
            }
            (KeyKind::Host, _) => vec![bare_host(&trimmed).to_vec()],
            // Whoever sends a token after a second scheme has that token anyway.
            (_, Some(text)) if self.is_written || matches!(kind, KeyKind::Bearer) => {
                vec![unwrapped(kind, text).into(), trimmed, exact]
            }
            _ => vec![exact],
        };
        Ok(distinct(spellings.into_iter().map(|bytes| vec![text_part(kind, bytes)]).collect()))
    }

    /// A rule that lists routes counts by their patterns.
    fn route(&self, text: Vec<u8>) -> Result<Vec<u8>, String> {
        let patterns: Vec<_> = self.rule.routes.iter().map(|route| &*route.pattern).collect();
        match text.first() {
            Some(b'/' | b'*')
                if patterns.is_empty() || patterns.iter().any(|it| it.as_bytes() == text) =>
            {
                Ok(text)
            }
            _ if patterns.is_empty() => {
                Err("a pattern with no method, such as /users/{id}".to_owned())
            }
            _ => Err(format!(
                "a pattern with no method, of those that the rule has: {}",
                patterns.join(", ")
            )),
        }
    }

    /// An address, or a network that is counted as one client.
    fn address(&self, text: &str) -> Result<Part, String> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Part::Address(address));
        }
        let network = text.parse::<IpNet>().map_err(|_| "an IP address")?;
        match self.rule.prefixes.network_of(network.addr()) {
            client if client.contains(&network) => Ok(Part::Address(network.addr())),
            IpNet::V4(client) if client.prefix_len() == 32 => Err("an IP address".to_owned()),
            client => Err(format!("a network no wider than /{}", client.prefix_len())),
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
        if self.is_written {
            readings.extend((text == ALL).then(Vec::new));
            // The program's own text may have spaces round it, or begin with `ip:`.
            readings.extend(self.of_text(kind, &values[0], Some(text))?);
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
        // A key's numbers have 128 bits, so a `u128` and an `i128` with the same bits are one key.
        let number = |digits: &str| {
            let number = digits.parse().or_else(|_| digits.parse().map(u128::cast_signed));
            number.map(Part::Number).map_err(|_| "a number")
        };
        let parts = match text.split_once(':').filter(|_| self.is_written) {
            Some(("text", text)) => vec![text_part(kind, text.into())],
            Some(("number", digits)) => vec![number(digits)?],
            Some(("ip", text)) => vec![self.address(text)?],
            _ => {
                // "007" is text, and must not name the number 7.
                let is_usual =
                    |_: &Part| text == "0" || !text.trim_start_matches('-').starts_with(['0', '+']);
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
            // Text is never an address here, or a client could choose a token that names another.
            let is_ip = |key: &Key| matches!(key.0, KeyKind::Ip);
            let is_address = matches!(values, [Part::Address(_)]) && alternatives.iter().any(is_ip);
            let keys = Key::numbered(alternatives)
                .filter(|(number, key)| *number == wanted && is_ip(key) == is_address);
            return any_of(keys.map(|key| numbered(key, values)));
        };
        let named = |key: &Key| text.strip_prefix(&format!("{key}="));
        let has_name = alternatives.iter().any(|key| named(key).is_some());
        let (mut fitting, mut expected) = (Vec::new(), Vec::new());
        for (number, key) in Key::numbered(alternatives) {
            let value = if has_name { named(key) } else { Some(text) };
            match value.map(|value| numbered((number, key), &[Part::Text(value.into())])) {
                Some(Ok(readings)) if matches!(key.0, KeyKind::Ip) => return Ok(readings),
                Some(Ok(readings)) => fitting.push((key, readings)),
                // A mistyped address must not pass for a token.
                Some(Err(what)) if matches!(key.0, KeyKind::Ip) && resembles_address(text) => {
                    return Err(what);
                }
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

fn falls_back_to_address(key: &Key) -> bool {
    match &key.0 {
        KeyKind::First(keys) => keys.iter().any(|key| matches!(key.0, KeyKind::Ip)),
        KeyKind::All(keys) => keys.iter().any(falls_back_to_address),
        _ => false,
    }
}

fn resembles_address(text: &str) -> bool {
    let is_dotted = text.matches('.').count() == 3
        && text.chars().all(|c| c.is_ascii_digit() || "./:".contains(c));
    is_dotted || text.parse::<IpNet>().is_ok()
}

/// A value without what people paste round it: quotes, the key's own name, and the scheme before a token.
fn unwrapped<'a>(kind: &KeyKind, text: &'a str) -> &'a str {
    let without = |text: &'a str, start: &str| match text.split_at_checked(start.len()) {
        Some((head, rest)) if head.eq_ignore_ascii_case(start) => rest.trim_start(),
        _ => text,
    };
    let key = Key(kind.clone()).to_string();
    let name = key.split_once(':').map_or("authorization", |(_, name)| name);
    let mut starts = vec![format!("{key}="), format!("{name}="), format!("{name}:")];
    starts.extend(matches!(kind, KeyKind::Bearer).then(|| "bearer ".to_owned()));
    let value = starts.iter().fold(text, |text, start| without(text, start));
    value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value)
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
