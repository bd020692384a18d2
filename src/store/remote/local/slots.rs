//! The slots that this process holds, or waits for, at one key. It is their only record here, whether the
//! store or the fallback has granted them.
//!
//! The store keeps one lease for all of them, and our first few waiters. A *report* states both, and its
//! answer tells which waiters have got their slots. One is sent after each change, to renew the lease, and
//! to poll while anyone waits. The other waiters cost the store nothing until they move up.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::store::check::{Check, Confirmation, Signal, Until};
use crate::store::remote::command::SlotReport;
use crate::store::remote::pending::{PendingWrite, PendingWrites};
use crate::time::Nanos;

const LISTED_WAITERS: usize = 16;

#[derive(Default)]
pub(crate) struct Slots {
    held: u64,
    /// The slots of the takes in flight.
    requested: u64,
    /// How `held` has changed since the last report, other than by takes.
    change: i64,
    /// By number, and so in order of arrival.
    waiters: BTreeMap<u64, (Check, oneshot::Sender<Signal>)>,
    /// The waiters that have been told to ask anew, until they leave.
    dismissed: BTreeSet<u64>,
    /// The latest request. Its numbers are used if a report finds that the store has lost the key.
    check: Option<Check>,
    /// Present while the store may have another count than we do.
    unreported: Option<PendingWrite>,
    confirmations: Vec<Confirmation>,
    is_report_queued: bool,
    renew_at: Nanos,
    /// When the store forgets our lease, if nothing more is sent.
    lapses_at: Nanos,
    /// When the store last answered about the waiters.
    heard_at: Nanos,
    pub(super) polled_at: Nanos,
}

/// A report on its way.
#[derive(Default)]
pub(crate) struct Report {
    is_filled: bool,
    change: i64,
    held: u64,
    requested: u64,
    waiters: Vec<(u32, u64)>,
    waiter_ids: Vec<u64>,
    lapses_at: Nanos,
    write: Option<PendingWrite>,
    confirmations: Vec<Confirmation>,
}

impl Report {
    pub(crate) fn to_command(&self, holder: u64) -> SlotReport {
        let Self { change, held, requested, .. } = *self;
        SlotReport { holder, change, held, requested }
    }

    pub(crate) fn waiters(&self) -> &[(u32, u64)] {
        &self.waiters
    }
}

/// A request that fits the whole limit also fits a share of it, if it is alone.
fn fits(held: u64, cost: u64, share: u64) -> bool {
    held == 0 || held.saturating_add(cost) <= share
}

