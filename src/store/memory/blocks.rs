//! The blocks of a shard's keys. They are also ordered by their end, for eviction.
//!
//! Blocks are kept in steady (monotonic) time, even in a shard that runs on the date. So a step of the
//! date does not change how long a block lasts.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::table::Fingerprint;
use crate::algorithm::{Block, DateStep};
use crate::time::Nanos;

#[derive(Default)]
pub(super) struct Blocks {
    /// The block of each key that is blocked, or whose strikes still count.
    by_key: HashMap<Fingerprint, Block>,
    /// Each lock-out's end and key. Ended lock-outs are dropped when the set is next read.
    lock_outs: BTreeSet<(Nanos, Fingerprint)>,
    /// Converts steady time to the shard's time, which all arguments and results use.
    pub to_shard_time: DateStep,
}

impl Blocks {
    #[inline]
    pub(super) fn get(&self, key: Fingerprint) -> Block {
        self.by_key.get(&key).map_or_else(Block::default, |block| block.shifted(self.to_shard_time))
    }

    /// Setting `Block::default()` removes the key's block.
    #[inline(never)]
    pub(super) fn set(&mut self, key: Fingerprint, block: Block) {
        if let Some(old) = self.by_key.remove(&key) {
            self.lock_outs.remove(&(old.until, key));
        }
        if block != Block::default() {
            let block = block.shifted(self.to_shard_time.reversed());
            self.by_key.insert(key, block);
            self.lock_outs.insert((block.until, key));
        }
    }

    /// The keys that are locked out at `now`, beginning with the one whose lock-out ends soonest.
    pub(super) fn lock_outs(&mut self, now: Nanos) -> impl ExactSizeIterator<Item = Fingerprint> {
        let now = self.to_shard_time.reversed().shift(now);
        while self.lock_outs.first().is_some_and(|(until, _)| *until <= now) {
            self.lock_outs.pop_first();
        }
        self.lock_outs.iter().map(|(_, key)| *key)
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.by_key.shrink_to_fit();
    }
}
