//! The most-refused keys in fixed memory, by the Space-Saving algorithm.
//!
//! A newcomer replaces the key with the lowest count and starts from that count. So a key with more
//! than 1 / capacity of all refusals is always present, and a flood of one-off keys cannot push it out.

use crate::config::key_writer::KeyId;

/// Keys tracked for each one reported.
const SPARE: usize = 8;

#[derive(Debug)]
pub(super) struct TopKeys {
    reported: usize,
    tracked: Vec<Tracked>,
}

#[derive(Debug)]
struct Tracked {
    key: KeyId,
    label: String,
    inherited: u64,
    seen: u64,
}

impl TopKeys {
    pub(super) fn new(reported: usize) -> Self {
        Self { reported, tracked: Vec::new() }
    }

    pub(super) fn count(&mut self, key: KeyId, label: &str) {
        let newcomer = |inherited| Tracked { key, label: label.to_owned(), inherited, seen: 1 };
        let count = |known: &Tracked| known.inherited + known.seen;
        if let Some(known) = self.tracked.iter_mut().find(|known| known.key == key) {
            known.seen += 1;
        } else if self.tracked.len() < self.reported * SPARE {
            self.tracked.push(newcomer(0));
        } else if let Some(least) = self.tracked.iter_mut().min_by_key(|known| count(known)) {
            *least = newcomer(count(least));
        }
    }

    pub(super) fn find(&self, label: &str) -> Vec<KeyId> {
        self.tracked.iter().filter(|known| known.label == label).map(|known| known.key).collect()
    }

    /// The most-refused keys with their counts. A count leaves out `inherited`, so it is never too high.
    pub(super) fn list(&self) -> Vec<(String, u64)> {
        let mut tracked: Vec<_> = self.tracked.iter().collect();
        tracked.sort_by_key(|known| std::cmp::Reverse(known.seen));
        tracked.iter().take(self.reported).map(|known| (known.label.clone(), known.seen)).collect()
    }
}
