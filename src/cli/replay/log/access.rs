//! Text logs: by the pattern of `--format`, or else the combined format and its relatives.

use super::formats::{self, Format};
use super::mapping::Mapping;
use super::pattern::Pattern;
use super::problem::Problem;
use super::record::{Record, Sink, Values};
use super::schema::{Schema, Syntax};
use super::values::{self, is_host_name, last_entry};
use crate::cli::replay::traffic::Traffic;
use crate::http::forwarded::parse_address;

/// What [`split_clients`] returns.
const CLIENT_NAMES: [&str; 3] = ["vhost", "remote_addr", "second_address"];
/// A line of the combined format is a request once it has `$clients`, the time and the request.
const MIN_VALUES: usize = 3;

pub(super) struct AccessLog {
    pattern: Pattern,
    /// `None` for a pattern from `--format`, which a line must fit to its end.
    extensions: Option<Vec<Pattern>>,
    pub names: Vec<String>,
    pub schema: Schema,
}

impl AccessLog {
    pub(super) fn new(
        format: Option<&Format>,
        mappings: &[Mapping],
        traffic: &Traffic,
    ) -> Result<Self, String> {
        let (pattern, extensions) = match format {
            Some(Format(pattern)) => (pattern.clone(), None),
            None => {
                let extensions: Result<Vec<_>, _> =
                    formats::EXTENSIONS.into_iter().map(Pattern::new).collect();
                (Pattern::new(formats::COMBINED)?, Some(extensions?))
            }
        };
        let mut names: Vec<String> = pattern.names().collect();
        if let Some(extensions) = &extensions {
            names.extend(CLIENT_NAMES.map(str::to_owned));
            names.extend(extensions.iter().flat_map(Pattern::names));
        }
        let schema = Schema::new(Syntax::Pattern, &names, mappings, traffic);
        Ok(Self { pattern, extensions, names, schema })
    }

    pub(super) fn read(&mut self, line: &[u8], sink: &mut Sink<'_>) -> Result<(), Problem> {
        let mut values = Values::new();
        let rest = self.pattern.read(line, &mut values);
        let Some(extensions) = &self.extensions else {
            if rest.is_none() {
                return Err(match values.len().checked_sub(1) {
                    Some(last) => format!("stops fitting --format after ${}", self.names[last]),
                    None => "does not begin as --format does".to_owned(),
                }
                .into());
            }
            return Record { schema: &self.schema, values: &values }.push(sink);
        };

        if values.len() < MIN_VALUES {
            return Err("has no [time]".into());
        }
        values.resize(self.pattern.len(), &[]);
        values.extend(split_clients(values[0]));
        if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
            read_extension(extensions, rest, &mut values);
        }
        // nginx logs when a response ended, and Traefik, the last extension, when a request began.
        let is_traefik = values.len() == self.names.len();
        self.schema.is_logged_at_end = !is_traefik;
        Record { schema: &self.schema, values: &values }.push(sink)
    }
}

/// Adds the values of the first extension that fits, after blanks for those before it.
fn read_extension<'a>(extensions: &[Pattern], text: &'a [u8], values: &mut Values<'a>) {
    let combined = values.len();
    for extension in extensions {
        let start = values.len();
        // Each begins with an address or a number. Other values there belong to someone's own format.
        if extension.read(text, values).is_some() && is_expected(values[start], start == combined) {
            return;
        }
        values.truncate(start);
        values.resize(start + extension.len(), &[]);
    }
    values.truncate(combined);
}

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
