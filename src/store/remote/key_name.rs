//! The name of a key in a shared store, which is part of the stored format.

use std::hash::{Hash, Hasher};

use crate::config::KeyId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeyName<'a> {
    /// The prefix, the rule's name and its algorithm.
    pub stem: &'a str,
    /// `None` for the heartbeat's key, whose stem is its whole name.
    pub digest: Option<KeyId>,
    /// Only if the rule has several.
    pub shard: Option<u8>,
}

impl KeyName<'_> {
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let hex =
            |byte: u8| [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[digit as usize]);
        out.extend_from_slice(self.stem.as_bytes());
        if let Some(digest) = self.digest {
            out.extend_from_slice(digest.to_be_bytes().map(hex).as_flattened());
        }
        if let Some(shard) = self.shard {
            out.push(b':');
            out.extend(hex(shard));
        }
    }
}

/// Leaves the long stem out: few rules meet in one batch.
impl Hash for KeyName<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.digest.unwrap_or(0), self.shard).hash(hasher);
    }
}
