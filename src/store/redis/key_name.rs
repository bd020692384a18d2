//! The name of a key in Redis, which is part of the stored format.

use std::hash::{Hash, Hasher};

use crate::config::key_writer::KeyId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct KeyName<'a> {
    pub digest: KeyId,
    /// The prefix, the rule's name and its algorithm.
    pub stem: &'a str,
    /// Only if the rule has several.
    pub shard: Option<u8>,
}

impl KeyName<'_> {
    /// The name of a tenant's recent use of this bucket, or with `None` that of all strangers. The
    /// braces put it in the bucket's cluster slot.
    pub(super) fn write_for_tenant(&self, prefix: &str, tenant: Option<u64>, out: &mut Vec<u8>) {
        out.extend_from_slice(prefix.as_bytes());
        out.push(b'{');
        self.write(out);
        let tenant =
            tenant.map_or_else(|| "strangers".to_owned(), |tenant| format!("{tenant:016x}"));
        out.extend_from_slice(b"}:");
        out.extend_from_slice(tenant.as_bytes());
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let hex =
            |byte: u8| [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[digit as usize]);
        out.extend_from_slice(self.stem.as_bytes());
        out.extend_from_slice(self.digest.to_be_bytes().map(hex).as_flattened());
        if let Some(shard) = self.shard {
            out.push(b':');
            out.extend(hex(shard));
        }
    }
}

/// Leaves the long stem out: few rules meet in one batch.
impl Hash for KeyName<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.digest, self.shard).hash(hasher);
    }
}
