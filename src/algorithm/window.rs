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
//! Invariant: the charges alive at any turn add up to at most `count`.

use std::collections::VecDeque;

use super::{Algorithm, Booking, Level, Meter, calendar};
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub count: u64,
    pub period: Nanos,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    FromFirstRequest,
    Aligned,
    CalendarMonth,
    Cells(u32),
    Log,
}

impl Window {
    pub(super) fn name(&self) -> &'static str {
        match self.shape {
            Shape::FromFirstRequest | Shape::Aligned | Shape::CalendarMonth => "fixed-window",
            Shape::Cells(_) => "sliding-window",
            Shape::Log => "sliding-log",
        }
    }

    pub(super) fn follows_calendar(&self) -> bool {
        matches!(self.shape, Shape::Aligned | Shape::CalendarMonth)
    }

    /// When a charge at `turn` expires, given when the newest one does.
    fn expiry(&self, turn: Nanos, newest: Nanos) -> Nanos {
        let end_of = |span: Nanos| (turn - turn % span).saturating_add(span);
        let expiry = match self.shape {
            Shape::FromFirstRequest if newest > turn => newest,
            Shape::FromFirstRequest | Shape::Log => turn.saturating_add(self.period),
            Shape::Aligned => end_of(self.period),
            Shape::CalendarMonth => calendar::end_of_month(turn),
            Shape::Cells(cells) => {
                end_of(self.period.div_ceil(cells.into())).saturating_add(self.period)
            }
        };
        expiry.max(newest)
    }
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    expires: Nanos,
    amount: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct WindowMeter {
    window: Window,
    /// Oldest first.
    entries: VecDeque<Entry>,
    total: u64,
}

/// Far above any count, and small enough that no list of entries overflows its total.
const LARGEST_TOTAL: u64 = 1 << 62;

impl WindowMeter {
    pub(super) fn new(window: Window) -> Self {
        Self { window, entries: VecDeque::with_capacity(1), total: 0 }
    }

    fn forget_expired(&mut self, now: Nanos) {
        while let Some(oldest) = self.entries.pop_front_if(|oldest| oldest.expires <= now) {
            self.total -= oldest.amount;
        }
        if self.entries.capacity() > 4 * self.entries.len().max(4) {
            self.entries.shrink_to(2 * self.entries.len());
        }
    }

    fn book(&mut self, turn: Nanos, amount: u64) -> Nanos {
        let expires = self.window.expiry(turn, self.recovers_at());
        let amount = amount.min(LARGEST_TOTAL - self.total);
        self.total += amount;
        match self.entries.back_mut() {
            Some(newest) if newest.expires == expires => newest.amount += amount,
            _ if amount > 0 => self.entries.push_back(Entry { expires, amount }),
            _ => {}
        }
        expires
    }
}

impl Meter for WindowMeter {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Window(self.window)
    }

    fn turn(&self, now: Nanos, cost: u64) -> Nanos {
        let may_be_alive = self.window.count.saturating_sub(cost);
        let (mut alive, mut turn) = (self.total, now);
        for entry in &self.entries {
            if alive <= may_be_alive {
                break;
            }
            alive -= entry.amount;
            turn = turn.max(entry.expires);
        }
        turn
    }

    fn take(&mut self, now: Nanos, turn: Nanos, cost: u64) -> Booking {
        self.forget_expired(now);
        Booking { turn, expires: self.book(turn, cost) }
    }

    fn refund(&mut self, _now: Nanos, charge: Booking, amount: u64) {
        if let Ok(index) = self.entries.binary_search_by_key(&charge.expires, |entry| entry.expires)
        {
            let entry = &mut self.entries[index];
            let amount = amount.min(entry.amount);
            entry.amount -= amount;
            self.total -= amount;
            if entry.amount == 0 {
                self.entries.remove(index);
            }
        }
    }

    fn level(&self, at: Nanos) -> Level {
        let mut alive = self.total;
        for entry in &self.entries {
            if entry.expires > at {
                return Level {
                    remaining: self.window.count.saturating_sub(alive),
                    grows_in: entry.expires - at,
                };
            }
            alive -= entry.amount;
        }
        Level::of(self.window.count)
    }

    fn recovers_at(&self) -> Nanos {
        self.entries.back().map_or(0, |newest| newest.expires)
    }

    fn convert(&mut self, now: Nanos, to: &Algorithm) {
        let Algorithm::Window(to) = *to else { return };
        let from = std::mem::replace(&mut self.window, to);
        if (from.period, from.shape) == (to.period, to.shape) {
            return;
        }
        self.forget_expired(now);
        self.total = 0;
        for entry in std::mem::take(&mut self.entries) {
            let by_calendar = from.follows_calendar() || to.follows_calendar();
            self.book(
                if by_calendar { now } else { entry.expires.saturating_sub(from.period) },
                entry.amount,
            );
        }
    }

    fn duplicate(&self) -> Box<dyn Meter> {
        Box::new(self.clone())
    }
}
