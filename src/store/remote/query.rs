//! What a server is asked beside the counts: to read, write and find plain values.
//!
//! All keys of a query begin with one hash tag, so that a cluster has them on one server. A query is safe
//! to run twice.

use std::sync::Arc;

use super::key_name::KeyName;
use crate::config::KeyId;
use crate::error::Error;
use crate::time::Nanos;

/// About how many keys one step of a scan looks at.
pub(crate) const SCAN_STEP: u32 = 1000;

pub(crate) enum Query {
    /// Atomically reads `reads`, and makes the `writes`. If it reads anything, it writes only if the first
    /// value equals `expected`: a compare-and-swap.
    Exchange { reads: Vec<Name>, expected: Vec<u8>, writes: Vec<Write> },
    /// Finds more of the keys that have this stem and a digest. The first step has no cursor.
    Scan { stem: Arc<str>, cursor: Option<Vec<u8>> },
}

/// A [`KeyName`] that owns its stem.
#[derive(Clone)]
pub(crate) struct Name {
    pub stem: Arc<str>,
    pub digest: Option<KeyId>,
    pub shard: Option<u8>,
}

pub(crate) struct Write {
    pub name: Name,
    pub value: Vec<u8>,
    /// The least time that it is kept for.
    pub life: Nanos,
}

pub(crate) enum Answer {
    /// The server's date, and each value as it was before any write. An absent one is empty.
    Values { date: Nanos, values: Vec<Vec<u8>> },
    /// Some keys may have expired, or come twice. The last step has no cursor.
    Keys { digests: Vec<KeyId>, cursor: Option<Vec<u8>> },
    /// The server is healthy, but does not allow a scan.
    Denied(Error),
}

impl Name {
    pub(crate) fn borrow(&self) -> KeyName<'_> {
        KeyName { stem: &self.stem, digest: self.digest, shard: self.shard }
    }
}
