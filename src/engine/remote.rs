//! The part of an [`Acquisition`] that needs a shared store.
//!
//! A rule and the shared rules that follow it travel as one call. A shadow rule, a prefetching rule and any rule on
//! a cluster travels alone. A later rule in memory that is going to refuse is asked first.
//!
//! | The reply | Then |
//! |---|---|
//! | `Decisions`: one for each rule, up to the first wait | They are applied, and the loop goes on. |
//! | `Statuses`: a rule refuses, and nothing is charged | The request is refused. |
//! | `Unreachable` | Each rule's fallback decides, and what it passes is owed (`store/remote/outage/`). |
//! | `Overloaded`: our own queue was too long | A 503, or a pass under `allow`. |
//! | `TooManyTargets`: the server takes one key at a time | The rules are sent again, one by one. |

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::acquisition::Acquisition;
use super::charge::Charge;
use crate::reason::Reason;
use crate::store::check::{Check, Status};
use crate::store::remote::{MAX_TARGETS, RemoteRule, Reply};
use crate::store::rule_store::RuleStore;

/// The indices of the charges that are sent in one call.
type Indices = SmallVec<[usize; 4]>;

/// Decides as many of the request's rules as fit in one call. After a refusal, it only peeks at them.
pub(super) async fn round_trip(acquisition: &mut Acquisition) {
    if !acquisition.is_refused && move_local_refusal_ahead(acquisition) {
        return;
    }
    let indices = next_call(acquisition);
    if acquisition.is_refused && !is_refused_by_store(acquisition) {
        return estimate(acquisition, &indices);
    }
    if acquisition.charges.iter().any(|charge| charge.max_wait > 0) {
        let waited = acquisition.time_since_arrival();
        for index in &indices {
            let charge = &mut acquisition.charges[*index];
            charge.check.max_wait = charge.max_wait.saturating_sub(waited);
        }
    }
    let reply = {
        let checks = indices.iter().filter_map(|index| remote(&acquisition.charges[*index]));
        let (first, _) = checks.clone().next().expect("only a shared rule needs a round trip");
        if acquisition.is_refused { first.peek(checks) } else { first.take(checks) }
    };
    let reply = reply.await;
    match reply {
        Reply::Decisions(mut call) => {
            call.decisions.drain(..).for_each(|decision| acquisition.apply(decision))
        }
        Reply::Statuses(statuses) => apply_statuses(acquisition, &indices, &statuses),
        Reply::TooManyTargets => {}
        Reply::Done(_) | Reply::Answer(_) => {
            unreachable!("a take or a peek is answered with decisions or statuses")
        }
        Reply::Overloaded => fall_back(acquisition, &indices, true),
        Reply::Unreachable(_) => fall_back(acquisition, &indices, false),
    }
}

/// Moves a later rule in memory to the front if it is going to refuse, which spares the store the call. A
/// shedding rule cannot tell in advance, so it counts as refusing. True if a rule was moved.
fn move_local_refusal_ahead(acquisition: &mut Acquisition) -> bool {
    let undecided = &mut acquisition.charges[acquisition.current..];
    let may_refuse = |charge: &Charge| match &charge.rule().store {
        _ if charge.rule.shadow => false,
        RuleStore::Shed(_) => true,
        store => store.peek(&charge.check).is_some_and(|status| status.refusal.is_some()),
    };
    // After a wait at an earlier rule, a later one may well have room again.
    let reached_at_once = undecided
        .iter()
        .position(|charge| charge.max_wait > 0)
        .map_or(undecided.len(), |index| index + 1);
    let position = undecided[..reached_at_once].iter().position(may_refuse);
    position.inspect(|index| undecided[..=*index].rotate_right(1)).is_some()
}

/// Only a quota refusal by a shared rule is worth a round trip to peek. Any other, and a ban, uses [`estimate`].
fn is_refused_by_store(acquisition: &Acquisition) -> bool {
    let charge = &acquisition.charges[acquisition.current];
    remote(charge).is_some()
        && charge.banned_for() == 0
        && (!charge.has_status
            || matches!(charge.status.refusal, Some(Reason::OverLimit | Reason::Blocked)))
}

/// The charges for the next call: the undecided ones, or after a refusal those not yet assessed.
fn next_call(acquisition: &Acquisition) -> Indices {
    let charges = &acquisition.charges;
    let is_unknown = |index: &usize| !charges[*index].has_status && !charges[*index].rule.shadow;
    let mut undecided: Indices = if acquisition.is_refused {
        (0..charges.len()).filter(is_unknown).take(MAX_TARGETS).collect()
    } else {
        (acquisition.current..charges.len()).take(MAX_TARGETS).collect()
    };
    let Some((first, _)) = undecided.first().and_then(|index| remote(&charges[*index])) else {
        unreachable!("only a shared rule needs a round trip")
    };
    // A shadow rule is sent alone, since its refusal must not stop the other rules. So is one whose ban is waited for.
    let can_join = |index: &usize| {
        let charge = &charges[*index];
        // The store checks all of a call's rules before it charges any, so one count must not come twice.
        let has_same_count = |earlier: &usize| {
            let other = &charges[*earlier];
            other.check.key == charge.check.key && other.rule.name == charge.rule.name
        };
        !undecided.iter().take_while(|earlier| *earlier < index).any(has_same_count)
            && !charge.rule.shadow
            && (acquisition.is_refused || charge.banned_for() == 0)
            && remote(charge).is_some_and(|(rule, _)| rule.travels_with(first))
    };
    undecided.truncate(undecided.iter().copied().take_while(can_join).count().max(1));
    undecided
}

fn apply_statuses(acquisition: &mut Acquisition, indices: &[usize], statuses: &[Status]) {
    // The store stops at the first rule that would make the request wait, and that one refused it.
    if !acquisition.is_refused {
        let Some(position) = statuses.iter().position(|status| status.wait > 0) else { return };
        acquisition.current = indices[position];
        acquisition.refuse(statuses[position]);
    }
    for (index, status) in indices.iter().zip(statuses) {
        acquisition.charges[*index].set_status(*status);
    }
}

/// Decides all the charges of the failed call, so that the request waits out the deadline only once.
fn fall_back(acquisition: &mut Acquisition, indices: &[usize], is_store_answering: bool) {
    if acquisition.is_refused {
        return estimate(acquisition, indices);
    }
    for (position, index) in indices.iter().enumerate() {
        let charge = &acquisition.charges[*index];
        let Some((rule, check)) = remote(charge).filter(|_| acquisition.current == *index) else {
            return;
        };
        charge.rule().counters.store_fallbacks.fetch_add(1, Relaxed);
        acquisition.apply(rule.fall_back(check, is_store_answering));
        if acquisition.is_refused {
            return estimate(acquisition, &indices[position + 1..]);
        }
    }
}

/// Fills in a refused request's statuses with no round trip, from what the store last reported.
fn estimate(acquisition: &mut Acquisition, indices: &[usize]) {
    for index in indices {
        let charge = &mut acquisition.charges[*index];
        if let Some((rule, check)) = remote(charge) {
            charge.set_status(rule.estimate(check));
        }
    }
}

fn remote(charge: &Charge) -> Option<(&RemoteRule, &Check)> {
    Some((charge.rule().store.as_remote()?, &charge.check))
}
