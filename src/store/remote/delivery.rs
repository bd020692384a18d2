//! Hands each call of a batch its records, and notes what they tell of the keys.

use super::batch::Batch;
use super::call::{Call, Calls, Operation, Reply, Target};
use super::command::{Record, Verdict};
use super::local::keys::Prefetched;
use super::local::slots::Report;
use super::refusals::Statuses;
use super::writes;
use crate::algorithm::Level;
use crate::error::Error;
use crate::reason::Reason;
use crate::store::check::{Decision, Receipt, Source, Status, Until, retry_time};
use crate::time::{FOREVER, UNKNOWN_WAIT};

/// Adds the calls that the answers give rise to, to `follow_ups`.
pub(super) fn deliver(batch: Batch, mut unread: &[Record], follow_ups: &mut Calls) {
    for group in batch.groups {
        let mut calls = group.into_iter();
        while let Some(first) = calls.next() {
            let Some(records) = records_of(&first, &mut unread) else {
                first.lose(&Error::new("the store has left a call unanswered"), follow_ups);
                continue;
            };
            if let Operation::Take | Operation::Peek | Operation::Refresh = first.operation {
                first.targets.iter().zip(records).for_each(|(it, record)| note_level(it, record));
            }
            let Record { times, verdict, .. } = records[0];
            let others = calls.by_ref().take(times - 1);
            match (&first.operation, verdict) {
                (Operation::Take, Verdict::Passed | Verdict::Queued) => {
                    for (call, behind) in std::iter::once(first).chain(others).zip((0..times).rev())
                    {
                        grant(call, records, behind, follow_ups);
                    }
                }
                (Operation::Take | Operation::Peek, _) => {
                    answer_with_statuses(first, others, records, follow_ups);
                }
                _ => finish_write(first, &records[0], follow_ups),
            }
        }
    }
}

/// A record for each rule, up to the one that queues the request.
fn records_of<'a>(call: &Call, unread: &mut &'a [Record]) -> Option<&'a [Record]> {
    let is_queued = |record: &Record| record.verdict == Verdict::Queued;
    let queued_at = unread.iter().take(call.targets.len()).position(is_queued);
    unread.split_off(..queued_at.map_or(call.targets.len(), |index| index + 1))
}

fn note_level(Target { keyspace, check, .. }: &Target, record: &Record) {
    keyspace.note_log_length(check.plan, record.level.remaining);
    let mut level = keyspace.whole_level(check.plan, record.level, 0);
    if keyspace.has_slots {
        level = Level::default();
    } else if record.verdict == Verdict::Queued && record.booking.turn != 0 {
        // The level is that at the request's turn, and until then the key has nothing.
        let used = level.used.max(check.plan.numbers.capacity);
        level = Level { used, grows_in: record.wait, whole_in: record.wait, ..level };
    }
    // A queued request is not told of a block, and the store knows nothing of one that it is still owed.
    let is_block_known = record.verdict != Verdict::Queued
        && keyspace.owed.with_known(check.key, |key| key.has_block()) != Some(true);
    keyspace.cache.set(check, level, is_block_known.then_some(record.blocked_for));
    // A larger request that was refused now has longer to wait than is remembered.
    if matches!(record.verdict, Verdict::Passed | Verdict::Queued) {
        keyspace.refusals.forget(check.key, || keyspace.context.now());
    }
}

/// `behind` is how many equal requests passed after this one in the same update.
fn grant(mut call: Box<Call>, records: &[Record], behind: usize, follow_ups: &mut Calls) {
    let Call { targets, decisions, .. } = &mut *call;
    decisions.reserve_exact(records.len());
    for (target, record) in targets.iter().zip(records) {
        decisions.push(decision(target, record, behind, follow_ups));
    }
    targets.iter_mut().for_each(Target::end_flight);
    // With no caller, the answer has come after the deadline.
    let Some(caller) = call.caller.take() else { return writes::undo(&call, follow_ups) };
    if let Err(Reply::Decisions(call)) = caller.send(Reply::Decisions(call)) {
        writes::undo(&call, follow_ups);
    }
}

fn decision(target: &Target, record: &Record, behind: usize, follow_ups: &mut Calls) -> Decision {
    let Target { keyspace, check, shard, hold_lease, .. } = target;
    let (context, is_queued) = (&keyspace.context, record.verdict == Verdict::Queued);
    if is_queued && record.booking.turn == 0 {
        let until = Until::Retry(retry_time(record.wait, record.certain_wait));
        return Decision::Wait(Receipt::UNCOUNTED, record.level, until);
    }
    let not_its_own = record.prefetched.saturating_add(check.cost.saturating_mul(behind as u64));
    let level = keyspace.whole_level(check.plan, record.level, not_its_own);
    let hold_lease = hold_lease.unwrap_or(0);
    let receipt = Receipt {
        booking: record.booking,
        id: if is_queued { context.new_id() } else { 0 },
        source: Source::Remote { shard: *shard, hold_entry: record.hold_entry, hold_lease },
    };
    let is_hold = keyspace.rule.is_hold(check.cost);
    let has_prefetched = record.prefetched > 0 && behind == 0;
    if !is_queued && !keyspace.has_slots && !is_hold && !has_prefetched {
        return Decision::Pass(receipt, level);
    }
    let (now, renew_at) = (context.now(), context.next_renewal());
    let decision = keyspace.local.with(check.key, |key| {
        if is_hold {
            key.holds.add(hold_lease, renew_at);
        }
        if has_prefetched {
            let tokens = key.prefetched.tokens.saturating_add(record.prefetched);
            let remaining_in_store = record.level.remaining;
            key.prefetched = Prefetched { tokens, since: now, remaining_in_store };
        }
        match (keyspace.has_slots, is_queued) {
            (true, true) => {
                let until = key.slots.add_waiter(receipt.id, check, now);
                if key.slots.are_all_waiters_listed() && key.slots.begin_report() {
                    follow_ups.push(Call::report_of_slots(keyspace, check));
                }
                Decision::Wait(receipt, Level::default(), until)
            }
            (true, false) => {
                key.slots.note_granted(check.cost, renew_at);
                Decision::Pass(receipt, level)
            }
            (false, true) => {
                key.turns.join(&receipt, record.previous, now.saturating_add(record.wait));
                Decision::Wait(receipt, level, Until::Turn(record.wait))
            }
            (false, false) => Decision::Pass(receipt, level),
        }
    });
    context.needs_upkeep.notify_one();
    decision
}

