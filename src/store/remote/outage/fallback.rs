//! What a rule decides while its store is out of reach, by its `on_store_error`.

use super::attempts::Attempts;
use super::owed::{Block, Change, OwedCharge, OwedKey};
use super::share::ShareKey;
use crate::algorithm::{CheckedLimit, Level, Numbers, Params};
use crate::config::{KeyId, OnStoreError};
use crate::reason::Reason;
use crate::store::check::{Check, Decision, Ending, Receipt, Source, Status, Until};
use crate::store::remote::keyspace::Keyspace;
use crate::time::{HOUR, Nanos, UNKNOWN_WAIT, scale_down, scale_up};

/// A limit whose period is longer than this is rationed. It is also the longest wait for a ration's turn.
const LONG_PERIOD: Nanos = HOUR;
/// The fleet gives a key this fraction of such a limit in each hour.
const RATIONS_PER_LIMIT: u64 = 10;

/// If the store `is_answering`, only our own queue had no time for the call. The other instances then use
/// the whole limit, so a share would come on top of it.
pub(crate) fn decide(keyspace: &Keyspace, check: &Check, is_answering: bool) -> Decision {
    match keyspace.rule.on_store_error {
        OnStoreError::Allow => return allow(keyspace, check),
        OnStoreError::Local if !is_answering => {}
        _ => return Decision::Refuse(store_down()),
    }
    let known = keyspace.cache.status(&Check { max_wait: 0, ..*check });
    if known.refusal == Some(Reason::Blocked) {
        return match known.wait <= check.max_wait {
            true => Decision::Wait(Receipt::UNCOUNTED, known.level, Until::Retry(known.wait)),
            false => Decision::Refuse(known),
        };
    }
    if keyspace.has_slots {
        return take_slots(keyspace, check);
    }
    keyspace.with_owed(check, |key| take_tokens(keyspace, check, key, known))
}

fn store_down() -> Status {
    Status::refused(Reason::StoreDown, UNKNOWN_WAIT)
}

fn is_rationed(check: &Check) -> bool {
    check.plan.numbers.period > LONG_PERIOD
}

fn share_key<'a>(keyspace: &'a Keyspace, check: &Check) -> ShareKey<'a> {
    keyspace.share.key(check, keyspace.context.fleet.instances())
}

/// The key's share, which is started from the `known` level at its first request in an outage.
fn started_share<'a>(
    keyspace: &'a Keyspace,
    check: &Check,
    key: &mut OwedKey,
    known: Level,
) -> ShareKey<'a> {
    let share = share_key(keyspace, check);
    // A key that is not kept cannot tell whether it was started, and must not get a share for each request.
    if !key.is_started && (key.is_kept || share.level().used == 0) {
        share.start_from(known, is_rationed(check));
        let now = keyspace.context.now();
        (key.is_started, key.attempts) = (true, Attempts::new(known, now));
        key.recovers_at = now.saturating_add(known.whole_in);
    }
    key.check = *check;
    share
}

fn take_tokens(keyspace: &Keyspace, check: &Check, key: &mut OwedKey, known: Status) -> Decision {
    let mut share = started_share(keyspace, check, key, known.level);
    let is_rationed = is_rationed(check);
    if is_rationed {
        share.check.max_wait = check.max_wait.min(LONG_PERIOD);
    }
    let decision = match !is_rationed || fits_ration(keyspace, check, key, &share, known.level) {
        true => share.acquire(),
        false => Decision::Refuse(store_down()),
    };
    let mut owe = |receipt, wait, level| owe(keyspace, check, key, receipt, wait, level);
    let status = match decision {
        Decision::Pass(receipt, level) => return Decision::Pass(owe(receipt, 0, level), level),
        Decision::Wait(receipt, level, Until::Turn(wait)) => {
            return Decision::Wait(owe(receipt, wait, level), level, Until::Turn(wait));
        }
        Decision::Refuse(status) if !is_rationed => status,
        // Only the store's own word shows that a quota is spent.
        Decision::Refuse(_) if known.wait > check.max_wait => known,
        Decision::Refuse(_) => return Decision::Refuse(store_down()),
        other => return other,
    };
    if status.refusal != Some(Reason::OverLimit) || keyspace.rule.block_for.is_none() {
        return Decision::Refuse(status);
    }
    let (levels, now) = ([known.level, status.level], keyspace.context.now());
    let is_strike = status.level.held == 0
        && key.attempts.note_refusal(check, &keyspace.rule.limit, levels, now);
    Decision::Refuse(if is_strike { strike(keyspace, check, key, status) } else { status })
}

