//! CSV with a header that names a time, separated by commas, semicolons or tabs.

use std::io;

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::lines::Lines;
use super::mapping::Mapping;
use super::names::{self, normalized};
use super::problem::Problem;
use super::record::{Record, Sink, Values};
use super::schema::{Schema, Syntax};
use super::stream::Stream;
use crate::cli::replay::traffic::Traffic;

const MAX_COLUMNS: usize = 4096;
/// How many lines a quoted field may span.
const MAX_JOINED: usize = 16;

/// Finds the header among a file's first lines.
pub(super) struct HeaderSearch {
    splitters: Vec<Splitter>,
    /// The normalized names of a time column. A line is a header only if it has one of them.
    time_names: Vec<String>,
}

impl HeaderSearch {
    pub(super) fn new(mappings: &[Mapping]) -> Self {
        let time_names = match mappings.iter().rfind(|mapping| mapping.role == "time") {
            Some(mapping) => vec![normalized(&mapping.field)],
            None => names::START.iter().chain(names::TIME).map(|name| normalized(name)).collect(),
        };
        Self { splitters: [b',', b';', b'\t'].map(Splitter::new).into(), time_names }
    }

    /// `None` if the line is no header.
    pub(super) fn read(
        &mut self,
        line: &[u8],
        mappings: &[Mapping],
        traffic: &Traffic,
    ) -> Result<Option<CsvLog>, Problem> {
        for splitter in &mut self.splitters {
            if !splitter.split(line) {
                continue;
            }
            let names: Vec<String> =
                splitter.fields().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
            if !names.iter().any(|name| self.time_names.contains(&normalized(name))) {
                continue;
            }
            for own in ["time", "ip", "method", "path", "status", "duration"] {
                if names.iter().filter(|name| name.eq_ignore_ascii_case(own)).count() > 1 {
                    return Err(Problem::Stop(format!("has the column `{own}` twice")));
                }
            }
            let delimiter = splitter.delimiter;
            let schema = Schema::new(Syntax::Csv { delimiter }, &names, mappings, traffic);
            return Ok(Some(CsvLog {
                splitter: Splitter::new(delimiter),
                names,
                schema,
                is_export: false,
            }));
        }
        Ok(None)
    }
}

pub(super) struct CsvLog {
    splitter: Splitter,
    pub names: Vec<String>,
    pub schema: Schema,
    /// Whether a row has turned out to hold a server's whole log line, as in an export from Grafana or Kibana.
    is_export: bool,
}

impl CsvLog {
    /// Splits a row, joining the following lines while a quote is open. If none of them closes it,
    /// they stay lines of their own, and this returns false.
    pub(super) fn split(&mut self, line: &mut Vec<u8>, lines: &mut Lines) -> io::Result<bool> {
        for joined in 0..MAX_JOINED {
            if self.splitter.split(line) {
                lines.consume(joined);
                return Ok(true);
            }
            let Some(next) = lines.peek(joined)? else { break };
            line.push(b'\n');
            line.extend_from_slice(next);
        }
        Ok(false)
    }

    /// Whether the row that was split last repeats the header, as where files were joined.
    pub(super) fn is_header_again(&self) -> bool {
        let names = self.names.iter().map(String::as_bytes);
        self.splitter.count == self.names.len()
            && self
                .splitter
                .fields()
                .zip(names)
                .all(|(field, name)| field.eq_ignore_ascii_case(name))
    }

    /// Whether the row that was split last has the time column's name in place of a time.
    pub(super) fn is_another_header(&self) -> bool {
        let Some(time) = self.schema.time.first() else { return false };
        let field = self.splitter.fields().nth(time.index);
        field.is_some_and(|field| field.eq_ignore_ascii_case(time.name.as_bytes()))
    }

    /// Reads the row that was split last.
    pub(super) fn read(
        &mut self,
        stream: &mut Stream<'_>,
        sink: &mut Sink<'_>,
    ) -> Result<(), Problem> {
        let values = self.splitter.values(self.names.len())?;
        let record = Record { schema: &self.schema, values: &values };
        // An export from Grafana or Kibana may have only a time and the server's whole line.
        if record.may_be_wrapper()
            && let Some(line) = record.message()
        {
            let result = stream.read(line, sink);
            self.is_export |= result.is_ok();
            if self.is_export {
                return result;
            }
        }
        record.push(sink)
    }
}

struct Splitter {
    reader: csv_core::Reader,
    delimiter: u8,
    /// The last row's fields, one after the other, and where each ends.
    text: Vec<u8>,
    ends: Vec<usize>,
    count: usize,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter).build();
        Self { reader, delimiter, text: Vec::new(), ends: vec![0; MAX_COLUMNS], count: 0 }
    }

    /// Returns whether the line is a whole row.
    fn split(&mut self, line: &[u8]) -> bool {
        self.text.resize(self.text.len().max(line.len() + 1), 0);
        self.reader.reset();
        let (_, _, written, ended) = self.reader.read_record(line, &mut self.text, &mut self.ends);
        let (result, _, _, last) =
            self.reader.read_record(b"\n", &mut self.text[written..], &mut self.ends[ended..]);
        self.count = ended + last;
        result == ReadRecordResult::Record
    }

    fn values(&self, columns: usize) -> Result<Values<'_>, Problem> {
        let values: Values<'_> = self.fields().collect();
        if values.iter().skip(columns).any(|extra| !extra.is_empty()) {
            return Err(Problem::Skip(format!(
                "has {} fields where the header has {columns}: put quotes round a value with a \
                 separator in it",
                values.len()
            )));
        }
        Ok(values)
    }

    fn fields(&self) -> impl Iterator<Item = &[u8]> {
        let ends = &self.ends[..self.count];
        [0].iter().chain(ends).zip(ends).map(|(start, end)| {
            let field = &self.text[*start..*end];
            match field.trim_ascii() {
                // A CSV reader takes a quote after a space as plain text, but whoever typed it
                // meant to quote the field.
                [b'"', inside @ .., b'"'] if field.starts_with(b" ") => inside.trim_ascii(),
                trimmed => trimmed,
            }
        })
    }
}
