//! The blocks of a shard's keys, with the lock-outs in the order in which they end.
//!
//! They are kept in steady time, also where the shard runs on the date. So a block lasts its time,
//! whatever the date does.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::table::Fingerprint;
use crate::algorithm::{Block, DateStep};
use crate::time::Nanos;

#[derive(Default)]
pub(super) struct Blocks {
    /// Of the keys that are blocked, or whose strikes still count.
    by_key: HashMap<Fingerprint, Block>,
    /// Those that have ended are dropped when the list is next read.
    lock_outs: BTreeSet<(Nanos, Fingerprint)>,
    /// From steady time to the shard's, in which all arguments and results are.
    pub to_shard_time: DateStep,
}

impl Blocks {
    #[inline]
    pub(super) fn get(&self, key: Fingerprint) -> Block {
        self.by_key.get(&key).map_or_else(Block::default, |block| block.shifted(self.to_shard_time))
    }

    /// Setting the default removes the key.
    #[inline(never)]
    pub(super) fn set(&mut self, key: Fingerprint, block: Block) {
        if let Some(old) = self.by_key.remove(&key) {
            self.lock_outs.remove(&(old.until, key));
        }
        if block != Block::default() {
            let block = block.shifted(self.to_shard_time.reversed());
            self.by_key.insert(key, block);
            if !block.is_ban {
                self.lock_outs.insert((block.until, key));
            }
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
