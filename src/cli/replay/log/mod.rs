//! Reads logs into [`Traffic`].
//!
//! A line is split into values in one of two ways: by the names in the log itself ([`csv`], [`json`]
//! and [`w3c`]), or by a [`pattern`]. The [`schema`] looks up the fields' [`names`] to see which
//! holds what, and a [`record`] makes the request. Supporting a product takes only data: its field
//! names, or an entry in [`formats`].

mod access;
mod csv;
mod formats;
mod json;
mod lines;
mod mapping;
mod names;
mod pattern;
mod problem;
mod record;
mod schema;
mod stream;
mod values;
mod w3c;
mod wrapper;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use self::csv::{CsvLog, HeaderSearch};
pub(super) use self::formats::Format;
use self::lines::{Lines, MAX_LINE};
pub(super) use self::mapping::Mapping;
use self::names::normalized;
use self::problem::Problem;
use self::record::Sink;
use self::stream::Stream;
use self::w3c::W3cLog;
use super::traffic::Traffic;
use crate::cli::output::Failure;

/// Reads each log in turn. `-` is standard input.
pub(super) fn read_all(
    paths: &[PathBuf],
    format: Option<&Format>,
    mappings: &[Mapping],
    traffic: &mut Traffic,
) -> Result<(), Failure> {
    let mut names = HashSet::new();
    for path in paths {
        let log = traffic.logs;
        traffic.logs = log.checked_add(1).ok_or("too many logs: at most 65,535 are read")?;
        let mut reader = Reader::new(log, path, format, mappings, traffic)?;
        let result = reader.read_file(path);
        result.map_err(|cause| format!("{}: cannot be read: {cause}", reader.name))?;
        reader.finish()?;
        names.extend(reader.field_names().map(|name| normalized(name)));
    }
    match mappings.iter().find(|mapping| !names.contains(&normalized(&mapping.field))) {
        Some(Mapping { field, .. }) => Err(format!(
            "--field names `{field}`, but no log has such a field. Write a nested field with dots, \
             as in request.client_ip, and give a text log's variables with --format"
        )
        .into()),
        None => Ok(()),
    }
}

/// The CSV or W3C header that was seen last, which applies to the lines after it.
enum Table {
    None,
    Csv(Box<CsvLog>),
    W3c(Box<W3cLog>),
}

/// Reads one log.
struct Reader<'a> {
    name: String,
    format: Option<&'a Format>,
    mappings: &'a [Mapping],
    sink: Sink<'a>,
    stream: Stream<'a>,
    header_search: HeaderSearch,
    table: Table,
    /// The log's first line, masked so that an error message can show it.
    first_line: Option<String>,
    /// The counts in `Traffic` before this log was read: its requests, unreadable lines and examples.
    requests_before: usize,
    unreadable_before: u64,
    examples_before: usize,
}

impl<'a> Reader<'a> {
    fn new(
        log: u16,
        path: &Path,
        format: Option<&'a Format>,
        mappings: &'a [Mapping],
        traffic: &'a mut Traffic,
    ) -> Result<Self, Failure> {
        let stream = Stream::new(format, mappings, traffic)?;
        if format.is_some() && stream.access_log.schema.time.is_empty() {
            return Err("--format has no time: expected $time_local, $time_iso8601 or $msec, or \
                        --field time=VARIABLE"
                .into());
        }
        let name = if path.as_os_str() == "-" {
            "standard input".to_owned()
        } else {
            path.display().to_string()
        };
        Ok(Self {
            name,
            format,
            mappings,
            stream,
            header_search: HeaderSearch::new(mappings),
            table: Table::None,
            first_line: None,
            requests_before: traffic.len(),
            unreadable_before: traffic.unreadable,
            examples_before: traffic.examples.len(),
            sink: Sink { traffic, log, line: 0, dates: Default::default() },
        })
    }

    fn has_requests(&self) -> bool {
        self.sink.traffic.len() > self.requests_before
    }

    fn read_file(&mut self, path: &Path) -> io::Result<()> {
        let mut lines = Lines::open((path.as_os_str() != "-").then_some(path), &self.name)?;
        let mut line = Vec::new();
        while lines.next(&mut line)? {
            if line.len() <= MAX_LINE && line.iter().all(|byte| b" \t,;\"".contains(byte)) {
                continue;
            }
            let number = lines.number;
            self.sink.line = number;
            if self.first_line.is_none() {
                self.first_line = Some(problem::shown(&line));
                refuse_json_document(&line)?;
            }
            let mut result = check(&line);
            if result.is_ok()
                && let Table::Csv(csv) = &mut self.table
                && !csv.split(&mut line, &mut lines)?
            {
                result = Err("has a quote that is never closed".into());
            }
            match result.and_then(|()| self.read_line(&line)) {
                Ok(()) => {}
                Err(Problem::Skip(problem)) => self.sink.traffic.skip(&self.name, number, problem),
                Err(Problem::Stop(problem)) => {
                    return Err(io::Error::other(format!("line {number}: {problem}")));
                }
            }
        }
        if self.stream.has_unfinished_line() {
            let problem = "is a piece of a line whose end is missing".to_owned();
            self.sink.traffic.skip(&self.name, self.sink.line, problem);
        }
        Ok(())
    }

