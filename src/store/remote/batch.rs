//! The calls that a server runs atomically. Equal calls for one key become one item.

use foldhash::{HashMap, HashMapExt};
use smallvec::{SmallVec, smallvec};

use super::backend::Connection;
use super::call::{Call, Calls, Operation, Target};
use super::command::{Action, BatchCommands, Command, HoldRef, Item, SlotReport, Tenant, Terms};
use super::context::StoreContext;
use super::key_name::KeyName;
use crate::store::check::{Receipt, Source};
use crate::time::Nanos;

/// How far back to look for an equal command. Calls that share theirs come close together.
const RECENT_COMMANDS: usize = 16;

/// Calls that the server treats as one request made several times.
pub(super) type Group = SmallVec<[Box<Call>; 1]>;

pub(super) struct Batch {
    pub groups: SmallVec<[Group; 1]>,
}

/// The keys that some calls name, and the groups that the calls form.
struct Layout<'a> {
    /// Each with whether it is a long log.
    keys: Vec<(KeyName<'a>, bool)>,
    groups: SmallVec<[GroupLayout<'a>; 1]>,
    group_of_call: SmallVec<[usize; 8]>,
}

struct GroupLayout<'a> {
    first: &'a Call,
    times: usize,
    keys: SmallVec<[usize; 4]>,
}

impl Batch {
    /// Also adds it to the `connection`'s next pipeline. If it `keeps_to_share`, this instance gets no more
    /// slots than its share.
    pub(super) fn new(
        mut calls: Calls,
        context: &StoreContext,
        keeps_to_share: bool,
        connection: &mut dyn Connection,
    ) -> Self {
        let hold_lease = context.hold_lease();
        calls.iter_mut().for_each(|call| call.begin_flight(hold_lease, keeps_to_share));
        let (mut groups, group_of_call, may_join) = {
            let mut layout = Layout::of(&calls);
            let (commands, may_join) = layout.commands(context.now(), keeps_to_share);
            connection.add(&commands);
            let groups = layout.groups.iter().map(|group| Group::with_capacity(group.times));
            (SmallVec::<[Group; 1]>::from_iter(groups), layout.group_of_call, may_join)
        };
        for (call, group) in calls.into_iter().zip(group_of_call) {
            groups[group].push(call);
        }
        for (group, target) in may_join {
            groups[group].iter_mut().for_each(|call| call.targets[target].keep_room());
        }
        Self { groups }
    }

    /// For a call whose operation is a query.
    pub(super) fn of_query(call: Box<Call>, connection: &mut dyn Connection) -> Self {
        if let Operation::Query(query) = &call.operation {
            connection.add_query(query, call.retries > 0, call.is_redirected);
        }
        Self { groups: smallvec![smallvec![call]] }
    }

    pub(super) fn into_calls(self) -> impl Iterator<Item = Box<Call>> {
        self.groups.into_iter().flatten()
    }
}

impl<'a> Layout<'a> {
    fn of(calls: &'a Calls) -> Self {
        let targets = calls.len() * calls[0].targets.len();
        let mut layout = Self {
            keys: Vec::with_capacity(targets),
            groups: SmallVec::with_capacity(calls.len()),
            group_of_call: SmallVec::with_capacity(calls.len()),
        };
        let mut indices = HashMap::with_capacity(targets);
        // For each key. A call may merge only into the last group that names its keys, or it would overtake.
        let mut last_groups = SmallVec::<[usize; 8]>::with_capacity(targets);
        for call in calls {
            let new_group = layout.groups.len();
            let index_of = |target: &'a Target| {
                *indices.entry(target.key_name()).or_insert_with(|| {
                    layout.keys.push((target.key_name(), target.keyspace.has_long_logs));
                    last_groups.push(new_group);
                    last_groups.len() - 1
                })
            };
            let keys: SmallVec<[usize; 4]> = call.targets.iter().map(index_of).collect();
            let last = last_groups[keys[0]];
            match layout.groups.get_mut(last) {
                Some(group)
                    if keys.iter().all(|key| last_groups[*key] == last)
                        && group.first.merges_with(call) =>
                {
                    group.times += 1;
                    layout.group_of_call.push(last);
                }
                _ => {
                    keys.iter().for_each(|key| last_groups[*key] = new_group);
                    layout.groups.push(GroupLayout { first: call, times: 1, keys });
                    layout.group_of_call.push(new_group);
                }
            }
        }
        layout
    }

    /// Also returns the takes that may join a queue or prefetch, each as the index of its group and target.
    fn commands(
        &mut self,
        now: Nanos,
        keeps_to_share: bool,
    ) -> (BatchCommands<'a>, Vec<(usize, usize)>) {
        let mut batch = BatchCommands {
            commands: Vec::with_capacity(self.groups[0].keys.len()),
            items: Vec::with_capacity(self.keys.len()),
            keys: std::mem::take(&mut self.keys),
            is_retry: self.groups.iter().any(|group| group.first.retries > 0),
            is_redirected: self.groups.iter().any(|group| group.first.is_redirected),
        };
        let (mut may_join, mut identities) = (Vec::new(), SmallVec::<[_; 4]>::new());
        for (number, GroupLayout { first, times, keys }) in self.groups.iter().enumerate() {
            for (index, (target, &key)) in first.targets.iter().zip(keys).enumerate() {
                let Target { keyspace, check, shard, .. } = target;
                let (action, ends_call) = (
                    action(&first.operation, target, now, keeps_to_share),
                    index + 1 == keys.len(),
                );
                if matches!(action, Action::Take(terms) if terms.room > 0 || terms.prefetch > 0) {
                    may_join.push((number, index));
                }
                let tenant = check
                    .tenant
                    .filter(|_| matches!(action, Action::Take(_) | Action::Peek(_)))
                    .map(|id| Tenant { id, weight: check.plan.weight, key });
                let rule = std::ptr::from_ref(&**keyspace);
                let waiters = first.operation.waiters();
                let identity =
                    (rule, ends_call, check.cost, *shard, tenant, action, check.plan, waiters);
                let recent = identities.len().saturating_sub(RECENT_COMMANDS)..identities.len();
                let known = recent.rev().find(|index| identities[*index] == identity);
                let command = known.unwrap_or_else(|| {
                    identities.push(identity);
                    batch.commands.push(command(target, action, ends_call, tenant, waiters, now));
                    batch.commands.len() - 1
                });
                batch.items.push(Item { key, command, times: *times });
            }
        }
        (batch, may_join)
    }
}

