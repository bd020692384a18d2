//! An open-addressing table that is read, and its words swapped, without a lock.
//!
//! A cache line holds four keys and their four words, so most look-ups touch one line and take no
//! branch that depends on where the key stands. Only the holder of the shard's lock adds, moves or
//! removes keys. Two things keep a reader from mistaking another key's word for its own:
//!
//! - A slot is locked and emptied, and the table's count of departures raised, before it is filled
//!   again. A reader that sees the count move gives up, and looks again under the lock.
//! - A word is stored masked with its key. A swap that comes after its key has left finds another
//!   value there even if the two words are equal, short of a coincidence like that of two fingerprints.
//!
//! Safe Rust cannot free an array that others may be reading, so the table keeps the levels that it
//! has outgrown. Each is a quarter of the next, which makes them a third more in all.

use std::hint::select_unpredictable;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicU64, AtomicUsize};

const LEVELS: usize = 10;
const FEWEST_SLOTS: usize = 16;
const PER_LINE: usize = 4;

const NO_KEY: u64 = 0;
/// The key's state is under the shard's lock, and the word must not be swapped without it.
const LOCKED: u64 = 1 << 63;

/// 63 bits of a key's hash. The lowest is always set, so that no key looks like an empty slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    #[inline]
    pub(super) fn new(hash: u64) -> Self {
        Self(hash | 1)
    }

    /// From other bits than those that choose the line.
    #[inline]
    pub(super) fn shard(self, shards: usize) -> usize {
        (self.0 >> 1) as usize & (shards - 1)
    }

    #[inline]
    fn home(self, lines: usize) -> usize {
        ((u128::from(self.0) * lines as u128) >> 64) as usize
    }

    #[inline]
    fn mask(self) -> u64 {
        self.0 >> 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub key: Fingerprint,
    stored: u64,
}

impl Slot {
    /// A word beyond 63 bits saturates: as a date, in the year 2262.
    #[inline]
    pub(super) fn new(key: Fingerprint, word: u64) -> Self {
        Self { key, stored: word.min(!LOCKED) ^ key.mask() }
    }

    pub(super) fn locked(self) -> Self {
        Self { stored: self.stored | LOCKED, ..self }
    }

    #[inline]
    pub(super) fn is_locked(self) -> bool {
        self.stored & LOCKED != 0
    }

    #[inline]
    pub(super) fn word(self) -> u64 {
        self.stored & !LOCKED ^ self.key.mask()
    }
}

/// Where a key was found, and what stood there.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    cell: &'a AtomicU64,
    index: usize,
    pub slot: Slot,
}

impl Place<'_> {
    /// Fails if anyone has changed the slot since it was read, and then holds what stands there.
    #[inline]
    pub(super) fn try_replace(&mut self, new: Slot) -> bool {
        let swap = self.cell.compare_exchange(self.slot.stored, new.stored, AcqRel, Acquire);
        swap.map_err(|found| self.slot.stored = found).is_ok()
    }

    /// Stops swaps by others, and returns the slot as the last of them left it.
    pub(super) fn lock(&self) -> Slot {
        if self.slot.is_locked() {
            self.slot
        } else {
            Slot { stored: self.cell.fetch_or(LOCKED, AcqRel), ..self.slot }
        }
    }

    /// Only after [`Self::lock`].
    pub(super) fn set(&self, slot: Slot) {
        self.cell.store(slot.stored, Release);
    }
}

#[repr(align(64))]
struct Line {
    keys: [AtomicU64; PER_LINE],
    words: [AtomicU64; PER_LINE],
}

/// One level. A key stands in the first slot that was free, counting from the start of its home line.
#[derive(Clone, Copy)]
struct Level<'a>(&'a [Line]);

impl<'a> Level<'a> {
    fn slots(self) -> usize {
        self.0.len() * PER_LINE
    }

    fn first_slot_for(self, key: Fingerprint) -> usize {
        key.home(self.0.len()) * PER_LINE
    }

    /// Once round, starting at `first`.
    fn indices(self, first: usize) -> impl Iterator<Item = usize> {
        let slots = self.slots();
        (first..first + slots).map(move |index| if index < slots { index } else { index - slots })
    }

    fn key(self, index: usize) -> &'a AtomicU64 {
        &self.0[index / PER_LINE].keys[index % PER_LINE]
    }

    fn word(self, index: usize) -> &'a AtomicU64 {
        &self.0[index / PER_LINE].words[index % PER_LINE]
    }

    fn place(self, index: usize) -> Option<Place<'a>> {
        let (key, cell) = (self.key(index).load(Acquire), self.word(index));
        let slot = || Slot { key: Fingerprint(key), stored: cell.load(Acquire) };
        (key != NO_KEY).then(|| Place { cell, index, slot: slot() })
    }

    fn fill(self, index: usize, slot: Slot) -> Place<'a> {
        self.key(index).store(slot.key.0, Release);
        self.word(index).store(slot.stored, Release);
        Place { cell: self.word(index), index, slot }
    }
}