    fn read_line(&mut self, line: &[u8]) -> Result<(), Problem> {
        if self.format.is_some() {
            return self.stream.read(line, &mut self.sink);
        }
        if let Some(names) = line.strip_prefix(w3c::FIELDS) {
            let w3c = W3cLog::new(names, self.mappings, self.sink.traffic)?;
            self.begin(Table::W3c(Box::new(w3c)));
            return Ok(());
        }
        let mut may_be_header = !self.has_requests() && !line.starts_with(b"{");
        let result = match &mut self.table {
            Table::None => self.stream.read(line, &mut self.sink),
            Table::W3c(_) if line.starts_with(b"#") => return Ok(()),
            Table::W3c(w3c) => return w3c.read(line, &mut self.sink),
            Table::Csv(csv) if csv.is_header_again() => return Ok(()),
            Table::Csv(csv) => {
                may_be_header |= csv.is_another_header();
                csv.read(&mut self.stream, &mut self.sink)
            }
        };
        if matches!(result, Err(Problem::Skip(_)))
            && may_be_header
            && let Some(csv) = self.header_search.read(line, self.mappings, self.sink.traffic)?
        {
            self.begin(Table::Csv(Box::new(csv)));
            return Ok(());
        }
        result
    }

    fn begin(&mut self, table: Table) {
        self.table = table;
        // Lines before the first header were a title, so stop counting them as unreadable.
        if !self.has_requests() {
            self.sink.traffic.unreadable = self.unreadable_before;
            self.sink.traffic.examples.truncate(self.examples_before);
        }
    }

    /// The names of the fields that the log turned out to have.
    fn field_names(&self) -> impl Iterator<Item = &String> {
        let table: &[String] = match &self.table {
            Table::None => &[],
            Table::Csv(csv) => &csv.names,
            Table::W3c(w3c) => &w3c.names,
        };
        let text = if self.stream.has_read_text { &self.stream.access_log.names[..] } else { &[] };
        table.iter().chain(text).chain(self.stream.json.names())
    }

    fn finish(&mut self) -> Result<(), Failure> {
        if !self.has_requests() {
            return Err(self.explain_failure().into());
        }
        // Suggest no built-in format to a user who has written a pattern.
        if let Some(fitting) = self.stream.suggestion
            && self.format.is_none_or(|given| given.name.is_some_and(|name| name != fitting))
        {
            self.sink.traffic.notes.suggested_format = Some(fitting);
        }
        Ok(())
    }

    fn explain_failure(&self) -> String {
        let Some(first_line) = &self.first_line else {
            return format!("{}: has no readable line: it is empty", self.name);
        };
        let tried = match self.table {
            _ if self.format.is_some() => "the pattern of --format",
            Table::Csv(_) => "CSV, since a line names a time column",
            Table::W3c(_) => "a W3C log, since it has a #Fields line",
            Table::None => {
                "common and combined access logs, JSON lines, W3C, and CSV with a `time` column"
            }
        };
        let mut lines = vec![
            format!("{}: has no readable line", self.name),
            format!("first line, with private text masked: {first_line}"),
            format!("tried: {tried}"),
        ];
        for example in &self.sink.traffic.examples[self.examples_before..] {
            lines.push(format!("line {}: {}", example.line, example.problem));
        }
        lines.push(match self.stream.suggestion {
            Some(format) => format!("help: it looks like a log for --format {format}"),
            None => {
                "help: name the fields of CSV or JSON with --field time=FIELD --field ip=FIELD, \
                     or describe a text log with --format '$remote_addr [$time_local] \"$request\"'"
                    .to_owned()
            }
        });
        lines.join("\n  ")
    }
}

fn check(line: &[u8]) -> Result<(), Problem> {
    if line.len() > MAX_LINE {
        return Err("is longer than 256 KiB".into());
    }
    if memchr::memchr(b'\r', line.trim_ascii()).is_some() {
        return Err("has a carriage return inside: save the file with LF or CRLF line ends".into());
    }
    Ok(())
}

/// Fails if the log is one JSON document. Some lines of an array would pass for JSON lines, and the
/// rest would be lost.
fn refuse_json_document(first_line: &[u8]) -> io::Result<()> {
    let filter = match first_line.trim_ascii() {
        [b'{'] => ".",
        [b'['] | [b'[', b'{', ..] => ".[]",
        _ => return Ok(()),
    };
    Err(io::Error::other(format!(
        "it is a JSON document, expected one object on each line: convert it with jq -c '{filter}'"
    )))
}
