//! Strips the *wrapper*: the prefix that syslog, Compose, Kubernetes or Grafana puts before a server's line.

use super::values::split_word;

/// A line without its prefixes.
pub(super) struct Unwrapped<'a> {
    pub text: &'a [u8],
    /// Whether more of the line follows. A container runtime splits a long line, and marks all pieces but the last.
    pub is_partial: bool,
    pub is_stderr: bool,
}

pub(super) fn unwrap(line: &[u8]) -> Unwrapped<'_> {
    let mut unwrapped = Unwrapped { text: line, is_partial: false, is_stderr: false };
    // Most lines begin with an IPv4 address or a brace, and no prefix does.
    if line.starts_with(b"{") || line.iter().take(4).any(|byte| *byte == b'.') && !has_bar(line) {
        return unwrapped;
    }
    let text = after_grafana_times(line).unwrap_or(line);
    let text = after_container_name(text).unwrap_or(text);
    let text = after_priority(text).unwrap_or(text);
    unwrapped.text = after_syslog(text).unwrap_or(text);

    // `--timestamps` adds a time. The container runtime's own files add a time, a stream, and `F`
    // (full) or `P` (partial).
    let (first, rest) = split_word(unwrapped.text);
    if is_timestamp(first) {
        unwrapped.text = rest;
        let (stream, rest) = split_word(rest);
        if matches!(stream, b"stdout" | b"stderr")
            && let [mark @ (b'F' | b'P'), b' ', text @ ..] = rest
        {
            return Unwrapped { text, is_partial: *mark == b'P', is_stderr: stream == b"stderr" };
        }
    }
    unwrapped
}

/// Whether `line` may begin with a container's name and a bar, such as `app.1  | `.
fn has_bar(line: &[u8]) -> bool {
    !line[0].is_ascii_digit() && split_word(line).1.starts_with(b"|")
}

/// Grafana's text download has Unix milliseconds and an RFC 3339 time, each before a tab. Older
/// versions have one local time.
fn after_grafana_times(line: &[u8]) -> Option<&[u8]> {
    let mut columns = line.splitn(3, |byte| *byte == b'\t');
    let (first, second) = (columns.next()?, columns.next()?);
    match first {
        [_, _, _, _, b'-', _, _, b'-', _, _, b' ', time @ ..] if time.len() <= 12 => {
            Some(&line[first.len() + 1..])
        }
        _ if first.iter().all(u8::is_ascii_digit) && is_timestamp(second) => columns.next(),
        _ => None,
    }
}

/// Compose writes `web-1  | `, perhaps in colour, and `kubectl logs --prefix` writes `[pod/web/nginx] `.
fn after_container_name(line: &[u8]) -> Option<&[u8]> {
    let (name, rest) = split_word(line);
    if name.starts_with(b"[pod/") {
        return Some(rest);
    }
    let rest = rest.strip_prefix(b"|")?.trim_ascii_start();
    Some(rest.strip_prefix(b"\x1b[0m").unwrap_or(rest).trim_ascii_start())
}

/// Strips a syslog header: `Mar  4 10:00:00 web1 nginx[7]: `, the same with an RFC 3339 time, only
/// `nginx[7]: `, or the header of RFC 5424.
fn after_syslog(line: &[u8]) -> Option<&[u8]> {
    let (first, mut rest) = split_word(line);
    if first.ends_with(b"]:") {
        return Some(rest);
    }
    if first == b"1" && is_timestamp(split_word(rest).0) {
        // Skip the time, the host, the app, its process and the message's type.
        for _ in 0..5 {
            rest = split_word(rest).1;
        }
        return after_structured_data(rest);
    }
    if !is_timestamp(first) {
        let (day, after_day) = split_word(rest);
        let (time, after_time) = split_word(after_day);
        if first.len() != 3 || day.len() > 2 || time.get(2) != Some(&b':') {
            return None;
        }
        rest = after_time;
    }
    // The tag ends in a colon, and the host before it is optional.
    for _ in 0..2 {
        let (word, after) = split_word(rest);
        if word.ends_with(b":") && !word.ends_with(b"::") {
            return Some(after);
        }
        rest = after;
    }
    None
}

/// Strips a syslog priority, such as `<190>`.
fn after_priority(line: &[u8]) -> Option<&[u8]> {
    let inside = line.strip_prefix(b"<")?;
    let digits = inside.iter().take_while(|byte| byte.is_ascii_digit()).count();
    inside[digits..].strip_prefix(b">")
}

fn after_structured_data(text: &[u8]) -> Option<&[u8]> {
    if let Some(message) = text.strip_prefix(b"- ") {
        return Some(message.trim_ascii_start());
    }
    let end = text.windows(3).position(|three| three[0] != b'\\' && &three[1..] == b"] ")?;
    Some(&text[end + 3..])
}

fn is_timestamp(word: &[u8]) -> bool {
    word.len() >= 19 && (word[4], word[7], word[10], word[13]) == (b'-', b'-', b'T', b':')
}
