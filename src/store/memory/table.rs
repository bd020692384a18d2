//! An open-addressing table that is read, and its words swapped, without a lock.
//!
//! A slot's fingerprint and word are one atomic value, so a swap can never land on another key.
//! Only the holder of the shard's lock adds, moves or removes keys, and it empties a slot before it
//! fills another. A reader that comes by in between finds nothing, and looks again under the lock.
//!
//! Safe Rust cannot free an array that others may be reading, so the table keeps the levels that it
//! has outgrown. Each is a quarter of the next, which makes them a third more in all.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::sync::{AtomicU128, AtomicUsize};

const LEVELS: usize = 10;
const FEWEST_SLOTS: usize = 16;

/// 62 bits of a key's hash. Bit 1 is always set, so that no key looks like an empty slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    #[inline]
    pub(super) fn new(hash: u64) -> Self {
        Self(hash & !1 | 2)
    }

    /// From other bits than those that choose the slot.
    #[inline]
    pub(super) fn shard(self, shards: usize) -> usize {
        (self.0 >> 2) as usize & (shards - 1)
    }

    #[inline]
    fn home(self, slots: usize) -> usize {
        ((u128::from(self.0) * slots as u128) >> 64) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(u128);

impl Slot {
    const EMPTY: u128 = 0;
    /// The key's state is under the shard's lock, and the word must not be swapped without it.
    const LOCKED: u128 = 1 << 64;

    #[inline]
    pub(super) fn new(key: Fingerprint, word: u64) -> Self {
        Self(u128::from(key.0) << 64 | u128::from(word))
    }

    pub(super) fn locked(self) -> Self {
        Self(self.0 | Self::LOCKED)
    }

    #[inline]
    pub(super) fn is_locked(self) -> bool {
        self.0 & Self::LOCKED != 0
    }

    #[inline]
    pub(super) fn key(self) -> Fingerprint {
        Fingerprint((self.0 >> 64) as u64 & !1)
    }

    #[inline]
    pub(super) fn word(self) -> u64 {
        self.0 as u64
    }
}

/// Where a key was found, and what stood there.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    cell: &'a AtomicU128,
    index: usize,
    pub slot: Slot,
}

impl Place<'_> {
    /// Fails if anyone has changed the slot since it was read, and then holds what stands there.
    #[inline]
    pub(super) fn try_replace(&mut self, new: Slot) -> bool {
        let swap = self.cell.compare_exchange(self.slot.0, new.0, AcqRel, Acquire);
        swap.map_err(|found| self.slot = Slot(found)).is_ok()
    }

    /// Stops swaps by others, and returns the slot as the last of them left it.
    pub(super) fn lock(&self) -> Slot {
        if self.slot.is_locked() {
            self.slot
        } else {
            Slot(self.cell.fetch_or(Slot::LOCKED, AcqRel))
        }
    }

    /// Only after [`Self::lock`].
    pub(super) fn set(&self, slot: Slot) {
        self.cell.store(slot.0, Release);
    }
}

pub(super) struct Table {
    levels: [OnceLock<Box<[AtomicU128]>>; LEVELS],
    level: AtomicUsize,
    full_size: usize,
    full_level: usize,
}

impl Table {
    /// A table that allocates nothing yet, and will have `size` slots on one of its levels.
    pub(super) fn new(size: usize) -> Self {
        let full_level =
            (1..=LEVELS / 2).take_while(|below| size >> (2 * below) >= FEWEST_SLOTS).count();
        Self { levels: Default::default(), level: AtomicUsize::new(0), full_size: size, full_level }
    }

    #[inline]
    fn cells(&self) -> &[AtomicU128] {
        self.levels.get(self.level.load(Acquire)).and_then(OnceLock::get).map_or(&[], |cells| cells)
    }

    pub(super) fn size(&self) -> usize {
        self.cells().len()
    }

    #[inline(always)]
    pub(super) fn find(&self, key: Fingerprint) -> Option<Place<'_>> {
        let cells = self.cells();
        let mut index = key.home(cells.len());
        for _ in 0..cells.len() {
            let cell = cells.get(index)?;
            let slot = Slot(cell.load(Acquire));
            if slot.key() == key {
                return Some(Place { cell, index, slot });
            }
            if slot.0 == Slot::EMPTY {
                break;
            }
            index = after(index, cells.len());
        }
        None
    }

    /// Every key, starting where `key` belongs.
    pub(super) fn around(&self, key: Fingerprint) -> impl Iterator<Item = Place<'_>> {
        let cells = self.cells();
        let home = key.home(cells.len());
        let places = (home..cells.len()).chain(0..home).map(|index| Place {
            cell: &cells[index],
            index,
            slot: Slot(cells[index].load(Acquire)),
        });
        places.filter(|place| place.slot.0 != Slot::EMPTY)
    }

    /// Under the lock, for a key that is absent, in a table with two empty slots.
    pub(super) fn insert(&self, slot: Slot) -> Place<'_> {
        let cells = self.cells();
        let mut index = slot.key().home(cells.len());
        while cells[index].load(Acquire) != Slot::EMPTY {
            index = after(index, cells.len());
        }
        cells[index].store(slot.0, Release);
        Place { cell: &cells[index], index, slot }
    }

    /// Under the lock. Fails if the key has been used since it was read.
    pub(super) fn remove(&self, mut place: Place<'_>) -> bool {
        if !place.try_replace(Slot(Slot::EMPTY)) {
            return false;
        }
        // Close the gap, or the keys that were pushed past it could no longer be found.
        let cells = self.cells();
        let distance =
            |from: usize, to: usize| if to >= from { to - from } else { to + cells.len() - from };
        let (mut gap, mut index) = (place.index, place.index);
        loop {
            index = after(index, cells.len());
            let slot = Slot(cells[index].load(Acquire));
            if slot.0 == Slot::EMPTY {
                return true;
            }
            if distance(slot.key().home(cells.len()), index) >= distance(gap, index) {
                cells[gap].store(cells[index].swap(Slot::EMPTY, AcqRel), Release);
                gap = index;
            }
        }
    }

    /// Under the lock. Does nothing on the last level.
    pub(super) fn grow(&self) {
        let outgrown = self.cells();
        let level = self.level.load(Acquire) + usize::from(!outgrown.is_empty());
        let Some(next) = self.levels.get(level) else { return };
        // The levels above the full size serve a reload that raises the cap.
        let size = ((self.full_size as u64) << (2 * level)) >> (2 * self.full_level);
        next.get_or_init(|| (0..size).map(|_| AtomicU128::new(Slot::EMPTY)).collect());
        self.level.store(level, Release);
        for cell in outgrown.iter().filter(|cell| cell.load(Acquire) != Slot::EMPTY) {
            self.insert(Slot(cell.swap(Slot::EMPTY, AcqRel)));
        }
    }
}

#[inline]
fn after(index: usize, size: usize) -> usize {
    if index + 1 == size { 0 } else { index + 1 }
}
