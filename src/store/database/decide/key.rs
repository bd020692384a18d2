//! All that one row holds, while its batch is decided.

use super::counter::Counter;
use super::encoding::{Reader, Writer};
use super::holds::Holds;
use super::turns::Turns;
use crate::algorithm::window::Entry;
use crate::algorithm::{Algorithm, Block, Booking, Conversion, DateStep, Level, Moves, Params};
use crate::config::AnchorSource;
use crate::store::database::interface::Row;
use crate::store::remote::command::Command;
use crate::time::Nanos;

/// The numbers that begin a value's optional parts.
const ANCHOR: u64 = 1;
const BLOCK: u64 = 2;
const TURNS: u64 = 3;
const HOLDS: u64 = 4;

#[derive(Clone)]
pub(super) struct Key {
    pub now: Nanos,
    written_at: Nanos,
    pub counter: Counter,
    /// Whose anchor the open window follows, so that a more general one does not move it.
    anchor_source: AnchorSource,
    pub block: Block,
    pub turns: Turns,
    pub holds: Holds,
    pub is_changed: bool,
}

impl Key {
    /// A key with no row, for the first `command` that names it.
    pub(super) fn new(now: Nanos, command: &Command) -> Self {
        Self::with_counter(now, Counter::new(&command.limit))
    }

    fn with_counter(now: Nanos, counter: Counter) -> Self {
        let (block, turns, holds) = Default::default();
        let anchor_source = AnchorSource::Rule;
        Self {
            now,
            written_at: now,
            counter,
            anchor_source,
            block,
            turns,
            holds,
            is_changed: false,
        }
    }

    /// `None` if the value is damaged.
    pub(super) fn read(value: &[u8], now: Nanos, command: &Command) -> Option<Self> {
        let value = &mut Reader::new(value, now)?;
        let mut key = Self::with_counter(value.now, Counter::read(value, &command.limit)?);
        key.written_at = value.written.to;
        while !value.is_at_end() {
            match value.number()? {
                ANCHOR if value.number()? == 1 => key.anchor_source = AnchorSource::NamedPlan,
                ANCHOR => key.anchor_source = AnchorSource::Request,
                BLOCK => {
                    let [forgotten_in, strikes, remembered_for] = value.numbers()?;
                    let until = value.time(forgotten_in).saturating_sub(remembered_for);
                    let strikes = strikes.try_into().ok()?;
                    key.block = Block { until, strikes, remembered_for };
                }
                TURNS => key.turns = Turns::read(value)?,
                HOLDS => key.holds = Holds::read(value)?,
                _ => return None,
            }
        }
        if value.written.from != value.written.to {
            key.follow_clock(value.written);
        }
        if key.counter.recovers_at() <= key.now {
            key.anchor_source = AnchorSource::Rule;
        }
        key.hand_over_slots();
        Some(key)
    }

    /// Carries a window's charges across a step back of the clock. All other times have followed it already.
    fn follow_clock(&mut self, step: DateStep) {
        self.is_changed = true;
        let Counter::Window(window, entries) = &mut self.counter else { return };
        if window.follows_calendar() {
            let moves = window.follow_date(entries, step);
            self.holds.rebook(|epoch| Some(moved(&moves, epoch)));
        } else {
            let shifted = |entry: &Entry| Entry { expires: step.shift(entry.expires), ..*entry };
            *entries = entries.iter().map(shifted).collect();
            self.holds.rebook(|epoch| Some(step.shift(epoch)));
        }
    }

    pub(super) fn needed_until(&self) -> Nanos {
        let lists = self.turns.last.at.max(self.holds.last_lapse());
        self.counter.recovers_at().max(self.block.forgotten_at()).max(lists)
    }

    pub(super) fn to_row(&self, name: Vec<u8>) -> Row {
        let mut out = Writer::new(self.now);
        self.counter.write(&mut out);
        match self.anchor_source {
            AnchorSource::Rule => {}
            AnchorSource::NamedPlan => out.numbers([ANCHOR, 1]),
            AnchorSource::Request => out.numbers([ANCHOR, 2]),
        }
        if self.block.forgotten_at() > self.now {
            let Block { strikes, remembered_for, .. } = self.block;
            out.numbers([
                BLOCK,
                out.until(self.block.forgotten_at()),
                strikes.into(),
                remembered_for,
            ]);
        }
        if self.turns.last.at > self.now {
            out.numbers([TURNS]);
            self.turns.write(&mut out);
        }
        if !self.holds.is_empty() {
            out.numbers([HOLDS]);
            self.holds.write(&mut out);
        }
        out.into_row(name, self.needed_until())
    }

