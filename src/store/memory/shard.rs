//! A part of one rule's keys, and the lock under which keys come and go.

use std::collections::hash_map::{self, HashMap, OccupiedEntry};
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::FixedState;

use super::entry::{Entry, Visit};
use super::stats::TableStats;
use super::sync::{Mutex, MutexGuard, lock};
use super::table::{Fingerprint, Place, Slot, Table};
use crate::algorithm::Algorithm;
use crate::sync::Padded;
use crate::time::{Nanos, SECOND};

/// How many keys a newcomer looks at, to reclaim or to forget.
const SAMPLE: usize = 8;
/// How many slots it looks at to reclaim, so that a table left empty by a flood is not searched whole.
const NEARBY: usize = 64;
/// How far it looks for a key that has no waiters or slots.
const LONGEST_SEARCH: usize = 1024;
/// A recovered key stays this long, so that a regular client keeps its slot and needs no lock.
const LINGER: Nanos = 10 * SECOND;

/// Aligned, so that taking the lock disturbs no reader of a table. The spacer makes its size an odd
/// number of such lines: at a power of two, all shards' tables would compete for a few cache sets.
pub(super) struct Shard {
    pub table: Table,
    state: Padded<Mutex<State>>,
    _spacer: Padded<u8>,
}

struct State {
    /// The numbers that the words are written in.
    algorithm: Algorithm,
    entries: HashMap<Fingerprint, Entry, FixedState>,
    keys: usize,
    latest: Nanos,
    last_id: u64,
}

/// The slots that hold `keys` keys at a load of 69%: 31 bytes each, outgrown levels included.
fn slots_for(keys: usize) -> usize {
    keys + keys / 20 * 9 + 12
}

impl Shard {
    pub(super) fn new(algorithm: Algorithm, max_keys: usize) -> Self {
        let state =
            State { algorithm, entries: HashMap::default(), keys: 0, latest: 0, last_id: 0 };
        Self {
            table: Table::new(slots_for(max_keys)),
            state: Padded(Mutex::new(state)),
            _spacer: Padded(0),
        }
    }

    pub(super) fn lock<'a>(&'a self, census: &'a TableStats) -> Locked<'a> {
        let mut state = lock(&self.state.0);
        let reading = if state.algorithm.follows_calendar() {
            census.clock.calendar_now()
        } else {
            census.clock.now()
        };
        state.latest = state.latest.max(reading);
        Locked { now: state.latest, table: &self.table, census, state }
    }
}

pub(super) struct Locked<'a> {
    now: Nanos,
    table: &'a Table,
    census: &'a TableStats,
    state: MutexGuard<'a, State>,
}

impl<'a> Locked<'a> {
    pub(super) fn has(&self, key: Fingerprint) -> bool {
        self.table.find(key).is_some()
    }

