//! The calls that travel in one run of the script. Equal calls for one key become one step.

use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;

use super::call::{Call, Calls, Operation, Target};
use super::context::StoreContext;
use super::key_name::KeyName;
use super::script::Parts;
use super::wire::{Action, Order, Terms, write_step};
use crate::store::check::{Receipt, Source};
use crate::time::Nanos;

/// How far back to look for an equal order. Calls that share theirs come close together.
const RECENT_ORDERS: usize = 16;

/// Calls that the script treats as one request made several times.
pub(super) type Group = SmallVec<[Box<Call>; 1]>;

pub(super) struct Batch {
    pub groups: Vec<Group>,
}

/// The keys that some calls name, and the groups that the calls form.
struct Layout<'a> {
    /// Each with whether it is a long log.
    keys: Vec<(KeyName<'a>, bool)>,
    groups: Vec<GroupLayout<'a>>,
    group_of_call: Vec<usize>,
}

struct GroupLayout<'a> {
    first: &'a Call,
    times: usize,
    keys: SmallVec<[usize; 4]>,
}

impl Batch {
    /// Also returns the command that runs it. `loaded` has the [`Parts::bit`] of each script that
    /// the server is thought to have.
    pub(super) fn new(
        mut calls: Calls,
        context: &StoreContext,
        loaded: &mut u128,
    ) -> (Self, redis::Cmd) {
        let hold_lease = context.hold_lease();
        for call in calls.iter_mut().filter(|call| matches!(call.operation, Operation::Take)) {
            for target in &mut call.row {
                target.hold_lease = hold_lease;
                if target.can_stay() {
                    target.id = context.new_id();
                }
            }
        }
        let layout = Layout::of(&calls);
        let (command, may_join) = layout.command(context, loaded);
        let Layout { groups, group_of_call, .. } = layout;
        let mut groups: Vec<Group> =
            groups.into_iter().map(|group| Group::with_capacity(group.times)).collect();
        for (call, group) in calls.into_iter().zip(group_of_call) {
            groups[group].push(call);
        }
        for (group, rule) in may_join {
            for target in groups[group].iter_mut().map(|call| &mut call.row[rule]) {
                target.in_flight = Some(target.keyspace.local.begin_take(target.check.key));
            }
        }
        (Self { groups }, command)
    }

    pub(super) fn into_calls(self) -> impl Iterator<Item = Box<Call>> {
        self.groups.into_iter().flatten()
    }
}

