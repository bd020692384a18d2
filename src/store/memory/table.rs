//! An open-addressing hash table. Look-ups, and compare-and-swap on a key's word of state, need no lock.
//!
//! A cache line holds four keys and their four words, so most look-ups touch one line. Only the
//! holder of the shard's lock adds, moves or removes keys.
//!
//! # Why a reader never takes another key's word for its own
//!
//! A reader finds a key, loads the word beside it, and later swaps that word. Meanwhile the key
//! may leave and another take its place. There are two gaps, and a guard for each:
//!
//! 1. *Between finding the key and loading the word.* The writer sets `LOCKED` in the word and
//!    raises `departures` before it stores a new word, all with `Release`. A reader loads
//!    `departures` before the key and again after the word, all with `Acquire`. If it loaded the
//!    new word, it therefore also sees the higher count, gives up, and takes the lock.
//! 2. *Between loading the word and swapping it.* A word is stored XORed with a hash of its key.
//!    So the swap finds a different value and fails, even if both keys have the same state, short
//!    of a coincidence as rare as two equal fingerprints.
//!
//! # Growth
//!
//! Safe Rust cannot free an array that others may be reading. So the table is a list of segments
//! that are never replaced. To grow, it adds one and puts every key in its new place. A reader that
//! misses its key meanwhile takes the lock, as it does for any key that it cannot find.

use std::hint::select_unpredictable;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicU64, AtomicUsize};

/// Enough for 16 million slots.
const MAX_SEGMENTS: usize = 36;
/// The first segment's length in cache lines. The loom tests need a small one, to finish in seconds.
const FIRST_SEGMENT: usize = if cfg!(test) { 1 } else { 8 };
const SLOTS_PER_LINE: usize = 4;
const NO_KEY: u64 = 0;
const FINGERPRINT_BITS: u64 = u64::MAX << PlanTag::BITS;
/// Set in a word that only the holder of the shard's lock may change. It stays set while the key has waiters,
/// holds, a block or state beyond the word, so that no request can bypass those without the lock.
const LOCKED: u64 = 1 << 63;

/// Identifies the numbers that a key's state is counted in: the rule's own, or a plan's.
pub(super) type PlanTag = u16;

/// The upper 48 bits of a key's hash, followed by zeros. The hash's lower bits choose the shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    /// A fingerprint is never 0, since 0 marks an empty slot.
    #[inline]
    pub(super) fn new(hash: u64) -> Self {
        Self((hash & FINGERPRINT_BITS).max(1 << PlanTag::BITS))
    }

    fn home_line(self, lines: usize) -> usize {
        ((u128::from(self.0) * lines as u128) >> 64) as usize
    }
}

/// The contents of one slot, as they are stored.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    /// The fingerprint, and below it the plan's tag.
    key: u64,
    masked_word: u64,
}

impl Entry {
    #[inline]
    pub(super) fn new(key: Fingerprint, tag: PlanTag, word: u64) -> Self {
        Self { key: key.0 | u64::from(tag), masked_word: 0 }.with_word(word)
    }

    /// This slot, unlocked and with a new word. A word beyond 63 bits saturates: as a date, in the year 2262.
    #[inline]
    pub(super) fn with_word(self, word: u64) -> Self {
        Self { masked_word: word.min(!LOCKED) ^ self.mask(), ..self }
    }

    pub(super) fn locked(self) -> Self {
        Self { masked_word: self.masked_word | LOCKED, ..self }
    }

    pub(super) fn fingerprint(self) -> Fingerprint {
        Fingerprint(self.key & FINGERPRINT_BITS)
    }

    pub(super) fn tag(self) -> PlanTag {
        self.key as PlanTag
    }

    pub(super) fn needs_lock(self) -> bool {
        self.masked_word & LOCKED != 0
    }

    pub(super) fn word(self) -> u64 {
        self.masked_word & !LOCKED ^ self.mask()
    }

    /// The hash that the word is XORed with. Multiplying spreads a change of the tag alone over all bits.
    fn mask(self) -> u64 {
        self.key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1
    }
}

/// A slot's position, and its contents when it was read.
#[derive(Clone, Copy)]
pub(super) struct EntryRef<'a> {
    line: &'a Line,
    pub index: usize,
    pub entry: Entry,
}

impl<'a> EntryRef<'a> {
    #[inline]
    fn read(line: &'a Line, index: usize, key: u64) -> Self {
        let masked_word = line.words[index % SLOTS_PER_LINE].load(Acquire);
        Self { line, index, entry: Entry { key, masked_word } }
    }