/// The first request of each hour may be larger than the ration, but not than the share: one such request
/// on each instance would add up to more than the limit.
fn fits_ration(
    keyspace: &Keyspace,
    check: &Check,
    key: &mut OwedKey,
    share: &ShareKey<'_>,
    known: Level,
) -> bool {
    let (context, numbers) = (&keyspace.context, check.plan.numbers);
    let (limit, instances) = (numbers.count.max(numbers.capacity), context.fleet.instances());
    let ration = limit / RATIONS_PER_LIMIT.saturating_mul(instances);
    key.ration.renew_if_due(context.now());
    // A key that is not kept has only its share to tell what it has spent, and gets one ration in all.
    if !key.is_kept {
        key.ration.spent = share.level().used.saturating_sub(share.part_of(known.used, true));
    }
    let is_within_share = instances == 1 || check.cost <= limit.div_ceil(instances);
    (key.ration.spent == 0 && is_within_share)
        || key.ration.spent.saturating_add(check.cost) <= ration
}

/// Notes a charge that the share has granted, with its turn after `wait`. Returns its receipt.
fn owe(
    keyspace: &Keyspace,
    check: &Check,
    key: &mut OwedKey,
    receipt: Receipt,
    wait: Nanos,
    level: Level,
) -> Receipt {
    let (now, refills) = (keyspace.context.now(), keyspace.rule.limit.refills);
    let expires_at = now.saturating_add(wait).saturating_add(level.whole_in);
    let shard = (key.last_shard + 1) % keyspace.shards(check.plan);
    key.last_shard = shard;
    key.recovers_at = key.recovers_at.max(expires_at);
    key.instances = key.instances.min(keyspace.context.fleet.instances());
    key.attempts.note_pass(check, now);
    key.ration.spent = key.ration.spent.saturating_add(check.cost);
    if keyspace.rule.is_hold(check.cost) {
        key.open_holds += 1;
    } else {
        let due_at = (wait > 0 && !refills).then(|| now.saturating_add(wait));
        let change = Change { amount: signed(check.cost), requests: 1, due_at, expires_at, shard };
        key.add(change, refills, now, keyspace.pending());
    }
    let is_counted = keyspace.rule.on_store_error == OnStoreError::Local;
    Receipt { source: Source::Fallback { is_counted, shard, expires_at }, ..receipt }
}

fn signed(amount: u64) -> i64 {
    i64::try_from(amount).unwrap_or(i64::MAX)
}

fn strike(keyspace: &Keyspace, check: &Check, key: &mut OwedKey, status: Status) -> Status {
    let time = keyspace.cache.strike(check);
    let until = keyspace.context.now().saturating_add(time);
    key.add_block(Block { until, is_strike: true }, keyspace.pending());
    Status { wait: status.wait.max(time), level: status.level.blocked_for(time), ..status }
}

fn slots_receipt(id: u64, is_counted: bool) -> Receipt {
    let source = Source::Fallback { is_counted, shard: 0, expires_at: 0 };
    Receipt { id, source, ..Receipt::default() }
}

