//! The calls that travel in one run of the script. Equal calls for one key become one instruction.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::call::{Call, Operation, Outbox, Reply, Statuses};
use super::key_name::KeyName;
use super::link::Link;
use super::wire;
use super::wire::{Instruction, Order, Record, Records, Verdict};
use crate::algorithm::checked::CheckedLimit;
use crate::error::Error;
use crate::time::Nanos;

#[derive(Default)]
pub(super) struct Batch {
    groups: Vec<Group>,
    keys: Vec<Key>,
    indices: HashMap<KeyName, usize>,
}

struct Key {
    name: KeyName,
    /// A call may merge only into the last group that names its keys, or it would overtake.
    last_group: usize,
}

struct Group {
    calls: SmallVec<[Box<Call>; 1]>,
    keys: SmallVec<[usize; 2]>,
}

impl Batch {
    pub(super) fn with_capacity(calls: usize) -> Self {
        Self {
            groups: Vec::with_capacity(calls),
            keys: Vec::with_capacity(calls),
            indices: HashMap::with_capacity_and_hasher(calls, Default::default()),
        }
    }

    pub(super) fn add(&mut self, call: Box<Call>) {
        // The usual way to be equal is to follow one another, and that needs no look-up.
        if let Some(last) = self.groups.last_mut().filter(|last| last.calls[0].merges_with(&call)) {
            return last.calls.push(call);
        }
        let new_group = self.groups.len();
        let mut keys = SmallVec::<[usize; 2]>::new();
        for name in call.row.iter().map(KeyName::of) {
            keys.push(*self.indices.entry(name.clone()).or_insert_with(|| {
                self.keys.push(Key { name, last_group: new_group });
                self.keys.len() - 1
            }));
        }
        let last_group = self.keys[keys[0]].last_group;
        if let Some(group) = self.groups.get_mut(last_group)
            && keys.iter().all(|key| self.keys[*key].last_group == last_group)
            && group.calls[0].merges_with(&call)
        {
            return group.calls.push(call);
        }
        keys.iter().for_each(|key| self.keys[*key].last_group = new_group);
        self.groups.push(Group { calls: smallvec::smallvec![call], keys });
    }

    pub(super) fn is_asking(&self) -> bool {
        self.groups.iter().any(|group| group.calls.iter().any(|call| call.is_asking))
    }

    /// `EVAL` both runs and loads the script, on this node alone: `SCRIPT LOAD` would need them all.
    pub(super) fn command(&self, link: &Link, with_source: bool) -> redis::Cmd {
        let mut command =
            redis::Cmd::with_capacity(self.keys.len() + 5, 128 * self.groups.len() + 128);
        let script = link.script();
        command
            .arg(
                if with_source { ["EVAL", &script.source] } else { ["EVALSHA", &script.hash] }
                    .as_slice(),
            )
            .arg(self.keys.len());
        let mut text = Vec::with_capacity(128);
        for key in &self.keys {
            text.clear();
            key.name.write(&mut text);
            command.arg(&text[..]);
        }
        let (limits, instructions) = self.program(link);
        command.arg(&limits[..]).arg(&instructions[..]);
        #[cfg(test)]
        command.arg(link.config.test_clock.as_ref().map(|clock| wire::micros(clock.now())));
        command
    }

    /// The script's arguments: the limits, and the instructions that refer to them.
    fn program(&self, link: &Link) -> (Vec<u8>, Vec<u8>) {
        let mut limits: Vec<(Nanos, CheckedLimit)> = Vec::new();
        let mut instructions: Vec<Instruction> = Vec::new();
        for Group { calls, keys } in &self.groups {
            let call = &calls[0];
            for (target, key) in call.row.iter().zip(keys) {
                let numbers = (target.rule.since, target.algorithm());
                let limit =
                    limits.iter().position(|known| *known == numbers).unwrap_or_else(|| {
                        limits.push(numbers);
                        limits.len() - 1
                    });
                let order = Order {
                    code: call.code(),
                    times: calls.len() as u16,
                    row_length: call.row.len() as u8,
                    limit,
                    cost: target.check.cost,
                    arguments: call.arguments(target),
                };
                let next = Instruction { keys: *key..key + 1, order };
                if !instructions.last_mut().is_some_and(|last| last.absorbs(&next)) {
                    instructions.push(next);
                }
            }
        }
        let (now, mut bytes) = (link.clock.now(), (Vec::new(), Vec::new()));
        for (since, algorithm) in limits {
            wire::write_limit(
                &mut bytes.0,
                &algorithm,
                link.config.lease,
                now.saturating_sub(since),
            );
        }
        instructions.iter().for_each(|instruction| instruction.write(&mut bytes.1));
        bytes
    }

    /// Hands each call its part of the script's reply.
    pub(super) fn deliver(self, link: &Link, reply: &[u8], out: &mut Outbox) {
        let mut reply = Records::new(reply);
        for Group { calls, .. } in self.groups {
            let mut calls = calls.into_iter();
            while let Some(first) = calls.next() {
                if matches!(
                    first.operation,
                    Operation::GiveBack(_) | Operation::Settle(..) | Operation::Reset
                ) {
                    out.post(first.reply, Reply::Statuses(Statuses::default()));
                } else if let Some(records) = read_row(&mut reply, first.row.len()) {
                    let others = calls.by_ref().take(records[0].times - 1);
                    deliver_row(link, first, others, &records, out);
                } else {
                    first.fail(&Error::new("Redis gave a reply that is not our script's"));
                }
            }
        }
    }

    pub(super) fn into_calls(self) -> impl Iterator<Item = Box<Call>> {
        self.groups.into_iter().flat_map(|group| group.calls)
    }
}

/// A record for each gate, up to the one that holds the request.
fn read_row(reply: &mut Records<'_>, length: usize) -> Option<SmallVec<[Record; 2]>> {
    let mut records = SmallVec::<[Record; 2]>::new();
    while records.len() < length && records.last().is_none_or(|last| last.verdict != Verdict::Held)
    {
        records.push(reply.next()?);
    }
    Some(records)
}

fn deliver_row(
    link: &Link,
    first: Box<Call>,
    others: impl Iterator<Item = Box<Call>>,
    records: &[Record],
    out: &mut Outbox,
) {
    match (first.operation, records[0].verdict) {
        (Operation::Renew, verdict) => first.renewed(verdict),
        (_, Verdict::Passed | Verdict::Held) => {
            let calls = std::iter::once(first).chain(others);
            calls
                .zip((0..records[0].times).rev())
                .for_each(|(call, behind)| call.grant(records, behind, out));
        }
        (operation, Verdict::Allowed | Verdict::Refused) => {
            let statuses = first.statuses(records);
            if let Operation::Take = operation {
                link.refusals.remember(&first.row, &statuses, link.clock.now());
            }
            std::iter::once(first)
                .chain(others)
                .for_each(|call| out.post(call.reply, Reply::Statuses(statuses.clone())));
        }
    }
}
