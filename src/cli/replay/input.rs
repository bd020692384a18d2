//! From a file to its lines, and from those to requests in whichever format they have.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::access_log::AccessLog;
use super::csv_log::{CsvLog, Row};
use super::traffic::{Request, Traffic};
use crate::cli::output::{Failure, progress};

/// Web servers refuse requests far shorter.
const LONGEST_LINE: usize = 256 << 10;
/// Past this it is no text, and we stop looking for the line's end.
const LONGEST_SKIPPED: u64 = 64 << 20;
/// How many lines a quoted CSV field may span.
const MAX_JOINED: usize = 16;

pub(super) fn read(path: &Path, traffic: &mut Traffic) -> Result<(), Failure> {
    let name = if path == "-" { "standard input".to_owned() } else { path.display().to_string() };
    let log = traffic.logs;
    traffic.logs = log.checked_add(1).ok_or("too many logs: at most 65,535 are read")?;
    let (requests_before, examples_before) = (traffic.len(), traffic.examples.len());
    let reading = open(path, &name).and_then(|reader| {
        read_lines(Lines { reader, number: 0, ahead: VecDeque::new() }, &name, log, traffic)
    });
    reading.map_err(|cause| format!("{name}: cannot be read: {cause}"))?;
    if traffic.len() == requests_before {
        let examples: String = traffic.examples[examples_before..]
            .iter()
            .map(|bad| format!("\n  line {}: {}", bad.line, bad.problem))
            .collect();
        return Err(format!("{name}: has no readable line, expected an access log, or CSV with a `time` column{examples}").into());
    }
    Ok(())
}

fn open(path: &Path, name: &str) -> io::Result<impl BufRead + use<>> {
    let (source, length): (Box<dyn Read>, _) = if path == "-" {
        (Box::new(io::stdin()), None)
    } else {
        let file = std::fs::File::open(path)?;
        let length = file.metadata()?.len();
        (Box::new(file), Some(length).filter(|length| *length > 0))
    };
    let mut source = BufReader::with_capacity(
        1 << 16,
        progress(format!("reading {name}"), length).wrap_read(source),
    );
    let unpacked: Box<dyn Read> = if source.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(MultiGzDecoder::new(source))
    } else {
        Box::new(source)
    };
    Ok(BufReader::with_capacity(
        1 << 16,
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(unpacked),
    ))
}

struct Lines<R> {
    reader: R,
    number: u32,
    /// Read in search of a closing quote, and still to be returned.
    ahead: VecDeque<Vec<u8>>,
}

impl<R: BufRead> Lines<R> {
    fn next(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        self.number = self.number.saturating_add(1);
        match self.ahead.pop_front() {
            Some(ahead) => *line = ahead,
            None => return self.read(line),
        }
        Ok(true)
    }

    fn peek(&mut self, index: usize) -> io::Result<Option<&[u8]>> {
        let mut line = Vec::new();
        if index == self.ahead.len() && self.read(&mut line)? {
            self.ahead.push_back(line);
        }
        Ok(self.ahead.get(index).map(Vec::as_slice))
    }

    /// A line that is too long comes back cut, one byte over the limit.
    fn read(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        let length = self.reader.by_ref().take(LONGEST_LINE as u64 + 1).read_until(b'\n', line)?;
        if line.pop_if(|last| *last == b'\n').is_some() {
            line.pop_if(|last| *last == b'\r');
        } else if length > LONGEST_LINE
            && self.reader.by_ref().take(LONGEST_SKIPPED).skip_until(b'\n')? as u64
                == LONGEST_SKIPPED
        {
            return Err(io::Error::other(
                "a line runs on for over 64 MiB, and the longest that is read is 256 KiB",
            ));
        }
        Ok(length > 0)
    }
}

fn read_lines(
    mut lines: Lines<impl BufRead>,
    name: &str,
    log: u16,
    traffic: &mut Traffic,
) -> io::Result<()> {
    let (requests_before, unreadable_before, examples_before) =
        (traffic.len(), traffic.unreadable, traffic.examples.len());
    let mut access_log = AccessLog::new(traffic);
    let (mut csv, mut line): (Option<CsvLog>, _) = (None, Vec::new());
    while lines.next(&mut line)? {
        let number = lines.number;
        let request = match &mut csv {
            _ if line.len() > LONGEST_LINE => Err("is longer than 256 KiB".to_owned()),
            _ if line.iter().all(|byte| b" \t,;\"".contains(byte)) => continue,
            _ if memchr::memchr(b'\r', line.trim_ascii()).is_some() => {
                Err("has a carriage return inside: save the file with LF or CRLF line ends"
                    .to_owned())
            }
            Some(csv) => match split_row(csv, &mut line, &mut lines)? {
                Row::Header => continue,
                Row::Unclosed => Err("has a quote that is never closed".to_owned()),
                Row::Fields => csv.request(),
            },
            None => match access_log.request(&line) {
                Err(problem) if traffic.len() == requests_before => {
                    csv = CsvLog::from_header(&line, traffic)
                        .map_err(|problem| io::Error::other(format!("line {number}: {problem}")))?;
                    if csv.is_some() {
                        // What came before the header was a title.
                        traffic.unreadable = unreadable_before;
                        traffic.examples.truncate(examples_before);
                        continue;
                    }
                    Err(problem)
                }
                request => request,
            },
        };
        match request {
            Ok(request) => traffic.push(&Request { log, line: number, ..request }),
            Err(problem) => traffic.skip(name, number, problem),
        }
    }
    Ok(())
}

/// Joins the following lines while a quote is open. If none closes it, they stay lines of their own.
fn split_row(
    csv: &mut CsvLog,
    line: &mut Vec<u8>,
    lines: &mut Lines<impl BufRead>,
) -> io::Result<Row> {
    for joined in 0..MAX_JOINED {
        let row = csv.split(line);
        if !matches!(row, Row::Unclosed) {
            lines.ahead.drain(..joined);
            lines.number = lines.number.saturating_add(joined as u32);
            return Ok(row);
        }
        let Some(next) = lines.peek(joined)? else { break };
        line.push(b'\n');
        line.extend_from_slice(next);
    }
    Ok(Row::Unclosed)
}
