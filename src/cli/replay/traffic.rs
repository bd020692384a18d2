//! All requests of the logs, packed tightly, since they must be sorted before the first is replayed.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use serde::Serialize;
use smallvec::SmallVec;

use super::host_names::HostNames;
use super::notes::Notes;
use crate::time::Nanos;

const MAX_EXAMPLES: usize = 5;

/// The built-in columns, which are not headers. They take the first column numbers.
const OWN_COLUMNS: [&str; 6] = ["ip", "method", "path", "status", "duration", "forwarded list"];
/// The column for a list of addresses that a log has in place of the client's.
pub(super) const FORWARDED_LIST: u16 = 5;

/// One request, borrowed from a line or from the packed traffic.
#[derive(Default)]
pub(super) struct Request<'a> {
    pub time: Nanos,
    pub log: u16,
    pub line: u32,
    pub address: Option<IpAddr>,
    pub method: &'a [u8],
    pub path: &'a [u8],
    /// The query string, if the log has it apart from the path. [`Traffic::push`] joins the two.
    pub query: &'a [u8],
    pub status: Option<u16>,
    pub duration: Option<Nanos>,
    /// Headers and `custom:` values, each with its column's number. No value is empty.
    pub fields: SmallVec<[(u16, Cow<'a, [u8]>); 2]>,
}

/// The parts of a request that the policy could read. Other parts are not kept, or not checked.
pub(super) struct Wanted {
    pub address: bool,
    pub path: bool,
    pub query: bool,
    pub status: bool,
    pub duration: bool,
    pub columns: Vec<String>,
    /// The names in `columns` that hold a cost.
    pub costs: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Unreadable {
    pub file: String,
    pub line: u32,
    pub problem: String,
}

pub(super) struct Traffic {
    pub wanted: Wanted,
    /// Each request's time, and where its bytes start.
    index: Vec<(Nanos, usize)>,
    bytes: Vec<u8>,
    pub columns: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, u16>,
    /// For each column, how many values the requests have there.
    counts: Vec<u64>,
    pub logs: u16,
    pub unreadable: u64,
    pub examples: Vec<Unreadable>,
    pub host_names: HostNames,
    pub notes: Notes,
}

impl Traffic {
    pub(super) fn new(wanted: Wanted) -> Self {
        let mut columns: Vec<Arc<str>> = OWN_COLUMNS.map(Arc::from).into();
        let mut numbers: HashMap<_, _> = columns.iter().cloned().zip(0..).collect();
        for name in &wanted.columns {
            let name = Arc::<str>::from(name.to_lowercase());
            if !numbers.contains_key(&name) && columns.len() < usize::from(u16::MAX) {
                numbers.insert(Arc::clone(&name), columns.len() as u16);
                columns.push(name);
            }
        }
        Self {
            wanted,
            index: Vec::new(),
            bytes: Vec::new(),
            counts: vec![0; columns.len()],
            columns,
            numbers,
            logs: 0,
            unreadable: 0,
            examples: Vec::new(),
            host_names: HostNames::default(),
            notes: Notes::default(),
        }
    }

    /// The number of a column that the policy could read.
    pub(super) fn column(&self, lower_case_name: &str) -> Option<u16> {
        self.numbers.get(lower_case_name).copied()
    }

    /// The headers and `custom:` values that the policy could read, with their numbers.
    pub(super) fn policy_columns(&self) -> impl Iterator<Item = (u16, &str)> {
        (0..u16::MAX).zip(self.columns.iter().map(|name| &**name)).skip(OWN_COLUMNS.len())
    }

    /// Whether any request has a value in the column `name`.
    pub(super) fn has(&self, name: &str) -> bool {
        self.count(name) > 0
    }

    pub(super) fn has_forwarded_lists(&self) -> bool {
        self.counts[usize::from(FORWARDED_LIST)] > 0
    }

    pub(super) fn count(&self, name: &str) -> u64 {
        self.column(&name.to_lowercase()).map_or(0, |column| self.counts[usize::from(column)])
    }

    pub(super) fn skip(&mut self, file: &str, line: u32, problem: String) {
        self.unreadable += 1;
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.push(Unreadable { file: file.to_owned(), line, problem });
        }
    }

    pub(super) fn push(&mut self, request: &Request<'_>) {
        let present = [
            request.address.is_some(),
            !request.method.is_empty(),
            !request.path.is_empty(),
            request.status.is_some(),
            request.duration.is_some(),
        ];
        for (count, present) in self.counts.iter_mut().zip(present) {
            *count += u64::from(present);
        }
        let target = self.target(request);
        let bytes = &mut self.bytes;
        self.index.push((request.time, bytes.len()));
        bytes.put_u16_le(request.log);
        bytes.put_u32_le(request.line);
        bytes.put_u16_le(request.status.unwrap_or(0));
        match request.address {
            Some(IpAddr::V4(address)) => put(bytes, &address.octets()),
            Some(IpAddr::V6(address)) => put(bytes, &address.octets()),
            None => put(bytes, &[]),
        }
        match request.duration {
            Some(duration) => put(bytes, &duration.to_le_bytes()),
            None => put(bytes, &[]),
        }
        put(bytes, if self.wanted.path { request.method } else { &[] });
        put(bytes, &target);
        for (column, value) in &request.fields {
            self.push_field(*column, value);
        }
        put(&mut self.bytes, &[]);
    }

    fn push_field(&mut self, column: u16, value: &[u8]) {
        // An empty value marks the end of a request's fields.
        if !value.is_empty() {
            self.counts[usize::from(column)] += 1;
            put(&mut self.bytes, value);
            self.bytes.put_u16_le(column);
        }
    }

    /// As much of the path and the query as the policy reads.
    fn target<'a>(&self, request: &Request<'a>) -> Cow<'a, [u8]> {
        if !self.wanted.path {
            return Cow::Borrowed(&[]);
        }
        match memchr::memchr(b'?', request.path) {
            Some(mark) if !self.wanted.query => Cow::Borrowed(&request.path[..mark]),
            None if self.wanted.query && !request.query.is_empty() => {
                Cow::Owned([request.path, request.query].join(&b'?'))
            }
            _ => Cow::Borrowed(request.path),
        }
    }

    /// Sorts the requests by time. Ties stay in the order in which they were read.
    pub(super) fn sort(&mut self) {
        // A `u128` is compared without a branch, unlike a tuple.
        self.index.sort_unstable_by_key(|(time, start)| u128::from(*time) << 64 | *start as u128);
    }

    pub(super) fn len(&self) -> usize {
        self.index.len()
    }

    /// The first and the last time, once sorted.
    pub(super) fn span(&self) -> (Nanos, Nanos) {
        match (self.index.first(), self.index.last()) {
            (Some((first, _)), Some((last, _))) => (*first, *last),
            _ => (0, 0),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Request<'_>> {
        self.index.iter().map(|(time, start)| unpack(*time, &self.bytes[*start..]))
    }
}