fn status(Target { keyspace, check, .. }: &Target, record: &Record) -> Status {
    let blocked_for = record.blocked_for;
    let refusal = match record.verdict {
        Verdict::Refused | Verdict::NoRoom if blocked_for > 0 => Some(Reason::Blocked),
        Verdict::Refused | Verdict::NoRoom | Verdict::Struck => Some(Reason::OverLimit),
        _ => None,
    };
    let needs_a_slot = keyspace.has_slots
        && record.wait > 0
        && (blocked_for == 0 || record.level.remaining < check.cost);
    let wait = if needs_a_slot {
        UNKNOWN_WAIT.max(blocked_for)
    } else {
        retry_time(record.wait, record.certain_wait)
    };
    Status { refusal, wait, level: record.level.blocked_for(blocked_for) }
}

/// Answers a peek or a refusal.
fn answer_with_statuses(
    first: Box<Call>,
    others: impl Iterator<Item = Box<Call>>,
    records: &[Record],
    follow_ups: &mut Calls,
) {
    let statuses: Statuses =
        first.targets.iter().zip(records).map(|(target, record)| status(target, record)).collect();
    let refusing = records
        .iter()
        .position(|record| record.wait > 0)
        .filter(|_| matches!(first.operation, Operation::Take));
    let mut has_room_after_all = false;
    if let Some(index) = refusing {
        let Target { keyspace, check, .. } = &first.targets[index];
        let (now, Record { verdict, wait, blocked_for, .. }) =
            (keyspace.context.now(), records[index]);
        // The server was told of less room in the queue, to allow for takes in flight. If there is room
        // now, the call is sent again.
        has_room_after_all = verdict == Verdict::NoRoom
            && keyspace.local.with(check.key, |key| key.room(keyspace.rule.max_queue, now)) > 0;
        // Slots and settled tokens come back at any moment, and another tenant gets another answer.
        let is_steady = |Target { keyspace, .. }: &Target| {
            !keyspace.has_slots && !keyspace.rule.has_holds && keyspace.rule.fair_by.is_none()
        };
        // The next request is refused for another reason after a strike, and once a block has ended.
        if wait > check.max_wait
            && verdict != Verdict::Struck
            && first.targets.iter().all(is_steady)
        {
            let block_ends_in = if blocked_for > 0 { blocked_for } else { FOREVER };
            let lasts = (wait - check.max_wait).min(block_ends_in);
            let targets = first.hash_of_targets();
            keyspace.refusals.remember(check.key, targets, statuses.clone(), now, lasts);
        }
    }
    for mut call in std::iter::once(first).chain(others) {
        call.targets.iter_mut().for_each(Target::end_flight);
        match call.caller.take() {
            Some(caller) if has_room_after_all => {
                call.caller = Some(caller);
                follow_ups.push(call);
            }
            Some(caller) => _ = caller.send(Reply::Statuses(statuses.clone())),
            None => {}
        }
    }
}

/// Anything but a take or a peek has run.
fn finish_write(call: Box<Call>, record: &Record, follow_ups: &mut Calls) {
    let Call { operation, targets, write, caller, .. } = *call;
    let (target, was_found) = (&targets[0], record.verdict == Verdict::Passed);
    let Target { keyspace, check, .. } = target;
    let context = &keyspace.context;
    keyspace.refusals.forget(check.key, || context.now());
    match operation {
        Operation::GiveBack(receipt, _) if was_found => {
            keyspace.local.with(check.key, |key| key.turns.forget(&receipt));
        }
        Operation::ReportSlots(report) => note_report(target, *report, record, follow_ups),
        Operation::OwedCharge(charge) => charge.write.finish(),
        Operation::OwedBlock(block) => {
            let shards = keyspace.rule.shards;
            keyspace
                .owed
                .with_known(check.key, |key| key.note_block_written(block, target.shard, shards));
        }
        Operation::Refresh => keyspace.with_owed(check, |key| key.end_refresh(true)),
        Operation::Heartbeat(_) => {
            context.fleet.note_heartbeat(record.level.used, was_found, context.now());
        }
        _ => {}
    }
    write.into_iter().for_each(|write| write.finish());
    if let Some(caller) = caller {
        _ = caller.send(Reply::Done(was_found));
    }
}

fn note_report(target: &Target, report: Report, record: &Record, follow_ups: &mut Calls) {
    let Target { keyspace, check, .. } = target;
    let now = keyspace.context.now();
    let has_more_to_list = keyspace.local.with(check.key, |key| {
        key.slots.note_answer(report, record.granted, now) && key.slots.begin_report()
    });
    if has_more_to_list {
        follow_ups.push(Call::report_of_slots(keyspace, check));
    }
}
