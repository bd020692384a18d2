//! Finding expired rows, by walking round the table in the order of its keys.
//!
//! An index on the expiry would find them at once, but nearly every decision would have to update it.

use std::hash::{BuildHasher, RandomState};

use super::interface::{BoxError, Database};
use super::row_key;
use crate::time::{Nanos, SECOND};

/// How many rows are looked at for each that is inserted. Under keys that come and go, at most about half
/// of the table has then expired.
const ROWS_PER_INSERT: u32 = 4;
/// One stretch is listed when this many rows are due, or a second after the last.
const SHORT_STRETCH: u32 = 256;
const LONG_STRETCH: u32 = 2048;

pub(super) struct Sweep {
    after: Vec<u8>,
    has_met_rule: bool,
    /// How many rows are to be looked at.
    due: u32,
    /// The database's time at the last transaction, and at the last stretch.
    now: i64,
    listed_at: i64,
    was_mostly_expired: bool,
}

fn random_bytes() -> [u8; 8] {
    RandomState::new().hash_one(()).to_be_bytes()
}

impl Sweep {
    pub(super) fn new(now: i64) -> Self {
        let after = random_bytes().into();
        Self { after, has_met_rule: false, due: 0, now, listed_at: now, was_mostly_expired: false }
    }

    pub(super) fn note_transaction(&mut self, now: i64, inserted: usize) {
        self.now = now;
        self.due = self.due.saturating_add(ROWS_PER_INSERT * inserted as u32);
    }

    /// The expired keys in the next stretch, if one is due. They may be written again before they are locked.
    pub(super) async fn expired_keys(
        &mut self,
        database: &impl Database,
        keys_of_batch: &[Vec<u8>],
    ) -> Result<Vec<Vec<u8>>, BoxError> {
        // Processes that live briefly must sweep too, and not all the same rows. So each begins with its first
        // request, anywhere among the keys of that rule.
        if !self.has_met_rule
            && let Some(stem) = keys_of_batch.iter().find_map(|key| row_key::stem_of_rule(key))
        {
            self.after = [stem, &random_bytes()].concat();
            (self.has_met_rule, self.due) = (true, SHORT_STRETCH);
        }
        let waited: Nanos = self.now.abs_diff(self.listed_at).saturating_mul(1_000);
        if self.due < SHORT_STRETCH && waited < SECOND {
            return Ok(Vec::new());
        }
        let least = if self.was_mostly_expired { LONG_STRETCH } else { SHORT_STRETCH };
        let limit = self.due.clamp(least, LONG_STRETCH);
        let mut listed = database.list(&self.after, limit).await?;
        let count = listed.len();
        let is_at_end = count < limit as usize;
        self.after = if is_at_end { Vec::new() } else { listed[count - 1].0.clone() };
        listed.retain(|(_, expires_at)| *expires_at <= self.now);
        self.was_mostly_expired = listed.len() * 2 > count;
        (self.due, self.listed_at) = (self.due.saturating_sub(limit), self.now);
        Ok(listed.into_iter().map(|(key, _)| key).collect())
    }
}