fn command(
    Target { keyspace, check, shard, .. }: &Target,
    action: Action,
    ends_call: bool,
    tenant: Option<Tenant>,
    waiters: &[(u32, u64)],
    now: Nanos,
) -> Command {
    let (rule, limit) = (&keyspace.rule, keyspace.limit_of_shard(check.plan, *shard));
    Command {
        action,
        ends_call,
        limit,
        lease: keyspace.lease,
        age: now.saturating_sub(keyspace.since),
        cost: check.cost,
        // A reload may have dropped `settle` while holds are open.
        has_holds: rule.has_holds || matches!(action, Action::RenewHolds { .. } | Action::Unblock),
        anchor_source: rule.plans.source_of_anchor(&limit),
        block_for: rule.block_for.clone(),
        tenant,
        waiters: waiters.to_vec(),
    }
}

/// Made as the batch leaves, when this process's waiters and prefetched tokens are known.
fn action(operation: &Operation, target: &Target, now: Nanos, keeps_to_share: bool) -> Action {
    let holder = holder(target);
    let hold = |receipt: &Receipt| match receipt.source {
        Source::Remote { hold_entry, .. } => HoldRef { holder, entry: hold_entry },
        _ => HoldRef { holder, entry: 0 },
    };
    match operation {
        Operation::Take => Action::Take(terms(target, now, keeps_to_share)),
        Operation::Peek | Operation::Refresh => Action::Peek(terms(target, now, keeps_to_share)),
        Operation::GiveBack(receipt, previous) => {
            Action::GiveBack { booking: receipt.booking, previous: *previous, hold: hold(receipt) }
        }
        Operation::Settle(receipt, actual) => {
            Action::Settle { booking: receipt.booking, actual: *actual, hold: hold(receipt) }
        }
        Operation::Reset => Action::Reset,
        Operation::Raise => Action::Raise,
        Operation::Unblock => Action::Unblock,
        Operation::Query(_) => unreachable!("a query is a batch of its own"),
        Operation::Block(time) => Action::Block { time: *time, is_strike: false },
        Operation::OwedBlock(block) => {
            Action::Block { time: block.until.saturating_sub(now), is_strike: block.is_strike }
        }
        Operation::OwedCharge(charge) => {
            let expires_in = charge.expires_at.saturating_sub(now);
            Action::Charge { amount: charge.amount, expires_in }
        }
        Operation::RenewHolds => Action::RenewHolds { holder },
        Operation::ReportSlots(report) => Action::ReportSlots(report.to_command(holder)),
        Operation::Heartbeat(is_alive) => {
            let held = u64::from(*is_alive);
            Action::ReportSlots(SlotReport { holder, change: 0, held, requested: 0 })
        }
    }
}

/// The number of the lease for the request's slots or for its hold. 0 if it has neither.
fn holder(Target { keyspace, hold_lease, .. }: &Target) -> u64 {
    match hold_lease {
        _ if keyspace.has_slots => keyspace.context.holder,
        Some(lease) => keyspace.context.holder_of_holds(*lease),
        None => 0,
    }
}

fn terms(target: &Target, now: Nanos, keeps_to_share: bool) -> Terms {
    let Target { keyspace, check, .. } = target;
    let rule = &keyspace.rule;
    let mut terms = Terms { max_wait: check.max_wait, holder: holder(target), ..Terms::default() };
    if check.max_wait > 0 || rule.prefetch > 0 || keyspace.has_slots {
        keyspace.local.with(check.key, |key| {
            if check.max_wait > 0 {
                terms.room = key.room(rule.max_queue, now).saturating_sub(key.may_join) as u64;
                terms.is_room_certain = key.may_join == 0;
                terms.max_abandoned = rule.max_queue.saturating_mul(2) as u64;
            }
            if key.may_join == 0 {
                terms.prefetch = rule.prefetch.saturating_sub(key.prefetched.tokens);
            }
            // The server knows only our first few waiters, so one that can wait joins the others unasked.
            if keyspace.has_slots && (terms.room == 0 || key.slots.are_all_waiters_listed()) {
                terms.max_held = keyspace.max_held(check, keeps_to_share);
            }
        });
    }
    terms
}
