//! Text logs: by the pattern of `--format`, or else the combined format and its relatives.

use super::formats::{self, Format};
use super::mapping::Mapping;
use super::names::normalized;
use super::pattern::Pattern;
use super::problem::Problem;
use super::record::{Record, Sink, Values};
use super::schema::{Schema, Syntax};
use super::values::{self, is_host_name, last_entry};
use crate::cli::replay::traffic::Traffic;
use crate::http::forwarded::parse_address;

/// The field names for the three values that [`split_clients`] returns.
const CLIENT_NAMES: [&str; 3] = ["vhost", "remote_addr", "second_address"];
/// The number of quote characters around a referrer, a user agent and a forwarded list.
const QUOTES_WITH_FORWARDED_LIST: u32 = 6;

pub(super) struct AccessLog {
    pattern: Pattern,
    /// `None` for a pattern from `--format`, which is the whole of a line.
    tail: Option<Tail>,
    pub names: Vec<String>,
    pub schema: Schema,
}

/// What may follow the request in the built-in formats.
struct Tail {
    combined: Pattern,
    combined_with_gap: Pattern,
    extensions: Vec<Pattern>,
    /// Whether the policy reads anything in the tail, apart from a forwarded list.
    is_wanted: bool,
}

impl AccessLog {
    pub(super) fn new(
        format: Option<&Format>,
        mappings: &[Mapping],
        traffic: &Traffic,
    ) -> Result<Self, String> {
        let (pattern, tail) = match format {
            Some(format) => (format.pattern.clone(), None),
            None => (Pattern::new(formats::COMMON)?, Some(Tail::new(mappings, traffic)?)),
        };
        let mut names: Vec<String> = pattern.names().collect();
        if let Some(tail) = &tail {
            names.extend(CLIENT_NAMES.map(str::to_owned));
            names.extend(tail.combined.names());
            names.extend(tail.extensions.iter().flat_map(Pattern::names));
        }
        let schema = Schema::new(Syntax::Pattern, &names, mappings, traffic);
        Ok(Self { pattern, tail, names, schema })
    }

    pub(super) fn read(&mut self, line: &[u8], sink: &mut Sink<'_>) -> Result<(), Problem> {
        let mut values = Values::new();
        let Some(rest) = self.pattern.read(line, &mut values) else {
            return Err(Problem::Skip(match values.len().checked_sub(1) {
                _ if self.tail.is_some() => "has no [time]".to_owned(),
                Some(last) => format!("stops fitting --format after ${}", self.names[last]),
                None => "does not begin as --format does".to_owned(),
            }));
        };
        if let Some(tail) = &self.tail {
            let clients = split_clients(values[0]);
            values.extend_from_slice(&clients);
            tail.read(rest, &mut values);
            // nginx logs when a response ended, and Traefik, the last extension, when a request began.
            let is_traefik = values.len() == self.names.len();
            self.schema.is_logged_at_end = !is_traefik;
        }
        Record { schema: &self.schema, values: &values }.push(sink)
    }
}

impl Tail {
    fn new(mappings: &[Mapping], traffic: &Traffic) -> Result<Self, String> {
        let is_header_wanted = |(_, column): (u16, &str)| {
            matches!(normalized(column).trim_start_matches("http"), "referer" | "useragent")
        };
        Ok(Self {
            combined: Pattern::new(formats::COMBINED)?,
            combined_with_gap: Pattern::new(formats::COMBINED_WITH_GAP)?,
            extensions: formats::EXTENSIONS
                .into_iter()
                .map(Pattern::new)
                .collect::<Result<_, _>>()?,
            is_wanted: traffic.wanted.status
                || traffic.wanted.duration
                || traffic.policy_columns().any(is_header_wanted)
                || !mappings.is_empty(),
        })
    }

    /// Adds the values of the combined format, and those of the first extension that fits, after
    /// blanks for the extensions before it.
    fn read<'a>(&self, text: &'a [u8], values: &mut Values<'a>) {
        // Counting quotes is several times faster than splitting the text.
        let quotes: u32 = text.iter().map(|byte| u32::from(*byte == b'"')).sum();
        if !self.is_wanted && quotes < QUOTES_WITH_FORWARDED_LIST {
            return;
        }
        let user_agent = values.len() + self.combined.len() - 1;
        let rest = self.combined.read(text, values);
        if values.len() == user_agent {
            let mut with_gap = Values::new();
            values.extend(self.combined_with_gap.read(text, &mut with_gap).and(with_gap.pop()));
        }
        let Some(rest @ [_, ..]) = rest else { return };
        let first = values.len();
        for extension in &self.extensions {
            let start = values.len();
            if extension.read(rest, values).is_some() && is_expected(values[start], start == first)
            {
                return;
            }
            values.truncate(start);
            values.resize(start + extension.len(), &[]);
        }
        values.truncate(first);
    }
}

/// An extension begins with an address or a number. Any other value belongs to someone's own format.
fn is_expected(value: &[u8], is_forwarded_list: bool) -> bool {
    if is_forwarded_list { has_address(value) } else { value.iter().all(u8::is_ascii_digit) }
}

fn has_address(list: &[u8]) -> bool {
    parse_address(last_entry(list)).is_some()
}

/// Splits what comes before the time into [`CLIENT_NAMES`].
fn split_clients(text: &[u8]) -> [&[u8]; 3] {
    let (first, rest) = split_list(text);
    let (second, rest) = split_list(rest);
    if values::is_blank(second) {
        return [&[], first, &[]];
    }
    // `vhost_combined` writes the server with its port, and so tells it from a client's address.
    let is_bare_address = str::from_utf8(last_entry(first))
        .is_ok_and(|text| text.parse::<std::net::IpAddr>().is_ok());
    if is_bare_address {
        return [&[], first, second];
    }
    let has_identity_and_user = values::words(rest).nth(1).is_some();
    let is_named_client = is_host_name(second) && second.contains(&b'.') && has_identity_and_user;
    if has_address(second) || is_named_client { [first, second, &[]] } else { [&[], first, &[]] }
}

/// The first word or comma-separated list, and what follows it.
fn split_list(text: &[u8]) -> (&[u8], &[u8]) {
    let is_end = |pair: &[u8]| pair[0] != b',' && pair[1].is_ascii_whitespace();
    let end = text.windows(2).position(is_end).map_or(text.len(), |at| at + 1);
    (&text[..end], text[end..].trim_ascii_start())
}
