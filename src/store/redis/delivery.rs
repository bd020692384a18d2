//! Hands each call of a batch its part of the script's reply, and notes what that tells of the keys.

use smallvec::SmallVec;

use super::batch::Batch;
use super::call::{Call, Calls, Operation, Reply, Target};
use super::local::keys::Prefetched;
use super::refusals::Statuses;
use super::wire::{Record, Verdict};
use crate::algorithm::interface::Level;
use crate::config::OnStoreError;
use crate::error::Error;
use crate::reason::Reason;
use crate::store::check::{Decision, Receipt, Signal, Source, Status, Until, retry_time};
use crate::time::{FOREVER, UNKNOWN_WAIT};

/// Adds the calls that the answers give rise to, to `follow_ups`.
pub(super) fn deliver(batch: Batch, mut reply: &[u8], follow_ups: &mut Calls) {
    for group in batch.groups {
        let mut calls = group.into_iter();
        while let Some(first) = calls.next() {
            let Some(records) = read_row(&mut reply, &first) else {
                first.lose(&Error::new("Redis gave a reply that is not our script's"), follow_ups);
                continue;
            };
            let (times, verdict) = (records[0].times, records[0].verdict);
            if let Operation::Take = first.operation {
                first
                    .row
                    .iter()
                    .zip(&records)
                    .for_each(|(target, record)| note_level(target, record));
            }
            let operation = first.operation;
            match (operation, verdict) {
                (Operation::Take, Verdict::Passed | Verdict::Queued) => {
                    for (call, behind) in std::iter::once(first)
                        .chain(calls.by_ref().take(times - 1))
                        .zip((0..times).rev())
                    {
                        grant(call, &records, behind, follow_ups);
                    }
                }
                (Operation::Take | Operation::Peek, _) => {
                    let others = calls.by_ref().take(times - 1);
                    answer_with_statuses(first, others, &records, follow_ups);
                }
                (Operation::Renew, _) => renewed(&first.row[0], &records[0], follow_ups),
                _ => landed(first, verdict == Verdict::Passed),
            }
        }
    }
}

/// A record for each rule, up to the one that queues the request.
fn read_row(reply: &mut &[u8], call: &Call) -> Option<SmallVec<[Record; 3]>> {
    let mut records = SmallVec::<[Record; 3]>::new();
    let tells_holds = matches!(call.operation, Operation::Take | Operation::Peek);
    for target in &call.row {
        let record = Record::read(reply, tells_holds && target.keyspace.rule.has_holds)?;
        records.push(record);
        if record.verdict == Verdict::Queued {
            break;
        }
    }
    Some(records)
}

fn note_level(Target { keyspace, check, .. }: &Target, record: &Record) {
    keyspace.note_level(check.plan, record.level.remaining);
    if !keyspace.is_leased {
        let Level { remaining, used, held, .. } = record.level;
        let without_holds = if held > 0 {
            check.plan.numbers.capacity.saturating_sub(used - held)
        } else if record.verdict == Verdict::Queued {
            // A queued request's level is that at its turn, and until then the key has nothing.
            0
        } else {
            remaining.saturating_mul(keyspace.shards(check.plan).into())
        };
        if keyspace.rule.has_holds {
            keyspace.fallback.follow_with_holds(check, without_holds, held);
        } else {
            keyspace.fallback.follow(check, without_holds);
        }
        // A larger request that was refused now has longer to wait than is remembered.
        if matches!(record.verdict, Verdict::Passed | Verdict::Queued) {
            keyspace.refusals.forget(check.key, keyspace.context.clock.now());
        }
    } else if record.verdict == Verdict::Passed {
        // Another instance may have lifted a block. A reset frees no slots.
        keyspace.fallback.reset(check);
    }
    if record.blocked_for() > 0 {
        keyspace.fallback.block(check, record.blocked_for(), false);
    }
}

