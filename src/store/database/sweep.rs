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
/// The walk jumps to the keys of each new rule, up to this many. With no bound, a stream of new rules would keep
/// it from ever reaching the end of the table.
const MAX_JUMPS: usize = 32;

pub(super) struct Sweep {
    after: Vec<u8>,
    /// The key prefixes of the rules that the walk has jumped to.
    stems_met: foldhash::HashSet<Vec<u8>>,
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
        let (after, stems_met) = (random_bytes().into(), Default::default());
        Self { after, stems_met, due: 0, now, listed_at: now, was_mostly_expired: false }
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
        // Processes that live briefly must sweep too, and not all the same rows. So a rule's first request
        // begins a stretch anywhere among that rule's keys.
        let stems = keys_of_batch.iter().filter_map(|key| row_key::stem_of_rule(key));
        let new_stems = stems.filter(|stem| !self.stems_met.contains(*stem));
        let random = RandomState::new();
        if self.stems_met.len() < MAX_JUMPS
            && let Some(stem) = new_stems.min_by_key(|stem| random.hash_one(stem))
        {
            self.after = [stem, &random_bytes()].concat();
            self.due = self.due.max(SHORT_STRETCH);
            self.stems_met.insert(stem.to_vec());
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