    pub(super) fn blocked_for(&self) -> Nanos {
        self.block.time_left(self.now)
    }

    pub(super) fn held(&self) -> u64 {
        self.holds.total(self.now)
    }

    pub(super) fn level(&self, at: Nanos) -> Level {
        let level = self.counter.level(at);
        // A bucket may have earned a hold's tokens back already.
        Level { held: self.held().min(level.used), ..level }
    }

    pub(super) fn hand_over_slots(&mut self) {
        if let (0, Counter::Slots(leases)) = (self.blocked_for(), &mut self.counter) {
            self.is_changed |= leases.hand_over();
        }
    }

    /// Charges `cost` at `turn`, whether or not it fits.
    pub(super) fn take(&mut self, command: &Command, turn: Nanos, cost: u64) -> Booking {
        self.note_charge(command);
        self.counter.take(self.now, turn, cost)
    }

    /// A window that the command opens follows the command's anchor.
    pub(super) fn note_charge(&mut self, command: &Command) {
        self.is_changed = true;
        if let Counter::Window(window, _) = &mut self.counter {
            window.anchor = command.limit.anchor;
        }
        if command.limit.anchor.is_some() {
            self.anchor_source = self.anchor_source.max(command.anchor_source);
        }
    }

    pub(super) fn reset(&mut self) {
        self.counter.reset();
        self.holds.rebook(|_| None);
        self.turns.abandoned.clear();
        (self.block, self.anchor_source, self.is_changed) =
            (Block::default(), AnchorSource::Rule, true);
        self.hand_over_slots();
    }

    /// False if it was not blocked.
    pub(super) fn unblock(&mut self) -> bool {
        let block = std::mem::take(&mut self.block);
        self.is_changed |= block != Block::default();
        self.hand_over_slots();
        block.until > self.now
    }

    pub(super) fn needs_conversion(&self, command: &Command) -> bool {
        !self.counter.has_numbers_of(&command.limit) || self.has_other_anchor(command)
    }

    /// Whether the command has an anchor that the open window does not follow. A call that lacks the anchor
    /// of the key's plan brings a more general one, and has not chosen that.
    fn has_other_anchor(&self, command: &Command) -> bool {
        let (Counter::Window(_, entries), Params::Window(to)) =
            (&self.counter, command.limit.params)
        else {
            return false;
        };
        let open_until = || entries.iter().map(|entry| entry.expires).find(|end| *end > self.now);
        to.anchor.is_some()
            && command.anchor_source >= self.anchor_source
            && open_until().is_some_and(|end| to.next_edge(end - 1) != end)
    }

    /// Moves the key to the command's numbers, as of when they came in force if the key was written before.
    pub(super) fn convert(&mut self, command: &Command) {
        let (from, to, now) = (self.counter.limit(), &command.limit, self.now);
        let has_other_anchor = self.has_other_anchor(command);
        let since = now.saturating_sub(command.age);
        // A plan's anchor comes in force with its request.
        let is_new_plan = has_other_anchor
            && from.period == to.period
            && command.anchor_source > AnchorSource::Rule;
        let time = if since > self.written_at && !is_new_plan { since } else { now };
        let last_turn = self.turns.last.at;
        let present = Conversion { now, last_turn: last_turn.max(now), held: self.held() };
        let at = match self.counter.put_off(present, to, self.block.until) {
            later if later.now > now => later,
            _ => Conversion { now: time, last_turn: last_turn.max(time), ..present },
        };
        if let Counter::Window(window, _) = &mut self.counter {
            // The algorithm moves an open window only if the two anchors differ.
            window.anchor = to.anchor.filter(|_| !has_other_anchor);
        }
        let moves = self.counter.convert(to, at);
        if !moves.is_empty() {
            self.anchor_source = AnchorSource::Rule;
            self.note_charge(command);
            // A log's charges all move alike, also those that have been refunded since they were listed.
            let are_logs = to.is_log();
            self.holds.rebook(|epoch| match moved(&moves, epoch) {
                same if same == epoch && are_logs && epoch > at.now => {
                    epoch.saturating_add(to.period).checked_sub(from.period)
                }
                other => Some(other),
            });
        }
        // Abandoned turns are listed in the old numbers, so they stay charged.
        self.turns.abandoned.clear();
        self.written_at = now;
        self.is_changed = true;
        self.hand_over_slots();
    }
}

fn moved(moves: &Moves, epoch: u64) -> u64 {
    let mut booking = Booking { turn: 0, epoch };
    moves.apply(&mut booking);
    booking.epoch
}
