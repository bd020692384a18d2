//! The fixed window, the sliding window and the sliding log: one mechanism with three shapes.
//!
//! A key keeps a list of charges, each an amount and the time it expires. A request's turn comes
//! when the charges that have not expired leave room for its cost. The shapes differ only in when a
//! charge expires, and charges that expire together share an entry:
//!
//! | Shape | A charge expires | Entries |
//! |---|---|---|
//! | fixed | when its window ends | 1 |
//! | sliding window | one period after its cell ends | cells + 1 |
//! | sliding log | one period after its turn | one per instant |
//!
//! At 10 per 2 s, a log that took 8 at 0 s and 2 at 1 s gives a cost of 5 its turn at 2 s.
//!
//! Invariant: the charges alive at any turn add up to at most `count`, unless one cost alone is above that.

use std::collections::VecDeque;

use super::anchor::Anchor;
use super::calendar::Calendar;
use super::interface::{
    Algorithm, Booking, Conversion, DateStep, KeyState, Level, Moves, Properties,
};
use crate::time::Nanos;

/// While memory is short, a log counts as a sliding window of this many cells.
const COARSE_CELLS: u32 = 10;

/// Caps the sum of a key's entries. It is far above any `count`, and low enough that the sum cannot overflow.
const MAX_TOTAL: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub count: u64,
    pub period: Nanos,
    pub shape: Shape,
    /// Only for the shapes that follow the calendar.
    pub anchor: Option<Anchor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    FromFirstRequest,
    Aligned,
    /// A window of this many calendar months, always aligned. `period` is then only its approximate length.
    Months(u8),
    Cells(u32),
    Log,
}

impl Window {
    /// The same shape with other numbers. An `anchor` turns `Shape::FromFirstRequest` into `Shape::Aligned`.
    pub(super) fn resized(&self, count: u64, period: Nanos, anchor: Option<Anchor>) -> Self {
        let is_aligned = anchor.is_some() && self.shape == Shape::FromFirstRequest;
        Self { count, period, shape: if is_aligned { Shape::Aligned } else { self.shape }, anchor }
    }

    pub(super) fn properties(&self) -> Properties {
        let name = match self.shape {
            Shape::FromFirstRequest | Shape::Aligned | Shape::Months(_) => "fixed-window",
            Shape::Cells(_) => "sliding-window",
            Shape::Log => "sliding-log",
        };
        let quota = Properties::quota(name, self.count, self.period);
        Properties { follows_calendar: self.follows_calendar(), anchor: self.anchor, ..quota }
    }

    pub(crate) fn follows_calendar(&self) -> bool {
        matches!(self.shape, Shape::Aligned | Shape::Months(_))
    }

    pub(crate) fn is_fixed(&self) -> bool {
        !matches!(self.shape, Shape::Cells(_) | Shape::Log)
    }

    /// The calendar that gives this window's edges. Meaningful only if [`Self::follows_calendar`].
    pub(crate) fn calendar(&self) -> Calendar {
        let months = if let Shape::Months(months) = self.shape { months } else { 0 };
        Calendar::new(self.period, months, self.anchor)
    }

    #[inline(never)]
    pub(crate) fn next_edge(&self, time: Nanos) -> Nanos {
        self.calendar().end_of_window(time)
    }

    /// When a charge made at `turn` expires. `newest` is the expiry of the key's newest charge.
    #[inline]
    pub(crate) fn expiry(&self, turn: Nanos, newest: Nanos) -> Nanos {
        let end_of = |span: Nanos| (turn - turn % span).saturating_add(span);
        let expiry = match self.shape {
            Shape::Log => turn.saturating_add(self.period),
            Shape::Cells(cells) => {
                end_of(self.period.div_ceil(cells.into())).saturating_add(self.period)
            }
            // A fixed window that is open runs to its end.
            _ if newest > turn => newest,
            Shape::FromFirstRequest => turn.saturating_add(self.period),
            Shape::Aligned | Shape::Months(_) => self.next_edge(turn),
        };
        expiry.max(newest)
    }

    /// Whether the charges can stay where they are under the numbers `to`. Of the changes that keep
    /// the period, only another anchor ends a fixed window early.
    fn keeps_entries(&self, entries: &Entries, to: &Self, now: Nanos) -> bool {
        if self.period != to.period || !self.is_fixed() {
            return (self.period, self.shape) == (to.period, to.shape);
        }
        let open_until = entries.iter().map(|entry| entry.expires).find(|end| *end > now);
        to.anchor.is_none()
            || to.anchor == self.anchor
            || open_until.is_none_or(|end| to.next_edge(end - 1) == end)
    }