    /// Compare-and-swap. Fails if the word has changed since it was read, and then updates `self.entry`.
    #[inline]
    pub(super) fn try_replace(&mut self, new: Entry) -> bool {
        let old = self.entry.masked_word;
        let swap = self.word().compare_exchange(old, new.masked_word, AcqRel, Acquire);
        self.entry.masked_word = swap.map_or_else(|current| current, |_| new.masked_word);
        swap.is_ok()
    }

    /// Sets `LOCKED`, which stops other threads' swaps, and reads the word as the last swap left it.
    #[inline]
    pub(super) fn lock(&mut self) {
        if !self.entry.needs_lock() {
            self.entry.masked_word = self.word().fetch_or(LOCKED, AcqRel) | LOCKED;
        }
    }

    fn key(&self) -> &AtomicU64 {
        &self.line.keys[self.index % SLOTS_PER_LINE]
    }

    fn word(&self) -> &AtomicU64 {
        &self.line.words[self.index % SLOTS_PER_LINE]
    }
}

#[repr(align(64))]
struct Line {
    keys: [AtomicU64; SLOTS_PER_LINE],
    words: [AtomicU64; SLOTS_PER_LINE],
}

/// Linear probing: a key is in the first slot that was free, counting from the start of its home line.
#[repr(C)]
pub(super) struct Table {
    departures: AtomicUsize,
    /// How many lines are in use. They fill a whole number of segments.
    lines: AtomicUsize,
    /// Segments have 8, 8, 16, 16, 32, … lines, so each soon adds only a third or a half to the table.
    segments: [OnceLock<Box<[Line]>>; MAX_SEGMENTS],
}

/// The index of the segment that holds `line`, and the line's offset in it.
#[inline]
fn locate(line: usize) -> (usize, usize) {
    // Counted from 16, segments begin at 16, 24, 32, 48, 64, …: the two leading bits name the segment.
    let number = line + 2 * FIRST_SEGMENT;
    let shift = (number >> 1 | 1).ilog2() as usize;
    let segment = 2 * (shift - FIRST_SEGMENT.ilog2() as usize) + (number >> shift) - 2;
    (segment, number & ((1 << shift) - 1))
}

impl Table {
    pub(super) fn new() -> Self {
        let segments = [const { OnceLock::new() }; MAX_SEGMENTS];
        Self { departures: AtomicUsize::new(0), lines: AtomicUsize::new(0), segments }
    }

    pub(super) fn slots(&self) -> usize {
        self.lines.load(Acquire) * SLOTS_PER_LINE
    }

    /// How many times a key has left its slot. See the module's first guard.
    #[inline]
    pub(super) fn departures(&self) -> usize {
        self.departures.load(Acquire)
    }

    #[inline]
    fn line(&self, number: usize) -> Option<&Line> {
        let (segment, offset) = locate(number);
        self.segments.get(segment)?.get()?.get(offset)
    }

    /// The key, under whichever plan it has.
    #[inline]
    pub(super) fn find(&self, key: Fingerprint) -> Option<EntryRef<'_>> {
        let (line, index) = self.search(key, |stored| stored & FINGERPRINT_BITS == key.0)?;
        Some(EntryRef::read(line, index, line.keys[index % SLOTS_PER_LINE].load(Acquire)))
    }

    /// The key, if it has the plan with this tag.
    #[inline(always)]
    pub(super) fn find_tagged(&self, key: Fingerprint, tag: PlanTag) -> Option<EntryRef<'_>> {
        let wanted = Entry::new(key, tag, 0).key;
        let (line, index) = self.search(key, |stored| stored == wanted)?;
        Some(EntryRef::read(line, index, wanted))
    }

    #[inline(always)]
    fn search(&self, key: Fingerprint, is_wanted: impl Fn(u64) -> bool) -> Option<(&Line, usize)> {
        let lines = self.lines.load(Acquire);
        let home = key.home_line(lines);
        let mut number = home;
        loop {
            let line = self.line(number)?;
            let keys = line.keys.each_ref().map(|key| key.load(Acquire));
            // The key's column is random, so a branch on it would often be mispredicted.
            let column = (0..SLOTS_PER_LINE).fold(SLOTS_PER_LINE, |found, column| {
                select_unpredictable(is_wanted(keys[column]), column, found)
            });
            if column < SLOTS_PER_LINE {
                return Some((line, number * SLOTS_PER_LINE + column));
            }
            number = if number + 1 >= lines { 0 } else { number + 1 };
            if keys[SLOTS_PER_LINE - 1] == NO_KEY || number == home {
                return None;
            }
        }
    }
}

