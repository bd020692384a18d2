//! Logs in which each line stands alone: JSON or text, with or without a wrapper. One stream may
//! mix them, as the output of several containers does.

use super::access::AccessLog;
use super::formats::{self, Format};
use super::json::JsonLog;
use super::lines::MAX_LINE;
use super::mapping::Mapping;
use super::problem::Problem;
use super::record::{Record, Sink};
use super::wrapper::{self, Unwrapped};
use crate::cli::replay::traffic::Traffic;

/// How deeply log lines may be nested. A collector's JSON may hold Docker's, which holds the server's line.
const MAX_WRAPPERS: usize = 3;
/// How many lines are tried for a format to suggest. A server's start-up messages may precede its first request.
const MAX_ATTEMPTS: usize = 100;

pub(super) struct Stream<'a> {
    mappings: &'a [Mapping],
    has_format: bool,
    pub access_log: AccessLog,
    pub json: JsonLog,
    /// The pieces so far of a line that a container runtime split: at each depth of wrapping, for
    /// stdout and for stderr.
    pieces: [[Vec<u8>; 2]; MAX_WRAPPERS + 1],
    pub has_read_text: bool,
    /// How many lines were looked at for a [`Self::suggestion`].
    attempts: usize,
    /// A built-in format that fits one of the first lines.
    pub suggestion: Option<&'static str>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(
        format: Option<&Format>,
        mappings: &'a [Mapping],
        traffic: &Traffic,
    ) -> Result<Self, String> {
        Ok(Self {
            mappings,
            has_format: format.is_some(),
            access_log: AccessLog::new(format, mappings, traffic)?,
            json: JsonLog::new(mappings, traffic),
            pieces: Default::default(),
            has_read_text: false,
            attempts: 0,
            suggestion: None,
        })
    }

    pub(super) fn read(&mut self, line: &[u8], sink: &mut Sink<'_>) -> Result<(), Problem> {
        let unwrapped = wrapper::unwrap(line.trim_ascii_start());
        let is_wrapped = unwrapped.text.len() < line.len();
        let result = self.read_piece(unwrapped, 0, sink);
        // A format of the user's own may begin with what looks like a wrapper.
        if result.is_err() && is_wrapped && self.has_format && self.read_text(line, sink).is_ok() {
            return Ok(());
        }
        result
    }

    /// Whether the log ended in the middle of a line that was split.
    pub(super) fn has_unfinished_line(&self) -> bool {
        self.pieces.iter().flatten().any(|pieces| !pieces.is_empty())
    }

    fn read_piece(
        &mut self,
        piece: Unwrapped<'_>,
        depth: usize,
        sink: &mut Sink<'_>,
    ) -> Result<(), Problem> {
        let pieces = &mut self.pieces[depth][usize::from(piece.is_stderr)];
        if pieces.is_empty() && !piece.is_partial {
            // Docker's pieces are as the server wrote them, perhaps with a syslog header.
            let text = if depth > 0 { wrapper::unwrap(piece.text).text } else { piece.text };
            return self.read_whole(text, depth, sink);
        }
        if pieces.len() <= MAX_LINE {
            pieces.extend_from_slice(piece.text);
        }
        if piece.is_partial {
            return Ok(());
        }
        let line = std::mem::take(pieces);
        if line.len() > MAX_LINE {
            return Err("is longer than 256 KiB".into());
        }
        self.read_whole(&line, depth, sink)
    }

    fn read_whole(
        &mut self,
        line: &[u8],
        depth: usize,
        sink: &mut Sink<'_>,
    ) -> Result<(), Problem> {
        if !line.starts_with(b"{") {
            return self.read_text(line, sink);
        }
        if self.has_format && self.read_text(line, sink).is_ok() {
            return Ok(());
        }
        self.json.parse(line, self.mappings, sink.traffic)?;
        let values = self.json.values();
        let record = Record { schema: &self.json.schema, values: &values };
        let mut carried = None;
        if depth < MAX_WRAPPERS && record.may_be_wrapper() {
            carried = self.json.docker_piece().or_else(|| record.message().map(wrapper::unwrap));
        }
        let Some(piece) = carried else {
            if !record.describes_request() {
                return Err("is no request: it has no known field for a client or a path".into());
            }
            return record.push(sink);
        };
        let (text, is_partial, is_stderr) =
            (piece.text.to_vec(), piece.is_partial, piece.is_stderr);
        drop(values);
        self.read_piece(Unwrapped { text: &text, is_partial, is_stderr }, depth + 1, sink)
    }

    fn read_text(&mut self, line: &[u8], sink: &mut Sink<'_>) -> Result<(), Problem> {
        if !self.has_read_text && self.suggestion.is_none() && self.attempts < MAX_ATTEMPTS {
            self.attempts += 1;
            self.suggestion = formats::name_for(line);
        }
        self.access_log.read(line, sink)?;
        self.has_read_text = true;
        Ok(())
    }
}