fn take_slots(keyspace: &Keyspace, check: &Check) -> Decision {
    let (context, share) = (&keyspace.context, keyspace.share_of_slots(check));
    let decision = keyspace.local.with(check.key, |key| {
        let passes = key.slots.try_take(check, share, keyspace.pending());
        let used = key.slots.held();
        let level = Level { remaining: share.saturating_sub(used), used, ..Level::default() };
        if passes {
            Decision::Pass(slots_receipt(0, true), level)
        } else if check.max_wait > 0 && key.slots.waiting() < keyspace.rule.max_queue {
            let id = context.new_id();
            let until = key.slots.add_waiter(id, check, context.now());
            Decision::Wait(slots_receipt(id, true), Level::default(), until)
        } else {
            Decision::Refuse(Status::of(UNKNOWN_WAIT, false, Reason::OverLimit, level))
        }
    });
    context.needs_upkeep.notify_one();
    match decision {
        Decision::Refuse(status)
            if keyspace.rule.block_for.is_some()
                && status.level.used.saturating_add(check.cost) > check.plan.numbers.capacity =>
        {
            Decision::Refuse(keyspace.with_owed(check, |key| strike(keyspace, check, key, status)))
        }
        decision => decision,
    }
}

/// Passes the request. It is owed all the same.
fn allow(keyspace: &Keyspace, check: &Check) -> Decision {
    if keyspace.has_slots {
        keyspace.local.with(check.key, |key| key.slots.take(check, keyspace.pending()));
        keyspace.context.needs_upkeep.notify_one();
        return Decision::Pass(slots_receipt(0, false), Level::default());
    }
    let known = keyspace.cache.status(check).level;
    let receipt = keyspace.with_owed(check, |key| {
        let share = started_share(keyspace, check, key, known);
        // A bucket's debt would grow for as long as the outage lasts, and then shut the key out.
        if !keyspace.rule.limit.refills || share.level().used < check.plan.numbers.capacity {
            share.force();
        }
        owe(keyspace, check, key, Receipt::default(), 0, share.level())
    });
    Decision::Pass(receipt, Level::default())
}

/// Decides for the key's waiters, after a report of its slots has failed.
pub(crate) fn serve_waiters(keyspace: &Keyspace, check: &Check) {
    let is_blocked =
        || keyspace.cache.status(&Check { max_wait: 0, ..*check }).refusal == Some(Reason::Blocked);
    let (pending, now) = (keyspace.pending(), keyspace.context.now());
    keyspace.local.with(check.key, |key| match keyspace.rule.on_store_error {
        _ if key.slots.waiting() == 0 => {}
        OnStoreError::Allow => key.slots.serve(|_| u64::MAX, pending),
        OnStoreError::Local if is_blocked() => {}
        OnStoreError::Local => key.slots.serve(|waiter| keyspace.share_of_slots(waiter), pending),
        _ => key.slots.dismiss_waiters_unheard_since(now.saturating_sub(keyspace.lease)),
    });
}

/// Refunds or settles tokens that the fallback has granted. The outage may be long over.
pub(crate) fn end(keyspace: &Keyspace, check: &Check, receipt: Receipt, ending: Ending) {
    let Source::Fallback { shard, expires_at, .. } = receipt.source else { return };
    let actual = if let Ending::Settle(actual) = ending { actual } else { 0 };
    let (now, refills) = (keyspace.context.now(), keyspace.rule.limit.refills);
    keyspace.with_owed(check, |key| {
        let share = share_key(keyspace, check);
        share.end(receipt, ending);
        key.attempts.settle(check, actual, now);
        key.ration.spent = key.ration.spent.saturating_sub(check.cost).saturating_add(actual);
        let kept = signed(actual.min(check.cost));
        let (amount, requests) = if keyspace.rule.is_hold(check.cost) {
            key.open_holds = key.open_holds.saturating_sub(1);
            (kept, i64::from(actual > 0))
        } else {
            (kept - signed(check.cost), -i64::from(actual == 0))
        };
        let change = Change { amount, requests, due_at: None, expires_at, shard };
        key.add(change, refills, now, keyspace.pending());
        // As in memory, an excess is charged at the time of the settlement.
        if actual > check.cost {
            let expires_at = now.saturating_add(share.level().whole_in);
            let amount = signed(actual - check.cost);
            let change = Change { amount, requests: 0, due_at: None, expires_at, shard };
            key.add(change, refills, now, keyspace.pending());
            key.recovers_at = key.recovers_at.max(expires_at);
        }
    });
}