/// In this order, so that a small table is found within one cache line.
#[repr(C)]
pub(super) struct Table {
    departures: AtomicUsize,
    level: AtomicUsize,
    levels: [OnceLock<Box<[Line]>>; LEVELS],
    full_lines: usize,
    full_level: usize,
}

impl Table {
    /// A table that allocates nothing yet, and will have `size` slots on one of its levels.
    pub(super) fn new(size: usize) -> Self {
        let full_level =
            (1..=LEVELS / 2).take_while(|below| size >> (2 * below) >= FEWEST_SLOTS).count();
        Self {
            levels: Default::default(),
            level: AtomicUsize::new(0),
            departures: AtomicUsize::new(0),
            full_lines: size.div_ceil(PER_LINE),
            full_level,
        }
    }

    #[inline]
    fn current(&self) -> Level<'_> {
        let lines = self.levels.get(self.level.load(Acquire)).and_then(OnceLock::get);
        Level(lines.map_or(&[], |lines| lines))
    }

    pub(super) fn size(&self) -> usize {
        self.current().slots()
    }

    /// Without the lock, a word is its key's only if this is the same before and after it was read.
    #[inline]
    pub(super) fn departures(&self) -> usize {
        self.departures.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn find(&self, key: Fingerprint) -> Option<Place<'_>> {
        let Level(lines) = self.current();
        let home = key.home(lines.len());
        let mut number = home;
        loop {
            let Line { keys, words } = lines.get(number)?;
            let keys = keys.each_ref().map(|key| key.load(Acquire));
            let column = (0..PER_LINE).fold(PER_LINE, |found, column| {
                select_unpredictable(keys[column] == key.0, column, found)
            });
            if let Some(cell) = words.get(column) {
                let slot = Slot { key, stored: cell.load(Acquire) };
                return Some(Place { cell, index: number * PER_LINE + column, slot });
            }
            number = if number + 1 == lines.len() { 0 } else { number + 1 };
            if keys[PER_LINE - 1] == NO_KEY || number == home {
                return None;
            }
        }
    }

    /// Under the lock. The keys in so many `slots`, starting where `key` belongs.
    pub(super) fn around(&self, key: Fingerprint, slots: usize) -> impl Iterator<Item = Place<'_>> {
        let level = self.current();
        let indices = level.indices(level.first_slot_for(key)).take(slots);
        indices.filter_map(move |index| level.place(index))
    }

    /// Under the lock, for a key that is absent. `None` if the table is full.
    pub(super) fn insert(&self, slot: Slot) -> Option<Place<'_>> {
        let level = self.current();
        let mut indices = level.indices(level.first_slot_for(slot.key));
        let free = indices.find(|index| level.key(*index).load(Acquire) == NO_KEY)?;
        Some(level.fill(free, slot))
    }

    /// Under the lock. Fails if the key has been used since it was read.
    pub(super) fn remove(&self, mut place: Place<'_>) -> bool {
        if !place.try_replace(place.slot.locked()) {
            return false;
        }
        let level = self.current();
        self.vacate(level, place);
        // Close the gap, or the keys that were pushed past it could no longer be found.
        let distance = |from: usize, to: usize| (to + level.slots() - from) % level.slots();
        let mut gap = place.index;
        for next in level.indices(gap).skip(1).map_while(|index| level.place(index)) {
            if distance(level.first_slot_for(next.slot.key), next.index)
                >= distance(gap, next.index)
            {
                level.fill(gap, self.vacate(level, next));
                gap = next.index;
            }
        }
        true
    }

    fn vacate(&self, level: Level<'_>, place: Place<'_>) -> Slot {
        let slot = place.lock();
        level.key(place.index).store(NO_KEY, Release);
        self.departures.store(self.departures.load(Relaxed).wrapping_add(1), Release);
        slot
    }

    /// Under the lock. Does nothing on the last level.
    pub(super) fn grow(&self) {
        let outgrown = self.current();
        let level = self.level.load(Acquire) + usize::from(outgrown.slots() > 0);
        let Some(next) = self.levels.get(level) else { return };
        // The levels above the full size serve a reload that raises the cap.
        let lines = ((self.full_lines as u64) << (2 * level)) >> (2 * self.full_level);
        let empty = |_| Line {
            keys: [NO_KEY; PER_LINE].map(AtomicU64::new),
            words: [LOCKED; PER_LINE].map(AtomicU64::new),
        };
        next.get_or_init(|| (0..lines).map(empty).collect());
        self.level.store(level, Release);
        for place in (0..outgrown.slots()).filter_map(|index| outgrown.place(index)) {
            self.insert(place.lock());
        }
    }
}
