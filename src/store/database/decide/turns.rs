//! The turns that waiters have reserved at one key. Only the newest is kept, since each waiter knows the
//! one before its own.
//!
//! Two requests must never share a turn. So one that is abandoned stays charged, and is listed here, until all
//! later ones have gone back.

use super::encoding::{Reader, Writer};
use crate::store::remote::command::Turn;
use crate::time::Nanos;

/// Past this many, an abandoned turn simply stays charged.
const MAX_ABANDONED: usize = 1024;

#[derive(Clone, Default)]
pub(super) struct Turns {
    pub last: Turn,
    /// In the order in which they were reserved.
    pub abandoned: Vec<Abandoned>,
}

#[derive(Clone, Copy)]
pub(super) struct Abandoned {
    /// The key's last turn just after this one was reserved, and just before.
    pub turn: Turn,
    pub previous: Turn,
    /// Where it is charged, and what is to go back.
    pub epoch: u64,
    pub amount: u64,
}

impl Turn {
    /// The key's last turn once a request has reserved `at` after this one.
    pub(super) fn followed_by(self, at: Nanos, cost: u64) -> Self {
        Self { at, cost: cost.saturating_add(if at == self.at { self.cost } else { 0 }) }
    }
}

impl Turns {
    /// False if the list has no room for it.
    pub(super) fn abandon(&mut self, entry: Abandoned) -> bool {
        if self.abandoned.len() >= MAX_ABANDONED && !self.is_newest(&entry) {
            return false;
        }
        let order = |it: &Abandoned| (it.turn.at, it.turn.cost);
        let index = self.abandoned.partition_point(|other| order(other) < order(&entry));
        self.abandoned.insert(index, entry);
        true
    }

    fn is_newest(&self, entry: &Abandoned) -> bool {
        entry.turn.at == self.last.at && entry.turn.cost >= self.last.cost
    }

    /// Takes out an abandoned turn that has become the newest, and so can be refunded.
    pub(super) fn pop_newest(&mut self) -> Option<Abandoned> {
        let newest = self.abandoned.last().copied().filter(|last| self.is_newest(last))?;
        self.abandoned.pop();
        self.last = newest.previous;
        Some(newest)
    }

    pub(super) fn write(&self, out: &mut Writer) {
        out.numbers([out.until(self.last.at), self.last.cost, self.abandoned.len() as u64]);
        for Abandoned { turn, previous, epoch, amount } in &self.abandoned {
            let [at, previous_at] = [turn.at, previous.at].map(|time| out.until(time));
            out.numbers([at, turn.cost, previous_at, previous.cost, *epoch, *amount]);
        }
    }

    pub(super) fn read(value: &mut Reader<'_>) -> Option<Self> {
        let ([last_in, last_cost], entries) = (value.numbers()?, value.list()?);
        let turn = |until, cost| Turn { at: value.time(until), cost };
        let entry = |[until, cost, previous_in, previous_cost, epoch, amount]: [u64; 6]| {
            let previous = turn(previous_in, previous_cost);
            Abandoned { turn: turn(until, cost), previous, epoch, amount }
        };
        let abandoned =
            entries.into_iter().map(entry).filter(|it| it.turn.at > value.now).collect();
        Some(Self { last: turn(last_in, last_cost), abandoned })
    }
}
