//! The calls that nobody waits for: those that end a grant, and those that write what an outage has left.

use std::sync::Arc;

use super::call::{Call, Calls, Operation, Target};
use super::command::Turn;
use super::keyspace::Keyspace;
use super::outage::fallback;
use crate::config::KeyId;
use crate::store::check::{Check, Confirmation, Decision, Receipt, Source};
use crate::time::{Nanos, scale_up};

/// Ends a grant in this process, and returns the call that settles it in the store.
pub(super) fn settle(
    keyspace: &Arc<Keyspace>,
    check: &Check,
    receipt: Receipt,
    actual: u64,
) -> Box<Call> {
    keyspace.end_hold(check, receipt);
    fallback::follow_settlement(keyspace, check, actual);
    ending(keyspace, check, receipt, Operation::Settle(receipt, actual), actual)
}

/// Ends a grant in this process, and adds the calls that undo it in the store.
pub(super) fn give_back(
    keyspace: &Arc<Keyspace>,
    check: &Check,
    receipt: Receipt,
    calls: &mut Calls,
) {
    if keyspace.has_slots {
        return calls.extend(release(keyspace, check, receipt, None));
    }
    if keyspace.end_hold(check, receipt) {
        fallback::follow_settlement(keyspace, check, 0);
    }
    keyspace.refusals.forget(check.key, || keyspace.context.now());
    let call = |(check, receipt, previous): (Check, Receipt, Turn)| {
        ending(keyspace, &check, receipt, Operation::GiveBack(receipt, previous), 0)
    };
    let unwanted = keyspace.local.with(check.key, |key| key.turns.leave(check, receipt));
    calls.extend(unwanted.into_iter().map(call));
}

/// Frees a request's slots, or its place among the waiters. Returns the call that tells the store, unless
/// one is queued already. `confirm` is dropped once that call has been answered, or has failed.
pub(super) fn release(
    keyspace: &Arc<Keyspace>,
    check: &Check,
    receipt: Receipt,
    confirm: Option<Confirmation>,
) -> Option<Box<Call>> {
    let is_first = keyspace.local.with(check.key, |key| {
        key.slots.release(receipt.id, check, confirm, &keyspace.context.pending);
        key.slots.begin_report()
    });
    is_first.then(|| Call::report_of_slots(keyspace, check))
}

/// Gives back what was granted to a caller who has gone, or for whom the fallback has decided.
pub(super) fn undo(call: &Call, calls: &mut Calls) {
    for (Target { keyspace, check, .. }, decision) in call.targets.iter().zip(&call.decisions).rev()
    {
        match decision {
            // A settlement also reaches a key that others have begun to wait for.
            Decision::Pass(receipt, _) if !keyspace.has_slots => {
                calls.push(settle(keyspace, check, *receipt, 0));
            }
            Decision::Pass(receipt, _) | Decision::Wait(receipt, ..) if receipt.is_counted() => {
                give_back(keyspace, check, *receipt, calls);
            }
            _ => {}
        }
    }
}

pub(super) fn return_prefetched(keyspace: &Arc<Keyspace>, key: KeyId, tokens: u64) -> Box<Call> {
    let (check, receipt) = (Check::plain(&keyspace.rule, key, tokens), Receipt::default());
    ending(keyspace, &check, receipt, Operation::Settle(receipt, 0), 0)
}

pub(super) fn renew_holds(keyspace: &Arc<Keyspace>, key: KeyId, lease: u16) -> Box<Call> {
    let mut target = Target::new(keyspace, &Check::plain(&keyspace.rule, key, 0), 0);
    target.hold_lease = Some(lease);
    Call::new(Operation::RenewHolds, target)
}

/// The calls that write what the key is owed from an outage, and then read how it stands.
pub(super) fn owed(keyspace: &Arc<Keyspace>, key: KeyId) -> Calls {
    let Some((check, charges, block)) = fallback::take_owed(keyspace, key) else {
        return Calls::new();
    };
    let call = |operation, shard| Call::new(operation, Target::new(keyspace, &check, shard));
    let mut calls = Calls::new();
    for charge in charges {
        let shard = charge.shard;
        calls.push(call(Operation::OwedCharge(Box::new(charge)), shard));
    }
    if let Some(block) = block {
        calls.extend(
            (0..keyspace.rule.shards).map(|shard| call(Operation::OwedBlock(block), shard)),
        );
    }
    calls.push(call(Operation::Refresh, 0));
    calls
}

/// A refund or settlement, which stays queued through an outage for as long as it can matter.
fn ending(
    keyspace: &Arc<Keyspace>,
    check: &Check,
    receipt: Receipt,
    operation: Operation,
    actual: u64,
) -> Box<Call> {
    let mut target = Target::new(keyspace, check, 0);
    if let Source::Remote { shard, hold_lease, .. } = receipt.source {
        (target.shard, target.hold_lease) = (shard, Some(hold_lease));
    }
    let mut call = Call::new(operation, target);
    let kept_for = matters_for(keyspace, check, actual).max(keyspace.lease);
    call.kept_until = Some(keyspace.context.now().saturating_add(kept_for));
    call.write = Some(keyspace.pending().begin());
    call
}

/// How long until the difference between the charge and its `actual` cost has grown back, or its window ends.
fn matters_for(keyspace: &Keyspace, check: &Check, actual: u64) -> Nanos {
    let numbers = check.plan.numbers;
    if keyspace.rule.limit.refills {
        scale_up(check.cost.abs_diff(actual), numbers.period, numbers.count)
    } else {
        numbers.period
    }
}