/// `behind` is how many equal requests passed after this one in the same update.
fn grant(mut call: Box<Call>, records: &[Record], behind: usize, follow_ups: &mut Calls) {
    let Call { row, decisions, .. } = &mut *call;
    for (target, record) in row.iter().zip(records) {
        decisions.push(decision(target, record, behind));
    }
    row.iter_mut().for_each(|target| target.in_flight = None);
    let Some(caller) = call.caller.take() else { return undo_late(&call, follow_ups) };
    if let Err(Reply::Decisions(call)) = caller.send(Reply::Decisions(call)) {
        call.undo(follow_ups);
    }
}

/// The answer has come after `on_store_error` decided. If that may have let the request through,
/// its tokens stay spent, and a hold becomes final when its lease lapses.
fn undo_late(call: &Call, follow_ups: &mut Calls) {
    let was_denied =
        call.row.iter().any(|target| target.keyspace.rule.on_store_error == OnStoreError::Deny);
    for (Target { keyspace, check, .. }, decision) in call.row.iter().zip(&call.decisions) {
        match decision {
            Decision::Pass(receipt, _) if !was_denied && !keyspace.is_leased => {
                keyspace.end_hold(check, *receipt, check.cost);
            }
            Decision::Wait(receipt, ..) if !receipt.is_counted() => {}
            Decision::Pass(receipt, _) | Decision::Wait(receipt, ..) => {
                Call::give_back(keyspace, check, *receipt, follow_ups)
            }
            _ => {}
        }
    }
}

fn decision(
    Target { keyspace, check, shard, id, hold_lease, .. }: &Target,
    record: &Record,
    behind: usize,
) -> Decision {
    let is_queued = record.verdict == Verdict::Queued;
    if is_queued && record.booking.turn == 0 {
        let until = Until::Retry(retry_time(record.wait, record.certain_wait));
        return Decision::Wait(Receipt::UNCOUNTED, record.level, until);
    }
    let (previous_turn, prefetched) = if is_queued { (record.extra, 0) } else { (0, record.extra) };
    let not_its_own = prefetched.saturating_add(check.cost.saturating_mul(behind as u64));
    let level = keyspace.whole_level(check.plan, record.level, not_its_own);
    let receipt = Receipt {
        booking: record.booking,
        id: *id,
        source: Source::Redis {
            shard: *shard,
            hold_entry: record.hold_entry,
            hold_lease: *hold_lease,
            previous_turn,
        },
    };
    if keyspace.is_hold(check) {
        let renew_at = keyspace.context.next_renewal();
        keyspace.local.with(check.key, |key| key.holds.add(*hold_lease, renew_at));
        keyspace.needs_upkeep.notify_one();
    }
    if !is_queued && !keyspace.is_leased && (prefetched == 0 || behind > 0) {
        return Decision::Pass(receipt, level);
    }
    let (now, renew_at) = (keyspace.context.clock.now(), keyspace.context.next_renewal());
    let decision = keyspace.local.with(check.key, |key| match (keyspace.is_leased, is_queued) {
        (true, true) => {
            let signal = key.leases.add_waiter(*id, *check, record.extra > 0, now, renew_at);
            Decision::Wait(receipt, Level::default(), Until::Signalled { signal, ask_again: None })
        }
        (true, false) => {
            key.leases.add_holder(*id, *check, renew_at);
            keyspace.fallback.hold(check);
            Decision::Pass(receipt, level)
        }
        (false, true) => {
            key.turns.join(&receipt, now.saturating_add(record.wait));
            Decision::Wait(receipt, level, Until::Turn(record.wait))
        }
        (false, false) => {
            let tokens = key.prefetched.tokens.saturating_add(prefetched);
            key.prefetched =
                Prefetched { tokens, since: now, remaining_in_redis: record.level.remaining };
            Decision::Pass(receipt, level)
        }
    });
    keyspace.needs_upkeep.notify_one();
    decision
}

