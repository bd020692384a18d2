//! Answering a [`Query`] from the table.

use super::interface::{BoxError, Database, Row};
use super::row_key;
use super::sweep::Sweep;
use crate::config::KeyId;
use crate::store::remote::key_name::KeyName;
use crate::store::remote::query::{Answer, Name, Query, SCAN_STEP, Write};

pub(super) async fn answer(
    database: &impl Database,
    query: &Query,
    sweep: &mut Sweep,
) -> Result<Answer, BoxError> {
    match query {
        Query::Exchange { reads, expected, writes } => {
            exchange(database, reads, expected, writes, sweep).await
        }
        Query::Scan { stem, cursor } => scan(database, stem, cursor.as_deref()).await,
    }
}

async fn exchange(
    database: &impl Database,
    reads: &[Name],
    expected: &[u8],
    writes: &[Write],
    sweep: &mut Sweep,
) -> Result<Answer, BoxError> {
    let read_keys = row_key::of_all(reads.iter().map(Name::borrow));
    let written_keys = row_key::of_all(writes.iter().map(|write| write.name.borrow()));
    let mut keys = [&read_keys[..], &written_keys].concat();
    keys.sort_unstable();
    keys.dedup();
    let (mut transaction, now, found) = database.read(&keys).await?;
    let (live, expired): (Vec<_>, Vec<_>) = found.into_iter().partition(|row| row.expires_at > now);
    let live: foldhash::HashMap<_, _> = live.into_iter().map(|row| (row.key, row.value)).collect();
    let values: Vec<_> =
        read_keys.iter().map(|key| live.get(key).cloned().unwrap_or_default()).collect();

    let mut rows = Vec::new();
    if values.first().is_none_or(|first| first == expected) {
        rows.extend(written_keys.into_iter().zip(writes).map(
            |(key, Write { value, life, .. })| Row {
                key,
                value: value.clone(),
                expires_at: now + life.div_ceil(1_000) as i64 + 1,
            },
        ));
    }
    sweep.note_transaction(now, rows.iter().filter(|row| !live.contains_key(&row.key)).count());
    // A database may lock a key that has no row by inserting an expired one. Those must not pile up.
    let is_rewritten = |key: &Vec<u8>| rows.iter().any(|row| row.key == *key);
    let deleted: Vec<_> =
        expired.into_iter().map(|row| row.key).filter(|key| !is_rewritten(key)).collect();
    if !rows.is_empty() || !deleted.is_empty() {
        database.write(&mut transaction, rows, deleted).await?;
    }
    database.commit(transaction).await?;
    Ok(Answer::Values { date: u64::try_from(now)?.saturating_mul(1_000), values })
}

async fn scan(
    database: &impl Database,
    stem: &str,
    cursor: Option<&[u8]>,
) -> Result<Answer, BoxError> {
    let start = row_key::of_all([KeyName { stem, digest: None, shard: None }].into_iter()).concat();
    let mut listed = database.list(cursor.unwrap_or(&start), SCAN_STEP).await?;
    listed.retain(|(key, _)| key.starts_with(&start));
    let digest =
        |(key, _): &(Vec<u8>, i64)| key[start.len()..].try_into().ok().map(KeyId::from_be_bytes);
    let digests = listed.iter().filter_map(digest).collect();
    let is_full = listed.len() == SCAN_STEP as usize;
    Ok(Answer::Keys { digests, cursor: listed.pop().filter(|_| is_full).map(|(key, _)| key) })
}
