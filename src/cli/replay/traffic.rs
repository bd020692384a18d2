//! All requests of the logs, packed tightly, since they must be sorted before the first is replayed.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use serde::Serialize;

use crate::time::Nanos;

const EXAMPLES: usize = 5;

/// One request, borrowed from a line or from the packed traffic.
#[derive(Default)]
pub(super) struct Request<'a> {
    pub time: Nanos,
    pub log: u16,
    pub line: u32,
    pub address: Option<IpAddr>,
    pub method: &'a [u8],
    pub path: &'a [u8],
    pub status: Option<u16>,
    pub duration: Option<Nanos>,
    /// Headers and `custom:` values, by their column's number.
    pub fields: smallvec::SmallVec<[(u16, &'a [u8]); 4]>,
}

/// What the policy could read. The rest is not kept.
pub(super) struct Wanted {
    pub path: bool,
    pub query: bool,
    pub columns: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Unreadable {
    pub file: String,
    pub line: u32,
    pub problem: String,
}

pub(super) struct Traffic {
    wanted: Wanted,
    /// Each request's time, and where its bytes start.
    index: Vec<(Nanos, usize)>,
    bytes: Vec<u8>,
    pub columns: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, u16>,
    seen: Vec<bool>,
    pub logs: u16,
    pub unreadable: u64,
    pub examples: Vec<Unreadable>,
}

/// The columns that are no header, and have the first numbers.
const OWN_COLUMNS: [&str; 5] = ["ip", "method", "path", "status", "duration"];

impl Traffic {
    pub(super) fn new(wanted: Wanted) -> Self {
        let mut columns: Vec<Arc<str>> = OWN_COLUMNS.map(Arc::from).into();
        let mut numbers: HashMap<_, _> = columns.iter().cloned().zip(0..).collect();
        for name in wanted
            .columns
            .iter()
            .take(u16::MAX as usize - OWN_COLUMNS.len())
            .map(|name| Arc::<str>::from(name.to_lowercase()))
        {
            numbers.entry(Arc::clone(&name)).or_insert_with(|| {
                columns.push(name);
                (columns.len() - 1) as u16
            });
        }
        let seen = vec![false; columns.len()];
        Self {
            wanted,
            index: Vec::new(),
            bytes: Vec::new(),
            columns,
            numbers,
            seen,
            logs: 0,
            unreadable: 0,
            examples: Vec::new(),
        }
    }

    /// The number of a column that the policy could read.
    pub(super) fn column(&self, lower_case_name: &str) -> Option<u16> {
        self.numbers.get(lower_case_name).copied()
    }

    /// Whether any request has a value there.
    pub(super) fn has(&self, name: &str) -> bool {
        self.column(&name.to_lowercase()).is_some_and(|column| self.seen[usize::from(column)])
    }

    pub(super) fn skip(&mut self, file: &str, line: u32, problem: String) {
        self.unreadable += 1;
        if self.examples.len() < EXAMPLES {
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
        self.seen.iter_mut().zip(present).for_each(|(seen, present)| *seen |= present);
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
        put(
            bytes,
            request.duration.map(u64::to_le_bytes).as_ref().map_or(&[], |duration| duration),
        );
        let without_query =
            &request.path[..memchr::memchr(b'?', request.path).unwrap_or(request.path.len())];
        put(bytes, if self.wanted.path { request.method } else { &[] });
        put(
            bytes,
            if self.wanted.query {
                request.path
            } else if self.wanted.path {
                without_query
            } else {
                &[]
            },
        );
        for (column, value) in request.fields.iter().filter(|(_, value)| !value.is_empty()) {
            self.seen[usize::from(*column)] = true;
            put(bytes, value);
            bytes.put_u16_le(*column);
        }
        put(bytes, &[]);
    }

    /// By time, and ties in the order they were read.
    pub(super) fn sort(&mut self) {
        self.index.sort_unstable();
    }

    pub(super) fn len(&self) -> usize {
        self.index.len()
    }

    pub(super) fn span(&self) -> (Nanos, Nanos) {
        self.index.first().zip(self.index.last()).map_or((0, 0), |(first, last)| (first.0, last.0))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Request<'_>> {
        self.index.iter().map(|(time, start)| {
            let bytes = &mut &self.bytes[*start..];
            let (log, line, status) = (
                bytes.get_u16_le(),
                bytes.get_u32_le(),
                Some(bytes.get_u16_le()).filter(|status| *status > 0),
            );
            let address = take(bytes);
            let address = <[u8; 4]>::try_from(address)
                .map(IpAddr::from)
                .or_else(|_| {
                    <[u8; 16]>::try_from(address).map(|octets| Ipv6Addr::from(octets).into())
                })
                .ok();
            let duration = take(bytes).try_into().ok().map(u64::from_le_bytes);
            let (method, path) = (take(bytes), take(bytes));
            let fields = std::iter::from_fn(|| {
                Some(take(bytes))
                    .filter(|value| !value.is_empty())
                    .map(|value| (bytes.get_u16_le(), value))
            })
            .collect();
            Request { time: *time, log, line, address, method, path, status, duration, fields }
        })
    }
}

/// The length takes one byte where it can.
fn put(bytes: &mut Vec<u8>, value: &[u8]) {
    bytes.put_u8(value.len().min(255) as u8);
    if value.len() >= 255 {
        bytes.put_u32_le(value.len() as u32);
    }
    bytes.put_slice(value);
}

fn take<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let length = match bytes.get_u8() {
        255 => bytes.get_u32_le() as usize,
        short => short.into(),
    };
    bytes.split_off(..length).unwrap_or_default()
}
