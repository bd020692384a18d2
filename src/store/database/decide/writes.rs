//! Every action but a take or a peek. All but a raise may come from an older policy, so they leave the key's
//! numbers as they are.

use super::counter::Counter;
use super::key::Key;
use super::late_charge;
use super::turns::Abandoned;
use crate::algorithm::{Booking, Level, is_slower};
use crate::store::remote::command::{Action, Command, HoldRef, Record, SlotReport, Turn, Verdict};
use crate::time::{Nanos, scale_down, scale_up};

pub(super) fn run(key: &mut Key, command: &Command) -> Record {
    let (mut was_found, mut granted) = (true, 0);
    match command.action {
        Action::Take(_) | Action::Peek(_) => unreachable!("the batch decides those"),
        Action::GiveBack { booking, previous, hold } => {
            was_found = give_back(key, command, booking, previous, hold);
        }
        Action::Settle { booking, actual, hold } => settle(key, command, booking, actual, hold),
        Action::Reset => {
            was_found = key.counter.recovers_at().max(key.block.forgotten_at()) > key.now;
            key.reset();
        }
        Action::Raise => raise(key, command),
        Action::Block { time, is_strike } => block(key, command, time, is_strike),
        Action::Unblock => was_found = key.unblock(),
        Action::RenewHolds { holder } => {
            key.is_changed |= key.holds.renew(holder, key.now.saturating_add(command.lease));
        }
        Action::ReportSlots(report) => (was_found, granted) = report_slots(key, command, report),
        Action::Charge { amount, expires_in } => charge(key, command, amount, expires_in),
    }
    let verdict = if was_found { Verdict::Passed } else { Verdict::Refused };
    Record { verdict, times: 1, level: key.level(key.now), granted, ..Record::default() }
}

/// Where the command's charge is booked now, unless a reset has taken it away. This also ends its hold.
fn find_charge(
    key: &mut Key,
    command: &Command,
    booking: Booking,
    hold: HoldRef,
) -> Option<Booking> {
    key.is_changed = true;
    let mut epoch = if command.limit.refills { 0 } else { booking.epoch };
    if command.has_holds && command.cost > 0 {
        epoch = key.holds.remove(hold, epoch, command.cost)?;
    }
    Some(Booking { epoch, ..booking })
}

/// False if the turn stays charged for good.
fn give_back(
    key: &mut Key,
    command: &Command,
    booking: Booking,
    previous: Turn,
    hold: HoldRef,
) -> bool {
    let (now, turn) = (key.now, booking.turn);
    let found = find_charge(key, command, booking, hold);
    let (epoch, mut amount) = found.map_or((0, 0), |found| (found.epoch, command.cost));
    if key.turns.last.at <= now {
        key.counter.refund(now, Booking { turn, epoch }, amount);
        return true;
    }
    if turn <= now || turn > key.turns.last.at {
        return false;
    }
    if command.limit.refills && amount > 0 {
        amount = amount.saturating_add(booking.epoch);
        let (rate, reserved_at) = (key.counter.limit().rate(), command.limit.rate());
        if is_slower(rate, reserved_at) {
            // A turn keeps its time under a slower rate, so refund what that rate earns in that time.
            amount = scale_down(scale_up(amount, reserved_at.1, reserved_at.0), rate.0, rate.1);
        }
    }
    let turn = previous.followed_by(turn, command.cost);
    let is_listed = key.turns.abandon(Abandoned { turn, previous, epoch, amount });
    while let Some(Abandoned { turn, epoch, amount, .. }) = key.turns.pop_newest() {
        key.counter.refund(now, Booking { turn: turn.at, epoch }, amount);
    }
    is_listed
}

fn settle(key: &mut Key, command: &Command, booking: Booking, actual: u64, hold: HoldRef) {
    let found = find_charge(key, command, booking, hold);
    if actual > command.cost {
        key.take(command, key.now, actual - command.cost);
    } else if let Some(booking) = found {
        let (mut surplus, last) = (command.cost - actual, key.turns.last);
        if last.at > key.now && command.limit.refills {
            // At the last turn a bucket must have room for those who take it, or the next would join them.
            let room =
                key.counter.limit().capacity.saturating_sub(key.counter.level(last.at).remaining);
            surplus = surplus.min(room.saturating_sub(last.cost));
        }
        key.counter.refund(key.now, booking, surplus);
    }
}

fn raise(key: &mut Key, command: &Command) {
    if key.needs_conversion(command) {
        key.convert(command);
    }
    let Level { used, held, .. } = key.level(key.now);
    if let missing @ 1.. = command.cost.saturating_sub(used - held) {
        key.take(command, key.now, missing);
    }
}

/// A strike from an outage may be sent twice, and finds the key blocked the second time.
fn block(key: &mut Key, command: &Command, time: Nanos, is_strike: bool) {
    match &command.block_for {
        Some(schedule) if is_strike && key.blocked_for() == 0 => {
            key.block.strike(key.now, schedule);
            key.block.until = key.now.saturating_add(time);
        }
        _ => key.block.extend(key.now, time),
    }
    key.is_changed = true;
}

/// Says whether the instance had a lease for slots, and which of its waiters have got theirs.
fn report_slots(key: &mut Key, command: &Command, report: SlotReport) -> (bool, u64) {
    let is_blocked = key.blocked_for() > 0;
    let Counter::Slots(leases) = &mut key.counter else { return (false, 0) };
    let had_lease = leases.held_by(report.holder) > 0;
    let times = [command.lease / 10 * 9, command.lease].map(|time| key.now.saturating_add(time));
    key.is_changed |= leases.report(report, &command.waiters, times);
    key.is_changed |= !is_blocked && leases.hand_over();
    (had_lease, leases.granted(report.holder, &command.waiters))
}

fn charge(key: &mut Key, command: &Command, amount: i64, expires_in: Nanos) {
    let now = key.now;
    key.note_charge(command);
    match &mut key.counter {
        Counter::Window(window, entries) => {
            late_charge::apply(window, entries, now, now.saturating_add(expires_in), amount);
        }
        counter if amount > 0 => _ = counter.take(now, now, amount.unsigned_abs()),
        counter => counter.refund(now, Booking { turn: now, epoch: 0 }, amount.unsigned_abs()),
    }
}