/// The caller of these methods must hold the shard's lock.
impl Table {
    /// The key at `index`, unless that slot is empty.
    pub(super) fn get(&self, index: usize) -> Option<EntryRef<'_>> {
        Some(self.slot(index)).filter(|found| found.entry.key != NO_KEY)
    }

    fn slot(&self, index: usize) -> EntryRef<'_> {
        let line = self.line(index / SLOTS_PER_LINE).expect("an index is within the table");
        EntryRef::read(line, index, line.keys[index % SLOTS_PER_LINE].load(Acquire))
    }

    fn home_slot(&self, key: Fingerprint) -> usize {
        key.home_line(self.lines.load(Acquire)) * SLOTS_PER_LINE
    }

    /// Every index once, starting where `key` belongs.
    pub(super) fn probe(&self, key: Fingerprint) -> impl Iterator<Item = usize> + use<> {
        let home = self.home_slot(key);
        (home..self.slots()).chain(0..home)
    }

    /// Adds a key that is absent, to a table that has room.
    pub(super) fn insert(&self, entry: Entry) -> EntryRef<'_> {
        let mut slots = self.probe(entry.fingerprint()).map(|index| self.slot(index));
        let free = slots.find(|found| found.entry.key == NO_KEY).expect("the table is never full");
        self.set(free, entry);
        EntryRef { entry, ..free }
    }

    /// Overwrites a slot that is locked or empty.
    #[inline]
    pub(super) fn set(&self, found: EntryRef<'_>, entry: Entry) {
        debug_assert!(found.entry.needs_lock(), "a swap by another thread would be lost");
        if found.entry.key != entry.key {
            found.key().store(entry.key, Release);
            if found.entry.key != NO_KEY {
                self.departures.store(self.departures.load(Relaxed).wrapping_add(1), Release);
            }
        }
        found.word().store(entry.masked_word, Release);
    }

    /// Empties a slot, and returns what it held. An empty slot's word stays locked.
    fn vacate(&self, mut found: EntryRef<'_>) -> Entry {
        let was_locked = found.entry.needs_lock();
        found.lock();
        self.set(found, Entry { key: NO_KEY, masked_word: LOCKED });
        if was_locked { found.entry } else { found.entry.with_word(found.entry.word()) }
    }

    /// Removes a key. Later keys move back to close the gap, or a search would stop before them.
    /// `moved` is told each one's old and new index.
    pub(super) fn remove(&self, found: EntryRef<'_>, mut moved: impl FnMut(usize, usize)) {
        self.vacate(found);
        let slots = self.slots();
        let distance = |from, to| if to >= from { to - from } else { to + slots - from };
        let mut gap = found.index;
        for next in (gap + 1..slots).chain(0..gap).map_while(|index| self.get(index)) {
            let home = self.home_slot(next.entry.fingerprint());
            if distance(home, next.index) >= distance(gap, next.index) {
                self.set(self.slot(gap), self.vacate(next));
                moved(next.index, gap);
                gap = next.index;
            }
        }
    }

    /// The smallest size, in slots, of at least `slots`. `None` if the table cannot be so large.
    pub(super) fn size_for(slots: usize) -> Option<usize> {
        let (last_segment, _) = locate(slots.saturating_sub(1) / SLOTS_PER_LINE);
        let lines: usize = (0..=last_segment).map(segment_len).sum();
        (last_segment < MAX_SEGMENTS).then_some(lines * SLOTS_PER_LINE)
    }

    /// Changes to a size from [`Self::size_for`]. `moved` is told each key's old and new index.
    pub(super) fn resize(&self, slots: usize, mut moved: impl FnMut(usize, usize)) {
        let keys = (0..self.slots()).filter_map(|index| self.get(index));
        let keys: Vec<_> = keys.map(|found| (found.index, self.vacate(found))).collect();
        let empty_line = |_| Line {
            keys: [NO_KEY; SLOTS_PER_LINE].map(AtomicU64::new),
            words: [LOCKED; SLOTS_PER_LINE].map(AtomicU64::new),
        };
        let lines = slots / SLOTS_PER_LINE;
        for segment in 0..=locate(lines - 1).0 {
            let new_segment = || (0..segment_len(segment)).map(empty_line).collect();
            self.segments[segment].get_or_init(new_segment);
        }
        self.lines.store(lines, Release);
        for (index, entry) in keys {
            moved(index, self.insert(entry).index);
        }
    }
}

fn segment_len(segment: usize) -> usize {
    FIRST_SEGMENT << (segment / 2)
}