#[inline]
fn unpack(time: Nanos, mut bytes: &[u8]) -> Request<'_> {
    let bytes = &mut bytes;
    let (log, line) = (bytes.get_u16_le(), bytes.get_u32_le());
    let status = Some(bytes.get_u16_le()).filter(|status| *status > 0);
    let address = take(bytes);
    let address = match <[u8; 4]>::try_from(address) {
        Ok(octets) => Some(octets.into()),
        Err(_) => <[u8; 16]>::try_from(address).ok().map(IpAddr::from),
    };
    let duration = take(bytes).try_into().ok().map(u64::from_le_bytes);
    let (method, path) = (take(bytes), take(bytes));
    let mut fields = SmallVec::new();
    while let value @ [_, ..] = take(bytes) {
        fields.push((bytes.get_u16_le(), Cow::Borrowed(value)));
    }
    Request { time, log, line, address, method, path, query: &[], status, duration, fields }
}

/// Appends `value` after its length. The length is one byte, or else the byte 255 and a `u32`.
fn put(bytes: &mut Vec<u8>, value: &[u8]) {
    bytes.push(value.len().min(255) as u8);
    if value.len() >= 255 {
        bytes.put_u32_le(value.len() as u32);
    }
    if !value.is_empty() {
        bytes.extend_from_slice(value);
    }
}

fn take<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let length = match bytes.get_u8() {
        255 => bytes.get_u32_le() as usize,
        short => short.into(),
    };
    bytes.split_off(..length).unwrap_or_default()
}