/// Follows a settlement of what the store has granted, so that an outage starts from the true cost.
pub(crate) fn follow_settlement(keyspace: &Keyspace, check: &Check, actual: u64) {
    if keyspace.rule.is_hold(check.cost) || actual > check.cost {
        keyspace.cache.settle(check, actual);
        if keyspace.owed.with_known(check.key, |key| key.is_started) == Some(true) {
            share_key(keyspace, check).follow_settlement(actual);
        }
    }
}

/// Whether a take that was lost in flight would have passed, by what the store last said and after those
/// that were lost before it.
pub(crate) fn had_room(keyspace: &Keyspace, check: &Check) -> bool {
    let known = keyspace.cache.status(&Check { max_wait: 0, ..*check });
    let undone = keyspace.owed.with_known(check.key, |key| key.undone).unwrap_or(0);
    let Numbers { count, period, capacity, .. } = check.plan.numbers;
    // A bucket charges a waiter at once. Of those, a period's worth is the most that is undone.
    let charges_waiters = keyspace.rule.limit.refills && !is_rationed(check);
    let awaited =
        if charges_waiters { scale_down(check.max_wait.min(period), count, period) } else { 0 };
    let (cost, left) = (check.cost.min(capacity), known.level.remaining.saturating_add(awaited));
    known.refusal != Some(Reason::Blocked) && undone.saturating_add(cost) <= left
}

/// Owes the refund of a lost take that [`had_room`], as for one that is answered late. If the take has not
/// run, that leaves the count short, which is better than to charge for a request twice or for a refusal.
pub(crate) fn undo_lost_take(keyspace: &Keyspace, check: &Check, shard: u8) {
    keyspace.with_owed(check, |key| key.undone = key.undone.saturating_add(check.cost));
    // A report puts slots right. And a ceiling must not be passed for a refund that was not due.
    if keyspace.has_slots || keyspace.rule.on_store_error == OnStoreError::Deny {
        return;
    }
    let (known, numbers) = (keyspace.cache.status(check).level, check.plan.numbers);
    let expires_in = match keyspace.rule.plans.limit_under(&check.plan) {
        limit if limit.refills => {
            known.whole_in.saturating_add(scale_up(check.cost, numbers.period, numbers.count))
        }
        CheckedLimit { params: Params::Window(window), .. }
            if window.is_fixed() && known.used > 0 =>
        {
            known.whole_in
        }
        limit @ CheckedLimit { params: Params::Window(window), .. } if limit.follows_calendar => {
            let date = keyspace.context.settings.clock.calendar_now();
            window.calendar().end_of_window(date).saturating_sub(date)
        }
        _ => numbers.period,
    };
    let now = keyspace.context.now();
    let (amount, expires_at) = (-signed(check.cost), now.saturating_add(expires_in));
    keyspace.with_owed(check, |key| {
        let change = Change { amount, requests: 0, due_at: None, expires_at, shard };
        key.add(change, keyspace.rule.limit.refills, now, keyspace.pending());
    });
}

/// Takes out what is to be written for the key now, with the check to write it under.
pub(crate) fn take_owed(
    keyspace: &Keyspace,
    key: KeyId,
) -> Option<(Check, Vec<OwedCharge>, Option<Block>)> {
    keyspace.owed.with_known(key, |key| {
        let check = Check { cost: 1, max_wait: 0, tenant: None, ..key.check };
        let instances = key.instances.min(keyspace.context.fleet.instances());
        let share = keyspace.share.key(&check, instances).check.plan.numbers;
        let refill = keyspace.rule.limit.refills.then_some((share.count, share.period));
        let (charges, block) = key.take_due(refill, keyspace.context.now())?;
        Some((check, charges, block))
    })?
}
