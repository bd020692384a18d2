//! The keys of the table's rows, which are part of the stored format: see docs/database-format.md.

use sha2::{Digest, Sha256};

use crate::store::remote::key_name::KeyName;

/// Its row holds the table's format number. All other keys are longer.
pub(super) const FORMAT: &[u8] = b"format";
/// It never has a row. A new connection deletes it, to learn whether it may.
pub(super) const PROBE: &[u8] = b"probe";

const STEM_BYTES: usize = 8;

/// The row's key for each name. A batch has few stems, and each is hashed once.
pub(super) fn of_all<'a>(names: impl Iterator<Item = KeyName<'a>>) -> Vec<Vec<u8>> {
    let mut stems = foldhash::HashMap::default();
    let key_of = |name: KeyName<'a>| {
        let stem = stems.entry(name.stem).or_insert_with(|| Sha256::digest(name.stem));
        let mut key = Vec::with_capacity(STEM_BYTES + 18);
        key.extend_from_slice(&stem[..STEM_BYTES]);
        key.extend(name.digest.into_iter().flat_map(u128::to_be_bytes));
        key.extend(name.shard.into_iter().flat_map(|shard| [b's', shard]));
        key
    };
    names.map(key_of).collect()
}

/// What all keys of its rule begin with. `None` for the heartbeat's key.
pub(super) fn stem_of_rule(key: &[u8]) -> Option<&[u8]> {
    (key.len() > STEM_BYTES).then(|| &key[..STEM_BYTES])
}

/// The key of a tenant's recent use of a `bucket`. `None` stands for all new tenants together.
pub(super) fn of_tenant(bucket: &[u8], tenant: Option<u64>) -> Vec<u8> {
    let mut key = [bucket, b"t"].concat();
    key.extend(tenant.into_iter().flat_map(u64::to_be_bytes));
    key
}
