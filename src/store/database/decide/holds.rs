//! The part of a key's charges whose true cost is not known yet. They are charged like any other cost, and
//! listed here beside that.
//!
//! The holds that one instance takes within a third of a lease share a holder's number, and an entry for each
//! window that they are booked in. An entry that lapses is simply dropped, which makes its amount final.

use super::encoding::{Reader, Writer};
use crate::store::remote::command::HoldRef;
use crate::time::Nanos;

/// In a sliding log each charge has an epoch of its own. Past this many entries, a holder's charges share one
/// all the same, and count as held until the last of them expires.
const MAX_EXACT_ENTRIES: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Holds(Vec<Hold>);

#[derive(Clone, Copy)]
struct Hold {
    id: HoldRef,
    /// The epoch that the instance was told: the end of the charge's window, or 0 in a bucket.
    booked: u64,
    /// Where that has moved to since. `None` after a reset, which leaves nothing to refund.
    epoch: Option<u64>,
    amount: u64,
    lapses_at: Nanos,
}

impl Hold {
    fn counts_at(&self, now: Nanos) -> bool {
        self.epoch.is_some_and(|epoch| epoch == 0 || epoch > now)
    }
}

impl Holds {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn total(&self, now: Nanos) -> u64 {
        let counting = self.0.iter().filter(|hold| hold.counts_at(now));
        counting.fold(0, |total, hold| total.saturating_add(hold.amount))
    }

    pub(super) fn last_lapse(&self) -> Nanos {
        self.0.iter().map(|hold| hold.lapses_at).max().unwrap_or(0)
    }

    /// Returns the entry's number.
    pub(super) fn add(
        &mut self,
        holder: u64,
        epoch: u64,
        amount: u64,
        lapses_at: Nanos,
        is_log: bool,
    ) -> u32 {
        let shares_entry = is_log && self.0.len() >= MAX_EXACT_ENTRIES;
        // Numbers start from the time, so that an entry that has lapsed is not taken for a later one.
        let mut entry = (lapses_at / 1_000) as u32;
        // Only a holder's last entry can be current.
        if let Some(last) = self.0.iter_mut().rfind(|hold| hold.id.holder == holder) {
            if last.epoch == Some(last.booked) && (last.booked == epoch || shares_entry) {
                last.booked = last.booked.max(epoch);
                (last.epoch, last.lapses_at) = (Some(last.booked), lapses_at);
                last.amount = last.amount.saturating_add(amount);
                return last.id.entry;
            }
            entry = entry.max(last.id.entry.wrapping_add(1));
        }
        let id = HoldRef { holder, entry };
        self.0.push(Hold { id, booked: epoch, epoch: Some(epoch), amount, lapses_at });
        entry
    }

    /// Ends a hold that was `booked` in that epoch. Returns the epoch that its charge is in now, or `None` if a
    /// reset has left nothing to refund. A hold that has lapsed is looked for where it was booked.
    pub(super) fn remove(&mut self, id: HoldRef, booked: u64, cost: u64) -> Option<u64> {
        let Some(index) = self.0.iter().position(|hold| hold.id == id) else { return Some(booked) };
        let hold = self.0[index];
        match hold.amount.saturating_sub(cost) {
            0 => _ = self.0.remove(index),
            rest => self.0[index].amount = rest,
        }
        Some(booked.wrapping_add(hold.epoch?).wrapping_sub(hold.booked))
    }

    /// Says whether the holder has any.
    pub(super) fn renew(&mut self, holder: u64, lapses_at: Nanos) -> bool {
        let own = self.0.iter_mut().filter(|hold| hold.id.holder == holder);
        own.map(|hold| hold.lapses_at = lapses_at).count() > 0
    }

    /// `moved` gives the new epoch for an old one.
    pub(super) fn rebook(&mut self, moved: impl Fn(u64) -> Option<u64>) {
        self.0.iter_mut().for_each(|hold| hold.epoch = hold.epoch.and_then(&moved));
    }

    pub(super) fn write(&self, out: &mut Writer) {
        out.numbers([self.0.len() as u64]);
        for Hold { id, booked, epoch, amount, lapses_at } in &self.0 {
            let epoch = epoch.map_or(0, |epoch| epoch.saturating_add(1));
            out.numbers([
                id.holder,
                id.entry.into(),
                *booked,
                epoch,
                *amount,
                out.until(*lapses_at),
            ]);
        }
    }

    pub(super) fn read(value: &mut Reader<'_>) -> Option<Self> {
        let entries = value.list()?;
        let hold = |[holder, entry, booked, epoch, amount, lapses_in]: [u64; 6]| Hold {
            id: HoldRef { holder, entry: entry as u32 },
            booked,
            epoch: epoch.checked_sub(1),
            amount,
            lapses_at: value.time(lapses_in),
        };
        Some(Self(entries.into_iter().map(hold).filter(|it| it.lapses_at > value.now).collect()))
    }
}