fn status(Target { keyspace, check, .. }: &Target, record: &Record) -> Status {
    let blocked_for = record.blocked_for();
    let refusal = match record.verdict {
        Verdict::Refused if blocked_for > 0 => Some(Reason::Blocked),
        Verdict::Refused | Verdict::Struck => Some(Reason::OverLimit),
        _ => None,
    };
    let needs_a_slot = keyspace.is_leased
        && record.wait > 0
        && (blocked_for == 0 || record.level.remaining < check.cost);
    let wait = if needs_a_slot {
        UNKNOWN_WAIT.max(blocked_for)
    } else {
        retry_time(record.wait, record.certain_wait)
    };
    Status { refusal, wait, level: record.level.blocked_for(blocked_for) }
}

/// Answers a look or a refusal.
fn answer_with_statuses(
    first: Box<Call>,
    others: impl Iterator<Item = Box<Call>>,
    records: &[Record],
    follow_ups: &mut Calls,
) {
    let statuses: Statuses =
        first.row.iter().zip(records).map(|(target, record)| status(target, record)).collect();
    let refusing = records
        .iter()
        .position(|record| record.wait > 0)
        .filter(|_| matches!(first.operation, Operation::Take));
    let mut has_room_after_all = false;
    if let Some(rule) = refusing {
        let Target { keyspace, check, .. } = &first.row[rule];
        let (now, wait) = (keyspace.context.clock.now(), records[rule].wait);
        // Redis was told of less room in the queue, to allow for takes in flight. If there is room now,
        // the call is sent again.
        has_room_after_all = wait < check.max_wait
            && records[rule].verdict != Verdict::Struck
            && keyspace.local.with(check.key, |key| key.room(keyspace.rule.max_queue, now)) > 0;
        // Slots and settled tokens come back at any moment, and another tenant gets another answer.
        let is_steady = |Target { keyspace, .. }: &Target| {
            !keyspace.is_leased && !keyspace.rule.has_holds && keyspace.rule.fair_by.is_none()
        };
        // The next request is refused for another reason after a strike, and once a block has ended.
        if wait > check.max_wait
            && records[rule].verdict != Verdict::Struck
            && first.row.iter().all(is_steady)
        {
            let blocked_for = Some(records[rule].blocked_for()).filter(|time| *time > 0);
            let lasts = (wait - check.max_wait).min(blocked_for.unwrap_or(FOREVER));
            keyspace.refusals.remember(check.key, first.row_hash(), statuses.clone(), now, lasts);
        }
    }
    for mut call in std::iter::once(first).chain(others) {
        call.row.iter_mut().for_each(|target| target.in_flight = None);
        if has_room_after_all {
            follow_ups.push(call);
        } else if let Some(caller) = call.caller {
            _ = caller.send(Reply::Statuses(statuses.clone()));
        }
    }
}

fn renewed(Target { keyspace, check, id, .. }: &Target, record: &Record, follow_ups: &mut Calls) {
    let now = keyspace.context.clock.now();
    let (grant, to_poll) = keyspace.local.with(check.key, |key| {
        match key.leases.renewed(*id, record.verdict == Verdict::Passed, now) {
            Some(grant) => {
                keyspace.fallback.hold(check);
                (Some(grant), Vec::from_iter(key.leases.call_next()))
            }
            None => (None, key.leases.possible_overtakers(*id, record.extra)),
        }
    });
    if let Some(grant) = grant {
        _ = grant.send(Signal::Go);
    }
    follow_ups.extend(to_poll.into_iter().map(|waiter| Call::renewal(keyspace, waiter)));
}

/// A release, refund, settlement, reset or block has run.
fn landed(mut call: Box<Call>, was_accepted: bool) {
    let Target { keyspace, check, .. } = &call.row[0];
    if !keyspace.is_leased {
        keyspace.refusals.forget(check.key, keyspace.context.clock.now());
        if let (Operation::GiveBack(receipt), true) = (call.operation, was_accepted) {
            keyspace.local.with(check.key, |key| key.turns.forget(&receipt));
        }
    }
    if let Some((debt, _)) = call.debt.take() {
        debt.pay();
    }
    if let Some(caller) = call.caller.take() {
        _ = caller.send(Reply::Done(was_accepted));
    }
}
