//! The part of an [`Acquisition`] that needs Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::acquisition::Acquisition;
use super::charge::Charge;
use crate::store::check::{Check, Status};
use crate::store::redis::MAX_ROW;
use crate::store::redis::call::Reply;
use crate::store::redis::rule::RedisRule;

/// The indices of the charges that travel in one call.
type Row = SmallVec<[usize; 4]>;

/// Takes the request through as many rules as one call can. After a refusal, it only looks at them.
pub(super) async fn round_trip(acquisition: &mut Acquisition) {
    let row = next_row(acquisition);
    if acquisition.charges.iter().any(|charge| charge.max_wait > 0) {
        let waited = acquisition.time_since_arrival();
        for index in &row {
            let charge = &mut acquisition.charges[*index];
            charge.check.max_wait = charge.max_wait.saturating_sub(waited);
        }
    }
    let pending = {
        let checks = row.iter().filter_map(|index| in_redis(&acquisition.charges[*index]));
        let (first, _) = checks.clone().next().expect("only a rule in Redis needs a round trip");
        if acquisition.is_refused { first.peek(checks) } else { first.take(checks) }
    };
    match pending.await {
        Reply::Answers(granted) => granted.accept(|decision| acquisition.apply(decision)),
        Reply::Statuses(statuses) => apply_statuses(acquisition, &row, &statuses),
        Reply::Unreachable(_) => fall_back(acquisition, &row),
    }
}

fn next_row(acquisition: &Acquisition) -> Row {
    let charges = &acquisition.charges;
    // A shadow rule travels alone, since its refusal must not stop the others.
    let can_join = |index: &usize| {
        let charge = &charges[*index];
        !charge.is_shadow() && in_redis(charge).is_some_and(|(rule, _)| rule.travels_in_rows())
    };
    let is_unknown =
        |index: &usize| charges[*index].status.is_none() && !charges[*index].is_shadow();
    let mut undecided: Row = if acquisition.is_refused {
        (0..charges.len()).filter(is_unknown).take(MAX_ROW).collect()
    } else {
        (acquisition.current..charges.len()).take(MAX_ROW).collect()
    };
    undecided.truncate(undecided.iter().copied().take_while(can_join).count().max(1));
    undecided
}

fn apply_statuses(acquisition: &mut Acquisition, row: &[usize], statuses: &[Status]) {
    for (index, status) in row.iter().zip(statuses) {
        acquisition.charges[*index].status = Some(*status);
    }
    // The script stops at the first rule that would make the request wait, and that one refused it.
    if !acquisition.is_refused
        && let Some(position) = statuses.iter().position(|status| status.wait > 0)
    {
        acquisition.current = row[position];
        acquisition.refuse(statuses[position]);
    }
}

/// Decides the whole row without Redis, so that the request pays the deadline once.
fn fall_back(acquisition: &mut Acquisition, row: &[usize]) {
    for index in row {
        let charge = &acquisition.charges[*index];
        let Some((rule, check)) = in_redis(charge) else { continue };
        if acquisition.is_refused {
            acquisition.charges[*index].status = Some(rule.peek_without_redis(check));
        } else if acquisition.current == *index {
            charge.rule().counters.store_fallbacks.fetch_add(1, Relaxed);
            acquisition.apply(rule.take_without_redis(check));
        }
    }
}

fn in_redis(charge: &Charge) -> Option<(&Arc<RedisRule>, &Check)> {
    Some((charge.rule().store.as_redis()?, &charge.check))
}