    /// Books each charge that expires after `since` again, at the turn that `turn_of` gives for its expiry.
    fn rebook(
        &self,
        entries: &mut Entries,
        since: Nanos,
        turn_of: impl Fn(Nanos) -> Nanos,
    ) -> Moves {
        let mut moves = Moves::default();
        for entry in std::mem::take(entries).iter().filter(|entry| entry.expires > since) {
            let expires = self.expiry(turn_of(entry.expires), entries.newest.expires);
            entries.push(Entry { expires, ..*entry });
            moves.0.push((entry.expires, expires));
        }
        moves
    }
}

impl Algorithm for Window {
    type State = Entries;

    #[inline]
    fn turn(&self, entries: &Entries, now: Nanos, cost: u64) -> Nanos {
        let may_be_alive = self.count.saturating_sub(cost);
        let (mut alive, mut turn, mut index) = (entries.total(), now, 0);
        while alive > may_be_alive {
            let entry = entries.get(index);
            (alive, turn, index) = (alive - entry.amount, turn.max(entry.expires), index + 1);
        }
        turn
    }

    /// Assumes that the `held` tokens are the newest charges, as they nearly always are.
    fn turn_without(&self, entries: &Entries, now: Nanos, cost: u64, held: u64) -> Nanos {
        let count = self.count.max(cost).saturating_add(held);
        Self { count, ..*self }.turn(entries, now, cost)
    }

    #[inline]
    fn take(&self, entries: &mut Entries, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        entries.remove_expired(now);
        let expires = self.expiry(turn, entries.newest.expires);
        entries.push(Entry { expires, amount: cost.min(MAX_TOTAL - entries.total()) });
        Booking { turn, epoch: expires }
    }

    /// A [`Level`] gives only the expiries of the oldest and the newest charge, so the other
    /// charges are spread evenly between the two.
    fn restore(&self, entries: &mut Entries, now: Nanos, level: Level) -> Booking {
        const PARTS: u64 = 4;
        let (used, span) =
            (level.used.min(MAX_TOTAL), level.whole_in.saturating_sub(level.grows_in));
        let spread = if span > 0 { used.saturating_sub(level.held.max(1)) } else { 0 };
        let epoch = now.saturating_add(level.whole_in);
        for part in 0..PARTS {
            let expired =
                if part == 0 { spread.min(1) } else { spread.min(1 + spread / PARTS * part) };
            let expires = epoch - span + span / PARTS * part;
            entries.push(Entry { expires, amount: expired - entries.total() });
        }
        entries.push(Entry { expires: epoch, amount: used - entries.total() });
        Booking { turn: now, epoch }
    }

    fn refund(&self, entries: &mut Entries, _now: Nanos, booking: Booking, amount: u64) {
        entries.subtract(booking.epoch, amount);
    }

    #[inline]
    fn level(&self, entries: &Entries, at: Nanos) -> Level {
        if entries.newest.expires <= at {
            return Level { remaining: self.count, ..Level::default() };
        }
        let (mut alive, mut index) = (entries.total(), 0);
        while entries.get(index).expires <= at {
            (alive, index) = (alive - entries.get(index).amount, index + 1);
        }
        let (grows_in, whole_in) = (entries.get(index).expires - at, entries.newest.expires - at);
        Level {
            remaining: self.count.saturating_sub(alive),
            used: alive,
            held: 0,
            grows_in,
            whole_in,
        }
    }

    fn recovers_at(&self, entries: &Entries) -> Nanos {
        entries.newest.expires
    }

    /// Keeps every charge. If the period, shape or anchor changes, each charge is booked again under `to`.
    fn convert(&self, entries: &mut Entries, to: &Self, at: Conversion) -> Moves {
        let Conversion { now, last_turn, .. } = at;
        if self.keeps_entries(entries, to, now) {
            return Moves::default();
        }
        let earliest = if self.follows_calendar() || to.follows_calendar() { now } else { 0 };
        // A cell's charges count as made at its end, which may be hours ahead.
        to.rebook(entries, now, |expires| {
            expires.saturating_sub(self.period).clamp(earliest, last_turn)
        })
    }

    /// After a step of less than half a period, the window that was open is still the right one, and
    /// ends by the new date. After a larger step its count moves to the window of the new date, so
    /// that a wrong date neither locks the key out nor refills it.
    fn follow_date(&self, entries: &mut Entries, step: DateStep) -> Moves {
        let start_of = |expires: Nanos| step.shift(expires).saturating_sub(self.period);
        if !self.follows_calendar() {
            return self.rebook(entries, step.from, start_of);
        }
        if step.from.abs_diff(step.to) >= self.period / 2 {
            return self.rebook(entries, step.from, |expires| start_of(expires).max(step.to));
        }
        entries.remove_expired(step.from);
        Moves::default()
    }