impl<'a> Layout<'a> {
    fn of(calls: &'a Calls) -> Self {
        let mut layout = Self {
            keys: Vec::with_capacity(calls.len()),
            groups: Vec::with_capacity(calls.len()),
            group_of_call: Vec::with_capacity(calls.len()),
        };
        let mut indices = HashMap::with_capacity(calls.len() * calls[0].row.len());
        // For each key. A call may merge only into the last group that names its keys, or it would overtake.
        let mut last_groups: Vec<usize> = Vec::with_capacity(indices.capacity());
        for call in calls {
            let new_group = layout.groups.len();
            let index_of = |target: &'a Target| {
                *indices.entry(target.key_name()).or_insert_with(|| {
                    layout.keys.push((target.key_name(), target.keyspace.has_long_logs));
                    last_groups.push(new_group);
                    last_groups.len() - 1
                })
            };
            let keys: SmallVec<[usize; 4]> = call.row.iter().map(index_of).collect();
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

    /// Also returns the takes that may join a queue or prefetch, each as its group and its place in the row.
    fn command(
        &self,
        context: &StoreContext,
        loaded: &mut u128,
    ) -> (redis::Cmd, Vec<(usize, usize)>) {
        let (now, date, lease) = (context.clock.now(), context.server_date(), context.config.lease);
        let (mut parts, mut may_join, mut known) = (Parts::default(), Vec::new(), Vec::new());
        let (mut orders, mut steps) =
            (Vec::with_capacity(256), Vec::with_capacity(8 * self.keys.len()));
        // The keys of tenants follow all others, each as its bucket's index and the tenant.
        let mut tenant_keys = HashMap::<(usize, Option<u64>), usize>::new();
        for (number, GroupLayout { first, times, keys }) in self.groups.iter().enumerate() {
            for (rule, (target, key)) in first.row.iter().zip(keys).enumerate() {
                let Target { keyspace, check, shard, .. } = target;
                let (action, ends_row) =
                    (action(first.operation, target, now), rule + 1 == keys.len());
                if matches!(action, Action::Take(terms) if terms.room > 0 || terms.prefetch > 0) {
                    may_join.push((number, rule));
                }
                let share = match (action, check.tenant) {
                    (Action::Take(_) | Action::Peek(_), Some(tenant)) => {
                        let index_of = |tenant| {
                            let next = self.keys.len() + tenant_keys.len();
                            *tenant_keys.entry((*key, tenant)).or_insert(next)
                        };
                        Some((check.plan.weight, [Some(tenant), None].map(index_of)))
                    }
                    _ => None,
                };
                let identity = (
                    share,
                    std::ptr::from_ref(&**keyspace),
                    action,
                    ends_row,
                    check.cost,
                    check.plan,
                    *shard,
                );
                let recent = known.len().saturating_sub(RECENT_ORDERS)..known.len();
                let order =
                    recent.rev().find(|index| known[*index] == identity).unwrap_or_else(|| {
                        let (limit, age) = (
                            keyspace.limit_of_shard(check.plan, *shard),
                            now.saturating_sub(keyspace.since),
                        );
                        let (cost, block_for) = (check.cost, keyspace.rule.block_for.as_ref());
                        // A reload may have dropped `settle` while holds are open.
                        let has_holds = keyspace.rule.has_holds
                            || matches!(first.operation, Operation::RenewHolds);
                        let anchor_source = keyspace.rule.plans.source_of_anchor(&limit);
                        let order = Order {
                            action,
                            ends_row,
                            limit,
                            lease,
                            age,
                            cost,
                            has_holds,
                            anchor_source,
                            date,
                            block_for,
                            share,
                        };
                        order.write(&mut orders, &mut parts);
                        known.push(identity);
                        known.len() - 1
                    });
                write_step(&mut steps, *key, order, *times);
            }
        }
        #[cfg(test)]
        context.config.test_clock.iter().for_each(|_| parts.add(super::script::Part::TestClock));

        // `EVAL` both runs and loads the script, on this node alone: `SCRIPT LOAD` would need them all.
        let is_loaded =
            *loaded & parts.bit() != 0 && self.groups.iter().all(|group| group.first.bounces == 0);
        *loaded |= parts.bit();
        let script = parts.script();
        let (verb, script) =
            if is_loaded { ("EVALSHA", &script.hash) } else { ("EVAL", &script.source) };
        let bytes = 64 + script.len() + 80 * self.keys.len() + orders.len() + steps.len();
        let mut command = redis::Cmd::with_capacity(self.keys.len() + 7, bytes);
        command.arg(verb).arg(script).arg(self.keys.len() + tenant_keys.len());
        let mut text = Vec::with_capacity(128);
        for (name, _) in &self.keys {
            text.clear();
            name.write(&mut text);
            command.arg(&text[..]);
        }
        let mut tenant_keys = Vec::from_iter(tenant_keys);
        tenant_keys.sort_unstable_by_key(|(_, index)| *index);
        for ((bucket, tenant), _) in tenant_keys {
            text.clear();
            self.keys[bucket].0.write_for_tenant(&context.config.prefix, tenant, &mut text);
            command.arg(&text[..]);
        }
        command.arg(&orders[..]).arg(&steps[..]);
        if self.keys.iter().any(|(_, is_long_log)| *is_long_log) {
            text.clear();
            text.extend(
                self.keys.iter().map(|(_, is_long_log)| if *is_long_log { b'L' } else { b'-' }),
            );
            command.arg(&text[..]);
        }
        #[cfg(test)]
        command
            .arg(context.config.test_clock.as_ref().map(|clock| super::wire::micros(clock.now())));
        (command, may_join)
    }
}

/// Made as the batch leaves, when this process's waiters and prefetched tokens are known.
fn action(operation: Operation, target: &Target, now: Nanos) -> Action {
    let Target { keyspace, check, id, .. } = target;
    match operation {
        Operation::Take => Action::Take(terms(target, now)),
        Operation::Peek => Action::Peek(terms(target, now)),
        Operation::GiveBack(receipt) => {
            let (booking, (previous_turn, entry)) = (receipt.booking, turn_and_entry(receipt));
            Action::GiveBack { booking, previous_turn, holder: holder(target), entry }
        }
        Operation::Settle(receipt, actual) => {
            let (booking, (_, entry)) = (receipt.booking, turn_and_entry(receipt));
            Action::Settle { booking, actual, holder: holder(target), entry }
        }
        Operation::RenewHolds => {
            Action::Renew { holder: keyspace.context.holder(target.hold_lease), has_slots: false }
        }
        Operation::Reset => Action::Reset,
        Operation::Block(time) => Action::Block(time),
        Operation::Renew => match keyspace.local.with(check.key, |key| key.leases.is_held(*id)) {
            Some(has_slots) => Action::Renew { holder: *id, has_slots },
            // It has ended meanwhile, and to renew it would bring it back.
            None => Action::Peek(Terms::default()),
        },
    }
}

/// The turn that was reserved before the request's own, and the entry of its hold.
fn turn_and_entry(receipt: Receipt) -> (u64, u32) {
    match receipt.source {
        Source::Redis { previous_turn, hold_entry, .. } => (previous_turn, hold_entry),
        _ => (0, 0),
    }
}

/// The number of the request's lease, for its slots or for its hold. 0 if it has neither.
fn holder(Target { keyspace, id, hold_lease, .. }: &Target) -> u64 {
    match (keyspace.is_leased, keyspace.rule.has_holds) {
        (true, _) => *id,
        (false, true) => keyspace.context.holder(*hold_lease),
        (false, false) => 0,
    }
}

fn terms(target: &Target, now: Nanos) -> Terms {
    let Target { keyspace, check, .. } = target;
    let settings = &keyspace.rule;
    let mut terms = Terms { max_wait: check.max_wait, holder: holder(target), ..Terms::default() };
    if check.max_wait > 0 || settings.prefetch > 0 {
        keyspace.local.with(check.key, |key| {
            if check.max_wait > 0 {
                terms.room = key.room(settings.max_queue, now).saturating_sub(key.in_flight) as u64;
                terms.is_room_certain = key.in_flight == 0;
                terms.listed = key.leases.room_on_list().saturating_sub(key.in_flight) as u64;
            }
            if key.in_flight == 0 {
                terms.prefetch = settings.prefetch.saturating_sub(key.prefetched.tokens);
            }
        });
    }
    terms
}
