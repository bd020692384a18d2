//! Single values as logs and spreadsheets write them.

use std::time::Duration;

use crate::config::cost::whole_number;
use crate::config::units::parse_duration;
use crate::time::{Nanos, SECOND, nanos};

/// Whether `value` stands for no value. Caddy and Traefik write `REDACTED` for a credential, and
/// Kibana writes `(empty)`.
pub(super) fn is_blank(value: &[u8]) -> bool {
    matches!(value, b"" | b"-" | b"REDACTED" | b"(empty)")
}

pub(super) fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The first word, and what follows the spaces after it.
pub(super) fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = text.split_at(text.iter().position(|c| *c == b' ').unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

/// Whether `text` looks like a method. HTTP would also accept a mistyped `POST.`, which no route would match.
pub(super) fn is_method(text: &[u8]) -> bool {
    text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

/// The method and the path of `GET /items HTTP/1.1`.
pub(super) fn request_line(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (method, rest) = split_word(line.trim_ascii_start());
    let path = &rest[..memchr::memchr2(b' ', b'\t', rest).unwrap_or(rest.len())];
    // Envoy writes `- - -` for a TCP connection.
    if matches!(path, b"" | b"-") {
        return None;
    }
    method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-').then_some((method, path))
}

/// The host of an absolute URL.
pub(super) fn host_of(url: &[u8]) -> Option<&[u8]> {
    let rest = url.strip_prefix(b"https://").or_else(|| url.strip_prefix(b"http://"))?;
    let authority = rest.split(|byte| b"/?#".contains(byte)).next()?;
    authority.rsplit(|byte| *byte == b'@').next()
}

/// The last entry of a forwarded list, which is the one nearest to the server.
pub(super) fn last_entry(list: &[u8]) -> &[u8] {
    list.rsplit(|byte| *byte == b',').next().unwrap_or(list).trim_ascii()
}

/// Whether `text` is a host name such as `crawler.example.com`, and not a damaged address such as `192.0.2.1x`.
pub(super) fn is_host_name(text: &[u8]) -> bool {
    let last_label = text.rsplit(|byte| *byte == b'.').next().unwrap_or(text);
    text.len() <= 253
        && last_label.first().is_some_and(u8::is_ascii_alphabetic)
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(byte))
}

/// Whether `status` is what proxies write for a request whose client left before the answer.
pub(super) fn is_unanswered(status: &[u8]) -> bool {
    matches!(status, b"0" | b"000" | b"-1")
}

pub(super) fn status(text: &[u8]) -> Option<u16> {
    let status = whole_number(without_zero_fraction(text))?;
    (100..1000).contains(&status).then_some(status as u16)
}

/// A number of `unit`s, or a time with its own unit, such as `20ms`.
pub(super) fn duration(text: &str, unit: Option<Nanos>, has_decimal_commas: bool) -> Option<Nanos> {
    // Nobody writes fractions of a nanosecond, so any separator there is between thousands.
    if unit == Some(1)
        && let Some(digits) = ungrouped(text)
    {
        return digits.parse().ok();
    }
    // Without decimal commas, "1,500" is ambiguous: it could be 1500 or 1.5.
    if let Some((_, fraction)) = text.split_once(',')
        && fraction.bytes().take_while(u8::is_ascii_digit).count() == 3
        && !has_decimal_commas
    {
        return None;
    }
    let text = text.replace(',', ".");
    let Ok(number) = text.parse::<f64>() else { return parse_duration(&text) };
    let seconds = number / (SECOND / unit?) as f64;
    Duration::try_from_secs_f64(seconds).ok().map(nanos)
}

/// The digits of a number with a separator between its thousands, such as `1,500` or `1 500`.
pub(super) fn ungrouped(text: &str) -> Option<String> {
    let separator = text.chars().find(|c| !c.is_ascii_digit())?;
    if !",. '’\u{a0}\u{202f}".contains(separator) {
        return None;
    }
    let (first, rest) = text.split_once(separator)?;
    let is_group = |group: &str| group.len() == 3 && group.bytes().all(|c| c.is_ascii_digit());
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.split(separator).all(is_group);
    is_grouped.then(|| text.replace(separator, ""))
}

/// Strips a zero fraction, because spreadsheets and data frames write a status or a cost as `3.0` or `3,00`.
pub(super) fn without_zero_fraction(value: &[u8]) -> &[u8] {
    for fraction in [".0", ".00", ",0", ",00"] {
        if let Some(whole) = value.strip_suffix(fraction.as_bytes())
            && !whole.is_empty()
            && whole.iter().all(u8::is_ascii_digit)
        {
            return whole;
        }
    }
    value
}