    fn coarser(&self) -> Self {
        let is_fine = matches!(self.shape, Shape::Log | Shape::Cells(COARSE_CELLS..));
        if is_fine { Self { shape: Shape::Cells(COARSE_CELLS), ..*self } } else { *self }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    pub expires: Nanos,
    pub amount: u64,
}

/// One key's charges. A key with a single entry, as under a fixed window, allocates nothing.
#[derive(Clone, Default)]
pub(crate) struct Entries {
    /// All zeros if there are no entries.
    newest: Entry,
    older: Option<Box<OlderEntries>>,
}

#[derive(Clone, Default)]
pub(crate) struct OlderEntries {
    /// Oldest first.
    list: VecDeque<Entry>,
    total: u64,
}

impl Entries {
    fn total(&self) -> u64 {
        self.newest.amount + self.older.as_ref().map_or(0, |older| older.total)
    }

    /// The entry at `index`, counted from the oldest. Any index past the older entries gives `newest`.
    #[inline]
    fn get(&self, index: usize) -> &Entry {
        self.older.as_ref().and_then(|older| older.list.get(index)).unwrap_or(&self.newest)
    }

    /// Oldest first. A key with no charges has one entry of zeros.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        let older = self.older.as_ref().map(|older| older.list.iter());
        older.unwrap_or_default().chain([&self.newest])
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        debug_assert!(entry.expires >= self.newest.expires, "entries stay in order of expiry");
        if entry.expires == self.newest.expires {
            self.newest.amount += entry.amount;
        } else if entry.amount > 0 {
            let previous = std::mem::replace(&mut self.newest, entry);
            if previous.amount > 0 {
                let OlderEntries { list, total } = &mut **self.older.get_or_insert_default();
                // Grow by a quarter: `VecDeque`'s doubling would leave a third of the memory unused.
                if list.len() == list.capacity() {
                    list.reserve_exact(list.len() / 4 + 2);
                }
                list.push_back(previous);
                *total += previous.amount;
            }
        }
    }

    #[inline]
    fn remove_expired(&mut self, now: Nanos) {
        if self.newest.expires <= now {
            *self = Self::default();
        } else if let Some(OlderEntries { list, total }) = self.older.as_deref_mut() {
            while let Some(oldest) = list.front().filter(|oldest| oldest.expires <= now) {
                *total -= oldest.amount;
                list.pop_front();
            }
            if list.capacity() > 4 * list.len().max(4) {
                list.shrink_to(2 * list.len());
            }
        }
    }

    /// Subtracts up to `amount` from the entry whose expiry is `expires`, if that entry still exists.
    fn subtract(&mut self, expires: Nanos, amount: u64) {
        let older = self.older.as_deref_mut();
        if expires == self.newest.expires {
            self.newest.amount = self.newest.amount.saturating_sub(amount);
            if self.newest.amount == 0 {
                self.newest = Entry::default();
                if let Some(OlderEntries { list, total }) = older {
                    self.newest = list.pop_back().unwrap_or_default();
                    *total -= self.newest.amount;
                }
            }
        } else if let Some(OlderEntries { list, total }) = older
            && let Ok(index) = list.binary_search_by_key(&expires, |entry| entry.expires)
        {
            let amount = amount.min(list[index].amount);
            list[index].amount -= amount;
            *total -= amount;
            if list[index].amount == 0 {
                list.remove(index);
            }
        }
    }
}

/// The entries must come in order of expiry.
impl FromIterator<Entry> for Entries {
    fn from_iter<I: IntoIterator<Item = Entry>>(list: I) -> Self {
        let mut entries = Self::default();
        for entry in list {
            entries.push(Entry { amount: entry.amount.min(MAX_TOTAL - entries.total()), ..entry });
        }
        entries
    }
}

impl KeyState for Entries {
    type Rest = (Nanos, Option<Box<OlderEntries>>);

    fn split(self) -> (u64, Self::Rest) {
        (self.newest.amount, (self.newest.expires, self.older))
    }

    fn join(amount: u64, (expires, older): Self::Rest) -> Self {
        Self { newest: Entry { expires, amount }, older }
    }

    fn heap_bytes(&self) -> usize {
        let Some(older) = &self.older else { return 0 };
        size_of::<OlderEntries>() + older.list.capacity() * size_of::<Entry>()
    }
}
