//! Turns the values of one line into a request. Every format ends here.

use std::borrow::Cow;
use std::net::IpAddr;

use super::problem::{Problem, masked};
use super::schema::{Column, Field, Kind, Schema, Syntax};
use super::{names, values};
use crate::cli::replay::timestamp::{self, DateCache};
use crate::cli::replay::traffic::{FORWARDED_LIST, Request, Traffic};
use crate::config::cost::whole_number;
use crate::http::forwarded::parse_address;
use crate::time::{Nanos, SECOND};

/// A line's values, in the order of the schema's names.
pub(super) type Values<'a> = smallvec::SmallVec<[&'a [u8]; 24]>;

/// Where requests go, and the line that they come from.
pub(super) struct Sink<'a> {
    pub traffic: &'a mut Traffic,
    pub log: u16,
    pub line: u32,
    pub dates: DateCache,
}

pub(super) struct Record<'a> {
    pub schema: &'a Schema,
    pub values: &'a [&'a [u8]],
}

impl<'a> Record<'a> {
    fn value(&self, field: &Field) -> &'a [u8] {
        self.values.get(field.index).copied().unwrap_or_default()
    }

    /// The first of these fields that has a value.
    #[inline]
    fn first(&self, fields: &'a [Field]) -> Option<(&'a Field, &'a [u8])> {
        let mut pairs = fields.iter().map(|field| (field, self.value(field)));
        pairs.find(|(_, value)| !values::is_blank(value))
    }

    fn has(&self, fields: &'a [Field]) -> bool {
        self.first(fields).is_some()
    }

    /// Whether the record has a request's fields, and not only a time. Servers write their other
    /// messages to the same stream.
    pub(super) fn describes_request(&self) -> bool {
        let Schema { address, forwarded, method, path, status, columns, logger, .. } = self.schema;
        if let Some((_, logger)) = self.first(logger)
            && names::OTHER_LOGGERS.iter().any(|other| logger.starts_with(other.as_bytes()))
        {
            return false;
        }
        [address, forwarded, method, path, status].into_iter().any(|fields| self.has(fields))
            || columns.iter().any(|column| self.has(&column.fields))
    }

    /// Whether the record may be a log collector's, which only carries another log's line.
    pub(super) fn may_be_wrapper(&self) -> bool {
        let Schema { address, forwarded, method, path, columns, message, .. } = self.schema;
        // A collector adds a `host`, a `path` or a `status` of its own, so those prove nothing.
        let is_request = self.has(address)
            || self.has(forwarded)
            || (self.has(method) && self.has(path))
            || columns.iter().any(|column| !column.is_host && self.has(&column.fields));
        !is_request && !message.is_empty()
    }

    pub(super) fn message(&self) -> Option<&'a [u8]> {
        self.first(&self.schema.message).map(|(_, message)| message)
    }

    pub(super) fn push(&self, sink: &mut Sink<'_>) -> Result<(), Problem> {
        let time = self.time(&mut sink.dates)?;
        let mut request = Request { time, log: sink.log, line: sink.line, ..Request::default() };
        self.read_target(&mut request, sink.traffic)?;
        request.status = self.status(sink.traffic)?;
        request.duration = self.duration(time, &mut sink.dates)?;
        if let Some(duration) = request.duration
            && sink.traffic.wanted.duration
        {
            sink.traffic.notes.has_fractions |= !time.is_multiple_of(SECOND);
            sink.traffic.notes.has_short_durations |= (1..SECOND).contains(&duration);
            if self.schema.is_logged_at_end {
                request.time = time.saturating_sub(duration);
            }
        }
        for column in &self.schema.columns {
            self.read_column(column, &mut request, sink.traffic)?;
        }
        self.read_host_of_url(&mut request, sink.traffic);
        self.read_client(&mut request, sink.traffic)?;
        sink.traffic.push(&request);
        Ok(())
    }

    fn time(&self, dates: &mut DateCache) -> Result<Nanos, Problem> {
        let (field, text) = self.first(&self.schema.time).ok_or("has no `time`")?;
        let is_time_of_day = matches!(text, [_, b':', ..] | [_, _, b':', ..]);
        let text = match self.first(&self.schema.date) {
            Some((_, date)) if is_time_of_day => Cow::Owned([date, text].join(&b' ')),
            _ => Cow::Borrowed(text),
        };
        let time = if field.kind == Kind::Date { dates.date(&text) } else { dates.time(&text) };
        let time = time.ok_or_else(|| bad(field, &text, timestamp::EXPECTED))?;
        Ok(self.finer_time(time, dates).unwrap_or(time))
    }

    /// A more precise time within the whole `second`, from a field such as CloudFront's `timestamp(ms)`.
    fn finer_time(&self, second: Nanos, dates: &mut DateCache) -> Option<Nanos> {
        if !second.is_multiple_of(SECOND) {
            return None;
        }
        let (_, text) = self.first(&self.schema.finer_time)?;
        dates.time(text).filter(|time| (second..second + SECOND).contains(time))
    }

    fn read_target(&self, request: &mut Request<'a>, traffic: &Traffic) -> Result<(), Problem> {
        let mut method_of_line = None;
        match self.first(&self.schema.path) {
            Some((field, line)) if field.kind == Kind::RequestLine && !line.starts_with(b"/") => {
                if let Some((method, path)) = values::request_line(line) {
                    (method_of_line, request.path) = (Some(method), path);
                }
            }
            Some((_, path)) => request.path = path,
            None => {}
        }
        let has_line = self.schema.path.first().is_some_and(|path| path.kind == Kind::RequestLine);
        // In a table, a column called `request` may as well hold an id.
        let needs_line = match self.schema.syntax {
            Syntax::Pattern => true,
            Syntax::Json => traffic.wanted.path,
            Syntax::Csv { .. } | Syntax::W3c => false,
        };
        // In Envoy's JSON, a TCP connection has no path and the status 0.
        let is_connection = || {
            let status = self.first(&self.schema.status);
            status.is_some_and(|(field, status)| field.name == "response_code" && status == b"0")
                && self.schema.address.iter().any(|field| field.name == "downstream_remote_address")
        };
        if request.path.is_empty() && ((has_line && needs_line) || is_connection()) {
            return Err("has no method and path, so it reached no app".into());
        }
        match self.first(&self.schema.method) {
            Some((field, method)) if field.kind != Kind::RequestLine => {
                if values::is_method(method) {
                    request.method = method;
                } else if field.is_explicit || traffic.wanted.path {
                    return Err(bad(field, method, "an HTTP method"));
                }
            }
            _ => request.method = method_of_line.unwrap_or_default(),
        }
        if let Some((_, query)) = self.first(&self.schema.query) {
            request.query = query.strip_prefix(b"?").unwrap_or(query);
        }
        Ok(())
    }

    /// Takes the host from the URL, for a log that has absolute URLs and no field for the host.
    fn read_host_of_url(&self, request: &mut Request<'a>, traffic: &Traffic) {
        if let Some(host) = values::host_of(request.path)
            && self.schema.path.iter().any(|field| field.kind != Kind::RequestLine)
            && let Some(column) = traffic.column("host")
            && request.fields.iter().all(|(other, _)| *other != column)
        {
            request.fields.push((column, Cow::Borrowed(host)));
        }
    }

    fn status(&self, traffic: &Traffic) -> Result<Option<u16>, Problem> {
        let Some((field, text)) = self.first(&self.schema.status) else { return Ok(None) };
        let status = values::status(text);
        let is_own_column = field.is_explicit && matches!(self.schema.syntax, Syntax::Csv { .. });
        if status.is_none()
            && !values::is_unanswered(text)
            && (is_own_column || traffic.wanted.status)
        {
            return Err(bad(field, text, "an HTTP status"));
        }
        Ok(status)
    }

    fn duration(&self, start: Nanos, dates: &mut DateCache) -> Result<Option<Nanos>, Problem> {
        let Some((field, value)) = self.first(&self.schema.duration) else {
            let Some((field, text)) = self.first(&self.schema.end) else { return Ok(None) };
            let end = dates.time(text).ok_or_else(|| bad(field, text, timestamp::EXPECTED))?;
            return Ok(Some(end.saturating_sub(start)));
        };
        let Kind::Duration { unit, is_stated } = field.kind else { return Ok(None) };
        let text = String::from_utf8_lossy(value);
        if !is_stated && let Some(doubt) = self.doubt_about_unit(unit, &text) {
            let name = &field.name;
            return Err(Problem::Stop(format!(
                "`{name}` {doubt}: pass --field duration_s={name} if it is in seconds, or \
                 --field duration_ms={name} (or duration_us, or duration_ns)"
            )));
        }
        match values::duration(&text, unit, self.has_decimal_commas()) {
            Some(duration) => Ok(Some(duration)),
            None => Err(bad(field, value, "a number such as 1.5, or a time with its unit")),
        }
    }

    /// Why the user must state the duration's unit, or `None` if the unit is clear.
    fn doubt_about_unit(&self, unit: Option<Nanos>, text: &str) -> Option<&'static str> {
        let number = || match self.has_decimal_commas() {
            true => text.replace(',', ".").parse::<f64>().ok(),
            false => text.parse().ok(),
        };
        match unit {
            None => number().map(|_| "has no unit"),
            // Kibana stores nanoseconds, but may export the milliseconds that it shows.
            Some(1) => number()
                .filter(|number| *number > 0.0 && (*number < 1000.0 || number.fract() > 0.0))
                .map(|_| "is usually in nanoseconds, but this value may not be"),
            Some(_) => None,
        }
    }

    /// Where the comma is the decimal mark, spreadsheets separate columns with something else.
    fn has_decimal_commas(&self) -> bool {
        matches!(self.schema.syntax, Syntax::Csv { delimiter } if delimiter != b',')
    }

    fn read_column(
        &self,
        column: &'a Column,
        request: &mut Request<'a>,
        traffic: &mut Traffic,
    ) -> Result<(), Problem> {
        let is_csv = matches!(self.schema.syntax, Syntax::Csv { .. });
        let mut is_found = false;
        for field in &column.fields {
            // A header may be sent twice, so a CSV file may have two columns for it.
            let is_verbatim = is_csv && field.is_explicit;
            let value = self.value(field);
            if value.is_empty() || (!is_verbatim && (is_found || values::is_blank(value))) {
                continue;
            }
            let mut value =
                Cow::Borrowed(if is_csv { values::without_zero_fraction(value) } else { value });
            if column.is_cost && !values::is_blank(&value) && whole_number(&value).is_none() {
                match self.grouped_cost(field, &value)? {
                    Some(digits) => value = Cow::Owned(digits.into_bytes()),
                    None => traffic.notes.bad_cost(&field.name, request.line),
                }
            }
            request.fields.push((column.number, value));
            is_found = true;
        }
        Ok(())
    }

    /// The digits of a CSV cost with thousands separators, which a spreadsheet may add. `None` in
    /// other logs, where the value is what the server saw.
    fn grouped_cost(&self, field: &Field, value: &[u8]) -> Result<Option<String>, Problem> {
        if !matches!(self.schema.syntax, Syntax::Csv { .. }) {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(value);
        let whole = text.strip_suffix(".00").or(text.strip_suffix(",00")).unwrap_or(&text);
        let Some(digits) = values::ungrouped(whole) else { return Ok(None) };
        let may_be_decimal =
            text.contains('.') || (text.contains(',') && self.has_decimal_commas());
        if may_be_decimal && text.len() == digits.len() + 1 {
            return Err(Problem::Stop(format!(
                "the cost `{}` is {text:?}, which could be {digits} or a fraction: save the \
                 column as whole numbers with no separator",
                field.name
            )));
        }
        Ok(Some(digits))
    }

    fn read_client(&self, request: &mut Request<'a>, traffic: &mut Traffic) -> Result<(), Problem> {
        let Schema { address, forwarded, syntax, .. } = self.schema;
        let Some((field, text)) = self.first(address).or_else(|| self.first(forwarded)) else {
            return Ok(());
        };
        // A list's last entry is the peer that connected to the server. The layer decides whether
        // to trust the others.
        let peer = values::last_entry(text);
        request.address = parse_address(peer);
        if request.address.is_some() && peer.len() < text.len() {
            request.fields.push((FORWARDED_LIST, Cow::Borrowed(text)));
        }
        // In a table, a word with no dot is more likely a placeholder, such as `unknown`.
        let is_pattern = *syntax == Syntax::Pattern;
        if request.address.is_none()
            && values::is_host_name(text)
            && (is_pattern || text.contains(&b'.') || text == b"localhost")
        {
            request.address = Some(traffic.host_names.address_of(text));
        }
        match request.address {
            Some(address) => {
                traffic.notes.client_from(&field.name);
                self.note_other_client(field, address, traffic);
            }
            None if !is_pattern && (field.is_explicit || traffic.wanted.address) => {
                return Err(bad(field, text, "an address"));
            }
            None => {}
        }
        Ok(())
    }

    fn note_other_client(&self, taken: &Field, address: IpAddr, traffic: &mut Traffic) {
        if taken.is_explicit || traffic.notes.other_client.is_some() {
            return;
        }
        for other in self.schema.address.iter().filter(|other| other.index != taken.index) {
            let text = self.value(other);
            if !text.is_empty()
                && parse_address(values::last_entry(text)).is_some_and(|other| other != address)
            {
                traffic.notes.other_client = Some((taken.name.clone(), other.name.clone()));
                return;
            }
        }
    }
}

/// The problem for a value that cannot be parsed. The value is masked, because a row with shifted
/// columns can put a token in any of them.
fn bad(field: &Field, value: &[u8], expected: &str) -> Problem {
    let value = masked(&value[..value.len().min(60)]);
    Problem::Skip(format!("`{}` is {value:?}, expected {expected}", field.name))
}
