//! From a file to its lines.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::cli::output::progress;

/// The longest line that is read, in bytes. Web servers refuse requests that are far shorter.
pub(super) const MAX_LINE: usize = 256 << 10;
/// The most bytes that are skipped to find the end of an overlong line. A file with a longer line is not text.
const MAX_SKIPPED: u64 = 64 << 20;
const BUFFER: usize = 64 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(super) struct Lines {
    reader: BufReader<Box<dyn Read>>,
    /// The number of the line that was returned last, counted from 1.
    pub number: u32,
    /// Lines that were peeked at, and are still to be returned.
    ahead: VecDeque<Vec<u8>>,
}

impl Lines {
    /// With no `path`, reads standard input.
    pub(super) fn open(path: Option<&Path>, name: &str) -> io::Result<Self> {
        let (source, length): (Box<dyn Read>, _) = match path {
            Some(path) => {
                let file = std::fs::File::open(path)?;
                let length = file.metadata()?.len();
                (Box::new(file), (length > 0).then_some(length))
            }
            None => (Box::new(io::stdin()), None),
        };
        let source = progress(format!("reading {name}"), length).wrap_read(source);
        let mut source = BufReader::with_capacity(BUFFER, source);
        let unpacked: Box<dyn Read> = if source.fill_buf()?.starts_with(&GZIP_MAGIC) {
            Box::new(MultiGzDecoder::new(source))
        } else {
            Box::new(source)
        };
        let text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(unpacked);
        let reader = BufReader::with_capacity(BUFFER, Box::new(text) as Box<dyn Read>);
        Ok(Self { reader, number: 0, ahead: VecDeque::new() })
    }

    /// Returns false at the end. A line that is too long comes back cut, one byte over the limit.
    pub(super) fn next(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        self.number = self.number.saturating_add(1);
        match self.ahead.pop_front() {
            Some(ahead) => *line = ahead,
            None => return self.read(line),
        }
        Ok(true)
    }

    /// A line that is still to come. Ask for index 0 first, then 1, and so on.
    pub(super) fn peek(&mut self, index: usize) -> io::Result<Option<&[u8]>> {
        let mut line = Vec::new();
        if index == self.ahead.len() && self.read(&mut line)? {
            self.ahead.push_back(line);
        }
        Ok(self.ahead.get(index).map(Vec::as_slice))
    }

    /// Drops lines that were peeked at.
    pub(super) fn consume(&mut self, count: usize) {
        self.ahead.drain(..count);
        self.number = self.number.saturating_add(count as u32);
    }

    fn read(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        // Nearly every line is whole in the buffer, where memchr finds its end faster than std does.
        let buffered = self.reader.buffer();
        if let Some(end) = memchr::memchr(b'\n', buffered) {
            line.extend_from_slice(buffered[..end].strip_suffix(b"\r").unwrap_or(&buffered[..end]));
            self.reader.consume(end + 1);
            return Ok(true);
        }
        let length = self.reader.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', line)?;
        if line.pop_if(|last| *last == b'\n').is_some() {
            line.pop_if(|last| *last == b'\r');
        } else if length > MAX_LINE {
            let skipped = self.reader.by_ref().take(MAX_SKIPPED).skip_until(b'\n')?;
            if skipped as u64 == MAX_SKIPPED {
                return Err(io::Error::other(
                    "a line runs on for over 64 MiB, and the longest that is read is 256 KiB",
                ));
            }
        }
        Ok(length > 0)
    }
}
