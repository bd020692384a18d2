//! Reading what a request asks of one rule: its key, tenant, plan and cost.

use std::sync::Arc;

use smallvec::SmallVec;

use super::extract::{KeyReader, Missing};
use super::request::RequestView;
use super::rpc;
use crate::config::host::Host;
use crate::config::{CheckedRule, Key, KeyId, OnMissingKey};
use crate::engine::{Acquisition, ActiveRule};
use crate::reason::Reason;
use crate::store::Check;
use crate::time::FOREVER;

pub(super) type BorrowedAcquisition<'a> = Acquisition<&'a Arc<ActiveRule>>;

/// A cache of the keys read from one request. An entry is found by the rule's `key_cache_id`.
pub(super) type KeyCache = SmallVec<[(usize, (KeyId, Result<(), Missing>)); 4]>;

/// Adds a matched rule to the acquisition, unless a host, condition, plan or missing key rules it out.
#[inline]
pub(super) fn add_rule<'a>(
    acquisition: &mut BorrowedAcquisition<'a>,
    rule: &'a Arc<ActiveRule>,
    reader: &KeyReader<'_>,
    known: &mut KeyCache,
) {
    let head = &reader.request.head;
    let checked: &CheckedRule = rule;
    let is_conditional = !checked.hosts.is_empty() || !checked.conditions.is_empty();
    if is_conditional && !meets_conditions(rule, reader.request) {
        return;
    }
    let chosen;
    let plan = if checked.plan_source.is_some() {
        chosen = checked.plan_of(head, &|cause| rule.count_ignored_plan(cause));
        let Some(plan) = &chosen else { return add_unlimited(acquisition, rule, reader, known) };
        plan
    } else {
        &checked.own_plan
    };
    let tenant = checked.fair_by.as_ref().map(|tenant| tenant_of(rule, tenant, reader));
    let (key, refusal) = match key_of(rule, reader, known) {
        (key, Ok(())) => (key, None),
        (_, Err(missing)) => match on_missing_key(rule, missing) {
            Ok(OnMissingKey::Skip) => return,
            action => (missing_key(rule, reader, missing), action.err()),
        },
    };
    let within_deadline = |time: u64| time.min(rpc::timeout(head.headers).unwrap_or(FOREVER));
    let max_wait = checked.max_wait.map_or(0, within_deadline);
    let cost = checked.cost.of(head, checked.default_cost);
    acquisition.push(rule, Check { key, tenant, cost, plan: *plan, max_wait }, refusal);
}

/// A ban holds under an unlimited plan too. The key is read only if the rule has bans, or if one could come
/// while the request sleeps at another rule.
#[inline(never)]
fn add_unlimited<'a>(
    acquisition: &mut BorrowedAcquisition<'a>,
    rule: &'a Arc<ActiveRule>,
    reader: &KeyReader<'_>,
    known: &mut KeyCache,
) {
    if !rule.blocks.may_have_bans() && !acquisition.needs.may_sleep {
        return;
    }
    let key = match key_of(rule, reader, known) {
        (key, Ok(())) => key,
        (_, Err(missing))
            if missing != Missing::GivenTwice
                && rule.on_missing_key == Some(OnMissingKey::Skip) =>
        {
            return;
        }
        _ => rule.key_id_of(|writer| reader.write_missing(&rule.key, writer)).0,
    };
    acquisition.push_unlimited(rule, key);
}

/// A request that names several hosts comes under the rule if any of them does.
#[inline(never)]
fn meets_conditions(rule: &ActiveRule, request: &RequestView<'_>) -> bool {
    let is_covered = |host: &Host| rule.hosts.iter().any(|pattern| pattern.matches(host));
    (rule.hosts.is_empty() || request.hosts().iter().any(is_covered))
        && rule.conditions.iter().all(|(holds, wanted)| holds.0(&request.head) == *wanted)
}

#[inline(always)]
fn key_of(
    rule: &ActiveRule,
    reader: &KeyReader,
    known: &mut KeyCache,
) -> (KeyId, Result<(), Missing>) {
    let source = rule.key_cache_id;
    if let Some((_, key)) = source.and_then(|own| known.iter().find(|(other, _)| *other == own)) {
        return *key;
    }
    let key = rule.key_id_of(|writer| reader.write(&rule.key, writer));
    if let Some(source) = source {
        known.push((source, key));
    }
    key
}

/// The hash of the request's tenant. All requests without a tenant share tenant 0.
#[inline(never)]
fn tenant_of(rule: &ActiveRule, tenant: &Key, reader: &KeyReader<'_>) -> u64 {
    if let (id, Ok(())) = rule.key_id_of(|writer| reader.write(tenant, writer)) {
        return id as u64;
    }
    if rule.warnings.missing_tenant.is_first() {
        let rule = rule.name.as_str();
        tracing::warn!(rule, fair_by = ?tenant, "requests without a tenant share as one");
    }
    0
}

/// The key of the bucket for a request that lacks the rule's key.
#[cold]
fn missing_key(rule: &ActiveRule, reader: &KeyReader<'_>, missing: Missing) -> KeyId {
    let (key, lacks_only_route) = rule.key_id_of(|writer| reader.write_missing(&rule.key, writer));
    let warning = if lacks_only_route {
        "requests whose route is unknown count as one route: list the rule's routes, or add the layer with `Router::layer`"
    } else {
        "requests without the key share one bucket: `on_missing_key` chooses otherwise"
    };
    let is_unforeseen = missing == Missing::Absent && rule.on_missing_key.is_none();
    if is_unforeseen && rule.warnings.missing_key.is_first() {
        tracing::warn!(rule = rule.name.as_str(), key = ?rule.key, "{warning}");
    }
    key
}

/// What to do with a request that lacks the key, or why it is refused.
#[cold]
fn on_missing_key(rule: &ActiveRule, missing: Missing) -> Result<OnMissingKey, Reason> {
    match (missing, rule.on_missing_key) {
        (Missing::GivenTwice, _) | (Missing::Absent, None) => Ok(OnMissingKey::Share),
        (_, Some(OnMissingKey::Reject)) => Err(Reason::MissingKey),
        (_, Some(action)) => Ok(action),
        (Missing::PeerAddress, None) => {
            if rule.warnings.missing_peer.is_first() {
                tracing::error!(rule = rule.name.as_str(), "{}", Reason::MissingPeerAddress);
            }
            Err(Reason::MissingPeerAddress)
        }
    }
}
