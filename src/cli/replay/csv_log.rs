//! CSV with a `time` column, separated by commas, semicolons or tabs.

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::timestamp;
use super::traffic::{Request, Traffic};
use crate::config::cost::whole_number;
use crate::config::units::parse_duration;
use crate::http::forwarded::parse_address;

const MAX_COLUMNS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Time,
    Address,
    Method,
    Path,
    Status,
    Duration,
    Field(u16),
    Unused,
}

pub(super) enum Row {
    Fields,
    /// The header again, as where files were joined.
    Header,
    Unclosed,
}

pub(super) struct CsvLog {
    reader: csv_core::Reader,
    delimiter: u8,
    columns: Vec<Column>,
    /// The last row's fields, one after the other, and where each ends.
    text: Vec<u8>,
    ends: Vec<usize>,
    field_count: usize,
}

impl CsvLog {
    /// `None` if the line is no header.
    pub(super) fn from_header(line: &[u8], traffic: &Traffic) -> Result<Option<Self>, String> {
        if !line.windows(4).any(|word| word.eq_ignore_ascii_case(b"time")) {
            return Ok(None);
        }
        for delimiter in [b',', b';', b'\t'] {
            let reader = ReaderBuilder::new().delimiter(delimiter).build();
            let mut log = Self {
                reader,
                delimiter,
                columns: Vec::new(),
                text: Vec::new(),
                ends: vec![0; MAX_COLUMNS],
                field_count: 0,
            };
            if !matches!(log.split(line), Row::Header) {
                continue;
            }
            for name in log
                .fields()
                .map(|name| String::from_utf8_lossy(name).to_lowercase().replace(": ", ":"))
                .collect::<Vec<_>>()
            {
                let column = match name.as_str() {
                    "time" => Column::Time,
                    "ip" => Column::Address,
                    "method" => Column::Method,
                    "path" => Column::Path,
                    "status" => Column::Status,
                    "duration" => Column::Duration,
                    _ => traffic.column(&name).map_or(Column::Unused, Column::Field),
                };
                // A header may well be sent twice.
                if !matches!(column, Column::Field(_) | Column::Unused)
                    && log.columns.contains(&column)
                {
                    return Err(format!("has the column `{name}` twice"));
                }
                log.columns.push(column);
            }
            return Ok(Some(log));
        }
        Ok(None)
    }

    pub(super) fn split(&mut self, line: &[u8]) -> Row {
        self.text.resize(self.text.len().max(line.len() + 1), 0);
        self.reader.reset();
        let (_, _, written, ended) = self.reader.read_record(line, &mut self.text, &mut self.ends);
        let (result, _, _, last) =
            self.reader.read_record(b"\n", &mut self.text[written..], &mut self.ends[ended..]);
        self.field_count = ended + last;
        let time_column = self.columns.iter().position(|column| *column == Column::Time);
        let is_header = |(index, field): (usize, &[u8])| {
            time_column.is_none_or(|column| column == index) && field.eq_ignore_ascii_case(b"time")
        };
        match result {
            ReadRecordResult::Record if self.fields().enumerate().any(is_header) => Row::Header,
            ReadRecordResult::Record => Row::Fields,
            _ => Row::Unclosed,
        }
    }

    fn fields(&self) -> impl Iterator<Item = &[u8]> {
        let ends = &self.ends[..self.field_count];
        [0].iter().chain(ends).zip(ends).map(|(start, end)| {
            // A quote after a space is not one to a CSV reader, but is to whoever typed it.
            let field = &self.text[*start..*end];
            let quoted =
                field.trim_ascii().strip_prefix(b"\"").and_then(|field| field.strip_suffix(b"\""));
            quoted.filter(|_| field.starts_with(b" ")).unwrap_or(field).trim_ascii()
        })
    }

    /// The row that was last split.
    pub(super) fn request(&self) -> Result<Request<'_>, String> {
        if self.fields().skip(self.columns.len()).any(|extra| !extra.is_empty()) {
            return Err(format!(
                "has {} fields where the header has {}: put quotes round a value with a separator in it",
                self.field_count,
                self.columns.len()
            ));
        }
        let (mut request, mut time) = (Request::default(), None);
        for (column, field) in
            self.columns.iter().zip(self.fields()).filter(|(_, field)| !field.is_empty())
        {
            let text = || String::from_utf8_lossy(field);
            let bad = |name: &str, expected: &str| {
                format!(
                    "`{name}` is {:?}, expected {expected}",
                    text().chars().take(60).collect::<String>()
                )
            };
            let is_blank = field == b"-";
            match column {
                Column::Time => time = Some(timestamp::of_csv(&text()).ok_or_else(|| bad("time", "Unix seconds, or a date that starts with the year, such as 2025-01-31 12:00:00"))?),
                Column::Address if !is_blank => request.address = Some(parse_address(field).ok_or_else(|| bad("ip", "an address"))?),
                Column::Status if !is_blank => {
                    let status = whole_number(without_zero_fraction(field)).filter(|status| (100..1000).contains(status));
                    request.status = Some(status.ok_or_else(|| bad("status", "an HTTP status"))? as u16);
                }
                Column::Duration if !is_blank => request.duration = Some(self.duration(&text()).ok_or_else(|| bad("duration", "seconds, such as 1.5, or a time with its unit"))?),
                Column::Method if http::Method::from_bytes(field).is_err() => return Err(bad("method", "an HTTP method")),
                Column::Method => request.method = field,
                Column::Path => request.path = field,
                Column::Field(number) => request.fields.push((*number, without_zero_fraction(field))),
                _ => {}
            }
        }
        request.time = time.ok_or("has no `time`")?;
        Ok(request)
    }

    fn duration(&self, text: &str) -> Option<u64> {
        // Among commas, "1,500" could be a thousand and a half or one and a half.
        let is_ambiguous = self.delimiter == b','
            && text
                .split_once(',')
                .is_some_and(|(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count() == 3);
        let text = text.replace(',', ".");
        let as_float = || {
            std::time::Duration::try_from_secs_f64(text.parse().ok()?).ok().map(crate::time::nanos)
        };
        as_float().or_else(|| parse_duration(&text)).filter(|_| !is_ambiguous)
    }
}

/// Spreadsheets and data frames write a status or a cost as `3.0` or `3,00`.
fn without_zero_fraction(field: &[u8]) -> &[u8] {
    match field.split_at(field.iter().take_while(|byte| byte.is_ascii_digit()).count()) {
        (whole @ [_, ..], b".0" | b".00" | b",0" | b",00") => whole,
        _ => field,
    }
}
