//! Running a batch's calls in order, over the rows of its keys.

use foldhash::HashMap;

use super::encoding::check_format;
use super::key::Key;
use super::take::{Request, SoFar};
use super::tenants::{self, Tenants};
use super::writes;
use crate::error::Error;
use crate::store::database::interface::Row;
use crate::store::database::row_key;
use crate::store::remote::command::{Action, BatchCommands, Command, Item, Record, Verdict};
use crate::time::Nanos;

pub(in crate::store::database) struct Batch {
    /// The key of each row that the items name.
    names: Vec<Vec<u8>>,
    commands: Vec<Command>,
    items: Vec<Item>,
}

/// One attempt at a batch.
struct Run<'a> {
    commands: &'a [Command],
    keys: Vec<(Key, SoFar)>,
    tenants: Tenants<'a>,
    records: Vec<Record>,
}

impl Batch {
    pub(in crate::store::database) fn new(batch: &BatchCommands<'_>) -> Self {
        let names = row_key::of_all(batch.keys.iter().map(|(name, _)| *name));
        Self { names, commands: batch.commands.clone(), items: batch.items.clone() }
    }

    /// The rows that it may read or write. Some may come twice.
    pub(in crate::store::database) fn row_keys(&self) -> Vec<Vec<u8>> {
        let tenants = self.commands.iter().filter_map(|command| command.tenant);
        let of_tenants = tenants.flat_map(|tenant| tenants::row_keys(&self.names, tenant));
        self.names.iter().cloned().chain(of_tenants).collect()
    }

    /// Returns the answers, and the rows that have changed. `values` has the rows that exist and have not expired.
    pub(in crate::store::database) fn decide(
        &self,
        now: Nanos,
        values: &HashMap<&[u8], &[u8]>,
    ) -> Result<(Vec<Record>, Vec<Row>), Error> {
        values.values().try_for_each(|value| check_format(value))?;
        let mut run = Run {
            commands: &self.commands,
            keys: self.read_keys(now, values),
            tenants: Tenants::new(&self.names, values),
            records: Vec::with_capacity(self.items.len()),
        };
        for call in self.items.split_inclusive(|item| self.commands[item.command].ends_call) {
            run.call(call);
        }
        let is_worth_a_row = |name: &[u8], key: &Key| {
            key.is_changed && (key.needed_until() > key.now || values.contains_key(name))
        };
        let changed =
            self.names.iter().zip(&run.keys).filter(|(name, (key, _))| is_worth_a_row(name, key));
        let rows = changed.map(|(name, (key, _))| key.to_row(name.clone()));
        Ok((run.records, rows.chain(run.tenants.into_rows()).collect()))
    }

    /// The keys are numbered in the order in which the items first name them.
    fn read_keys(&self, now: Nanos, values: &HashMap<&[u8], &[u8]>) -> Vec<(Key, SoFar)> {
        let mut keys = Vec::with_capacity(self.names.len());
        for item in &self.items {
            if item.key < keys.len() {
                continue;
            }
            let command = &self.commands[item.command];
            let stored = values.get(&*self.names[item.key]).and_then(|value| {
                let key = Key::read(value, now, command);
                if key.is_none() {
                    tracing::warn!(
                        "a row of the store's table is damaged, so its key starts afresh"
                    );
                }
                key
            });
            let is_damaged = stored.is_none() && values.contains_key(&*self.names[item.key]);
            let mut key = stored.unwrap_or_else(|| Key::new(now, command));
            key.is_changed |= is_damaged;
            keys.push((key, SoFar::default()));
        }
        keys
    }
}

impl Run<'_> {
    /// One request at consecutive rules, made `times` times.
    fn call(&mut self, call: &[Item]) {
        let Item { key, command, times } = call[0];
        match self.commands[command].action {
            Action::Take(_) => {
                for item in call {
                    let (key, command) = (&mut self.keys[item.key].0, &self.commands[item.command]);
                    if key.needs_conversion(command) {
                        key.convert(command);
                    }
                }
                let mut left = times;
                while left > 0 {
                    left -= self.take(call, left);
                }
            }
            Action::Peek(_) => self.peek(call, times),
            _ => self.records.push(writes::run(&mut self.keys[key].0, &self.commands[command])),
        }
    }

    /// Takes a request through its rules, up to the first that makes it wait. It checks all of those before it
    /// charges any. Returns how many of `times` equal requests that has answered.
    fn take(&mut self, call: &[Item], times: usize) -> usize {
        let Self { commands, keys, tenants, records } = self;
        let mut waits =
            call.iter().map(|item| request(&mut keys[item.key], commands, item).wait(tenants));
        let held_up = waits.by_ref().enumerate().find(|(_, wait)| *wait > 0);
        if let Some((index, wait)) = held_up {
            let mut refusing = request(&mut keys[call[index].key], commands, &call[index]);
            if refusing.verdict(wait) != Verdict::Allowed {
                // A refusal that is no strike changes nothing, so the rest would be refused alike.
                let (is_strike, first) = (refusing.strike(wait), records.len());
                let answered = if is_strike { 1 } else { times };
                self.peek(call, answered);
                if is_strike {
                    self.records[first + index].verdict = Verdict::Struck;
                }
                return answered;
            }
        }
        for item in &call[..held_up.map_or(call.len(), |(index, _)| index)] {
            records.push(request(&mut keys[item.key], commands, item).pass(tenants));
        }
        if let Some((index, wait)) = held_up {
            records.push(request(&mut keys[call[index].key], commands, &call[index]).queue(wait));
        }
        1
    }

    /// A peek sees a key under its own numbers, and does not move the key to them.
    fn peek(&mut self, call: &[Item], times: usize) {
        for item in call {
            let (mut key, command) = (&mut self.keys[item.key], &self.commands[item.command]);
            let mut copy;
            if key.0.needs_conversion(command) {
                copy = key.clone();
                copy.0.convert(command);
                key = &mut copy;
            }
            let record = request(key, self.commands, item).peek(&self.tenants);
            self.records.push(Record { times, ..record });
        }
    }
}

fn request<'a>(
    (key, so_far): &'a mut (Key, SoFar),
    commands: &'a [Command],
    item: &Item,
) -> Request<'a> {
    let command = &commands[item.command];
    let (Action::Take(terms) | Action::Peek(terms)) = command.action else {
        unreachable!("all of a call's items have one kind of action")
    };
    Request { key, so_far, command, terms }
}
