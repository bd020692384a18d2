//! The labels of lock-outs in the store, so that any instance can list those that others have met.
//!
//! A label is only a hint: it outlasts a lock-out that is lifted. The key's own state tells whether it is blocked.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::client::Client;
use super::format::{read_label, write_label};
use crate::config::KeyId;
use crate::error::Error;
use crate::store::blocks::labels::Label;
use crate::store::blocks::rule::RuleBlocks;
use crate::store::remote::query::{Name, Write};

/// The most labels in one query, which holds up the requests behind it.
const STEP: usize = 256;

fn stem(client: &Client, rule: &str) -> Arc<str> {
    client.stem(&format!("labels:{rule}:"))
}

fn name(stem: &Arc<str>, key: KeyId) -> Name {
    Name { stem: Arc::clone(stem), digest: Some(key), shard: None }
}

/// Writes some of the rule's unwritten labels. True if more are left.
pub(super) async fn write_some(
    client: &Client,
    rule: &str,
    blocks: &RuleBlocks,
) -> Result<bool, Error> {
    let some: Vec<(KeyId, Label)> = {
        let labels = blocks.labels();
        let with_label = |key: &KeyId| Some((*key, labels.get(*key)?.clone()));
        labels.unwritten.iter().filter_map(with_label).take(STEP).collect()
    };
    if some.is_empty() {
        return Ok(false);
    }
    let (stem, now) = (stem(client, rule), blocks.now());
    let write = |(key, Label { text, until }): &(KeyId, Label)| Write {
        name: name(&stem, *key),
        value: write_label(text),
        life: until.saturating_sub(now),
    };
    client.exchange(Vec::new(), Vec::new(), some.iter().map(write).collect()).await?;
    let mut labels = blocks.labels();
    for (key, written) in some {
        // A longer lock-out may have come meanwhile.
        if labels.get(key).is_none_or(|label| label.until == written.until) {
            labels.unwritten.remove(&key);
        }
    }
    Ok(!labels.unwritten.is_empty())
}

/// A walk over one rule's stored labels.
pub(crate) struct LabelScan<'a> {
    client: &'a Client,
    stem: Arc<str>,
    cursor: Option<Vec<u8>>,
    has_ended: bool,
}

impl<'a> LabelScan<'a> {
    pub(super) fn new(client: &'a Client, rule: &str) -> Self {
        Self { client, stem: stem(client, rule), cursor: None, has_ended: false }
    }

    /// The next labels, which may be none or repeat earlier ones. `None` at the end.
    pub(crate) async fn next(&mut self) -> Result<Option<BTreeMap<KeyId, Box<str>>>, Error> {
        if self.has_ended {
            return Ok(None);
        }
        let (keys, cursor) = self.client.scan(&self.stem, self.cursor.take()).await?;
        (self.has_ended, self.cursor) = (cursor.is_none(), cursor);
        let mut labels = BTreeMap::new();
        for keys in keys.chunks(STEP) {
            let names = keys.iter().map(|key| name(&self.stem, *key)).collect();
            let (_, values) = self.client.exchange(names, Vec::new(), Vec::new()).await?;
            let texts = values.iter().map(|value| read_label(value));
            labels.extend(
                keys.iter().zip(texts).filter_map(|(key, text)| Some((*key, text?.into()))),
            );
        }
        Ok(Some(labels))
    }
}
