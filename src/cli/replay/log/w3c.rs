//! W3C extended logs, which name their fields in a `#Fields:` line.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::mapping::Mapping;
use super::problem::Problem;
use super::record::{Record, Sink};
use super::schema::{Schema, Syntax};
use super::values::words;
use crate::cli::replay::traffic::Traffic;

pub(super) const FIELDS: &[u8] = b"#Fields:";
const MAX_FIELDS: usize = 4096;

pub(super) struct W3cLog {
    pub names: Vec<String>,
    schema: Schema,
    /// The indices of the fields that hold a header or a forwarded list.
    headers: Vec<usize>,
}

impl W3cLog {
    /// `names` is what follows [`FIELDS`].
    pub(super) fn new(
        names: &[u8],
        mappings: &[Mapping],
        traffic: &Traffic,
    ) -> Result<Self, Problem> {
        let names: Vec<String> =
            words(names).map(|name| String::from_utf8_lossy(name).into_owned()).collect();
        if names.len() > MAX_FIELDS {
            return Err(Problem::Stop("names over 4,096 fields".to_owned()));
        }
        let schema = Schema::new(Syntax::W3c, &names, mappings, traffic);
        let columns = schema.columns.iter().flat_map(|column| &column.fields);
        let fields = columns.chain(&schema.forwarded).chain(&schema.address);
        let mut headers: Vec<_> = fields.map(|field| field.index).collect();
        headers.sort_unstable();
        headers.dedup();
        Ok(Self { names, schema, headers })
    }

    pub(super) fn read(&self, line: &[u8], sink: &mut Sink<'_>) -> Result<(), Problem> {
        let has_tabs = line.contains(&b'\t');
        let mut fields = split(line, has_tabs, true);
        // IIS quotes nothing, so a quote in its log is a client's and may be unpaired. Split again,
        // ignoring quotes.
        if fields.len() != self.names.len() {
            fields = split(line, has_tabs, false);
        }
        let mut values: Vec<_> =
            fields.iter().map(|field| unquoted(field).unwrap_or(field)).collect();
        if values.len() != self.names.len() {
            let (found, named) = (values.len(), self.names.len());
            return Err(format!("has {found} fields where #Fields names {named}").into());
        }
        let decoded: Vec<_> =
            self.headers.iter().map(|index| decode(fields[*index], has_tabs)).collect();
        for (index, value) in self.headers.iter().zip(&decoded) {
            values[*index] = value;
        }
        Record { schema: &self.schema, values: &values }.push(sink)
    }
}

fn split(line: &[u8], has_tabs: bool, has_quotes: bool) -> Vec<&[u8]> {
    let mut is_in_quotes = false;
    let is_separator = |byte: &u8| {
        is_in_quotes ^= has_quotes && *byte == b'"';
        !is_in_quotes && if has_tabs { *byte == b'\t' } else { byte.is_ascii_whitespace() }
    };
    line.split(is_separator).filter(|field| has_tabs || !field.is_empty()).collect()
}

fn unquoted(field: &[u8]) -> Option<&[u8]> {
    field.strip_prefix(b"\"")?.strip_suffix(b"\"")
}

/// CloudFront separates fields with tabs and writes a space as `%20`. IIS separates them with
/// spaces and writes a space as `+`. A value in quotes keeps its spaces, and doubles its quotes.
fn decode(value: &[u8], has_tabs: bool) -> Cow<'_, [u8]> {
    if let Some(text) = unquoted(value) {
        String::from_utf8_lossy(text).replace("\"\"", "\"").into_bytes().into()
    } else if has_tabs {
        percent_decode(value).into()
    } else {
        value.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect()
    }
}