impl Slots {
    pub(crate) fn held(&self) -> u64 {
        self.held
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn begin_take(&mut self, check: &Check, lapses_at: Nanos) {
        self.requested += check.cost;
        (self.check, self.lapses_at) = (Some(*check), lapses_at);
    }

    pub(crate) fn end_take(&mut self, cost: u64) {
        self.requested -= cost;
    }

    /// The store has granted a take.
    pub(crate) fn note_granted(&mut self, cost: u64, renew_at: Nanos) {
        if self.held == 0 && self.change == 0 {
            self.renew_at = renew_at;
        }
        self.held += cost;
    }

    /// Grants a request without the store.
    pub(crate) fn take(&mut self, check: &Check, all: &Arc<PendingWrites>) {
        self.gain(check);
        self.note_change(check, all);
    }

    /// The same, if it fits this instance's `share` and overtakes nobody.
    pub(crate) fn try_take(&mut self, check: &Check, share: u64, all: &Arc<PendingWrites>) -> bool {
        let passes = self.waiters.is_empty() && fits(self.held, check.cost, share);
        if passes {
            self.take(check, all);
        }
        passes
    }

    /// Grants waiters without the store, for as long as each fits the share that `share_for` gives.
    pub(crate) fn serve(&mut self, share_for: impl Fn(&Check) -> u64, all: &Arc<PendingWrites>) {
        while let Some((&id, &(check, _))) = self.waiters.first_key_value()
            && fits(self.held, check.cost, share_for(&check))
        {
            self.grant_waiter(id);
            self.note_change(&check, all);
        }
    }

    pub(crate) fn add_waiter(&mut self, id: u64, check: &Check, now: Nanos) -> Until {
        let (sender, signal) = oneshot::channel();
        self.waiters.insert(id, (*check, sender));
        (self.check, self.heard_at) = (Some(*check), now);
        Until::Signalled { signal, ask_again: None }
    }

    pub(crate) fn are_all_waiters_listed(&self) -> bool {
        self.waiters.len() <= LISTED_WAITERS
    }

    /// Makes the waiters ask anew if the store has not answered since `time`, and so has forgotten them.
    pub(crate) fn dismiss_waiters_unheard_since(&mut self, time: Nanos) {
        if self.heard_at < time {
            self.dismissed.extend(take(&mut self.waiters).into_keys());
        }
    }

    fn grant_waiter(&mut self, id: u64) {
        if let Some((check, sender)) = self.waiters.remove(&id) {
            self.gain(&check);
            // If the waiter is leaving, its release is about to free the slots again.
            _ = sender.send(Signal::Go);
        }
    }

    fn gain(&mut self, check: &Check) {
        self.held += check.cost;
        self.change += check.cost.cast_signed();
    }

    /// Ends a request that holds slots or waits for them.
    pub(crate) fn release(
        &mut self,
        id: u64,
        check: &Check,
        confirm: Option<Confirmation>,
        all: &Arc<PendingWrites>,
    ) {
        if self.waiters.remove(&id).is_none() && !self.dismissed.remove(&id) {
            debug_assert!(check.cost <= self.held, "slots are freed once");
            self.held = self.held.saturating_sub(check.cost);
            self.change -= check.cost.cast_signed();
        }
        self.confirmations.extend(confirm);
        self.note_change(check, all);
    }

    /// Notes that the store's count may now differ from ours.
    pub(crate) fn note_change(&mut self, check: &Check, all: &Arc<PendingWrites>) {
        self.check.get_or_insert(*check);
        self.unreported.get_or_insert_with(|| all.begin());
    }

    pub(crate) fn has_unreported_change(&self) -> bool {
        self.unreported.is_some()
    }

    /// Whether the caller is to queue a report. False if one is queued already.
    pub(crate) fn begin_report(&mut self) -> bool {
        !std::mem::replace(&mut self.is_report_queued, true)
    }

    /// Fills in a report as it is sent, or sent again. It lists no waiter beyond what `max_held` gives.
    pub(crate) fn fill(
        &mut self,
        report: &mut Report,
        max_held: impl Fn(&Check) -> u64,
        now: Nanos,
        lease: Nanos,
    ) {
        self.is_report_queued &= std::mem::replace(&mut report.is_filled, true);
        (report.held, report.requested) = (self.held, self.requested);
        report.change += take(&mut self.change);
        report.confirmations.append(&mut self.confirmations);
        report.write = older(report.write.take(), self.unreported.take());
        (report.waiters, report.waiter_ids) = Default::default();
        let mut held = self.held;
        for (id, (check, _)) in self.waiters.iter().take(LISTED_WAITERS) {
            if !fits(held, check.cost, max_held(check)) {
                break;
            }
            held += check.cost;
            report.waiters.push((*id as u32, check.cost));
            report.waiter_ids.push(*id);
        }
        (self.renew_at, self.lapses_at) = (now + lease / 3, now + lease);
        report.lapses_at = self.lapses_at;
    }

    /// Takes in the answer to a report. True if more waiters have moved up, and so are to be listed.
    pub(crate) fn note_answer(&mut self, report: Report, granted: u64, now: Nanos) -> bool {
        let had_unlisted = !self.are_all_waiters_listed();
        self.heard_at = now;
        for (index, id) in report.waiter_ids.into_iter().enumerate() {
            if granted >> index & 1 == 1 {
                self.grant_waiter(id);
            }
        }
        report.write.into_iter().for_each(PendingWrite::finish);
        granted != 0 && had_unlisted
    }

    /// For a report that has certainly not run.
    pub(crate) fn take_back_change(&mut self, report: &mut Report) {
        self.change += take(&mut report.change);
    }

    /// For a report that has failed or is late. Another is due as soon as the store is back.
    pub(crate) fn note_missed(&mut self, report: &mut Report, check: &Check) {
        // If the report was of the last release, the key has been dropped here meanwhile.
        self.check.get_or_insert(*check);
        self.lapses_at = self.lapses_at.max(report.lapses_at);
        if !report.is_filled {
            self.is_report_queued = false;
        }
        self.unreported = older(report.write.take(), self.unreported.take());
        self.renew_at = 0;
        self.confirmations.clear();
        report.confirmations.clear();
    }

    /// The check for a report that is due, other than a poll.
    pub(super) fn due_report(&mut self, now: Nanos) -> Option<Check> {
        let has_any = self.held > 0 || !self.waiters.is_empty();
        if !has_any && now >= self.lapses_at {
            self.unreported.take().into_iter().for_each(PendingWrite::finish);
        }
        let is_due = self.unreported.is_some() || (has_any && now >= self.renew_at);
        self.check.filter(|_| is_due && !self.is_report_queued)
    }

    /// The check for a poll, if anyone waits.
    pub(super) fn poll(&self) -> Option<Check> {
        self.check.filter(|_| !self.waiters.is_empty() && !self.is_report_queued)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held == 0
            && self.requested == 0
            && self.waiters.is_empty()
            && self.dismissed.is_empty()
            && self.unreported.is_none()
            && !self.is_report_queued
    }
}

/// One report covers both writes, and a flush must wait for the older.
fn older(old: Option<PendingWrite>, new: Option<PendingWrite>) -> Option<PendingWrite> {
    if old.is_none() {
        return new;
    }
    new.into_iter().for_each(PendingWrite::finish);
    old
}
