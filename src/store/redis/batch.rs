//! The calls that travel in one run of the script. Equal calls for one key become one instruction.

use std::io::Write as _;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::call::{Call, Operation, Reply, Target};
use super::link::Link;
use super::wire::{self, Instruction, Record, Verdict};
use crate::Error;
use crate::algorithm::Algorithm;
use crate::store::KeyId;

#[derive(Default)]
pub(super) struct Batch {
    groups: Vec<Group>,
    keys: HashMap<KeyName, Key>,
}

/// The rule's stem, the digest, and the shard if the rule has several.
pub(super) type KeyName = (Arc<str>, KeyId, Option<u8>);

struct Key {
    index: usize,
    /// A call may merge only into the last group that names its keys, or it would overtake.
    last_group: usize,
}

struct Group {
    calls: SmallVec<[Box<Call>; 1]>,
    keys: SmallVec<[usize; 2]>,
}

pub(super) fn key_name(target: &Target) -> KeyName {
    (
        Arc::clone(&target.rule.stem),
        target.ask.key,
        (target.rule.settings.shards > 1).then_some(target.shard),
    )
}

/// Part of the stored format.
pub(super) fn write_key((stem, digest, shard): &KeyName, out: &mut Vec<u8>) {
    out.extend_from_slice(stem.as_bytes());
    out.extend(
        (0..32).rev().map(|place| b"0123456789abcdef"[(digest >> (4 * place)) as usize & 15]),
    );
    if let Some(shard) = shard {
        let _ = write!(out, ":{shard:02x}");
    }
}

impl Batch {
    pub(super) fn with_capacity(calls: usize) -> Self {
        Self {
            groups: Vec::with_capacity(calls),
            keys: HashMap::with_capacity_and_hasher(calls, Default::default()),
        }
    }

    pub(super) fn add(&mut self, call: Box<Call>) {
        // The usual way to be equal is to follow one another, and that needs no look-up.
        if let Some(last) = self.groups.last_mut().filter(|last| last.calls[0].merges_with(&call)) {
            return last.calls.push(call);
        }
        let last_group = |target| self.keys.get(&key_name(target)).map(|key| key.last_group);
        if let Some(group) = call.row.first().and_then(last_group)
            && call.row.iter().all(|target| last_group(target) == Some(group))
            && self.groups[group].calls[0].merges_with(&call)
        {
            return self.groups[group].calls.push(call);
        }
        let last_group = self.groups.len();
        let index_of = |target| {
            let index = self.keys.len();
            self.keys
                .entry(key_name(target))
                .and_modify(|key| key.last_group = last_group)
                .or_insert(Key { index, last_group })
                .index
        };
        let keys = call.row.iter().map(index_of).collect();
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
        let mut names = vec![None; self.keys.len()];
        self.keys.iter().for_each(|(name, key)| names[key.index] = Some(name));
        let mut text = Vec::new();
        for name in names.into_iter().flatten() {
            text.clear();
            write_key(name, &mut text);
            command.arg(&text[..]);
        }

        let now = link.clock.now();
        let mut known: Vec<(u64, Algorithm)> = Vec::new();
        let (mut limits, mut instructions) =
            (Vec::new(), Vec::with_capacity(40 * self.groups.len()));
        for Group { calls, keys } in &self.groups {
            let call = &calls[0];
            for (target, key) in call.row.iter().zip(keys) {
                let numbers = (target.rule.since, target.algorithm());
                let limit = known.iter().position(|known| *known == numbers).unwrap_or_else(|| {
                    wire::write_limit(
                        &mut limits,
                        &numbers.1,
                        link.config.lease,
                        now.saturating_sub(numbers.0),
                    );
                    known.push(numbers);
                    known.len() - 1
                });
                let (times, row_length) = (calls.len() as u16, call.row.len() as u8);
                Instruction {
                    code: call.code(),
                    times,
                    row_length,
                    key: *key,
                    limit,
                    cost: target.ask.cost,
                    arguments: call.arguments(target),
                }
                .write(&mut instructions);
            }
        }
        command.arg(&limits[..]).arg(&instructions[..]);
        #[cfg(test)]
        command.arg(link.config.test_clock.as_ref().map(|clock| wire::micros(clock.now())));
        command
    }

    /// Hands each call its part of the script's reply.
    pub(super) fn deliver(self, link: &Link, mut reply: &[u8]) {
        for Group { calls, .. } in self.groups {
            let mut calls = calls.into_iter();
            while let Some(first) = calls.next() {
                if matches!(
                    first.operation,
                    Operation::GiveBack(_) | Operation::Settle(..) | Operation::Reset
                ) {
                    first.respond(Reply::Outlooks(SmallVec::new()));
                } else if let Some(records) = read_row(&mut reply, first.row.len()) {
                    let others = calls.by_ref().take(records[0].times - 1);
                    deliver_row(link, first, others, &records);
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
fn read_row(reply: &mut &[u8], length: usize) -> Option<SmallVec<[Record; 2]>> {
    let mut records = SmallVec::<[Record; 2]>::new();
    while records.len() < length && records.last().is_none_or(|last| last.verdict != Verdict::Held)
    {
        records.push(Record::read(reply)?);
    }
    Some(records)
}

fn deliver_row(
    link: &Link,
    first: Box<Call>,
    others: impl Iterator<Item = Box<Call>>,
    records: &[Record],
) {
    match (first.operation, records[0].verdict) {
        (Operation::Renew, verdict) => first.renewed(verdict),
        (_, Verdict::Passed | Verdict::Held) => {
            let calls = std::iter::once(first).chain(others);
            calls
                .zip((0..records[0].times).rev())
                .for_each(|(call, behind)| call.grant(records, behind));
        }
        (operation, Verdict::Allowed | Verdict::Refused) => {
            let outlooks = first.outlooks(records);
            if let Operation::Take = operation {
                link.refusals.remember(&first.row, &outlooks, link.clock.now());
            }
            std::iter::once(first)
                .chain(others)
                .for_each(|call| call.respond(Reply::Outlooks(outlooks.clone())));
        }
    }
}