    /// Finds the key, or adds it as one never seen. `None` if there is no room.
    pub(super) fn place(&mut self, key: Fingerprint) -> Option<Place<'a>> {
        self.table.find(key).or_else(|| self.add(key))
    }

    fn add(&mut self, key: Fingerprint) -> Option<Place<'a>> {
        self.make_room(key)?;
        self.state.keys += 1;
        let slot = Slot::new(key, word_for(&self.state.algorithm, self.now));
        self.table.insert(match self.state.algorithm {
            Algorithm::Bucket(bucket) => {
                Slot::new(key, slot.word().max(bucket.first_full_at(self.census.made_at)))
            }
            _ => slot.locked(),
        })
    }

    /// Runs `change` on the key's whole state, under the numbers of `plan` or else the rule's.
    pub(super) fn update<R>(
        &mut self,
        key: Fingerprint,
        plan: Option<&Algorithm>,
        change: impl FnOnce(&mut Entry, &Visit) -> R,
    ) -> Option<R> {
        let found = self.table.find(key);
        let place = found.or_else(|| self.add(key))?;
        let slot = place.lock();
        let visit = self.visit(plan);
        let State { algorithm: own, entries, .. } = &mut *self.state;
        let mut entry = match entries.entry(key) {
            hash_map::Entry::Occupied(entry) => entry,
            vacant => vacant.insert_entry(Entry::of(
                found.map(|_| slot),
                own,
                &visit,
                self.census.made_at,
            )),
        };
        let was_open = entry.get().is_open_breaker();
        let result = change(entry.get_mut(), &visit);
        self.census.note_breaker(was_open, entry.get().is_open_breaker());
        write_back(place, entry, own, self.now);
        Some(result)
    }

    /// Runs `look` on the key's state, and adds no key.
    pub(super) fn inspect<R>(
        &mut self,
        key: Fingerprint,
        plan: Option<&Algorithm>,
        look: impl FnOnce(&mut Entry, &Visit) -> R,
    ) -> R {
        let visit = self.visit(plan);
        if let Some(entry) = self.state.entries.get_mut(&key) {
            return look(entry, &visit);
        }
        let slot = self.table.find(key).map(|place| place.slot);
        look(&mut Entry::of(slot, &self.state.algorithm, &visit, self.census.made_at), &visit)
    }

    /// Rewrites every key for new numbers. `successor` gives those that replace a key's present ones.
    pub(super) fn convert(
        &mut self,
        to: Algorithm,
        successor: impl Fn(&Algorithm) -> Option<Algorithm>,
    ) {
        let from = std::mem::replace(&mut self.state.algorithm, to);
        for place in self.table.around(Fingerprint::new(0), usize::MAX) {
            let slot = place.lock();
            if let hash_map::Entry::Occupied(mut entry) = self.state.entries.entry(slot.key) {
                entry.get_mut().convert(self.now, &successor);
                write_back(place, entry, &to, self.now);
            } else if let (Algorithm::Bucket(from), Algorithm::Bucket(to)) = (from, to) {
                place.set(Slot::new(slot.key, from.convert(slot.word(), self.now, &to)));
            }
        }
    }

    fn visit(&mut self, plan: Option<&Algorithm>) -> Visit {
        self.state.last_id += 1;
        Visit {
            now: self.now,
            algorithm: *plan.unwrap_or(&self.state.algorithm),
            id: self.state.last_id,
        }
    }

    /// Samples beside the newcomer's own slot, which keeps the table evenly filled.
    fn make_room(&mut self, newcomer: Fingerprint) -> Option<()> {
        let long_ago = word_for(&self.state.algorithm, self.now.saturating_sub(LINGER));
        while let Some(idle) = self
            .table
            .around(newcomer, NEARBY)
            .take(SAMPLE)
            .find(|place| place.slot.word() < long_ago)
        {
            if self.remove(idle) {
                self.census.keys.0.fetch_sub(1, Relaxed);
            }
        }
        let max_keys = self.census.max_keys.load(Relaxed);
        let size = self.table.size();
        if (self.state.keys + 2) * 5 > size * 3
            && size < slots_for(max_keys.div_ceil(self.census.shards))
        {
            self.table.grow();
        }
        let has_slot = (self.state.keys + 2) * 10 <= self.table.size() * 9;
        if has_slot
            && self
                .census
                .keys
                .0
                .fetch_update(Relaxed, Relaxed, |keys| (keys < max_keys).then_some(keys + 1))
                .is_ok()
        {
            return Some(());
        }
        // After a reload has lowered the cap, a shard may have nobody to displace. Others displace two.
        if self.state.keys == 0 {
            self.census.keys.0.fetch_add(1, Relaxed);
            return Some(());
        }
        if self.census.keys.0.load(Relaxed) > max_keys
            && self.state.keys > 1
            && self.forget_one(newcomer).is_some()
        {
            self.census.keys.0.fetch_sub(1, Relaxed);
        }
        self.forget_one(newcomer)
    }

    fn forget_one(&mut self, newcomer: Fingerprint) -> Option<()> {
        loop {
            let nearby = self.table.around(newcomer, usize::MAX).take(LONGEST_SEARCH);
            let sample =
                nearby.filter_map(|place| Some((self.weight(place.slot)?, place))).take(SAMPLE);
            let (_, soonest) = sample.min_by_key(|(weight, place)| (*weight, place.slot.word()))?;
            if !self.remove(soonest) {
                continue;
            }
            if soonest.slot.word() > word_for(&self.state.algorithm, self.now) {
                self.census.note_forgotten();
            }
            return Some(());
        }
    }

    /// `None` for a key that must stay.
    fn weight(&self, slot: Slot) -> Option<u64> {
        let entry = slot.is_locked().then(|| self.state.entries.get(&slot.key)).flatten();
        entry.map_or(Some(0), |entry| (!entry.is_in_use(self.now)).then(|| entry.weight(self.now)))
    }

    fn remove(&mut self, place: Place<'_>) -> bool {
        let removed = self.table.remove(place);
        self.state.keys -= usize::from(removed);
        if place.slot.is_locked()
            && self
                .state
                .entries
                .remove(&place.slot.key)
                .is_some_and(|entry| entry.is_open_breaker())
        {
            self.census.open_breakers.fetch_sub(1, Relaxed);
        }
        removed
    }
}

/// Gives a locked slot its word: the whole state where that fits, and else the time of recovery.
fn write_back(
    place: Place<'_>,
    entry: OccupiedEntry<'_, Fingerprint, Entry>,
    own: &Algorithm,
    now: Nanos,
) {
    let key = place.slot.key;
    if let Some(word) = entry.get().as_word(own) {
        place.set(Slot::new(key, word));
        entry.remove();
    } else {
        place.set(Slot::new(key, word_for(own, entry.get().recovers_at(now, own))).locked());
    }
}

/// A time on the scale of a rule's words.
fn word_for(own: &Algorithm, time: Nanos) -> u64 {
    match own {
        Algorithm::Bucket(bucket) => bucket.ticks(time),
        _ => time,
    }
}
